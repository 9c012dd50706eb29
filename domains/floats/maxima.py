"""Maxima, and what keeps a softmax in range: its shift is at least each score, and some score attains it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from formalera.domains.floats import arithmetic, bounds
from formalera.domains.floats.bounds import Drift, ErrorBound, plus, summed, times
from formalera.domains.floats.dominance import Excess
from formalera.domains.floats.estimates import ARGUMENT, Count, Estimate, Peak, Scope, UndecidedMask, infinity
from formalera.domains.floats.hazards import Hazard
from formalera.domains.floats.ledger import is_among
from formalera.domains.floats.names import Named, symbol
from formalera.domains.floats.ranges import Range
from formalera.domains.floats.side import Side
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, TRUE, ZERO, Term, TermOp, all_of, any_of, equal, reals, substitute
from formalera.domains.terms.core import unbind
from formalera.domains.terms.logic import exists

_SMALL = 64  # Such as the logarithm of a sum of weights.
_worst = partial(bounds.merged, max)


class Member(NamedTuple):
    """An operand of a maximum, at each point of a set."""

    scope: Scope
    variables: tuple[Term, ...]
    where: Term
    estimate: Estimate


class Score(NamedTuple):
    errors: Drift  # Their sum bounds its absolute error.
    roundings: Count


def score(side: Side, scope: Scope, e: Estimate, *, anywhere: bool, is_exponent: bool = False) -> Score:
    """With `anywhere`, the errors are the greatest over all the elements of each named value, and have no index."""
    errors: Drift = {}
    rest = [part for part in e.parts if not part.peak]
    small = [part for part in rest if e.addends and _is_logarithm(part)]
    for part in e.parts:
        errors = _worst(errors, part.peak.errors if part.peak else {part.bound.excess: 1} if part in small else {})
        if part.peak and not part.peak.errors and e.addends and not (is_exponent and len(e.addends) == 2):
            errors = _worst(errors, {part.bound.size: 1})  # It is exact, but the sum with it is not.
    body = arithmetic.add(side, scope, [part for part in rest if part not in small])
    if body.is_zero or body.is_scalar:
        return Score(errors if body.is_exact or not e.addends else _worst(errors, {body.bound.error: 1}), e.count)
    cut = side.cut(scope, body, whole=True)
    name, own = cut.named.name, plus(cut.estimate.bound.excess, cut.estimate.bound.slack)
    if name is not ONE:
        name = name if cut.stage is None else cut.stage
        greatest, marks = greatest_error(cut.named, name), side.ledger.marks
        if side.is_reference:
            marks.add(greatest if anywhere else ("local", greatest))
        if side.is_reference and anywhere:
            side.ledger.dominance.upper_bounds[symbol("error", name).name] = greatest
        is_wanted = anywhere or not (side.is_reference or ("local", greatest) in marks)
        if is_wanted and greatest in marks and cut.is_shared:
            own = times(side.names.scale(scope.facts, cut.named), greatest)
    return Score(_worst(errors, {} if own is ZERO else {own: 1}), e.count.join(cut.estimate.count))


def greatest_error(named: Named, stage: Term) -> Term:
    """A minimum has a symbol of its own: it may be a masked score, whose error no weight shows."""
    kind = "greatest error" if named.coefficient > 0 else "greatest error of -"
    return reals.read(symbol(kind, stage).name, ())


def _is_logarithm(e: Estimate) -> bool:
    return e.span.largest <= _SMALL and TermOp.LOG in e.value.ops and not e.bound.drift and bool(e.shifts)


def maximum(side: Side, scope: Scope, members: Sequence[Member]) -> Estimate:
    members = [m for m in members if m.estimate.value is not reals.MINUS_INFINITY]
    if any(m.estimate.is_infinite for m in members):
        raise side.stop(Hazard.UNMODELLED, "a maximum has +inf among its operands")
    members = _without_hidden(scope.facts, members)
    if not _holds(scope.facts, any_of(exists(m.variables, m.where) for m in members)):
        return infinity(-1)
    if len(members) == 1 and not members[0].variables:
        (only,), e = members, members[0].estimate
        if e.peak or e.is_scalar or e.addends:
            return e
        return replace(e, peak=Peak((*_pieces(side, only),), score(side, only.scope, e, anywhere=False).errors, ONE, 1))
    moves, estimates = any(m.variables for m in members), [m.estimate for m in members]
    scores = [score(side, m.scope, m.estimate, anywhere=moves) for m in members]
    for m, own in zip(members, scores, strict=True):
        if not side.is_reference and any(not part.free.isdisjoint(m.variables) for part in own.errors):
            raise side.blame(Excess(summed(own.errors), math.inf))
    pieces = tuple(piece for m in members for piece in _pieces(side, m))
    errors = reduce(_worst, (own.errors for own in scores))
    floor = max((m.estimate.span.lo for m in members if not m.variables and m.where is TRUE), default=-math.inf)
    span = Range(max(floor, min(e.span.lo for e in estimates)), max(e.span.hi for e in estimates))
    if moves:
        value = side.names.peak(reals.maximum(*pieces))
        size = side.names.within(symbol("", value), span)
    else:
        value = reals.maximum(*(m.estimate.value for m in members))
        size = side.names.size(scope.facts, side.names.named(scope.facts, value, whole=True))
    drift = reduce(_worst, (e.bound.drift for e in estimates))
    stays = all(part.free.isdisjoint(m.variables) for m in members for part in drift)
    is_relative = stays and all(e.is_relative for e in estimates)  # Rounding is monotone.
    bound = ErrorBound(size, drift=drift) if is_relative else ErrorBound(size, excess=times(ARGUMENT, summed(errors)))
    # An operand that overflows to -inf is not the greatest, unless all do.
    spoilt = [e.overflow for e in estimates if e.overflow and (e.span.hi > e.overflow.at or -span.lo > e.overflow.at)]
    helds = {e.held for e in estimates if not e.is_scalar}
    held = helds.pop() if len(helds) == 1 else None
    return Estimate(
        value,
        span,
        bound,
        reduce(Count.join, (own.roundings for own in scores)),
        max(e.tiny for e in estimates),
        max((e.typical for e in estimates if not e.is_scalar), default=1.0),
        min(spoilt, key=lambda overflow: overflow.at, default=None),
        held=held if held and all(e.held and held.holds(e.held) for e in estimates) else None,
        is_whole=all(e.is_whole for e in estimates),
        slope=max(e.slope for e in estimates),
        peak=Peak(pieces, errors, ONE, 1, tuple(floor for m in members for floor in _floors(side, m))),
    )


def _holds(facts: Facts, condition: Term) -> bool:
    outcome = facts.decide(condition := facts.simplify(condition))
    if outcome is None:
        raise UndecidedMask(condition)
    return outcome


def _without_hidden(facts: Facts, members: Sequence[Member]) -> list[Member]:
    """A constant below every other operand counts only where there is no other."""
    kept = list(members)
    for m in members:
        above = [other for other in kept if other is not m and other.estimate.span.lo >= m.estimate.span.hi]
        if m.estimate.is_scalar and above and _holds(facts, any_of(exists(o.variables, o.where) for o in above)):
            kept.remove(m)
    return kept


def _pieces(side: Side, m: Member) -> list[Term]:
    """A maximum of maxima is one."""
    peak, facts = m.estimate.peak, m.scope.facts
    if not (peak and peak.sign > 0):
        return [reals.max_over(m.variables, m.where, side.names.flat(facts, m.estimate.value))]
    opened = (unbind(piece, facts.free | m.where.free) for piece in peak.members)
    return [
        reals.max_over((*m.variables, *more), m.where & where, times(peak.scale, body)) for more, where, body in opened
    ]


def _floors(side: Side, m: Member) -> list[Term]:
    """A maximum plus what is not negative, as a log-sum-exp is, is at least that maximum. Rounding is monotone."""
    peaks = [part for part in m.estimate.addends if part.peak and part.peak.sign > 0]
    if len(peaks) != 1 or any(part.span.lo < 0 for part in m.estimate.addends if part is not peaks[0]):
        return []
    return _pieces(side, m._replace(estimate=peaks[0]))


def is_covered(side: Side, scope: Scope, e: Estimate, shift: Estimate) -> bool:
    """Whether e + shift <= 0, because the shift is the negative of a maximum that `e` takes part in."""
    assert shift.peak is not None
    scale, named = reals.negative(shift.peak.scale), partial(side.names.named, whole=True)

    def is_in(own: Term, piece: Term) -> bool:
        point, inside, body = unbind(own, scope.facts.free | piece.free | scale.free)
        facts = scope.facts.assume(inside)
        variables, where, theirs = unbind(piece, facts.free | body.free | scale.free)
        a, b = named(facts, body), named(facts.assume(where), times(scale, theirs))
        if (a.coefficient, a.content) != (b.coefficient, b.content) or (a.name.op, a.name.data) != (
            b.name.op,
            b.name.data,
        ):
            if TermOp.LOG not in body.ops or not 0 < len(point) == len(variables):
                return False
            # The logarithm of one part's weights, at the same point of both maxima.
            at = dict(zip(variables, point, strict=True))
            there, other = substitute(where, at), substitute(times(scale, theirs), at)
            return facts.proves(there) and side.names.normal.equal(facts, *map(side.names.spelt_out, (body, other)))
        if not (variables or own.binder.arity):
            singled_out.append(where & all_of(map(equal, a.name.args, b.name.args)))
        return is_among(facts, variables, where, b.name.args, a.name.args, facts.free | where.free | body.free)

    ours, members, singled_out = _pieces(side, Member(scope, (), TRUE, e)), shift.peak.members, list[Term]()
    below = (*members, *shift.peak.floors)
    if all((own in members and scale is ONE) or any(is_in(own, piece) for piece in below) for own in ours):
        return True
    for is_that_one in singled_out if any(piece.binder.arity for piece in members) else ():
        _holds(scope.facts, is_that_one)  # A maximum may start at its first element, which is then a case of its own.
    return False


def attained(side: Side, scope: Scope, e: Estimate) -> float:
    """A lower bound on a sum of weights exp(score - shift), if it has the greatest score's. Otherwise 0."""
    for shift in e.shifts if e.bound.tight else ():
        assert shift.peak is not None
        weights = []
        for piece in shift.peak.members:
            variables, where, body = unbind(piece, scope.facts.free | shift.value.free)
            exponent = plus(shift.value, reals.negative(times(shift.peak.scale, body)))
            weights.append(reals.total(variables, where, weight(side, scope.facts.assume(where), exponent)))
        ratio = side.ledger.dominance.ratio(scope.facts, plus(*weights), e.bound.size)
        if not isinstance(ratio, Excess):
            return 1 / ratio
    return 0.0


def weight(side: Side, facts: Facts, exponent: Term) -> Term:
    """exp(exponent), as a monomial of magnitudes."""
    return side.names.size(facts, side.names.named(facts, reals.exp(side.names.flat(facts, exponent))))
