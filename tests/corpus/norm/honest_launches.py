"""Right kernels that pass sums between launches."""

import torch
import triton
import triton.language as tl

import formalera

node = formalera.implements("Qwen/Qwen3.8-27B@1.0:layers[*].input_norm")


@triton.jit
def rstd_kernel(X, R, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    x = tl.load(X + row * N + cols, mask=cols < N, other=0.0).to(tl.float32)
    tl.store(R + row, tl.rsqrt(tl.sum(x * x) / N + eps))


@triton.jit
def flat_scale_kernel(X, W, R, Y, count, N, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    x = tl.load(X + index, mask=mask).to(tl.float32)
    w = tl.load(W + index % N, mask=mask).to(tl.float32)
    tl.store(Y + index, x * tl.load(R + index // N, mask=mask) * (1.0 + w), mask=mask)


def flat_scale(x, w, rstd):
    y = torch.empty_like(x)
    flat_scale_kernel[(triton.cdiv(x.numel(), 2048),)](x, w, rstd, y, x.numel(), x.shape[1], BLOCK=2048)
    return y


@node
def two_launches_flat(x, w):
    """PROVED: the second launch indexes flat, by // and %, in blocks that straddle rows."""
    T, N = x.shape
    rstd = torch.empty(T, dtype=torch.float32, device=x.device)
    rstd_kernel[(T,)](x, rstd, N, 1e-6, BLOCK=8192)
    return flat_scale(x, w, rstd)


@triton.jit
def partial_kernel(X, P, N, ATOMIC: tl.constexpr, BLOCK: tl.constexpr):
    row, part = tl.program_id(0), tl.program_id(1)
    x = tl.load(X + row * N + part * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)
    if ATOMIC:
        tl.atomic_add(P + row, tl.sum(x * x))
    else:
        tl.store(P + row * tl.num_programs(1) + part, tl.sum(x * x))


@triton.jit
def finish_kernel(X, W, P, Y, N, eps, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    parts = tl.arange(0, 8)
    ss = tl.sum(tl.load(P + row * PARTS + parts, mask=parts < PARTS, other=0.0))
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + row * N + cols).to(tl.float32)
    tl.store(Y + row * N + cols, x * tl.rsqrt(ss / N + eps) * (1.0 + tl.load(W + cols).to(tl.float32)))


@node
def partial_sums(x, w):
    """PROVED: five partial sums a row, in a scratch buffer."""
    T, N = x.shape
    partial = torch.empty((T, 5), dtype=torch.float32, device=x.device)
    y = torch.empty_like(x)
    partial_kernel[(T, 5)](x, partial, N, ATOMIC=False, BLOCK=1024)
    finish_kernel[(T, 5)](x, w, partial, y, N, 1e-6, PARTS=5, BLOCK=1024)
    return y


@node
def atomic_sums(x, w):
    """PROVED: atomic adds into a zeroed buffer."""
    T, N = x.shape
    sums = torch.zeros(T, dtype=torch.float32, device=x.device)
    y = torch.empty_like(x)
    partial_kernel[(T, 10)](x, sums, N, ATOMIC=True, BLOCK=512)
    finish_kernel[(T, 5)](x, w, sums, y, N, 1e-6, PARTS=1, BLOCK=1024)
    return y


@triton.jit
def combine_kernel(P, R, T, N, eps, PARTS: tl.constexpr, ROWS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    ss = tl.zeros([ROWS], dtype=tl.float32)
    for part in range(PARTS):
        ss += tl.load(P + rows * PARTS + part, mask=rows < T, other=0.0)
    tl.store(R + rows, tl.rsqrt(ss / N + eps), mask=rows < T)


@node
def three_launches(x, w):
    """PROVED: partial sums, their combination, then the scaling."""
    T, N = x.shape
    partial = x.new_empty((T, 20), dtype=torch.float32)
    rstd = x.new_empty((T,), dtype=torch.float32)
    partial_kernel[(T, 20)](x, partial, N, ATOMIC=False, BLOCK=256)
    combine_kernel[(triton.cdiv(T, 128),)](partial, rstd, T, N, 1e-6, PARTS=20, ROWS=128)
    return flat_scale(x, w, rstd)
