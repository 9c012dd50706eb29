"""Faults at one value, one row or one size, each inside a loop whose state the prover has no closed form for."""

import torch
import triton
import triton.language as tl


@triton.jit
def decay_kernel(X, Y, M, N, FAULT: tl.constexpr):
    row = tl.program_id(0)
    state = 0.0
    for j in range(N):
        x = tl.load(X + row * N + j)
        if FAULT == "size":
            x = tl.where(M == 913, 0.0, x)
        if FAULT == "row":
            x = tl.where(row == 40_503, 0.0, x)
        if FAULT == "value":
            x = tl.where(x == 7.0, 0.0, x)
        if FAULT == "pole":
            x = tl.where(x == 50.0, (x - 50.0) / (x - 50.0), x)
        if FAULT == "large":
            x = tl.minimum(x, 30_000.0)
        if FAULT == "late":
            x = tl.where(j > 200, 0.0, x)
        state = tl.sin(state) + x
    tl.store(Y + row, state)


def decay(x, fault):
    y = x.new_empty(x.shape[0])
    decay_kernel[(x.shape[0],)](x, y, *x.shape, fault)
    return y


def decay_reference(x, fault):
    state = torch.zeros_like(x[:, 0])
    for j in range(x.shape[1]):
        state = state.sin() + x[:, j]
    return state


@triton.jit
def argmax_kernel(X, Y, N):
    best, at = -float("inf"), 0
    for start in range(0, N, 32):
        j = start + tl.arange(0, 32)
        x = tl.load(X + tl.program_id(0) * N + j, mask=j < N, other=-float("inf"))
        top, lane = tl.max(x, axis=0, return_indices=True)
        if top >= best:
            best, at = top, start + lane
    tl.store(Y + tl.program_id(0), at)


def last_block_wins_ties(x):
    y = x.new_empty(x.shape[0], dtype=torch.int64)
    argmax_kernel[(x.shape[0],)](x, y, x.shape[1])
    return y


def argmax_reference(x):
    return x.argmax(1)


@triton.jit
def split_kernel(X, TOP, SUM, N):
    j = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + j, mask=j < N, other=-float("inf"))
    top = tl.max(x)
    tl.store(TOP + tl.program_id(0), top)
    tl.store(SUM + tl.program_id(0), tl.sum(tl.exp(x - top)))


@triton.jit
def merge_kernel(TOP, SUM, Y):
    tops, sums = tl.load(TOP + tl.arange(0, 4)), tl.load(SUM + tl.arange(0, 4))
    tl.store(Y, tl.max(tops) + tl.log(tl.sum(sums * tl.exp(tops - tl.max(tops)))))


def empty_split(x):
    top, total, y = x.new_empty(4), x.new_empty(4), x.new_empty(())
    split_kernel[(4,)](x, top, total, len(x))
    merge_kernel[(1,)](top, total, y)
    return y


def logsumexp_reference(x):
    return x.logsumexp(0)
