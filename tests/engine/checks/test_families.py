"""One proof stands for every block of `next_power_of_2`, and a block that differs is never taken for the others."""

import re
import textwrap
from dataclasses import replace

import pytest
from verifying import verified

from formalera.domains.core.limits import LIMITS
from formalera.engine.checks import outputs
from formalera.engine.prove import families

_SOURCE = """
@triton.jit
def add(a, b):
    return a + b

@triton.jit
def kernel(X, OUT, N, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * N + i, mask=i < N, other=0.0)
{body}
    tl.store(OUT + row, total)

def run(x):
    out, N = x.new_empty(x.shape[0]), x.shape[1]
    kernel[(x.shape[0],)](x, out, N, {block})
    return out
"""
POWER, SUM = "triton.next_power_of_2(N)", "total = tl.sum(x)"


def summed(body, block=POWER, sizes="2 <= N <= 32", **options):
    source = _SOURCE.format(body=textwrap.indent(body, "    "), block=block)
    return verified(source, "x.sum(1)", ["x=f32[M,N]"], ["2 <= M <= 8", sizes], no_cache=True, **options)


@pytest.fixture
def comparisons(monkeypatch):
    made, compared = [], outputs.compared
    monkeypatch.setattr(outputs, "compared", lambda *args, **named: made.append(args) or compared(*args, **named))
    return made


@pytest.fixture
def apart(monkeypatch):
    """Turns families off."""
    return lambda: monkeypatch.setattr(families, "LIMITS", replace(LIMITS, family_members=1))


RIGHT = {
    "a sum": (SUM, POWER),
    "a literal that follows the block": ("total = tl.sum(tl.where(i <= BLOCK - 1, x, 0.0))", POWER),
    "a combiner": ("total = tl.reduce(x, 0, add)", POWER),
    "twice the block": (SUM, f"2 * {POWER}"),
}


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("name", RIGHT)
def test_one_comparison_proves_every_block(name, comparisons):
    assert summed(*RIGHT[name]).level == "PROVED"
    assert len(comparisons) == 1


def test_what_holds_only_of_powers_of_two_is_proved_block_by_block():
    assert summed("total = tl.sum(tl.where(i & (BLOCK - 1) == i, x, 0.0))").level == "PROVED"


WRONG_AT_ONE = {  # With the least size at which it is.
    "a constexpr branch": ("total = tl.sum(x)\nif BLOCK == 8:\n    total *= 2", POWER, 5),
    "an integer literal": ("total = tl.sum(tl.where(i >= (1 if BLOCK == 8 else 0), x, 0.0))", POWER, 5),
    "a literal off its line": ("total = tl.sum(tl.where(i < (7 if BLOCK == 8 else BLOCK), x, 0.0))", POWER, 8),
    "a float literal": ("total = tl.sum(x) * (2.0 if BLOCK == 16 else 1.0)", POWER, 9),
    "a short block": (SUM, f"8 if {POWER} == 16 else {POWER}", 9),
    "a capped block": (SUM, f"min({POWER}, 16)", 17),
    "an overflow": ("total = tl.sum(tl.where((i * 8).to(tl.int8) >= 0, x, 0.0))", POWER, 17),
    "a narrow format": ("if BLOCK == 32:\n    x = x.to(tl.bfloat16).to(tl.float32)\ntotal = tl.sum(x)", POWER, 17),
}


@pytest.mark.parametrize("name", WRONG_AT_ONE)
def test_a_fault_of_one_block_is_found(name):
    body, block, least = WRONG_AT_ONE[name]
    (finding,) = summed(body, block).findings
    assert least <= finding.sizes["N"] <= (32 if finding.kind == "PRECISION" else least)


def test_a_tile_that_is_too_large_does_not_pass():
    (finding,) = summed(SUM, sizes="2**18 <= N <= 2**21").findings
    assert finding.sizes["N"] == 2**20 + 1


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("body", [SUM, "total = tl.sum(x) * N / BLOCK", "total = tl.sum(tl.where(i < N - 1, x, 0.0))"])
def test_a_report_is_that_of_the_blocks_one_by_one(body, apart):
    def report():
        result = summed(body)
        return result.result, result.assumptions, [re.sub(r"snippet_\d+", "", repr(f._fault)) for f in result.findings]

    together = report()
    apart()
    assert report() == together


def test_a_fault_that_two_blocks_have_is_not_derived_for_the_others(comparisons):
    assert summed("total = tl.sum(x) * 2", sizes="2 <= N <= 1024").result == "FAILED"
    assert len(comparisons) <= 4


def test_a_shared_proof_lists_the_tolerance_that_it_needs(comparisons):
    source = _SOURCE.format(body="    total = x * tl.sigmoid(1.702 * x)", block=POWER)
    source = source.replace("OUT + row, total", "OUT + row * N + i, total, mask=i < N").replace(
        "(x.shape[0]), x", "(x.shape), x"
    )
    sizes = ["2 <= M <= 8", "2 <= N <= 32"]
    result = verified(source, "torch.nn.functional.gelu(x)", ["x=f32[M,N]"], sizes, tolerance=0.05, no_cache=True)
    assert result.level == "PROVED" and len(comparisons) <= 2
    assert [bound.tolerance for bound in result._verdict.bounds] == [0.05]
