"""Of many stores, launches or configs, exactly one is wrong. What is shared to save work must not hide it."""

import itertools
import linecache
from dataclasses import replace

import pytest

import formalera
from formalera.engine import judge
from formalera.engine.prove import depth

_HEAD = """\
import torch
import triton
import triton.language as tl
"""
_SERIALS = itertools.count()


def checked(source, reference=None, **options):
    text = f"{_HEAD}{source}\ndef reference(x):\n    return {reference}\n"
    file, scope = f"snippet_{next(_SERIALS)}_growth.py", {"__name__": "snippet"}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), scope)
    options = {"args": ["x=f32[N]"], "where": ["2 <= N <= 512"], "no_cache": True} | options
    if reference is None:
        return formalera.analyze(scope["run"], **options).results[0]
    return formalera.verify(scope["run"], reference=scope["reference"], **options).results[0]


def codes(result):
    return {finding.code for finding in result.findings}


STORES = """
@triton.jit
def kernel(X, Y, N):
    for k in tl.static_range(7):
        i = (tl.program_id(0) * 7 + k) * 4 + tl.arange(0, 4)
        x = tl.load(X + i, mask=i < N)
        tl.store(Y + ({at}), {value}, mask={mask})

def run(x):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(len(x), 28),)](x, y, len(x))
    return y
"""


@pytest.mark.parametrize(
    ("at", "value", "mask", "code"),
    [
        ("i", "2 * x", "i < N", None),
        ("i", "(2 + (k == 4)) * x", "i < N", "wrong-value"),
        ("i", "2 * x", "(i < N) & ((k != 4) | (i % 4 != 3))", "unwritten-output"),
        ("i - (k == 4)", "2 * x", "i < N", "race-between-lanes"),
        ("i - (k == 0)", "2 * x", "(i < N) & (i > 0)", "race-between-programs"),
    ],
)
def test_one_of_many_stores(at, value, mask, code):
    result = checked(STORES.format(at=at, value=value, mask=mask), "2 * x")
    assert code in codes(result) if code else result.level == "PROVED", (codes(result), result.reason)


LAUNCHES = """
@triton.jit
def kernel(Y, N, SHIFT: tl.constexpr, OTHER: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + i, tl.abs(tl.load(Y + i, mask=i < N - OTHER) - SHIFT), mask=i < N)

def run(x):
    y = x.clone()
    for k in range(7):
        kernel[(triton.cdiv(len(x), 64),)](y, len(x), {shift}, {short})
    return y
"""


@pytest.mark.parametrize(
    ("shift", "short", "code"),
    [("1", "0", None), ("1 + (k == 3)", "0", "wrong-value"), ("1", "int(k == 3)", "undefined-value")],
)
def test_one_of_many_launches(shift, short, code):
    result = checked(LAUNCHES.format(shift=shift, short=short), "x" + ".sub(1).abs()" * 7)
    assert code in codes(result) if code else result.level == "PROVED", (codes(result), result.reason)


TUNED = """
@triton.autotune([triton.Config({{"BLOCK": b}}) for b in (16, 32, 64)], key=["N"])
@triton.jit
def first(X, Y, N, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, inside = tl.load(X + i, mask=i < N), i < N
    y = {usual}
    if BLOCK == 32:
        {change}
    tl.store(Y + i, y, mask=inside)

@triton.autotune([triton.Config({{"TILE": b}}) for b in (16, 32)], key=["N"])
@triton.jit
def second(Y, Z, N, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    y = tl.load(Y + i, mask=i < N)
    tl.store(Z + i, {then}, mask=i < N)

def run(x):
    y, z = torch.empty_like(x), torch.empty_like(x)
    first[lambda c: (triton.cdiv(len(x), c["BLOCK"]),)](x, y, len(x))
    second[lambda c: (triton.cdiv(len(x), c["TILE"]),)](y, z, len(x))
    return z
"""


def tuned(change, reference, usual="2 * x", then="2 * y"):
    return checked(TUNED.format(usual=usual, change=change, then=then), reference)


@pytest.mark.parametrize(("change", "reference"), [("pass", "4 * x"), ("y = 3 * x", None)])
def test_configs_add_up(change, reference, monkeypatch):
    tallies, verdict_of = [], judge.verdict_of
    monkeypatch.setattr(judge, "verdict_of", lambda found, *a, **k: tallies.extend(found) or verdict_of(found, *a, **k))
    result = tuned(change, reference)
    assert (result.level, result.configs.passed, result.configs.total) == ("PROVED", 6, 6)
    assert len(tallies[0].analyses) == 2


@pytest.mark.parametrize(
    ("change", "reference", "code"),
    [
        ("y = 3 * x", "4 * x", "wrong-value"),
        ("y = y.to(tl.bfloat16).to(tl.float32)", "4 * x", "narrow-format"),
        ("inside = i < N - 1", None, "uninitialised-read"),
        ("inside = i <= N", None, "out-of-bounds"),
    ],
)
def test_one_of_many_configs(change, reference, code):
    result = tuned(change, reference)
    assert (result.result, result.configs.passed, result.configs.total) == ("FAILED", 4, 6)
    (finding,) = (finding for finding in result.findings if finding.code == code)
    assert ["BLOCK=32" in label for label in finding._fault.configs] == [True, True]


def test_safety_that_rests_on_one_configs_floats():
    then = "tl.load(Y + tl.where(y > 0, N, 0), mask=i < N)"
    (finding,) = tuned("y += 1", None, usual="tl.zeros([BLOCK], tl.float32)", then=then).findings
    assert ["BLOCK=32" in label for label in finding._fault.configs] == [True, True]


GRAM = """
@triton.autotune([triton.Config({{}}, num_warps=w) for w in {warps}], key=["N"])
@triton.jit
def kernel(X, Y, N):
    i, total = tl.arange(0, 64), tl.zeros([64, 64], tl.float32)
    for start in range(0, N, 64):
        x = tl.load(X + i[:, None] * N + start + i, mask=start + i < N, other=0.0)
        total = tl.dot(x, tl.trans(x), total)
    tl.store(Y + i[:, None] * 64 + i, total)

def run(x):
    y = torch.empty(64, 64, device=x.device)
    kernel[(1,)](x, y, x.shape[1])
    return y
"""


@pytest.mark.parametrize("warps", [(2, 4), (4, 2)])
def test_configs_whose_warps_decide_how_a_product_rounds(warps):
    sizes = {"args": ["x=f8e4m3[64,N]"], "where": ["N == 16384"]}
    result = checked(GRAM.format(warps=warps), "x.float() @ x.float().T", **sizes)
    assert (result.result, result.configs.passed, result.configs.total) == ("FAILED", 1, 2)
    assert ["num_warps=4" in label for label in result.findings[0]._fault.configs] == [True]


CHAIN = """
@triton.jit
def kernel(X, Y, N):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + i, mask=i < N)
    for _ in tl.static_range({trips}):
        x = {step}
    tl.store(Y + i, x, mask=i < N)

def run(x):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(len(x), 64),)](x, y, len(x))
    return y
"""


def test_a_loop_too_long_to_unroll_is_refused():
    assert "limit `statements`" in checked(CHAIN.format(trips=10**9, step="x + 1")).reason


@pytest.mark.parametrize(("frames", "reason"), [(200_000, None), (1_500, "limit `chain_depth`")])
def test_a_chain_deeper_than_the_stack(frames, reason, monkeypatch):
    monkeypatch.setattr(depth, "LIMITS", replace(depth.LIMITS, recursion_depth=1_000, chain_depth=frames))
    result = checked(CHAIN.format(trips=400, step=f"tl.abs(x * 0.5 - {frames})"))  # A chain that no cache has seen.
    assert reason in result.reason if reason else result.level == "PROVED"


@pytest.mark.parametrize(("sign", "is_wrong"), [("-", False), ("+", True)])
def test_a_power_of_two_too_long_to_write_out(sign, is_wrong):
    source = CHAIN.format(trips=1, step=f"x * tl.exp2(x * 0 + 1e6) * tl.exp2(x * 0 {sign} 1e6)")
    assert (checked(source, "x * 1", reals=True).level != "PROVED") == is_wrong


WINDOW = """
@triton.jit
def kernel(X, Y, N):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    total = tl.zeros([64], tl.float32)
    for k in tl.static_range(-6, 7):
        total += tl.load(X + i + k, mask=(i + k >= {least}) & (i + k < N), other=0.0)
    tl.store(Y + i, total, mask=i < N)

def run(x):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(len(x), 64),)](x, y, len(x))
    return y
"""


@pytest.mark.parametrize(("least", "verdict"), [("0", "PASSED"), ("(1 if k == -2 else 0)", "FAILED")])
def test_one_of_many_taps(least, verdict):
    reference = "torch.nn.functional.pad(x, (6, 6)).unfold(0, 13, 1).sum(1)"
    assert checked(WINDOW.format(least=least), reference).result == verdict


PLANE = """
@triton.jit
def kernel(X, Y, H, W):
    row, column = tl.program_id(0), tl.arange(0, 64)
    total = tl.zeros([64], tl.float32)
    for k in tl.static_range(25):
        r, c = row + k // 5 - 2, column + k % 5 - 2
        inside = (r >= 0) & (r < H) & (c >= 0) & (c < W) & ((k != 16) | (c < 62))
        total += tl.load(X + r * W + c, mask=inside, other=0.0)
    tl.store(Y + row * W + column, total / 25, mask=column < W)

def run(x):
    y = torch.empty_like(x)
    kernel[(len(x),)](x, y, *x.shape)
    return y
"""


@pytest.mark.parametrize(("widest", "verdict"), [(63, "PASSED"), (64, "FAILED")])
def test_one_tap_that_is_lost_in_a_far_column(widest, verdict):
    sizes = {"args": ["x=f32[H,W]"], "where": ["2 <= H <= 64", f"2 <= W <= {widest}"]}
    assert checked(PLANE, "torch.nn.functional.avg_pool2d(x[None], 5, 1, 2)[0]", **sizes).result == verdict
