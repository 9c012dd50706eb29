"""A float operation as the device computes it, lane by lane.

A correctly rounded operation is exact to the bit. An approximate one is the correctly rounded result of the steps that
lose most, so it may differ from the device's in the last bits, but stays within `accuracy_of`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from formalera.domains.core.accuracy import COMPOUND, Accuracy, accuracy_of
from formalera.domains.core.dtypes import F32, F64, DType
from formalera.domains.core.primitives import Op, Primitive
from formalera.engine.refute.replay.operations import MATH
from formalera.engine.refute.replay.tiles import Array

_OPERATORS: dict[Primitive, Callable[..., Array]] = {
    Primitive.ADD: np.add,
    Primitive.SUBTRACT: np.subtract,
    Primitive.MULTIPLY: np.multiply,
    Primitive.DIVIDE: np.divide,
    Primitive.CAST: np.asarray,
}
LANEWISE = frozenset({*_OPERATORS, Primitive.MATH})
_DIRECTIONS: dict[str, np.ufunc] = {"rz": np.trunc, "rd": np.floor, "ru": np.ceil}
_SMALLEST = 2.0**F32.min_exponent
_LOG2_E, _PER_TURN = float(np.float32(math.log2(math.e))), float(np.float32(1 / math.tau))


def rounded(values: Array, dtype: DType, mode: str = "rn") -> Array:
    """The values of `dtype` that a rounding mode gives, in the same storage, which is wider."""
    if mode not in _DIRECTIONS and dtype in (F32, F64):
        return np.asarray(values).astype(f"f{dtype.bits // 8}").astype(values.dtype)
    direction = _DIRECTIONS.get(mode, np.rint)
    last_place = np.maximum(np.frexp(values)[1] - 1, dtype.min_exponent) + 1 - dtype.precision
    result = np.ldexp(direction(np.ldexp(values, -last_place)), last_place)
    overflows = np.isinf(values) | (direction(np.copysign(0.75, values)) != 0)  # It is rounded away from zero.
    beyond = np.copysign(np.where(overflows, np.inf, dtype.largest), values)
    return np.where(np.abs(result) > dtype.largest, beyond, result)


def flushed(values: Array) -> Array:
    return np.where(np.abs(values) < _SMALLEST, values * 0, values)


def lanewise(op: Op, *operands: Array) -> Array:
    """A fused result is left in a wider format, for the operation that rounds it."""
    dtype, accuracy = op.out.dtype, accuracy_of(op)
    # Rounding twice is harmless with twice the bits, but a 64-bit integer needs all of its own.
    is_long = any(r.dtype.bits == 64 for r in (op.out, *op.operands))
    is_plain = dtype == F64 and accuracy.mode == "rn" and accuracy.relative and op.primitive is not Primitive.CAST
    wide: type[np.floating[Any]] = np.longdouble if is_long and not is_plain else np.float64
    arguments = [
        part.astype(np.promote_types(part.dtype, wide) if part.dtype.kind == "f" else wide) for part in operands
    ]
    if accuracy.flushes:  # Only a fused operand is wider than float32, and that is never flushed.
        arguments = [flushed(a) if part.itemsize == 4 else a for a, part in zip(arguments, operands, strict=True)]
    value = np.asarray(_unrounded(op, accuracy, *arguments))
    if op.routine.name in ("fused", "squaring"):
        return value
    if accuracy.saturates and accuracy.mode == "rn":
        value = np.clip(value, -dtype.largest, dtype.largest)
    value = rounded(np.asarray(value), dtype, accuracy.mode)
    return (flushed(value) if accuracy.flushes else value).astype(np.float64 if dtype == F64 else np.float32)


def _unrounded(op: Op, accuracy: Accuracy, *arguments: Array) -> Array:
    if op.routine.name == "erfc":  # Of the function's own argument: 1 - erf(x) would cancel.
        return np.asarray(np.vectorize(math.erfc, otypes=[np.float64])(arguments[0]))
    if op.primitive is Primitive.MATH:
        (x,) = arguments
        if op.routine.name == "fast" and op.attribute in ("log", "log2"):  # Its result is in fixed point.
            return np.asarray(np.ceil(np.log2(x) * 2**23) / 2**23 * (math.log(2) if op.attribute == "log" else 1))
        if not accuracy.argument or op.routine.name in COMPOUND:
            return MATH[op.attribute](x)
        if op.attribute == "exp":
            return np.asarray(np.exp2(rounded(np.asarray(x * _LOG2_E), F32)))
        turns = rounded(np.asarray(x * _PER_TURN), F32, "rz")
        return MATH[op.attribute](np.trunc(np.fmod(turns, 1) * 2**25) / 2**25 * math.tau)  # Fixed point too.
    if op.primitive is Primitive.DIVIDE and accuracy.mode == "approx" and op.routine.name != "tan":
        dividend, divisor = arguments  # It multiplies by a rounded reciprocal, so x / x may not be 1.
        fraction, exponent = np.frexp(divisor)
        reciprocal = np.ldexp(rounded(np.asarray(1 / fraction), F32), -exponent)
        return np.asarray(dividend * np.where(np.abs(divisor) > accuracy.largest_divisor, 0 * reciprocal, reciprocal))
    value = _OPERATORS[op.primitive](*arguments)
    if accuracy.mode in _DIRECTIONS and op.primitive in (Primitive.ADD, Primitive.SUBTRACT):
        # An addend that even the wide sum loses still decides the direction. Knuth's two-sum finds it.
        a, b = arguments[0], arguments[1] if op.primitive is Primitive.ADD else -arguments[1]
        lost = (a - (value - (value - a))) + (b - (value - a))
        return np.where(np.abs(lost) > 0, np.nextafter(value, np.copysign(np.inf, lost)), value)
    return value


def add_in_turn(dtype: DType, cells: Array, positions: Array, addends: Array) -> None:
    """Atomic additions, each rounded to `dtype`, in the order of the lanes."""
    if dtype.bits >= 32:
        flush = flushed if dtype == F32 else np.asarray
        np.add.at(cells, positions, flush(addends))
        cells[positions] = flush(cells[positions])
        return
    distinct, slots = np.unique(positions, return_inverse=True)
    if len(distinct) == len(positions):
        cells[positions] = dtype.round(cells[positions].astype(np.float64) + addends)
        return
    # numpy has no bfloat16. Veltkamp's splitting rounds a Python float, and a sum that is subnormal is exact.
    totals, splitter = cells[distinct].tolist(), 2.0 ** (F64.precision - dtype.precision) + 1
    for slot, addend in zip(slots.tolist(), addends.tolist(), strict=True):
        exact = totals[slot] + addend
        scaled = exact * splitter
        nearest = scaled - (scaled - exact)
        totals[slot] = nearest if abs(nearest) <= dtype.largest else exact * math.inf
    cells[distinct] = totals
