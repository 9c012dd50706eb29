"""An element after a scatter, in which several points may write it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from formalera.domains.terms import reals
from formalera.domains.terms.core import Term, unbind
from formalera.domains.terms.logic import equal, select
from formalera.domains.terms.ops import Sort, TermOp
from formalera.domains.terms.polynomials import ONE


class Scatter(NamedTuple):
    variables: Sequence[Term]
    hits: Term  # The points that write the element.
    value: Term
    old: Term
    undefined: Term  # Which of several writers wins is not specified. This stands where they disagree.

    def element(self, sort: Sort) -> Term:
        variables, hits, value, old, undefined = self
        count, only = reals.total(variables, hits, ONE, Sort.INT), reals.total(variables, hits, value, sort)
        flip = reals.negative if sort is Sort.REAL else Term.__neg__
        greatest, least = (reals.max_over(variables, hits, v, sort) for v in (value, flip(value)))
        agree = reals.compare("==", greatest, flip(least)) if sort is Sort.REAL else equal(greatest, flip(least))
        return select(count >= 1, select(count <= 1, only, select(agree, greatest, undefined)), old)

    def by_greatest(self) -> Term:
        """Of integers. One way in which it may go."""
        count = reals.total(self.variables, self.hits, ONE, Sort.INT)
        return select(count >= 1, reals.max_over(self.variables, self.hits, self.value, Sort.INT), self.old)


def as_scatter(term: Term, taken: frozenset[Term]) -> Scatter | None:
    """Undoes `Scatter.element`."""
    if term.op is not TermOp.SELECT or (written := term.args[1]).op is not TermOp.SELECT:
        return None
    _, only, several = written.args
    if only.op is not TermOp.SUM_OVER or several.op is not TermOp.SELECT:
        return None
    found = Scatter(*unbind(only, taken | term.free), term.args[2], several.args[2])
    return found if found.element(only.sort) is term else None
