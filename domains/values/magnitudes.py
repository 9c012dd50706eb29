"""The magnitude domain: a bound on the absolute value of a normal form. Its context bounds the inputs, by name."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable

from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.cases import number_of
from formalera.domains.terms.logic import exists
from formalera.domains.terms.polynomials import factors, monomials
from formalera.domains.values.domain import Domain
from formalera.domains.values.term_values import TermValues

MAGNITUDES = Domain("magnitudes", math.inf, -math.inf, operator.le, max, lambda a, b: a if b <= a else math.inf)


def _product(bounds: Iterable[float]) -> float:
    """An unbounded factor is still finite, so 0 absorbs it."""
    bounds = list(bounds)
    return math.prod(bounds) if min(bounds) > 0 else 0.0


@MAGNITUDES.term()
def number(of: TermValues[float], term: Term) -> float | None:
    if (value := number_of(term)) is not None:
        return abs(value)
    return max(-(span := of.facts.bounds(term)).lo, span.hi) if term.sort is Sort.INT else None


MAGNITUDES.term(TermOp.READ)(lambda of, term: of.context.get(term.data))
MAGNITUDES.term(TermOp.POLYNOMIAL)(lambda of, term: sum(abs(float(c)) * of(m) for m, c in monomials(term).items()))
MAGNITUDES.term(TermOp.ADD, TermOp.NEGATIVE, TermOp.ROUNDED)(lambda of, term: sum(map(of, term.args)))
MAGNITUDES.term(TermOp.MULTIPLY)(lambda of, term: _product(map(of, term.args)))
MAGNITUDES.term(TermOp.SELECT)(lambda of, term: max(map(of, term.args[1:])))


@MAGNITUDES.term(TermOp.MONOMIAL)
def monomial(of: TermValues[float], term: Term) -> float:
    def power(atom: Term, exponent: float) -> float:
        if exponent > 0 or number_of(atom):
            return float(max(of(atom), 0) ** exponent)
        return 1.0 if atom.sort is Sort.INT and of.facts.proves(atom >= 1) else math.inf

    return _product(power(atom, float(e)) for atom, e in factors(term).items())


@MAGNITUDES.term(TermOp.SUM_OVER, TermOp.MAX_OVER)
def reduction(of: TermValues[float], term: Term) -> float:
    inner, variables, _, body = of.inside(term)
    spans = (inner.facts.bounds(v) for v in variables if term.op is TermOp.SUM_OVER)
    return _product([*(span.hi - span.lo + 1 for span in spans), inner(body)])


@MAGNITUDES.term(TermOp.REAL_MAX)
def maximum(of: TermValues[float], term: Term) -> float:
    """An operand that is always there hides those that are far below it."""
    always = (a for a in term.args if a.op is not TermOp.MAX_OVER or of.facts.proves(exists(*of.inside(a)[1:3])))
    return max(min(map(of, always), default=math.inf), *(_upper_bound(of, arg) for arg in term.args))


def _upper_bound(of: TermValues[float], form: Term) -> float:
    if form.op is TermOp.MAX_OVER:
        inner, _, _, body = of.inside(form)
        return _upper_bound(inner, body)
    parts = ((number_of(m), m, float(c)) for m, c in monomials(form).items())
    return sum(abs(c) * of(m) if value is None else c * value for value, m, c in parts)
