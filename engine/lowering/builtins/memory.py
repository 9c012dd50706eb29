"""Loads, stores and atomics through tiles of pointers and block pointers."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from functools import partial, reduce

from formalera.domains.core.dtypes import BF16, BOOL, F16, I8, I64, DType
from formalera.domains.core.primitives import AtomicAttribute, Pointee, Primitive, Register
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.lowering.builtins.table import builtin
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.promotion import common_shape
from formalera.engine.lowering.emit.values import Pointer, TableEntry, Value, Window, as_tuple, describe, mismatch


def _pointer(value: Value) -> Pointer:
    if not isinstance(value, Pointer):
        raise mismatch("a pointer", value)
    return value


def _mask(b: Builder, mask: Value) -> Register:
    tile = b.tile(True if mask is None else mask)
    if tile.dtype != BOOL:
        raise Invalid(f"a mask must be bool, got {describe(tile)}")
    return tile


def _element(b: Builder, pointer: Pointer, value: Value, via_byte: bool) -> Register:
    """A bool occupies a byte, and some paths cast to that byte rather than to a bool."""
    tile = b.tile(value)
    if via_byte and pointer.element == BOOL and tile.dtype != BOOL:
        tile = b.cast(tile, I8)
    return b.cast(tile, pointer.element)


def pointer_from(b: Builder, entry: TableEntry, element: DType) -> Pointer:
    """It names no buffer of the Plan. An access through it is one to each tensor of the table, under a mask."""
    first, *others = targets = b.tables[entry.table.buffer]
    if any(target.element != element for target in targets):
        raise Unsupported("casting a pointer to another type is not modelled")
    offset, name = first.offset, f"*{len(b.entries)}"
    for position, target in enumerate(others, 1):
        offset = b.map(Primitive.SELECT, _is_at(b, entry, position), target.offset, offset)
    b.entries[name] = entry
    return Pointer(Pointee(name, entry.table.parameter), element, b.map(Primitive.ADD, offset, b.number(0, I64)))


def _is_at(b: Builder, entry: TableEntry, position: int) -> Register:
    return b.map(Primitive.EQUAL, entry.position, b.number(position, I64))


def _pointees(b: Builder, pointer: Pointer, mask: Register) -> Iterator[tuple[Pointee, Register]]:
    """Each buffer that it may point into, and the lanes that are then active."""
    if pointer.pointee.buffer in b.tables:
        raise Unsupported("a table of pointers is modelled only if it is loaded from, one entry at a time with no mask")
    if (entry := b.entries.get(pointer.pointee.buffer)) is None:
        yield pointer.pointee, mask
        return
    for position, target in enumerate(b.tables[entry.table.buffer]):
        pointee = Pointee(target.pointee.buffer, f"*{entry.table.parameter}[{position}]", pointer.pointee.tma)
        yield pointee, b.map(Primitive.AND, mask, _is_at(b, entry, position))


def _write_operands(b: Builder, pointer: Pointer, value: Value, mask: Value) -> tuple[Register, ...]:
    """Unlike a load, a write never broadcasts its pointers."""
    operands = (pointer.offset, _mask(b, mask), _element(b, pointer, value, b.rules.stores_bools_as_bytes))
    shape = common_shape(*(operand.shape for operand in operands))
    if shape != pointer.offset.shape:
        raise Invalid(f"a value or mask of shape {list(shape)} does not fit the pointers {describe(pointer)}")
    return operands


def read(b: Builder, pointer: Pointer, mask: Value, other: Value) -> Register:
    if mask is None and other is not None:
        raise Invalid("a load's `other` needs a `mask`")
    extra = [_mask(b, mask)] if other is None else [_mask(b, mask), _element(b, pointer, other, via_byte=True)]
    shape = common_shape(pointer.offset.shape, *(operand.shape for operand in extra))
    if shape and not pointer.offset.shape:
        raise Invalid("a load through one pointer cannot have a tile as its `mask` or `other`")
    active, *held = extra
    for pointee, lanes in _pointees(b, pointer, active):
        result = b.register(pointer.element, shape)
        b.effect(Primitive.LOAD, (b.broadcast(pointer.offset, shape), lanes, *held), pointee, result)
        held = [result]
    return result


def write(b: Builder, pointer: Pointer, value: Value, mask: Value) -> None:
    offset, active, written = _write_operands(b, pointer, value, mask)
    for pointee, lanes in _pointees(b, pointer, active):
        b.effect(Primitive.STORE, (offset, lanes, written), pointee)


def update(
    kind: str, b: Builder, pointer: Value, val: Value, mask: Value = None, sem: Value = None, scope: Value = None
) -> Register:
    element = _pointer(pointer).element
    on_halves = ("sum", "max", "min") if pointer.pointee.tma else ("sum",)
    narrow = element.bits < 32 and not (element in (F16, BF16) and kind in on_halves)
    narrow &= (element.bits, kind) != (16, "cas")
    if narrow or (element.is_float and kind in ("and", "or", "xor")):
        raise Invalid(f"there is no atomic {kind} on {element}")
    if scope == "cta":
        raise Unsupported("an atomic with `scope='cta'` is not atomic between programs, which is not modelled")
    if pointer.pointee.buffer in (*b.tables, *b.entries):
        raise Unsupported("an atomic on or through a table of pointers is not modelled")
    b.uses(f"atomic {kind} on {element}")
    result = b.register(element, pointer.offset.shape)
    b.orderings[result] = sem or "acq_rel"
    b.effect(Primitive.ATOMIC, _write_operands(b, pointer, val, mask), AtomicAttribute(pointer.pointee, kind), result)
    return result


ATOMICS = {"add": "sum", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}
for _name, _kind in {**ATOMICS, "xchg": "exchange"}.items():
    builtin(f"tl.atomic_{_name}", method=True)(partial(update, _kind))


@builtin("tl.atomic_cas", method=True)
def atomic_cas(b: Builder, pointer: Value, cmp: Value, val: Value, sem: Value = None, scope: Value = None) -> Value:
    expected, new = b.tile(cmp), b.tile(val)
    if not _pointer(pointer).element.bits == expected.dtype.bits == new.dtype.bits:
        raise Invalid(f"`tl.atomic_cas` on {describe(pointer)} is given {describe(expected)} and {describe(new)}")
    written = b.opaque("what a compare-and-swap writes", pointer.element, expected, new)
    return b.cast(update("cas", b, pointer, written, sem=sem, scope=scope), new.dtype)


def _note_caching(b: Builder, access: str, **options: Value) -> None:
    """They change no value, but ptxas refuses some of them together."""
    if given := [f"{name}={b.constant(value)}" for name, value in options.items() if b.flag(value)]:
        b.uses(f"{access} with {', '.join(given)}")


@builtin("tl.load")
def load(
    b: Builder,
    pointer: Value,
    mask: Value = None,
    other: Value = None,
    boundary_check: Value = (),
    padding_option: Value = "",
    cache_modifier: Value = "",
    eviction_policy: Value = "",
    volatile: Value = False,
) -> Value:
    _note_caching(b, "load", cache=cache_modifier, eviction=eviction_policy, volatile=volatile)
    if isinstance(pointer, Window) and not pointer.is_descriptor and mask is None and other is None:
        pointers, inside = spread(b, pointer, pointer.corner, _checked_axes(b, pointer, boundary_check))
        fill = padding(pointer.base, padding_option)
        return read(b, pointers, inside, None if inside is None else fill)
    if b.flag(boundary_check) or b.flag(padding_option):
        raise Invalid("`boundary_check` and `padding_option` apply only to block pointers")
    if _pointer(pointer).pointee.buffer in b.tables and not pointer.offset.shape and mask is other is None:
        b.effect(Primitive.LOAD, (pointer.offset, _mask(b, None)), pointer.pointee, b.register(pointer.element, ()))
        return TableEntry("using an entry of a table of pointers as a number", pointer.pointee, pointer.offset)
    return read(b, pointer, mask, other)


@builtin("tl.store", method=True)
def store(
    b: Builder,
    pointer: Value,
    value: Value,
    mask: Value = None,
    boundary_check: Value = (),
    cache_modifier: Value = "",
    eviction_policy: Value = "",
) -> None:
    _note_caching(b, "store", cache=cache_modifier, eviction=eviction_policy)
    if isinstance(pointer, Window) and not pointer.is_descriptor and mask is None:
        tile = b.tile(value)
        matches = tile.shape in ((), pointer.tile) and tile.dtype == pointer.base.element
        if b.rules.strict_block_pointers and not matches:
            raise Invalid(f"cannot store {describe(tile)} through {describe(pointer)}")
        pointers, inside = spread(b, pointer, pointer.corner, _checked_axes(b, pointer, boundary_check))
        write(b, pointers, tile, inside)
    elif b.flag(boundary_check):
        raise Invalid("`boundary_check` applies only to block pointers")
    else:
        write(b, _pointer(pointer), value, mask)


@builtin("tl.debug_barrier")
def debug_barrier(b: Builder) -> None:
    b.effect(Primitive.BARRIER, (), None)


def _checked_axes(b: Builder, window: Window, boundary_check: Value) -> tuple[int, ...]:
    if not b.flag(boundary_check):  # So a bare 0 checks nothing.
        return ()
    axes = b.integers(as_tuple(boundary_check))
    if len(set(axes)) != len(axes) or not set(axes) <= set(range(len(window.tile))):
        raise Invalid(f"{list(axes)} are not distinct axes of {describe(window)}")
    return axes


def padding(base: Pointer, option: Value) -> float | None:
    if option not in ("", None, "zero", "nan") or (option == "nan" and not base.element.is_float):
        raise mismatch(f"a padding option for {base.element}", option)
    return {"zero": 0, "nan": math.nan}.get(option)


def spread(
    b: Builder, window: Window, corner: Sequence[Register], checked: Container[int]
) -> tuple[Pointer, Register | None]:
    """A window's pointers, and which are inside its tensor along the checked axes."""
    offset, tests = window.base.offset, []
    for axis, (start, size, stride) in enumerate(zip(corner, window.sizes, window.strides, strict=True)):
        index = b.map(Primitive.ADD, start, b.cast(b.lanes(window.tile, axis), I64))
        offset = b.map(Primitive.ADD, offset, b.map(Primitive.MULTIPLY, index, stride))
        if axis in checked:
            tests += [b.map(Primitive.LESS_EQUAL, b.number(0, I64), index), b.map(Primitive.LESS, index, size)]
    inside = reduce(partial(b.map, Primitive.AND), tests) if tests else None
    return Pointer(window.base.pointee, window.base.element, offset), inside
