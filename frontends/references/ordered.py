"""Operators that have a formula only because of what is declared of their operands, such as that they are sorted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from formalera.domains.core.dtypes import I32, I64
from formalera.domains.terms import ONE, ZERO, Sort, Term, equal, integers, reals, select, var, within_box
from formalera.domains.theories.offsets import bounds_in, segment_of
from formalera.frontends.pytorch.aten import views
from formalera.frontends.pytorch.aten.arrays import Formula, Index, NoFormula, require, tabulate
from formalera.frontends.references.recurrences import NeedsUnrolling
from formalera.frontends.references.series import Series
from formalera.frontends.standins.sizes.guards import active_guards
from formalera.frontends.standins.sizes.paths import DataPath
from formalera.frontends.standins.sizes.symbolic import term_of

_J = var("@r0")


def _somewhere_in(variable: Term, length: Term) -> DataPath:
    guards = active_guards()
    assert guards.path is not None
    return DataPath(guards.path.facts.assume(guards.meant(within_box([variable], [length]))))


def lies_below(x: Formula, end: Term) -> bool:
    """Whether each element of a vector is proved to lie in 0..end-1."""
    return bool(_somewhere_in(_J, x.sizes[0]).decide(active_guards().meant(within_box([x[[_J]]], [end]))))


def _at_most(edges: Formula, bound: Term) -> Term:
    """How many of the edges are at most the bound."""
    (length,), guards = edges.sizes, active_guards()
    edge = _somewhere_in(_J, length).facts.simplify(guards.meant(edges[[_J]]))
    if bounds_in(edge) == [edge] and _J not in (skipped := edge.args[0].args[0] - _J).free:
        _, least, greatest, whole = edge.args
        count = select(bound < least, ZERO, select(bound >= greatest, whole, segment_of(edge, bound) + 1))
        return integers.minimum(integers.maximum(count - skipped, 0), length)
    if not _somewhere_in(_J, length - 1).decide(guards.meant(edges[[_J]] <= edges[[_J + 1]])):
        raise NoFormula("in a tensor that is not declared `sorted` or `offsets`")
    return integers.within(reals.total([_J], within_box([_J], [length]) & (edge <= bound), ONE, Sort.INT), 0, length)


def _places(
    edges: Formula, x: Any, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Formula:
    if not (isinstance(x, Formula) and edges.rank == 1 and x.dtype.is_integer and edges.dtype == x.dtype) or sorter:
        raise NoFormula("except of integers in one row of their dtype")
    if side not in ((None, "right") if right else (None, "left", "right")):
        raise RuntimeError(f"the side {side!r} is not allowed here")
    margin = int(not (right or side == "right"))
    return tabulate(
        x.sizes, I32 if out_int32 else I64, lambda at: _at_most(edges, active_guards().meant(x[at]) - margin)
    )


def _repeated(x: Formula, repeats: Formula, dim: int | None = None, output_size: Any = None) -> Formula:
    """As the rows of a loop are joined, where the counts are the lengths of segments."""
    x, guards = views.flat(x) if dim is None else x, active_guards()
    guards.reads_data = True
    axis, row = x.axis(dim or 0), var("@trepeated")
    if repeats.sizes != (x.sizes[axis],) or repeats.dtype not in (I32, I64):
        raise NoFormula("with counts of this shape or dtype")
    path = _somewhere_in(row, x.sizes[axis])
    count = path.facts.simplify(guards.meant(repeats[[row]]))
    if row not in count.free or not path.decide(count >= 0):
        raise NoFormula("with counts that are not the differences of `offsets`")

    def element(at: Index) -> Term:
        return x[views.put(at, axis, row)]

    piece = tabulate(views.put(x.sizes, axis, count), x.dtype, element)
    try:
        result = Series(row, x.sizes[axis], [(path, piece)], guards.meant).joined(axis, stacking=False)
    except NeedsUnrolling:
        raise NoFormula("with counts that are not the differences of `offsets`") from None
    if output_size is not None:
        require(equal(result.sizes[axis], term_of(output_size)), "the result does not have `output_size`")
    return result


def _numbered(repeats: Formula, output_size: Any = None) -> Formula:
    return _repeated(tabulate(repeats.sizes[:1], repeats.dtype, lambda at: at[0]), repeats, 0, output_size)


# By the overload. Each takes its arguments as the schema has them.
ORDERED: dict[str, Callable[..., Formula]] = {
    "aten.searchsorted.Tensor": _places,
    "aten.bucketize.Tensor": lambda x, boundaries, **options: _places(boundaries, x, **options),
    "aten.repeat_interleave.self_Tensor": _repeated,
    "aten.repeat_interleave.Tensor": _numbered,
}
