"""Builds the terms of a hostile Plan.

A Plan needs only arithmetic on the sizes. Each term goes through the ordinary constructors, so it is canonical,
and there is no way to spell a read, a binder, or a node that asserts a fact (`within`, `unknown`, `opaque`).
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from fractions import Fraction
from typing import Any

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import FALSE, TRUE, Sort, Term, all_of, any_of, const, equal, integers, logic, reals, var
from formalera.domains.terms.polynomials import combine, multiply_out
from formalera.engine.ir.serial import FormatError

_MOST_BITS = 4096
_HIGHEST_POWER = 64
_INTEGERS, _CONDITIONS, _NUMBERS = {Sort.INT}, {Sort.BOOL}, {Sort.INT, Sort.REAL}


def _number(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds or max(value.numerator.bit_length(), value.denominator.bit_length()) > _MOST_BITS:
        raise ValueError("a number is of the wrong kind, or too long")
    return value


def _exponent(value: Any, *kinds: type) -> Any:
    if not 0 < abs(_number(value, *kinds)) <= _HIGHEST_POWER:
        raise ValueError("an exponent is out of range")
    return value


def _format(dtype: Any) -> DType:
    if not (isinstance(dtype, DType) and dtype.is_float):
        raise ValueError("a float's format is expected")
    return dtype


def _product(exponents: Any, *atoms: Term) -> Term:
    return multiply_out(a for a, e in zip(atoms, exponents, strict=True) for _ in range(abs(_exponent(e, int))))


def _plain(constructor: Callable[..., Term]) -> Callable[..., Term]:
    return lambda data, *args: constructor(*args)


# For each op: the sorts that its arguments may have, and `build(data, *args)`.
_OPS: dict[str, tuple[set[Sort], Callable[..., Term]]] = {
    "const": (set(), lambda value: const(_number(value, int, Fraction))),
    "poly": (_INTEGERS, lambda weights, *args: combine(zip(args, [_number(w, int) for w in weights], strict=True))),
    "product": (_INTEGERS, _product),
    "floordiv": (_INTEGERS, _plain(integers.floordiv)),
    "mod": (_INTEGERS, _plain(integers.mod)),
    "min": (_INTEGERS, _plain(integers.minimum)),
    "max": (_INTEGERS, _plain(integers.maximum)),
    "bitwise": (_INTEGERS, lambda name, a, b: integers.bitwise({n: n for n in integers.BITWISE}[name], a, b)),
    "true": (set(), lambda data: TRUE),
    "false": (set(), lambda data: FALSE),
    "nonnegative": (_INTEGERS, _plain(logic.nonnegative)),
    "zero": (_INTEGERS, lambda data, term: equal(term, 0)),
    "not": (_CONDITIONS, _plain(logic.negate)),
    "and": (_CONDITIONS, lambda data, *parts: all_of(parts)),
    "or": (_CONDITIONS, lambda data, *parts: any_of(parts)),
    "literal": (set(), lambda data: reals.literal(float(data[0]), _format(data[1]))),
    "add": (_NUMBERS, _plain(reals.add)),
    "multiply": (_NUMBERS, _plain(reals.multiply)),
    "negative": (_NUMBERS, _plain(reals.negative)),
    "exp": (_NUMBERS, _plain(reals.exp)),
    "log": (_NUMBERS, _plain(reals.log)),
    "power": (_NUMBERS, lambda exponent, base: reals.power(base, _exponent(exponent, int, Fraction))),
    "rounded": (_NUMBERS, lambda dtype, value: reals.rounded(value, _format(dtype))),
}


def builder(sizes: Collection[Term]) -> Callable[..., Term]:
    """For `serial.loads`. The only variables are `sizes`."""
    names = {size.data for size in sizes}

    def build(op: str, sort: Sort, args: tuple[Term, ...], data: Any) -> Term:
        if op == "var" and data in names:
            return var(data)
        if op not in _OPS or any(arg.sort not in _OPS[op][0] for arg in args):
            raise FormatError(f"a term `{str(op)[:20]}` is not arithmetic on the task's sizes")
        return _OPS[op][1](data, *args)

    return build
