"""Operators on any mix of tiles, pointers and constexprs."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

from formalera.domains.core.dtypes import BF16, BOOL, F32, I64, U8, DType
from formalera.domains.core.primitives import Primitive, Register
from formalera.engine.ir.errors import Invalid
from formalera.engine.lowering.emit import constants
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.magic import with_magic_rounding
from formalera.engine.lowering.emit.promotion import is_signed, promote, with_sign
from formalera.engine.lowering.emit.values import NUMBERS, Pointer, Unsettled, Value, describe, mismatch

_PRIMITIVES = {
    "+": Primitive.ADD,
    "-": Primitive.SUBTRACT,
    "*": Primitive.MULTIPLY,
    "/": Primitive.DIVIDE,
    "//": Primitive.QUOTIENT,
    "%": Primitive.REMAINDER,
    "<<": Primitive.SHIFT_LEFT,
    ">>": Primitive.SHIFT_RIGHT,
    "&": Primitive.AND,
    "|": Primitive.OR,
    "^": Primitive.XOR,
    "<": Primitive.LESS,
    "<=": Primitive.LESS_EQUAL,
    "==": Primitive.EQUAL,
    "min": Primitive.MINIMUM,
    "max": Primitive.MAXIMUM,
}
_MIRRORED = {">": "<", ">=": "<="}
_COMPARISONS = frozenset({"<", "<=", ">", ">=", "==", "!="})
_DIVISIONS = frozenset({"/", "//", "%"})
_EXTREMES = frozenset({"min", "max"})
_BITWISE = frozenset({"&", "|", "^"})
_INTEGRAL = _BITWISE | {"//", "<<", ">>"}


def _flip(b: Builder, x: Register) -> Register:
    return b.map(Primitive.NOT, x)


# Triton computes on bools as on unsigned integers of one bit.
_ON_BOOLS: dict[str, Callable[[Builder, Register, Register], Register]] = {
    **dict.fromkeys(("+", "-", "^", "!="), lambda b, x, y: b.map(Primitive.XOR, x, y)),
    **dict.fromkeys(("*", "&", "min"), lambda b, x, y: b.map(Primitive.AND, x, y)),
    **dict.fromkeys(("|", "max"), lambda b, x, y: b.map(Primitive.OR, x, y)),
    "==": lambda b, x, y: _flip(b, b.map(Primitive.XOR, x, y)),
    "<": lambda b, x, y: b.map(Primitive.AND, _flip(b, x), y),
    "<=": lambda b, x, y: b.map(Primitive.OR, _flip(b, x), y),
}


def binary(b: Builder, symbol: str, x: Value, y: Value) -> Value:
    """`x symbol y`, where the symbol may also be Python's `min` or `max`."""
    if isinstance(x, (Register, Pointer)) or isinstance(y, (Register, Pointer)):
        return runtime(b, symbol, x, y)
    if isinstance(x, Unsettled) or isinstance(y, Unsettled):
        return _on_unsettled(b, symbol, x, y)
    return constants.binary(b, symbol, x, y)


def runtime(b: Builder, symbol: str, x: Value, y: Value) -> Value:
    """The operation on the device, even if both operands are constexprs."""
    if isinstance(x, Pointer) or isinstance(y, Pointer):
        return _move(b, symbol, x, y)
    return arithmetic(b, symbol, x, y)


def arithmetic(b: Builder, symbol: str, x: Value, y: Value, propagate_nan: bool = False) -> Register:
    if symbol == "**":
        raise Invalid("`**` needs two constexprs")
    if not b.rules.weak_literals_everywhere and (symbol in _COMPARISONS or symbol in _EXTREMES):
        x, y = b.tile(x), b.tile(y)
        if symbol in _EXTREMES:
            x, y = widen_bf16(b, x), widen_bf16(b, y)
    left, right = unify(b, x, y, dividing=symbol in _DIVISIONS)
    dtype = left.dtype
    if symbol in _MIRRORED:
        symbol, left, right = _MIRRORED[symbol], right, left
    if dtype.is_float and symbol in _INTEGRAL:
        raise Invalid(f"`{symbol}` needs integers, got {dtype}")
    if symbol == "/" and not dtype.is_float:
        return b.map(Primitive.DIVIDE, b.cast(left, F32), b.cast(right, F32))
    if symbol == "%" and dtype.is_float:
        return b.opaque("a float remainder", dtype, left, right)
    if dtype == BOOL:
        if symbol in _ON_BOOLS:
            return _ON_BOOLS[symbol](b, left, right)
        return _computed_in(b, U8, symbol, left, right)
    if symbol == "!=":
        return _flip(b, b.map(Primitive.EQUAL, left, right))
    if symbol == ">>":
        # The first tensor operand chooses between the two shifts, whatever the result's dtype.
        chooser = b.dtype_of(y if isinstance(x, NUMBERS) else x)
        if isinstance(x, Unsettled) and is_signed(chooser) != is_signed(b.dtype_of(y)):
            raise x.split()
        return _computed_in(b, with_sign(dtype, is_signed(chooser)), symbol, left, right)
    if symbol == "+" and left.shape == right.shape and (routine := b.products.get(right) or b.products.get(left)):
        return b.map(Primitive.ADD, left, right, routine=routine)
    if symbol in ("+", "-") and dtype.is_float:
        return with_magic_rounding(b, b.map(_PRIMITIVES[symbol], left, right))
    return b.map(_PRIMITIVES[symbol], left, right, attribute=propagate_nan if symbol in _EXTREMES else None)


def unary(b: Builder, symbol: str, x: Value) -> Value:
    if isinstance(x, Unsettled):
        if symbol == "not" and x.register.dtype == BOOL:
            return Unsettled(_flip(b, x.register), x.condition)
        if symbol != "-" or x.constant is None:
            raise x.split()
        return _agreeing(b, x, unary(b, symbol, x.register), constants.unary(b, symbol, x.constant))
    if not isinstance(x, Register):
        return constants.unary(b, symbol, x)
    if symbol == "-":
        return x if x.dtype == BOOL else b.map(Primitive.NEGATE, x)
    if symbol == "+" or x.dtype.is_float or (symbol == "not" and x.dtype != BOOL):
        raise Invalid(f"`{symbol}` does not apply to {describe(x)}")
    return _flip(b, x)


def widen_bf16(b: Builder, x: Register) -> Register:
    return b.cast(x, F32) if b.rules.widens_bf16 and x.dtype == BF16 else x


def unify(b: Builder, x: Value, y: Value, dividing: bool = False) -> tuple[Register, Register]:
    """Both operands in the dtype that their operation computes in."""
    dtypes = b.dtype_of(x), b.dtype_of(y)
    weak = isinstance(x, NUMBERS), isinstance(y, NUMBERS)
    unsettled = x if isinstance(x, Unsettled) else y if isinstance(y, Unsettled) else None
    if unsettled is None:
        dtype = promote(*dtypes, weak, dividing)
        return convert(b, x, dtype), convert(b, y, dtype)
    cases = product(*({known, isinstance(v, Unsettled) or known} for v, known in zip((x, y), weak, strict=True)))
    try:
        dtype, *others = {promote(*dtypes, (left, right), dividing) for left, right in cases}
    except Invalid:
        raise unsettled.split() from None
    if others or dtype.kind == "uint":
        raise unsettled.split()
    return convert(b, x, dtype), convert(b, y, dtype)


def convert(b: Builder, value: Value, dtype: DType) -> Register:
    """A tile is cast. A constexpr is written directly in the dtype, and must fit it."""
    if not isinstance(value, NUMBERS):
        return b.cast(b.tile(value), dtype)
    if not (dtype.is_float or constants.is_condition(value)):
        if constants.is_real(value):
            if value != 0:
                raise mismatch(f"a value of {dtype}", value)
        elif not b.fits(value, dtype):  # type: ignore[arg-type]
            raise Invalid(f"the constexpr {value} does not fit in {dtype}")
    return b.number(value, dtype)


def _computed_in(b: Builder, dtype: DType, symbol: str, x: Register, y: Register) -> Register:
    return b.cast(b.map(_PRIMITIVES[symbol], b.cast(x, dtype), b.cast(y, dtype)), x.dtype)


def _move(b: Builder, symbol: str, x: Value, y: Value) -> Pointer:
    """The distance is computed at its own width, and only then extended."""
    pointer, amount = (x, y) if isinstance(x, Pointer) else (y, x)
    moves = symbol == "+" or (symbol == "-" and pointer is x)
    if not moves or isinstance(amount, Pointer) or b.dtype_of(amount).is_float:
        raise Invalid(f"`{symbol}` does not apply to {describe(x)} and {describe(y)}")
    distance = b.tile(amount) if symbol == "+" else unary(b, "-", b.tile(amount))
    return Pointer(pointer.pointee, pointer.element, b.map(Primitive.ADD, pointer.offset, b.cast(distance, I64)))


def _on_unsettled(b: Builder, symbol: str, x: Value, y: Value) -> Unsettled:
    """Computes on the device, provided that the compiler would get the same from constexprs."""
    source = x if isinstance(x, Unsettled) else y
    if not all(isinstance(v, (Unsettled, *NUMBERS)) for v in (x, y)):
        raise source.split()
    try:
        register = arithmetic(b, symbol, x, y)
        kinds = {b.dtype_of(x).kind, b.dtype_of(y).kind}
        if (symbol in _COMPARISONS and kinds == {"int"}) or (symbol in _BITWISE and kinds == {"bool"}):
            return Unsettled(register, source.condition)
        left, right = (v.constant if isinstance(v, Unsettled) else v for v in (x, y))
        if left is None or right is None or symbol in _COMPARISONS:
            raise source.split()
        if symbol in ("//", "%") and ("float" in kinds or not (b.proves(left >= 0) and b.proves(right > 0))):
            raise source.split()
        return _agreeing(b, source, register, constants.binary(b, symbol, left, right))
    except Invalid:
        raise source.split() from None


def _agreeing(b: Builder, source: Unsettled, register: Register, constant: Value) -> Unsettled:
    if b.dtype_of(constant) != register.dtype:
        raise source.split()
    return Unsettled(register, source.condition, constant)
