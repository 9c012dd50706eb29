"""Marks the cells of a 16 x 16 grid that hold a point. The cells lie in Z-order, so an address interleaves bits."""

import torch
import triton
import triton.language as tl

import formalera


@triton.jit
def spread(v):
    """abcd becomes 0a0b0c0d."""
    v = (v | (v << 2)) & 0x3333
    return (v | (v << 1)) & 0x5555


@triton.jit
def mark_kernel(X, Y, SEEN, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + i, mask=i < n)
    y = tl.load(Y + i, mask=i < n)
    tl.store(SEEN + (spread(x) | (spread(y) << 1)), 1, mask=i < n)


@formalera.shapes("x=i32[N] in 0..15", "y=i32[N] in 0..15", where=["N <= 2**20"])
def occupied(x, y):
    seen = torch.zeros(256, dtype=torch.int32, device=x.device)
    mark_kernel[(triton.cdiv(x.numel(), 128),)](x, y, seen, x.numel(), 128)
    return seen
