"""The range of a normal form over the reals. What cancels has gone from it, so this is tighter than a term's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

from formalera.domains.core.interval import EVERYTHING, Interval
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.polyhedra.instances import point_reading
from formalera.domains.terms import ZERO, Sort, Term, TermOp, substitute
from formalera.domains.terms.cases import has_bound_variable, number_of
from formalera.domains.terms.core import subterms, unbind
from formalera.domains.terms.polynomials import factors, from_factors, monomials
from formalera.domains.values.signs import NONNEGATIVE, signs

WHOLE: dict[str, Callable[[float], int]] = {"floor": math.floor, "rint": round}


@dataclass(frozen=True)
class Spans:
    normal: Normaliser
    of_read: Callable[[Facts, Term], Interval]
    margin: float = 0  # Each computed term counts as this much larger or smaller, which leaves room for rounding.

    def __call__(self, facts: Facts, form: Term) -> Interval:
        if form.op is TermOp.READ and form.sort is Sort.REAL:
            return self.of_read(facts, form)
        parts = ((self._monomial(facts, m) * Interval(float(c), float(c)), m) for m, c in monomials(form).items())
        rough = Interval(1 - self.margin, 1 + self.margin)
        is_exact = len(monomials(form)) == 1 and set(monomials(form).values()) <= {1, -1}
        spans = (span if is_exact and m.op in (TermOp.READ, TermOp.FUNCTION) else span * rough for span, m in parts)
        return reduce(Interval.__add__, spans, Interval(0, 0))

    def _monomial(self, facts: Facts, monomial: Term) -> Interval:
        if monomial.op is not TermOp.MONOMIAL or number_of(monomial) is not None:
            return self._atom(facts, monomial)
        atoms = factors(monomial)
        for divisor in (atom for atom, e in atoms.items() if e == -1 and TermOp.REAL_MAX in atom.ops):
            rest = from_factors({**atoms, divisor: 0})  # x / max |x| lies in -1..1, whatever x is.
            if k := min(max(_multiples(self.normal, facts, divisor, side), default=0) for side in (rest, -rest)):
                return Interval(-1 / k, 1 / k)
        return reduce(Interval.__mul__, (self._atom(facts, from_factors({atom: e})) for atom, e in atoms.items()))

    def _atom(self, facts: Facts, atom: Term) -> Interval:
        if (value := number_of(atom)) is not None:
            return Interval(value, value)
        if atom.op is TermOp.READ and atom.sort is Sort.REAL:
            return self.of_read(facts, atom)
        if atom.op is TermOp.FUNCTION and atom.name in WHOLE:
            inner, whole = self(facts, atom.args[0]), WHOLE[atom.name]
            return Interval(whole(inner.lo), whole(inner.hi)) if math.isfinite(inner.hi - inner.lo) else EVERYTHING
        if atom.op is TermOp.SUM_OVER:
            variables, where, body = unbind(atom, facts.free)
            inside = facts.assume(where)
            count = math.prod(max((span := inside.box.bounds(v)).hi - span.lo + 1, 0) for v in variables)
            return self(inside, body) * Interval(0, count)
        if atom.op is TermOp.SELECT:
            return self(facts, atom.args[1]) | self(facts, atom.args[2])
        if atom.op is TermOp.REAL_MAX and TermOp.MAX_OVER not in atom.ops:
            return reduce(Interval.maximum, (self(facts, arg) for arg in atom.args))
        return Interval(0, math.inf) if signs(facts, atom) <= NONNEGATIVE else EVERYTHING


def _multiples(normal: Normaliser, facts: Facts, form: Term, monomial: Term) -> Iterator[float]:
    """Numbers k > 0 with form >= k * monomial."""
    parts = monomials(form)
    if form.op in (TermOp.GROUP, TermOp.REAL_MAX):
        yield from (k for arg in form.args for k in _multiples(normal, facts, arg, monomial))
    elif form.op is TermOp.MAX_OVER and form.sort is Sort.REAL:
        variables, where, body = unbind(form, facts.free | monomial.free)
        moving = (r for r in subterms(body, TermOp.READ) if not (r.free.isdisjoint(variables) or has_bound_variable(r)))
        for read in moving:
            for other in (
                r for r in subterms(monomial, TermOp.READ) if r.name == read.name and not has_bound_variable(r)
            ):
                point = point_reading(variables, read, other)
                if facts.proves(substitute(where, point)):
                    yield from _multiples(normal, facts, normal.normalise(facts, substitute(body, point)), monomial)
    else:
        ((own, sign),) = monomials(monomial).items()
        for part, c in parts.items():
            if form - part * c is ZERO or signs(facts, form - part * c) <= NONNEGATIVE:
                if part is own and c * sign > 0:
                    yield float(c / sign)
                elif c > 0 and part.op in (TermOp.REAL_MAX, TermOp.MAX_OVER):
                    yield from (k * float(c) for k in _multiples(normal, facts, part, monomial))
