"""Estimates of numbers, sums and products, and what one rounding adds to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

from formalera.domains.core.dtypes import BF16, BF16X3, F8E5M2, F16, F22, F32, F64, TF32, DType
from formalera.domains.floats import bounds, ranges
from formalera.domains.floats.bounds import ErrorBound, number, plus, summed, times
from formalera.domains.floats.estimates import NOUGHT, SUBNORMAL, Count, Estimate, Overflow, Scope, Slope, infinity
from formalera.domains.floats.hazards import Hazard
from formalera.domains.floats.names import symbol
from formalera.domains.floats.products import at_most
from formalera.domains.floats.ranges import Range, point
from formalera.domains.floats.setting import OPERAND_ROUNDINGS, RATIO, FloatInput
from formalera.domains.floats.side import Line, Side
from formalera.domains.floats.terms import EACH_TERM
from formalera.domains.terms import ONE, ZERO, Term, TermOp, reals
from formalera.domains.terms.ops import FloatOperation

_BESIDE_CONSTANT = 8  # A term of up to this many times a constant beside it counts as that large.
_CONSTANT_LOSS = 2.0**14  # How far constants may cancel, as in 1 - 0.9999.
_HALF_RANGE = Range(2.0**-6, 2.0**8)  # Typical magnitudes that float16 has room around.


IN_RANGE = "what is rounded to f16 is within its range of normal numbers"


def constant(side: Side, term: Term, value: float) -> Estimate:
    """A literal is off by its own rounding, and by that of the digits that were written."""
    if value == 0:
        return NOUGHT
    size, dtypes = ErrorBound(number(abs(value))), (F8E5M2, BF16, F16, F32, F64)
    exact = Estimate(term, point(value), size, typical=abs(value), is_whole=value.is_integer())
    if term.op is TermOp.CONST and (held := next((d for d in dtypes if _holds(d, term)), None)):
        return replace(exact, held=held)
    dtype = term.literal.dtype if term.op is TermOp.LITERAL else side.setting.working
    weight = abs(float(dtype.round(value)) / value - 1) / side.roundoff
    if dtype.precision >= side.setting.working.precision or weight <= 1:
        return replace(exact, count=Count(1, 1), held=dtype)
    side.suspects.append(side.stop(Hazard.FORMAT, f"the constant {value:g} is rounded to {dtype}"))
    return replace(exact, bound=size.drifting({ONE: weight}), count=Count(1, 1), held=dtype)


def _holds(dtype: DType, constant: Term) -> bool:
    return bool(float(dtype.round(float(constant.number))) == constant.number)


def element(side: Side, read: Term, given: FloatInput) -> Estimate:
    size = side.names.within(symbol("", read), given.span)
    return Estimate(
        read,
        given.span,
        ErrorBound(size),
        typical=min(max(1.0, given.span.least), given.span.largest),
        held=given.dtype,
    )


def _through(e: Estimate, function: Callable[[ErrorBound], ErrorBound]) -> Estimate:
    factor = e.as_factor
    return replace(e, bound=function(e.bound), as_factor=factor and cache(lambda: function(factor())))


def _signs(e: Estimate) -> tuple[int, frozenset[Term | int]]:
    if e.span.sign or e.odd is None:
        return (e.span.sign, frozenset()) if e.span.sign else (1, frozenset({e.value if e.is_exact else id(e)}))
    return e.sign, e.odd


def negative(e: Estimate) -> Estimate:
    if e.is_infinite or e.is_zero:
        return infinity(-e.span.sign) if e.is_infinite else e
    (sign, odd), peak = _signs(e), e.peak and e.peak._replace(scale=reals.negative(e.peak.scale), sign=-e.peak.sign)
    span, addends = Range(-e.span.hi, -e.span.lo), tuple(map(negative, e.addends))
    return replace(e, value=reals.negative(e.value), span=span, sign=-sign, odd=odd, peak=peak, addends=addends)


def add(side: Side, scope: Scope, parts: Sequence[Estimate]) -> Estimate:
    parts = [part for part in parts if not part.is_zero]
    if len(parts) <= 1:
        return parts[0] if parts else NOUGHT
    if ends := {part.span.sign for part in parts if part.is_infinite}:
        if len(ends) > 1:
            raise side.undefined("infinities of both signs are added")
        for part in parts:
            side.finite(scope, part)
        return infinity(*ends)
    same_sign = {part.span.sign for part in parts} in ({1}, {-1})
    if not same_sign:  # An overflow stays pending only if the other terms cannot bring the sum back in range.
        rest = [sum(other.span.largest for other in parts if other is not part) for part in parts]
        is_undone = [p.overflow and own > p.overflow.at * 2.0**-12 for p, own in zip(parts, rest, strict=True)]
        parts = [side.finite(scope, part) if undone else part for part, undone in zip(parts, is_undone, strict=True)]
    span, count = reduce(Range.plus, (p.span for p in parts)), reduce(Count.join, (p.count for p in parts))
    value, terms = plus(*(part.value for part in parts)), [part.bound for part in parts]
    largest, is_scalar = sum(part.span.largest for part in parts), all(part.is_scalar for part in parts)
    if is_scalar and not same_sign and span.lo == span.hi and largest <= _CONSTANT_LOSS * span.largest:
        drift = reduce(partial(bounds.merged, max), (term.drift for term in terms))
        loss = largest / span.largest
        bound = ErrorBound(number(span.largest), drift={part: weight * loss for part, weight in drift.items()})
        return Estimate(value, span, bound, count._replace(factor=count.factor * loss), typical=span.largest)
    if not same_sign:
        beside = _BESIDE_CONSTANT * max((part.span.least for part in parts if part.is_scalar), default=0)
        terms = [
            _as_constant(side, scope, part, beside) if part.span.largest <= beside else part.bound for part in parts
        ]
        side.suspects.append(side.stop(Hazard.CANCELLATION, "a sum may be far smaller than its terms"))
        # At the end of the range where the terms cancel, their errors are not small beside the sum.
        low, high = (sum(ranges.product(abs(part.span[end]), _share(side, part)) for part in parts) for end in (0, 1))
        span = Range(span.lo - low, span.hi + high)
    pending = [part.overflow for part in parts if part.overflow]
    total = Estimate(
        value,
        span,
        bounds.total(terms, tight=same_sign),
        count,
        sum(part.tiny for part in parts),
        max(part.typical for part in parts),
        min(pending, key=lambda overflow: overflow.at, default=None),
        is_whole=all(part.is_whole for part in parts),
        grid=parts[0].held if all(part.held == parts[0].held for part in parts) else None,
        terms=sum(part.terms for part in parts),
        slope=max(part.slope for part in parts),
        shifts=_shifts(parts),
    )
    addends = tuple(own for part in parts for own in part.parts)
    return with_factor(side, scope, replace(total, addends=addends if any(own.peak for own in addends) else ()))


def _share(side: Side, e: Estimate) -> float:
    """About how far rounding may take a value past its range, relatively."""
    return min((e.count.factor + e.bound.drift.get(ONE, 0)) * side.roundoff, 0.25)


def with_factor(side: Side, scope: Scope, e: Estimate, *, always: bool = False) -> Estimate:
    """A sum that cannot cancel is its own bound, unless it may have to cancel against a divisor."""
    if e.bound.tight and not (always or side.setting.names_sums):
        return e
    return replace(e, as_factor=cache(lambda: side.as_factor(scope, replace(e, as_factor=lambda: e.bound))))


def _as_constant(side: Side, scope: Scope, e: Estimate, beside: float) -> ErrorBound:
    """Unless it is small only because large terms cancel in it. Its error is a share of those."""
    if not e.bound.tight and at_most(side, scope.facts, e.bound.size) > RATIO * beside:
        return e.bound
    bound = e.bound.keeping({}) if side.setting.small_terms and not side.is_reference else e.bound
    return replace(bound, size=number(e.span.largest), tight=False)


def _shifts(parts: Sequence[Estimate]) -> tuple[Estimate, ...]:
    return tuple({shift.value: shift for part in parts for shift in part.shifts}.values())


def multiply(side: Side, scope: Scope, a: Estimate, b: Estimate) -> Estimate:
    if a.is_infinite or b.is_infinite:
        if a.is_zero or b.is_zero:
            raise side.undefined("an infinity is multiplied by 0")
        if not (a.span.least and b.span.least):
            raise side.stop(Hazard.UNMODELLED, "an infinity is multiplied by a value of unknown sign")
        return infinity(a.span.sign * b.span.sign)
    if a.is_scalar and not b.is_scalar:
        a, b = b, a
    if b.is_scalar and b.span.least and b.is_relative and not a.is_zero:
        return _scaled(side, a, b)
    a, b = (side.finite(scope, a),) * 2 if a is b else (side.finite(scope, a), side.finite(scope, b))
    if a.is_zero or b.is_zero:
        return NOUGHT
    # A factor that grows as the other shrinks takes away its slack. An exponential of other tensors is only a scale.
    is_tied = (a.slope or b.slope) and side.names.tensors(a.value) & side.names.tensors(b.value)
    ours, theirs = (
        replace(e.factor, slack=ZERO) if other.slope >= (Slope.SHIFTED if is_tied else Slope.POLE) else e.factor
        for e, other in ((a, b), (b, a))
    )
    bound = bounds.product(ours, theirs)
    for p, q in ((ours, theirs), (theirs, ours)) if side.is_reference and side.setting.distributes else ():
        inherited = summed({part: weight for part, weight in q.drift.items() if part is not ONE})
        bound = replace(bound, excess=plus(bound.excess, times(times(p.excess, q.size), inherited)))
    return _product(side, a, b, bound)


def _product(side: Side, a: Estimate, b: Estimate, bound: ErrorBound) -> Estimate:
    (first, ours), (second, theirs), span = _signs(a), _signs(b), a.span.times(b.span)
    if ours == theirs:
        span = Range(a.span.least * b.span.least, span.largest).signed(first * second)
    tiny = ranges.product(a.tiny, b.span.largest) + ranges.product(b.tiny, a.span.largest)
    is_whole, working = a.is_whole and b.is_whole, side.setting.working
    if not (is_whole or span.least > 2.0**working.min_exponent):
        tiny += 2.0 ** (working.min_exponent - working.precision + 1)
    value, typical, slope = times(a.value, b.value), a.typical * b.typical, max(a.slope, b.slope)
    result = Estimate(value, span, bound, a.count.times(b.count), tiny, typical, is_whole=is_whole, slope=slope)
    return replace(result, sign=first * second, odd=ours ^ theirs, shifts=_shifts((a, b)))


def _scaled(side: Side, e: Estimate, by: Estimate) -> Estimate:
    """A constant factor leaves a sum a sum, and a maximum a maximum."""
    linear = _through(e, lambda bound: bounds.product(bound, by.bound))
    peak = e.peak and e.peak._replace(
        errors={times(part, by.bound.size): weight for part, weight in e.peak.errors.items()},
        scale=reals.multiply(e.peak.scale, by.value),
        sign=e.peak.sign * by.span.sign,
    )
    overflow = e.overflow and e.overflow._replace(at=e.overflow.at * by.span.least)
    addends = tuple(_scaled(side, part, by) for part in e.addends)
    result = _product(side, e, by, linear.bound)
    is_binade = by.is_exact and by.span.lo == by.span.hi and abs(math.frexp(by.span.lo)[0]) == 0.5
    if is_binade and e.is_whole and e.is_exact and e.span.largest <= 2**F32.precision and 2**-32 <= by.span.least < 1:
        result = replace(result, tiny=0.0, held=F32)  # Only the exponent changes.
    if by.bound.drift:  # The peak's errors do not have this rounding.
        peak, addends = None, ()
    return replace(result, as_factor=linear.as_factor, peak=peak, addends=addends, overflow=overflow)


def rounded(side: Side, e: Estimate, operation: FloatOperation) -> Estimate:
    dtype, accuracy, working = operation.dtype, operation.accuracy, side.setting.working
    fits = (e.held and dtype.holds(e.held)) or (
        e.is_whole and e.span.largest <= min(2.0**dtype.precision, dtype.largest)
    )
    if e.is_infinite or e.is_zero or (fits and not accuracy.absolute):
        return e
    count, unit = e.terms if operation.repeats == EACH_TERM else operation.repeats, dtype.roundoff / side.roundoff
    weight, was = count * accuracy.relative * unit, e.count
    sources = side.names.tensors(e.value) if operation.operand_of else frozenset()
    is_operand = not side.is_reference and side.setting.excuses(operation, sources)
    grid = e.grid
    e = replace(
        e,
        grid=None,
        held=dtype if dtype not in (TF32, BF16X3, F22) else None,
        count=was._replace(chain=was.chain + count),
    )
    if dtype.precision >= working.precision:
        e = replace(e, count=e.count._replace(factor=was.factor + weight + accuracy.absolute * unit))
    elif is_operand and _is_excused(side, dtype, was.excused + weight):
        e = replace(
            e, count=was._replace(factor=was.factor + weight, chain=was.chain + 1, excused=was.excused + weight)
        )
    else:
        e = replace(e, count=was._replace(factor=max(was.factor, 1), chain=was.chain + 1, is_coarse=True))
        is_biased = accuracy.relative > 1 and dtype.bits <= 16  # Toward zero. Errors of one sign add up downstream.
        e = _narrowed(side, e, dtype, weight * RATIO if is_biased else weight, count)
    if accuracy.absolute:
        e = _through(e, lambda bound: replace(bound, excess=plus(bound.excess, number(max(unit, 1)))))
    if side.location and not side.is_reference:
        _note(side, e, dtype)
    return _in_range(side, e, operation, is_operand, grid)


def _is_excused(side: Side, dtype: DType, total: float) -> bool:
    if total * side.roundoff > max(OPERAND_ROUNDINGS * dtype.roundoff, 2.0**-4):
        return False
    if dtype not in (TF32, BF16X3, F22) or (dtype != F22 and not side.setting.allow_tf32):
        side.assumptions[f"an operand of `tl.dot` is rounded to {dtype}, which is as wide as an input"] = None
    return True


def _narrowed(side: Side, e: Estimate, dtype: DType, weight: float, count: float) -> Estimate:
    what = f"a value is rounded to {dtype}" if count < OPERAND_ROUNDINGS else f"a sum is accumulated in {dtype}"
    if dtype in (TF32, BF16X3):
        what = f"`tl.dot` rounds its operands to {dtype}"
    side.suspects.insert(0 if count >= OPERAND_ROUNDINGS else len(side.suspects), side.stop(Hazard.FORMAT, what, e))
    if side.is_reference:
        side.ledger.formats.add(dtype)
    elif all(dtype.precision < own.precision for own in side.ledger.formats):
        weight *= RATIO  # Fewer digits than the reference keeps anywhere are not just a few more roundings.
    return replace(_through(e, lambda bound: bound.drifting({ONE: weight})), peak=None, addends=())


def _note(side: Side, e: Estimate, dtype: DType) -> None:
    assert side.location is not None
    old = side.lines.get(side.location, Line(0, dtype))
    roundings = max(e.count.factor, 1) + e.bound.drift.get(ONE, 0)
    side.lines[side.location] = Line(max(old.roundings, roundings), min(old.dtype, dtype, key=lambda d: d.precision))


def _is_declared_beyond(side: Side, e: Estimate, dtype: DType) -> bool:
    """Whether the declared ranges let it overflow, so that no assumption may say otherwise."""
    if e.slope or e.span.largest <= dtype.largest:
        return False
    inputs = side.setting.inputs
    return all(inputs[name].is_declared for name in side.names.tensors(e.value) if name in inputs)


def _in_range(side: Side, e: Estimate, operation: FloatOperation, is_operand: bool, grid: DType | None) -> Estimate:
    """Adds what the ends of the format's range may cost."""
    dtype, working = operation.dtype, side.setting.working
    flushes = operation.accuracy.flushes or (side.is_reference and dtype == working)  # As torch's functions may.
    least = 2.0 ** (dtype.min_exponent if flushes else dtype.min_exponent - dtype.precision + 1)
    is_short = dtype.min_exponent > F32.min_exponent
    is_ordinary = is_short and not side.is_reference and _HALF_RANGE.lo <= e.typical <= _HALF_RANGE.hi
    if is_ordinary and is_operand and e.slope < Slope.SOARING and not _is_declared_beyond(side, e, dtype):
        side.assumptions[IN_RANGE] = None
        return e
    if e.span.least < 2.0**dtype.min_exponent and not e.is_whole and (flushes or grid != dtype):
        if is_short:  # Too much to neglect, so it is a term of the bound.
            lost = times(number(least / side.roundoff), SUBNORMAL if is_ordinary and dtype == F16 else ONE)
            e = _through(e, lambda bound: replace(bound, excess=plus(bound.excess, lost)))
        elif flushes or dtype != working:
            e = replace(e, tiny=e.tiny + least)
    if e.span.largest * (2 if dtype.precision >= working.precision else 1) <= dtype.largest:
        return e
    if dtype.bits == 8 and dtype in side.ledger.formats:  # Both sides saturate, as the proof of equality has shown.
        return replace(e, span=e.span.meet(ranges.around(dtype.largest)))
    if e.overflow and e.overflow.at <= dtype.largest:
        return e
    return replace(e, overflow=Overflow(dtype.largest, dtype, side.location))
