"""Making block pointers and tensor descriptors, and accessing memory through the latter."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from formalera.domains.core.dtypes import I32, I64, DType
from formalera.domains.core.primitives import Primitive, Register
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.lowering.builtins import memory
from formalera.engine.lowering.builtins.table import builtin
from formalera.engine.lowering.emit import operators
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.values import Pointer, Value, Window, as_tuple, describe, mismatch, settled

ALIGNMENT = 16  # In bytes.
_STRIDE_BITS = 40  # TMA hardware holds a stride as an unsigned number of bytes.


def _scalars(b: Builder, values: Value, rank: int, dtype: DType, strict: bool = False) -> tuple[Register, ...]:
    """One i64 for each dimension, by way of `dtype`. With `strict`, a wider tensor is refused, not narrowed."""
    items = as_tuple(values)
    if len(items) != rank:
        raise mismatch(f"{rank} integers", values)
    for item in items:
        own = b.dtype_of(item)
        if not own.is_integer or (isinstance(item, Register) and (item.shape or (strict and own.bits > dtype.bits))):
            raise mismatch(f"an {dtype} scalar", item)
        if strict and own.kind == "uint":
            raise Unsupported("an unsigned offset of a block is not modelled")
    return tuple(b.cast(operators.convert(b, item, dtype), I64) for item in items)


def _block_offsets(b: Builder, offsets: Value, rank: int) -> tuple[Register, ...]:
    strict = b.rules.strict_block_pointers
    return _scalars(b, offsets, rank, I32 if strict else I64, strict)


def _base(value: Value) -> Pointer:
    if not isinstance(value, Pointer) or value.offset.shape:
        raise mismatch("one pointer", value)
    return value


def _window(value: Value, descriptor: bool) -> Window:
    if not isinstance(value, Window) or value.is_descriptor != descriptor:
        raise mismatch("a tensor descriptor" if descriptor else "a block pointer", value)
    return value


@builtin("tl.make_block_ptr")
def make_block_ptr(
    b: Builder, base: Value, shape: Value, strides: Value, offsets: Value, block_shape: Value, order: Value
) -> Value:
    if not b.rules.block_pointers:
        raise Invalid("this release of Triton has no block pointers")
    tile = b.shape(as_tuple(block_shape))
    rank = len(tile)
    if not rank or sorted(b.integers(as_tuple(order))) != list(range(rank)):
        raise mismatch(f"an order of {rank} axes", order)
    if _base(base).element.kind == "bool":
        raise Unsupported("a block pointer to bools is not modelled")
    corner = _block_offsets(b, offsets, rank)
    return Window(base, _scalars(b, shape, rank, I64), _scalars(b, strides, rank, I64), corner, tile)


@builtin("tl.advance", method=True)
def advance(b: Builder, base: Value, offsets: Value) -> Value:
    window = _window(base, descriptor=False)
    steps = _block_offsets(b, offsets, len(window.tile))
    return replace(window, corner=tuple(map(partial(b.map, Primitive.ADD), window.corner, steps)))


def _is_aligned(b: Builder, base: Pointer, elements: Register) -> Register:
    per_unit = ALIGNMENT * 8 // base.element.bits
    return operators.arithmetic(b, "==", operators.arithmetic(b, "%", elements, per_unit), 0)


@builtin("tl.make_tensor_descriptor")
def make_tensor_descriptor(
    b: Builder, base: Value, shape: Value, strides: Value, block_shape: Value, padding_option: Value = "zero"
) -> Value:
    tile, element = b.shape(block_shape), _base(base).element
    if not 1 <= len(tile) <= 5 or tile[-1] * (element.bits // 8) < ALIGNMENT:
        raise Invalid(f"a descriptor's block needs 1 to 5 dimensions and {ALIGNMENT} bytes in the last")
    sizes, steps = _scalars(b, shape, len(tile), I32), _scalars(b, strides, len(tile), I64)
    last = settled(strides[-1] if isinstance(strides, tuple) else strides)
    if isinstance(last, Register) or not b.flag(operators.binary(b, "==", last, 1)):
        raise Invalid(f"a descriptor's last stride must be the constexpr 1, got {describe(last)}")
    b.promise(_is_aligned(b, base, base.offset), f"a descriptor's base is aligned to {ALIGNMENT} bytes")
    for stride in steps[:-1]:
        b.promise(_is_aligned(b, base, stride), f"a descriptor's strides are multiples of {ALIGNMENT} bytes")
    return Window(base, sizes, steps, (), tile, memory.padding(base, padding_option) or 0)


def require_encodable(b: Builder, window: Window) -> None:
    """Nothing checks these. Without TMA hardware a descriptor is plain pointers, which need neither."""
    if not b.target.has_tma:
        return
    for size in window.sizes:
        b.promise(operators.arithmetic(b, ">", size, 0), "a descriptor's sizes are at least 1")
    limit = (1 << _STRIDE_BITS) * 8 // window.base.element.bits
    for stride in window.strides[:-1]:
        fits = b.map(
            Primitive.AND, operators.arithmetic(b, ">=", stride, 0), operators.arithmetic(b, "<", stride, limit)
        )
        b.promise(fits, f"a descriptor's strides are not negative, and are below 2**{_STRIDE_BITS} bytes")


def _locate(b: Builder, desc: Value, offsets: Value, value: Value = None) -> tuple[Pointer, Register | None]:
    b.uses("descriptor")
    window = _window(desc, descriptor=True)
    require_encodable(b, window)
    rank = len(window.tile)
    corner = _scalars(b, offsets, rank, I32, strict=True)
    b.promise(_is_aligned(b, window.base, corner[-1]), f"a descriptor's last offset is a multiple of {ALIGNMENT} bytes")
    if value is not None:
        if b.tile(value).shape != window.tile:
            raise Invalid(f"cannot write {describe(value)} through {describe(window)}")
        for start in corner:
            b.promise(
                b.map(Primitive.LESS_EQUAL, b.number(0, I64), start), "a descriptor's write has no negative offset"
            )
        # TMA hardware clips a write only to whole units, so it can overrun a ragged row.
        end = operators.arithmetic(b, "+", corner[-1], window.tile[-1])
        fits = b.map(Primitive.LESS_EQUAL, end, window.sizes[-1])
        clipped = b.map(Primitive.OR, fits, _is_aligned(b, window.base, window.sizes[-1]))
        b.promise(clipped, f"a row that clips a descriptor's write is a multiple of {ALIGNMENT} bytes long")
    pointers, inside = memory.spread(b, window, corner, range(rank))
    return replace(pointers, pointee=replace(pointers.pointee, tma=b.target.has_tma)), inside


@builtin("tl.load_tensor_descriptor", "descriptor.load")
def load(b: Builder, desc: Value, offsets: Value) -> Value:
    return memory.read(b, *_locate(b, desc, offsets), desc.padding)


@builtin("tl.store_tensor_descriptor", "descriptor.store")
def store(b: Builder, desc: Value, offsets: Value, value: Value) -> None:
    pointers, inside = _locate(b, desc, offsets, b.tile(value))
    memory.write(b, pointers, value, inside)


def _update(kind: str, b: Builder, desc: Value, offsets: Value, value: Value) -> None:
    pointers, inside = _locate(b, desc, offsets, b.tile(value))
    memory.update(kind, b, pointers, value, inside)


for _name, _kind in memory.ATOMICS.items():
    builtin(f"descriptor.atomic_{_name}")(partial(_update, _kind))
