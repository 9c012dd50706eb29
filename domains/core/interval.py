"""Closed intervals of integers, and their arithmetic. An end may be infinite."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

End = int | float  # A float only if infinite.


def _times(a: End, b: End) -> End:
    return a * b if a and b else 0


def _floor_ratio(n: End, d: End) -> End:
    """n // d for d >= 1."""
    if n in (inf, -inf):
        return n
    return (0 if n >= 0 else -1) if d == inf else n // d


@dataclass(frozen=True, slots=True)
class Interval:
    lo: End
    hi: End

    @property
    def is_empty(self) -> bool:
        return self.lo > self.hi

    def __le__(self, other: Interval) -> bool:
        return self.is_empty or (other.lo <= self.lo and self.hi <= other.hi)

    def __or__(self, other: Interval) -> Interval:
        if self.is_empty or other.is_empty:
            return other if self.is_empty else self
        return Interval(min(self.lo, other.lo), max(self.hi, other.hi))

    def __and__(self, other: Interval) -> Interval:
        return Interval(max(self.lo, other.lo), min(self.hi, other.hi))

    def __add__(self, other: Interval) -> Interval:
        return Interval(self.lo + other.lo, self.hi + other.hi)

    def __neg__(self) -> Interval:
        return Interval(-self.hi, -self.lo)

    def __sub__(self, other: Interval) -> Interval:
        return self + -other

    def __mul__(self, other: Interval) -> Interval:
        corners = [_times(a, b) for a in (self.lo, self.hi) for b in (other.lo, other.hi)]
        return Interval(min(corners), max(corners))

    def minimum(self, other: Interval) -> Interval:
        return Interval(min(self.lo, other.lo), min(self.hi, other.hi))

    def maximum(self, other: Interval) -> Interval:
        return Interval(max(self.lo, other.lo), max(self.hi, other.hi))

    def floordiv(self, divisor: Interval) -> Interval:
        if divisor.lo < 1 or divisor.is_empty:
            return EVERYTHING
        corners = [_floor_ratio(n, d) for n in (self.lo, self.hi) for d in (divisor.lo, divisor.hi)]
        return Interval(min(corners), max(corners))

    def mod(self, divisor: Interval) -> Interval:
        if divisor.lo < 1:
            return EVERYTHING
        return Interval(0, min(divisor.hi - 1, self.hi if self.lo >= 0 else inf))

    def truncdiv(self, divisor: Interval) -> Interval:
        quotient = self.floordiv(divisor)
        return quotient if self.lo >= 0 else quotient + Interval(0, 1)

    def truncmod(self, divisor: Interval) -> Interval:
        if self.lo >= 0 or divisor.lo < 1:
            return self.mod(divisor)
        return Interval(1 - divisor.hi, divisor.hi - 1)

    def bitwise(self, other: Interval) -> Interval:
        """And, or and xor need no more bits than their operands."""
        both = self | other
        if both.is_empty or inf in (-both.lo, both.hi):
            return EVERYTHING
        top = 1 << int(max(both.hi, -1 - both.lo)).bit_length()
        return Interval(-top if both.lo < 0 else 0, top - 1)

    def wrapped(self, limits: tuple[int, int]) -> Interval:
        """The values that a machine integer holds in place of these."""
        machine = Interval(*limits)
        return self if self <= machine else machine


EVERYTHING = Interval(-inf, inf)
NOTHING = Interval(inf, -inf)


def exactly(value: int) -> Interval:
    return Interval(value, value)
