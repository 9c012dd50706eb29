"""Reads through many stores to one buffer as a search tree, so that n stores nest log n deep and not n."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, ZERO, Term, select, substitute
from formalera.domains.terms.core import moved
from formalera.engine.interpret.overlaps import OFFSET, Footprint, best_key, clusters
from formalera.engine.ir.signature import Buffer


class StoredLayer(NamedTuple):
    """All over the buffer's generic element."""

    facts: Facts
    footprint: Footprint
    where: Term
    value: Term


_gist = lru_cache(maxsize=1 << 12)(Facts.gist)


def through(stores: Sequence[StoredLayer], tensor: Buffer, old: Term, names: dict[Term, Term]) -> Term:
    """An element after the stores, which are oldest first. `names` gives its indices, by the generic ones."""
    element, offset = [*names], ZERO
    for dim in tensor.order:
        offset = offset * tensor.extents[dim] + element[dim]

    def within(cell: Term, stores: Sequence[StoredLayer]) -> Term:
        """The stores are all those that may write an element of the cell."""
        prints = [store.footprint for store in stores]
        key = best_key(prints) if len(stores) > 1 else None
        if key is None or len(groups := clusters(prints, key)) == 1:
            value = old
            for store in stores:
                where = store.where if cell is TRUE else _gist(store.facts.assume(cell), store.where)
                value = select(substitute(where, names), moved(store.value, names), value)
            return value
        digit = substitute(key, {OFFSET: offset})
        starts = [TRUE, *(digit >= int(least) for least, _ in groups[1:]), FALSE]

        def among(first: int, stop: int) -> Term:
            if stop - first == 1:
                return within(cell & starts[first] & ~starts[stop], [stores[n] for n in groups[first][1]])
            middle = (first + stop) // 2
            is_high = substitute(starts[middle], names)
            if is_high is TRUE or is_high is FALSE:
                return among(middle, stop) if is_high is TRUE else among(first, middle)
            return select(is_high, among(middle, stop), among(first, middle))

        return among(0, len(groups))

    return within(TRUE, [store for store in stores if not any(span.is_empty for span in store.footprint.values())])
