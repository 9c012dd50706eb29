"""What is inferred of the integer tensors that a wrapper computes, each with a wrong twin."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import formalera


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@triton.jit
def pack(X, Y, STARTS, LENS, FROM_ENDS: tl.constexpr):
    b, i = tl.program_id(0), tl.arange(0, 8)
    start = tl.load(STARTS + b)
    n = tl.load(STARTS + b + 1) - start if FROM_ENDS else tl.load(LENS + b)
    tl.store(Y + start + i, tl.load(X + b * 8 + i, mask=i < n), mask=i < n)


def into_zeros(lens):
    starts = lens.new_zeros(len(lens) + 1)
    starts[1:] = lens.cumsum(0)
    return starts


def packing(starts_of, lens="0..8", room=8):
    def run(x, lens):
        y, starts = x.new_zeros(len(x) * room), starts_of(lens)
        pack[(len(x),)](x, y, starts, lens, len(starts) > len(x))
        return y

    return formalera.analyze(run, args=["x=f32[B,8]", f"lens=i64[B] in {lens}"], where="2 <= B <= 64", jobs=1)


STARTS = {
    "less the last step": lambda lens: lens.cumsum(0) - lens,
    "padded": lambda lens: F.pad(lens.cumsum(0), (1, 0)),
    "joined": lambda lens: torch.cat([lens.new_zeros(1), lens.cumsum(0, dtype=torch.int32)]),
    "written into zeros": into_zeros,
}


@pytest.mark.parametrize("name", STARTS)
def test_a_cumulative_sum_of_counts_is_offsets(name):
    report = packing(STARTS[name])
    assert report.result == "PASSED", report.reason


def test_a_slip_in_the_offsets_does_not_pass():
    assert packing(STARTS["less the last step"], room=7).result == "FAILED"
    assert packing(STARTS["less the last step"], lens="-1..8").result != "PASSED"
    assert packing(lambda lens: lens.cumsum(0)).result != "PASSED"


@triton.jit
def fill(Y, STARTS, COUNTS):
    e, i = tl.program_id(0), tl.arange(0, 16)
    tl.store(Y + tl.load(STARTS + e) + i, e, mask=i < tl.load(COUNTS + e))


@pytest.mark.parametrize(("ids", "result"), [("0..3", "PASSED"), ("0..4", "UNKNOWN")])
def test_a_bincount_adds_up_to_the_length(ids, result):
    def run(ids):
        y, counts = torch.empty_like(ids), torch.bincount(ids, minlength=4)
        fill[(4,)](y, counts.cumsum(0) - counts, counts)
        return y

    assert formalera.analyze(run, args=[f"ids=i32[T] in {ids}"], where="2 <= T <= 16", jobs=1).result == result


@pytest.mark.parametrize(
    ("ids", "result"), [(" in 0..E-1", "PASSED"), ("", "PASSED"), (" in -1..E-1", "UNKNOWN"), (" in 0..E", "UNKNOWN")]
)
def test_a_scatter_raises_for_an_index_out_of_range(ids, result):
    def run(ids, x):
        counts, y = torch.zeros_like(x).scatter_add_(0, ids, x.new_ones(len(ids))), torch.empty_like(x)
        double[(len(x),)](counts, y, *[torch.arange(len(x), device=x.device)] * 2)
        return y

    report = formalera.analyze(run, args=[f"ids=i64[T]{ids}", "x=f32[E]"], where="T <= 16 and E <= 4", jobs=1)
    assert report.result == result and ("out of range" in (report.reason or "")) == (result == "UNKNOWN")
    assert ("ids has only indices that aten.scatter_add_ accepts" in report.assumptions) == (not ids)


@pytest.mark.parametrize(("ids", "result"), [("0..E-1", "PASSED"), ("-1..E-1", "PASSED"), ("0..E", "UNKNOWN")])
def test_a_gather_raises_though_no_output_has_it(ids, result):
    def run(ids, x):
        _, y = x[ids], torch.empty_like(x)
        double[(len(x),)](x, y, *[torch.arange(len(x), device=x.device)] * 2)
        return y

    report = formalera.analyze(run, args=[f"ids=i64[T] in {ids}", "x=f32[E]"], where="T <= 16 and E <= 4", jobs=1)
    assert report.result == result


@triton.jit
def double(X, Y, SOURCE, TARGET):
    i = tl.program_id(0)
    tl.store(Y + tl.load(TARGET + i), 2 * tl.load(X + tl.load(SOURCE + i)))


def in_order(places, keys="i64[T] in 0..9"):
    def run(x, keys):
        y = torch.empty_like(x)
        double[(len(x),)](x, y, *places(keys))
        return y

    args = ["x=f32[T]", f"keys={keys}"]
    return formalera.verify(run, reference=lambda x, keys: 2 * x, args=args, where="10 <= T <= 64", jobs=1)


def inverse(keys):
    order = keys.argsort(stable=True)
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(keys), device=keys.device))


@pytest.mark.parametrize(
    ("places", "keys"),
    [(torch.argsort, "i64[T] in 0..9"), (torch.argsort, "f32[T]"), (inverse, "i64[T] in 0..9")],
    ids=["integers", "floats", "inverse"],
)
def test_an_argsort_is_a_permutation(places, keys):
    report = in_order(lambda keys: [places(keys)] * 2, keys)
    assert report.result == "PASSED", report.reason


@pytest.mark.parametrize(
    "places",
    [
        lambda keys: [keys.sort().values] * 2,
        lambda keys: (keys.argsort(stable=True), keys.argsort(stable=True, descending=True)),
        lambda keys: (keys.argsort(stable=True), inverse(keys)),
    ],
    ids=["values for places", "two orders", "an order and its inverse"],
)
def test_what_is_no_permutation_or_another_fails(places):
    assert in_order(places).result == "FAILED"
