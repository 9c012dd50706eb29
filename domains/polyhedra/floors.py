"""Digits as differences of quotients, in which all the ways to take a number apart are linear.

With q(d) for n // d, the digit n % 120 // 4 % 6 is q(4) - 6 * q(24), and so is n // 4 % 6.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.integers import floordiv
from formalera.domains.terms.polynomials import add_up, monomials

Equation = tuple[Term, Term]


def _by_a_constant(term: Term, *ops: TermOp) -> bool:
    return term.op in ops and term.args[1].op is TermOp.CONST and term.args[1].integer > 0


def _quotient(n: Term, d: Term) -> Term:
    """(q + r // a) // d is (a * q + r) // (a * d)."""
    result = floordiv(n, d)
    for atom, weight in monomials(result).items():
        parts = monomials(atom.args[0]) if atom.op is TermOp.FLOORDIV and atom.args[1] is d else {}
        if len(inner := [m for m, c in parts.items() if c == 1 and _by_a_constant(m, TermOp.FLOORDIV)]) == 1:
            r, a = inner[0].args
            return result + (_quotient((atom.args[0] - inner[0]) * a + r, a * d) - atom) * weight
    return result


@lru_cache(maxsize=1 << 10)
def in_floors(term: Term) -> Term:
    """An equal term, with no remainder by a constant and no such quotient of another."""
    if term.op is TermOp.POLYNOMIAL:
        return add_up(in_floors(m) * c for m, c in monomials(term).items())
    if not _by_a_constant(term, TermOp.FLOORDIV, TermOp.MOD):
        return term
    n, d = in_floors(term.args[0]), term.args[1]
    return _quotient(n, d) if term.op is TermOp.FLOORDIV else n - d * _quotient(n, d)


def recomposed(
    digits: Iterable[Equation], plain: Callable[[Term], Term], is_known: Callable[[Term], bool]
) -> Iterator[Equation]:
    """What follows from the values of some digits and has no unknown quotient, by Gaussian elimination."""
    digits = ((atom, value) for atom, value in digits if _by_a_constant(atom, TermOp.FLOORDIV, TermOp.MOD))
    rows = [(plain(in_floors(atom)), value) for atom, value in digits]
    while rows:
        left, right = rows.pop()
        quotient = next((m for m in monomials(left) if m.op is TermOp.FLOORDIV and not is_known(m)), None)
        if quotient is None:
            yield left, right
            continue
        c = monomials(left)[quotient]
        rows = [(a * c - left * k, b * c - right * k) if (k := monomials(a).get(quotient)) else (a, b) for a, b in rows]
