"""Right kernels with loops."""

import torch
import triton
import triton.language as tl

import formalera

node = formalera.implements("Qwen/Qwen3.8-27B@1.0:layers[*].input_norm")


@triton.jit
def bumped_kernel(X, W, Y, stride, N, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    X += tl.program_id(0) * stride
    Y += tl.program_id(0) * stride
    pointers = X + cols
    acc = tl.zeros([BLOCK], dtype=tl.float32)
    for k in range(tl.cdiv(N, BLOCK)):
        x = tl.load(pointers, mask=cols < N - k * BLOCK, other=0.0).to(tl.float32)
        acc += x * x
        pointers += BLOCK
    rstd = tl.rsqrt(tl.sum(acc) / N + eps)
    for start in range(0, N, BLOCK):
        mask = start + cols < N
        x = tl.load(X + cols, mask=mask, other=0.0).to(tl.float32)
        w = tl.load(W + cols, mask=mask, other=0.0).to(tl.float32)
        tl.store(Y + cols, x * rstd * (1.0 + w), mask=mask)
        X += BLOCK
        W += BLOCK
        Y += BLOCK


@node
def bumped_pointers(x, w):
    """PROVED: two loops that advance pointers, with a ragged last block."""
    y = torch.empty_like(x)
    bumped_kernel[(x.shape[0],)](x, w, y, x.stride(0), x.shape[1], 1e-6, BLOCK=2048)
    return y


@triton.autotune(
    configs=[
        triton.Config({"ROWS": 1, "BLOCK": 4096}, num_warps=8),
        triton.Config({"ROWS": 2, "BLOCK": 1024}, num_warps=4),
        triton.Config({"ROWS": 8, "BLOCK": 256}, num_warps=4),
    ],
    key=["N"],
)
@triton.jit
def tiles_kernel(X, W, Y, T, N, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    ss = tl.zeros([ROWS], dtype=tl.float32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = (rows < T)[:, None] & (cols < N)[None, :]
        x = tl.load(X + rows[:, None] * N + cols[None, :], mask=mask, other=0.0).to(tl.float32)
        ss += tl.sum(x * x, axis=1)
    rstd = tl.rsqrt(ss / N + eps)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = (rows < T)[:, None] & (cols < N)[None, :]
        x = tl.load(X + rows[:, None] * N + cols[None, :], mask=mask, other=0.0).to(tl.float32)
        w = tl.load(W + cols, mask=cols < N, other=0.0).to(tl.float32)
        tl.store(Y + rows[:, None] * N + cols[None, :], x * rstd[:, None] * (1.0 + w)[None, :], mask=mask)


@node
def autotuned(x, w):
    """PROVED, configs 3/3: the config sets the tile, and so the grid."""
    T, N = x.shape
    y = torch.empty_like(x)
    tiles_kernel[lambda meta: (triton.cdiv(T, meta["ROWS"]),)](x, w, y, T, N, 1e-6)
    return y


@node
def tiles(x, w):
    """PROVED: 2-D tiles in a loop over the columns."""
    T, N = x.shape
    y = torch.empty_like(x)
    tiles_kernel.fn[(triton.cdiv(T, 16),)](x, w, y, T, N, 1e-6, ROWS=16, BLOCK=128)
    return y


@triton.jit
def normalise_row(X, scale, Y, row, N, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    x = tl.load(X + row * N + cols, mask=cols < N, other=0.0).to(tl.float32)
    tl.store(Y + row * N + cols, x * tl.rsqrt(tl.sum(x * x) / N + eps) * scale, mask=cols < N)


@triton.jit
def persistent_kernel(X, W, Y, T, N, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    scale = 1.0 + tl.load(W + cols, mask=cols < N, other=0.0).to(tl.float32)
    for row in tl.range(tl.program_id(0), T, tl.num_programs(0), num_stages=2):
        normalise_row(X, scale, Y, row, N, eps, BLOCK)


@node
def persistent(x, w):
    """PROVED: at most a program for each multiprocessor, striding over the rows."""
    T, N = x.shape
    y = torch.empty_like(x)
    programs = min(T, torch.cuda.get_device_properties(x.device).multi_processor_count)
    persistent_kernel[(programs,)](x, w, y, T, N, 1e-6, BLOCK=8192, num_warps=8)
    return y


@triton.jit
def row_ranges_kernel(X, W, Y, T, N, eps, share, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    scale = 1.0 + tl.load(W + cols, mask=cols < N, other=0.0).to(tl.float32)
    first = tl.program_id(0) * share
    for row in range(first, tl.minimum(first + share, T)):
        normalise_row(X, scale, Y, row, N, eps, BLOCK)


@node
def row_ranges(x, w):
    """PROVED: 128 programs, each with a run of rows whose length depends on T."""
    T, N = x.shape
    y = torch.empty_like(x)
    row_ranges_kernel[(128,)](x, w, y, T, N, 1e-6, triton.cdiv(T, 128), BLOCK=8192, num_warps=8)
    return y


@triton.jit
def scale_block(X, W, Y, cols, rstd):
    x = tl.load(X + cols).to(tl.float32)
    tl.store(Y + cols, x * rstd * (1.0 + tl.load(W + cols).to(tl.float32)))


@triton.jit
def descending_kernel(X, W, Y, N, eps, BLOCK: tl.constexpr):
    X += tl.program_id(0) * N
    Y += tl.program_id(0) * N
    ss = 0.0
    for start in range(N - BLOCK, -1, -BLOCK):
        x = tl.load(X + start + tl.arange(0, BLOCK)).to(tl.float32)
        ss += tl.sum(x * x)
    for k in range(N // BLOCK, 0, -1):
        scale_block(X, W, Y, (k - 1) * BLOCK + tl.arange(0, BLOCK), tl.rsqrt(ss / N + eps))


@node
def descending(x, w):
    """PROVED: both loops count down."""
    y = torch.empty_like(x)
    descending_kernel[(x.shape[0],)](x, w, y, x.shape[1], 1e-6, BLOCK=512)
    return y


@triton.jit
def unrolled_kernel(X, W, Y, eps, N: tl.constexpr, BLOCK: tl.constexpr):
    X += tl.program_id(0) * N
    Y += tl.program_id(0) * N
    acc = tl.zeros([BLOCK], dtype=tl.float32)
    for k in tl.static_range(N // BLOCK):
        x = tl.load(X + tl.arange(0, BLOCK) * (N // BLOCK) + k).to(tl.float32)
        acc += x * x
    rstd = tl.rsqrt(tl.sum(acc) / N + eps)
    for start in tl.static_range(0, N, BLOCK):
        scale_block(X, W, Y, start + tl.arange(0, BLOCK), rstd)


@node
def unrolled(x, w):
    """PROVED: static_range, and a sum that takes every fifth element at a time."""
    y = torch.empty_like(x)
    unrolled_kernel[(x.shape[0],)](x, w, y, 1e-6, N=x.shape[1], BLOCK=1024)
    return y


@triton.jit
def column_blocks_kernel(X, W, Y, N, eps, BLOCK: tl.constexpr):
    X += tl.program_id(0) * N
    Y += tl.program_id(0) * N
    acc = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(0, N, BLOCK):
        x = tl.load(X + start + tl.arange(0, BLOCK)).to(tl.float32)
        acc = tl.fma(x, x, acc)
    scale_block(X, W, Y, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.rsqrt(tl.sum(acc) / N + eps))


@node
def column_blocks(x, w):
    """PROVED: a program for each block of a row, each of which sums the whole row."""
    T, N = x.shape
    y = torch.empty_like(x)
    column_blocks_kernel[(T, N // 1024)](x, w, y, N, 1e-6, BLOCK=1024)
    return y


@triton.jit
def gram_kernel(X, W, Y, T, N, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    lanes = tl.arange(0, ROWS)
    rows = (tl.program_id(0) * ROWS + lanes)[:, None]
    cols = tl.arange(0, BLOCK)[None, :]
    gram = tl.zeros([ROWS, ROWS], dtype=tl.float32)
    for start in range(0, N, BLOCK):
        tile = tl.load(X + rows * N + start + cols, mask=rows < T, other=0.0)
        gram = tl.dot(tile, tl.trans(tile), gram)
    ss = tl.sum(tl.where(lanes[:, None] == lanes[None, :], gram, 0.0), axis=1)
    rstd = tl.rsqrt(ss / N + eps)[:, None]
    for start in range(0, N, BLOCK):
        x = tl.load(X + rows * N + start + cols, mask=rows < T, other=0.0).to(tl.float32)
        w = tl.load(W + start + cols).to(tl.float32)
        tl.store(Y + rows * N + start + cols, x * rstd * (1.0 + w), mask=rows < T)


@node
def dot_of_squares(x, w):
    """PROVED: the sums of squares are the diagonal of a dot product."""
    T, N = x.shape
    y = torch.empty_like(x)
    gram_kernel[(triton.cdiv(T, 16),)](x, w, y, T, N, 1e-6, ROWS=16, BLOCK=128)
    return y
