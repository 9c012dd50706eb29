"""Builtins that work lane by lane."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from formalera.domains.core.dtypes import BOOL, F32, F64, DType
from formalera.domains.core.primitives import FUSED, PLAIN, Primitive, Register, Routine
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.ir.plan import Builtin
from formalera.engine.lowering.builtins.memory import pointer_from
from formalera.engine.lowering.builtins.shapes import dtype_argument
from formalera.engine.lowering.builtins.table import builtin
from formalera.engine.lowering.emit import operators
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.promotion import is_signed, promote
from formalera.engine.lowering.emit.values import (
    NUMBERS,
    Pointer,
    PointerType,
    TableEntry,
    Unsettled,
    Value,
    mismatch,
    settled,
)

_DROP_NAN, _PROPAGATE_NAN = Builtin("tl.PropagateNan.NONE"), Builtin("tl.PropagateNan.ALL")


def restricted(b: Builder, name: str, value: Value, dtypes: Sequence[DType] = (F32, F64)) -> Register:
    tile = b.tile(value)
    if tile.dtype not in dtypes:
        raise Invalid(f"`{name}` takes {' or '.join(map(str, dtypes))}, got {tile.dtype}")
    return tile


def math_function(name: str, b: Builder, x: Value) -> Register:
    return b.map(Primitive.MATH, restricted(b, name, x), attribute=name)


for _name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "erf", "sin", "cos", "floor", "ceil"):
    builtin(f"tl.{_name}", method=True)(partial(math_function, _name))


@builtin("tl.sqrt_rn", method=True)
def sqrt_rn(b: Builder, x: Value) -> Value:
    return b.map(Primitive.MATH, restricted(b, "sqrt_rn", x, [F32]), attribute="sqrt", routine=Routine("rn"))


@builtin("tl.sigmoid", method=True)
def sigmoid(b: Builder, x: Value) -> Value:
    decay = math_function("exp", b, operators.unary(b, "-", restricted(b, "sigmoid", x)))
    return operators.binary(b, "/", 1, operators.binary(b, "+", 1, decay))


@builtin("tl.abs", method=True)
def absolute(b: Builder, x: Value) -> Value:
    tile = b.tile(x)
    return b.map(Primitive.ABS, tile) if tile.dtype.is_float or is_signed(tile.dtype) else tile


@builtin("tl.cast", "tensor.to", method=True)
def cast(b: Builder, input: Value, dtype: Value, fp_downcast_rounding: Value = None, bitcast: Value = False) -> Value:
    if isinstance(input, Pointer):
        if dtype != PointerType(input.element):
            raise Unsupported("casting a pointer to another type is not modelled")
        return input
    if isinstance(input, TableEntry) and isinstance(dtype, PointerType):
        return pointer_from(b, input, dtype.element)
    if isinstance(dtype, PointerType):
        raise Unsupported("casting an integer to a pointer is not modelled")
    tile, target = b.tile(input), dtype_argument(dtype)
    source = tile.dtype
    if source == target:
        return tile
    if b.flag(bitcast):
        if source.bits != target.bits:
            raise Invalid(f"cannot bitcast {source} to {target}, which has another width")
        if source.is_float or target.is_float:
            return b.opaque(f"a bitcast from {source} to {target}", target, tile)
    elif fp_downcast_rounding is not None:
        narrows = source.is_float and target.is_float and target.bits < source.bits
        if not narrows or fp_downcast_rounding not in ("rtne", "rtz"):
            raise Invalid(f"the rounding {fp_downcast_rounding!r} does not apply to a cast from {source} to {target}")
        if fp_downcast_rounding == "rtz":
            b.uses("rounding toward zero")
            return b.emit(Primitive.CAST, target, tile.shape, (tile,), routine=Routine("rz"))
    return b.cast(tile, target)


@builtin("tl.where")
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    test = b.cast(b.tile(condition), BOOL)
    if not (isinstance(x, Pointer) and isinstance(y, Pointer)):
        return b.map(Primitive.SELECT, test, *operators.unify(b, x, y))
    if x.pointee.buffer != y.pointee.buffer:
        raise Unsupported(f"a pointer may point into either `{x.pointee.parameter}` or `{y.pointee.parameter}`")
    return Pointer(x.pointee, x.element, b.map(Primitive.SELECT, test, x.offset, y.offset))


def _operator(symbol: str, b: Builder, x: Value, y: Value, sanitize_overflow: Value = True) -> Value:
    return operators.runtime(b, symbol, x, y)


def _extreme(symbol: str, b: Builder, x: Value, y: Value, propagate_nan: Value = _DROP_NAN) -> Value:
    if propagate_nan not in (_DROP_NAN, _PROPAGATE_NAN):
        raise mismatch("a member of `tl.PropagateNan`", propagate_nan)
    return operators.arithmetic(b, symbol, x, y, propagate_nan == _PROPAGATE_NAN)


builtin("tl.add")(partial(_operator, "+"))
builtin("tl.sub")(partial(_operator, "-"))
builtin("tl.mul")(partial(_operator, "*"))
builtin("tl.minimum")(partial(_extreme, "min"))
builtin("tl.maximum")(partial(_extreme, "max"))


def _logical(primitive: Primitive, b: Builder, x: Value, other: Value) -> Value:
    return b.map(primitive, *(restricted(b, f"logical_{primitive.name.lower()}", v, [BOOL]) for v in (x, other)))


builtin("tensor.logical_and")(partial(_logical, Primitive.AND))
builtin("tensor.logical_or")(partial(_logical, Primitive.OR))


def _unify_all(b: Builder, *values: Value) -> list[Register]:
    """Tensors are promoted among themselves, constexprs likewise, and then the two results."""
    if not b.rules.weak_literals_everywhere:
        values = tuple(map(b.tile, values))
    if any(isinstance(v, Unsettled) for v in values) and any(b.dtype_of(v).bits != 32 for v in values):
        settled(values)
    groups = [[b.dtype_of(v) for v in values if isinstance(v, NUMBERS) == weak] for weak in (False, True)]
    dtypes = [reduce(promote, group) for group in groups if group]
    dtype = promote(dtypes[0], dtypes[-1], (False, True))
    return [operators.convert(b, value, dtype) for value in values]


@builtin("tl.clamp")
def clamp(b: Builder, x: Value, min: Value, max: Value, propagate_nan: Value = _DROP_NAN) -> Value:
    if b.rules.widens_bf16:
        x, min, max = (operators.widen_bf16(b, b.tile(value)) for value in (x, min, max))
    tile, least, greatest = _unify_all(b, x, min, max)
    if not (tile.dtype.is_float or b.rules.clamps_integers):
        raise Invalid("in this release of Triton, `tl.clamp` takes only floats")
    return _extreme("min", b, _extreme("max", b, tile, least, propagate_nan), greatest, propagate_nan)


@builtin("tl.fma")
def fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    left, right, addend = _unify_all(b, x, y, z)
    if not left.dtype.is_float:
        raise mismatch("floats", left)
    return b.map(Primitive.ADD, b.map(Primitive.MULTIPLY, left, right, routine=FUSED), addend)


def _divide(b: Builder, x: Value, y: Value, routine: Routine) -> Register:
    if not (b.dtype_of(x).is_float or b.dtype_of(y).is_float):
        raise mismatch("floats", x)
    return b.map(Primitive.DIVIDE, *operators.unify(b, x, y, dividing=True), routine=routine)


@builtin("tl.fdiv")
def fdiv(b: Builder, x: Value, y: Value, ieee_rounding: Value = False, approx: Value = False) -> Value:
    is_rounded = b.rules.ieee_fdiv and b.flag(ieee_rounding)
    return _divide(b, x, y, Routine("fast") if b.flag(approx) else Routine("rn") if is_rounded else PLAIN)


@builtin("tl.div_rn")
def div_rn(b: Builder, x: Value, y: Value) -> Value:
    left, right = (v if isinstance(v, NUMBERS) else restricted(b, "div_rn", v, [F32]) for v in (x, y))
    return _divide(b, left, right, Routine("rn"))


@builtin("tl.cdiv", method=True)
def cdiv(b: Builder, x: Value, div: Value) -> Value:
    """Not a ceiling for a negative runtime `x`, and the sum may wrap."""
    result = operators.binary(b, "//", operators.binary(b, "+", x, operators.binary(b, "-", div, 1)), div)
    return result if b.rules.returns_constexprs else b.runtime(result)
