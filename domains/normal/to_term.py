"""A normal form as a term of `terms.reals` again, whose definedness can be read off."""

from __future__ import annotations

from functools import lru_cache, reduce

from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, const, reals
from formalera.domains.terms.cases import is_integer_only
from formalera.domains.terms.core import BINDERS, rebind, rebuild, unbind
from formalera.domains.terms.polynomials import factors, monomials


@lru_cache(maxsize=1 << 10)
def to_term(term: Term) -> Term:
    if is_integer_only(term) or not term.args:
        return term
    match term.op:
        case TermOp.POLYNOMIAL:
            parts = (reals.multiply(const(c), to_term(m)) for m, c in monomials(term).items())
            return reduce(reals.add, parts, ZERO)
        case TermOp.MONOMIAL:
            return reduce(reals.multiply, (reals.power(to_term(a), e) for a, e in factors(term).items()), ONE)
        case TermOp.GROUP:
            return to_term(term.args[0])
        case TermOp.NONNEGATIVE | TermOp.ZERO:
            return term
        case op if op in BINDERS:
            variables, where, body = unbind(term)
            return rebind(term, variables, to_term(where), to_term(body))
    return term if term.sort is Sort.INT else rebuild(term, [to_term(arg) for arg in term.args])
