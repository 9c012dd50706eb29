"""Shifts, and views of integers in another dtype."""

from __future__ import annotations

from collections.abc import Callable

from formalera.domains.core.dtypes import BOOL, DType
from formalera.domains.terms import ZERO, Term, const, equal, integers, select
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


def reinterpreted(x: Formula, dtype: DType) -> Formula:
    """The low bits of a word come first in memory."""
    if x.dtype == dtype:
        return x
    if x.dtype.is_float or dtype.is_float or dtype == BOOL:
        raise NoFormula("to booleans, or between floats and integers or other floats,")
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
