"""Whether a merge of two groups' moments is built stably: means are subtracted first, and only then squared."""

from __future__ import annotations

from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from formalera.domains.floats.recurrences.steps import signed
from formalera.domains.terms import ZERO, Sort, Term, TermOp, reals
from formalera.domains.terms.core import subterms


class Kind(Enum):
    WEIGHT = auto()  # Made of counts, with no subtraction.
    POINT = auto()  # One of the two means, or the new one.
    MASS = auto()  # A sum of points, each times a weight.
    GAP = auto()  # A difference of two points, times a weight.
    SQUARE = auto()  # A product of two gaps, times a weight.
    SPREAD = auto()  # A sum of the old sums of squares, and
    GROWN = auto()  # that with one square added.


_SUMS = {
    (Kind.WEIGHT, Kind.WEIGHT): Kind.WEIGHT,
    (Kind.POINT, Kind.GAP): Kind.POINT,
    (Kind.MASS, Kind.MASS): Kind.MASS,
    (Kind.POINT, Kind.MASS): Kind.MASS,
    (Kind.SPREAD, Kind.SPREAD): Kind.SPREAD,
    (Kind.SPREAD, Kind.SQUARE): Kind.GROWN,
    (Kind.SPREAD, Kind.GROWN): Kind.GROWN,
}
_PRODUCTS = {
    **{(Kind.WEIGHT, kind): kind for kind in (Kind.WEIGHT, Kind.MASS, Kind.GAP, Kind.SQUARE)},
    (Kind.WEIGHT, Kind.POINT): Kind.MASS,
    (Kind.GAP, Kind.GAP): Kind.SQUARE,
}


class Triple(NamedTuple):
    mean: Term
    spread: Term
    size: Term


OLD, NEW = (Triple(*(reals.opaque(f"{side} {part}") for part in Triple._fields)) for side in ("old", "new"))


def is_well_built(mean: Term, spread: Term | None, is_single: bool) -> bool:
    """A gap to the new mean is as small as it should be only if a first weight is exactly 1, as a single value's is."""
    ends = {OLD.mean, NEW.mean}

    @cache
    def kind(t: Term) -> Kind | None:
        if t.op is TermOp.OPAQUE:
            return Kind.POINT if t in ends else Kind.SPREAD if t in (OLD.spread, NEW.spread) else Kind.WEIGHT
        if t.sort is Sort.INT or t.op is TermOp.CONST:
            return Kind.WEIGHT if t.op is not TermOp.CONST or t.number >= 0 else None
        if t.op is TermOp.FLOAT:
            return kind(t.args[0])
        if t.op is TermOp.NEGATIVE:
            return Kind.GAP if kind(t.args[0]) is Kind.GAP else None
        if t.op is TermOp.ADD and {signed(arg)[0] for arg in t.args} == {1, -1}:
            points = {signed(arg)[1] for arg in t.args}
            if points == ends or (is_single and points == {NEW.mean, mean}):
                return Kind.GAP
        if t.op is TermOp.ADD and Kind.POINT in map(kind, t.args) and ends.isdisjoint(t.args):
            return None  # The mean moves once.
        if t.op in (TermOp.ADD, TermOp.MULTIPLY):
            (a, b), table = map(kind, t.args), _SUMS if t.op is TermOp.ADD else _PRODUCTS
            return table.get((a, b)) or table.get((b, a)) if a and b else None
        if t.op is TermOp.SELECT:  # A guard: against an empty group, or for equal means.
            compared = {arg for test in subterms(t.args[0], TermOp.COMPARE) for arg in test.args}
            kinds = {kind(arm) for arm in t.args[1:] if arm is not ZERO}
            is_exact = compared <= ends or all(kind(arg) is Kind.WEIGHT for arg in compared)
            return kinds.pop() if len(kinds) == 1 and is_exact else None
        is_weight = t.op is TermOp.REAL_MAX or (t.op is TermOp.POWER and t.number == -1)
        return Kind.WEIGHT if is_weight and all(kind(arg) is Kind.WEIGHT for arg in t.args) else None

    is_mean = mean is ZERO or kind(mean) in (Kind.POINT, Kind.MASS)
    return is_mean and (spread in (None, ZERO) or kind(spread) in (Kind.SPREAD, Kind.GROWN))
