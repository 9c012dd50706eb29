"""A matrix product of floats as the device sums it.

A tensor core takes 256 bits of each row and column at a time. It aligns their exact products and the accumulator to the
largest exponent, cuts each off, adds them, and cuts the sum off (Khattak and Mikaitis, arXiv 2512.07004).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from formalera.domains.core.accuracy import operand_format, products_of
from formalera.domains.core.dtypes import BF16, BF16X3, F16, F22, F32, TF32, DType
from formalera.domains.core.primitives import Op
from formalera.engine.refute.replay.device import rounded
from formalera.engine.refute.replay.tiles import Array, repeats

_BLOCK_BITS = 256
_ROUNDING = 16  # Lanes of a plain operation that cost as much as one step of one sum.
_NO_EXPONENT = -1000  # That of 0, which takes no part in the alignment.


def product(dot: Op, left: Array, right: Array, start: Array | None, spend: Callable[[int], None]) -> Array:
    """`start + left @ right`, where the products are added to `start` in turn. `spend` is told of the lanes."""
    shapes = (*left.shape[:-1], 1), (*right.shape[:-2], 1, right.shape[-1]), np.shape(0 if start is None else start)
    start = np.zeros((1, 1)) if start is None else start
    if repeats(left, -2) and repeats(start, -2):
        left, start = left[..., :1, :], start[..., :1, :]
    if repeats(right, -1) and repeats(start, -1):
        right, start = right[..., :1], start[..., :1]
    return np.broadcast_to(_distinct(dot, left, right, start, spend), np.broadcast_shapes(*shapes))


def _distinct(dot: Op, left: Array, right: Array, start: Array, spend: Callable[[int], None]) -> Array:
    storage, (rows, columns) = left.dtype, (slice(None), slice(None))
    shape = np.broadcast_shapes((*left.shape[:-1], 1), (*right.shape[:-2], 1, right.shape[-1]), start.shape)
    result = np.broadcast_to(start, shape).astype(np.float64)
    if len(shape) == 2:  # Masks leave most of a small call's tile 0.
        rows, columns = _live(left, right, 1), _live(right, left, 0)
    left, right = left[..., rows, :].astype(np.float64), right[..., columns].astype(np.float64)
    total = result[..., rows, columns]
    if total.size and (inner := np.flatnonzero(_any_along(left, -1) | _any_along(right, -2))).size:
        used = int(inner[-1]) + 1
        result[..., rows, columns] = _summed(dot, left[..., :used], right[..., :used, :], total, spend)
    return result.astype(storage)


def _any_along(matrix: Array, axis: int) -> Array:
    return np.asarray(np.moveaxis(matrix, axis, 0).reshape(matrix.shape[axis], -1).any(1))


def _live(matrix: Array, other: Array, inner_axis: int) -> slice:
    """The rows or columns up to the last whose products may not all be 0."""
    if not np.isfinite(other).all():
        return slice(None)
    return slice(int(np.flatnonzero(matrix.any(inner_axis)).max(initial=-1)) + 1)


def _summed(dot: Op, left: Array, right: Array, total: Array, spend: Callable[[int], None]) -> Array:
    dtype, routine, inner = dot.out.dtype, dot.routine.name, left.shape[-1]
    if routine == "serial":
        for k in range(inner):
            spend(total.size)
            total = rounded(total + left[..., k, None] * right[..., None, k, :], dtype)
        return total
    if routine == "short":
        return _short(dot, left, right, total, spend)
    block, pairs = _BLOCK_BITS // max(dot.operands[0].dtype.bits, 16), [(left, right)]
    if operand_format(dot) == TF32:
        pairs = [(rounded(left, TF32, "rz"), rounded(right, TF32, "rz"))]
    elif operand_format(dot) == BF16X3:
        (a, low_a), (b, low_b) = _split(left), _split(right)
        block, pairs = _BLOCK_BITS // BF16.bits, [(low_a, b), (a, low_b), (a, b)]
    for number, (a, b) in enumerate(pairs, 1):
        for k in range(0, inner, block):  # The alignment keeps two bits more than float32 has, so it is left out.
            spend(_ROUNDING * total.size)
            exact = total + a[..., k : k + block] @ b[..., k : k + block, :]
            total = rounded(exact, dtype, "rn" if dtype == F16 else "rz")
        if number < len(pairs):  # An infinity's low part is NaN, which Triton drops.
            total = np.where(np.isnan(total), 0, total)
    return total


def _split(values: Array) -> tuple[Array, Array]:
    high = rounded(values, BF16)
    return high, rounded(values - high, BF16)


def _exponents(values: Array, dtype: DType) -> Array:
    return np.where(values == 0, _NO_EXPONENT, np.maximum(np.frexp(values)[1] - 1, dtype.min_exponent))


def _short(dot: Op, left: Array, right: Array, total: Array, spend: Callable[[int], None]) -> Array:
    """Of fp8 operands. A product's exponent is the sum of its factors', even if its significand reaches 2."""
    block, run, inner = _BLOCK_BITS // 8, products_of(dot), left.shape[-1]
    of_left, of_right = _exponents(left, dot.operands[0].dtype), _exponents(right, dot.operands[1].dtype)
    promoted = np.zeros_like(total)
    for k in range(0, inner, block):
        part = slice(k, k + block)
        products = left[..., part, None] * right[..., None, part, :]
        spend(products.size)
        largest = (of_left[..., part, None] + of_right[..., None, part, :]).max(-2)
        scale = np.ldexp(1.0, F22.precision - 1 - np.maximum(largest, _exponents(total, F32)).clip(F32.min_exponent))
        aligned = np.trunc(products * scale[..., None, :]).sum(-2) + np.trunc(total * scale)
        total = rounded(aligned / scale, F22, "rz")
        if (k + block) % run == 0 or k + block >= inner:
            promoted, total = rounded(promoted + total, F32), np.zeros_like(total)
    return promoted
