"""Memory as layers: the cells at some offsets, after a sequence of writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from formalera.domains.core.dtypes import DType
from formalera.domains.core.primitives import Location
from formalera.engine.refute.replay.device import add_in_turn
from formalera.engine.refute.replay.tiles import Array, Flaw, Taint, Tile

_ATOMICS: dict[str, np.ufunc] = {
    "sum": np.add,
    "max": np.fmax,
    "min": np.fmin,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
UNINITIALISED = "uninitialised memory"


@dataclass(frozen=True, eq=False)
class Write:
    """The lanes of a write that land on elements, flattened."""

    offsets: Array
    least: int
    greatest: int
    tile: Tile
    atomic: str | None  # How it combines with the old value. A store replaces it.
    location: Location
    rounding: DType | None = None  # What each atomic addition is rounded to.

    @staticmethod
    def of(offsets: Array, tile: Tile, atomic: str | None, location: Location) -> Write:
        # An integer in memory is just its bits: how it was computed no longer matters.
        taints = {t: lanes for t, lanes in tile.taints.items() if t.flaw in (Flaw.UNDEFINED, Flaw.UNMODELLED)}
        return Write(offsets, int(offsets.min()), int(offsets.max()), Tile(tile.values, taints), atomic, location)

    @cached_property
    def _ordered(self) -> tuple[Array, Array]:
        lanes = np.argsort(self.offsets, kind="stable")
        return self.offsets[lanes], lanes

    def last_lanes(self, offsets: Array) -> tuple[Array, Array]:
        """Which of the offsets it writes, and the last lane that writes each of those."""
        ordered, lanes = self._ordered
        at = np.searchsorted(ordered, offsets, side="right") - 1
        found = ordered[at] == offsets
        return found, lanes[at[found]]

    def hits(self, offsets: Array) -> tuple[Array, Array]:
        """Positions in `offsets`, which ascend, and the lanes that write them."""
        start, stop = np.searchsorted(offsets, (self.least, self.greatest + 1))
        if self.atomic is None and stop - start < len(self.offsets):
            found, lanes = self.last_lanes(offsets[start:stop])
            return start + np.flatnonzero(found), lanes
        positions = np.minimum(np.searchsorted(offsets, self.offsets), len(offsets) - 1)
        lanes = offsets[positions] == self.offsets
        return positions[lanes], lanes


class CellRange(NamedTuple):
    """Some cells, in one dimension."""

    tile: Tile
    writers: Array | None = None  # The Location of the last write to each, or None.

    def at(self, positions: Array) -> CellRange:
        return CellRange(
            self.tile.moved(lambda part: part[positions]), None if self.writers is None else self.writers[positions]
        )


def overlay(
    offsets: Array, writes: Iterable[Write], below: Callable[[Array], CellRange], storage: np.dtype[Any]
) -> CellRange:
    """The cells at `offsets` after `writes`. `below` is asked only for those that no store replaces."""
    if not (writes := [*writes]):
        return below(offsets)
    least, greatest = int(offsets.min()), int(offsets.max())
    near = [write for write in writes if write.least <= greatest and least <= write.greatest]
    if not near:
        return below(offsets)
    if not (offsets[1:] > offsets[:-1]).all():
        distinct, positions = np.unique(offsets, return_inverse=True)
        return overlay(distinct, near, below, storage).at(positions)
    if (last := near[-1]).atomic is None and np.array_equal(last.offsets, offsets):
        return CellRange(last.tile, np.broadcast_to(np.array(last.location), offsets.shape))

    hits, exposed = [], np.ones(len(offsets), dtype=bool)
    for write in near:
        positions, lanes = write.hits(offsets)
        if len(positions):
            hits.append((write, positions, write.tile.moved(lambda part: part[lanes])))  # noqa: B023
        if write.atomic is None:
            exposed[positions] = False

    cells = _Accumulator(len(offsets), storage)
    if exposed.any():
        old = below(offsets[exposed])
        cells.put(np.flatnonzero(exposed), old.tile, None, old.writers)
    for write, positions, tile in hits:
        cells.put(positions, tile, write.atomic, write.location, write.rounding)
    return CellRange(Tile(cells.values, {t: lanes for t, lanes in cells.taints.items() if lanes.any()}), cells.writers)


class _Accumulator:
    def __init__(self, count: int, storage: np.dtype[Any]) -> None:
        self.values = np.zeros(count, storage)
        self.taints: dict[Taint, Array] = {}
        self.writers = np.empty(count, dtype=object)

    def put(self, positions: Array, tile: Tile, atomic: str | None, writer: Any, rounding: DType | None = None) -> None:
        self.writers[positions] = writer
        if atomic is None:
            self.values[positions] = tile.values
            for lanes in self.taints.values():
                lanes[positions] = False
        elif rounding:
            add_in_turn(rounding, self.values, positions, tile.values)
        elif atomic in _ATOMICS:
            _ATOMICS[atomic].at(self.values, positions, tile.values)
        else:
            self._mark(Taint(Flaw.UNMODELLED, f"an atomic {atomic}", writer), positions)
        for taint, lanes in tile.taints.items():
            self._mark(taint, positions[lanes])

    def _mark(self, taint: Taint, positions: Array) -> None:
        self.taints.setdefault(taint, np.zeros(len(self.values), dtype=bool))[positions] = True
