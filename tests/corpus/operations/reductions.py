"""Sums and maxima along an axis of any length."""

import triton
import triton.language as tl


@triton.jit
def row_sum_kernel(X, Y, N, stop, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    acc = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(0, stop, BLOCK):  # suspect: row_sum_first_block, row_sum_drops_tail
        cols = start + tl.arange(0, BLOCK)
        if MASKED:
            acc += tl.load(X + row * N + cols, mask=cols < N, other=0.0)  # suspect: any
        else:
            acc += tl.load(X + row * N + cols)  # suspect: row_sum_unmasked
    tl.store(Y + row, tl.sum(acc))  # suspect: any


def sum_rows(x, stop, masked=True, block=256):
    y = x.new_empty(x.shape[0])
    row_sum_kernel[(x.shape[0],)](x, y, x.shape[1], stop, MASKED=masked, BLOCK=block)
    return y


def row_sum_loop(x):
    """PROVED for row_sum: a loop over blocks."""
    return sum_rows(x, x.shape[1])


def row_sum_one_block(x):
    """PROVED for row_sum: the block is the next power of two, so it changes with the width."""
    return sum_rows(x, 1, block=triton.next_power_of_2(x.shape[1]))


def row_sum_first_block(x):
    """COUNTEREXAMPLE for row_sum at M=1 N=257: stops after one block."""
    return sum_rows(x, 256)


def row_sum_drops_tail(x):
    """COUNTEREXAMPLE for row_sum at M=1 N=257: a last block of one element is skipped."""
    return sum_rows(x, max(x.shape[1] - 1, 1))


def row_sum_unmasked(x):
    """UNSAFE for row_sum at M=1 N=1: is safe only when the block divides the width."""
    return sum_rows(x, x.shape[1], masked=False)


@triton.jit
def column_sum_kernel(X, Y, M, N, step, BM: tl.constexpr, BN: tl.constexpr):
    cols = tl.program_id(0) * BN + tl.arange(0, BN)
    acc = tl.zeros([BN], dtype=tl.float32)
    for start in range(0, M, step):  # suspect: column_sum_overlaps
        rows = start + tl.arange(0, BM)[:, None]
        inside = (rows < M) & (cols[None, :] < N)
        x = tl.load(X + rows * N + cols[None, :], mask=inside, other=0.0)  # suspect: column_sum_overlaps
        acc += tl.sum(x, axis=0)  # suspect: column_sum_overlaps
    tl.store(Y + cols, acc, mask=cols < N)  # suspect: any


def sum_columns(x, step):
    M, N = x.shape
    y = x.new_empty(N)
    column_sum_kernel[(triton.cdiv(N, 64),)](x, y, M, N, step, BM=32, BN=64)
    return y


def column_sum_loop(x):
    """PROVED for column_sum: a loop over tiles of rows."""
    return sum_columns(x, 32)


def column_sum_overlaps(x):
    """COUNTEREXAMPLE for column_sum at M=32 N=1: tiles of 32 rows start 31 apart."""
    return sum_columns(x, 31)


@triton.jit
def column_parts_kernel(X, Y, M, N, ATOMIC: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(1) * BN + tl.arange(0, BN)
    part = tl.sum(tl.load(X + rows * N + cols[None, :], mask=(rows < M) & (cols[None, :] < N), other=0.0), axis=0)
    if ATOMIC:
        tl.atomic_add(Y + cols, part, mask=cols < N)
    else:
        tl.store(Y + cols, part, mask=cols < N)  # suspect: column_sum_stores_collide


def sum_column_parts(x, atomic):
    M, N = x.shape
    y = x.new_zeros(N)
    column_parts_kernel[(triton.cdiv(M, 32), triton.cdiv(N, 64))](x, y, M, N, ATOMIC=atomic, BM=32, BN=64)
    return y


def column_sum_atomic(x):
    """PROVED for column_sum: each tile adds its part atomically."""
    return sum_column_parts(x, atomic=True)


def column_sum_stores_collide(x):
    """RACE for column_sum at M=33 N=1: each tile stores its part in the same place."""
    return sum_column_parts(x, atomic=False)


@triton.jit
def row_max_kernel(X, Y, N, PADDING: tl.constexpr, BLOCK: tl.constexpr):
    X += tl.program_id(0) * N
    best = tl.full([BLOCK], float("-inf"), dtype=tl.float32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        best = tl.maximum(best, tl.load(X + cols, mask=cols < N, other=PADDING))  # suspect: row_max_pads_with_zero
    tl.store(Y + tl.program_id(0), tl.max(best, axis=0))  # suspect: any


def max_of_rows(x, padding):
    y = x.new_empty(x.shape[0])
    row_max_kernel[(x.shape[0],)](x, y, x.shape[1], PADDING=padding, BLOCK=256)
    return y


def row_max_loop(x):
    """PROVED for row_max: pads with -inf."""
    return max_of_rows(x, float("-inf"))


def row_max_pads_with_zero(x):
    """COUNTEREXAMPLE for row_max at M=1 N=1: wrong when the whole row is negative."""
    return max_of_rows(x, 0.0)
