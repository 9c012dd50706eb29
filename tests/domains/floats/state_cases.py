"""Kernels that carry state, each equal to its reference over the reals. With FAULT, one is unstable in floats."""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers

NEG = tl.constexpr(float("-inf"))


class Case(NamedTuple):
    run: object
    reference: object
    args: tuple
    where: tuple
    right: bool


CASES = {}


def case(reference, *args, where="N <= 4096", whole=False, dtype=torch.float32, faults=(1,)):
    def register(kernel):
        for fault in (0, *faults):
            name = kernel.__name__ + (f"_fault_{fault}" if fault else "")
            CASES[name] = Case(_caller(kernel, fault, whole, dtype, len(args)), reference, args, (where,), not fault)
        return kernel

    return register


def _caller(kernel, fault, whole, dtype, arity):
    def run(a, x):
        out = x.new_empty(x.shape if whole else (), dtype=dtype)
        kernel[(1,)](*(a, x)[-arity:], out, x.shape[0], FAULT=fault)
        return out

    return run if arity == 2 else lambda x: run(x, x)


X, A = "x=f32[N]", "a=f32[N]"
short = partial(case, where="N <= 64")


@triton.jit
def _narrowed(x, IS_NARROW: tl.constexpr):
    return x.to(tl.bfloat16).to(tl.float32) if IS_NARROW else x


@triton.jit
def _add(a, b):
    return a + b


@triton.jit
def _narrow_add(a, b):
    return _narrowed(a + b, True)


@short(lambda x: x.sum(), X)
@triton.jit
def sum_by_combiner(X, Out, N, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    x = tl.load(X + i, i < N, 0.0)
    tl.store(Out, tl.reduce(x, 0, _narrow_add) if FAULT else tl.reduce(x, 0, _add))


@case(lambda x: x.prod(), X)
@triton.jit
def product(X, Out, N, FAULT: tl.constexpr):
    total = tl.full([16], 1.0, tl.float32)
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        total = _narrowed(total * tl.load(X + i, i < N, 1.0), FAULT)
    tl.store(Out, triton_helpers.prod(total, 0))


@case(lambda a, x: (a * x).argmax(), A, X, dtype=torch.int64, faults=(1, 2))
@triton.jit
def best_score(A, X, Out, N, FAULT: tl.constexpr):
    best, at = NEG, 0
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        score = _narrowed(tl.load(A + i, i < N, 0.0) * tl.load(X + i, i < N, 0.0), FAULT == 1)
        score = (score + 1e9) - 1e9 if FAULT == 2 else score
        top, top_at = tl.max(tl.where(i < N, score, NEG), 0, return_indices=True)
        at = tl.where(top > best, start + top_at, at)
        best = tl.maximum(best, top)
    tl.store(Out, at)


def recurrence(a, x):
    h, out = torch.zeros_like(x[0]), []
    for t in range(x.shape[0]):
        h = a[t] * h + x[t]
        out.append(h)
    return torch.stack(out)


@case(recurrence, A, X, whole=True, faults=(1, 2))
@triton.jit
def step_by_step(A, X, Out, N, FAULT: tl.constexpr):
    h = 0.0
    for t in range(N):
        a, x = tl.load(A + t), tl.load(X + t)
        new = h + ((a - 1) * h + x) if FAULT == 2 else a * h + x
        tl.store(Out + t, new)
        h = _narrowed(new, FAULT == 1)


@triton.jit
def _compose(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@case(lambda a, x: recurrence(a.sigmoid(), x), A, X, whole=True, faults=(1, 2))
@triton.jit
def gated_chunks(A, X, Out, N, FAULT: tl.constexpr):
    carry, lane = 0.0, tl.arange(0, 16)
    for start in range(0, N, 16):
        i = start + lane
        a = _narrowed(tl.sigmoid(tl.load(A + i, i < N, 0.0)), FAULT == 2)
        scale, h = tl.associative_scan((a, tl.load(X + i, i < N, 0.0)), 0, _compose)
        h += carry * scale
        tl.store(Out + i, h, i < N)
        carry = _narrowed(tl.sum(tl.where(lane == 15, h, 0.0), 0), FAULT == 1)


def selective(a, x):
    h, out, rates = x.new_zeros(8), [], torch.arange(8, device=x.device) + 1.0
    for t in range(x.shape[0]):
        h = (a[t] * rates).exp() * h + x[t]
        out.append((h * rates).sum())
    return torch.stack(out)


@case(selective, A, X, whole=True)
@triton.jit
def selective_scan(A, X, Out, N, FAULT: tl.constexpr):
    h, rates = tl.zeros([8], tl.float32), tl.arange(0, 8) + 1.0
    for t in range(N):
        h = _narrowed(tl.exp(tl.load(A + t) * rates) * h + tl.load(X + t), FAULT)
        tl.store(Out + t, tl.sum(h * rates, 0))


def variance(x):
    return x.var(correction=0)


@case(variance, X, faults=(1, 2, 3, 4))
@triton.jit
def welford(X, Out, N, FAULT: tl.constexpr):
    mean, m2 = 0.0, 0.0
    for i in range(N):
        x = tl.load(X + i)
        new = mean + (x - mean) * _narrowed(1.0 / (i + 1), True) if FAULT == 4 else mean + (x - mean) / (i + 1)
        new = _narrowed(new, FAULT == 1)
        if FAULT == 2:
            m2 += x * x + i * mean * mean - (i + 1) * new * new
        elif FAULT == 3:
            m2 += (x - mean) * x - (x - mean) * new
        else:
            m2 += (x - mean) * (x - new)
        mean = new
    tl.store(Out, m2 / N)


@triton.jit
def _merge_squares(mean_a, m2_a, n_a, mean_b, m2_b, n_b):
    n = n_a + n_b
    mean = (n_a * mean_a + n_b * mean_b) / tl.maximum(n, 1.0)
    return mean, m2_a + m2_b + n_a * mean_a * mean_a + n_b * mean_b * mean_b - n * mean * mean, n


@short(variance, X)
@triton.jit
def chan(X, Out, N, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    x, zeros, n = tl.load(X + i, i < N, 0.0), tl.zeros([64], tl.float32), (i < N).to(tl.float32)
    if FAULT:
        _, m2, n = tl.reduce((x, zeros, n), 0, _merge_squares)
    else:
        _, m2, n = triton_helpers.welford(x, zeros, n, 0)
    tl.store(Out, m2 / n)


@case(lambda x: x.mean(), X)
@triton.jit
def running_mean(X, Out, N, FAULT: tl.constexpr):
    mean, n = 0.0, 0.0
    for i in range(N):
        n += 1
        mean = _narrowed(mean + (tl.load(X + i) - mean) / n, FAULT)
    tl.store(Out, mean)


@case(lambda x: x.sum(), X, where="N <= 100000000", faults=(1, 2))
@triton.jit
def kahan(X, Out, N, FAULT: tl.constexpr):
    total, lost = 0.0, 0.0
    for i in range(N):
        y = tl.load(X + i) - lost
        new = total + y
        lost = new - (total + y) if FAULT == 1 else (new - total) - y
        total = _narrowed(new, FAULT == 2)
    tl.store(Out, total)


@case(lambda x: x.sum(), X)
@triton.jit
def neumaier(X, Out, N, FAULT: tl.constexpr):
    total, lost = 0.0, 0.0
    for i in range(N):
        x = tl.load(X + i)
        new = total + x
        lost += tl.where(tl.abs(total) >= tl.abs(x), (total - new) + x, (x - new) + total)
        total = new
    tl.store(Out, total + lost * (1e9 if FAULT else 1.0))


def pooled(a, x):
    return (a.softmax(0) * x).sum()


@triton.jit
def _merge_weights(m_a, l_a, acc_a, m_b, l_b, acc_b):
    m = tl.maximum(m_a, m_b)
    shift = tl.where(m == NEG, 0.0, m)
    a, b = tl.exp(m_a - shift), tl.exp(m_b - shift)
    return m, l_a * a + l_b * b, acc_a * a + acc_b * b


@short(pooled, A, X)
@triton.jit
def softmax_by_combiner(A, X, Out, N, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    s, x = tl.load(A + i, i < N, NEG), tl.load(X + i, i < N, 0.0)
    weight = tl.exp(s) if FAULT else tl.where(i < N, 1.0, 0.0)
    _, total, acc = tl.reduce((tl.where(i < N, 0.0, NEG) if FAULT else s, weight, x * weight), 0, _merge_weights)
    tl.store(Out, acc / total)


@case(lambda x: x.logsumexp(0), X, where="N <= 16", faults=())
@triton.jit
def softmax_in_one_trip(X, Out, N, FAULT: tl.constexpr):
    m, total = tl.full([16], NEG, tl.float32), tl.zeros([16], tl.float32)
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        top, more = triton_helpers.online_softmax_combine(m, total, tl.load(X + i, i < N, 0.0), False)
        m, total = tl.where(i < N, top, m), tl.where(i < N, more, total)
    top, more = triton_helpers.online_softmax_reduce(m, total, 0, False)
    tl.store(Out, top + tl.log(more))


@case(lambda x: x.logsumexp(0), X, faults=(1, 2))
@triton.jit
def carried_logarithm(X, Out, N, FAULT: tl.constexpr):
    lse = NEG
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        s = tl.load(X + i, i < N, NEG)
        top = tl.maximum(lse, tl.load(X + start) if FAULT == 1 else tl.max(s, 0))
        lse = _narrowed(top + tl.log(tl.exp(lse - top) + tl.sum(tl.exp(s - top), 0)), FAULT == 2)
    tl.store(Out, lse)


@triton.jit
def _moments_of_parts(X, Parts, N, SHARE: tl.constexpr):
    mean, m2, n = tl.zeros([16], tl.float32), tl.zeros([16], tl.float32), tl.zeros([16], tl.float32)
    for start in range(0, SHARE, 16):
        i = tl.program_id(0) * SHARE + start + tl.arange(0, 16)
        new_mean, new_m2, new_n = triton_helpers.welford_reduce(tl.load(X + i, i < N, 0.0), mean, m2, n, start == 0)
        mean, m2, n = tl.where(i < N, new_mean, mean), tl.where(i < N, new_m2, m2), tl.where(i < N, new_n, n)
    mean, m2, n = triton_helpers.welford(mean, m2, n, 0)
    tl.store(Parts + 3 * tl.program_id(0), mean)
    tl.store(Parts + 3 * tl.program_id(0) + 1, m2)
    tl.store(Parts + 3 * tl.program_id(0) + 2, n)


@triton.jit
def _merge_parts(Parts, Out, P):
    p = tl.arange(0, 16)
    mean, m2 = tl.load(Parts + 3 * p, p < P, 0.0), tl.load(Parts + 3 * p + 1, p < P, 0.0)
    _, m2, n = triton_helpers.welford(mean, m2, tl.load(Parts + 3 * p + 2, p < P, 0.0), 0)
    tl.store(Out, m2 / n)


def across_programs(x):
    count = triton.cdiv(x.shape[0], 256)
    parts, out = x.new_empty(count, 3), x.new_empty(())
    _moments_of_parts[(count,)](x, parts, x.shape[0], 256)
    _merge_parts[(1,)](parts, out, count)
    return out


CASES["across_programs"] = Case(across_programs, variance, (X,), ("N <= 4096",), True)
