"""Intervals of floats. Their ends are not rounded outward: every test on one leaves a margin of a factor of two."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple


def product(a: float, b: float) -> float:
    """An unbounded value is still finite, so 0 absorbs it."""
    return a * b if a and b else 0.0


def raised(base: float, exponent: float) -> float:
    if base == 0 and exponent < 0:
        return math.inf
    return exp(exponent * math.log(base)) if base and abs(exponent * math.log(base)) > 700 else float(base**exponent)


def exp(x: float) -> float:
    return math.inf if x > 709 else math.exp(x)


def log(x: float) -> float:
    return math.log(x) if x > 0 else -math.inf


class Range(NamedTuple):
    lo: float
    hi: float

    @property
    def largest(self) -> float:
        """In magnitude, as `least` is."""
        return max(-self.lo, self.hi)

    @property
    def least(self) -> float:
        return max(self.lo, -self.hi, 0.0)

    @property
    def sign(self) -> int:
        """1 if no value is negative, -1 if none is positive, and otherwise 0."""
        return 1 if self.lo >= 0 else -1 if self.hi <= 0 else 0

    def plus(self, other: Range) -> Range:
        return Range(self.lo + other.lo, self.hi + other.hi)

    def times(self, other: Range) -> Range:
        corners = [product(a, b) for a in self for b in other]
        return Range(min(corners), max(corners))

    def join(self, other: Range) -> Range:
        return Range(min(self.lo, other.lo), max(self.hi, other.hi))

    def meet(self, other: Range) -> Range:
        """Where they are apart, no run gets here, and any range will do."""
        lo, hi = max(self.lo, other.lo), min(self.hi, other.hi)
        return Range(lo, hi) if lo <= hi else other

    def through(self, monotone: Callable[[float], float]) -> Range:
        return Range(*sorted((monotone(self.lo), monotone(self.hi))))

    def signed(self, sign: int) -> Range:
        """The values of this sign, or of either for 0, whose magnitudes lie in this range."""
        return self if sign > 0 else Range(-self.hi, -self.lo) if sign < 0 else around(self.hi)


def around(largest: float) -> Range:
    return Range(-largest, largest)


def point(value: float) -> Range:
    return Range(value, value)


ANY = around(math.inf)
