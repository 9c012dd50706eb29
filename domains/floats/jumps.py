"""Comparisons and roundings to whole numbers, at which a small error of the operand is a large one of the result."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from formalera.domains.floats import arithmetic, bounds, maxima
from formalera.domains.floats.bounds import ErrorBound, plus, times
from formalera.domains.floats.estimates import Estimate, Scope
from formalera.domains.floats.hazards import Hazard
from formalera.domains.floats.names import symbol
from formalera.domains.floats.ranges import Range
from formalera.domains.floats.side import Side
from formalera.domains.floats.terms import WHOLE, bare, recipe
from formalera.domains.terms import ONE, ZERO, Term, TermOp, reals, select
from formalera.domains.terms.cases import number_of


class Test(NamedTuple):
    """A condition on floats. `yes` is 1 wherever rounding may make it true, and `no` wherever it may make it false."""

    value: Term
    yes: Term = ONE
    no: Term = ONE

    def negated(self) -> Test:
        return Test(~self.value, self.no, self.yes)

    def both(self, other: Test) -> Test:
        return Test(self.value & other.value, times(self.yes, other.yes), plus(self.no, other.no))


def compare(side: Side, scope: Scope, relation: str, a: Estimate, b: Estimate, tensors: frozenset[str]) -> Test | bool:
    if a.is_infinite or b.is_infinite:
        return _with_infinity(side, scope, relation, a, b)
    if not side.is_reference:  # A narrow format's infinity is past values that the exact operand may be short of.
        a, b = (
            side.finite(scope, e)
            if e.overflow and e.overflow.dtype.bits <= 16 and e.overflow.at < other.span.largest
            else e
            for e, other in ((a, b), (b, a))
        )
    suspects = list(side.suspects)
    gap = arithmetic.add(side, scope, [replace(b, overflow=None), arithmetic.negative(replace(a, overflow=None))])
    side.suspects[:] = suspects
    span = gap.span
    if not side.is_reference and (a.is_zero or b.is_zero) and (span.sign or relation == "=="):
        # A guard against a pole, which the envelope keeps the reference from.
        least = maxima.attained(side, scope, gap) or side.least(scope, gap)
        if least * side.roundoff >= gap.tiny and least > 0:
            return relation != "==" and span.sign > 0
    if span.least or gap.is_zero:
        return relation != "<" if gap.is_zero else relation != "==" and span.sign > 0
    if span.sign and relation == ("<=" if span.sign > 0 else "<"):
        return span.sign > 0
    is_exact = a.is_exact and b.is_exact
    cut = side.cut(scope, gap, whole=True)
    value = reals.compare(relation, ZERO, cut.named.value)
    if side.is_reference:
        side.ledger.tests.add(tensors)
    elif not (is_exact or cut.is_shared):
        # The proof over the reals took either outcome as possible, unless the reference has a test like it.
        if any(theirs and theirs <= tensors for theirs in side.ledger.tests):
            raise side.stop(Hazard.JUMP, "a comparison may go the other way than the reference's", gap)
        return Test(value)
    if cut.named.name is ONE:
        return Test(value)
    above, below = (side.names.within(symbol(kind, cut.named.name), Range(0, 1)) for kind in ("above", "below"))
    above, below = (above, below) if cut.named.coefficient > 0 else (below, above)
    return Test(value, times(above, below), ONE) if relation == "==" else Test(value, above, below)


def check_ranked(side: Side, scope: Scope, e: Estimate) -> None:
    """A value that competes for a position. At a near tie either may win, if each is as good as the reference's."""
    if e.is_infinite or e.is_exact or e.is_scalar:
        return
    if not side.cut(scope, side.finite(scope, e), whole=True).is_shared:
        raise side.stop(Hazard.JUMP, "the values that are ranked may be less accurate than the reference's", e)


def _with_infinity(side: Side, scope: Scope, relation: str, a: Estimate, b: Estimate) -> Test | bool:
    if a.overflow or b.overflow:
        return Test(reals.compare(relation, a.value, b.value))
    x, y = (e.span.lo if e.is_infinite else 0.0 for e in (a, b))
    return {"<": x < y, "<=": x <= y, "==": x == y}[relation]


def choose(test: Test, a: Estimate, b: Estimate) -> Estimate:
    """Both arms are finite."""
    parts = [e.bound.scaled(weight) for e, weight in ((a, test.yes), (b, test.no))]
    is_tight = ONE not in (test.yes, test.no) or a.is_zero or b.is_zero
    pending = [e.overflow for e in (a, b) if e.overflow]
    return Estimate(
        select(test.value, a.value, b.value),
        a.span.join(b.span),
        bounds.total(parts, tight=is_tight),
        a.count.join(b.count),
        max(a.tiny, b.tiny),
        max((e.typical for e in (a, b) if not e.is_scalar), default=max(a.typical, b.typical)),
        min(pending, key=lambda overflow: overflow.at, default=None),
        held=a.held
        if a.held and b.held and a.held.holds(b.held)
        else b.held
        if b.held and a.held and b.held.holds(a.held)
        else None,
        is_whole=a.is_whole and b.is_whole,
        slope=max(a.slope, b.slope),
        shifts=(*a.shifts, *b.shifts),
    )


def check_whole(side: Side, scope: Scope, name: str, operand: Term, e: Estimate) -> None:
    """Either neighbour is as near at a tie. But exact results land on whole numbers, where `floor` jumps."""
    if e.is_whole and e.is_exact and not side.is_reference:
        return
    cut = side.cut(scope, side.finite(scope, e), whole=True)
    mark = "recipe", cut.named.name.data, recipe(operand)
    if side.is_reference:
        side.ledger.marks.add(mark)
    elif not e.is_exact:
        is_same = mark[2] is not None and mark in side.ledger.marks
        if not (is_same or (cut.is_shared and (name == "rint" or e.is_whole or _adds_half(operand)))):
            reason = "what is rounded to a whole number may lie just on the other side of it than the reference's value"
            raise side.stop(Hazard.JUMP, reason, e)


def _adds_half(operand: Term) -> bool:
    def is_half(term: Term) -> bool:
        term = bare(term)
        if term.op in (TermOp.SELECT, TermOp.NEGATIVE):
            return all(map(is_half, term.args[-2:]))
        return abs(number_of(term) or 0) == 0.5

    inner = bare(operand)
    return (
        _adds_half(inner.args[0])
        if inner.op is TermOp.NEGATIVE
        else inner.op is TermOp.ADD and any(map(is_half, inner.args))
    )


def whole(side: Side, scope: Scope, name: str, e: Estimate) -> Estimate:
    """`floor` or `rint`. The result is exact, for whichever whole number was taken."""
    if e.is_whole or e.is_infinite:
        return e
    value = reals.FUNCTIONS[name](side.names.flat(scope.facts, e.value))
    span = e.span.through(lambda end: (math.floor if name == "floor" else round)(end) if math.isfinite(end) else end)
    size = side.names.size(scope.facts, side.names.named(scope.facts, value, whole=True))
    return Estimate(
        value, span, ErrorBound(size), typical=max(e.typical, 1.0), overflow=e.overflow, held=e.held, is_whole=True
    )


def without_turns(angle: Term) -> tuple[Term, bool]:
    """y, if the angle is y - p * floor(y / p) for whole turns p. Any whole number in place of that floor would do."""
    inner = bare(angle)
    for rest, turns in (inner.args, inner.args[::-1]) if inner.op is TermOp.ADD else ():
        turns = bare(turns.args[0]) if turns.op is TermOp.NEGATIVE else bare(turns)
        for count, period in (turns.args, turns.args[::-1]) if turns.op is TermOp.MULTIPLY else ():
            share = abs(number_of(period) or 0) / (2 * math.pi)
            is_turns = share > 0.5 and math.isclose(share, round(share), rel_tol=1e-6)
            if (
                is_turns
                and count.op is TermOp.FUNCTION
                and count.name in WHOLE
                and _is_ratio(count.args[0], rest, period)
            ):
                return rest, True
    return angle, False


def _is_ratio(term: Term, y: Term, period: Term) -> bool:
    """Whether it is about y / period, so that the turns are no larger than y."""
    term = bare(term)
    if term.op is TermOp.ADD and _adds_half(term):
        return any(_is_ratio(arg, y, period) for arg in term.args)
    others = [arg for arg in term.args if arg is not y] if term.op is TermOp.MULTIPLY and y in term.args else []
    return len(others) == 1 and abs((number_of(others[0]) or math.inf) * (number_of(period) or 1)) < 2
