"""The triangle inequality between named values: if s = a - b + c over the reals, then |s| <= |a| + |b| + |c|.

A log-sum-exp that is taken in chunks is shifted by the greatest chunk's, and the reference's by the greatest element.
The two shifts differ by the small logarithms that each side adds to its own.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

from formalera.domains.core.limits import LIMITS
from formalera.domains.floats.names import Names
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Term, TermOp, reals
from formalera.domains.terms.polynomials import add_up, combine, monomials


def _sizes(names: Names, terms: Iterable[Term]) -> list[Term]:
    """The terms of these sums that are the magnitude of one named value."""
    alone = (m for term in terms for m in monomials(term) if m.op is TermOp.READ and m.name[0] == "|")
    return [*dict.fromkeys(m for m in alone if m.name.strip("|") in names.meanings)]


def by_triangles(names: Names, facts: Facts, left: Term, bounds: Iterable[Term]) -> Term:
    """At least `left`, with such terms of it replaced by others of the `bounds`. All are normal forms."""

    def value(size: Term) -> Term:
        return names.normal.normalise(facts, names.unfolded(facts, reals.read(size.name.strip("|"), size.args)))

    wanted = _sizes(names, [left])
    others = [size for size in _sizes(names, bounds) if size not in wanted][: LIMITS.triangle_sides] if wanted else []
    values = [*map(value, others)]
    for size in wanted if others else ():
        own = value(size)
        for signs in product((0, 1, -1), repeat=len(others)):
            if own - combine(zip(values, signs, strict=True)) is ZERO:
                sides = add_up(other for other, sign in zip(others, signs, strict=True) if sign)
                left += (sides - size) * monomials(left)[size]
                break
    return left
