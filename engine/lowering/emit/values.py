"""What a name in a kernel can hold.

A runtime number is a Register. A compile-time one is a Python number, or a Term if it depends on the sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from formalera.domains.core.dtypes import DType
from formalera.domains.core.primitives import Pointee, Register
from formalera.domains.terms import FALSE, TRUE, Sort, Term, TermOp
from formalera.engine.ir.errors import Invalid, Split, Unsupported
from formalera.engine.ir.plan import Builtin, Foreign, Function

# A Register, a plan.Constant, a slice, one of the classes below, or a tuple of values. Kernels are
# dynamically typed, so whatever takes a Value checks it.
Value: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
NUMBERS = (bool, int, float, Term)


@dataclass(frozen=True, slots=True, eq=False)
class Pointer:
    pointee: Pointee
    element: DType
    offset: Register  # i64, in elements from the start of the buffer.


@dataclass(frozen=True, slots=True, eq=False)
class Window:
    """A block pointer or a tensor descriptor: a tile that moves over a strided tensor. Its scalars are i64."""

    base: Pointer
    sizes: tuple[Register, ...]
    strides: tuple[Register, ...]
    corner: tuple[Register, ...]  # Empty for a descriptor, which is given one at each access.
    tile: Shape
    padding: float | None = None

    @property
    def is_descriptor(self) -> bool:
        return not self.corner


@dataclass(frozen=True, slots=True, eq=False)
class Unsettled:
    """A runtime scalar that is a constexpr at some sizes, since Triton specialises an argument equal to 1.

    Where it is one, `register` still has its value and the dtype that assigning it would give. So the
    register stands for both cases, and the sizes are split only by a use that tells them apart.
    """

    register: Register
    condition: Term  # `argument == 1`, for one of the arguments that it is computed from.
    constant: int | float | Term | None = None  # Its value as a constexpr, if that is known.

    def split(self) -> Split:
        return Split(self.condition)


@dataclass(frozen=True, slots=True)
class TableEntry(Foreign):
    """An address that was loaded from a table of pointers. It is good only for a cast to a pointer."""

    table: Pointee
    position: Register


@dataclass(frozen=True, slots=True)
class Poison:
    """What a name holds when Triton leaves it with no dependable value."""

    reason: str


@dataclass(frozen=True, slots=True)
class PointerType:
    element: DType


@dataclass(frozen=True, slots=True)
class TileType:
    element: DType | PointerType
    shape: Shape


@dataclass(frozen=True, slots=True, eq=False)
class Method:
    function: Builtin
    receiver: Value


TYPES = (DType, PointerType, TileType)
RUNTIME = (Register, Pointer, Window)


def plain(value: Value) -> Value:
    """The Python value of a constant integer or condition. Anything else is returned as it is."""
    if not isinstance(value, Term):
        return value
    if value is TRUE or value is FALSE:
        return value is TRUE
    return value.number if value.op is TermOp.CONST and value.sort is Sort.INT else value


def as_tuple(value: Value) -> tuple[Value, ...]:
    """For an argument that may be one item or several."""
    return value if isinstance(value, tuple) else (value,)


def leaves(value: Value) -> Iterator[Value]:
    if isinstance(value, tuple):
        for part in value:
            yield from leaves(part)
    else:
        yield value


def map_leaves(function: Callable[[Value], Value], value: Value) -> Value:
    return tuple(map_leaves(function, part) for part in value) if isinstance(value, tuple) else function(value)


def settled(value: Value) -> Value:
    """The value, once no part of it is a constexpr at only some of the sizes."""
    for leaf in leaves(value):
        if isinstance(leaf, Unsettled):
            raise leaf.split()
    return value


def registers(value: Value) -> list[Register]:
    """The runtime state of a value. The rest of it is fixed at compile time."""
    match value:
        case Register():
            return [value]
        case Pointer():
            return [value.offset]
        case Window():
            return [value.base.offset, *value.sizes, *value.strides, *value.corner]
        case tuple():
            return [register for part in value for register in registers(part)]
    return []


def with_registers(value: Value, supply: Iterator[Register]) -> Value:
    """The inverse of `registers`."""
    match value:
        case Register():
            return next(supply)
        case Pointer():
            return Pointer(value.pointee, value.element, next(supply))
        case Window():
            base, sizes, strides, corner = with_registers(
                (value.base, value.sizes, value.strides, value.corner), supply
            )
            return replace(value, base=base, sizes=sizes, strides=strides, corner=corner)
        case tuple():
            return tuple(with_registers(part, supply) for part in value)
    return value


def require_alike(what: str, a: Value, b: Value) -> None:
    """Two values can meet after a branch or around a loop only if they differ in their registers alone."""
    if a is b:
        return
    settled((a, b))
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        for left, right in zip(a, b, strict=True):
            require_alike(what, left, right)
    elif describe(a) != describe(b):
        raise Invalid(f"{what} changes from {describe(a)} to {describe(b)} under runtime control flow")
    elif isinstance(a, Window):
        require_alike(what, a.base, b.base)
    elif isinstance(a, Pointer) and a.pointee.buffer != b.pointee.buffer:
        raise Unsupported(f"{what} may point into either `{a.pointee.parameter}` or `{b.pointee.parameter}`")
    elif not isinstance(a, RUNTIME) and a != b:
        raise Unsupported(f"{what} is a compile-time value that changes under runtime control flow")


def describe(value: Value) -> str:
    """A value's type, for messages. Runtime values with one description have one type."""
    match value:
        case Register():
            return f"{value.dtype}{list(value.shape) or ''}"
        case Unsettled():
            return describe(value.register)
        case Pointer():
            return f"*{value.element}{list(value.offset.shape) or ''}"
        case Window():
            kind = f"descriptor padded with {value.padding}" if value.is_descriptor else "block pointer"
            return f"a {value.base.element}{list(value.tile)} {kind}"
        case tuple():
            return f"({', '.join(map(describe, value))})"
        case Builtin():
            return f"`{value.name}`"
        case Foreign():
            return value.description
        case Function():
            return "a function"
        case DType() | PointerType() | TileType():
            return "a type"
        case Method():
            return "a method"
    return f"the constexpr {value!r}"


def mismatch(wanted: str, value: Value) -> Exception:
    """What to raise for a value of the wrong kind."""
    if isinstance(value, Unsettled):
        return value.split()
    if isinstance(value, Foreign):
        return Unsupported(f"{value.description} is not modelled")
    return Invalid(f"expected {wanted}, got {describe(value)}")
