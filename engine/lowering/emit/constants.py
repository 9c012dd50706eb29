"""Compile-time operators: Python's own, extended to terms over the sizes. So `//` and `%` floor."""

from __future__ import annotations

import operator
from collections.abc import Callable
from fractions import Fraction

from formalera.domains.core.dtypes import F64
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, const, equal, integers, logic, reals, select
from formalera.domains.terms.polynomials import multiply_out
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.ir.plan import Foreign
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.values import NUMBERS, RUNTIME, Value, describe, leaves, mismatch, plain, settled

_PYTHON: dict[str, Callable[[Value, Value], Value]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "min": min,
    "max": max,
}
_PREFIX: dict[str, Callable[[Value], Value]] = {
    "+": operator.pos,
    "-": operator.neg,
    "~": lambda n: -1 - operator.index(n),
}
_INTEGERS: dict[str, Callable[[Term, Term], Term]] = {
    **{symbol: _PYTHON[symbol] for symbol in ("+", "-", "*", "//", "%", "<", "<=", ">", ">=")},
    "&": lambda x, y: integers.bitwise("and", x, y),
    "|": lambda x, y: integers.bitwise("or", x, y),
    "^": lambda x, y: integers.bitwise("xor", x, y),
    "==": equal,
    "!=": lambda x, y: ~equal(x, y),
    "min": integers.minimum,
    "max": integers.maximum,
}
_CONDITIONS: dict[str, Callable[[Term, Term], Term]] = {
    "&": operator.and_,
    "|": operator.or_,
    "^": lambda x, y: select(x, ~y, y),
}
_REALS: dict[str, Callable[[Term, Term], Term]] = {
    "+": reals.add,
    "-": reals.subtract,
    "*": reals.multiply,
    "/": reals.divide,
    "min": reals.minimum,
    "max": reals.maximum,
}


def is_condition(value: Value) -> bool:
    return isinstance(value, bool) or (isinstance(value, Term) and value.sort is Sort.BOOL)


def is_real(value: Value) -> bool:
    return isinstance(value, float) or (isinstance(value, Term) and value.sort is Sort.REAL)


def as_term(value: int | float | Term) -> Term:
    """A number as a numeric term: a condition counts as 0 or 1."""
    if isinstance(value, Term):
        return select(value, ONE, ZERO) if value.sort is Sort.BOOL else value
    return reals.literal(value, F64) if isinstance(value, float) else const(int(value))


def binary(b: Builder, symbol: str, x: Value, y: Value) -> Value:
    for operand in (x, y):
        if isinstance(operand, Foreign):
            raise mismatch("a constexpr", operand)
    if not (isinstance(x, NUMBERS) and isinstance(y, NUMBERS)):
        return _on_objects(b, symbol, x, y)
    if isinstance(x, Term) or isinstance(y, Term):
        return plain(_on_terms(b, symbol, x, y))
    if isinstance(x, int) and isinstance(y, int) and _result_bits(symbol, x, y) > LIMITS.constant_size:
        raise Unsupported(f"a compile-time integer grows past {LIMITS.constant_size} bits (limit `constant_size`)")
    return python(_PYTHON[symbol], x, y)


def unary(b: Builder, symbol: str, x: Value) -> Value:
    if symbol == "not":
        return plain(~x) if isinstance(x, Term) and x.sort is Sort.BOOL else not b.flag(x)
    if not isinstance(x, NUMBERS):
        raise mismatch("a number", x)
    if not isinstance(x, Term):
        return python(_PREFIX[symbol], x)
    if symbol == "+":
        return as_term(x)
    if x.sort is Sort.REAL:
        if symbol == "~":
            raise mismatch("an integer", x)
        return reals.negative(x)
    return -as_term(x) - (1 if symbol == "~" else 0)


def python(function: Callable[..., Value], *arguments: Value) -> Value:
    """Calls one of Python's own functions. The compiler would stop at what that raises."""
    try:
        result = function(*arguments)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise Invalid(f"a compile-time expression raises {type(error).__name__}: {error}") from None
    if isinstance(result, complex):
        raise Invalid("a compile-time power is not a real number")
    return result


def _result_bits(symbol: str, x: int, y: int) -> int:
    bits = x.bit_length()
    return {"**": (bits - 1) * y, "<<": bits + y, "*": bits + y.bit_length()}.get(symbol, 0)


def _on_terms(b: Builder, symbol: str, x: Value, y: Value) -> Value:
    if is_condition(x) and is_condition(y) and symbol in _CONDITIONS:
        return _CONDITIONS[symbol](*(v if isinstance(v, Term) else logic.truth(v) for v in (x, y)))
    if symbol in ("/", "//", "%") and not is_real(y) and b.holds(equal(as_term(y), 0)):
        raise Invalid("a compile-time expression divides by zero")
    if symbol in ("**", "<<", ">>"):
        return _with_exponent(b, symbol, x, b.constant(y))
    if symbol != "/" and not (is_real(x) or is_real(y)):
        return _INTEGERS[symbol](as_term(x), as_term(y))
    if symbol in _REALS:
        return as_real(_REALS[symbol](as_term(x), as_term(y)))
    return binary(b, symbol, b.constant(x), b.constant(y))


def as_real(term: Term) -> Term | float:
    """`n / 1` and `n * 1.0` simplify to an integer term, but Python's result is a float."""
    if term.op is TermOp.CONST:
        return float(term.number)
    return term if term.sort is Sort.REAL else reals.rounded(term, F64)


def _with_exponent(b: Builder, symbol: str, x: Value, exponent: int | float) -> Value:
    if not isinstance(x, Term):
        return binary(b, symbol, x, exponent)
    if symbol != "**":
        if is_real(x):
            raise mismatch("an integer", x)
        return binary(b, "*" if symbol == "<<" else "//", x, binary(b, "<<", 1, exponent))
    if isinstance(exponent, int) and 0 <= exponent <= LIMITS.size_power and not is_real(x):
        return multiply_out([as_term(x)] * exponent)
    if not is_real(x) and b.proves(as_term(x) > 0) and (isinstance(exponent, float) or exponent < 0):
        return as_real(reals.power(as_term(x), python(Fraction, exponent)))
    return binary(b, symbol, b.constant(x), exponent)


def _on_objects(b: Builder, symbol: str, x: Value, y: Value) -> Value:
    """Tuples, strings, types and None."""
    if symbol in ("==", "!="):
        same = _equal(b, x, y)
        return same if symbol == "==" else not same
    if symbol == "*" and isinstance(x, tuple):
        y = b.integer(y)
        length = len(x) * y
    elif symbol == "+" and isinstance(x, (tuple, str)) and type(x) is type(y):
        length = len(x) + len(y)
    else:
        raise Unsupported(f"`{symbol}` on {describe(x)} and {describe(y)} is not modelled")
    if length > LIMITS.constant_size:
        raise Unsupported(f"a compile-time sequence grows past {LIMITS.constant_size} items (limit `constant_size`)")
    return _PYTHON[symbol](x, y)


def _equal(b: Builder, x: Value, y: Value) -> bool:
    if any(isinstance(leaf, (*RUNTIME, Foreign)) for leaf in leaves(settled((x, y)))):
        raise Unsupported(f"comparing {describe(x)} with {describe(y)} is not modelled")
    if isinstance(x, tuple) and isinstance(y, tuple):
        return len(x) == len(y) and all(b.flag(binary(b, "==", *pair)) for pair in zip(x, y, strict=True))
    return bool(x == y)
