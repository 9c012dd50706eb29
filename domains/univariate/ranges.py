"""Bounds on real terms, from those on the inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.cases import has_bound_variable, is_masked
from formalera.domains.terms.core import unbind
from formalera.domains.univariate.shapes import is_pointwise

if TYPE_CHECKING:
    from formalera.domains.univariate.spans import Span

Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)


class Ranges:
    """Call it for the least and the greatest value of a term, wherever that is a finite number."""

    def __init__(self, facts: Facts, of_read: Callable[[Term], Range]) -> None:
        self.facts, self._of_read = facts, of_read
        self._done: dict[Term, Range] = {}
        self._magnitudes: dict[Term, float] = {}

    def __call__(self, term: Term) -> Range:
        if term not in self._done:
            self._done[term] = self._range(term)
        return self._done[term]

    def most(self, term: Term) -> float:
        return max(map(abs, self(term)))

    def least(self, term: Term) -> float:
        lo, hi = self(term)
        return max(lo, -hi, 0)

    def magnitude(self, term: Term) -> float:
        """A bound on sums and products of inputs in which nothing cancels, so that roundings hardly move it."""
        if term not in self._magnitudes:
            match term.op:
                case TermOp.READ | TermOp.CONST | TermOp.LITERAL:
                    found = self.most(term)
                case TermOp.ADD | TermOp.FLOAT | TermOp.NEGATIVE:
                    found = sum(map(self.magnitude, term.args))
                case TermOp.MULTIPLY:
                    found = math.prod(map(self.magnitude, term.args))
                case TermOp.SELECT:
                    found = max(map(self.magnitude, self.arms(term)))
                case TermOp.SUM_OVER:
                    found = self.magnitude(term.args[1]) * self.count(term)
                case _:
                    found = math.inf
            self._magnitudes[term] = math.inf if math.isnan(found) else found
        return self._magnitudes[term]

    def arms(self, choice: Term) -> tuple[Term, ...]:
        """Those that it may choose."""
        outcome = self.facts.decide(choice.args[0]) if is_masked(choice) and not has_bound_variable(choice) else None
        return choice.args[1:] if outcome is None else (choice.args[1 if outcome else 2],)

    def count(self, reduction: Term) -> float:
        """At least the number of its points."""
        variables, where, _ = unbind(reduction, self.facts.free)
        spans = map(self.facts.assume(where).bounds, variables)
        return math.prod(max(span.hi - span.lo + 1, 1) for span in spans)

    def _range(self, term: Term) -> Range:
        if term.sort is Sort.INT:
            span = self.facts.bounds(term)
            return _outward(span.lo, span.hi) if span.lo <= span.hi else ANY
        match term.op:
            case TermOp.READ:
                return self._of_read(term)
            case TermOp.LITERAL:
                written, dtype = term.literal
                return min(written, float(dtype.round(written))), max(written, float(dtype.round(written)))
            case TermOp.ROUNDED | TermOp.FLOAT:
                return self(term.args[0])
            case TermOp.SELECT:
                return hull_of(map(self, self.arms(term)))
            case TermOp.REAL_MAX:
                lows, highs = zip(*map(self, term.args), strict=True)
                return max(lows), max(highs)
            case TermOp.MAX_OVER:
                return self(term.args[1])
            case TermOp.SUM_OVER:
                (lo, hi), count = self(term.args[1]), self.count(term)
                return _outward(lo * count if lo < 0 else 0, hi * count if hi > 0 else 0)
        return self._by_intervals(term) if is_pointwise(term) and term.op not in (TermOp.INFINITY, TermOp.NAN) else ANY

    def _by_intervals(self, term: Term) -> Range:
        from formalera.domains.univariate import spans

        try:
            found: Span = spans.operate(term, *(spans.from_floats(*self(arg)) for arg in term.args))
        except spans.Unclear:
            return ANY
        return found.floats


def hull_of(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def _outward(lo: float, hi: float) -> Range:
    return lo and math.nextafter(lo, -math.inf), hi and math.nextafter(hi, math.inf)
