"""A range for a term as it is written, in floats, wherever it is not NaN. Its context has the inputs' ranges."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import reduce

import numpy as np

from formalera.domains.core.dtypes import BF16
from formalera.domains.core.interval import EVERYTHING, NOTHING, Interval
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term, TermOp, reals
from formalera.domains.terms.cases import number_of
from formalera.domains.values.domain import Domain
from formalera.domains.values.term_values import TermValues

Extents = TermValues[Interval]
EXTENTS = Domain[Interval](
    "extents", EVERYTHING, NOTHING, Interval.__le__, Interval.__or__, lambda a, b: a if b <= a else EVERYTHING
)
_NONNEGATIVE, _UNIT = Interval(0, math.inf), Interval(-1, 1)


def extents(facts: Facts, ranges: Mapping[str, Interval]) -> Extents:
    return TermValues(EXTENTS, facts, ranges)


def _inexact(exact: Interval, roundoff: float = BF16.roundoff) -> Interval:
    """The term does not say in which format an operation rounds, and bfloat16 is the coarsest with arithmetic."""
    return exact * Interval(1 - 2 * roundoff, 1 + 2 * roundoff)


@EXTENTS.term()
def number(of: Extents, term: Term) -> Interval | None:
    if term.op in (TermOp.CONST, TermOp.LITERAL, TermOp.INFINITY) and (value := number_of(term)) is not None:
        return _inexact(Interval(value, value)) if term.op is TermOp.LITERAL else Interval(value, value)
    return of.facts.box.bounds(term) if term.sort is Sort.INT else None


EXTENTS.term(TermOp.READ)(lambda of, term: of.context.get(term.name))
EXTENTS.term(TermOp.NEGATIVE)(lambda of, term: -of(term.args[0]))
EXTENTS.term(TermOp.SELECT)(lambda of, term: of(term.args[1]) | of(term.args[2]))
EXTENTS.term(TermOp.ADD)(lambda of, term: _inexact(of(term.args[0]) + of(term.args[1])))
EXTENTS.term(TermOp.FLOAT)(lambda of, term: _inexact(of(term.args[0]), term.data.dtype.roundoff))
EXTENTS.term(TermOp.ROUNDED)(lambda of, term: _inexact(of(term.args[0]), term.rounding.roundoff))


@EXTENTS.term(TermOp.MULTIPLY)
def product(of: Extents, term: Term) -> Interval:
    a, b = term.args
    return _inexact(of(a) * of(b)) & (_NONNEGATIVE if a is b else EVERYTHING)


@EXTENTS.term(TermOp.REAL_MAX)
def maximum(of: Extents, term: Term) -> Interval:
    is_absolute = any(reals.negative(arg) in term.args for arg in term.args)
    return reduce(Interval.maximum, map(of, term.args)) & (_NONNEGATIVE if is_absolute else EVERYTHING)


@EXTENTS.term(TermOp.EXP, TermOp.LOG, TermOp.POWER)
def monotonic(of: Extents, term: Term) -> Interval:
    """Each is monotonic on either side of 0."""
    span = of(term.args[0])
    points = np.array([span.lo, span.hi, *([-0.0, 0.0] if span.lo <= 0 <= span.hi else [])], float)
    with np.errstate(all="ignore"):
        values = points ** float(term.number) if term.op is TermOp.POWER else getattr(np, term.op)(points)
    values = values[~np.isnan(values)]
    return _inexact(Interval(float(values.min()), float(values.max()))) if values.size else EVERYTHING


@EXTENTS.term(TermOp.FUNCTION)
def function(of: Extents, term: Term) -> Interval | None:
    if term.name in ("floor", "rint"):
        return of(term.args[0]) + _UNIT
    return _inexact(_UNIT) if term.name in ("erf", "sin", "cos", "tanh") else None


@EXTENTS.term(TermOp.SUM_OVER, TermOp.MAX_OVER)
def reduction(of: Extents, term: Term) -> Interval:
    inner, variables, _, body = of.inside(term)
    if term.op is TermOp.MAX_OVER:
        return inner(body)
    count = math.prod((span := inner.facts.bounds(v)).hi - span.lo + 1 for v in variables)
    return inner(body) * Interval(0, 2 * max(count, 0))
