"""Softmax and layer norm over rows of any width."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(X, Y, N, PADDING: tl.constexpr, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * N + cols
    x = tl.load(X + offsets, mask=cols < N, other=PADDING)  # suspect: softmax_pads_with_zero
    e = tl.exp(x - tl.max(x, axis=0))  # suspect: softmax_pads_with_zero
    tl.store(Y + offsets, e / tl.sum(e, axis=0), mask=cols < N)  # suspect: any


def softmax_in_block(x, padding):
    M, N = x.shape
    y = torch.empty_like(x)
    softmax_kernel[(M,)](x, y, N, PADDING=padding, BLOCK=triton.next_power_of_2(N))
    return y


def softmax_one_block(x):
    """PROVED for softmax: subtracts the maximum, and pads with -inf."""
    return softmax_in_block(x, float("-inf"))


def softmax_pads_with_zero(x):
    """COUNTEREXAMPLE for softmax at M=1 N=3: right only when the width is a power of two."""
    return softmax_in_block(x, 0.0)


@triton.jit
def softmax_passes_kernel(X, Y, N, LOCAL: tl.constexpr, BLOCK: tl.constexpr):
    X += tl.program_id(0) * N
    Y += tl.program_id(0) * N
    lanes = tl.arange(0, BLOCK)
    top = float("-inf")
    for start in range(0, N, BLOCK):
        top = tl.maximum(top, tl.max(tl.load(X + start + lanes, mask=start + lanes < N, other=float("-inf"))))
    total = 0.0
    for start in range(0, N, BLOCK):
        x = tl.load(X + start + lanes, mask=start + lanes < N, other=float("-inf"))
        total += tl.sum(tl.exp(x - (tl.max(x) if LOCAL else top)))  # suspect: softmax_block_maxima
    for start in range(0, N, BLOCK):
        x = tl.load(X + start + lanes, mask=start + lanes < N)
        tl.store(Y + start + lanes, tl.exp(x - top) / total, mask=start + lanes < N)  # suspect: any


def softmax_in_passes(x, local):
    y = torch.empty_like(x)
    softmax_passes_kernel[(x.shape[0],)](x, y, x.shape[1], LOCAL=local, BLOCK=128)
    return y


def softmax_three_passes(x):
    """PROVED for softmax: a loop each for the maximum, the sum and the quotient."""
    return softmax_in_passes(x, local=False)


def softmax_block_maxima(x):
    """COUNTEREXAMPLE for softmax at M=1 N=129: the sum subtracts each block's own maximum."""
    return softmax_in_passes(x, local=True)


@triton.jit
def layer_norm_kernel(X, W, B, Y, N, eps, FORM: tl.constexpr, BLOCK: tl.constexpr):
    X += tl.program_id(0) * N
    Y += tl.program_id(0) * N
    lanes = tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], dtype=tl.float32)
    squares = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(0, N, BLOCK):
        x = tl.load(X + start + lanes, mask=start + lanes < N, other=0.0)
        sums += x
        squares += x * x
    mean = tl.sum(sums) / N
    if FORM == "one pass":
        variance = tl.sum(squares) / N - mean * mean  # suspect: layer_norm_one_pass
    else:
        spread = tl.zeros([BLOCK], dtype=tl.float32)
        for start in range(0, N, BLOCK):
            d = tl.load(X + start + lanes, mask=start + lanes < N, other=0.0) - mean
            if FORM != "padding counts":
                d = tl.where(start + lanes < N, d, 0.0)
            spread += d * d  # suspect: layer_norm_counts_padding
        count = tl.maximum(N - 1, 1) if FORM == "unbiased" else N
        variance = tl.sum(spread) / count  # suspect: layer_norm_unbiased, layer_norm_counts_padding
    rstd = 1.0 / tl.sqrt(variance + eps)  # suspect: layer_norm_unbiased, layer_norm_one_pass
    for start in range(0, N, BLOCK):
        cols = start + lanes
        x = tl.load(X + cols, mask=cols < N)
        y = (x - mean) * rstd * tl.load(W + cols, mask=cols < N) + tl.load(B + cols, mask=cols < N)
        tl.store(Y + cols, y, mask=cols < N)  # suspect: any


def layer_norm(x, w, b, form):
    y = torch.empty_like(x)
    layer_norm_kernel[(x.shape[0],)](x, w, b, y, x.shape[1], 1e-5, FORM=form, BLOCK=256)
    return y


def layer_norm_two_passes(x, w, b):
    """PROVED for layer_norm: the mean, then the squared distances from it."""
    return layer_norm(x, w, b, "two passes")


def layer_norm_one_pass(x, w, b):
    """PRECISION for layer_norm at M=2 N=3: the mean square less the squared mean cancels when the mean is large."""
    return layer_norm(x, w, b, "one pass")


def layer_norm_counts_padding(x, w, b):
    """COUNTEREXAMPLE for layer_norm at M=1 N=2: each masked-off lane adds the squared mean to the variance."""
    return layer_norm(x, w, b, "padding counts")


def layer_norm_unbiased(x, w, b):
    """COUNTEREXAMPLE for layer_norm at M=1 N=2: divides the variance by N - 1."""
    return layer_norm(x, w, b, "unbiased")
