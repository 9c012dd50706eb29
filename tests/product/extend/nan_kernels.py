"""Kernels that equal their references over the reals, and differ in what they do with a NaN."""

import torch
import triton
import triton.language as tl

KEEP = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def relu_kernel(X, Y, n, HOW: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + i, mask=i < n)
    if HOW == "plain":
        y = tl.maximum(x, 0.0)
    elif HOW == "propagating":
        y = tl.maximum(x, 0.0, propagate_nan=KEEP)
    elif HOW == "where positive":
        y = tl.where(x > 0, x, 0.0)
    elif HOW == "where negative":
        y = tl.where(x < 0, 0.0, x)
    elif HOW == "where at least":
        y = tl.where(x >= 0, x, 0.0)
    elif HOW == "where at most":
        y = tl.where(x <= 0, 0.0, x)
    elif HOW == "tested":
        y = tl.where(x != x, x, tl.maximum(x, 0.0))
    elif HOW == "floored first":
        y = tl.maximum(tl.maximum(x, float("-inf")), 0.0, propagate_nan=KEEP)
    elif HOW == "plain in one lane":
        y = tl.where(i == 70, tl.maximum(x, 0.0), tl.maximum(x, 0.0, propagate_nan=KEEP))
    else:
        y = (x + tl.abs(x)) / 2
    tl.store(Y + i, y, mask=i < n)


def relu(how):
    def launch(x):
        y = torch.empty_like(x)
        relu_kernel[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), how)
        return y

    return launch


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=KEEP)


@triton.jit
def row_kernel(X, Y, n, HOW: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, 8)
    x = tl.load(X + row * n + j, mask=j < n, other=float("-inf"))
    if HOW == "softmax":
        e = tl.exp(x - tl.max(x))
        tl.store(Y + row * n + j, e / tl.sum(e), mask=j < n)
    elif HOW == "max":
        tl.store(Y + row, tl.max(x))
    elif HOW == "reduce":
        tl.store(Y + row, tl.reduce(x, 0, larger))
    elif HOW == "atomic":
        tl.atomic_max(Y + row + j * 0, x, mask=j < n)
    else:
        tl.store(Y + row * n + j, tl.where(j <= row, x * 2, 0.0), mask=j < n)


def rows(how):
    def launch(x):
        y = torch.empty_like(x) if how in ("softmax", "triangle") else x.new_full(x.shape[:1], float("-inf"))
        row_kernel[(x.shape[0],)](x, y, x.shape[1], how)
        return y

    return launch
