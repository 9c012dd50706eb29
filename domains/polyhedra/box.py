"""An interval for each monomial. Most queries end here, before isl sees them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, reduce
from itertools import combinations
from math import inf
from operator import mul

from formalera.domains.core.interval import EVERYTHING, End, Interval, exactly
from formalera.domains.terms import ONE, Sort, Term, TermOp, substitute
from formalera.domains.terms.core import bound_variables
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import factors, from_factors, monomials

_POLYNOMIAL = frozenset({TermOp.NONNEGATIVE, TermOp.POLYNOMIAL, TermOp.MONOMIAL, TermOp.VAR, TermOp.CONST})
_BINARY: dict[TermOp, Callable[[Interval, Interval], Interval]] = {
    TermOp.FLOORDIV: Interval.floordiv,
    TermOp.MOD: Interval.mod,
    TermOp.TRUNCDIV: Interval.truncdiv,
    TermOp.TRUNCMOD: Interval.truncmod,
    TermOp.MIN: Interval.minimum,
    TermOp.MAX: Interval.maximum,
    TermOp.BITWISE: Interval.bitwise,
}


def _eliminated(claim: Term) -> Iterator[Term]:
    """If some j has j + a >= 0 and b - j >= 0, then a + b >= 0."""
    bounds = [part.args[0] for part in conjuncts(claim.args[0]) if part.op is TermOp.NONNEGATIVE]
    sums = (a + b for a, b in combinations(bounds, 2) if not (a.free <= claim.free or b.free <= claim.free))
    return (total for total in sums if total.free <= claim.free)


@lru_cache(maxsize=1 << 12)
def _linear(term: Term) -> tuple[int, list[tuple[Term, int]]]:
    """Its constant, and its other monomials with their coefficients."""
    parts = {m: int(c) for m, c in monomials(term).items()}
    return parts.pop(ONE, 0), list(parts.items())


def _greatest(span: Interval, scale: int) -> End:
    return span.hi * scale if scale > 0 else span.lo * scale


class Box:
    def __init__(self, known: Mapping[Term, Interval]) -> None:
        self._known = dict(known)
        self._bounds: dict[Term, Interval] = {}  # Of the atoms and products that were asked for.

    def bounds(self, term: Term) -> Interval:
        span = self._bounds.get(term)
        if span is None:
            known = self._known.get(term)
            span = EVERYTHING if term.op is TermOp.VAR else self._compute(term)
            if known is not None:
                both = known if span is EVERYTHING else span & known
                span = span if both.lo > both.hi else both  # Contradictory facts are for isl to notice.
            if term.op is not TermOp.POLYNOMIAL:
                self._bounds[term] = span
        return span

    def _compute(self, term: Term) -> Interval:
        match term.op:
            case TermOp.CONST:
                return exactly(term.data)
            case TermOp.POLYNOMIAL:
                lo: End = 0
                hi: End = 0
                for monomial, c in zip(term.args, term.data, strict=True):
                    span = self.bounds(monomial)
                    a, b = span.lo * c, span.hi * c
                    lo, hi = (lo + a, hi + b) if a <= b else (lo + b, hi + a)
                return Interval(lo, hi)
            case TermOp.MONOMIAL:
                total = exactly(1)
                for atom, exponent in factors(term).items():
                    for _ in range(int(exponent)):
                        total *= self.bounds(atom)
                return self._cancelled(term, total)
            case TermOp.SELECT:
                return self.bounds(term.args[1]) | self.bounds(term.args[2])
            case TermOp.WRAP:
                return self.bounds(term.args[0]).wrapped(term.data)
            case TermOp.BOUNDED:
                declared = Interval(self.bounds(term.args[1]).lo, self.bounds(term.args[2]).hi)
                declared &= self.bounds(term.args[0]) if term.height else EVERYTHING
                return EVERYTHING if declared.is_empty else declared
            case TermOp.SUM_OVER | TermOp.MAX_OVER if term.sort is Sort.INT:
                return self._reduced(term)
            case TermOp.SHIFTED:
                n, count = map(self.bounds, term.args)
                ends = (count.lo, count.hi) if 0 <= count.lo <= count.hi < 64 else (0, 63)
                scale = Interval(*(1 << int(end) for end in ends))
                return n * scale if term.name == "left" else n.floordiv(scale)
            case op if op in _BINARY:
                return _BINARY[op](*map(self.bounds, term.args))
        return EVERYTHING

    def _reduced(self, reduction: Term) -> Interval:
        """An integer maximum is used only where it has a point. A sum has at most the points of its box."""
        inner = self.narrowed(conjuncts(reduction.args[0]))
        each = inner.bounds(reduction.args[1])
        if reduction.op is TermOp.MAX_OVER:
            return each
        spans = map(inner.bounds, bound_variables(reduction))
        return reduce(mul, (Interval(0, max(span.hi - span.lo + 1, 0)) for span in spans), each)

    def _cancelled(self, product: Term, span: Interval) -> Interval:
        """n // d * d lies in 0..n, which the intervals of its factors miss."""
        exponents = factors(product)
        for quotient in exponents:
            if quotient.op is TermOp.FLOORDIV and (d := quotient.args[1]).op not in (TermOp.CONST, TermOp.POLYNOMIAL):
                n, used = self.bounds(quotient.args[0]), {**factors(d), quotient: 1}
                if n.lo >= 0 and self.bounds(d).lo > 0 and all(exponents.get(a, 0) >= e for a, e in used.items()):
                    rest = from_factors({atom: e - used.get(atom, 0) for atom, e in exponents.items()})
                    both = span & (Interval(0, n.hi) * self.bounds(rest))
                    span = span if both.is_empty else both
        return span

    def decide(self, condition: Term) -> bool | None:
        match condition.op:
            case TermOp.TRUE | TermOp.FALSE:
                return condition.op is TermOp.TRUE
            case TermOp.NONNEGATIVE:
                span = self.bounds(condition.args[0])
                return True if span.lo >= 0 else False if span.hi < 0 else None
            case TermOp.ZERO:
                span = self.bounds(condition.args[0])
                return True if span == exactly(0) else None if span.lo <= 0 <= span.hi else False
            case TermOp.NOT:
                inner = self.decide(condition.args[0])
                return None if inner is None else not inner
            case TermOp.AND | TermOp.OR:
                outcomes, decisive = set(map(self.decide, condition.args)), condition.op is TermOp.OR
                return decisive if decisive in outcomes else None if None in outcomes else not decisive
        return None

    def refutes_after_shifting(self, condition: Term) -> bool:
        """With each variable counted from its least value, (T - 2048) * V no longer expands into terms that cancel."""
        if condition.op is not TermOp.NONNEGATIVE or not condition.ops <= _POLYNOMIAL:
            return False
        spans = {v: span for v in condition.free if (span := self.bounds(v)).lo != -inf}
        shifted = substitute(condition, {v: v + int(span.lo) for v, span in spans.items()})
        return Box({v: Interval(0, span.hi - span.lo) for v, span in spans.items()}).decide(shifted) is False

    def narrowed(self, conditions: Iterable[Term]) -> Box:
        """Two rounds of constraint propagation: enough for `0 <= pid < T` in either order."""
        nonnegative = [c.args[0] for c in conditions if c.op in (TermOp.NONNEGATIVE, TermOp.ZERO)]
        nonnegative += [-c.args[0] for c in conditions if c.op is TermOp.ZERO]
        nonnegative += [term for c in conditions if c.op is TermOp.EXISTS for term in _eliminated(c)]
        box = Box(self._known)
        nonnegative.sort(key=lambda term: len(term.free))
        for term in nonnegative + [term for term in nonnegative if len(term.free) > 1]:
            box._propagate(term)
        return box

    def _propagate(self, nonnegative: Term) -> None:
        constant, parts = _linear(nonnegative)
        greatest = [_greatest(self.bounds(m), c) for m, c in parts] if len(parts) > 1 else [0]
        for position, (monomial, c) in enumerate(parts):
            slack = constant + sum(greatest[:position]) + sum(greatest[position + 1 :])  # c * monomial >= -slack
            if slack != inf:
                known = self._known.get(monomial, EVERYTHING)
                lo, hi = (max(known.lo, -(slack // c)), known.hi) if c > 0 else (known.lo, min(known.hi, slack // -c))
                if lo != known.lo or hi != known.hi:
                    self._known[monomial] = Interval(lo, hi)
                    self._bounds.clear()
