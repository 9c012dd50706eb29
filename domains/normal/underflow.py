"""A normal form in which a finite stand-in for -inf has no weight, where the declared ranges prove that."""

from __future__ import annotations

import math
from collections.abc import Mapping

from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Sort, Term, TermOp
from formalera.domains.terms.cases import is_integer_only
from formalera.domains.terms.core import unbind
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.logic import exists
from formalera.domains.terms.polynomials import factors, monomials

UNDERFLOW = "a large negative number stands for -inf: within the declared ranges, its weight underflows"
_GONE = 110  # exp(-110) is 0 in float32.


class Underflowing(Normaliser):
    """It drops exp(c) for a very negative constant c. That is right only if `is_justified` afterwards."""

    def __init__(self, plain: Normaliser, sizes: Mapping[str, float]) -> None:
        """`sizes` bounds the magnitudes of the inputs that have a range."""
        super().__init__(plain.literals, plain.given, plain.formula)
        self._sizes = sizes
        self._least_dropped, self._greatest_kept = math.inf, 0.0

    @property
    def is_justified(self) -> bool:
        """A weight is a score less a shift, and is set against another such: four exponents in all."""
        return math.isfinite(self._least_dropped) and self._least_dropped >= _GONE + 4 * self._greatest_kept

    def normalised(self, facts: Facts, term: Term) -> Term:
        form = super().normalised(facts, term)
        if term.op not in (TermOp.EXP, TermOp.POWER) or len(monomials(form)) != 1:
            return form
        exponents = {a.args[0]: e for m in monomials(form) for a, e in factors(m).items() if a.op is TermOp.EXP}
        constant = sum(float(evaluate(m, {})) * e for m, e in exponents.items() if _is_number(m))
        # One with a mask in it comes by again, once for each side of the mask.
        moving = (
            abs(float(e)) * self._size(facts, m) for m, e in exponents.items() if not (_is_number(m) or _is_masked(m))
        )
        self._greatest_kept = max(self._greatest_kept, sum(moving) + (abs(constant) if constant > -_GONE else 0))
        if constant > -_GONE:
            return form
        self._least_dropped = min(self._least_dropped, -constant)
        return ZERO

    def _size(self, facts: Facts, form: Term) -> float:
        """A bound on the magnitude."""
        if _is_number(form):
            return abs(float(evaluate(form, {})))
        if form.sort is Sort.INT:
            span = facts.bounds(form)
            return max(-span.lo, span.hi)
        match form.op:
            case TermOp.READ:
                return self._sizes.get(form.data, math.inf)
            case TermOp.POLYNOMIAL:
                return sum(float(max(c, -c)) * self._size(facts, m) for m, c in monomials(form).items())
            case TermOp.MONOMIAL:
                return math.prod(self._power(facts, atom, float(e)) for atom, e in factors(form).items())
            case TermOp.SELECT:
                return max(self._size(facts, arm) for arm in form.args[1:])
            case TermOp.SUM_OVER | TermOp.MAX_OVER:
                variables, where, body = unbind(form, facts.free)
                inside = facts.assume(where)
                spans = (inside.bounds(v) for v in variables if form.op is TermOp.SUM_OVER)
                return math.prod(span.hi - span.lo + 1 for span in spans) * self._size(inside, body)
            case TermOp.REAL_MAX:  # An operand that is always there hides those that are far below it.
                floor = min((self._size(facts, a) for a in form.args if _is_total(facts, a)), default=math.inf)
                return max(floor, *(self._ceiling(facts, arg) for arg in form.args))
        return math.inf

    def _power(self, facts: Facts, atom: Term, exponent: float) -> float:
        if exponent > 0 or _is_number(atom):
            return float(self._size(facts, atom) ** exponent)
        return 1.0 if atom.sort is Sort.INT and facts.proves(atom >= 1) else math.inf

    def _ceiling(self, facts: Facts, form: Term) -> float:
        if form.op is TermOp.MAX_OVER:
            _, where, body = unbind(form, facts.free)
            return self._ceiling(facts.assume(where), body)
        constant = sum(float(evaluate(m, {})) * c for m, c in monomials(form).items() if _is_number(m))
        return constant + sum(
            abs(float(c)) * self._size(facts, m) for m, c in monomials(form).items() if not _is_number(m)
        )


def _is_number(term: Term) -> bool:
    return not term.free and term.ops.isdisjoint(
        {
            TermOp.READ,
            TermOp.OPAQUE,
            TermOp.UNKNOWN,
            TermOp.SUM_OVER,
            TermOp.MAX_OVER,
            TermOp.PRODUCT_OVER,
            TermOp.STATE,
        }
    )


def _is_masked(term: Term) -> bool:
    return term.op is TermOp.SELECT and is_integer_only(term.args[0])


def _is_total(facts: Facts, form: Term) -> bool:
    return form.op is not TermOp.MAX_OVER or facts.proves(exists(*unbind(form, facts.free)[:2]))
