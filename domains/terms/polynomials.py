"""Polynomials with exact coefficients, always expanded.

An *atom* is any term that is not a `const`, `product` or `poly`. A *monomial* is an atom, a `product`
of atoms with exponents, or ONE. Integer terms have whole coefficients and exponents; the normal form
of a real term uses the same nodes with rational ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms.core import Term, const, node, ordered
from formalera.domains.terms.ops import Number, Sort, TermOp

ZERO, ONE = const(0), const(1)
NOT_ATOMS = frozenset({TermOp.POLYNOMIAL, TermOp.MONOMIAL, TermOp.CONST})


def _in_order(numbers: Mapping[Term, Number]) -> tuple[tuple[Term, ...], tuple[Number, ...], bool]:
    """The terms whose number is not 0; those numbers, each an int if it is whole; and whether all are integers."""
    args, data, whole = ordered([term for term, n in numbers.items() if n]), [], True
    for term in args:  # A loop, since a proof spends much of its time here.
        n = numbers[term]
        data.append(n := n if type(n) is int or n.denominator != 1 else n.numerator)
        whole = whole and type(n) is int and term.sort is Sort.INT
    return args, tuple(data), whole


def monomials(term: Term) -> dict[Term, Number]:
    """Each monomial of `term`, with its coefficient."""
    if term.op is TermOp.POLYNOMIAL:
        return dict(zip(term.args, term.numbers, strict=True))
    if term.op is TermOp.CONST:
        return {ONE: term.number} if term.number else {}
    return {term: 1}


def factors(monomial: Term) -> dict[Term, Number]:
    """Each atom of `monomial`, with its exponent."""
    if monomial.op is TermOp.MONOMIAL:
        return dict(zip(monomial.args, monomial.numbers, strict=True))
    return {} if monomial is ONE else {monomial: 1}


def atoms(term: Term) -> list[Term]:
    return list({atom: None for monomial in monomials(term) for atom in factors(monomial)})


def constant_part(term: Term) -> Number:
    return monomials(term).get(ONE, 0)


def from_factors(exponents: Mapping[Term, Number]) -> Term:
    args, data, whole = _in_order(exponents)
    if data in ((), (1,)):
        return args[0] if args else ONE
    return node(TermOp.MONOMIAL, Sort.INT if whole and min(data) > 0 else Sort.REAL, args, data)


def from_monomials(coefficients: Mapping[Term, Number]) -> Term:
    args, data, whole = _in_order(coefficients)
    if args in ((), (ONE,)):
        return const(data[0]) if args else ZERO
    if data == (1,):
        return args[0]
    result = node(TermOp.POLYNOMIAL, Sort.INT if whole else Sort.REAL, args, data)
    return _join_digits(result) if TermOp.MOD in result.ops and TermOp.FLOORDIV in result.ops else result


def _join_digits(poly: Term) -> Term:
    """d * (n // d) + n % d is n, which also defines `%` where d is 0."""
    coefficients = monomials(poly)
    present = {atom for monomial in coefficients for atom in factors(monomial)}
    for monomial, c in coefficients.items():
        for atom, exponent in factors(monomial).items():
            if atom.op is not TermOp.MOD or exponent != 1:
                continue
            n, d = atom.args
            scale = from_factors({**factors(monomial), atom: 0}) * c
            quotient = node(TermOp.FLOORDIV, Sort.INT, (n, d))
            if quotient not in present:
                continue
            high = monomials(scale * d * quotient)
            if high and all(coefficients.get(m) == k for m, k in high.items()):
                rest = {m: k for m, k in coefficients.items() if m is not monomial and m not in high}
                return from_monomials(rest) + scale * n
    return poly


def combine(parts: Iterable[tuple[Term, Number]]) -> Term:
    """The linear combination of (term, weight) pairs."""
    total: dict[Term, Number] = {}
    for term, weight in parts:
        if term.op is TermOp.POLYNOMIAL:  # The cases of `monomials`, which would make a table for each.
            for monomial, c in zip(term.args, term.numbers, strict=True):
                total[monomial] = total.get(monomial, 0) + c * weight
        elif term.op is TermOp.CONST:
            total[ONE] = total.get(ONE, 0) + term.number * weight
        else:
            total[term] = total.get(term, 0) + weight
    return from_monomials(total)


def add_up(terms: Iterable[Term]) -> Term:
    return combine((term, 1) for term in terms)


@lru_cache(maxsize=1 << 14)
def monomial_product(a: Term, b: Term) -> Term:
    exponents = factors(a)
    for atom, exponent in factors(b).items():
        exponents[atom] = exponents.get(atom, 0) + exponent
    return from_factors(exponents)


def multiply(a: Term, b: Term) -> Term:
    if a is ONE or b is ONE:
        return b if a is ONE else a
    total: dict[Term, Number] = {}
    right = monomials(b).items()
    for m, c in monomials(a).items():
        for n, d in right:
            product = monomial_product(m, n)
            total[product] = total.get(product, 0) + c * d
    return from_monomials(total)


def multiply_out(terms: Iterable[Term]) -> Term:
    result = ONE
    for term in terms:
        result = multiply(result, term)
    return result


def _rank(monomial: Term) -> tuple[Number, list[tuple[int, Number]]]:
    """A graded order: multiplying two monomials by a third keeps them in order."""
    exponents = factors(monomial)
    return sum(exponents.values()), sorted(((a.key, e) for a, e in exponents.items()), reverse=True)


@lru_cache(maxsize=1 << 14)
def divide(dividend: Term, divisor: Term) -> tuple[Term, Term]:
    """(q, r) with dividend = q * divisor + r. A monomial that does not divide exactly stays in r."""
    if divisor is ZERO:
        return ZERO, dividend
    below = monomials(divisor)
    lead = max(below, key=_rank)
    inverse = from_factors({atom: -exponent for atom, exponent in factors(lead).items()})
    rest, quotient, remainder = monomials(dividend), dict[Term, Number](), dict[Term, Number]()
    while rest:
        monomial = max(rest, key=_rank)
        c = rest.pop(monomial)
        share, ratio = monomial_product(monomial, inverse), Fraction(c) / below[lead]
        if ratio.denominator != 1 or any(e < 0 for e in factors(share).values()):
            remainder[monomial] = c
            continue
        quotient[share] = ratio
        for other, k in below.items():
            if other is not lead:
                product = monomial_product(share, other)
                rest[product] = rest.get(product, 0) - ratio * k
        rest = {m: k for m, k in rest.items() if k}
    return from_monomials(quotient), from_monomials(remainder)


def separate(term: Term, variables: frozenset[Term]) -> tuple[Term, Term]:
    """(a, b) with term = a + b, where b has every monomial that is free of `variables`."""
    moving = from_monomials({m: c for m, c in monomials(term).items() if m.free & variables})
    return moving, term - moving


def weighted(weights: Iterable[Number], *args: Term) -> Term:
    """The sum of `args`, each times its weight."""
    return combine(zip(args, weights, strict=True))


def raised(exponents: Iterable[Number], *args: Term) -> Term:
    """The product of `args`, each to its exponent."""
    result = ONE
    for arg, exponent in zip(args, exponents, strict=True):
        if arg.op not in (TermOp.POLYNOMIAL, TermOp.CONST):
            scaled = type(exponent) is int or arg.op is not TermOp.MONOMIAL
            result *= from_factors(
                {a: e * exponent for a, e in factors(arg).items()} if scaled else {as_atom(arg): exponent}
            )
        elif type(exponent) is int and 0 < exponent <= LIMITS.expanded_power:
            result = multiply_out([result, *[arg] * exponent])
        else:
            result *= from_factors({as_atom(arg): exponent})
    return result


def as_atom(term: Term) -> Term:
    """Brackets a polynomial, so that it can take any exponent."""
    return node(TermOp.GROUP, Sort.REAL, (term,)) if term.op in NOT_ATOMS else term
