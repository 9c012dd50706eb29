"""Products, powers, exponentials and logarithms of normal forms.

Each identity holds wherever its left side is defined. A polynomial under a root or a negative power
is scaled to a standard one and becomes a `group` atom. exp(a + c*b) is exp(a) * exp(b)^c, so a shift
that softmax subtracts cancels like any other factor.
"""

from __future__ import annotations

import math
from collections import Counter
from fractions import Fraction

from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, const, reals
from formalera.domains.terms.core import node, ordered
from formalera.domains.terms.ops import Number
from formalera.domains.terms.polynomials import add_up, as_atom, factors, from_factors, monomials
from formalera.domains.values.signs import is_positive


class TooLarge(Exception):
    """Expanding a product would pass the budget."""


def _primes(number: Number) -> Counter[int]:
    """The exponent of each small prime in a positive rational. What is left counts as one prime."""
    exponents: Counter[int] = Counter()
    for part, sign in ((number.numerator, 1), (number.denominator, -1)):
        for prime in range(2, 1000):
            if part == 1:
                break
            while part % prime == 0:
                part //= prime
                exponents[prime] += sign
        if part > 1:
            exponents[part] += sign
    return exponents


def is_vast(base: Number, exponent: Number) -> bool:
    """Whether a power of a constant is too long to write out, as the 2^-1000000 of a mask is."""
    bits = max(base.numerator.bit_length(), base.denominator.bit_length()) - 1
    return not -LIMITS.expanded_power <= bits * exponent <= LIMITS.expanded_power


def reduce_groups(poly: Term) -> Term:
    """Multiplies out the whole part of each power of a group: 2^(3/2) is 2 * 2^(1/2)."""
    if TermOp.GROUP not in poly.ops:
        return poly
    parts = []
    for monomial, c in monomials(poly).items():
        exponents, scale = factors(monomial), const(c)
        for atom, exponent in list(exponents.items()):
            whole = math.floor(exponent)
            if atom.op is TermOp.GROUP and atom.args[0].op is TermOp.CONST:
                whole = 0 if is_vast(atom.args[0].number, whole) else whole
                exponents[atom] -= whole
                scale *= Fraction(atom.args[0].data) ** whole
            elif atom.op is TermOp.GROUP and whole > 0:
                exponents[atom] -= whole
                scale *= _expand_power(atom.args[0], whole)
        rest = from_factors(exponents)
        parts.append(rest * scale if scale.op is TermOp.CONST else times(rest, scale))
    return add_up(parts)


def times(a: Term, b: Term) -> Term:
    if len(monomials(a)) * len(monomials(b)) > LIMITS.monomials:
        raise TooLarge
    return reduce_groups(a * b)


def _expand_power(base: Term, exponent: int) -> Term:
    if monomials(base) == {base: 1}:
        return reduce_groups(from_factors({atom: e * exponent for atom, e in factors(base).items()}))
    if exponent > LIMITS.monomials:
        raise TooLarge
    result = base
    for _ in range(exponent - 1):
        result = times(result, base)
    return result


def content(facts: Facts, poly: Term, *, positive: bool) -> tuple[Number, dict[Term, Number], Term]:
    """(c, m, p) with poly = c * m * p, where p is the same for every multiple of poly.

    With `positive`, only factors that are proved positive leave p.
    """
    parts = [factors(monomial) for monomial in monomials(poly)]
    least = {atom: min(part.get(atom, 0) for part in parts) for part in parts for atom in part}
    common = {atom: e for atom, e in least.items() if e and (not positive or is_positive(facts, atom))}
    # Dividing out a negative power of a group leaves a positive one, which may have more in common.
    rest = poly * from_factors({atom: -e for atom, e in common.items()})
    reduced = reduce_groups(rest)
    if reduced is ZERO:
        return 1, {}, ZERO
    if reduced is not rest and any(atom.op is TermOp.GROUP and atom.args[0].op is not TermOp.CONST for atom in common):
        c, more, primitive = content(facts, reduced, positive=positive)
        return c, {atom: common.get(atom, 0) + more.get(atom, 0) for atom in {**common, **more}}, primitive
    # The order of the other terms changes with the names of their indices.
    leading = monomials(reduced).get(ONE) or next(iter(monomials(reduced).values()))
    leading = max(leading, -leading) if positive else leading
    return leading, common, reduced * (1 / Fraction(leading))


def bracketed(facts: Facts, poly: Term, other: Term) -> Term:
    """`poly`, as a multiple of a group that `other` divides by if it is one, so that their product cancels."""
    if poly.op is not TermOp.POLYNOMIAL or TermOp.GROUP not in other.ops:
        return poly
    divisors = {a for m in monomials(other) for a, e in factors(m).items() if a.op is TermOp.GROUP and e <= -1}
    if not any(len(monomials(group.args[0])) == len(poly.args) for group in divisors):
        return poly
    c, common, rest = content(facts, poly, positive=False)
    group = as_atom(rest)
    return from_factors({**common, group: common.get(group, 0) + 1}) * c if group in divisors else poly


def power(facts: Facts, base: Term, exponent: Number) -> Term:
    is_left_standing = base.op is TermOp.CONST and base.number > 0 and is_vast(base.number, exponent)
    whole = exponent.denominator == 1 and not is_left_standing
    if whole and exponent >= 0:
        return _expand_power(base, int(exponent)) if exponent else ONE
    if base is ZERO:
        return ZERO
    c, common, rest = content(facts, base, positive=not whole)
    exponents = {atom: e * exponent for atom, e in common.items()}
    if not whole:
        primes = {as_atom(const(prime)): e for prime, e in _primes(c).items()}
        exponents.update({a: exponents.get(a, 0) + e * exponent for a, e in primes.items()})
    if rest is not ONE:
        atom, multiple = _root_base(rest)
        exponents[atom] = exponents.get(atom, 0) + multiple * exponent
    return reduce_groups(from_factors(exponents) * (Fraction(c) ** int(exponent) if whole else 1))


def _root_base(poly: Term) -> tuple[Term, Number]:
    """(atom, k) with poly = atom^k, and atom >= 0 wherever poly is."""
    if poly.op is TermOp.MONOMIAL and len(poly.args) == 1:
        (atom,), (k,) = poly.args, poly.data
        return (node(TermOp.REAL_MAX, Sort.REAL, ordered((atom, -atom))) if k % 2 == 0 else atom), k
    return as_atom(poly), 1


def exp(facts: Facts, poly: Term) -> Term:
    result = ONE
    for monomial, c in monomials(poly).items():
        is_log = monomial.op is TermOp.LOG
        factor = power(facts, monomial.args[0], c) if is_log else from_factors({reals.exp(monomial): c})
        result = times(result, factor)
    return result


def log(facts: Facts, poly: Term) -> Term:
    if poly is ZERO:
        return ZERO
    c, common, rest = content(facts, poly, positive=True)
    parts = [reals.log(const(prime)) * e for prime, e in _primes(c).items()]
    for atom, e in common.items():
        inner = atom.args[0] if atom.op in (TermOp.EXP, TermOp.GROUP) else atom
        parts.append((inner if atom.op is TermOp.EXP else reals.log(inner)) * e)
    return add_up(parts) + (ZERO if rest is ONE else reals.log(rest))


def numerator(poly: Term) -> Term:
    """A polynomial that is 0 wherever `poly` is defined and 0, and the other way round."""
    parts = [factors(monomial) for monomial in monomials(poly)]
    least = {atom: min(part.get(atom, 0) for part in parts) for part in parts for atom in part}
    clearing = from_factors({atom: -math.floor(e) for atom, e in least.items() if e < 0 and atom.op is TermOp.GROUP})
    return poly if clearing is ONE else numerator(times(poly, clearing))
