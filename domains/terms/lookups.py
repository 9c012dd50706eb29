"""The position at which a row of a tensor has a value. It is of use where no value is there twice."""

from __future__ import annotations

from formalera.domains.terms.core import Term, fresh, node, rebuild
from formalera.domains.terms.logic import TRUE, equal, within_box
from formalera.domains.terms.ops import Search, Sort, TermOp
from formalera.domains.terms.reals import total


def located(value: Term, first: Term, search: Search) -> Term:
    """`first` is the first element of the row, with its range and the tensor's sizes."""
    return node(TermOp.LOCATED, Sort.INT, (value, first), search)


def as_sum(location: Term) -> Term:
    """Its definition: the sum of the positions that have the value, unless that is the marker."""
    (value, first), (dim, rows, marker) = location.args, location.data
    read, least, greatest, *sizes = first.args
    at = fresh(len(sizes) - rows, location.free)
    element = rebuild(first, [rebuild(read, [*read.args[:rows], *at]), least, greatest, *sizes])
    counts = (
        within_box(at, sizes[rows:]) & equal(element, value) & {-1: value > least, 0: TRUE, 1: value < greatest}[marker]
    )
    return total(at, counts, at[dim - rows], Sort.INT)
