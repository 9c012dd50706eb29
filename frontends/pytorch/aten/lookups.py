"""Gathers and scatters: operations whose indices are data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from formalera.domains.core.dtypes import BOOL, I64
from formalera.domains.polyhedra.inverses import without_located
from formalera.domains.terms import ONE, ZERO, Term, TermOp, all_of, equal, reals, select, within_box
from formalera.domains.terms.core import replace, subterms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import monomials, multiply_out
from formalera.domains.terms.scatters import Scatter
from formalera.domains.theories.distinct import is_distinct
from formalera.frontends.pytorch.aten import pointwise, views
from formalera.frontends.pytorch.aten.arrays import (
    Formula,
    Index,
    NoFormula,
    Operand,
    aligned,
    as_array,
    running_over,
    sort_of,
    tabulate,
    undefined,
    where,
    working,
)
from formalera.frontends.pytorch.aten.movement import full
from formalera.frontends.pytorch.aten.table import rule, rules
from formalera.frontends.pytorch.aten.views import put, reshaped
from formalera.frontends.standins.sizes.guards import active_guards
from formalera.frontends.standins.sizes.symbolic import number_for, term_of


def looked_up(x: Formula, index: Index, checked: Sequence[int]) -> Term:
    """An element, at an index that is data along the dimensions `checked`."""
    return select(within_box([index[d] for d in checked], [x.sizes[d] for d in checked]), x[index], undefined(x.dtype))


@rule("gather")
def gather(x: Formula, dim: int, index: Formula) -> Formula:
    axis = x.axis(dim)
    return tabulate(index.sizes, x.dtype, lambda at: looked_up(x, put(at, axis, index[at]), [axis]))


def _take(x: Formula, axis: int, index: Formula) -> Formula:
    end = axis + index.rank
    sizes = put(x.sizes, axis, *index.sizes)
    return tabulate(sizes, x.dtype, lambda at: looked_up(x, [*at[:axis], index[at[axis:end]], *at[end:]], [axis]))


@rule("index_select")
def _index_select(x: Formula, dim: int, index: Formula) -> Formula:
    return _take(x, x.axis(dim), views.flat(index))


@rule("embedding")
def _embedding(weight: Formula, indices: Formula, padding_idx: int) -> Formula:
    return _take(weight, 0, indices)


def _advanced(x: Formula, indices: Sequence[Formula | None]) -> tuple[list[Term], Callable[[Index], Index], list[int]]:
    """Of x[indices]: its sizes, the map from its index to that of `x`, and the dimensions that data indexes."""
    given = {d: index for d, index in enumerate(indices) if index is not None}
    if not all(index.dtype.is_integer and index.dtype.limits[0] < 0 for index in given.values()):
        raise NoFormula("with a mask, whose result has a size that depends on data,")
    axes, spread = list(given), aligned(*given.values())
    others = [d for d in range(x.rank) if d not in given]
    start = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    end = start + spread[0].rank

    def inward(at: Index) -> Index:
        found = dict(zip(others, (*at[:start], *at[end:]), strict=True))
        for d, array in zip(axes, spread, strict=True):
            i = array[at[start:end]]
            found[d] = select(i < 0, i + x.sizes[d], i)
        return [found[d] for d in range(x.rank)]

    sizes = [x.sizes[d] for d in others]
    return [*sizes[:start], *spread[0].sizes, *sizes[start:]], inward, axes


@rule("index", "_unsafe_index")
def indexed(x: Formula, indices: Sequence[Formula | None]) -> Formula:
    sizes, inward, axes = _advanced(x, indices)
    return tabulate(sizes, x.dtype, lambda at: looked_up(x, inward(at), axes))


def _from_one_writer(
    x: Formula, at: Index, variables: Sequence[Term], hits: Term, value: Term
) -> tuple[Term, Term] | None:
    """Whether the element is written, and with what, if the indices are declared distinct."""
    if not (variables and any(map(is_distinct, subterms(hits, TermOp.BOUNDED)))):
        return None
    guards = active_guards()
    facts = (guards.path.facts if guards.path else guards.domain).assume(guards.meant(within_box(at, x.sizes)))
    left, where, value = without_located(facts, variables, facts.simplify(guards.meant(hits)), guards.meant(value))
    if left:
        return None
    there = facts.assume(all_of(guards.conditions))  # With a single row, torch has taken it out of the values.
    for gap in (part.args[0] for part in conjuncts(there.simplify(where)) if part.op is TermOp.ZERO):
        found = {index: index - gap * c for index, c in monomials(gap).items() if is_distinct(index) and c in (1, -1)}
        value = replace(value, found) if len(found) == 1 else value
    return facts.gist(where), value


def _scattered(x: Formula, values: Formula, target: Callable[[Index], Index], *, adding: bool) -> Formula:
    """Element j of `values` goes to element target(j) of `x`."""
    source, _, _ = running_over(values.sizes)
    places = target(source)

    def element(at: Index) -> Term:
        # A dimension that is only carried along needs no sum.
        carried = {i: at[d] for d, i in enumerate(places) if i in source and i is not ZERO}
        index = [carried.get(i, i) for i in source]
        variables = [i for i in source if i not in carried and i is not ZERO]
        ranged = [
            d for d, i in enumerate(source) if i not in carried or values.sizes[d] is not x.sizes[places.index(i)]
        ]
        hits = within_box([index[d] for d in ranged], [values.sizes[d] for d in ranged])
        hits &= all_of(map(equal, target(index), at))
        if written := _from_one_writer(x, at, variables, hits, values[index]):
            return select(*written, ZERO if adding else x[at])
        if adding:
            return reals.total(variables, hits, values[index], sort_of(x.dtype))
        if values[index].free.isdisjoint(variables):
            return select(reals.total(variables, hits, ONE, sort_of(I64)) >= 1, values[index], x[at])
        return Scatter(variables, hits, values[index], x[at], undefined(x.dtype)).element(sort_of(x.dtype))

    if x.dtype == BOOL and (adding or values.element.free):
        raise NoFormula("on booleans")
    moved = tabulate(x.sizes, working(x.dtype) if adding else x.dtype, element)
    return pointwise.add(x, moved, 1).to(x.dtype) if adding else moved


def _scatter(x: Formula, dim: int, index: Formula, src: Operand, *, adding: bool) -> Formula:
    source = as_array(src, x.dtype)
    values = Formula(index.sizes, x.dtype, source.element)
    return _scattered(x, values, lambda at: put(at, x.axis(dim), index[at]), adding=adding)


def _along(x: Formula, dim: int, index: Formula, source: Formula, *, adding: bool) -> Formula:
    axis = x.axis(dim)
    return _scattered(x, source, lambda at: put(at, axis, views.flat(index)[[at[axis]]]), adding=adding)


@rule("index_put", "_index_put_impl")
def put_at(
    x: Formula, indices: Sequence[Formula | None], values: Formula, accumulate: bool, unsafe: bool = False
) -> Formula:
    (mask, *others), values = indices, as_array(values, x.dtype)
    if mask is not None and mask.dtype == BOOL and not (others or values.rank or accumulate):
        return where(reshaped(mask, [*mask.sizes, *[ONE] * (x.rank - mask.rank)]), values, x)
    sizes, inward, _ = _advanced(x, indices)
    return _scattered(x, values.spread(sizes), inward, adding=accumulate)


@rule("embedding_dense_backward")
def _embedding_gradient(
    gradient: Formula, indices: Formula, num_weights: Any, padding_idx: Any, scale_grad_by_freq: bool
) -> Formula:
    if scale_grad_by_freq:
        raise NoFormula("with `scale_grad_by_freq`")
    zeros = full([num_weights, number_for(gradient.sizes[-1])], 0, gradient.dtype)
    rows = _scattered(zeros, gradient, lambda at: [indices[at[:-1]], at[-1]], adding=True)
    return where(tabulate(rows.sizes, BOOL, lambda at: equal(at[0], term_of(padding_idx))), 0, rows)


def _max_pool_gradient(
    rank: int,
    gradient: Formula,
    self: Formula,
    indices: Formula,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> Formula:
    """The indices, which count the elements of one channel, say all that the windows do."""
    plane = multiply_out(self.sizes[-rank:])
    zeros = full([*map(number_for, (*self.sizes[:-rank], plane))], 0, gradient.dtype)
    return reshaped(_scattered(zeros, gradient, lambda at: [*at[:-rank], indices[at]], adding=True), self.sizes)


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_gradient, _rank))


@rule("one_hot")
def _one_hot(x: Formula, num_classes: Any) -> Formula:
    if num_classes < 0:
        raise NoFormula("without `num_classes`")
    return tabulate([*x.sizes, term_of(num_classes)], BOOL, lambda at: equal(x[at[:-1]], at[-1])).to(I64)


rules(
    {
        "scatter": lambda x, dim, index, src=None, value=None: _scatter(
            x, dim, index, value if src is None else src, adding=False
        ),
        "scatter_add": lambda x, dim, index, src: _scatter(x, dim, index, src, adding=True),
        "index_copy": lambda x, dim, index, source: _along(x, dim, index, source, adding=False),
        "index_add": lambda x, dim, index, source, alpha: _along(
            x, dim, index, pointwise.multiply(source, alpha), adding=True
        ),
    }
)
