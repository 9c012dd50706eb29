"""Triton's rules for the dtype and shape of a result."""

from __future__ import annotations

import math
from itertools import zip_longest

from formalera.domains.core.dtypes import BF16, DTYPES, F16, F32, F64, DType
from formalera.engine.ir.errors import Invalid
from formalera.engine.lowering.emit.values import Shape

MAX_ELEMENTS = 1 << 20
_RANK = {"bool": 0, "int": 1, "uint": 1, "float": 2}


def is_signed(dtype: DType) -> bool:
    return dtype.kind == "int"


def with_sign(dtype: DType, signed: bool) -> DType:
    """The integer format of the same width."""
    return DTYPES[f"{'i' if signed else 'u'}{dtype.bits}"] if dtype.is_integer else dtype


def float_dtype(value: float) -> DType:
    is_single = value == 0 or not math.isfinite(value) or 2.0**F32.min_exponent <= abs(value) <= F32.largest
    return F32 if is_single else F64


def promote(a: DType, b: DType, weak: tuple[bool, bool] = (False, False), dividing: bool = False) -> DType:
    """The dtype that an operation computes in. A weak operand, a constexpr, defers to a tensor of its kind."""
    if weak[0] != weak[1]:
        literal, tensor = (a, b) if weak[0] else (b, a)
        if _RANK[literal.kind] <= _RANK[tensor.kind]:
            a = b = tensor
    if a.is_float or b.is_float:
        return _promote_floats(a, b, dividing)
    if dividing and is_signed(a) != is_signed(b):
        raise Invalid(f"/, // and % need operands of one signedness, got {a} and {b}")
    return max(a, b, key=lambda dtype: (dtype.bits, not is_signed(dtype)))


def _promote_floats(a: DType, b: DType, dividing: bool) -> DType:
    pair = (a, b)
    if F64 in pair:
        return F64
    if dividing or F32 in pair:
        return F32
    if a == b:
        return a
    if F16 in pair:
        return F16
    if BF16 in pair:
        return F32
    if a.is_float and b.is_float:
        return F16
    raise Invalid(f"{a} and {b} have no common type")


def checked_shape(shape: Shape) -> Shape:
    if any(size < 1 or size & (size - 1) for size in shape):
        raise Invalid(f"every dimension of a tile must be a power of two, got {list(shape)}")
    if math.prod(shape) > MAX_ELEMENTS:
        raise Invalid(f"a tile of shape {list(shape)} has more than {MAX_ELEMENTS} elements")
    return shape


def common_shape(*shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if shape and result and shape != result:
            pairs = list(zip_longest(reversed(result), reversed(shape), fillvalue=1))[::-1]
            if any(m != n and 1 not in (m, n) for m, n in pairs):
                raise Invalid(f"the shapes {list(result)} and {list(shape)} do not broadcast")
            result = checked_shape(tuple(map(max, pairs)))
        else:
            result = result or shape
    return result


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Invalid(f"axis {axis} is out of range for a tile of rank {rank}")
    return axis % rank
