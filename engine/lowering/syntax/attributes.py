"""Attributes and subscripts of tiles, types and tuples."""

from __future__ import annotations

import math
from collections.abc import Callable

from formalera.domains.core.dtypes import BF16, BOOL, DTYPES, F8E4M3, F8E5M2, F16, F32, F64, DType
from formalera.domains.core.primitives import Register
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.ir.plan import Builtin
from formalera.engine.lowering.builtins import shapes, table
from formalera.engine.lowering.emit import constants
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.values import (
    NUMBERS,
    TYPES,
    Method,
    Pointer,
    PointerType,
    TableEntry,
    TileType,
    Unsettled,
    Value,
    Window,
    as_tuple,
    describe,
    mismatch,
)

_NAMES = {
    **{d: f"{d.kind}{d.bits}" for d in DTYPES.values() if d.is_integer},
    **{BOOL: "int1", F8E4M3: "fp8e4nv", F8E5M2: "fp8e5", F16: "fp16", BF16: "bf16", F32: "fp32", F64: "fp64"},
}
# The dtypes that each `is_...()` accepts. They all reject pointer and tile types.
_FAMILIES: dict[str, list[DType]] = {
    **{f"is_{name}": [dtype] for dtype, name in _NAMES.items()},
    **{f"is_{name}": [] for name in ("fp8e4b8", "fp8e4b15", "fp8e5b16")},
    "is_bool": [BOOL],
    "is_fp8": [F8E4M3, F8E5M2],
    "is_floating": [d for d in _NAMES if d.is_float],
    "is_standard_floating": [F16, BF16, F32, F64],
    "is_int": [d for d in _NAMES if not d.is_float],
    "is_int_signed": [d for d in _NAMES if d.kind == "int"],
    "is_int_unsigned": [d for d in _NAMES if d.kind in ("uint", "bool")],
}


def _limit(dtype: Value, end: int) -> int:
    if not isinstance(dtype, DType) or dtype.is_float:
        raise mismatch("an integer dtype", dtype)
    return dtype.limits[end]


for _name, _family in _FAMILIES.items():
    table.builtin(f"dtype.{_name}")(lambda b, dtype, family=_family: dtype in family)
table.builtin("dtype.is_ptr")(lambda b, dtype: isinstance(dtype, PointerType))
table.builtin("dtype.is_block")(lambda b, dtype: isinstance(dtype, TileType))
table.builtin("dtype.get_int_min_value")(lambda b, dtype: _limit(dtype, 0))
table.builtin("dtype.get_int_max_value")(lambda b, dtype: _limit(dtype, 1))


def type_of(tile: Register | Pointer) -> DType | PointerType | TileType:
    element, shape = _element_type(tile), shapes.shape_of(tile)
    return TileType(element, shape) if shape else element


def _element_type(tile: Register | Pointer) -> DType | PointerType:
    return tile.dtype if isinstance(tile, Register) else PointerType(tile.element)


# An entry gives None for a value that lacks the attribute.
_OF_TILE: dict[str, Callable[[Value], Value]] = {
    "dtype": _element_type,
    "type": type_of,
    "shape": shapes.shape_of,
    "numel": lambda tile: math.prod(shapes.shape_of(tile)),
}
_ATTRIBUTES: dict[type, dict[str, Callable[[Value], Value]]] = {
    Register: _OF_TILE,
    Pointer: _OF_TILE,
    DType: {
        "scalar": lambda d: d,
        "name": _NAMES.get,
        "primitive_bitwidth": lambda d: d.bits,
        "itemsize": lambda d: d.bits // 8,
        "int_bitwidth": lambda d: None if d.is_float else d.bits,
        "fp_mantissa_width": lambda d: d.precision - 1 if d.is_float else None,
        "exponent_bias": lambda d: 1 - d.min_exponent if d.is_float else None,
    },
    PointerType: {"scalar": lambda t: t, "element_ty": lambda t: t.element},
    TileType: {
        "scalar": lambda t: t.element,
        "element_ty": lambda t: t.element,
        "shape": lambda t: t.shape,
        "numel": lambda t: math.prod(t.shape),
    },
    Window: {
        "dtype": lambda w: w.base.element if w.is_descriptor else _block_pointer_type(w),
        "type": lambda w: None if w.is_descriptor else _block_pointer_type(w),
        "block_shape": lambda w: w.tile if w.is_descriptor else None,
        "block_type": lambda w: TileType(w.base.element, w.tile) if w.is_descriptor else None,
    },
}


def _block_pointer_type(window: Window) -> PointerType:
    """Triton's points to a tile type. A cast, which is all that kernels use it for, reads only the dtype."""
    return PointerType(window.base.element)


def attribute(b: Builder, value: Value, name: str) -> Value:
    if isinstance(value, Unsettled):
        raise value.split()
    getter = _ATTRIBUTES.get(type(value), {}).get(name)
    if getter is not None and (found := getter(value)) is not None:
        return found
    if name == "T" and isinstance(value, (Register, Pointer)):
        return shapes.permute(b, value, 1, 0)
    if (method := _method(value, name)) is not None:
        return Method(Builtin(method), value)
    if name == "value" and (value is None or isinstance(value, (*NUMBERS, str, DType))):
        return value  # Of a `tl.constexpr`.
    if isinstance(value, NUMBERS):
        raise Invalid(f"{describe(value)} has no `.{name}`; an argument equal to 1 is a constexpr too")
    raise Unsupported(f"`.{name}` of {describe(value)} is not modelled")


def _method(value: Value, name: str) -> str | None:
    if isinstance(value, Window) and value.is_descriptor:
        owner = "descriptor"
    elif isinstance(value, (Register, Pointer, Window)) or (isinstance(value, TableEntry) and name in ("to", "cast")):
        owner = "tensor"
    else:
        owner = "dtype" if isinstance(value, TYPES) else "int" if isinstance(value, NUMBERS) else "object"
    return f"{owner}.{name}" if table.is_modelled(f"{owner}.{name}") else None


def subscript(b: Builder, value: Value, index: Value) -> Value:
    if isinstance(value, (tuple, str)):
        if isinstance(index, slice):
            position: int | slice = slice(*(b.constant(end) for end in (index.start, index.stop, index.step)))
        else:
            position = b.integer(index)
        return constants.python(value.__getitem__, position)
    shape, kept = list(shapes.shape_of(value)), 0
    for axis, part in enumerate(as_tuple(index)):
        if part is None:
            shape.insert(axis, 1)
        elif part == slice(None) and kept < len(shapes.shape_of(value)):
            kept += 1
        else:
            raise Invalid("a tile's subscript allows only `None`, and one `:` for each dimension")
    return shapes.rearrange(value, lambda tile: b.reshape(tile, tuple(shape)))
