"""Right kernels that spell the formula in other ways."""

import torch
import triton
import triton.language as tl

import formalera

node = formalera.implements("Qwen/Qwen3.8-27B@1.0:layers[*].input_norm")


@triton.jit
def kernel(X, W, Y, N, inverse_n, eps, FORM: tl.constexpr, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * N + cols
    x = tl.load(X + offsets, mask=cols < N, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=cols < N, other=0.0).to(tl.float32)
    ss = tl.sum(x * x, axis=0)
    if FORM == "distributed":
        y = (x + x * w) * (1.0 / tl.sqrt(ss / N + eps))
    elif FORM == "divided":
        y = x / tl.sqrt(ss / N + eps) * (w + 1)
    elif FORM == "exp log":
        y = x * tl.exp(-0.5 * tl.log(ss / N + eps)) * (1.0 + w)
    elif FORM == "eps folded":
        y = x * tl.sqrt(N.to(tl.float32)) * tl.rsqrt(ss + N * eps) * (1.0 + w)
    elif FORM == "host constants":
        y = x * tl.rsqrt((ss + eps) * inverse_n) * (1.0 + w)
    elif FORM == "fused":
        unit = x * tl.math.rsqrt(tl.sum(x * (x / N), axis=0) + eps)
        y = tl.fma(unit, w, unit)
    tl.store(Y + offsets, y, mask=cols < N)


def launch(x, w, form, eps=1e-6):
    T, N = x.shape
    y = torch.empty_like(x)
    kernel[(T,)](x, w, y, N, 1.0 / N, eps, FORM=form, BLOCK=8192)
    return y


@node
def distributed(x, w):
    """PROVED: 1 / sqrt, and x + x * w."""
    return launch(x, w, "distributed")


@node
def divided_by_root(x, w):
    """PROVED: x / sqrt."""
    return launch(x, w, "divided")


@node
def exp_log(x, w):
    """PROVED: rsqrt(u) as exp(-log(u) / 2)."""
    return launch(x, w, "exp log")


@node
def eps_folded(x, w):
    """PROVED: sqrt(N) * rsqrt(sum + N * eps)."""
    return launch(x, w, "eps folded")


@node
def host_constants(x, w):
    """PROVED: the host computes 1 / N and N * eps, which reach the kernel rounded."""
    return launch(x, w, "host constants", eps=x.shape[1] * 1e-6)


@node
def fused_multiply_add(x, w):
    """PROVED: divides inside the sum, and ends in an fma."""
    return launch(x, w, "fused")
