"""The kernels that beside_tilelens.py gives to both tools. `faulty=True` plants a fault, and False repairs it."""

import torch
import triton
import triton.language as tl


@triton.jit
def matmul_kernel(A, B, C, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(1).to(tl.int64) * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        ks = (start + tl.arange(0, BK)).to(tl.int64)
        a = tl.load(A + rows * K + ks[None, :], mask=(rows < M) & (ks[None, :] < K), other=0.0)
        b = tl.load(B + ks[:, None] * N + cols, mask=(ks[:, None] < K) & (cols < N), other=0.0)
        acc += tl.dot(a, b)
    tl.store(C + rows * N + cols, acc.to(tl.float16), mask=(rows < M) & (cols < N))


def matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty((M, N))
    matmul_kernel[(triton.cdiv(M, 64), triton.cdiv(N, 64))](a, b, c, M, N, K, BM=64, BN=64, BK=32)
    return c


@triton.jit
def grouped_kernel(A, B, C, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr):
    """A flat grid in grouped order, with rows and columns that wrap around and pointers that advance."""
    pid = tl.program_id(0)
    per_group = GROUP * tl.cdiv(N, BN)
    first = pid // per_group * GROUP
    height = tl.minimum(tl.cdiv(M, BM) - first, GROUP)
    rows = (first + pid % per_group % height) * BM + tl.arange(0, BM)
    cols = pid % per_group // height * BN + tl.arange(0, BN)
    ks = tl.arange(0, BK)
    a_tile = A + (rows % M)[:, None] * K + ks[None, :]
    b_tile = B + ks[:, None] * N + (cols % N)[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        a = tl.load(a_tile, mask=ks[None, :] < K - start, other=0.0)
        b = tl.load(b_tile, mask=ks[:, None] < K - start, other=0.0)
        acc += tl.dot(a, b)
        a_tile += BK
        b_tile += BK * N
    inside = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(C + rows[:, None] * N + cols[None, :], acc.to(tl.float16), mask=inside)


def grouped_matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty((M, N))
    grouped_kernel[(triton.cdiv(M, 64) * triton.cdiv(N, 64),)](a, b, c, M, N, K, BM=64, BN=64, BK=32, GROUP=8)
    return c


@triton.jit
def double_kernel(X, Y, n, MASKED: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(X + i, mask=i < n) if MASKED else tl.load(X + i)
    tl.store(Y + i, 2 * x, mask=i < n)


def missing_mask(x, faulty):
    y, n = torch.empty_like(x), x.shape[0]
    double_kernel[(triton.cdiv(n, 128),)](x, y, n, MASKED=not faulty)
    return y


def short_grid(x, faulty):
    y, n = torch.empty_like(x), x.shape[0]
    double_kernel[(n // 128 if faulty else triton.cdiv(n, 128),)](x, y, n, MASKED=True)
    return y


def uninitialised_read(x, faulty):
    y, n = torch.empty_like(x), x.shape[0]
    scratch = torch.empty_like(x) if faulty else torch.zeros_like(x)
    double_kernel[(triton.cdiv(n, 128),)](scratch, y, n, MASKED=True)
    return y


@triton.jit
def row_heads_kernel(X, Y, stride, WIDE: tl.constexpr):
    row = tl.program_id(0)
    if WIDE:
        row = row.to(tl.int64)
    cols = tl.arange(0, 16)
    tl.store(Y + row * 16 + cols, tl.load(X + row * stride + cols))


def int32_wrap(x, faulty):
    y = x.new_empty((x.shape[0], 16))
    row_heads_kernel[(x.shape[0],)](x, y, x.stride(0), WIDE=not faulty)
    return y


def stride_too_large(x, faulty):
    y = x.new_empty((x.shape[0], 16))
    row_heads_kernel[(x.shape[0],)](x, y, x.stride(0) * (2 if faulty else 1), WIDE=True)
    return y


def wrong_stride_in_bounds(x, faulty):
    y = x.new_empty((x.shape[0], 16))
    row_heads_kernel[(x.shape[0],)](x, y, x.stride(1 if faulty else 0), WIDE=True)
    return y


@triton.jit
def total_kernel(X, TOTAL, n, ATOMIC: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    part = tl.sum(tl.load(X + i, mask=i < n, other=0.0), axis=0)
    if ATOMIC:
        tl.atomic_add(TOTAL, part)
    else:
        tl.store(TOTAL, tl.load(TOTAL) + part)


def race(x, faulty):
    total, n = x.new_zeros(1), x.shape[0]
    total_kernel[(triton.cdiv(n, 128),)](x, total, n, ATOMIC=not faulty)
    return total


@triton.jit
def lookup_kernel(TABLE, IDS, Y, GUARDED: tl.constexpr):
    token = tl.program_id(0)
    index = tl.load(IDS + token)
    cols = tl.arange(0, 16)
    source = TABLE + index * 16 + cols
    row = tl.load(source, mask=index >= 0, other=0.0) if GUARDED else tl.load(source)
    tl.store(Y + token * 16 + cols, row)


def padding_index(table, ids, faulty):
    """An id of -1 means padding."""
    y = table.new_empty((ids.shape[0], 16))
    lookup_kernel[(ids.shape[0],)](table, ids, y, GUARDED=not faulty)
    return y
