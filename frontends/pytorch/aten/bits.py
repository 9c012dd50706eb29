"""Shifts, and views of integers in another dtype, which may be a float's."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import reduce

from formalera.domains.core.dtypes import BF16, BOOL, F8E4M3, F8E5M2, F16, F32, I8, I16, I32, DType
from formalera.domains.terms import ONE, ZERO, Term, const, equal, integers, reals, select
from formalera.domains.terms.polynomials import add_up
from formalera.frontends.pytorch.aten.arrays import (
    Formula,
    Index,
    NoFormula,
    Operand,
    elementwise,
    promoted,
    require,
    tabulate,
)
from formalera.frontends.pytorch.aten.table import rules

_WORDS = {F8E4M3: I8, F8E5M2: I8, F16: I16, BF16: I16, F32: I32}


def _shift(direction: str) -> Callable[[Operand, Operand], Formula]:
    def operation(x: Operand, other: Operand) -> Formula:
        if not (dtype := promoted(x, other)).is_integer:
            raise NoFormula(f"on {dtype}")

        def element(n: Term, count: Term) -> Term:
            """Under a count that is negative or too large, every bit is shifted out."""
            emptied = ZERO if direction == "left" else select(n < 0, const(-1), ZERO)
            value = select((count >= 0) & (count < dtype.bits), integers.shifted(direction, n, count), emptied)
            return integers.wrap(value, dtype.limits) if direction == "left" else value

        return elementwise(element, dtype, x, other)

    return operation


def _decoded(word: Term, dtype: DType) -> Term:
    """The float whose bits are those of a signed integer. Each product is of powers of 2, and so is exact."""
    places, width = dtype.precision - 1, dtype.bits - dtype.precision
    fraction, exponent = word % (1 << places), word // (1 << places) % (1 << width)
    share, bias = reals.multiply(fraction, const(Fraction(1, 1 << places))), 1 - dtype.min_exponent
    *low, top = (exponent // (1 << bit) % 2 >= 1 for bit in range(width))
    steps = [(is_set, min(1 << bit, 32)) for bit, is_set in enumerate(low) for _ in range(max(1, 1 << bit >> 5))]
    scale = reduce(
        reals.multiply, (select(is_set, const(1 << step), ONE) for is_set, step in steps)
    )  # Each fits int64.
    scale = reals.multiply(scale, select(top, const(2), const(Fraction(1, 1 << bias))))
    tiny = reals.multiply(share, const(Fraction(2, 1 << bias)))
    size, is_last = select(exponent >= 1, reals.multiply(reals.add(ONE, share), scale), tiny), exponent >= 2 * bias + 1
    if dtype == F8E4M3:  # It has no infinity, and one NaN of each sign.
        size = select(is_last & (fraction >= 7), reals.NAN, size)
    else:
        size = select(is_last, select(fraction >= 1, reals.NAN, reals.INFINITY), size)
    return select(word < 0, reals.negative(size), size)


def reinterpreted(x: Formula, dtype: DType) -> Formula:
    """The low bits of a word come first in memory."""
    if x.dtype == dtype:
        return x
    if x.dtype.is_integer and dtype in _WORDS:
        words = reinterpreted(x, _WORDS[dtype])
        return Formula(words.sizes, dtype, _decoded(words.element, dtype))
    if x.dtype.is_float or dtype.is_float or dtype == BOOL:
        raise NoFormula(f"of {x.dtype} as {dtype}")
    old, new = max(x.dtype.bits, 8), dtype.bits
    if old == new or x.dtype == BOOL:
        if old != new:
            raise NoFormula("from booleans to wider integers")
        return x.to(dtype)
    if not x.rank:
        raise RuntimeError("a tensor of no dimensions cannot be viewed in a dtype of another size")
    parts, (*outer, last) = max(old, new) // min(old, new), x.sizes

    def part(at: Index) -> Term:
        word = x[[*at[:-1], at[-1] // parts]]
        return integers.wrap(integers.shifted("right", word, at[-1] % parts * new), dtype.limits)

    def whole(at: Index) -> Term:
        *low, top = (x[[*at[:-1], at[-1] * parts + k]] for k in range(parts))
        half = 1 << old - 1 if dtype.limits[0] else 0  # Only the top digit has a sign.
        digits = [*(digit % (1 << old) for digit in low), (top + half) % (1 << old) - half]
        return add_up(digit * (1 << old * k) for k, digit in enumerate(digits))

    if old > new:
        return tabulate([*outer, last * parts], dtype, part)
    require(equal(last % parts, 0), f"the last size is not a multiple of {parts}")
    return tabulate([*outer, last // parts], dtype, whole)


rules({"__lshift__ bitwise_left_shift": _shift("left"), "__rshift__ bitwise_right_shift": _shift("right")})
