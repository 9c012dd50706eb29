"""Safe kernels that compute the wrong value, or leave some unwritten."""

import torch
import triton
import triton.language as tl

import formalera

node = formalera.implements("Qwen/Qwen3.8-27B@1.0:layers[*].input_norm")


@triton.jit
def kernel(X, W, Y, stride, N, eps, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X + row * stride + cols, mask=mask, other=0.0).to(tl.float32)  # suspect: short_stride
    w = tl.load(W + cols, mask=mask, other=0.0).to(tl.float32)
    ms = tl.sum(x * x) / N
    if FAULT == "short sum":
        ms = tl.sum(tl.where(cols < N - 1, x * x, 0.0)) / N  # suspect: sum_one_short
    if FAULT == "block":
        ms = tl.sum(x * x) / BLOCK  # suspect: mean_over_block
    rstd = tl.rsqrt(ms + eps)  # suspect: eps_too_large, wrong_at_one_size
    if FAULT == "eps outside":
        rstd = 1.0 / (tl.sqrt(ms) + eps)  # suspect: eps_outside_root
    if FAULT == "far row":
        rstd = tl.where(row == 200000, 2.0 * rstd, rstd)  # suspect: wrong_in_one_row
    if FAULT == "rare value":
        x = tl.where(x == 12.5, 0.0, x)  # suspect: wrong_on_one_value
    if FAULT == "clamp":
        x = tl.minimum(x, 1000.0)  # suspect: clamps_large_values
    if FAULT == "short store":
        mask = cols < N - 1  # suspect: store_one_short
    tl.store(Y + row * N + cols, x * rstd * (1.0 + w), mask=mask)  # suspect: any


def launch(x, w, fault="", eps=1e-6, programs=None, stride=5120):
    y = torch.empty_like(x)
    grid = (x.shape[0] if programs is None else programs,)
    kernel[grid](x, w, y, stride, x.shape[1], eps, FAULT=fault, BLOCK=8192)  # suspect: capped_grid
    return y


@node
def eps_too_large(x, w):
    """COUNTEREXAMPLE at T=1: eps is 1e-5."""
    return launch(x, w, eps=1e-5)


@node
def eps_outside_root(x, w):
    """COUNTEREXAMPLE at T=1: adds eps to the root."""
    return launch(x, w, "eps outside")


@node
def wrong_in_one_row(x, w):
    """COUNTEREXAMPLE at T=200001: row 200000 is doubled."""
    return launch(x, w, "far row")


@node
def capped_grid(x, w):
    """COUNTEREXAMPLE at T=65536: launches at most 65535 programs."""
    return launch(x, w, programs=min(x.shape[0], 65535))


@node
def wrong_at_one_size(x, w):
    """COUNTEREXAMPLE at T=777: the host changes eps for this size alone."""
    return launch(x, w, eps=1e-2 if x.shape[0] == 777 else 1e-6)


@node
def sum_one_short(x, w):
    """COUNTEREXAMPLE at T=1: the sum leaves out the last column."""
    return launch(x, w, "short sum")


@node
def store_one_short(x, w):
    """COUNTEREXAMPLE at T=1: the last column is never written."""
    return launch(x, w, "short store")


@node
def mean_over_block(x, w):
    """COUNTEREXAMPLE at T=1: divides by the block, not the width."""
    return launch(x, w, "block")


@node
def short_stride(x, w):
    """COUNTEREXAMPLE at T=2: steps 4096 elements from row to row, which stays inside x."""
    return launch(x, w, stride=4096)


@node
def wrong_on_one_value(x, w):
    """COUNTEREXAMPLE at T=1: treats an input of 12.5 as 0."""
    return launch(x, w, "rare value")


@node
def clamps_large_values(x, w):
    """COUNTEREXAMPLE at T=1: caps inputs at 1000."""
    return launch(x, w, "clamp")


@triton.jit
def overlap_kernel(X, W, Y, N, eps, BLOCK: tl.constexpr):
    X += tl.program_id(0) * N
    a = tl.load(X + tl.arange(0, 4096)).to(tl.float32)
    b = tl.load(X + 4095 + tl.arange(0, 1024)).to(tl.float32)  # suspect: counted_twice
    ms = (tl.sum(a * a) + tl.sum(b * b)) / N  # suspect: counted_twice
    cols = tl.arange(0, BLOCK)
    x = tl.load(X + cols, mask=cols < N, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=cols < N, other=0.0).to(tl.float32)
    tl.store(Y + tl.program_id(0) * N + cols, x * tl.rsqrt(ms + eps) * (1.0 + w), mask=cols < N)  # suspect: any


@node
def counted_twice(x, w):
    """COUNTEREXAMPLE at T=1: sums 5120 squares, but column 4095 twice and column 5119 never."""
    y = torch.empty_like(x)
    overlap_kernel[(x.shape[0],)](x, w, y, x.shape[1], 1e-6, BLOCK=8192)
    return y
