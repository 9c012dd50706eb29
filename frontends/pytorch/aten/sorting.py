"""`sort`, `topk` and what is made of them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from formalera.domains.core.dtypes import BOOL, I64
from formalera.domains.terms import ONE, ZERO, Term, rankings, reals, var
from formalera.domains.terms.rankings import Ties
from formalera.frontends.pytorch.aten.arrays import Formula, Index, require, tabulate
from formalera.frontends.pytorch.aten.table import rule
from formalera.frontends.pytorch.aten.views import put
from formalera.frontends.standins.sizes.symbolic import term_of

_J = var("@r0")


def _ranked(x: Formula, dim: int, count: Term | None, *, falling: bool, ties: Ties) -> tuple[Formula, Formula]:
    """The first `count` values in that order, or all of them, and where they came from."""
    axis, keys = x.axis(dim), x.to(I64) if x.dtype == BOOL else x
    length = x.sizes[axis] if x.rank else ONE
    taken = length if count is None else count
    require((taken >= 0) & (taken <= length), "selected index k out of range")
    if not x.rank:
        return x, Formula((), I64, ZERO)

    def source(at: Index, ties: Ties) -> Term:
        key = keys[put(at, axis, _J)]
        key = key if falling else reals.negative(key) if x.dtype.is_float else -1 - key
        ranked = rankings.ranking(_J, length, key)
        return ZERO if length is ONE else rankings.place(ranked, length, at[axis], taken, ties)

    sizes, unseen = put(x.sizes, axis, taken), ties if ties == "unsorted" else "unseen"
    values = tabulate(sizes, x.dtype, lambda at: x[put(at, axis, source(at, unseen))])
    return values, tabulate(sizes, I64, lambda at: source(at, ties))


@rule("sort")
def _sort(x: Formula, dim: int, descending: bool, stable: bool | None = False) -> tuple[Formula, Formula]:
    return _ranked(x, dim, None, falling=descending, ties="first" if stable else "free")


@rule("topk")
def _top(x: Formula, k: Any, dim: int, largest: bool, sorted: bool) -> tuple[Formula, Formula]:
    count = term_of(k)
    values, indices = _ranked(x, dim, count, falling=largest, ties="free" if sorted or count is ONE else "unsorted")
    if count is ONE and x.dtype.is_float:  # Which a kernel may find block by block.
        values = replace(values, element=x.fold(reals.max_over if largest else reals.min_over, x.axes(dim)).element)
    return values, indices
