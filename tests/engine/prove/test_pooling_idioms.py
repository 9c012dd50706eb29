"""Counts, flags and windows as model-written kernels have them, each beside slips that must not pass."""

import pytest
from idioms import assert_proved, each, with_slip

FLOAT_COUNT = """
@triton.jit
def kernel(X, Y, N, B: tl.constexpr):
    total, count = 0.0, 0.0
    for start in range(0, N, B):
        j = start + tl.arange(0, B)
        total += tl.sum(tl.load(X + tl.program_id(0) * N + j, mask=j < N, other=0.0))
        count += tl.sum((j < N).to(tl.float32))
    tl.store(Y + tl.program_id(0), tl.where(count > 0, total / count, 0.0))

def run(x):
    kernel[(len(x),)](x, y := x.new_empty(len(x)), x.shape[1], 32)
    return y

def reference(x):
    return x.mean(1)
"""

FLAG = """
@triton.jit
def kernel(X, Y, N, taps, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    total, seen = tl.zeros((B,), tl.float32), tl.zeros((B,), tl.int32)
    for t in range(taps):
        inside = at + t - 12 >= 0
        total += tl.load(X + at + t - 12, mask=inside & (at < N), other=0.0)
        seen = tl.where(inside, 1, seen)
    tl.store(Y + at, tl.where(seen == 1, total, 7.0), mask=at < N)

def run(x):
    kernel[(triton.cdiv(len(x), 32),)](x, y := torch.empty_like(x), len(x), 10, 32)
    return y

def reference(x):
    sums = F.pad(x, (12, 0)).unfold(0, 10, 1).sum(1)[: len(x)]
    return torch.where(torch.arange(len(x), device=x.device) >= 3, sums, 7.0)
"""
BOOLEAN_FLAG = (
    FLAG.replace("tl.int32", "tl.int1").replace("tl.where(inside, 1, seen)", "seen | inside").replace(" == 1", "")
)

POOLED_MEAN = """
@triton.jit
def kernel(X, Y, H, W, K):
    total = 0.0
    for window in range(H // K * (W // K)):
        top = -float("inf")
        for i in range(K):
            for j in range(K):
                row, column = window // (W // K) * K + i, window % (W // K) * K + j
                top = tl.maximum(top, tl.load(X + (tl.program_id(0) * H + row) * W + column))
        total += top
    tl.store(Y + tl.program_id(0), tl.maximum(total / (H // K * (W // K)), 0.0))

def run(x):
    kernel[(len(x),)](x, y := x.new_empty(len(x)), *x.shape[1:], 2)
    return y

def reference(x):
    return F.max_pool2d(x, 2).mean((1, 2)).relu()
"""

PAIRS = """
@triton.jit
def kernel(X, Y, W):
    corner, total = X + 4 * tl.program_id(0) * W + 4 * tl.program_id(1), 0.0
    for i in range(0, 4, 2):
        for j in range(0, 4, 2):
            at = corner + i * W + j
            total += tl.load(at) + tl.load(at + 1) + tl.load(at + W) + tl.load(at + W + 1)
    tl.store(Y + tl.program_id(0) * (W // 4) + tl.program_id(1), total / 16)

def run(x):
    kernel[(y := x.new_empty(len(x) // 4, x.shape[1] // 4)).shape](x, y, x.shape[1])
    return y

def reference(x):
    return F.avg_pool2d(F.avg_pool2d(x[None], 2), 2)[0]
"""

SCATTERED = """
@triton.jit
def kernel(X, W, Y, total, L, K, B: tl.constexpr):
    p = tl.program_id(0) * B + tl.arange(0, B)
    v = tl.load(X + p, mask=p < total, other=0.0)
    for k in range(K):
        at = 2 * (p % L) - 2 + k
        inside = (p < total) & (at >= 0) & (at < 2 * L - 1)
        tl.atomic_add(Y + at, v * tl.load(W + p // L * K + k, mask=inside, other=0.0), mask=inside)

def run(x, w):
    y = x.new_zeros(1, 2 * x.shape[1] - 1)
    kernel[(triton.cdiv(x.numel(), 32),)](x, w, y, x.numel(), x.shape[1], 5, 32)
    return y

def reference(x, w):
    return F.conv_transpose1d(x, w, stride=2, padding=2)
"""

GUARD = """
@triton.jit
def kernel(X, Y, N, B: tl.constexpr):
    j = tl.arange(0, B)
    for start in range(0, N, B):
        if tl.sum(start + j < N) > 0:
            tl.store(Y + start + j, tl.load(X + start + j) + 1)

def run(x):
    kernel[(1,)](x, y := torch.empty_like(x), len(x), 4)
    return y

def reference(x):
    return x + 1
"""

BLOCKS = """
@triton.jit
def kernel(X, Y, N, B: tl.constexpr):
    total, start = 0.0, 0
    while start < N:
        end = start + tl.minimum(B, N - start)
        for k in range(start, end):
            total += tl.load(X + k)
        start = end
    tl.store(Y, total)

def run(x):
    kernel[(1,)](x, y := x.new_empty(()), len(x), 32)
    return y

def reference(x):
    return x.sum()
"""

SIGNED = """
@triton.jit
def kernel(X, Y, N, scale, B: tl.constexpr):
    best = tl.where(scale >= 0, float("inf"), -float("inf"))
    for start in range(0, N, B):
        j = start + tl.arange(0, B)
        v = tl.load(X + j, mask=j < N, other=tl.where(scale >= 0, float("inf"), -float("inf")))
        if scale >= 0:
            best = tl.minimum(best, tl.min(v))
        else:
            best = tl.maximum(best, tl.max(v))
    tl.store(Y, best * scale)

def run(x):
    kernel[(1,)](x, y := x.new_empty(()), len(x), -0.3, 32)
    return y

def reference(x):
    return (x * -0.3).min()
"""

VECTOR = {"args": ["x=f32[N]"], "where": ["N <= 4096"]}
IDIOMS = {
    "float count": (FLOAT_COUNT, {"args": ["x=f32[M,N]"], "where": ["M <= 64", "2 <= N <= 4096"]}),
    "flag": (FLAG, VECTOR),
    "boolean flag": (BOOLEAN_FLAG, VECTOR),
    "pooled mean": (POOLED_MEAN, {"args": ["x=f32[3,14,22]"]}),
    "sign of a scale": (SIGNED, VECTOR),
    "whole scale": (SIGNED.replace("-0.3", "2.0"), VECTOR),
    "blocks": (BLOCKS, {"args": ["x=f32[N]"], "where": ["2 <= N <= 4096"]}),
    "full mask": (GUARD, {"args": ["x=f32[4]"]}),
    "pairs": (PAIRS, {"args": ["x=f32[12,20]"]}),
    "scattered": (SCATTERED, {"args": ["x=f32[6,24]", "w=f32[6,1,5]"]}),
}
SLIPS = {
    "float count": [("count > 0", "count <= 0"), ("count > 0", "count > 2"), ("(j < N).to", "(j <= N).to")],
    "flag": [("inside, 1, seen", "inside, t, seen"), ("inside, 1, seen", "~inside, 1, seen")],
    "boolean flag": [("seen | inside", "seen & inside"), ("seen | inside", "seen ^ inside")],
    "pooled mean": [("window // (W // K)", "window // (H // K) % (H // K)"), ("j in range(K)", "j in range(1, K)")],
    "sign of a scale": [("if scale >= 0", "if scale <= 0"), ("if scale >= 0", "if scale != 0")],
    "whole scale": [("if scale >= 0", "if scale > 2")],
    "blocks": [("start < N", "start < N - 1"), ("start = end", "start = end + 1")],
    "full mask": [("> 0:", "> 4:")],
    "pairs": [("at + W + 1", "at + 1"), ("j in range(0, 4, 2)", "j in range(0, 2, 1)")],
    "scattered": [("- 2 + k", "- 1 + k"), ("(at >= 0)", "(at >= 1)")],
}


@pytest.mark.parametrize("name", IDIOMS)
def test_it_is_proved(name):
    assert_proved(*IDIOMS[name])


@pytest.mark.parametrize(("name", "old", "new"), each(SLIPS))
def test_a_slip_fails(name, old, new):
    assert with_slip(IDIOMS[name], old, new) == "FAILED"
