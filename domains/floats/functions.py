"""Estimates of powers and elementary functions. Each cuts at its argument, which must be as good as the reference's."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial, reduce

from formalera.domains.floats import arithmetic, maxima, products, ranges
from formalera.domains.floats.bounds import Drift, ErrorBound, number, plus, summed, times
from formalera.domains.floats.dominance import Excess
from formalera.domains.floats.estimates import ARGUMENT, NOUGHT, Estimate, Scope, Slope, infinity
from formalera.domains.floats.hazards import Hazard
from formalera.domains.floats.ledger import staged
from formalera.domains.floats.ranges import Range, around
from formalera.domains.floats.setting import FOOTROOM, STEEP
from formalera.domains.floats.side import Cut, Side, inverse
from formalera.domains.terms import ONE, ZERO, Term, TermOp, const, reals
from formalera.domains.terms.cases import number_of
from formalera.domains.terms.ops import Number
from formalera.domains.terms.polynomials import factors, from_factors, monomials

_GONE = 104  # exp(-104) is 0 in float32, so no exponent that matters is larger in magnitude.
Function = Callable[[Side, Scope, Estimate], Estimate]


def _number(side: Side, value: int) -> Estimate:
    return arithmetic.constant(side, const(value), float(value))


def _absolute_error(side: Side, e: Estimate, *, sensitive: bool = True) -> Term:
    """Of a cut argument. The reference's counts one rounding even if it is exact."""
    return ZERO if e.is_exact and not (side.is_reference and sensitive) else times(ARGUMENT, e.bound.error)


def _argument(side: Side, scope: Scope, e: Estimate) -> Estimate:
    """Cut, if the reference has the same value. Otherwise it stays as large as its terms."""
    cut = side.cut(scope, e)
    name = cut.named.name
    if not cut.is_shared and (name is ONE or name.name[0] != "~" or side.ledger.has_stage(name)):
        raise side.blame(Excess(e.bound.error, math.inf))  # No other function's error may make up for this one's.
    return cut.estimate if cut.is_shared else replace(cut.estimate, bound=e.bound)


def away_from_zero(side: Side, scope: Scope, e: Estimate) -> Estimate:
    """With its range narrowed, for a divisor or the argument of a logarithm."""
    least = e.span.least
    if side.is_reference and least >= FOOTROOM and TermOp.SUM_OVER in e.value.ops:
        side.least(scope, e, least)  # The kernel's tiling may hide that the sum has a term.
    if least < FOOTROOM:
        least = maxima.attained(side, scope, e) or max(least, side.least(scope, e))
    is_lost = e.tiny > least * side.roundoff and side.cut(scope, e).estimate.tiny > least * side.roundoff
    if not side.is_reference and (is_lost or least < 2.0**side.setting.working.min_exponent):
        if not e.bound.tight:
            raise side.stop(Hazard.CANCELLATION, "a divisor may cancel to 0 where the reference's does not", e)
        reason = "a divisor, or the argument of a root or a logarithm, may underflow where the reference's does not"
        raise side.stop(Hazard.UNDERFLOW, reason, e)
    span = Range(max(least, e.span.least), e.span.largest)
    return replace(e, span=span.signed(e.span.sign), tiny=0.0, typical=max(e.typical, least), least=span.lo)


def _not_negative(side: Side, scope: Scope, e: Estimate, cut: Cut) -> Estimate:
    """Rounding may take a radicand below 0 only where it may take the reference's."""
    mark = "radicand", cut.named.name.data
    if e.span.lo < 0 and side.is_reference:
        side.ledger.marks.add(mark)
    if e.span.lo < 0 and not (e.is_relative or (cut.is_shared and mark in side.ledger.marks)):
        raise side.stop(Hazard.CANCELLATION, "rounding may make the argument of a root or a logarithm negative", e)
    return replace(cut.estimate, span=e.span.meet(Range(0, math.inf)))


def _relative_error(e: Estimate) -> Drift:
    """Of a cut value."""
    excess = e.bound.excess
    return {**e.bound.drift, **({} if excess is ZERO else {times(excess, inverse(e.bound.size)): 1})}


def power(side: Side, scope: Scope, e: Estimate, exponent: Number) -> Estimate:
    is_root, p = exponent.denominator != 1, float(exponent)
    if not is_root and exponent > 0:
        return reduce(partial(arithmetic.multiply, side, scope), [e] * int(exponent))
    if e.is_infinite or e.is_zero:
        if e.is_zero and p < 0 and not side.is_reference:
            raise side.stop(Hazard.UNMODELLED, "a value is divided by 0")
        return NOUGHT if e.is_zero == (p > 0) else infinity(1)
    if p < 0:
        e = away_from_zero(side, scope, e)
    cut = side.cut(scope, e)
    base, named = _not_negative(side, scope, e, cut) if is_root else cut.estimate, cut.named
    if not named.coefficient:
        raise side.stop(Hazard.CANCELLATION, "a value that is 0 over the reals is a divisor or a radicand", e)
    least, tiny, overflow = max(base.span.least, e.least), base.tiny, e.overflow
    span = Range(least, base.span.largest).through(lambda end: ranges.raised(end, p))
    if p < 0 and overflow:  # 1 / inf is 0.
        tiny, overflow, span = ranges.raised(overflow.at, p), None, Range(0, span.hi)
    elif p > 0 and tiny:
        steepest = ranges.raised(base.span.largest if p > 1 else least, p - 1)
        tiny = min(ranges.product(tiny, p * steepest), ranges.raised(tiny, p) if p < 1 else math.inf)
    sign = 1 if is_root or exponent % 2 == 0 else base.span.sign
    atoms = {atom: k * exponent for atom, k in {**named.content, **factors(named.name)}.items()}
    size = side.names.magnitude(scope.facts, atoms) * number(ranges.raised(abs(float(named.coefficient)), p))
    if p == -1 and e.is_relative and e.value.op is TermOp.MULTIPLY and TermOp.REAL_MAX in e.value.ops:
        own = side.names.normal.normalise(
            scope.facts, e.bound.size
        )  # A product of maxima has one name, which hides them.
        size = inverse(own) if len(monomials(own)) == 1 else size
    slope = e.slope if p > 0 else Slope.POLE if span.hi > STEEP else Slope.GENTLE
    slack = ZERO if least < 1 / STEEP else times(times(size, inverse(base.bound.size)), base.bound.slack)
    drift = {part: weight * abs(p) for part, weight in _relative_error(base).items()}
    return Estimate(
        reals.power(_unsigned(side, scope, cut) if sign > 0 else named.value, exponent),
        span.signed(sign),
        ErrorBound(size, drift=drift, slack=slack),
        base.count._replace(factor=base.count.factor * max(abs(p), 1)),
        tiny,
        ranges.raised(e.typical, p),
        overflow and overflow._replace(at=ranges.raised(overflow.at, p)),
        slope=slope,
    )


def _unsigned(side: Side, scope: Scope, cut: Cut) -> Term:
    """The exact magnitude of a cut value. Its size has rounded constants."""
    c, content, name = cut.named
    constants = {atom: k for atom, k in content.items() if TermOp.READ not in atom.ops and not atom.free}
    rest = {atom: k for atom, k in {**content, **factors(name)}.items() if atom not in constants}
    sign = math.copysign(1, number_of(from_factors(constants)) or 1)
    return side.names.magnitude(scope.facts, rest) * from_factors(constants) * (max(c, -c) * int(sign))


def absolute(side: Side, scope: Scope, e: Estimate) -> Estimate:
    if e.span.sign:
        return e if e.span.sign > 0 else arithmetic.negative(e)
    cut = side.cut(scope, e)
    bound = cut.estimate.bound if cut.is_shared or side.is_reference else e.bound
    span = Range(0, e.span.largest)
    return replace(cut.estimate, value=_unsigned(side, scope, cut), span=span, bound=bound, sign=1, odd=None)


def exp(side: Side, scope: Scope, e: Estimate) -> Estimate:
    if e.is_infinite or e.is_zero:
        return _number(side, 1) if e.is_zero else e if e.span.sign > 0 else NOUGHT
    if e.overflow and (e.span.hi > 0 or e.overflow.at < _GONE):
        e = side.finite(scope, e)
    shifts = [part for part in e.addends if part.peak and part.peak.sign < 0]
    if e.span.hi < -8 * _GONE:
        return replace(NOUGHT, held=None, tiny=math.ulp(0.0))
    top = min([e.span.hi, *(_greatest(side, scope, e, shift) for shift in shifts)])
    if shifts:
        moves = any(piece.binder.arity for shift in shifts if shift.peak for piece in shift.peak.members)
        errors, count = maxima.score(side, scope, e, anywhere=moves, is_exponent=True)
        drift, slack = {times(ARGUMENT, part): weight for part, weight in errors.items()}, ZERO
        # With exact operands, the one subtraction is off by u times an exponent that is not past _GONE.
        count = count._replace(factor=count.factor * (1 if errors else _GONE))
    elif _is_only_a_score(side, scope, e):
        errors, count = maxima.score(side, scope, e, anywhere=True)
        drift, slack = {times(ARGUMENT, part): weight for part, weight in errors.items()}, ZERO
    else:
        own = _argument(side, scope, e)
        error, slack, count = _absolute_error(side, own), times(ARGUMENT, own.bound.slack), own.count
        drift = {} if error is ZERO else {error: 1}
    facts, span = scope.facts, Range(e.span.lo, top).through(ranges.exp)
    if not shifts and (as_product := products.exponential(side, scope, e, span)):
        return as_product
    size, working = maxima.weight(side, facts, e.value), side.setting.working
    tiny = ranges.product(e.tiny, min(span.hi, 1.0)) + 2.0**working.min_exponent * (e.span.lo < -80)
    bound, typical = ErrorBound(size, drift=drift, slack=times(size, slack)), min(max(1.0, span.lo), span.hi)
    slope = Slope.GENTLE if span.hi <= STEEP else Slope.SHIFTED if _is_difference(e.value) else Slope.SOARING
    value = reals.exp(side.names.flat(facts, e.value))
    return Estimate(value, span, bound, count, tiny, typical, slope=slope, shifts=tuple(shifts))


def _is_difference(value: Term) -> bool:
    if value.op is TermOp.MULTIPLY:
        return any(map(_is_difference, value.args))
    return value.op is TermOp.ADD and any(arg.op is TermOp.NEGATIVE or _is_difference(arg) for arg in value.args)


def _is_only_a_score(side: Side, scope: Scope, e: Estimate) -> bool:
    """Whether the reference exponentiates this value only under a shift, which the kernel does without."""
    marks = side.ledger.marks
    if not any(isinstance(mark, Term) for mark in marks):
        return False
    if (named := side.names.named(scope.facts, e.value, whole=True)).name is ONE:
        return False
    greatest = maxima.greatest_error(named, staged(named.name, e.count.is_coarse))
    marks.update([("local", greatest)] if side.is_reference else [])
    return greatest in marks and ("local", greatest) not in marks


def _greatest(side: Side, scope: Scope, e: Estimate, shift: Estimate) -> float:
    """An upper bound on a sum that has a shift among its terms."""
    rest = [part for part in e.addends if part is not shift]
    for small in dict.fromkeys(((), tuple(part for part in rest if part.span.hi <= _GONE))):
        scores = [part for part in rest if part not in small]
        if scores and maxima.is_covered(side, scope, arithmetic.add(side, scope, scores), shift):
            return sum(part.span.hi for part in small)
    return math.inf


def log(side: Side, scope: Scope, e: Estimate) -> Estimate:
    if e.is_infinite or e.is_zero:
        return infinity(-1) if e.is_zero else e
    e = away_from_zero(side, scope, e)
    cut = side.cut(scope, e)
    own = _not_negative(side, scope, e, cut)
    span = Range(max(own.span.lo, e.least), own.span.hi).through(ranges.log)
    value = reals.log(_unsigned(side, scope, cut))
    # A relative error of the argument is an absolute one of the result.
    excess = plus(ZERO if e.is_exact and not side.is_reference else ONE, summed(_relative_error(own)))
    slack = ZERO if span.lo < -math.log(STEEP) else times(own.bound.slack, inverse(own.bound.size))
    size = _size(side, scope, value, span)
    bound = ErrorBound(size, excess=excess, slack=slack)
    overflow = e.overflow and e.overflow._replace(at=math.log(e.overflow.at))
    return Estimate(value, span, bound, own.count, overflow=overflow, shifts=e.shifts)


def _size(side: Side, scope: Scope, value: Term, span: Range) -> Term:
    named = side.names.named(scope.facts, value, whole=True)
    if not named.content:
        own = side.names.magnitude(scope.facts, factors(named.name))
        side.names.within(own, span.times(ranges.point(1 / float(named.coefficient or 1))))
    return side.names.size(scope.facts, named)


def _granted(side: Side, argument: Estimate, error: Term) -> Term:
    """An absolute error that the reference is granted, scaled down if the argument is always small."""
    return times(error, number(min(1.0, 16 * argument.typical))) if side.is_reference and argument.typical else ZERO


def _bounded(name: str, shape: Callable[[Range], Range], side: Side, scope: Scope, e: Estimate) -> Estimate:
    """For a function of slope at most about 1, with values in -1..1."""
    if e.is_zero or e.is_infinite:
        span = shape(e.span)
        if span.lo != span.hi:
            raise side.stop(Hazard.UNMODELLED, f"{name} is taken of an infinity")
        return _number(side, round(span.lo))
    is_periodic = name in ("sin", "cos")
    own = _argument(side, scope, side.finite(scope, e) if is_periodic or (e.overflow and e.overflow.at < 20) else e)
    value, span = reals.FUNCTIONS[name](side.names.flat(scope.facts, own.value)), shape(own.span)
    excess, slack = _absolute_error(side, own, sensitive=not is_periodic), times(ARGUMENT, own.bound.slack)
    if name == "tanh":
        formula = _tanh(side, scope, own)
        value, granted = formula.value, formula.bound.error
    else:
        granted = ONE
    bound = ErrorBound(_size(side, scope, value, span), excess=excess, slack=plus(slack, _granted(side, own, granted)))
    result = Estimate(value, span, bound, own.count, own.tiny, 1.0 if name == "cos" else min(1.0, own.typical))
    return arithmetic.with_factor(side, scope, result, always=name == "tanh")


def _quietly(side: Side, formula: Callable[[], Estimate]) -> Estimate:
    """Evaluates a function's formula, which the machine does not run, for its value and its bound."""
    suspects = list(side.suspects)
    result = formula()
    side.suspects[:] = suspects
    return result


def _tanh(side: Side, scope: Scope, e: Estimate) -> Estimate:
    """1 - 2 / (exp(2x) + 1)"""
    add, multiply = partial(arithmetic.add, side, scope), partial(arithmetic.multiply, side, scope)
    one, two, e = _number(side, 1), _number(side, 2), replace(e, overflow=None)

    def formula() -> Estimate:
        share = power(side, scope, add([exp(side, scope, multiply(e, two)), one]), Fraction(-1))
        return add([one, arithmetic.negative(multiply(share, two))])

    return _quietly(side, formula)


def expm1(side: Side, scope: Scope, e: Estimate) -> Estimate:
    if e.is_zero or e.is_infinite:
        return e if e.span.sign > 0 else _number(side, -1)
    own = _argument(side, scope, side.finite(scope, e))
    grown = exp(side, scope, own)
    formula = _quietly(side, lambda: arithmetic.add(side, scope, [grown, _number(side, -1)]))
    slope, span = grown.bound.size, formula.span
    excess = times(slope, _absolute_error(side, own))
    slack = plus(grown.bound.slack, _granted(side, own, formula.bound.error))
    bound = ErrorBound(_size(side, scope, formula.value, span), excess=excess, slack=slack)
    result = Estimate(formula.value, span, bound, own.count, own.tiny, min(1.0, own.typical))
    return arithmetic.with_factor(side, scope, result, always=True)


def log1p(side: Side, scope: Scope, e: Estimate) -> Estimate:
    if e.is_zero or e.is_infinite:
        return e
    whole = _quietly(side, lambda: arithmetic.add(side, scope, [e, _number(side, 1)]))
    if whole.bound.tight:
        formula = log(side, scope, whole)
        error = times(plus(e.bound.excess, times(e.bound.size, summed(e.bound.drift))), _reciprocal(side, scope, whole))
    else:  # The 1 is added without rounding, so the sum is as far off as `e` is.
        own = side.cut(scope, e).estimate
        inner = ErrorBound(side.cut(scope, whole).estimate.bound.size, excess=_absolute_error(side, own))
        formula = _quietly(side, lambda: log(side, scope, replace(whole, bound=inner)))
        error = times(inner.excess, inverse(inner.size))
    slack = plus(formula.bound.slack, _granted(side, e, formula.bound.error))
    return replace(
        formula, bound=replace(formula.bound, excess=error, slack=slack), tiny=e.tiny, typical=min(1.0, e.typical)
    )


def _reciprocal(side: Side, scope: Scope, e: Estimate) -> Term:
    return inverse(side.names.size(scope.facts, side.names.named(scope.facts, e.value)))


def _by_ln2(side: Side, scope: Scope, e: Estimate, exponent: int) -> Estimate:
    value = math.log(2) ** exponent
    exact = Estimate(reals.power(reals.LN2, exponent), ranges.point(value), ErrorBound(number(value)), typical=value)
    return arithmetic.multiply(side, scope, e, exact)


def _wave(start: float, span: Range) -> Range:
    return ranges.point(start) if span == ranges.point(0) else around(1)


FUNCTIONS: dict[str, Function] = {
    "exp": exp,
    "exp2": lambda side, scope, e: exp(side, scope, _by_ln2(side, scope, e, 1)),
    "expm1": expm1,
    "log": log,
    "log2": lambda side, scope, e: _by_ln2(side, scope, log(side, scope, e), -1),
    "log1p": log1p,
    "tanh": partial(_bounded, "tanh", lambda span: span.through(math.tanh)),
    "erf": partial(_bounded, "erf", lambda span: span.through(math.erf)),
    "sin": partial(_bounded, "sin", partial(_wave, 0)),
    "cos": partial(_bounded, "cos", partial(_wave, 1)),
}
