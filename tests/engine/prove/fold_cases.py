"""Reductions of integers, of terms that are compared one by one, and of prefetched ones. FAULT makes each wrong."""

import torch
import triton
import triton.language as tl
from proof_cases import case

SMALL, WIDE, FLOATS = ("x=i32[N] in -50..50",), ("x=i32[N]",), ("x=f32[N]", "y=f32[N]")
BOUND = "N <= 4096"


def into(dtype, size=(), fill=0, split=False):
    def caller(launch):
        def run(x, *others):
            out = x.new_full(x.shape if size is None else size, fill, dtype=dtype)
            launch(triton.cdiv(len(x), 16) if split else 1)(x, *others, out, len(x))
            return out

        return run

    return caller


@triton.jit
def _block(start, N):
    i = start + tl.arange(0, 16)
    return i, i < N


@triton.jit
def histogram(X, Out, N, FAULT: tl.constexpr):
    i, inside = _block(tl.program_id(0) * 16, N)
    tl.atomic_add(Out + tl.load(X + i, inside, 0), 1, inside | FAULT)


@triton.jit
def atomic_total(X, Out, N, FAULT: tl.constexpr):
    i, inside = _block(tl.program_id(0) * 16, N)
    x = tl.load(X + i, inside, 0)
    tl.atomic_add(Out, tl.sum(x if FAULT else x.to(tl.int64)).to(tl.int64))


@triton.jit
def atomic_greatest(X, Out, N, FAULT: tl.constexpr):
    i, inside = _block(tl.program_id(0) * 16, N)
    tl.atomic_max(Out, tl.max(tl.load(X + i, inside, -49 if FAULT else -50)))


@triton.jit
def running_least(X, Out, N, FAULT: tl.constexpr):
    best = tl.full([16], 2**31 - 1 - FAULT, tl.int32)
    for start in range(0, N, 16):
        i, inside = _block(start, N)
        best = tl.where(inside, tl.minimum(best, tl.load(X + i, inside)), best)
    tl.store(Out, tl.min(best))


@triton.jit
def narrow_total(X, Out, N, FAULT: tl.constexpr):
    total = 0
    for start in range(0, N, 16):
        i, inside = _block(start, N)
        total += tl.sum(tl.load(X + i, inside, 0) * 10000)
    tl.store(Out, total.to(tl.int16) if FAULT else total)


@triton.jit
def wrapping_total(X, Out, N, FAULT: tl.constexpr):
    total = 0
    for start in range(0, N, 16):
        i, inside = _block(start, N)
        x = tl.load(X + i, inside, 0)
        total += tl.sum((x * 6) // 2 if FAULT else x * 3)
    tl.store(Out, total)


@triton.jit
def low_bytes(X, Out, N, FAULT: tl.constexpr):
    i, inside = _block(tl.program_id(0) * 16, N)
    x = tl.load(X + i, inside)
    tl.store(Out + i, x.to(tl.int8 if FAULT else tl.uint8).to(tl.int32) + (x.to(tl.uint32) >> 28).to(tl.int32), inside)


@triton.jit
def floored(X, Out, N, FAULT: tl.constexpr):
    i, inside = _block(tl.program_id(0) * 16, N)
    x = tl.load(X + i, inside)
    tl.store(Out + i, tl.where((x if FAULT else x % 3) < 0, x // 3 - 1, x // 3), inside)


@triton.jit
def _mixed(X, Y, i, inside, N):
    return tl.load(X + i // 2, inside, 0.0) * i + tl.load(Y + tl.minimum(i + 1, N - 1), inside, 0.0)


def mixed(x, y):
    i = torch.arange(len(x))
    return x[i // 2] * i + y[(i + 1).clamp(max=len(x) - 1)]


@triton.jit
def mixed_total(X, Y, Out, N, FAULT: tl.constexpr):
    total = 0.0
    for block in range(tl.cdiv(N, 16) - 1, -1, -1):
        i, inside = _block(block * 16, N)
        total += tl.sum(_mixed(X, Y, i, inside & (i != 77) if FAULT else inside, N))
    tl.store(Out, total)


@triton.jit
def mixed_prefixes(X, Y, Out, N, FAULT: tl.constexpr):
    total = 0.0
    for start in range(0, N, 16):
        i, inside = _block(start, N)
        terms = _mixed(X, Y, i, inside, N)
        tl.store(Out + i, total + tl.cumsum(terms), inside)
        total = tl.sum(terms) + (0.0 if FAULT else total)


@triton.jit
def cancelled_pole(X, Y, Out, N, FAULT: tl.constexpr):
    total = 0.0
    for start in range(0, N, 16):
        i, inside = _block(start, N)
        y = tl.load(Y + i, inside, 1.0)
        total += tl.sum(tl.load(X + i // 2, inside, 0.0) * (y * y / y if FAULT else y))
    tl.store(Out, total)


@triton.jit
def _scores(X, Y, start, N):
    i, inside = _block(start, N)
    return tl.load(X + i, inside, 0.0) * tl.load(Y + i, inside, 0.0)


@triton.jit
def pipelined_logsumexp(X, Y, Out, N, FAULT: tl.constexpr):
    top, weight, scores = -float("inf"), 0.0, _scores(X, Y, 16 * FAULT, N)
    for start in range(0, N, 16):
        following = _scores(X, Y, start + 16, N)
        scores = tl.where(_block(start, N)[1], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores))
        top, weight, scores = higher, weight * tl.exp(top - higher) + tl.sum(tl.exp(scores - higher)), following
    tl.store(Out, top + tl.log(weight))


@triton.jit
def narrowed_greatest(X, Out, N, FAULT: tl.constexpr):
    best = tl.full((), -(2**31), tl.int32 if FAULT else tl.int64)
    for i in range(N):
        best = tl.maximum(best, tl.load(X + i).to(tl.int64) * 2**26).to(best.dtype)
    tl.store(Out, best)


@triton.jit
def positive_after_the_first(X, Out, N, FAULT: tl.constexpr):
    weight = 0 if FAULT else 1
    for i in range(N):
        tl.store(Out + i, tl.where(weight > 0, tl.load(X + i), 0))
        weight = tl.sum((i + 1) * (tl.arange(0, 4) + 1))


@triton.jit
def hashed_trips(X, Out, N, FAULT: tl.constexpr):
    i = tl.program_id(0)
    key = tl.load(X + i).to(tl.uint32 if FAULT else tl.int64) * 40503
    trips, done = tl.load(X + key % 7) % 4, 0
    while done < trips:
        done += 1
    tl.store(Out + i, done)


def each_element(launch):
    def run(x):
        launch(len(x))(x, out := torch.empty_like(x), len(x))
        return out

    return run


def counts(x):
    return x.new_zeros(8).scatter_add(0, x.long(), torch.ones_like(x))


def bytes_and_top(x):
    return x % 256 + (x.long() % 2**32 // 2**28).int()


case(histogram, into(torch.int32, (8,), split=True), counts, ("x=i32[N] in 0..7",), BOUND)
case(atomic_total, into(torch.int64, split=True), lambda x: x.sum(), WIDE, BOUND)
case(atomic_greatest, into(torch.int32, fill=-50, split=True), lambda x: x.max(), SMALL, BOUND)
case(running_least, into(torch.int32), lambda x: x.min(), WIDE, BOUND)
case(narrow_total, into(torch.int64), lambda x: (x * 10000).sum(), SMALL, BOUND)
case(wrapping_total, into(torch.int32), lambda x: (x * 3).sum().int(), WIDE, BOUND)
case(low_bytes, into(torch.int32, None, split=True), bytes_and_top, WIDE, BOUND)
case(floored, into(torch.int32, None, split=True), lambda x: x // 3, WIDE, BOUND)
case(mixed_total, into(torch.float32), lambda x, y: mixed(x, y).sum(), FLOATS, BOUND)
case(mixed_prefixes, into(torch.float32, None), lambda x, y: mixed(x, y).cumsum(0), FLOATS, BOUND)
case(pipelined_logsumexp, into(torch.float32), lambda x, y: (x * y).logsumexp(0), FLOATS, BOUND)
case(positive_after_the_first, into(torch.int32, None), lambda x: x.clone(), WIDE, BOUND)
case(hashed_trips, each_element, lambda x: x[x.long() * 40503 % 7] % 4, ("x=i32[N] in 0..1000000",), "7 <= N <= 64")
case(cancelled_pole, into(torch.float32), lambda x, y: x[torch.arange(len(x)) // 2] @ y, FLOATS, BOUND)
case(narrowed_greatest, into(torch.int32), lambda x: (x.long() * 2**26).max().clamp(min=-(2**31)).int(), SMALL, BOUND)
