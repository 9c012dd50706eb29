"""NVIDIA's libdevice. Its functions promote nothing: the operands must match an overload exactly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from formalera.domains.core.accuracy import ROUNDINGS
from formalera.domains.core.dtypes import BOOL, DTYPES, F32, F64, I32, I64, U32, U64, DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import FUSED, PLAIN, Primitive, Register, Routine
from formalera.engine.ir.errors import Invalid
from formalera.engine.lowering.builtins.table import builtin
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.values import Value

_Overloads = dict[tuple[DType, ...], DType]
_Meaning = Callable[..., Register]  # Of the Builder and the operands.


def _uniform(arity: int, dtypes: Sequence[DType] = (F32, F64), result: DType | None = None) -> _Overloads:
    return {(dtype,) * arity: result or dtype for dtype in dtypes}


def _call(name: str, overloads: _Overloads, meaning: _Meaning | None, b: Builder, *arguments: Value) -> Register:
    tiles = [b.tile(argument) for argument in arguments]
    dtypes = tuple(tile.dtype for tile in tiles)
    if dtypes not in overloads:
        raise Invalid(f"`libdevice.{name}` has no overload for ({', '.join(map(str, dtypes))})")
    return meaning(b, *tiles) if meaning else b.opaque(f"libdevice.{name}", overloads[dtypes], *tiles)


def _define(names: str, overloads: _Overloads, meaning: _Meaning | None = None) -> None:
    for name in names.split():
        builtin(f"libdevice.{name}", opaque=meaning is None)(partial(_call, name, overloads, meaning))


def _rounded(name: str) -> str:
    return " ".join(f"{name}_{mode}" for mode in ROUNDINGS)


def _primitive(primitive: Primitive, routine: Routine = PLAIN) -> _Meaning:
    return lambda b, *tiles: b.map(primitive, *tiles, routine=routine)


def _math(name: str, routine: Routine = PLAIN) -> _Meaning:
    return lambda b, x: b.map(Primitive.MATH, x, attribute=name, routine=routine)


def _reciprocal(routine: Routine, b: Builder, x: Register) -> Register:
    return b.map(Primitive.DIVIDE, b.number(1, x.dtype), x, routine=routine)


def _fma(routine: Routine, b: Builder, x: Register, y: Register, z: Register) -> Register:
    return b.map(Primitive.ADD, b.map(Primitive.MULTIPLY, x, y, routine=FUSED), z, routine=routine)


def _erfc(b: Builder, x: Register) -> Register:
    return b.map(Primitive.SUBTRACT, b.number(1, x.dtype), _math("erf", FUSED)(b, x), routine=Routine("erfc"))


def _tan(b: Builder, x: Register) -> Register:
    return b.map(Primitive.DIVIDE, _math("sin", FUSED)(b, x), _math("cos", FUSED)(b, x), routine=Routine("tan"))


def _trunc(b: Builder, x: Register) -> Register:
    negative = b.map(Primitive.LESS, x, b.number(0, x.dtype))
    return b.map(Primitive.SELECT, negative, _math("ceil")(b, x), _math("floor")(b, x))


def _round(b: Builder, x: Register) -> Register:
    """Ties go away from 0. The half is added exactly, for which the replay has room only beyond float32."""
    if x.dtype != F32:
        return b.opaque("libdevice.round", x.dtype, x)
    negative = b.map(Primitive.LESS, x, b.number(0, x.dtype))
    below, above = (b.map(Primitive.ADD, x, b.number(half, x.dtype), routine=FUSED) for half in (-0.5, 0.5))
    return b.map(Primitive.SELECT, negative, _math("ceil")(b, below), _math("floor")(b, above))


def _saturate(b: Builder, x: Register) -> Register:
    """Clamps to 0..1. A NaN gives 0, as in PTX's `cvt.sat`, so the maximum comes first and drops it."""
    not_negative = b.map(Primitive.MAXIMUM, x, b.number(0, x.dtype), attribute=False)
    return b.map(Primitive.MINIMUM, not_negative, b.number(1, x.dtype), attribute=False)


def _against_infinity(comparison: Primitive) -> _Meaning:
    return lambda b, x: b.map(comparison, b.map(Primitive.ABS, x), b.number(float("inf"), x.dtype))


for _name in "exp exp2 expm1 log log2 log1p sqrt rsqrt tanh erf sin cos floor ceil rint".split():  # noqa: SIM905
    _define(_name, _uniform(1), _math(_name, Routine("library")))
for _name in ("exp", "log", "log2", "sin", "cos"):
    _define(f"fast_{_name}f", _uniform(1, [F32]), _math(_name, Routine("fast")))
for _mode in ROUNDINGS:
    _routine = Routine(_mode, flushes=True)  # Triton links libdevice with flush-to-zero on.
    for _name, _op in (("add", "ADD"), ("sub", "SUBTRACT"), ("mul", "MULTIPLY"), ("div", "DIVIDE")):
        _define(f"{_name}_{_mode}", _uniform(2), _primitive(Primitive[_op], _routine))
    _define(f"sqrt_{_mode}", _uniform(1), _math("sqrt", _routine))
    _define(f"rcp_{_mode}", _uniform(1), partial(_reciprocal, _routine))
    _define(f"fma_{_mode}", _uniform(3), partial(_fma, _routine))
_define("fma", _uniform(3), partial(_fma, Routine("rn", flushes=True)))
_define("rsqrt_rn", _uniform(1, [F32]), _math("rsqrt", Routine("rn", flushes=True)))
_define("fast_dividef", _uniform(2, [F32]), _primitive(Primitive.DIVIDE, Routine("fast")))
_define("nearbyint", _uniform(1), _math("rint"))
_define("erfc", _uniform(1), _erfc)
_define("tan", _uniform(1), _tan)
_define("trunc", _uniform(1), _trunc)
_define("round", _uniform(1), _round)
_define("saturatef", _uniform(1, [F32]), _saturate)
_define("abs", _uniform(1, [I32, I64, F32, F64]), _primitive(Primitive.ABS))
_define("isnan", _uniform(1, result=BOOL), lambda b, x: b.map(Primitive.NOT, b.map(Primitive.EQUAL, x, x)))
_define("isinf", _uniform(1, result=BOOL), _against_infinity(Primitive.EQUAL))
_define("finitef", _uniform(1, [F32], BOOL), _against_infinity(Primitive.LESS))
_define("isfinited", _uniform(1, [F64], BOOL), _against_infinity(Primitive.LESS))


@builtin("libdevice.pow")
def power(b: Builder, base: Value, exponent: Value) -> Value:
    small = isinstance(exponent, (int, float)) and exponent in range(1, LIMITS.libdevice_power + 1)
    last = Routine("small pow")

    def product(b: Builder, x: Register, _: Register) -> Register:
        rest = reduce(
            partial(b.map, Primitive.MULTIPLY, routine=FUSED), [x] * (int(exponent) - 1) or [b.number(1, x.dtype)]
        )
        return b.map(Primitive.MULTIPLY, rest, x, routine=last)

    def root(b: Builder, x: Register, _: Register) -> Register:
        return _math("sqrt" if exponent == 0.5 else "rsqrt", last)(b, x)

    def general(b: Builder, x: Register, y: Register) -> Register:
        """exp(y * log x), for x > 0."""
        of_base = _math("log", FUSED if y.dtype.is_float else Routine("squaring"))(b, x)
        logarithm = b.map(Primitive.MULTIPLY, b.cast(y, x.dtype), of_base, routine=FUSED)
        value = _math("exp", Routine("pow"))(b, logarithm)
        rest = _call("pow", overloads, None, b, x, y)
        return b.map(Primitive.SELECT, b.map(Primitive.LESS, b.number(0, x.dtype), x), value, rest)

    is_root = isinstance(exponent, float) and abs(exponent) == 0.5
    overloads = {**_uniform(2), (F32, I32): F32, (F64, I32): F64}
    return _call("pow", overloads, product if small else root if is_root else general, b, base, exponent)


# The rest have a type but no modelled value.
_define(
    "sinpi cospi exp10 cosh sinh atan asin acos log10 acosh asinh atanh cbrt rcbrt j0 j1 y0 y1 cyl_bessel_i0"
    " cyl_bessel_i1 erfinv erfcx erfcinv normcdfinv normcdf lgamma tgamma logb",
    _uniform(1),
)
_define("fast_tanf fast_exp10f fast_log10f", _uniform(1, [F32]))
_define("copysign nextafter atan2 hypot rhypot fmod remainder fdim", _uniform(2))
_define("fast_powf", _uniform(2, [F32]))
_define("norm3d rnorm3d", _uniform(3))
_define("norm4d rnorm4d", _uniform(4))
_define("ldexp scalbn", {(F32, I32): F32, (F64, I32): F64})
_define("jn yn", {(I32, F32): F32, (I32, F64): F64})
_define("signbit ilogb", _uniform(1, result=I32))
_define("llrint llround", _uniform(1, result=I64))
_define("clz popc ffs", _uniform(1, [I32, I64], I32))
_define("brev", _uniform(1, [I32, I64]))
_define("mulhi", _uniform(2, [I32, U32, I64, U64]))
_define("mul24 hadd rhadd", _uniform(2, [I32, U32]))
_define("byte_perm", _uniform(3, [I32]))
for _names, _source, _result in (
    (f"{_rounded('float2int')} {_rounded('float2uint')} float_as_int float_as_uint", "f32", "i32"),
    (f"{_rounded('double2int')} {_rounded('double2uint')} double2loint double2hiint", "f64", "i32"),
    (f"{_rounded('float2ll')} {_rounded('float2ull')}", "f32", "i64"),
    (f"{_rounded('double2ll')} {_rounded('double2ull')} double_as_longlong", "f64", "i64"),
    (f"{_rounded('int2float')} int_as_float", "i32", "f32"),
    (f"{_rounded('uint2float')} uint_as_float", "u32", "f32"),
    (f"{_rounded('ll2double')} longlong_as_double", "i64", "f64"),
    (_rounded("ll2float"), "i64", "f32"),
    (_rounded("double2float"), "f64", "f32"),
):
    _define(_names, {(DTYPES[_source],): DTYPES[_result]})
