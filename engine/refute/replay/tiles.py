"""Concrete values, and the taints that their lanes carry."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formalera.domains.core.primitives import Location

Array = NDArray[Any]
_LARGE = 1 << 12  # Lanes.


class Flaw(Enum):
    UNDEFINED = auto()
    UNMODELLED = auto()  # The lane holds a stand-in, so no other taint on it can be trusted.
    WRAPPED = auto()  # It differs from its mathematical value, but ring operations may bring it back.
    OVERFLOWED = auto()  # A wrapped value went through some other operation.
    NEGATIVE_DIVISION = auto()


class Taint(NamedTuple):
    flaw: Flaw
    cause: str  # A noun phrase, such as "a division by zero".
    location: Location | None


Taints = Mapping[Taint, Array]  # The lanes that have each taint.
CLEAN: Taints = MappingProxyType({})


class Tile(NamedTuple):
    values: Array
    taints: Taints = CLEAN
    ideal: Array | None = None  # The mathematical values, if a lane is WRAPPED.
    reach: int | None = None  # For integers: no mathematical value is further from 0, if that is known already.

    def moved(self, move: Callable[[Array], Array]) -> Tile:
        """The tile with its lanes rearranged. Each taint must have the shape of the values."""
        taints = {taint: move(lanes) for taint, lanes in self.taints.items()} if self.taints else CLEAN
        return Tile(move(self.values), taints, None if self.ideal is None else move(self.ideal), self.reach)

    def spread(self, shape: tuple[int, ...]) -> Tile:
        """The tile with its values and taints all broadcast to `shape`."""
        if not self.taints and self.values.shape == shape:
            return self
        return self.moved(lambda part: part if part.shape == shape else np.broadcast_to(part, shape))

    def fitted(self, shape: tuple[int, ...]) -> Tile:
        """As a register of this shape holds it. The axes of a batch stay in front."""
        extra = self.values.ndim - len(shape)
        return self.spread(self.values.shape[:extra] + shape if extra > 0 else shape)

    def lanes(self, *flaws: Flaw) -> Array:
        """Which lanes have one of these flaws."""
        found = np.zeros(self.values.shape, dtype=bool)
        for taint, lanes in self.taints.items():
            if taint.flaw in flaws:
                found |= lanes
        return found

    def taint_at(self, lane: tuple[int, ...], *flaws: Flaw) -> Taint | None:
        return next((t for t, lanes in self.taints.items() if t.flaw in flaws and lanes[lane]), None)

    @property
    def settled(self) -> Taints:
        """The taints as an operation outside the ring sees them: a wrap can no longer be undone."""
        if self.ideal is None:
            return self.taints
        return union(
            *(
                {taint._replace(flaw=Flaw.OVERFLOWED) if taint.flaw is Flaw.WRAPPED else taint: lanes}
                for taint, lanes in self.taints.items()
            )
        )


def together(*tiles: Tile) -> list[Tile]:
    """Broadcast to one shape."""
    shapes = {tile.values.shape for tile in tiles}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return [tile.spread(shape) for tile in tiles]


def union(*parts: Taints) -> Taints:
    merged = CLEAN
    for part in parts:
        if part and merged:
            merged = {**merged, **{t: merged[t] | lanes if t in merged else lanes for t, lanes in part.items()}}
        elif part:
            merged = part
    return merged


def tainted(lanes: Array, flaw: Flaw, cause: str, location: Location | None) -> Taints:
    return {Taint(flaw, cause, location): lanes} if lanes.any() else CLEAN


def restricted(taints: Taints, keep: Array) -> Taints:
    """The taints on the lanes `keep` alone."""
    return {taint: kept for taint, lanes in taints.items() if (kept := lanes & keep).any()}


def compact(values: Array) -> Array:
    """With one lane along each axis that was broadcast. It broadcasts back."""
    if values.size < _LARGE or all(values.strides):
        return values
    return values[tuple(slice(None if stride else 1) for stride in values.strides)]


def repeats(values: Array, axis: int) -> bool:
    """Whether it is the same all along the axis, as tiles of an input whose rows repeat are."""
    values = np.moveaxis(compact(values), axis, 0)
    return bool(values[0].flat[0] == values[-1].flat[0] and (values == values[0]).all())


def first_lane(lanes: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(lanes.argmax(), lanes.shape)))
