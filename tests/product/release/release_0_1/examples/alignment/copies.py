"""Kernels to try the domain on."""

import torch
import triton
import triton.language as tl

import formalera


@triton.jit
def copy_kernel(X, Y, n, start, STEP: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + start + i * STEP, mask=i < n)
    tl.store(Y + i, x, mask=i < n)


def copy(x, start=0, step=1):
    y = torch.empty((x.numel() - start) // step, dtype=x.dtype, device=x.device)
    copy_kernel[(triton.cdiv(y.numel(), 256),)](x, y, y.numel(), start, step, 256)
    return y


@formalera.shapes("x=f16[N]", where=["N <= 2**20", "N % 16 == 0"])
def whole(x):
    return copy(x)


@formalera.shapes("x=f16[N+2]", where=["N <= 2**20", "N % 16 == 0"])
def shifted(x):
    return copy(x, start=2)


@formalera.shapes("x=f16[2*N]", where="2 <= N <= 2**20")
def every_other(x):
    return copy(x, step=2)
