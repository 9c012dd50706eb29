"""Builtins that make tiles and move their elements."""

from __future__ import annotations

import math
from collections.abc import Callable

from formalera.domains.core.dtypes import I32, DType
from formalera.domains.core.primitives import Primitive, Register
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.lowering.builtins.table import builtin
from formalera.engine.lowering.emit import operators
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.promotion import checked_axis, checked_shape, common_shape
from formalera.engine.lowering.emit.values import Pointer, Shape, TileType, Unsettled, Value, describe, mismatch


def tensor(value: Value) -> Register:
    """For an argument that Triton does not convert from a constexpr."""
    if not isinstance(value, Register):
        raise mismatch("a runtime tile", value)
    return value


def dtype_argument(value: Value) -> DType:
    dtype = value.element if isinstance(value, TileType) else value
    if not isinstance(dtype, DType):
        raise Unsupported(f"{describe(value)} is not modelled as a dtype")
    return dtype


def shape_of(value: Value) -> Shape:
    return value.offset.shape if isinstance(value, Pointer) else tensor(value).shape


def rearrange(value: Value, move: Callable[[Register], Register]) -> Value:
    """Moves the lanes of a tile of numbers or of pointers."""
    if isinstance(value, Pointer):
        return Pointer(value.pointee, value.element, move(value.offset))
    return move(tensor(value))


def _listed(items: tuple[Value, ...]) -> Value:
    """`f(x, (2, 4))` and `f(x, 2, 4)` are the same call."""
    return items[0] if len(items) == 1 and isinstance(items[0], tuple) else items


def _grid_axis(b: Builder, axis: Value) -> int:
    number = b.integer(axis)
    if number not in (0, 1, 2):
        raise Invalid(f"a grid's axis is 0, 1 or 2, got {number}")
    return number


@builtin("tl.program_id")
def program_id(b: Builder, axis: Value) -> Value:
    return b.emit(Primitive.PROGRAM, I32, (), (), _grid_axis(b, axis))


@builtin("tl.num_programs")
def num_programs(b: Builder, axis: Value) -> Value:
    return b.emit(Primitive.SCALAR, I32, (), (), b.grid[_grid_axis(b, axis)])


@builtin("tl.arange")
def arange(b: Builder, start: Value, end: Value) -> Value:
    first, stop = b.integer(start), b.integer(end)
    if not 0 <= first < stop <= I32.limits[1]:
        raise Invalid(f"`tl.arange` needs 0 <= start < end < 2**31, got {first} and {stop}")
    index = b.lanes(checked_shape((stop - first,)), 0)
    return b.map(Primitive.ADD, index, b.number(first, I32)) if first else index


@builtin("tl.full")
def full(b: Builder, shape: Value, value: Value, dtype: Value) -> Value:
    dtype = dtype_argument(dtype)
    if isinstance(value, Unsettled) and dtype.bits < value.register.dtype.bits and not dtype.is_float:
        raise value.split()
    scalar = operators.convert(b, value, dtype)
    if scalar.shape:
        raise mismatch("a scalar to fill a tile with", scalar)
    return b.broadcast(scalar, b.shape(shape))


@builtin("tl.zeros")
def zeros(b: Builder, shape: Value, dtype: Value) -> Value:
    return full(b, shape, 0, dtype)


@builtin("tl.zeros_like")
def zeros_like(b: Builder, input: Value) -> Value:
    return full(b, tensor(input).shape, 0, input.dtype)


@builtin("tl.to_tensor")
def to_tensor(b: Builder, x: Value) -> Value:
    return x if isinstance(x, Pointer) else b.tile(x)


@builtin("tl.broadcast_to", method=True)
def broadcast_to(b: Builder, input: Value, *shape: Value) -> Value:
    target = b.shape(_listed(shape))
    if len(shape_of(input)) not in (0, len(target)):
        raise Invalid(f"`tl.broadcast_to` keeps the rank, but is to take {describe(input)} to {list(target)}")
    return rearrange(input, lambda tile: b.broadcast(tile, target))


@builtin("tl.broadcast")
def broadcast(b: Builder, input: Value, other: Value) -> Value:
    shape = common_shape(shape_of(input), shape_of(other))
    return tuple(rearrange(value, lambda tile: b.broadcast(tile, shape)) for value in (input, other))


@builtin("tl.expand_dims", method=True)
def expand_dims(b: Builder, input: Value, axis: Value) -> Value:
    input = to_tensor(b, input)
    shape, added = list(shape_of(input)), b.integers(_listed((axis,)))
    axes = {checked_axis(axis, len(shape) + len(added)) for axis in added}
    if len(axes) != len(added):
        raise Invalid(f"`tl.expand_dims` is given an axis twice in {list(added)}")
    for position in sorted(axes):
        shape.insert(position, 1)
    return reshape(b, input, tuple(shape))


@builtin("tl.unsqueeze")
def unsqueeze(b: Builder, x: Value, dim: Value) -> Value:
    return expand_dims(b, x, b.integer(dim))


@builtin("tl.squeeze")
def squeeze(b: Builder, x: Value, dim: Value) -> Value:
    shape = shape_of(x)
    axis = checked_axis(b.integer(dim), len(shape))
    return reshape(b, x, shape[:axis] + shape[axis + 1 :])


@builtin("tl.reshape", method=True)
def reshape(b: Builder, input: Value, *shape: Value, can_reorder: Value = False) -> Value:
    target = b.shape(_listed(shape))

    def move(tile: Register) -> Register:
        result = b.reshape(tile, target)
        return b.opaque("a reshape that may reorder", tile.dtype, result) if b.flag(can_reorder) else result

    return rearrange(input, move)


@builtin("tl.view", method=True)
def view(b: Builder, input: Value, *shape: Value) -> Value:
    return reshape(b, input, *shape, can_reorder=True)


@builtin("tl.ravel", method=True)
def ravel(b: Builder, x: Value, can_reorder: Value = False) -> Value:
    return reshape(b, x, math.prod(shape_of(x)), can_reorder=can_reorder)


@builtin("tl.item", method=True)
def item(b: Builder, input: Value) -> Value:
    return reshape(b, input, ())


@builtin("tl.permute", method=True)
def permute(b: Builder, input: Value, *dims: Value) -> Value:
    shape, order = shape_of(input), b.integers(_listed(dims))
    if sorted(order) != list(range(len(shape))):
        raise Invalid(f"{list(order)} is not an order of the axes of {describe(input)}")
    permuted = tuple(shape[axis] for axis in order)
    return rearrange(input, lambda tile: b.emit(Primitive.PERMUTE, tile.dtype, permuted, (tile,), order))


@builtin("tl.trans", method=True)
def trans(b: Builder, input: Value, *dims: Value) -> Value:
    rank = len(shape_of(input))
    return permute(b, input, _listed(dims) or (*range(rank - 2), rank - 1, rank - 2))


@builtin("tl.gather", method=True)
def gather(b: Builder, src: Value, index: Value, axis: Value) -> Value:
    shape, wanted = tensor(src).shape, tensor(index).shape
    axis = checked_axis(b.integer(axis), len(shape))
    others_match = len(shape) == len(wanted) and all(m == wanted[d] for d, m in enumerate(shape) if d != axis)
    if not (others_match and index.dtype.is_integer):
        raise Invalid(f"cannot gather from {describe(src)} at {describe(index)} along axis {axis}")
    return b.gather(src, index, axis)


@builtin("tl.flip", method=True)
def flip(b: Builder, x: Value, dim: Value = None) -> Value:
    shape = tensor(x).shape
    axis = checked_axis(-1 if dim is None else b.integer(dim), len(shape))
    return b.gather(x, b.map(Primitive.SUBTRACT, b.number(shape[axis] - 1, I32), b.lanes(shape, axis)), axis)


def _stack(b: Builder, first: Value, second: Value, axis: int) -> Register:
    """Two tiles along a new axis."""
    if isinstance(first, Pointer):
        raise Unsupported("joining tiles of pointers is not modelled")
    if tensor(first).dtype != tensor(second).dtype:
        raise Invalid(f"cannot join {describe(first)} and {describe(second)}")
    shape = common_shape(first.shape, second.shape)
    axis = checked_axis(axis, len(shape) + 1)
    halves = [b.reshape(b.broadcast(tile, shape), (*shape[:axis], 1, *shape[axis:])) for tile in (first, second)]
    is_first = b.map(Primitive.EQUAL, b.lanes((*shape[:axis], 2, *shape[axis:]), axis), b.number(0, I32))
    return b.map(Primitive.SELECT, is_first, *halves)


@builtin("tl.join")
def join(builder: Builder, /, a: Value, b: Value) -> Value:
    return _stack(builder, a, b, -1)


@builtin("tl.interleave")
def interleave(builder: Builder, /, a: Value, b: Value) -> Value:
    pairs = _stack(builder, a, b, -1)
    return builder.reshape(pairs, (*pairs.shape[:-2], math.prod(pairs.shape[-2:])))


@builtin("tl.cat")
def cat(b: Builder, input: Value, other: Value, can_reorder: Value = False, dim: Value = 0) -> Value:
    shape, reorders = shape_of(input), b.flag(can_reorder)
    if not (reorders or b.rules.ordered_cat):
        raise Invalid("in this release of Triton, `tl.cat` needs `can_reorder=True`")
    if shape != shape_of(other) or (reorders and len(shape) != 1):
        raise Invalid(f"cannot concatenate {describe(input)} and {describe(other)}")
    axis = checked_axis(b.integer(dim), len(shape))
    doubled = (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])
    return reshape(b, _stack(b, input, other, axis), doubled, can_reorder=reorders)


@builtin("tl.split", method=True)
def split(b: Builder, a: Value) -> Value:
    shape = shape_of(a)
    if shape[-1:] != (2,):
        raise Invalid(f"`tl.split` needs a last dimension of 2, got {describe(a)}")

    def half(position: int) -> Value:
        index = b.broadcast(b.number(position, I32), (*shape[:-1], 1))
        return rearrange(a, lambda tile: b.reshape(b.gather(tile, index, len(shape) - 1), shape[:-1]))

    return half(0), half(1)
