"""The signs that a normal form can take wherever it is defined."""

from __future__ import annotations

from formalera.domains.core.memo import memoised
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.core import unbind
from formalera.domains.terms.logic import exists
from formalera.domains.terms.polynomials import factors, monomials

Signs = frozenset[int]
ANY, POSITIVE, NONNEGATIVE = frozenset({-1, 0, 1}), frozenset({1}), frozenset({0, 1})


def _of_sum(a: Signs, b: Signs) -> Signs:
    return ANY if any(x * y < 0 for x in a for y in b) else frozenset(x or y for x in a for y in b)


def _of_product(a: Signs, b: Signs) -> Signs:
    return frozenset(x * y for x in a for y in b)


def _of_integer(facts: Facts, term: Term) -> Signs:
    if facts.proves(term >= 0):
        return POSITIVE if facts.proves(term > 0) else NONNEGATIVE
    return ANY


@memoised(1 << 12)
def signs(facts: Facts, term: Term) -> Signs:
    if term.op is TermOp.CONST:
        return frozenset({(term.data > 0) - (term.data < 0)})
    if term.sort is Sort.INT and term.height == 0:
        return _of_integer(facts, term)
    match term.op:
        case TermOp.POLYNOMIAL:
            total = frozenset({0})
            for monomial, c in monomials(term).items():
                total = _of_sum(total, _of_product(signs(facts, monomial), frozenset({1 if c > 0 else -1})))
            return total
        case TermOp.MONOMIAL:
            total = POSITIVE
            for atom, exponent in factors(term).items():
                # A power that is undefined at some sign says nothing there: a condition under which
                # it is undefined may itself be what is being decided.
                base = signs(facts, atom)
                if exponent.denominator != 1 or exponent < 0:
                    base = base if base <= POSITIVE or (exponent > 0 and base <= NONNEGATIVE) else ANY
                elif exponent % 2 == 0:
                    base = frozenset(map(abs, base))
                total = _of_product(total, base)
            return total
        case TermOp.EXP | TermOp.PI:
            return POSITIVE
        case TermOp.LOG if term.args[0].op is TermOp.CONST and term.args[0].data > 1:
            return POSITIVE
        case TermOp.GROUP:
            return signs(facts, term.args[0])
        case TermOp.SELECT:
            return signs(facts, term.args[1]) | signs(facts, term.args[2])
        case TermOp.REAL_MAX:
            always = [arg for arg in term.args if arg.op is not TermOp.MAX_OVER]
            floor = max((min(signs(facts, arg)) for arg in always), default=-1)
            floor = max(floor, min(min(signs(facts, arg)) for arg in term.args))
            absolute = any(-arg in always for arg in always)
            return frozenset(range(max(floor, 0 if absolute else -1), 2))
        case TermOp.PRODUCT_OVER:
            _, where, body = unbind(term, facts.free)
            each = signs(facts.assume(where), body)
            return each | POSITIVE if each <= NONNEGATIVE else ANY
        case TermOp.SUM_OVER | TermOp.MAX_OVER:
            variables, where, body = unbind(term, facts.free)
            each = signs(facts.assume(where), body)
            if not (each <= NONNEGATIVE or 1 not in each):
                return ANY
            return each if facts.proves(exists(variables, where)) else each | {0}
    return ANY


def is_positive(facts: Facts, term: Term) -> bool:
    return signs(facts, term) <= POSITIVE
