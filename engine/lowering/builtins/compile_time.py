"""Python's own builtins, `math`, and the rest of what the compiler evaluates itself."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial, reduce

from formalera.domains.core.dtypes import BOOL, DTYPES, DType
from formalera.domains.core.primitives import Register
from formalera.domains.terms import Term, reals
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.ir.plan import Builtin
from formalera.engine.lowering.builtins.shapes import dtype_argument
from formalera.engine.lowering.builtins.table import builtin
from formalera.engine.lowering.emit import constants, operators
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.values import (
    NUMBERS,
    Pointer,
    PointerType,
    Value,
    Window,
    describe,
    mismatch,
    plain,
    settled,
)

evaluated = partial(builtin, compile_time=True)


@dataclass(frozen=True, slots=True, eq=False)
class LoopRange:
    start: Value
    stop: Value
    step: Value
    stages: int | None = None


@evaluated("python.range")
@builtin("tl.static_range")
def span(b: Builder, arg1: Value, arg2: Value = None, step: Value = None) -> LoopRange:
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    return LoopRange(start, stop, 1 if step is None else step)


@builtin("tl.range")
def scheduled_span(
    b: Builder,
    arg1: Value,
    arg2: Value = None,
    step: Value = None,
    num_stages: Value = None,
    loop_unroll_factor: Value = None,
    disallow_acc_multi_buffer: Value = False,
    flatten: Value = False,
    warp_specialize: Value = False,
    disable_licm: Value = False,
) -> LoopRange:
    unrolls = loop_unroll_factor is not None and b.integer(loop_unroll_factor) > 1
    options = {"warp_specialize": b.flag(warp_specialize), "flatten": b.flag(flatten), "loop_unroll_factor": unrolls}
    for name in filter(options.get, options):
        b.uses(name)
    return replace(span(b, arg1, arg2, step), stages=None if num_stages is None else b.integer(num_stages))


@builtin("tl.condition")
def loop_condition(b: Builder, arg1: Value, disable_licm: Value = False) -> Value:
    return arg1


@evaluated("tl.constexpr")
def constexpr(b: Builder, value: Value) -> Value:
    return value


@builtin("tl.static_assert")
def static_assert(b: Builder, cond: Value, msg: Value = "") -> None:
    if not constants.is_condition(cond):
        raise mismatch("a constexpr bool", cond)
    if not b.flag(cond):
        raise Invalid(f"a `tl.static_assert` fails{f': {msg}' if msg and isinstance(msg, str) else ''}")


@evaluated("tl.pointer_type")
def pointer_type(b: Builder, element_ty: Value) -> Value:
    return PointerType(dtype_argument(element_ty))


@evaluated("tl.get_int_dtype", "tl._get_int_dtype")
def get_int_dtype(b: Builder, bitwidth: Value, signed: Value) -> Value:
    name = f"{'i' if b.flag(signed) else 'u'}{b.integer(bitwidth)}"
    return BOOL if b.integer(bitwidth) == 1 else constants.python(DTYPES.__getitem__, name)


def _number(value: Value) -> Value:
    if not isinstance(value, NUMBERS):
        raise mismatch("a constexpr number", value)
    return value


@evaluated("triton.cdiv")
def cdiv(b: Builder, x: Value, y: Value) -> Value:
    padded = constants.binary(b, "+", _number(x), constants.binary(b, "-", _number(y), 1))
    return constants.binary(b, "//", padded, y)


def _bit_length(b: Builder, value: Value) -> int:
    """Of a non-negative integer. The sizes are split only where it changes."""
    if not isinstance(value, Term) or constants.is_real(value):
        return b.integer(value).bit_length()
    term = constants.as_term(value)
    for bits in range(max(b.least(term), 0).bit_length(), 65):
        if b.holds(term < 1 << bits):
            return bits
    raise Unsupported(f"the compile-time {term} may exceed 64 bits")


@builtin("int.bit_length")
def bit_length(b: Builder, value: Value) -> Value:
    return _bit_length(b, absolute(b, value))


@evaluated("triton.next_power_of_2")
def next_power_of_2(b: Builder, n: Value) -> Value:
    return 1 << _bit_length(b, n - 1) if b.flag(constants.binary(b, ">", _number(n), 0)) else 0


@evaluated("tl._log2")
def floor_log2(b: Builder, i: Value) -> Value:
    return _bit_length(b, constants.binary(b, "max", _number(i), 1)) - 1


def _extreme(symbol: str, b: Builder, *values: Value) -> Value:
    if len(values) < 2:
        raise Unsupported(f"`{symbol}` is modelled only for two or more arguments")
    if any(isinstance(value, Register) for value in values):
        return reduce(partial(operators.runtime, b, symbol), values)
    return reduce(partial(operators.binary, b, symbol), values)


evaluated("python.min")(partial(_extreme, "min"))
evaluated("python.max")(partial(_extreme, "max"))


@evaluated("python.abs")
def absolute(b: Builder, value: Value) -> Value:
    return constants.binary(b, "max", _number(value), constants.unary(b, "-", value))


@evaluated("python.float")
def to_float(b: Builder, value: Value) -> Value:
    if isinstance(value, Term):
        return constants.as_real(constants.as_term(value))
    return constants.python(float, value if isinstance(value, str) else _number(value))


@evaluated("python.int")
def to_int(b: Builder, value: Value) -> Value:
    if isinstance(value, Term) and not constants.is_real(value):
        return plain(constants.as_term(value))
    return constants.python(int, value if isinstance(value, str) else b.constant(_number(value)))


@evaluated("python.bool")
def to_bool(b: Builder, value: Value) -> Value:
    return b.flag(value)


@evaluated("python.len")
def length(b: Builder, value: Value) -> Value:
    if not isinstance(value, (tuple, str)):
        raise mismatch("a tuple", value)
    return len(value)


@evaluated("python.list", "python.tuple", "tl.tuple")
def to_tuple(b: Builder, value: Value) -> Value:
    if not isinstance(value, tuple):
        raise Unsupported(f"making a list from {describe(value)} is not modelled")
    return value


@evaluated("python.isinstance")
def is_instance(b: Builder, value: Value, kind: Value) -> Value:
    """Python's builtins see a constexpr's bare value."""
    is_descriptor = isinstance(value, Window) and value.is_descriptor
    is_known = is_descriptor or value is None or isinstance(value, (*NUMBERS, Register, Pointer, DType, str, tuple))
    tests = {
        Builtin("tl.tensor"): isinstance(settled(value), (Register, Pointer)),
        Builtin("tl.tensor_descriptor"): is_descriptor,
        Builtin("python.int"): isinstance(value, NUMBERS) and not constants.is_real(value),
        Builtin("python.float"): constants.is_real(value),
    }
    if kind not in tests or not is_known:
        raise Unsupported(f"`isinstance` of {describe(value)} and {describe(kind)} is not modelled")
    return tests[kind]


def _math(name: str, b: Builder, *arguments: Value) -> Value:
    match arguments:
        case [Term() as term] if name in ("sqrt", "log", "exp") and not constants.is_real(term):
            if b.proves(constants.as_term(term) > 0):
                return constants.as_real(reals.FUNCTIONS[name](constants.as_term(term)))
    return constants.python(getattr(math, name), *(b.constant(_number(argument)) for argument in arguments))


for _name in "sqrt exp exp2 log log2 log10 log1p pow sin cos tanh erf floor ceil fabs gcd isinf isnan".split():  # noqa: SIM905
    evaluated(f"math.{_name}")(partial(_math, _name))
