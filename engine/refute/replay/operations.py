"""The primitives that only compute: one function for each, from tiles to a tile.

A tile may have the axes of a batch in front of its own, so those are counted from the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from formalera.domains.core.dtypes import DType
from formalera.domains.core.primitives import Op, Primitive
from formalera.domains.core.tables import entry
from formalera.engine.refute.replay import ring
from formalera.engine.refute.replay.arithmetic import held_in
from formalera.engine.refute.replay.tiles import (
    CLEAN,
    Array,
    Flaw,
    Taints,
    Tile,
    compact,
    repeats,
    restricted,
    tainted,
    union,
)

Storage = np.dtype[Any]
OPERATIONS: dict[Primitive, Callable[..., Tile]] = {}  # (op, the numpy type of its result, *operands)
_implements = partial(entry, OPERATIONS)


def _settled(*tiles: Tile) -> Taints:
    return union(*[tile.settled for tile in tiles])


def _undefined(lanes: Array, cause: str, op: Op) -> Taints:
    return tainted(lanes, Flaw.UNDEFINED, cause, op.location)


def _batch(op: Op, tile: Tile, operand: int = 0) -> tuple[int, ...]:
    return tile.values.shape[: tile.values.ndim - len(op.operands[operand].shape)]


def from_end(op: Op, axis: int) -> int:
    return axis - len(op.operands[0].shape)


@_implements(Primitive.INDEX)
def _index(op: Op, storage: Storage) -> Tile:
    return Tile(np.arange(op.out.shape[0], dtype=storage), reach=op.out.shape[0])


@_implements(Primitive.BROADCAST)
def _broadcast(op: Op, storage: Storage, tile: Tile) -> Tile:
    return tile.fitted(op.out.shape)


@_implements(Primitive.RESHAPE)
def _reshape(op: Op, storage: Storage, tile: Tile) -> Tile:
    shape = _batch(op, tile) + op.out.shape
    return tile.moved(lambda part: part.reshape(shape))


@_implements(Primitive.PERMUTE)
def _permute(op: Op, storage: Storage, tile: Tile) -> Tile:
    order = (*range(len(_batch(op, tile))), *(from_end(op, axis) for axis in op.attribute))
    return tile.moved(lambda part: part.transpose(order))


@_implements(Primitive.GATHER)
def _gather(op: Op, storage: Storage, tile: Tile, index: Tile) -> Tile:
    batch, axis = np.broadcast_shapes(_batch(op, tile), _batch(op, index, 1)), from_end(op, op.attribute)
    tile, index = tile.spread(batch + op.operands[0].shape), index.spread(batch + op.operands[1].shape)
    outside = (index.values < 0) | (index.values >= tile.values.shape[axis])
    positions = np.where(outside, 0, index.values).astype(np.intp)
    taken = tile.moved(lambda part: np.take_along_axis(part, positions, axis))
    return taken._replace(taints=union(taken.taints, index.settled, _undefined(outside, "a gather out of range", op)))


# Each operation, and a bound on the magnitudes involved from those of its operands.
_RING: dict[Primitive, tuple[Callable[..., Array], Callable[..., int]]] = {
    Primitive.ADD: (np.add, lambda a, b: a + b),
    Primitive.SUBTRACT: (np.subtract, lambda a, b: a + b),
    Primitive.MULTIPLY: (np.multiply, lambda a, b: max(a * b, a, b)),
    Primitive.NEGATE: (np.negative, lambda a: a),
    Primitive.AND: (np.bitwise_and, lambda a, b: 2 * max(a, b)),
    Primitive.OR: (np.bitwise_or, lambda a, b: 2 * max(a, b)),
    Primitive.XOR: (np.bitwise_xor, lambda a, b: 2 * max(a, b)),
    Primitive.NOT: (np.invert, lambda a: a + 1),
}
_ABSORBING = {Primitive.AND: False, Primitive.OR: True}


@_implements(*_RING)
def _ring(op: Op, storage: Storage, *tiles: Tile) -> Tile:
    function, bound = _RING[op.primitive]
    dtype = op.out.dtype
    taints = union(*[tile.taints for tile in tiles])
    if not dtype.is_integer:
        if taints and op.primitive in _ABSORBING:
            for tile in tiles:
                decides = (tile.values == _ABSORBING[op.primitive]) & ~tile.lanes(*Flaw)
                taints = restricted(taints, ~decides)
        return Tile(function(*[tile.values if taints else compact(tile.values) for tile in tiles]), taints)
    if taints and op.primitive in (Primitive.MULTIPLY, Primitive.AND):
        for tile in tiles:  # A proper 0 absorbs an undefined integer.
            undefined = {taint: lanes for taint, lanes in taints.items() if taint.flaw is Flaw.UNDEFINED}
            kept = restricted(undefined, (tile.values != 0) | tile.lanes(*Flaw))
            taints = union({taint: lanes for taint, lanes in taints.items() if taint not in undefined}, kept)
    reach = ring.reach_of(tiles, bound, dtype)
    if op.primitive is Primitive.NOT and dtype.kind == "uint":
        greatest = dtype.limits[1]  # Flipping the bits of an unsigned number is no overflow.
        return ring.apply(lambda a: greatest - a, tiles, reach + greatest, taints, dtype, op.location)
    return ring.apply(function, tiles, reach, taints, dtype, op.location)


@_implements(Primitive.SHIFT_LEFT, Primitive.SHIFT_RIGHT)
def _shift(op: Op, storage: Storage, tile: Tile, count: Tile) -> Tile:
    dtype = op.out.dtype
    outside = (count.values < 0) | (count.values >= dtype.bits)
    bits = np.where(outside, 0, count.values).astype(storage)
    taints = union(count.settled, _undefined(outside, "a shift count outside the width", op))
    if op.primitive is Primitive.SHIFT_RIGHT:
        return Tile(np.right_shift(tile.values, bits), union(tile.settled, taints))
    reach = ring.magnitude(ring.ideal(tile)) << ring.magnitude(bits)
    return ring.apply(np.left_shift, (tile, Tile(bits)), reach, union(tile.taints, taints), dtype, op.location)


@_implements(Primitive.ABS)
def _absolute(op: Op, storage: Storage, tile: Tile) -> Tile:
    dtype = op.out.dtype
    if dtype.kind != "int":
        return Tile(np.abs(tile.values), tile.settled)
    return ring.apply(np.abs, (Tile(tile.values),), ring.magnitude(tile.values), tile.settled, dtype, op.location)


@_implements(Primitive.QUOTIENT, Primitive.REMAINDER)
def _divide_integers(op: Op, storage: Storage, a: Tile, b: Tile) -> Tile:
    by_zero = b.values == 0
    divisor = np.where(by_zero, 1, b.values).astype(storage)
    remainder = np.fmod(a.values, divisor)
    is_quotient = op.primitive is Primitive.QUOTIENT
    cause = f"a `{'//' if is_quotient else '%'}` with a negative operand"
    taints = union(
        _settled(a, b),
        _undefined(by_zero, "a division by zero", op),
        tainted((a.values < 0) | (b.values < 0), Flaw.NEGATIVE_DIVISION, cause, op.location),
    )
    return Tile((a.values - remainder) // divisor if is_quotient else remainder, taints)


_PLAIN: dict[Primitive, Callable[..., Array]] = {
    Primitive.DIVIDE: np.divide,
    Primitive.LESS: np.less,
    Primitive.LESS_EQUAL: np.less_equal,
    Primitive.EQUAL: np.equal,
}


@_implements(*_PLAIN)
def _plain(op: Op, storage: Storage, a: Tile, b: Tile) -> Tile:
    return Tile(_PLAIN[op.primitive](a.values, b.values), _settled(a, b))


@_implements(Primitive.MINIMUM, Primitive.MAXIMUM)
def _extreme(op: Op, storage: Storage, a: Tile, b: Tile) -> Tile:
    keeps_nan, drops_nan = (np.minimum, np.fmin) if op.primitive is Primitive.MINIMUM else (np.maximum, np.fmax)
    return Tile((keeps_nan if op.attribute else drops_nan)(a.values, b.values), _settled(a, b))


MATH: dict[str, Callable[[Array], Array]] = {
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "erf": lambda a: np.vectorize(math.erf, otypes=[a.dtype])(a),
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("tanh", "sin", "cos", "floor", "ceil", "rint")},
}


@_implements(Primitive.MATH)
def _math(op: Op, storage: Storage, tile: Tile) -> Tile:
    return Tile(MATH[op.attribute](tile.values), tile.taints)


@_implements(Primitive.SELECT)
def _select(op: Op, storage: Storage, condition: Tile, then: Tile, otherwise: Tile) -> Tile:
    return select(condition, then, otherwise)


def select(condition: Tile, then: Tile, otherwise: Tile) -> Tile:
    chosen = condition.values
    taints = union(
        condition.taints,
        restricted(then.taints, chosen) if then.taints else CLEAN,
        restricted(otherwise.taints, ~chosen) if otherwise.taints else CLEAN,
    )
    values = np.where(chosen, then.values, otherwise.values)
    if not any(taint.flaw is Flaw.WRAPPED for taint in taints):
        return Tile(values, taints)
    exact = [np.asarray(ring.ideal(arm)).astype(object) for arm in (then, otherwise)]
    return Tile(values, taints, np.where(chosen, exact[0], exact[1]))


@_implements(Primitive.CAST)
def _cast(op: Op, storage: Storage, tile: Tile) -> Tile:
    source, target = op.operands[0].dtype, op.out.dtype
    if source.is_integer and target.is_integer:
        if tile.ideal is None and np.can_cast(tile.values.dtype, storage):
            return Tile(tile.values.astype(storage), tile.taints, None, tile.reach)
        return ring.apply(lambda a: a, (tile,), ring.magnitude(ring.ideal(tile)), tile.taints, target, op.location)
    if source.is_float and target.is_integer:
        whole, fits = truncated(tile.values, target)
        cause = f"a cast of a float that {target} cannot hold"
        return Tile(whole.astype(storage), union(tile.taints, _undefined(~fits, cause, op)))
    return Tile(tile.values.astype(storage, copy=False), tile.settled)


def truncated(values: Array, dtype: DType) -> tuple[Array, Array]:
    """The integer parts of floats, or 0 where `dtype` cannot hold them; and where it can."""
    least, greatest = dtype.limits
    whole = np.trunc(values)
    fits = (whole >= float(least)) & (whole < float(greatest + 1))
    return np.where(fits, whole, 0), fits


_COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "max": np.fmax, "min": np.fmin}


@_implements(Primitive.FOLD, Primitive.SCAN)
def _fold(op: Op, storage: Storage, tile: Tile) -> Tile:
    kind, axis = op.attribute.kind, len(_batch(op, tile)) + op.attribute.axis

    def along(combiner: np.ufunc, part: Array) -> Array:
        if op.primitive is Primitive.FOLD:
            # The order in which numpy adds goes by the strides.
            return np.asarray(combiner.reduce(np.ascontiguousarray(part), axis=axis, dtype=part.dtype))
        if op.attribute.reverse:
            return np.flip(combiner.accumulate(np.flip(part, axis), axis=axis, dtype=part.dtype), axis)
        return combiner.accumulate(part, axis=axis, dtype=part.dtype)

    dtype = op.out.dtype
    in_ring = kind == "sum" and dtype.is_integer
    taints = {t: along(np.logical_or, lanes) for t, lanes in (tile.taints if in_ring else tile.settled).items()}
    if not in_ring:
        return Tile(along(_COMBINERS[kind], tile.values), taints)
    reach = ring.magnitude(ring.ideal(tile)) * tile.values.shape[axis]
    return ring.apply(lambda part: along(np.add, part), (tile,), reach, taints, dtype, op.location)


def narrow_sum(op: Op, tile: Tile) -> Tile:
    """A sum or its prefixes, with every addition rounded. They form a balanced tree, the order that loses least."""
    axis, reverse = from_end(op, op.attribute.axis), op.primitive is Primitive.SCAN and op.attribute.reverse
    dtype, order = op.out.dtype, slice(None, None, -1 if reverse else 1)
    values, step = np.moveaxis(tile.values, axis, 0)[order], 1
    while step < len(values):
        if op.primitive is Primitive.FOLD:
            values = held_in(dtype, values[::2] + values[1::2])
        else:
            values, step = np.concatenate([values[:step], held_in(dtype, values[step:] + values[:-step])]), 2 * step
    values = np.asarray(values[0]) if op.primitive is Primitive.FOLD else np.moveaxis(values[order], 0, axis)
    return _fold(op, values.dtype, tile)._replace(values=values)


@_implements(Primitive.DOT)
def _dot(op: Op, storage: Storage, a: Tile, b: Tile) -> Tile:
    """Of floats. A taint spreads along its row or its column."""
    rows = {taint: np.asarray(lanes.any(-1, keepdims=True)) for taint, lanes in a.taints.items()}
    columns = {taint: np.asarray(lanes.any(-2, keepdims=True)) for taint, lanes in b.taints.items()}
    if rows or columns:
        return Tile(a.values @ b.values, union(rows, columns))
    left = a.values[..., :1, :] if repeats(a.values, -2) else a.values
    return Tile(left @ (b.values[..., :1] if repeats(b.values, -1) else b.values))


@_implements(Primitive.OPAQUE)
def _opaque(op: Op, storage: Storage, *tiles: Tile) -> Tile:
    return unmodelled(storage, str(op.attribute), op)


def unmodelled(storage: Storage, what: str, op: Op) -> Tile:
    return Tile(np.zeros((), storage), tainted(np.array(True), Flaw.UNMODELLED, what, op.location))
