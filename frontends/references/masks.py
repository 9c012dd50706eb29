"""`x[mask]`, `y[mask] = v` and `nonzero`: tensors with a row for each true element of a mask.

The i-th true element lies at `position[i]`, which has no formula worth proving things about. It needs none once the
rows are put back where they came from, or are reduced: a sum over the rows is a sum over the true elements.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from formalera.domains.core.dtypes import BOOL, I64
from formalera.domains.normal.reductions.reindex import Reduction, without_pinned
from formalera.domains.polyhedra.inverses import without_located
from formalera.domains.terms import (
    ONE,
    ZERO,
    Sort,
    Term,
    TermOp,
    all_of,
    equal,
    integers,
    reals,
    select,
    substitute,
    var,
    within_box,
)
from formalera.domains.terms import core as terms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import multiply_out
from formalera.domains.theories.distinct import is_distinct
from formalera.frontends.pytorch.aten import lookups, pointwise
from formalera.frontends.pytorch.aten.arrays import Formula, Index, NoFormula, as_array, indices_for, require, tabulate
from formalera.frontends.references.contents import item_for
from formalera.frontends.standins.sizes.guards import active_guards
from formalera.frontends.standins.sizes.symbolic import holds

_POSITION = "@position"
_ROW = var("@row")
ORDER_MATTERS = "a result that depends on the order of the elements that a mask selects is not modelled"


def has_positions(term: Term) -> bool:
    return any(read.name.startswith(_POSITION) for read in terms.subterms(term, TermOp.READ))


@dataclass(frozen=True, slots=True)
class _Selection:
    mask: Formula
    count: Term
    name: str

    def position(self, row: Term) -> list[Term]:
        reads = (reals.read(f"{self.name}.{d}", [row], Sort.INT) for d in range(self.mask.rank))
        sizes = map(active_guards().meant, self.mask.sizes)
        return [integers.within(read, 0, size - 1) for read, size in zip(reads, sizes, strict=True)]

    @property
    def indices(self) -> list[Formula]:
        return [Formula((self.count,), I64, place) for place in self.position(*indices_for(1))]

    def placed(self, term: Term, row: Term, at: Index) -> Term:
        """`term`, of the row whose position is `at`. Both get names that no inner reduction can capture."""
        spots, term = [var(f"@spot{d}") for d in range(len(at))], substitute(term, {row: _ROW})
        places = {place.args[0]: spot for place, spot in zip(self.position(_ROW), spots, strict=True)}
        term = terms.rewritten(term, TermOp.BOUNDED, lambda bounded: places.get(bounded.args[0], bounded))
        return substitute(term, {_ROW: row, **dict(zip(spots, at, strict=True))})

    def over_elements(self, reduction: Term) -> Term:
        """The same reduction, if it is over all the rows and asks of each only where it lies."""
        variables, where, body = terms.unbind(reduction)
        for row in variables:
            bounds = conjuncts(within_box([row], [self.count]))
            if not set(bounds) <= set(conjuncts(where)):
                continue
            at = terms.fresh(self.mask.rank, reduction.free.union(variables, self.mask.element.free))
            rest = self.placed(all_of(part for part in conjuncts(where) if part not in bounds), row, at)
            body_there, chosen = self.placed(body, row, at), self.mask[at]
            if row in rest.free | body_there.free:
                continue
            rest &= within_box(at, self.mask.sizes)
            if TermOp.COMPARE in chosen.ops:  # The set of a reduction is made of integers.
                body_there = select(chosen, body_there, _NEUTRAL[reduction.op])
            r = Reduction((*(v for v in variables if v is not row), *at), rest, body_there)
            r = without_pinned(r if TermOp.COMPARE in chosen.ops else r._replace(where=rest & chosen))
            if (only := _only_point(r)) is not None and (
                reduction.op is TermOp.SUM_OVER or only.body.sort is Sort.REAL
            ):
                return select(only.where, only.body, _NEUTRAL[reduction.op])
            if reduction.op is TermOp.SUM_OVER:
                return reals.total(*r, reduction.sort)
            if r.variables and r.body.sort is reduction.sort:
                return self.over_elements(terms.rebind(reduction, *r))
        return reduction


def _only_point(r: Reduction) -> Reduction | None:
    """The reduction with no variables, if it asks where a tensor of distinct elements has some value."""
    if not (r.variables and any(map(is_distinct, terms.subterms(r.where, TermOp.BOUNDED)))):
        return None
    guards = active_guards()
    assert guards.path is not None
    facts, where = guards.path.facts, guards.meant(r.where)
    plain = all_of(part for part in conjuncts(where) if TermOp.SELECT not in part.ops)
    where = plain & all_of(map(facts.assume(plain).simplify, conjuncts(where)))
    only = Reduction(*without_located(facts, r.variables, where, r.body))
    return None if only.variables else only


_NEUTRAL = {TermOp.SUM_OVER: ZERO, TermOp.MAX_OVER: reals.MINUS_INFINITY, TermOp.PRODUCT_OVER: ONE}


class Masks:
    def __init__(self) -> None:
        self._selections: dict[tuple[Term, ...], _Selection] = {}

    def _of(self, mask: Formula) -> _Selection:
        if not mask.rank:
            raise NoFormula("with a mask of no dimensions")
        if (key := (mask.element, *mask.sizes)) not in self._selections:
            total = mask.to(I64).sum(range(mask.rank), keep=False).element
            count = item_for(active_guards().meant(integers.within(total, 0, multiply_out(mask.sizes))))
            self._selections[key] = _Selection(mask, count, f"{_POSITION}{len(self._selections)}")
        return self._selections[key]

    def nonzero(self, x: Formula) -> Formula:
        found = self._of(x.to(BOOL))

        def element(at: Index) -> Term:
            *others, last = enumerate(found.position(at[0]))
            return reduce(lambda rest, place: select(equal(at[1], place[0]), place[1], rest), others, last[1])

        return tabulate([found.count, terms.const(x.rank)], I64, element)

    def _as_positions(self, x: Formula, indices: Sequence[Formula | None]) -> list[Formula | None]:
        spelt: list[Formula | None] = []
        for index in indices:
            if index is None or index.dtype != BOOL:
                spelt.append(index)
                continue
            own = x.sizes[len(spelt) : len(spelt) + index.rank]
            require(all_of(map(equal, own, index.sizes)), "the shape of the mask is not that of the tensor")
            spelt += self._of(index).indices
        return spelt

    def result_of(self, name: str, given: Mapping[str, Any]) -> Formula | None:
        """Of an operator that indexes by a mask, or by its positions. None for any other."""
        if name not in ("index", "index_put", "_index_put_impl"):
            return None
        x, indices = given["self"], given["indices"]
        is_fill = name != "index" and len(indices) == 1 and indices[0].dtype == BOOL and not given["values"].rank
        if is_fill or not any(i is not None and (i.dtype == BOOL or has_positions(i.element)) for i in indices):
            return None
        indices = self._as_positions(x, indices)
        if name == "index":
            return _simplified(lookups.indexed(x, indices))
        values, adding = as_array(given["values"], x.dtype), given.get("accumulate", False)
        return self._put_back(x, indices, values, adding) or lookups.put_at(x, indices, values, adding)

    def _put_back(self, x: Formula, indices: Sequence[Formula | None], values: Formula, adding: bool) -> Formula | None:
        """If the indices are the positions of a mask with the shape of those dimensions."""
        axes = [d for d, index in enumerate(indices) if index is not None]
        elements = [(index.sizes, index.element) for index in indices if index is not None]
        same = (s for s in self._selections.values() if [(i.sizes, i.element) for i in s.indices] == elements)
        found = next(same, None)
        if not found or not holds(all_of(map(equal, found.mask.sizes, (x.sizes[d] for d in axes)))):
            return None
        start = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        others = [d for d in range(x.rank) if d not in axes]
        sizes = [x.sizes[d] for d in others]
        rows = _simplified(values.spread([*sizes[:start], found.count, *sizes[start:]]))

        def element(at: Index) -> Term:
            rest = [at[d] for d in others]
            return found.placed(rows[[*rest[:start], _ROW, *rest[start:]]], _ROW, [at[d] for d in axes])

        if _ROW in (new := tabulate(x.sizes, x.dtype, element)).element.free:
            raise NoFormula("of rows that were not selected by the same mask")
        chosen = tabulate(x.sizes, BOOL, lambda at: found.mask[[at[d] for d in axes]])
        return replace(
            x, element=select(chosen.element, (pointwise.add(x, new, 1) if adding else new).element, x.element)
        )

    def settled(self, result: Any) -> Any:
        """With each reduction over selected rows as one over the mask."""
        if not (self._selections and isinstance(result, Formula) and result.element.height):
            return tuple(map(self.settled, result)) if self._selections and isinstance(result, tuple) else result
        element = result.element
        for found in self._selections.values():
            for op in _NEUTRAL if found.count in element.free else ():
                element = terms.rewritten(element, op, found.over_elements)
        return replace(result, element=element)


def _simplified(x: Formula) -> Formula:
    """A position needs no test of its range."""
    guards = active_guards()
    assert guards.path is not None
    inside = guards.path.facts.assume(guards.meant(within_box(indices_for(x.rank), x.sizes)))
    return replace(x, element=inside.simplify(guards.meant(x.element)))
