"""Integer operations beyond the ring: division, extremes, machine widths and bits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache

from formalera.domains.terms import core, polynomials
from formalera.domains.terms.core import Term, const, lift, node, ordered, rebuild, replace, subterms
from formalera.domains.terms.ops import Sort, TermOp

_WORD = 1 << 32


def _is_positive_constant(term: Term) -> bool:
    return term.op is TermOp.CONST and term.integer > 0


def _whole_part(n: Term, d: int) -> tuple[Term, Term]:
    """(q, r) with n = d * q + r, where d divides no coefficient of r and 0 <= its constant < d."""
    q, r = polynomials.divide(n, const(d))
    carry = polynomials.constant_part(r) // d
    return q + carry, r - carry * d


def floordiv(n: Term, d: Term) -> Term:
    """Python's `n // d`. It is some unspecified integer where d is 0."""
    if not _is_positive_constant(d):
        if n.op is d.op is TermOp.CONST and d.integer:
            return const(n.integer // d.integer)
        return node(TermOp.FLOORDIV, Sort.INT, (n, d))
    q, r = _whole_part(n, d.integer)
    if r.op is TermOp.CONST:
        return q
    for remainder in (m for m in polynomials.monomials(r) if m.op is TermOp.MOD and m.args[1] is d):
        whole, rest = _whole_part(r + remainder - remainder.args[0], d.integer)
        if rest.op is TermOp.CONST:  # (n - n % d) // d
            return q + whole + floordiv(remainder.args[0], d)
    if r.op is TermOp.FLOORDIV and _is_positive_constant(r.args[1]):
        return q + floordiv(r.args[0], r.args[1] * d)
    return q + node(TermOp.FLOORDIV, Sort.INT, (r, d))


def mod(n: Term, d: Term) -> Term:
    """Python's `n % d`, which is n - d * (n // d)."""
    if _is_positive_constant(d):
        n = _whole_part(n, d.integer)[1]
        if n.op is TermOp.MOD and _is_positive_constant(n.args[1]) and n.args[1].integer % d.integer == 0:
            return mod(n.args[0], d)
    if n.op is d.op is TermOp.CONST and d.integer:
        return const(n.integer % d.integer)
    return node(TermOp.MOD, Sort.INT, (n, d))


def ceildiv(n: Term, d: Term) -> Term:
    """The ceiling of n / d, for d > 0."""
    return floordiv(n + d - 1, d)


def truncdiv(n: Term, d: Term) -> Term:
    """C's `n / d`, which rounds toward zero."""
    if d is const(1):
        return n
    if n.op is d.op is TermOp.CONST and d.integer:
        return const(math.trunc(Fraction(n.integer, d.integer)))
    return node(TermOp.TRUNCDIV, Sort.INT, (n, d))


def truncmod(n: Term, d: Term) -> Term:
    """C's `n % d`, which has the sign of n."""
    if d is const(1) or (n.op is d.op is TermOp.CONST and d.integer):
        return n - d * truncdiv(n, d)
    return node(TermOp.TRUNCMOD, Sort.INT, (n, d))


def subtract(a: Term, b: Term) -> Term:
    """a - b, with n - n / d * d as the remainder that it is."""
    gap = a - b
    for quotient in polynomials.atoms(b) if TermOp.TRUNCDIV in b.ops else ():
        if quotient.op is TermOp.TRUNCDIV:
            n, d = quotient.args
            rest = gap - n + d * quotient
            if len(polynomials.monomials(rest)) < len(polynomials.monomials(gap)) - 1:
                return subtract(truncmod(n, d), -rest)
    return gap


def _extreme(op: TermOp, a: Term, b: Term) -> Term:
    gap = a - b
    if gap.op is TermOp.CONST:
        return a if (gap.integer >= 0) == (op is TermOp.MAX) else b
    return node(op, Sort.INT, ordered((a, b)))


def minimum(a: Term | int, b: Term | int) -> Term:
    return _extreme(TermOp.MIN, lift(a), lift(b))


def maximum(a: Term | int, b: Term | int) -> Term:
    return _extreme(TermOp.MAX, lift(a), lift(b))


def wrap(value: Term, limits: tuple[int, int]) -> Term:
    """What a machine integer with these limits holds in place of `value`."""
    least, greatest = limits
    if value.op is TermOp.CONST:
        return const((value.integer - least) % (greatest - least + 1) + least)
    return node(TermOp.WRAP, Sort.INT, (value,), limits)


def unwrapped(term: Term, *, unsigned: bool = False) -> Term:
    """As it would be if no signed integer overflowed, nor an `unsigned` one if that is set."""
    while wraps := {t: t.args[0] for t in subterms(term, TermOp.WRAP) if unsigned or t.limits[0]}:
        if (plainer := replace(term, wraps)) is term:
            break
        term = plainer
    return term


@lru_cache(maxsize=1 << 10)
def congruent(term: Term, modulus: int) -> Term:
    """Equal to `term` modulo `modulus`, without the wraps that cannot change that."""
    if TermOp.WRAP not in term.ops or term.sort is not Sort.INT:
        return term
    if term.op is TermOp.WRAP and (term.limits[1] - term.limits[0] + 1) % modulus == 0:
        return congruent(term.args[0], modulus)
    if term.op is TermOp.BOUNDED and (inner := congruent(term.args[0], modulus)) is not term.args[0]:
        return inner
    if term.op in (TermOp.POLYNOMIAL, TermOp.MONOMIAL, TermOp.SELECT, TermOp.SUM_OVER):
        return rebuild(term, [congruent(arg, modulus) for arg in term.args])
    return term


def with_unsigned_alike(term: Term) -> Term:
    """An unsigned wrap is a remainder. Narrow ones are spelt as `%`, and a word's, which is slow for isl, as a wrap."""

    def narrow(t: Term) -> bool:
        return bool(t.limits[0] == 0 and t.limits[1] < _WORD - 1)

    if any(map(narrow, subterms(term, TermOp.WRAP))):
        term = core.rewritten(
            term, TermOp.WRAP, lambda t: congruent(t.args[0], n := t.limits[1] + 1) % n if narrow(t) else t
        )
    if any(t.args[1] is const(_WORD) for t in subterms(term, TermOp.MOD)):
        term = core.rewritten(
            term, TermOp.MOD, lambda t: wrap(t.args[0], (0, _WORD - 1)) if t.args[1] is const(_WORD) else t
        )
    return term


def within(value: Term, least: Term | int, greatest: Term | int) -> Term:
    """`value`, with the knowledge that least <= value <= greatest."""
    return node(TermOp.BOUNDED, Sort.INT, (value, lift(least), lift(greatest)))


def shifted(direction: str, n: Term, count: Term) -> Term:
    if count.op is TermOp.CONST:
        scale = const(1 << count.integer % 64)
        return n * scale if direction == "left" else floordiv(n, scale)
    return node(TermOp.SHIFTED, Sort.INT, (n, count), direction)


BITWISE: dict[str, Callable[[int, int], int]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def bitwise(name: str, a: Term, b: Term) -> Term:
    """A bitwise operation on two's complement integers of unlimited width."""
    if a.op is b.op is TermOp.CONST:
        return const(BITWISE[name](a.integer, b.integer))
    for value, mask in ((a, b), (b, a)):
        if name == "and" and mask.op is TermOp.CONST:
            if mask.integer >= 0 and (mask.integer + 1).bit_count() == 1:
                return mod(value, mask + 1)
            if mask.integer < 0 and mask.integer.bit_count() == 1:
                return floordiv(value, -mask) * -mask
        if mask.op is TermOp.CONST and mask.integer > 0 and mask.integer.bit_count() == 1:
            # With one bit: a | b = a + b - (a & b), and a ^ b = a + b - 2 (a & b).
            both = mod(floordiv(value, mask), const(2)) * mask
            return {"and": both, "or": value + mask - both, "xor": value + mask - both * 2}[name]
    return node(TermOp.BITWISE, Sort.INT, ordered((a, b)), name)
