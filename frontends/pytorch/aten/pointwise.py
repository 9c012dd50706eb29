"""Arithmetic, comparisons and activations, element by element."""

from __future__ import annotations

import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial, wraps
from typing import Any

from formalera.domains.core.dtypes import BOOL, DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import FALSE, ONE, ZERO, Term, const, equal, integers, reals, select
from formalera.domains.terms.formats import with_magic_rounding
from formalera.domains.terms.polynomials import multiply_out
from formalera.domains.terms.stability import log_add_exp, unless_infinite
from formalera.frontends.pytorch.aten.arrays import (
    Formula,
    NoFormula,
    Operand,
    as_array,
    elementwise,
    exactly,
    floating,
    promoted,
    where,
    working,
)
from formalera.frontends.pytorch.aten.floats import in_floats
from formalera.frontends.pytorch.aten.rewriting import cut_off
from formalera.frontends.pytorch.aten.table import rule, rules
from formalera.frontends.pytorch.aten.views import reshaped
from formalera.frontends.standins.sizes.symbolic import pinned

Function = Callable[..., Term]
_HALF = Fraction(1, 2)
_LEAST_UNSEEN = 20  # Past it, softplus(x) is within a relative 1.1e-10 of x.


def _by_kind(
    on_reals: Function | None, on_integers: Function | None, on_booleans: Function | None = None
) -> Callable[..., Formula]:
    def operation(*operands: Operand) -> Formula:
        dtype = promoted(*operands)
        function = on_reals if dtype.is_float else on_integers if dtype.is_integer else on_booleans
        if function is None:
            raise NoFormula(f"on {dtype}")
        result = elementwise(function, dtype, *operands).to(dtype)
        return Formula(result.sizes, dtype, integers.wrap(result.element, dtype.limits)) if dtype.is_integer else result

    return operation


def _floored(a: Term, b: Term) -> Term:
    return reals.FUNCTIONS["floor"](reals.divide(a, b))


def _toward_zero(x: Term) -> Term:
    return select(reals.compare("<", x, ZERO), reals.FUNCTIONS["ceil"](x), reals.FUNCTIONS["floor"](x))


def _differ(a: Term, b: Term) -> Term:
    return (a & ~b) | (~a & b)


add = _by_kind(lambda a, b, k: reals.add(a, reals.multiply(k, b)), lambda a, b, k: a + k * b, lambda a, b, k: a | b & k)
_subtract = _by_kind(lambda a, b, k: reals.difference(a, reals.multiply(k, b)), lambda a, b, k: a - k * b)
multiply = _by_kind(reals.multiply, operator.mul, operator.and_)
maximum = _by_kind(reals.maximum, integers.maximum, operator.or_)
minimum = _by_kind(reals.minimum, integers.minimum, operator.and_)
absolute = _by_kind(reals.absolute, lambda a: integers.maximum(a, -a))
negative = _by_kind(reals.negative, operator.neg)
_floor_divide = _by_kind(_floored, operator.floordiv)
_truncating_divide = _by_kind(lambda a, b: _toward_zero(reals.divide(a, b)), integers.truncdiv)


def _alpha(x: Operand, other: Operand, alpha: Any) -> Any:
    return bool(alpha) if promoted(x, other) == BOOL else alpha


def _binary(operation: Callable[..., Formula]) -> Callable[..., Formula]:
    return lambda x, other: operation(x, other)


def _comparison(relation: str, on_integers: Function, *, mirrored: bool = False) -> Callable[..., Formula]:
    def compare(x: Operand, other: Operand) -> Formula:
        dtype, (a, b) = promoted(x, other), (other, x) if mirrored else (x, other)
        if dtype.is_float:  # A number is rounded to the tensor's dtype first.
            a, b = as_array(a, dtype), as_array(b, dtype)
            return elementwise(lambda p, q: reals.compare(relation, p, q), dtype, a, b, gives=BOOL)
        return elementwise(on_integers, promoted(x, other, 0), a, b, gives=BOOL)

    return compare


less, greater = _comparison("<", operator.lt), _comparison("<", operator.lt, mirrored=True)
at_most, at_least = _comparison("<=", operator.le), _comparison("<=", operator.le, mirrored=True)
same = _comparison("==", equal)


def negation(x: Formula) -> Formula:
    return elementwise(operator.invert, BOOL, x)


def _logical(function: Function) -> Callable[..., Formula]:
    return lambda x, other: elementwise(function, BOOL, x, other)


def _magic(total: Formula) -> Formula:
    """Adding and subtracting 1.5 * 2^23 rounds to a whole number."""
    if not total.dtype.is_float:
        return total
    return Formula(total.sizes, total.dtype, with_magic_rounding(total.element, total.dtype))


def _is_nan(x: Formula) -> Formula:
    return negation(same(x, x)) if x.dtype.is_float else Formula(x.sizes, BOOL, FALSE)


def _is_infinite(x: Formula) -> Formula:
    return same(absolute(x), float("inf")) if x.dtype.is_float else Formula(x.sizes, BOOL, FALSE)


@rule("div", "divide", "true_divide")
def _divide(x: Operand, other: Operand, rounding_mode: str | None = None) -> Formula:
    if rounding_mode:
        return (_floor_divide if rounding_mode == "floor" else _truncating_divide)(x, other)
    return elementwise(reals.divide, floating(x, other), x, other).to(floating(x, other))


@rule("pow")
def power(x: Operand, exponent: Operand) -> Formula:
    dtype = promoted(x, exponent)
    if isinstance(exponent, Formula):
        if isinstance(x, Formula) or not dtype.is_float or not x > 0:
            raise NoFormula("with a tensor for an exponent")
        return elementwise(lambda a, b: reals.exp(reals.multiply(b, reals.log(a))), dtype, x, exponent).to(dtype)
    written = pinned(exponent)
    ratio = Fraction(written).limit_denominator(1000)
    if not ratio:
        return Formula(x.sizes, dtype, ONE)
    if dtype.is_float and float(ratio) == written:
        return elementwise(lambda a: reals.power(a, ratio), dtype, x).to(dtype)
    if not dtype.is_integer or not 0 < ratio <= LIMITS.torch_power:
        raise NoFormula("with this exponent")
    return _by_kind(None, lambda a: multiply_out([a] * int(ratio)))(x.to(dtype))


@rule("clamp", "clip", "clamp_min", "clamp_max")
def clamp(x: Formula, min: Operand = None, max: Operand = None) -> Formula:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _sign(x: Formula) -> Formula:
    return where(greater(x, 0), 1, where(less(x, 0), -1, 0, x.dtype), x.dtype)


def _rounding(function: Function) -> Callable[[Formula], Formula]:
    return lambda x: x.map(function).to(x.dtype) if x.dtype.is_float else x


rules(
    {
        "add": lambda x, other, alpha=1: _magic(add(x, other, _alpha(x, other, alpha))),
        "sub subtract": lambda x, other, alpha=1: _magic(_subtract(x, other, alpha)),
        "rsub": lambda x, other, alpha=1: _subtract(other, x, alpha),
        "mul multiply": _binary(multiply),
        "floor_divide": _binary(_floor_divide),
        "remainder": _binary(_by_kind(lambda a, b: reals.subtract(a, reals.multiply(b, _floored(a, b))), operator.mod)),
        "fmod": _binary(_by_kind(None, integers.truncmod)),
        "maximum": _binary(maximum),
        "minimum": _binary(minimum),
        "neg negative": lambda x: negative(x),
        "abs absolute": lambda x: absolute(x),
        "square": lambda x: power(x, 2),
        "sign sgn": _sign,
        "floor": _rounding(reals.FUNCTIONS["floor"]),
        "ceil": _rounding(reals.FUNCTIONS["ceil"]),
        "round": _rounding(reals.FUNCTIONS["rint"]),
        "trunc": _rounding(_toward_zero),
        "lt less": less,
        "le less_equal": at_most,
        "gt greater": greater,
        "ge greater_equal": at_least,
        "eq": same,
        "ne not_equal": lambda x, other: negation(same(x, other)),
        "isnan": _is_nan,
        "isinf": _is_infinite,
        "logical_not": negation,
        "logical_and": _logical(operator.and_),
        "logical_or": _logical(operator.or_),
        "logical_xor": _logical(_differ),
        "bitwise_not": lambda x: _by_kind(None, lambda a: -1 - a, operator.invert)(x),
        "bitwise_and __and__": _binary(_by_kind(None, partial(integers.bitwise, "and"), operator.and_)),
        "bitwise_or __or__": _binary(_by_kind(None, partial(integers.bitwise, "or"), operator.or_)),
        "bitwise_xor __xor__": _binary(_by_kind(None, partial(integers.bitwise, "xor"), _differ)),
        "where": lambda condition, self, other: where(condition, self, other),
        "masked_fill": lambda x, mask, value: where(mask, value, x, x.dtype),
        "relu": lambda x: maximum(x, 0),
        "relu6": lambda x: clamp(x, 0, 6),
        "hardtanh": lambda x, min_val, max_val: clamp(x, min_val, max_val).to(x.dtype),
        "threshold": lambda x, threshold, value: where(at_most(x, threshold), value, x, x.dtype),
    }
)


def sigmoid(x: Formula) -> Formula:
    return 1 / (1 + (-x).map("exp"))


def _softplus(x: Formula, beta: Any = 1, threshold: Any = 20) -> Formula:
    smooth = (x * beta).map("exp").map("log1p") / beta
    actual = where(greater(x * beta, threshold), x, smooth)
    return elementwise(cut_off, actual.dtype, actual, smooth) if threshold >= _LEAST_UNSEEN else actual


def log_sigmoid(x: Formula) -> Formula:
    return in_floats(minimum(x, 0) - (-absolute(x)).map("exp").map("log1p"), -(-x).map("exp").map("log1p"))


def _log_add_exp(x: Formula, other: Formula) -> Formula:
    actual = elementwise(
        lambda a, b: unless_infinite(reals.maximum(a, b), log_add_exp(a, b)), floating(x, other), x, other
    )
    return in_floats(actual, (x.map("exp") + other.map("exp")).map("log"))


def _lerp(x: Formula, end: Formula, weight: Operand) -> Formula:
    """torch steps from the nearer end, so that a weight of 1 gives `end` itself."""
    forward, back = x + (end - x) * weight, end - (end - x) * (1 - as_array(weight, floating(x, end, weight)))
    if isinstance(weight, int | float):
        return in_floats(forward if abs(weight) < 0.5 else back, forward)
    return in_floats(where(less(absolute(as_array(weight, forward.dtype)), 0.5), forward, back), forward)


def _gelu(x: Formula, approximate: str = "none") -> Formula:
    if approximate == "none":
        return x * 0.5 * (1 + (x * exactly(reals.power(const(2), -_HALF))).map("erf"))
    scale = exactly(reals.power(reals.divide(const(2), reals.PI), _HALF))
    return x * 0.5 * (1 + (scale * (x + 0.044715 * x**3)).map("tanh"))


def _elu(x: Formula, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Formula:
    result: Formula = where(greater(x, 0), x, (x * input_scale).map("expm1") * alpha) * scale
    return result


def _hard_sigmoid(x: Formula) -> Formula:
    return clamp(x + 3, 0, 6) / 6


def _leaky(x: Formula, negative_slope: Operand) -> Formula:
    return where(greater(x, 0), x, x * negative_slope)


def _prelu(x: Formula, weight: Formula) -> Formula:
    channels = [*weight.sizes, *[ONE] * (x.rank - 2)] if x.rank >= 2 else []
    return _leaky(x, reshaped(weight, channels))


def rounding_once(function: Callable[..., Formula]) -> Callable[..., Formula]:
    """For a function of floats, which rounds to its operands' dtype at the end."""

    @wraps(function)
    def rounded(x: Formula, **options: Any) -> Formula:
        dtype = floating(x, *(value for value in options.values() if isinstance(value, Formula)))
        return function(x.map(lambda a: a), **options).to(dtype)

    return rounded


def _reciprocal(x: Formula) -> Formula:
    """Its own rounding is written out, since a product with a bare reciprocal stands for one division."""
    inverse, dtype = x**-1, working(x.dtype)
    return in_floats(elementwise(lambda a: reals.rounded(a, dtype), dtype, inverse), inverse)


_ELEMENTARY = ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos")
_ON_FLOATS: dict[str, Callable[..., Formula]] = {
    **{name: partial(Formula.map, function=name) for name in _ELEMENTARY},
    "log10": lambda x: x.map("log") / exactly(reals.log(const(10))),
    "erfc": lambda x: 1 - x.map("erf"),
    "tan": lambda x: x.map("sin") / x.map("cos"),
    "sinh": lambda x: in_floats(x.map("expm1") - (-x).map("expm1"), x.map("exp") - (-x).map("exp")) / 2,
    "cosh": lambda x: (x.map("exp") + (-x).map("exp")) / 2,
    "reciprocal": _reciprocal,
    "sigmoid": sigmoid,
    "log_sigmoid": log_sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda x: x * x.map("exp").map("log1p").map("tanh"),
    "elu": _elu,
    "selu": lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805),
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "leaky_relu": _leaky,
    "prelu": _prelu,
    "_prelu_kernel": lambda x, weight: _leaky(x, weight),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda x: x * _hard_sigmoid(x),
    "logaddexp": _log_add_exp,
    "xlogy": lambda x, other: where(same(x, 0), 0, x * as_array(other, x.dtype).map("log")),
    "lerp": _lerp,
    "addcmul": lambda x, tensor1, tensor2, value: x + tensor1 * tensor2 * value,
    "addcdiv": lambda x, tensor1, tensor2, value: x + tensor1 / tensor2 * value,
}
rules({name: rounding_once(function) for name, function in _ON_FLOATS.items()})


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", arithmetic=False)
def _dropout(x: Formula, p: float, train: bool) -> Formula:
    if train and p:
        raise NoFormula("in training mode, where it is random (try --eval),")
    return x


@rule("_to_copy", "clone", "lift_fresh_copy", arithmetic=False)
def _converted(x: Formula, dtype: DType | None = None) -> Formula:
    return x.to(dtype)
