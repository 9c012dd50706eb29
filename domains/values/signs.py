"""The sign domain: a subset of {-1, 0, 1}.

Of a normal form, it has the signs over the reals, wherever the form is defined. Proofs use those. Of a tile, it has
the signs of the lanes that are not NaN, where a float may underflow to 0.
"""

from __future__ import annotations

from functools import reduce

from formalera.domains.core.memo import memoised
from formalera.domains.core.primitives import Op, Primitive
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.logic import exists
from formalera.domains.terms.ops import Number
from formalera.domains.terms.polynomials import factors, monomials
from formalera.domains.values.domain import Context, Domain
from formalera.domains.values.term_values import TermValues

Signs = frozenset[int]
ANY, POSITIVE, NONNEGATIVE = frozenset({-1, 0, 1}), frozenset({1}), frozenset({0, 1})


def _show(value: Signs) -> str:
    return " or ".join(("< 0", "0", "> 0")[sign + 1] for sign in sorted(value)) or "unreachable"


SIGNS = Domain[Signs]("signs", ANY, frozenset(), frozenset.issubset, frozenset.union, frozenset.union, show=_show)


@memoised(1 << 9)
def _under(facts: Facts) -> TermValues[Signs]:
    return TermValues(SIGNS, facts)


def signs(facts: Facts, form: Term) -> Signs:
    return _under(facts)(form)


def is_positive(facts: Facts, form: Term) -> bool:
    return signs(facts, form) <= POSITIVE


def _of_number(number: Number | float) -> Signs:
    return frozenset({(number > 0) - (number < 0)})


def _add(a: Signs, b: Signs) -> Signs:
    return ANY if any(x * y < 0 for x in a for y in b) else frozenset(x or y for x in a for y in b)


def _multiply(a: Signs, b: Signs) -> Signs:
    return frozenset(x * y for x in a for y in b)


def _power(base: Signs, exponent: Number) -> Signs:
    """Top if the base may be outside its domain, since the caller may be deciding just that."""
    if exponent.denominator != 1 or exponent < 0:
        return base if base <= POSITIVE or (exponent > 0 and base <= NONNEGATIVE) else ANY
    return base if exponent % 2 else frozenset(map(abs, base))


@SIGNS.term()
def integer(of: TermValues[Signs], term: Term) -> Signs | None:
    if term.op is TermOp.CONST:
        return _of_number(term.data)
    if term.sort is not Sort.INT or term.height:
        return None
    return ANY if not of.facts.proves(term >= 0) else POSITIVE if of.facts.proves(term > 0) else NONNEGATIVE


@SIGNS.term(TermOp.POLYNOMIAL)
def polynomial(of: TermValues[Signs], term: Term) -> Signs:
    return reduce(_add, (_multiply(of(m), _of_number(c)) for m, c in monomials(term).items()))


@SIGNS.term(TermOp.MONOMIAL)
def monomial(of: TermValues[Signs], term: Term) -> Signs:
    return reduce(_multiply, (_power(of(atom), e) for atom, e in factors(term).items()))


SIGNS.term(TermOp.EXP, TermOp.PI)(lambda of, term: POSITIVE)
SIGNS.term(TermOp.LOG)(lambda of, term: POSITIVE if term.args[0].op is TermOp.CONST and term.args[0].data > 1 else ANY)
SIGNS.term(TermOp.GROUP)(lambda of, term: of(term.args[0]))
SIGNS.term(TermOp.SELECT)(lambda of, term: of(term.args[1]) | of(term.args[2]))


@SIGNS.term(TermOp.REAL_MAX)
def maximum(of: TermValues[Signs], term: Term) -> Signs:
    """An operand that is a maximum over a set takes no part if the set is empty."""
    always = [arg for arg in term.args if arg.op is not TermOp.MAX_OVER]
    floor = max([min(min(of(arg)) for arg in term.args), *(min(of(arg)) for arg in always)])
    return frozenset(range(max(floor, 0) if any(-arg in always for arg in always) else floor, 2))


@SIGNS.term(TermOp.SUM_OVER, TermOp.MAX_OVER, TermOp.PRODUCT_OVER)
def reduction(of: TermValues[Signs], term: Term) -> Signs:
    inner, variables, where, body = of.inside(term)
    each = signs(inner.facts, body)
    if term.op is TermOp.PRODUCT_OVER:
        return each | POSITIVE if each <= NONNEGATIVE else ANY
    if each >= {-1, 1}:
        return ANY
    return each if of.facts.proves(exists(variables, where)) else each | {0}


@SIGNS.transfer(Primitive.LITERAL)
def literal(context: Context, op: Op) -> Signs:
    return _of_number(float(op.out.dtype.round(op.attribute))) if op.out.dtype.is_float else ANY


@SIGNS.transfer(Primitive.ADD, Primitive.MULTIPLY)
def arithmetic(context: Context, op: Op, a: Signs, b: Signs) -> Signs:
    if not op.operands[0].dtype.is_float:  # It may wrap.
        return ANY
    if op.primitive is Primitive.ADD:
        return _add(a, b)
    return (_power(a, 2) if op.operands[0] is op.operands[1] else _multiply(a, b)) | {0}


SIGNS.transfer(Primitive.BROADCAST, Primitive.RESHAPE, Primitive.PERMUTE)(lambda context, op, a: a)
SIGNS.transfer(Primitive.SELECT, Primitive.MINIMUM, Primitive.MAXIMUM)(lambda context, op, *a: a[-1] | a[-2])
SIGNS.transfer(Primitive.MATH)(lambda context, op, a: NONNEGATIVE if op.attribute in ("exp", "exp2", "sqrt") else ANY)
