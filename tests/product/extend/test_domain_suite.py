"""`formalera.testing` passes the built-in intervals, and catches each way in which a domain can be wrong."""

from dataclasses import replace

import pytest

from formalera.domains.core.interval import Interval
from formalera.domains.values.intervals import INTERVALS
from formalera.extend import Primitive
from formalera.testing import check_domain


def contains(value, tile, registers):
    if tile.dtype.kind == "f":
        return INTERVALS.top <= value
    return value.lo <= int(tile.min()) and int(tile.max()) <= value.hi


def test_intervals_are_a_sound_lattice():
    checked = check_domain(INTERVALS, contains, values=[Interval(3, 2), Interval(-1, 1)], programs=200)
    assert {primitive for primitive in INTERVALS.transfers if checked[primitive] < 10} == set()


def with_transfer(primitive, function):
    return replace(INTERVALS, transfers={**INTERVALS.transfers, primitive: function})


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        (with_transfer(Primitive.ADD, lambda launch, op, a, b: a + b), r"ADD\(\) misses a concrete run"),  # It wraps.
        (with_transfer(Primitive.SELECT, lambda launch, op, test, a, b: a), "SELECT"),
        (with_transfer(Primitive.FOLD, lambda launch, op, a: a), "FOLD"),
        (with_transfer(Primitive.COUNTER, lambda launch, op, start, stop, step: start), "COUNTER"),
        (replace(INTERVALS, join=lambda a, b: a), "join is not an upper bound"),
        (replace(INTERVALS, join=lambda a, b: INTERVALS.top), "join is not the least upper bound"),
        (replace(INTERVALS, widen=lambda old, new: new), "widen is not an upper bound"),
        (replace(INTERVALS, widen=INTERVALS.join), "widening does not stop"),
        (replace(INTERVALS, leq=lambda a, b: a <= b and a != b), "not reflexive"),
    ],
)
def test_a_broken_domain_is_caught(broken, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_domain(broken, contains)


def test_a_meaning_that_says_nothing_is_refused():
    with pytest.raises(AssertionError, match="must be false of bottom"):
        check_domain(INTERVALS, lambda value, tile, registers: True)
