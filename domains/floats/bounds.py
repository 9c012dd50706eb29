"""Symbolic bounds on a rounding error: sums of products of magnitudes, with no negative coefficient."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import reduce

from formalera.domains.terms import ONE, ZERO, Term, const, reals

Drift = Mapping[Term, float]


def times(a: Term, b: Term) -> Term:
    return ZERO if a is ZERO or b is ZERO else reals.multiply(a, b)


def plus(*terms: Term) -> Term:
    return reduce(reals.add, terms, ZERO)


def number(value: float) -> Term:
    """To a few digits, so that coefficients stay short."""
    return const(Fraction(f"{value:.6g}"))


def summed(drift: Drift) -> Term:
    return plus(*(times(number(weight), part) for part, weight in drift.items()))


def merged(how: Callable[[float, float], float], a: Drift, b: Drift) -> Drift:
    return {part: weight for part in {**a, **b} if (weight := how(a.get(part, 0), b.get(part, 0))) > 0}


@dataclass(frozen=True, slots=True)
class ErrorBound:
    """|exact| <= size, and |computed - exact| <= k * u * (size * (1 + drift) + excess); k is kept beside it."""

    size: Term
    tight: bool = True  # Whether the size is |exact| itself. That of a sum with both signs is not.
    drift: Drift = field(default_factory=dict)  # Relative errors beyond one rounding, each with its weight.
    excess: Term = ZERO
    slack: Term = ZERO  # A further excess, which only the reference has, and only until it is magnified.

    @property
    def error(self) -> Term:
        return plus(times(self.size, plus(ONE, summed(self.drift))), self.excess)

    def mapped(self, function: Callable[[Term], Term]) -> ErrorBound:
        """Under a linear map with no negative weight."""
        size, excess, slack = (t if t is ZERO else function(t) for t in (self.size, self.excess, self.slack))
        return replace(self, size=size, excess=excess, slack=slack)

    def scaled(self, by: Term) -> ErrorBound:
        return self.mapped(lambda term: times(term, by))

    def drifting(self, more: Drift) -> ErrorBound:
        return replace(self, drift=merged(operator.add, self.drift, more)) if more else self

    def keeping(self, kept: Drift) -> ErrorBound:
        """With the rest of its drift moved into the excess."""
        rest = merged(operator.sub, self.drift, kept)
        return replace(self, drift=kept, excess=plus(self.excess, times(self.size, summed(rest))))


def product(a: ErrorBound, b: ErrorBound) -> ErrorBound:
    excess = plus(times(a.excess, b.size), times(a.size, b.excess))
    slack = plus(times(a.slack, b.size), times(a.size, b.slack))
    drift = merged(operator.add, a.drift, b.drift)
    return ErrorBound(times(a.size, b.size), a.tight and b.tight, drift, excess, slack)


def total(parts: Iterable[ErrorBound], *, tight: bool) -> ErrorBound:
    """Terms that cannot cancel keep the worst of their relative errors. Others keep what they share."""
    parts = [part for part in parts if part.size is not ZERO or part.excess is not ZERO] or [NO_ERROR]
    tight = all(part.tight for part in parts) and (tight or len(parts) == 1)
    drift = reduce(lambda a, b: merged(max if tight else min, a, b), (part.drift for part in parts))
    parts = parts if tight else [part.keeping(drift) for part in parts]
    size, excess, slack = (plus(*terms) for terms in zip(*((p.size, p.excess, p.slack) for p in parts), strict=True))
    return ErrorBound(size, tight, drift, excess, slack)


NO_ERROR = ErrorBound(ZERO)
