"""Integer operations that commute with wrapping, and so can undo it.

Each is computed on the mathematical values. The machine value is the result's low bits, or, where an
operand was widened after it wrapped, the same operation on the machine values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from formalera.domains.core.dtypes import DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.engine.refute.replay.arithmetic import machine_type
from formalera.engine.refute.replay.tiles import CLEAN, Array, Flaw, Taints, Tile, restricted, tainted, union


def magnitude(values: Array) -> int:
    if values.ndim == 0:
        return abs(int(values))
    return max(-int(values.min()), int(values.max()))


def ideal(tile: Tile) -> Array:
    return tile.values if tile.ideal is None else tile.ideal


def reach_of(operands: Sequence[Tile], bound: Callable[..., int], dtype: DType) -> int:
    """`bound` of the operands' magnitudes. They are measured only if what is known of them might not fit."""
    known = [magnitude(ideal(tile)) if tile.reach is None else tile.reach for tile in operands]
    reach = bound(*known)
    return reach if reach <= dtype.limits[1] else bound(*[magnitude(ideal(tile)) for tile in operands])


def apply(
    function: Callable[..., Array],
    operands: Sequence[Tile],
    reach: int,
    taints: Taints,
    dtype: DType,
    location: Location,
) -> Tile:
    """`function` of the operands. `reach` bounds the magnitude of its mathematical result and operands."""
    storage = machine_type(dtype)
    values = np.asarray(function(*[tile.values for tile in operands])).astype(storage, copy=False)
    if dtype.kind == "int" and reach <= dtype.limits[1] and all(tile.ideal is None for tile in operands):
        return Tile(values, taints, None, reach)
    wide = np.int64 if reach < 1 << 63 else object
    # The extra axis keeps numpy from unwrapping a Python integer and narrowing it again.
    exact = function(*[np.asarray(ideal(tile)).astype(wide)[..., None] for tile in operands])[..., 0]
    return compared(values, exact, taints, dtype, location)


def compared(values: Array, exact: Array, taints: Taints, dtype: DType, location: Location) -> Tile:
    """`values`, WRAPPED just where they differ from `exact`, by the first operation that made them."""
    differs = np.asarray(exact != values)
    earlier = restricted({t: lanes for t, lanes in taints.items() if t.flaw is Flaw.WRAPPED}, differs)
    others = {t: lanes for t, lanes in taints.items() if t.flaw is not Flaw.WRAPPED}
    if not differs.any():
        return Tile(values, others)
    fresh = differs & ~Tile(values, earlier).lanes(Flaw.WRAPPED)
    tile = Tile(
        values, union(others, earlier, tainted(fresh, Flaw.WRAPPED, f"an overflow of {dtype}", location)), exact
    )
    return Tile(values, tile.settled) if exact.dtype == object and magnitude(exact) > LIMITS.tracked_integer else tile


def constant(number: int, dtype: DType, location: Location) -> Tile:
    least, greatest = dtype.limits
    held = (number - least) % (greatest - least + 1) + least
    values = np.array(held, dtype=machine_type(dtype))
    return Tile(values) if held == number else compared(values, np.array(number, dtype=object), CLEAN, dtype, location)
