"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from formalera.domains.core.dtypes import BOOL, F32, I32, U32, DType
from formalera.domains.core.primitives import (
    Block,
    CombineAttribute,
    Combiner,
    FoldAttribute,
    Op,
    Primitive,
    Register,
    ScanAttribute,
    Statement,
)
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Function
from formalera.engine.lowering.builtins.elementwise import fdiv, math_function
from formalera.engine.lowering.builtins.shapes import dtype_argument, tensor
from formalera.engine.lowering.builtins.table import builtin
from formalera.engine.lowering.emit import operators
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.promotion import checked_axis, is_signed
from formalera.engine.lowering.emit.values import Shape, Value, as_tuple, describe, mismatch, require_alike

Tiles = tuple[Register, ...]
_KINDS = {Primitive.ADD: "sum", Primitive.MAXIMUM: "max", Primitive.MINIMUM: "min"}


def _axis(b: Builder, tile: Register, axis: Value) -> int:
    return checked_axis(b.integer(axis), len(tile.shape))


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _fold(b: Builder, kind: str, tile: Register, axis: int) -> Register:
    if tile.dtype == BOOL:
        if kind == "sum":
            raise Unsupported("a sum in one bit is not modelled")
        return b.cast(_fold(b, kind, b.cast(tile, I32), axis), BOOL)
    return b.emit(Primitive.FOLD, tile.dtype, _without(tile.shape, axis), (tile,), FoldAttribute(kind, axis))


def _along(
    b: Builder, tile: Register, axis: Value, keep_dims: Value, drop: Callable[[Register, int], Register]
) -> Value:
    """Drops one axis, or with None each in turn, which spares the domains a flattened index."""
    axes = range(len(tile.shape)) if axis is None else [_axis(b, tile, axis)]
    result = tile
    for position in reversed(axes):
        result = drop(result, position)
    kept = tuple(1 if d in axes else size for d, size in enumerate(tile.shape))
    return b.reshape(result, kept) if b.flag(keep_dims) else result


def _accumulator(tile: Register, dtype: Value) -> DType:
    if dtype is not None:
        return dtype_argument(dtype)
    if tile.dtype.is_float or tile.dtype.bits >= 32:
        return tile.dtype
    return I32 if is_signed(tile.dtype) else U32


@builtin("tl.sum", method=True)
def total(b: Builder, input: Value, axis: Value = None, keep_dims: Value = False, dtype: Value = None) -> Value:
    tile = b.cast(tensor(input), _accumulator(input, dtype))
    return _along(b, tile, axis, keep_dims, partial(_fold, b, "sum"))


def _extreme(
    kind: str,
    b: Builder,
    input: Value,
    axis: Value = None,
    return_indices: Value = False,
    return_indices_tie_break_left: Value = True,
    keep_dims: Value = False,
) -> Value:
    tile = operators.widen_bf16(b, tensor(input))
    if not b.flag(return_indices):
        if tile.dtype.bits < 32:
            tile = b.cast(tile, F32 if tile.dtype.is_float else I32)
        return _along(b, tile, axis, keep_dims, partial(_fold, b, kind))
    axis = _axis(b, tile, axis)
    best = _along(b, tile, axis, True, partial(_fold, b, kind))
    if b.flag(return_indices_tie_break_left):
        attains = operators.arithmetic(b, "==", tile, best)
        indices = b.map(Primitive.SELECT, attains, b.lanes(tile.shape, axis), b.number(tile.shape[axis] - 1, I32))
        index = _fold(b, "min", indices, axis)
    else:
        index = b.opaque(f"an arg{kind} that breaks ties freely", I32, tile, shape=_without(tile.shape, axis))
    shape = best.shape if b.flag(keep_dims) else index.shape
    return b.reshape(best, shape), b.reshape(index, shape)


def _position(
    kind: str, b: Builder, input: Value, axis: Value, tie_break_left: Value = True, keep_dims: Value = False
) -> Value:
    return _extreme(kind, b, input, axis, True, tie_break_left, keep_dims)[1]


for _kind in ("max", "min"):
    builtin(f"tl.{_kind}", method=True)(partial(_extreme, _kind))
    builtin(f"tl.arg{_kind}", method=True)(partial(_position, _kind))


def in_rounds(b: Builder, tile: Register, count: int, *, descending: bool) -> Register:
    """The greatest few floats along the last axis, or the least. Each round takes one, and knocks it out."""
    axis, kind = len(tile.shape) - 1, "max" if descending else "min"
    shape, out = (*tile.shape[:-1], count), b.number(-math.inf if descending else math.inf, tile.dtype)
    result = b.broadcast(out, shape)
    for k in range(count):
        best, at = _extreme(kind, b, tile, axis, return_indices=True, keep_dims=True)
        is_kth = operators.arithmetic(b, "==", b.lanes(shape, axis), b.number(k, I32))
        result = b.map(Primitive.SELECT, is_kth, b.cast(best, tile.dtype), result)
        tile = b.map(Primitive.SELECT, operators.arithmetic(b, "==", b.lanes(tile.shape, axis), at), out, tile)
    return result


def _unmodelled(b: Builder, what: str, tile: Register, axis: int) -> Register:
    return b.opaque(what, tile.dtype, tile, shape=_without(tile.shape, axis))


def _bitwise(name: str, b: Builder, input: Value, axis: Value = None, keep_dims: Value = False) -> Value:
    if tensor(input).dtype.is_float:
        raise mismatch("integers", input)
    is_any = name == "tl.reduce_or" and input.dtype == BOOL
    return _along(b, input, axis, keep_dims, partial(_fold, b, "max") if is_any else partial(_unmodelled, b, name))


for _name in ("tl.xor_sum", "tl.reduce_or"):
    builtin(_name, method=True)(partial(_bitwise, _name))


def _scan(b: Builder, kind: str, tile: Register, axis: Value, reverse: Value) -> Register:
    if tile.dtype == BOOL:
        raise Unsupported("a scan in one bit is not modelled")
    attribute = ScanAttribute(kind, _axis(b, tile, axis), b.flag(reverse))
    return b.emit(Primitive.SCAN, tile.dtype, tile.shape, (tile,), attribute)


@builtin("tl.cumsum", method=True)
def cumsum(b: Builder, input: Value, axis: Value = 0, reverse: Value = False, dtype: Value = None) -> Value:
    tile = operators.widen_bf16(b, tensor(input))
    return _scan(b, "sum", b.cast(tile, _accumulator(tile, dtype)), axis, reverse)


@dataclass(frozen=True, slots=True)
class _Function:
    """A combiner, lowered once on scalars."""

    operands: tuple[Register, ...]
    results: tuple[Register, ...]
    body: Block

    @property
    def kind(self) -> str | None:
        """The kind of fold, if it is exactly one."""
        match self.body:
            # A fold drops NaN, as the operation does unless its attribute says otherwise.
            case [Op(attribute=None | False, routine=("" | "rn", *_)) as op] if (op.result,) == self.results:
                return _KINDS.get(op.primitive) if set(op.operands) == set(self.operands) else None
        return None

    def applied(self, b: Builder, tiles: Tiles, axis: int, reverse: bool | None) -> Tiles:
        if self.kind:
            parts = b, self.kind, tiles[0], axis
            return (_fold(*parts) if reverse is None else _scan(*parts, reverse),)
        shape = _without(tiles[0].shape, axis) if reverse is None else tiles[0].shape
        ops = tuple(s for s in self.body if isinstance(s, Op) and s.result is not None and not s.result.shape)
        if len(ops) < len(self.body):
            return tuple(b.opaque("a combiner with branches or tiles", t.dtype, *tiles, shape=shape) for t in tiles)
        combiner = Combiner(self.operands[: len(tiles)], self.operands[len(tiles) :], self.results, ops, axis, reverse)
        return tuple(
            b.emit(Primitive.COMBINE, t.dtype, shape, tiles, CombineAttribute(combiner, n)) for n, t in enumerate(tiles)
        )


def _live(body: Sequence[Statement], results: Tiles) -> Block:
    """Without the operations that nothing uses, such as a tile that was made only to ask for its dtype."""
    if not all(isinstance(statement, Op) for statement in body):
        return tuple(body)
    needed, kept = set(results), []
    for op in reversed(body):
        if isinstance(op, Op) and op.result in needed:
            needed.update(op.operands)
            kept.append(op)
    return tuple(reversed(kept))


def _lowered(b: Builder, tiles: Tiles, combine: Callable[[Tiles], Value]) -> _Function:
    operands, effects = tuple(b.register(tile.dtype, ()) for tile in tiles * 2), b.effects
    with b.block() as body:
        result = combine(operands)
    results = as_tuple(result)
    require_alike("a combiner's result", operands[: len(tiles)], results)
    if b.effects != effects:
        raise Unsupported("a combiner that touches memory or makes promises is not modelled")
    return _Function(operands, results, _live(body, results))


def _combiner(b: Builder, input: Value, function: Value) -> tuple[Tiles, _Function]:
    tiles = tuple(map(tensor, as_tuple(input)))
    if not isinstance(function, Function):
        raise Unsupported(f"{describe(function)} is not modelled as a combiner")
    if len({tile.shape for tile in tiles}) != 1:
        raise mismatch("tiles of one shape", input)
    return tiles, _lowered(b, tiles, lambda operands: b.inline(b, function, operands, {}))


@builtin("tl.cumprod", method=True)
def cumprod(b: Builder, input: Value, axis: Value = 0, reverse: Value = False, dtype: Value = None) -> Value:
    tile = operators.widen_bf16(b, tensor(input))
    tiles = (b.cast(tile, _accumulator(tile, dtype)) if b.rules.widens_cumprod else tile,)
    function = _lowered(b, tiles, lambda operands: operators.arithmetic(b, "*", operands[0], operands[1]))
    return function.applied(b, tiles, _axis(b, tile, axis), b.flag(reverse))[0]


@builtin("tl.reduce", method=True)
def reduce(b: Builder, input: Value, axis: Value, combine_fn: Value, keep_dims: Value = False) -> Value:
    tiles, function = _combiner(b, input, combine_fn)
    shape = tiles[0].shape
    axes = range(len(shape)) if axis is None else [_axis(b, tiles[0], axis)]
    if axis is None and len(shape) > 1 and not function.kind:  # One tree, which may cut across the axes.
        tiles = function.applied(b, tuple(b.reshape(tile, (math.prod(shape),)) for tile in tiles), 0, None)
    else:
        for position in reversed(axes):
            tiles = function.applied(b, tiles, position, None)
    kept = tuple(1 if d in axes else size for d, size in enumerate(shape))
    results = tuple(b.reshape(tile, kept) for tile in tiles) if b.flag(keep_dims) else tiles
    return results if isinstance(input, tuple) else results[0]


@builtin("tl.associative_scan", method=True)
def associative_scan(b: Builder, input: Value, axis: Value, combine_fn: Value, reverse: Value = False) -> Value:
    tiles, function = _combiner(b, input, combine_fn)
    results = function.applied(b, tiles, _axis(b, tiles[0], axis), b.flag(reverse))
    return results if isinstance(input, tuple) else results[0]


@builtin("tl.softmax", method=True)
def softmax(b: Builder, x: Value, dim: Value = None, keep_dims: Value = None, ieee_rounding: Value = False) -> Value:
    axis, keep = 0 if dim is None else dim, b.rules.softmax_keeps_axis or b.flag(keep_dims)
    shifted = operators.arithmetic(b, "-", x, _extreme("max", b, x, axis, keep_dims=keep))
    weights = math_function("exp", b, shifted)
    return fdiv(b, weights, total(b, weights, axis, keep), ieee_rounding)
