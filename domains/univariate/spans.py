"""Interval arithmetic with outward rounding. The ends are exact numbers of Arb, whose exponent has no limit."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from flint import arb, fmpq

from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.ops import Number
from formalera.domains.univariate.shapes import name_of

NOUGHT, UNIT, ENDLESS = arb(0), arb(1), arb("inf")
_VAST = arb(2) ** 300  # At 192 bits, Arb gives up on exp not far beyond this.


class Unclear(Exception):
    """No enclosure was found. A narrower cell may have one."""


def ball(number: Number) -> arb:
    return arb(fmpq(number.numerator, number.denominator))


class Span(NamedTuple):
    """It holds finite numbers only, so an infinite end means that no bound is known."""

    lo: arb
    hi: arb

    @property
    def most(self) -> arb:
        """The greatest magnitude."""
        return max(-self.lo, self.hi)

    @property
    def least(self) -> arb:
        return max(self.lo, -self.hi, NOUGHT)

    @property
    def ball(self) -> arb:
        return self.lo.union(self.hi)

    @property
    def floats(self) -> tuple[float, float]:
        lo, hi = float(self.lo), float(self.hi)
        lo = lo if lo <= self.lo else math.nextafter(lo, -math.inf)
        return lo, hi if hi >= self.hi else math.nextafter(hi, math.inf)

    def plus(self, other: Span) -> Span:
        return between(self.lo + other.lo, self.hi + other.hi)

    def negated(self) -> Span:
        return Span(-self.hi, -self.lo)

    def times(self, other: Span) -> Span:
        if self.lo > 0 and other.lo > 0:
            return between(self.lo * other.lo, self.hi * other.hi)
        return hull(*[product(a, b) for a in self for b in other])

    def power(self, exponent: Number) -> Span:
        whole = exponent.denominator == 1
        if (exponent < 0 and not self.least > 0) or not (whole or self.lo >= 0):
            raise Unclear
        ends = (self.least, self.most) if exponent.numerator % 2 == 0 else self
        return hull(*[_power(end, exponent) for end in ends])

    def image(self, name: str) -> Span:
        """Under a function of `reals.FUNCTIONS`."""
        if name in ("sin", "cos"):
            found = hull(getattr(self.ball, name)()) if self.most.is_finite() else Span(-UNIT, UNIT)
            return Span(max(found.lo, -UNIT), min(found.hi, UNIT))
        function, least, greatest = _INCREASING[name]
        lo, hi = function(min(self.lo, _VAST) if "exp" in name else self.lo), function(self.hi)
        if name.startswith("log") and not lo.is_finite():
            raise Unclear
        found = between(lo if lo.is_finite() else least, hi if hi.is_finite() else greatest)
        return Span(max(found.lo, least), min(found.hi, greatest))


def product(a: arb, b: arb) -> arb:
    """Of two bounds. An unbounded factor is still finite, so 0 absorbs it."""
    result = a * b
    if result.is_finite():
        return result
    if a.is_zero() or b.is_zero():
        return NOUGHT
    if not ((a > 0 or a < 0) and (b > 0 or b < 0)):
        raise Unclear
    return ENDLESS if (a > 0) == (b > 0) else -ENDLESS


def _power(base: arb, exponent: Number) -> arb:
    if base.is_zero() or not exponent:
        return NOUGHT if exponent else UNIT
    if not base.is_finite():
        return NOUGHT if exponent < 0 else base
    return base**exponent.numerator if exponent.denominator == 1 else base ** ball(exponent)


def between(lo: arb, hi: arb) -> Span:
    found = Span(lo.lower(), hi.upper())
    if not found.lo <= found.hi:  # Not a number.
        raise Unclear
    return found


def from_floats(lo: float, hi: float) -> Span:
    return Span(arb(lo), arb(hi))


def hull(*balls: arb) -> Span:
    spans = [between(b, b) for b in balls]
    return Span(min([s.lo for s in spans]), max([s.hi for s in spans]))


def above(bound: arb) -> arb:
    """An exact upper bound, which may be infinite."""
    return bound.upper() if bound.is_finite() else ENDLESS


_INCREASING: dict[str, tuple[Callable[[arb], arb], arb, arb]] = {
    "exp": (arb.exp, NOUGHT, ENDLESS),
    "exp2": (lambda x: (x * arb.const_log2()).exp(), NOUGHT, ENDLESS),
    "expm1": (arb.expm1, -UNIT, ENDLESS),
    "log": (arb.log, -ENDLESS, ENDLESS),
    "log2": (lambda x: x.log() / arb.const_log2(), -ENDLESS, ENDLESS),
    "log1p": (arb.log1p, -ENDLESS, ENDLESS),
    "tanh": (arb.tanh, -UNIT, UNIT),
    "erf": (arb.erf, -UNIT, UNIT),
}


def operate(shape: Term, *args: Span) -> Span:
    """The operation at the top of a shape, on intervals."""
    match shape.op:
        case TermOp.ADD:
            return args[0].plus(args[1])
        case TermOp.MULTIPLY:
            return args[0].power(2) if shape.args[0] is shape.args[1] else args[0].times(args[1])
        case TermOp.NEGATIVE:
            return args[0].negated()
        case TermOp.POWER:
            return args[0].power(shape.number)
        case TermOp.CONST:
            return hull(ball(shape.number))
        case TermOp.PI:
            return hull(arb.pi())
    return args[0].image(name_of(shape))
