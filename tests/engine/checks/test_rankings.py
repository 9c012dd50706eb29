"""Top-k, sorting and argmax in stages: proofs, ties, and wrong twins."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from verifying import verified

import formalera

INF = float("inf")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@triton.jit
def position(x, e, LAST: tl.constexpr):
    return tl.max(tl.where(x == tl.max(x, 0), e, -1), 0) if LAST else tl.argmax(x, 0)


@triton.jit
def rounds(X, W, IDS, E, K: tl.constexpr, HOW: tl.constexpr, PAD: tl.constexpr, OUT: tl.constexpr):
    t, e = tl.program_id(0), tl.arange(0, 16)
    x = tl.load(X + t * E + e, mask=e < E, other=PAD)
    y, z = x, x
    top = tl.max(x, 0)
    total = tl.sum(tl.exp(x - top), 0)
    if HOW == "softmax":
        x = tl.exp(x - top) / total
    if HOW == "half":
        x = x.to(tl.float16).to(tl.float32)
    for k in tl.static_range(K):
        won, value = position(x, e, HOW == "last"), tl.max(x, 0)
        if HOW == "gathered":
            value = tl.load(X + t * E + won)
        if HOW == "two ways":
            other = position(y, e, True)
            value, y = other.to(tl.float32), tl.where(e == other, OUT, y)
        if HOW == "shares":
            value = tl.exp(tl.sum(tl.where(e == won, z, 0.0), 0) - top) / total
        tl.store(W + t * K + k, value)
        tl.store(IDS + t * K + k, won)
        x = tl.where(x == value if HOW == "by value" else e == won, OUT, x)


def router(how="", pad=-INF, out=-INF, k=2):
    def run(x):
        w, ids = x.new_empty(len(x), k), x.new_empty(len(x), k, dtype=torch.int64)
        rounds[(len(x),)](x, w, ids, x.shape[1], k, how, pad, out)
        return w, ids

    return run


def top(x, k=2, **options):
    return tuple(x.topk(k, **options))


def stable(x):
    return tuple(part[:, :2] for part in x.sort(descending=True, stable=True))


def of_softmax(x):
    return top(x.softmax(-1))


def ids_twice(x):
    return (ids := top(x)[1]).float(), ids


def verdict(function, reference, args=("x=f32[T,E]",), where=("2 <= T <= 64", "8 <= E <= 16")):
    return formalera.verify(function, reference=reference, args=list(args), where=list(where), jobs=1)


RIGHT = {
    "first of a tie": (router(), top),
    "last of a tie": (router("last"), top),
    "stable": (router(), stable),
    "eight": (router(k=8), partial(top, k=8)),
    "gathered": (router("gathered"), top),
    "sentinel": (router(pad=-1e30, out=-1e30), top),
    "ranked softmax": (router("softmax", out=-1.0), of_softmax),
    "ranked logits": (router("shares"), of_softmax),
    "unsorted": (router(), partial(top, sorted=False)),
}
WRONG = {
    "padded with 0": (router(pad=0.0), top),
    "knocked out with 0": (router(out=0.0), top),
    "small sentinel": (router(out=-100.0), top),
    "least": (router(), partial(top, largest=False)),
    "other key": (router(), lambda x: top(x.abs())),
}
# Each differs only on a tie or a near one, or in floats.
NOT_PASSED = {
    "knocked out by value": (router("by value"), top),
    "last against stable": (router("last"), stable),
    "ties go two ways": (router("two ways"), ids_twice),
    "narrow keys": (router("half"), top),
    "a key that underflows": (router("softmax", out=0.0), of_softmax),
}


@pytest.mark.parametrize("name", RIGHT)
def test_rounds_of_argmax_are_a_top_k(name):
    report = verdict(*RIGHT[name])
    assert report.result == "PASSED", report.reason or report.findings


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_top_k_fails(name):
    assert verdict(*WRONG[name]).result == "FAILED"


@pytest.mark.parametrize("name", NOT_PASSED)
def test_ties_and_floats_count(name):
    assert verdict(*NOT_PASSED[name], ["x=f32[2,3]"], []).result != "PASSED"


def test_another_order_is_no_fault_where_torch_leaves_it_open():
    def flipped(x):
        return tuple(part.flip(1) for part in router()(x))

    assert verdict(flipped, partial(top, sorted=False)).result != "FAILED"


@triton.jit
def builtin(X, Y, K: tl.constexpr, FALLING: tl.constexpr):
    t = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    x = tl.load(X + t * 8 + tl.arange(0, 8))
    y = tl.sort(x, descending=FALLING) if K == 8 else tl.topk(x, K)
    tl.store(Y + t * K + tl.arange(0, K), y)


@pytest.mark.parametrize(
    ("k", "reference", "result"),
    [
        (8, lambda x: x.sort().values, "PASSED"),
        (2, lambda x: x.topk(2).values, "PASSED"),
        (2, lambda x: x.sort(descending=True).values[:, :2], "PASSED"),
        (2, lambda x: x.sort().values[:, -2:], "FAILED"),
    ],
)
def test_tritons_own_sorts(k, reference, result):
    def run(x):
        builtin[(len(x) // 2,)](x, y := x.new_empty(len(x), k), k, False)
        return y

    report = verdict(run, reference, ["x=f16[2*T,8]"], ["T <= 64"])
    assert report.result == result, report.reason


@triton.jit
def local(X, VAL, IDX, V, P, STEP: tl.constexpr, LEAST: tl.constexpr):
    p = tl.program_id(0)
    v = p * 64 + tl.arange(0, 64)
    x = tl.load(X + v, mask=v < V, other=float("inf") if LEAST else float("-inf"))
    value, index = tl.min(x, 0, return_indices=True) if LEAST else tl.max(x, 0, return_indices=True)
    tl.store(VAL + p, value)
    tl.store(IDX + p, p * STEP + index)


@triton.jit
def pick(VAL, IDX, Y, P, HOW: tl.constexpr, PAD: tl.constexpr):
    p = tl.arange(0, 16)
    values = tl.load(VAL + p, mask=p < P, other=PAD)
    won = tl.argmin(values, 0) if HOW == "least" else position(values, p, HOW == "last")
    if HOW == "summed":
        tl.store(Y, tl.sum(tl.where(p == won, tl.load(IDX + p, mask=p < P, other=0), 0), 0))
    else:
        tl.store(Y, tl.load(IDX + won))


def in_stages(how="", step=64, pad=-INF):
    def run(x):
        blocks = triton.cdiv(len(x), 64)
        values, ids, y = x.new_empty(blocks), *(x.new_empty(n, dtype=torch.int64) for n in (blocks, ()))
        local[(blocks,)](x, values, ids, len(x), blocks, step, how == "least")
        if how == "torch":
            return ids.gather(0, values.argmax(0, keepdim=True))[0]
        pick[(1,)](values, ids, y, blocks, how, pad)
        return y

    return partial(verdict, run, args=["x=f32[V]"], where=["65 <= V <= 1024"])


@pytest.mark.parametrize("how", ["", "least", "summed", "torch"])
def test_the_best_of_the_blocks_is_the_best(how):
    report = in_stages(how, pad=INF if how == "least" else -INF)(lambda x: x.argmin() if how == "least" else x.argmax())
    assert report.result == "PASSED", report.reason


@pytest.mark.parametrize("slip", [{"step": 63}, {"how": "last"}, {"pad": 0.0}, {"step": -64}], ids=str)
def test_a_slip_in_a_stage_does_not_pass(slip):
    assert in_stages(**slip)(lambda x: x.argmax()).result != "PASSED"


BEST_TWO = """
@triton.jit
def kernel(X, IDS):
    e = tl.arange(0, 8)
    x = tl.load(X + e).to(tl.float32)
    for k in tl.static_range(2):
        tl.store(IDS + k, tl.argmax(x, 0))
        x = tl.where(e == tl.argmax(x, 0), float("-inf"), x)

def run(x, y):
    kernel[(1,)](x, ids := x.new_empty(2, dtype=torch.int64))
    return ids[{}]
"""


@pytest.mark.parametrize(("taken", "reference"), [(":", "x.topk(2).indices"), ("0", "x.argmax()")])
@pytest.mark.parametrize(("declared", "passes"), [("0..2**24", True), ("0..2**24+1", False)])
def test_a_float_must_hold_the_integers_that_it_ranks(taken, reference, declared, passes):
    result = verified(BEST_TWO.format(taken), reference, [f"x=i32[8] in {declared}", "y=f32[1]"], [])
    assert (result.result == "PASSED") == passes


@pytest.mark.parametrize(("shift", "passes"), [("-1..0", True), ("-inf..0", False)])
def test_an_infinite_shift_makes_all_keys_tie(shift, passes):
    reference = "(x + y).sort(descending=True, stable=True).indices[:2]"
    result = verified(BEST_TWO.format(":"), reference, ["x=f32[8]", f"y=f32[1] in {shift}"], [])
    assert (result.result == "PASSED") == passes
