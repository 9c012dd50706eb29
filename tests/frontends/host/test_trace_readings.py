"""Host code that reads a tensor's values is proved along every path, or is UNKNOWN."""

import pytest
import torch
import triton
import triton.language as tl
from hosting import T, copy, signature

from formalera.domains.core.dtypes import F32
from formalera.domains.terms import reals, var
from formalera.engine.ir.placement import is_unusual
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.engine.judge import judge
from formalera.frontends import trace


def copied(x, extra=0):
    y = torch.empty_like(x)
    copy[(triton.cdiv(len(x), 16),)](x, y, len(x) + extra)
    return y


def verdict_of(host, spec=None):
    return judge(trace(host, signature()), signature(), spec)


TESTS = [
    lambda x: x[0] > 0,
    lambda x: (x > 0).any().item(),
    lambda x: torch.equal(x, torch.ones_like(x)),
    lambda x: x[0] > 0 and x[-1] > 0,
]


@pytest.mark.parametrize("test", TESTS)
def test_both_sides_of_a_test_must_be_safe(test):
    assert verdict_of(lambda x: copied(x) if test(x) else copied(x * 2)).level == "PROVED"
    for good in True, False:
        verdict = verdict_of(lambda x, good=good: copied(x, 0 if bool(test(x)) is good else 1))
        assert (verdict.result, "out-of-bounds" in verdict.reason) == ("UNKNOWN", True)


def test_a_fault_before_the_reading_stands():
    assert verdict_of(lambda x: bool(copied(x, 1)[0])).result == "FAILED"


def test_a_fault_on_a_path_that_no_input_takes_is_not_reported():
    assert verdict_of(lambda x: copied(x, 1 if x[0] > 0 and x[0] < 0 else 0)).result == "UNKNOWN"


@triton.jit
def negate(x, y):
    tl.store(y + tl.program_id(0), -tl.load(x + tl.program_id(0)))


def negated(x):
    y = torch.empty_like(x)
    negate[(len(x),)](x, y)
    return y


def checked(x):
    if x.max() > 100:
        raise ValueError(f"{x.max()} is too large for {len(x)} elements")
    return negated(x)


def test_a_check_that_raises_is_safe_and_is_listed():
    verdict = verdict_of(checked)
    assert verdict.level == "PROVED"
    assert any(text.startswith("some values make it raise") for text in verdict.assumptions)


def test_every_path_must_meet_the_spec():
    i = var("i")
    spec = Spec("copy", signature(), (SpecOutput("y", F32, (T,), (i,), reals.negative(reals.read("x", (i,)))),))
    assert verdict_of(lambda x: negated(x) if x[0] > 0 else negated(x.clone()), spec).level == "PROVED"
    assert verdict_of(lambda x: negated(x) if x[0] > 0 else copied(x), spec).result == "UNKNOWN"
    assert verdict_of(checked, spec).result == "UNKNOWN"


@triton.jit
def scaled(x, y, count, AS_INDEX: tl.constexpr):
    i = tl.program_id(0)
    tl.store(y + i, tl.load(x + (count if AS_INDEX else i)) / count)


@pytest.mark.parametrize(("as_index", "result"), [(False, "PASSED"), (True, "UNKNOWN")])
def test_an_integer_item_may_be_anything(as_index, result):
    def host(x):
        scaled[(len(x),)](x, torch.empty_like(x), (x > 0).sum().item(), as_index)

    verdict = verdict_of(host)
    assert verdict.result == result, verdict.reason


def endless(x):
    while x[0] > 0:
        x = copied(x)


@pytest.mark.parametrize(
    ("host", "named"),
    [
        (lambda x: copied(x, len(str(x)) if x[0] > 0 else 0), "(`__repr__`) is not modelled"),
        (endless, "more than 12 tests"),
        (lambda x: copied(x[: (x > 0).sum().item()]), "depends on `.item()`"),
        (lambda x: copied(x, 1 if (x > 0).sum().item() > 5 else 0), "depends on `.item()`"),
        (lambda x: copied(x * round(x[0].item())), "this use of a float"),
    ],
)
def test_what_is_not_followed_is_named(host, named):
    assert named in verdict_of(host).reason


@triton.jit
def _fill_rows(target, stride, value):
    tl.store(target + tl.program_id(0) * stride, value)


def test_an_integer_that_was_read_does_not_make_a_stride_suspect():
    def host(x):
        y = torch.empty_like(x)
        _fill_rows[(len(x),)](y, x.stride(0), (x > 0).sum().item())
        return y

    assert not any(map(is_unusual, trace(host, signature()).plans))
