"""Runs a shape on one cell of t, with the rounding errors, overflows and NaNs of its FLOAT nodes.

Where the cell leaves a comparison or an overflow open, there is one run for each answer. Within a run every value
follows one formula with no branch, or is an infinity or NaN throughout.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from flint import arb

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import ONE, ZERO, Term, TermOp, const, reals
from formalera.domains.terms.core import rebuild, replace, subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.ops import FloatOperation
from formalera.domains.univariate.models import RangeCell
from formalera.domains.univariate.shapes import ARITHMETIC, T, derivative, local_derivative, name_of, near_one
from formalera.domains.univariate.spans import NOUGHT, UNIT, Span, Unclear, above, between, hull, operate, product

_POLES = {"log": 0, "log2": 0, "log1p": -1}
_LARGE = 2.0**12


class Finite(NamedTuple):
    """The machine's value lies in `span`, and within relative * |exact| + absolute of `exact`."""

    exact: Term
    span: Span
    relative: arb = NOUGHT
    absolute: arb = NOUGHT


Value = Finite | float  # A float is an infinity or NaN.


class Kink(Exception):
    """A branch changes at this t, within the cell."""


@lru_cache(maxsize=1 << 12)
def _with_args(shape: Term, args: tuple[Term, ...]) -> Term:
    return rebuild(shape, args)


@lru_cache(maxsize=1 << 10)
def _held(literal: Term) -> Term:
    return const(Fraction(float(literal.literal.dtype.round(literal.literal.written))))


@lru_cache(maxsize=1 << 10)
def _crossing(a: Term, b: Term) -> float:
    """Where two lines meet, or NaN. It is only a good place to cut a cell."""
    gap = reals.subtract(a, b)
    if any(t is not T for t in subterms(gap, TermOp.OPAQUE)):
        return math.nan
    at = np.broadcast_to(evaluate(gap, {T: np.array([0.0, 1.0, 2.0])}), 3).tolist()
    is_line = at[0] != at[1] and math.isclose(at[2] - at[1], at[1] - at[0])
    slope = evaluate(gap, {T: 2.0**80}) / 2.0**80
    return -at[0] / slope if is_line and math.isclose(slope, at[1] - at[0], rel_tol=1e-3) else math.nan


@lru_cache(maxsize=1 << 10)
def _without(shape: Term, errors: tuple[Term, ...]) -> Term:
    return replace(shape, dict.fromkeys(errors, ONE))


@lru_cache(maxsize=1 << 8)
def _shared_exponentials(shape: Term) -> frozenset[Term]:
    uses = Counter(arg for term in subterms(shape) for arg in term.args if arg.op is TermOp.FLOAT)
    return frozenset(term for term, count in uses.items() if count > 1 and name_of(term.args[0]) in ("exp", "exp2"))


class Run:
    def __init__(self, cell: RangeCell, lo: float, hi: float, answers: Sequence[bool], shared: frozenset[Term]) -> None:
        self._shared = shared
        self._errors: list[Term] = []
        self.cell, self._ends, self.answers = cell, (lo, hi), list(answers)
        self._asked = 0
        self._values: dict[Term, Value] = {T: lo if math.isinf(lo) else Finite(T, cell.span(T))}
        self._tests: dict[Term, bool] = {}

    def __call__(self, shape: Term) -> Value:
        found = self._values.get(shape)
        if found is None:
            found = self._values[shape] = self._value(shape)
        return found

    def result(self, shape: Term) -> Value:
        """With each named error taken out of the formula again, by the mean value theorem."""
        value = self(shape)
        if isinstance(value, float) or not self._errors:
            return value
        moved = NOUGHT
        for error in self._errors:
            slope = derivative(value.exact, error)
            moved += min(self.cell.span(slope).most, self.cell.modelled(slope).most) * (self.cell.span(error).hi - 1)
        absolute = above(value.absolute + moved * (1 + value.relative))
        return value._replace(exact=_without(value.exact, tuple(self._errors)), absolute=absolute)

    def _named_error(self, value: Value) -> Value:
        """A large exp(x) has a large relative error, which cancels in e / (1 + e) if both uses have the same one."""
        if isinstance(value, float) or not (value.span.lo > _LARGE and 0 < value.relative < 2.0**-8):
            return value
        if not value.absolute.is_zero():
            return value
        self._errors.append(near_one(-math.frexp(float(value.relative))[1], len(self._errors)))
        return Finite(reals.multiply(value.exact, self._errors[-1]), value.span)

    def _either(self) -> bool:
        if self._asked == len(self.answers):
            self.answers.append(False)
        self._asked += 1
        return self.answers[self._asked - 1]

    def _number(self, exact: Term) -> Finite:
        return Finite(exact, self.cell.span(exact))

    def _value(self, shape: Term) -> Value:
        match shape.op:
            case TermOp.FLOAT:
                value = self._computed(shape.args[0], shape.operation)
                return self._named_error(value) if shape in self._shared else value
            case TermOp.CONST | TermOp.PI:
                return self._number(shape)
            case TermOp.LITERAL:
                return self._number(_held(shape))
            case TermOp.INFINITY | TermOp.NAN:
                return float(evaluate(shape, {}))
            case TermOp.SELECT:
                return self(shape.args[1 if self._holds(shape.args[0]) else 2])
            case TermOp.REAL_MAX:
                best, *others = map(self, shape.args)
                for other in others:
                    if _is_nan(best) or _is_nan(other):  # Which one comes out depends on the instruction.
                        best = other if self._either() else best
                    elif self._is_less(best, other, at_tie=None):
                        best = other
                return best
        if shape.op not in ARITHMETIC and shape.op is not TermOp.NEGATIVE:
            raise Unclear
        return self._operate(shape, [*map(self, shape.args)])

    def _holds(self, test: Term) -> bool:
        if test.op is TermOp.NOT:
            return not self._holds(test.args[0])
        if test.op is not TermOp.COMPARE:
            return (all if test.op in (TermOp.AND, TermOp.TRUE) else any)(map(self._holds, test.args))
        if test not in self._tests:
            (a, b), relation = map(self, test.args), test.comparison.relation
            if _is_nan(a) or _is_nan(b):
                holds = False
            elif a is b:
                holds = relation != "<"
            else:
                holds = self._is_less(a, b, relation != "<") and (relation != "==" or self._is_less(b, a, at_tie=True))
            self._tests[test] = holds
        return self._tests[test]

    def _is_less(self, a: Value, b: Value, at_tie: bool | None) -> bool:
        """`at_tie` is None if either answer will do there."""
        if isinstance(a, float) or isinstance(b, float):
            p, q = (v if isinstance(v, float) else 0.0 for v in (a, b))
            return p < q or (p == q and bool(at_tie))
        if a.span.hi < b.span.lo or (at_tie is not False and a.span.hi <= b.span.lo):
            return True
        if a.span.lo > b.span.hi or (at_tie is not True and a.span.lo >= b.span.hi):
            return False
        lo, hi = self._ends
        if lo < hi and lo <= (t := _crossing(a.exact, b.exact)) <= hi:
            raise Kink(t)
        return self._either()

    def _operate(self, shape: Term, args: Sequence[Value]) -> Value:
        finite = [arg for arg in args if isinstance(arg, Finite)]
        if len(finite) < len(args):
            return self._beyond(shape, args)
        if (outside := _outside_domain(shape, finite[0].span)) is not None:
            return outside
        exact = _with_args(shape, tuple([arg.exact for arg in finite]))
        if not self._errors and all(arg.relative.is_zero() and arg.absolute.is_zero() for arg in finite):
            return self._number(exact)
        span, true = operate(shape, *[arg.span for arg in finite]), self.cell.span(exact)
        relative, absolute = map(above, self._error(shape, finite))
        apart = max(above(span.hi - true.lo), above(true.hi - span.lo))
        if not relative < 1 or (not absolute < apart and absolute > 0):
            return Finite(exact, span, NOUGHT, apart)
        return Finite(exact, span, relative, absolute)

    def _error(self, shape: Term, args: Sequence[Finite]) -> tuple[arb, arb]:
        """What the errors of its operands do to an exact operation."""
        a, b = args[0], args[-1]
        x, y = self.cell.span(a.exact), self.cell.span(b.exact)
        if shape.op is TermOp.NEGATIVE:
            return a.relative, a.absolute
        if shape.op is TermOp.MULTIPLY:
            crossed = product(a.absolute, y.most) * (1 + b.relative) + product(b.absolute, a.span.most)
            return a.relative + b.relative + a.relative * b.relative, crossed
        off = product(a.relative, x.most) + a.absolute
        if shape.op is TermOp.ADD:
            absolute, least = a.absolute + b.absolute, x.plus(y).least
            spread = product(a.relative, x.most) + product(b.relative, y.most)
            if not least > 0:
                return NOUGHT, spread + absolute
            # Neither operand exceeds the sum by more than the other, so the larger one hardly counts.
            options = [above(spread / least), above(a.relative + (a.relative + b.relative) * y.most / least)]
            options.append(above(b.relative + (a.relative + b.relative) * x.most / least))
            if (x.lo >= 0 and y.lo >= 0) or (x.hi <= 0 and y.hi <= 0):
                options.append(max(a.relative, b.relative))
            relative = min(options)
            is_tight = relative * least <= 2 * spread and relative < 64 * max(a.relative, b.relative)
            return (relative, absolute) if is_tight else (NOUGHT, spread + absolute)
        name = "" if shape.op is TermOp.POWER else name_of(shape)
        if name in ("exp", "exp2"):
            return (off * (UNIT if name == "exp" else arb.const_log2())).expm1(), NOUGHT
        ratio = a.relative if a.absolute.is_zero() else above(a.relative + a.absolute / x.least)
        if ratio < 0.5:
            if shape.op is TermOp.POWER:
                return between(1 - ratio, 1 + ratio).power(shape.number).plus(hull(-UNIT)).most, NOUGHT
            if name in ("log", "log2"):
                return NOUGHT, -(-ratio).log1p() / (UNIT if name == "log" else arb.const_log2())
        is_concave = name in ("tanh", "erf") or (name == "log1p" and x.lo >= 0 <= a.span.lo)
        if is_concave and a.relative < 0.5 and off < 0.5:  # From 0 on, so a relative error does not grow.
            return a.relative, 2 * a.absolute
        # The mean value theorem.
        reach = hull(*x, *a.span)
        slope = _on(local_derivative(shape, T), reach).most
        return NOUGHT, product(slope, above(off))

    def _beyond(self, shape: Term, args: Sequence[Value]) -> Value:
        """An operation on an infinity or NaN. Of a finite operand, only the sign can matter."""

        def sign(value: Finite) -> float:
            if shape.op is TermOp.ADD or value.span.most.is_zero():
                return 0.0
            if not value.span.least > 0:
                raise Unclear
            return 1.0 if value.span.lo > 0 else -1.0

        numbers = [arg if isinstance(arg, float) else sign(arg) for arg in args]
        if shape.op is TermOp.POWER and shape.number.denominator != 1 and numbers[0] < 0:
            return math.nan
        result = float(evaluate(shape, dict(zip(shape.args, numbers, strict=True))))
        return self._number(const(Fraction(result))) if math.isfinite(result) else result

    def _computed(self, exact: Term, operation: FloatOperation) -> Value:
        dtype, accuracy = operation.dtype, operation.accuracy
        u, normal = arb(dtype.roundoff) * operation.repeats, arb(2.0**dtype.min_exponent)
        lost = normal if accuracy.flushes else 2 * u * normal * max(accuracy.relative, 1)

        def operand(term: Term) -> Value:
            if term.op is TermOp.POWER and exact.op is TermOp.MULTIPLY:  # A quotient is one operation.
                return operated(term)
            value = self(term)
            if isinstance(value, Finite) and (accuracy.argument or accuracy.flushes):
                return self._blurred(value, u * accuracy.argument, NOUGHT, normal, lost * accuracy.flushes)
            return value

        def operated(term: Term) -> Value:
            first, *others = map(operand, term.args)
            is_vast = isinstance(first, Finite) and first.span.most > accuracy.largest_divisor
            if term.op is TermOp.POWER and is_vast and self._either():
                return self._number(ZERO)
            return self._operate(term, [first, *others])

        result = operated(exact) if exact.op in ARITHMETIC else self(exact)
        if isinstance(result, Finite):
            result = self._blurred(result, u * accuracy.relative, u * accuracy.absolute, normal, lost)
            if result.span.most <= dtype.largest:
                return result
            (lo, hi), top = result.span, arb(dtype.largest)
            if accuracy.mode not in ("rn", "approx") and not accuracy.saturates:
                raise Unclear
            if hi > top and (lo > top or self._either()):
                result = math.inf
            elif lo < -top and (hi < -top or self._either()):
                result = -math.inf
            else:
                return result._replace(span=Span(max(lo, -top), min(hi, top)))
        if accuracy.saturates and math.isinf(result) and self._either():  # An infinite operand may stay so.
            return self._number(const(Fraction(math.copysign(dtype.largest, result))))
        return result

    def _blurred(self, value: Finite, relative: arb, absolute: arb, normal: arb, lost: arb) -> Finite:
        """With one more error. Below `normal` it may lose `lost` too, though not its sign."""
        if value.span.most.is_zero() and absolute.is_zero():
            return value
        if not relative < 1:
            raise Unclear
        span = value.span.times(between(1 - relative, 1 + relative))
        if span.least < normal:
            lo, hi = span.plus(between(-lost, lost))
            span = Span(max(lo, NOUGHT) if span.lo >= 0 else lo, min(hi, NOUGHT) if span.hi <= 0 else hi)
        else:
            lost = NOUGHT
        span = span if absolute.is_zero() else span.plus(between(-absolute, absolute))
        grown = above(value.relative + relative + value.relative * relative)
        return Finite(value.exact, span, grown, above(value.absolute * (1 + relative) + absolute + lost))


def _on(shape: Term, span: Span) -> Span:
    return span if shape is T else operate(shape, *[_on(arg, span) for arg in shape.args])


def _is_nan(value: Value) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _outside_domain(shape: Term, x: Span) -> float | None:
    """The result, if all of x is at a pole or outside the domain."""
    if shape.op is TermOp.POWER:
        if shape.number < 0 and x.most.is_zero():
            raise _DividedByZero
        return math.nan if shape.number.denominator != 1 and x.hi < 0 else None
    pole = _POLES.get(name_of(shape))
    return None if pole is None else math.nan if x.hi < pole else -math.inf if x.lo == pole == x.hi else None


class _DividedByZero(Exception):
    """On the whole cell. The sign of a zero is not followed, so neither is that of the result."""


def runs(lo: float, hi: float, cell: RangeCell, shape: Term) -> Iterator[Value]:
    """Each value that the shape may have."""
    answers: list[bool] = []
    for _ in range(LIMITS.cell_runs):
        run = Run(cell, lo, hi, answers, _shared_exponentials(shape))
        try:
            yield run.result(shape)
        except _DividedByZero:
            yield math.nan
        answers = run.answers
        while answers and answers[-1]:
            answers.pop()
        if not answers:
            return
        answers[-1] = True
    raise Unclear
