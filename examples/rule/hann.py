"""Applies a Hann window. The kernel takes sin(t / 2)^2, which does not cancel near 0 as (1 - cos(t)) / 2 does."""

import torch
import triton
import triton.language as tl

import formalera


@triton.jit
def hann_kernel(X, PHASE, OUT, N, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    s = tl.sin(0.5 * tl.load(PHASE + i, mask=i < N))
    tl.store(OUT + i, tl.load(X + i, mask=i < N) * s * s, mask=i < N)


def reference(x, phase):
    return x * (1 - torch.cos(phase)) / 2


@formalera.shapes("x=f32[N]", "phase=f32[N]", where=["N <= 2**20"])
def hann(x, phase):
    out = torch.empty_like(x)
    hann_kernel[(triton.cdiv(x.numel(), 256),)](x, phase, out, x.numel(), BLOCK=256)
    return out
