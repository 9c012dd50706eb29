"""Estimates of a product over a set. Its factors' relative errors add up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from formalera.domains.core.interval import EVERYTHING, Interval
from formalera.domains.core.limits import LIMITS
from formalera.domains.floats import ranges
from formalera.domains.floats.bounds import ErrorBound, plus, summed, times
from formalera.domains.floats.dominance import Excess
from formalera.domains.floats.estimates import Estimate, Scope
from formalera.domains.floats.hazards import Hazard
from formalera.domains.floats.names import instance, symbol
from formalera.domains.floats.ranges import Range
from formalera.domains.floats.setting import HEADROOM, STALL
from formalera.domains.floats.side import Side, inverse
from formalera.domains.normal.spans import Spans
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Term, TermOp, reals, scans, substitute
from formalera.domains.terms.cases import outline
from formalera.domains.terms.core import fresh, unbind
from formalera.domains.terms.polynomials import factors, monomials

ANY_ORDER = "a product, whose order torch leaves open, neither overflows nor underflows on its way in any order"
# Where each factor is as accurate as the reference's, one symbol stands for the sum of their relative errors. A term of
# the kernel has the same factors as the term that covers it, so the symbol needs no index.
_SUMMED = "errors of factors "
# The error of an exponent counts as a constant if its terms add up to no more than this many of the reference's, as two
# running sums over a chunk do.
_EXPONENT = 256


def product(side: Side, inner: Scope, variables: Sequence[Term], where: Term, e: Estimate, count: float) -> Estimate:
    """Of at most `count` factors `e`."""
    if e.is_infinite or e.is_zero:
        raise side.stop(Hazard.UNMODELLED, "a product over a set has 0 or an infinity among its factors")
    if side.is_reference and TermOp.EXP in e.value.ops:
        ends = (abs(ranges.log(end)) for end in (e.span.least, e.span.largest))
        side.ledger.decay = max(side.ledger.decay, 1.0, *ends)
    e, over = side.finite(inner, e), partial(scans.product, variables, where)
    bound = e.bound if e.is_relative else side.cut(inner, e).estimate.bound
    fixed = {part: weight for part, weight in bound.drift.items() if part.free.isdisjoint(variables)}
    drift = {part: weight * (1 if _is_summed(part) else count) for part, weight in fixed.items()}
    moving = summed({part: weight for part, weight in bound.drift.items() if part not in drift})
    relative = plus(moving, ZERO if bound.excess is ZERO else times(bound.excess, inverse(bound.size)))
    if relative is not ZERO:
        cut = side.cut(inner, e, whole=True)
        if cut.is_shared and cut.named.name.op is TermOp.READ:
            e, drift = replace(e, count=cut.estimate.count), {part: 1.0 for part in drift if _is_summed(part)}
            drift[reals.read(symbol(_SUMMED, cut.named.name).name, ())] = 1
        elif cut.named.name.data in side.ledger.stages:
            raise side.blame(Excess(relative, math.inf))
        else:
            drift[reals.total(variables, where, relative)] = 1
    span = Range(ranges.raised(min(e.span.least, 1), count), ranges.raised(max(e.span.largest, 1), count))
    tiny = count * (e.tiny + 2.0**side.setting.working.min_exponent)
    if span.hi > HEADROOM:
        _in_any_order(side, e)
        span = span.meet(Range(0, HEADROOM))
    else:
        tiny *= span.hi
    return Estimate(
        over(e.value),
        span.signed(int(e.span.sign > 0)),
        ErrorBound(ONE if bound.size is ONE else over(bound.size), drift=drift),
        e.count._replace(factor=e.count.factor * count, chain=e.count.chain * count, excused=e.count.excused * count),
        tiny,
        terms=count,
    )


def exponential(side: Side, scope: Scope, e: Estimate, span: Range) -> Estimate | None:
    """exp of a sum of small terms, where the reference multiplies their exponentials. The sum gets no name."""
    if side.is_reference or not side.ledger.decay or TermOp.SUM_OVER not in e.value.ops:
        return None
    most = at_most(side, scope.facts, e.bound.error)
    value, count = reals.exp(e.value), e.count._replace(factor=max(e.count.factor, 1) * max(most, 1))
    if most > _EXPONENT * side.ledger.decay or (most > _EXPONENT and count.factor * side.roundoff > STALL):
        return None
    if span.hi > 1:  # Two running sums of decays may cancel to one that is not positive.
        exact = _exact_range(side, scope.facts, e.value)
        span = span.meet(Range(0, ranges.exp(exact.hi + count.factor * side.roundoff)))
    return Estimate(value, span, ErrorBound(value), count, e.tiny * span.hi + 2.0**side.setting.working.min_exponent)


def _exact_range(side: Side, facts: Facts, value: Term) -> Interval:
    def of_read(facts: Facts, read: Term) -> Interval:
        if read.name in side.names.meanings:
            return _exact_range(side, facts, instance(side.names.meanings[read.name], read.args))
        return Interval(*side.setting.inputs[read.name].span) if read.name in side.setting.inputs else EVERYTHING

    return Spans(side.names.normal, of_read)(facts, side.names.normal.normalise(facts, value))


def at_most(side: Side, facts: Facts, bound: Term) -> float:
    """By intervals."""
    if bound.op is TermOp.SUM_OVER:
        variables, where, body = unbind(bound, facts.free)
        inside = facts.assume(where)
        return ranges.product(points(inside, variables), at_most(side, inside, body))
    if bound.op in (TermOp.ADD, TermOp.MULTIPLY, TermOp.SELECT):
        parts = [at_most(side, facts, arg) for arg in bound.args[-2:]]
        return ranges.product(*parts) if bound.op is TermOp.MULTIPLY else sum(parts)
    each = ((float(c), side.ledger.dominance.span(facts, factors(m)).hi) for m, c in monomials(bound).items())
    return sum(ranges.product(*pair) for pair in each)


def points(facts: Facts, variables: Sequence[Term]) -> float:
    """At most how many points a reduction has."""
    spans = {v: s if (s := facts.box.bounds(v)).hi - s.lo < math.inf else facts.bounds(v) for v in variables}
    widths = {v: float(max(span.hi - span.lo + 1, 1)) for v, span in spans.items()}
    if math.prod(widths.values()) > LIMITS.counted_points:
        # A window's taps tie its places. So a variable counts by its spread among points that share those before it.
        order = sorted(variables, key=widths.__getitem__)
        twins = dict(zip(order, fresh(len(order), facts.free.union(order)), strict=True))
        for n, v in enumerate(order):
            both = facts.assume(substitute(facts.condition, {later: twins[later] for later in order[n:]}))
            widths[v] = min(widths[v], float(max(both.bounds(v - twins[v]).hi + 1, 1)))
    return math.prod(widths.values())


def _is_summed(part: Term) -> bool:
    return part.op is TermOp.READ and part.name.startswith(f"|{_SUMMED}")


def _in_any_order(side: Side, e: Estimate) -> None:
    """A partial product may leave the range, though the whole does not. The envelope covers the reference's own."""
    mark = "product", outline(e.value)
    if side.is_reference:
        side.ledger.marks.add(mark)
    elif mark in side.ledger.marks:
        side.assumptions[ANY_ORDER] = None
    else:
        raise side.stop(Hazard.OVERFLOW, "a product of many factors may overflow, where the reference forms none", e)
