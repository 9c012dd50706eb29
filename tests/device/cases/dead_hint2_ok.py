import torch
import triton
import triton.language as tl


@triton.jit
def row(X, start, cols, N):
    return tl.load(X + tl.multiple_of(start, 16) + cols, mask=cols < N, other=0.0)


@triton.jit
def kernel(X, OUT, N, BLOCK: tl.constexpr):
    tl.store(OUT + tl.program_id(0), tl.sum(row(X, tl.program_id(0) * N, tl.arange(0, BLOCK), N)))


def run(x):
    out = x.new_empty(len(x))
    kernel[(len(x),)](x, out, x.shape[1], BLOCK=4096)
    return out


def reference(x):
    return x.sum(1)
