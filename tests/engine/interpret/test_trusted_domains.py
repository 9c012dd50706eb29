"""What a trusted domain adds to a proof: through masks, branches, buffers and launches, and nothing that is false."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import formalera
from formalera.domains.terms import var
from formalera.extend import TRUE, Primitive
from formalera.testing import check_domain

EXAMPLE = Path(__file__).parents[3] / "examples" / "bits"
BITS = runpy.run_path(str(EXAMPLE / "bits.py"))["BITS"]


@triton.jit
def pack_kernel(A, B, CODES, n, HOW: tl.constexpr):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    a, b = tl.load(A + i, mask=i < n), tl.load(B + i, mask=i < n)
    if HOW == "atomic":
        tl.atomic_add(CODES + i, (a | b) & 0x33, mask=i < n)
    else:
        tl.store(CODES + i, (a | b) & 0x33, mask=i < n - (HOW == "short"))
    if HOW == "twice":
        tl.debug_barrier()
        tl.store(CODES + i, b << 4, mask=i < n)


@triton.jit
def mark_kernel(CODES, SEEN, n):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(SEEN + tl.load(CODES + i, mask=i < n), 1, mask=i < n)


def packed(a, b, how, fill=None):
    n, seen = a.numel(), torch.zeros(4, dtype=a.dtype, device=a.device)
    codes = torch.empty_like(a) if fill is None else torch.full_like(a, fill)
    pack_kernel[(triton.cdiv(n, 16),)](a, b, codes, n, how)
    mark_kernel[(triton.cdiv(n, 16),)](codes, seen, n)
    return seen


@triton.jit
def guarded_kernel(A, B, SEEN, HOW: tl.constexpr):
    """`a` is in 0..255 and `b` in 0..15. SEEN has 16 elements."""
    if HOW == "branch" or HOW == "other arm" or HOW == "return" or HOW == "after the branch":
        a, b = tl.load(A), tl.load(B)
        if HOW == "return":  # noqa: SIM102
            if a >= 16:
                return
        if HOW == "other arm":
            if a < 16:
                pass
            else:
                tl.store(SEEN + (a | b), 1)
        elif HOW == "return" or a < 16:
            tl.store(SEEN + (a | b), 1)
        if HOW == "after the branch":
            tl.store(SEEN + (a | b), 1)
    else:
        a, b = tl.load(A + tl.arange(0, 4)), tl.load(B + tl.arange(0, 4))
        code = a | b
        if HOW == "mask":
            tl.store(SEEN + code, 1, mask=(a < 16) & (b < 99))
        if HOW == "either":
            tl.store(SEEN + code, 1, mask=(a < 16) | (b < 9))
        if HOW == "where":
            tl.store(SEEN + tl.where(a < 16, code, b), 1)
        if HOW == "wrong side":
            tl.store(SEEN + tl.where(a < 16, b, code), 1)
        if HOW == "rows":
            tl.store(SEEN + (a[:, None] | b[None, :]), 1, mask=(a < 16)[:, None])
        if HOW == "columns":
            tl.store(SEEN + (a[:, None] | b[None, :]), 1, mask=(a < 16)[None, :])


def guarded(a, b, how):
    seen = torch.zeros(16, dtype=a.dtype, device=a.device)
    guarded_kernel[(1,)](a, b, seen, how)
    return seen


def verdict(function, args, domain=BITS, *, trust=True):
    report = formalera.analyze(function, args=args, where="N <= 64", domains=domain, trust=["bits"] * trust)
    return report.results[0]


SMALL, WIDE = ["a=i32[N] in 0..15", "b=i32[N] in 0..15"], ["a=i32[N+3] in 0..255", "b=i32[N+3] in 0..15"]


def test_the_example_is_proved_only_under_trust():
    assert len((EXAMPLE / "bits.py").read_text().splitlines()) < 100
    results = [
        formalera.analyze(str(EXAMPLE / "morton.py"), domains=str(EXAMPLE / "bits.py"), trust=trust).results[0]
        for trust in ([], ["bits"])
    ]
    assert [(result.result, result.level) for result in results] == [("UNKNOWN", None), ("PASSED", "PROVED")]
    assert any("`bits` is trusted" in assumption for assumption in results[1].assumptions)


@pytest.mark.parametrize("how", ["mask", "where", "rows", "branch", "return"])
def test_a_test_refines_what_it_guards(how):
    assert verdict(lambda a, b: guarded(a, b, how), WIDE).level == "PROVED"


@pytest.mark.parametrize("how", ["either", "wrong side", "columns", "other arm", "after the branch"])
def test_a_test_refines_nothing_else(how):
    assert verdict(lambda a, b: guarded(a, b, how), WIDE).result == "FAILED"


@pytest.mark.parametrize(("how", "fill"), [("whole", None), ("short", 3)])
def test_values_cross_buffers_and_launches(how, fill):
    assert verdict(lambda a, b: packed(a, b, how, fill), SMALL).level == "PROVED"
    assert verdict(lambda a, b: packed(a, b, how, fill), SMALL, trust=False).result == "UNKNOWN"


@pytest.mark.parametrize(("how", "fill"), [("short", None), ("short", 4), ("twice", None), ("atomic", 3)])
def test_a_buffer_holds_all_that_was_put_there(how, fill):
    assert verdict(lambda a, b: packed(a, b, how, fill), SMALL).result == "FAILED"


@pytest.mark.parametrize(
    ("implies", "cause"), [(lambda *_: True, "must return a condition"), (lambda *_: 1 / 0, "Zero")]
)
def test_a_hook_that_goes_wrong_proves_nothing(implies, cause):
    result = verdict(lambda a, b: guarded(a, b, "mask"), WIDE, replace(BITS, implies=implies))
    assert result.result == "UNKNOWN" and "`bits` raised" in result.reason and cause in result.reason


def contains(value, tile, registers):
    if value is None or tile.dtype.kind not in "iub":
        return value == BITS.top
    return bool(np.all(tile.astype(object) & ~value == 0))


def test_the_example_obeys_the_laws():
    checked = check_domain(BITS, contains, programs=80)
    assert checked[Primitive.OR] and checked[Primitive.SELECT]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"implies": lambda value, term: TRUE if value is None else term > 0}, "`implies` is false"),
        ({"implies": lambda value, term: term < var("N")}, "`implies` is false"),
        ({"of_range": lambda dtype, span: 1}, "`of_range` misses"),
        ({"refiners": {Primitive.LESS: lambda launch, op, outcome, a, b: (0, 0)}}, "misses a concrete run"),
    ],
)
def test_the_laws_cover_the_hooks(change, message):
    with pytest.raises(AssertionError, match=message):
        check_domain(replace(BITS, **change), contains)


def test_the_laws_refuse_a_comparison_that_python_decided():
    with pytest.raises(TypeError, match=r"not False; compare terms with `equal\(a, b\)`"):
        check_domain(replace(BITS, implies=lambda value, term: term % 2 == 0), contains)


@triton.jit
def relay_kernel(A, B, SEEN):
    tl.store(B, tl.load(A))
    tl.debug_barrier()
    tl.store(SEEN + tl.load(B), 1)


def relay(a, b):
    seen = torch.zeros(16, dtype=a.dtype, device=a.device)
    relay_kernel[(1,)](a, b, seen)
    return seen


def test_another_domains_contents_include_the_stores_of_the_launch():
    def load(launch, op, *_):
        return launch.contents(BITS, op.attribute.buffer)

    asking = replace(BITS, name="asking", transfers={**BITS.transfers, Primitive.LOAD: load}, checks=[])
    report = formalera.analyze(relay, args=WIDE, where="N <= 4", mutates="b", domains=[asking, BITS], trust="asking")
    assert [finding.code for finding in report.findings] == ["out-of-bounds"]


def test_a_transfer_function_that_forgets_to_return_proves_nothing():
    forgetful = replace(BITS, transfers={**BITS.transfers, Primitive.OR: lambda *_: None})
    assert verdict(lambda a, b: guarded(a, b, "wrong side"), WIDE, forgetful).result == "FAILED"
