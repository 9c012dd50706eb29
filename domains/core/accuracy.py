"""How far a machine operation's result may be from the exact one.

Each entry covers both NVIDIA's documented error and the worst that `benchmarks/accuracy.py` measures.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from formalera.domains.core.dtypes import BF16X3, F22, F32, F64, TF32, DType
from formalera.domains.core.primitives import Op, Primitive


@dataclass(frozen=True, slots=True)
class Accuracy:
    """With u the unit roundoff of the result's format, the computed f(x) is f(y) * (1 + a) + b, where

    |a| <= u * relative, |b| <= u * absolute, and |y - x| <= u * argument * |x|. Underflow comes on top.
    """

    relative: float = 1
    absolute: float = 0
    argument: float = 0
    # A correctly rounded operation has a mode: to nearest, toward zero, down or up. Any other is "approx".
    mode: Literal["rn", "rz", "rd", "ru", "approx"] = "rn"
    flushes: bool = False  # Whether a subnormal operand or result may become 0.
    saturates: bool = False  # Whether a result that is too large becomes the largest finite number.
    largest_divisor: float = math.inf  # A quotient by anything greater in magnitude may be 0.


def _ulps(count: int, flushes: bool = False) -> Accuracy:
    """NVIDIA counts from the correctly rounded result, and one unit in the last place is at most 2u of it."""
    return Accuracy(2 * count + 1, mode="approx", flushes=flushes)


NEAREST, EXACT = Accuracy(), Accuracy(0)
ROUNDINGS = {
    "rn": NEAREST,
    "rz": Accuracy(2, mode="rz", saturates=True),
    "rd": Accuracy(2, mode="rd"),
    "ru": Accuracy(2, mode="ru"),
}
_WHOLE = ("floor", "ceil", "rint")
# ex2.approx of x * log2(e), a product that is rounded.
_FAST_EXP = replace(_ulps(2), argument=2.35)
# The argument is first multiplied by 1 / 2pi in float32, and cut off.
_FAST_WAVE = Accuracy(0, absolute=12, argument=3, mode="approx", flushes=True)

# By the routine's name and the function. A routine that is not listed for a function is the plain one.
SINGLE: dict[tuple[str, str], Accuracy] = {
    ("", "divide"): _ulps(2),
    ("", "sqrt"): _ulps(1, flushes=True),
    ("", "rsqrt"): _ulps(2, flushes=True),
    ("", "exp"): _FAST_EXP,
    ("", "exp2"): _ulps(2, flushes=True),
    ("", "expm1"): _ulps(1, flushes=True),
    ("", "log"): _ulps(1),
    ("", "log2"): _ulps(1),
    ("", "log1p"): _ulps(1, flushes=True),
    **{("", name): _ulps(2, flushes=True) for name in ("sin", "cos", "tanh", "erf")},
    **{("", name): replace(EXACT, flushes=True) for name in _WHOLE},
    ("library", "exp"): _ulps(2),
    ("fast", "divide"): replace(_ulps(2, flushes=True), largest_divisor=2.0**126),
    ("fast", "exp"): replace(_FAST_EXP, flushes=True),
    ("fast", "log"): replace(_ulps(3, flushes=True), absolute=6.1),
    ("fast", "log2"): replace(_ulps(2, flushes=True), absolute=4),
    ("fast", "sin"): _FAST_WAVE,
    ("fast", "cos"): _FAST_WAVE,
}
DOUBLE: dict[str, Accuracy] = {
    **dict.fromkeys(("rsqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "tanh"), _ulps(1)),
    **dict.fromkeys(("sin", "cos", "erf"), _ulps(2)),
    **dict.fromkeys(_WHOLE, EXACT),
}
# Library functions that lower to several primitives, in float32 and in float64. The last one has the whole error.
COMPOUND: dict[str, tuple[Accuracy, Accuracy]] = {
    # In float32, samples reach 22u, well over what NVIDIA gives. They cannot be exhaustive, so this leaves a margin.
    "pow": (replace(_ulps(15, flushes=True), argument=1), _ulps(2)),
    "small pow": (_ulps(4, flushes=True), _ulps(2)),  # To a small whole power, or a square root.
    # The logarithm in a power to an integer n. Repeated squaring loses up to n u, as one rounding of the base does.
    "squaring": (Accuracy(0, argument=1, mode="approx"),) * 2,
    "tan": (_ulps(4, flushes=True), _ulps(2)),
    "erfc": (_ulps(4, flushes=True), _ulps(5)),
}
# Each addition of a matrix product. Tensor cores cut off. A split product also drops the product of the low parts,
# up to 20u, which is spread here over the eight additions that the shortest one has.
_TRUNCATING = Accuracy(2, mode="approx")
PRODUCTS = {"serial": NEAREST, "tensor": _TRUNCATING, "short": _TRUNCATING, "split": Accuracy(5, mode="approx")}

_ROUNDING = frozenset(
    Primitive[name] for name in ("ADD", "SUBTRACT", "MULTIPLY", "DIVIDE", "MATH", "LITERAL", "SCALAR")
)
_SUMS = frozenset({Primitive.FOLD, Primitive.SCAN, Primitive.ATOMIC})
_OPERAND_FORMATS = {dtype.name: dtype for dtype in (TF32, BF16X3)}


def accuracy_of(op: Op) -> Accuracy:
    """Of an operation with a float result. For a sum or a matrix product, that of each addition."""
    routine, dtype = op.routine.name, format_of(op)
    if routine == "fused":
        return EXACT
    if routine in COMPOUND:
        return COMPOUND[routine][dtype == F64]
    if routine in PRODUCTS or op.primitive is Primitive.DOT:
        return PRODUCTS[routine or "tensor"]
    if op.primitive is Primitive.CAST:
        return _of_cast(op.operands[0].dtype, dtype, ROUNDINGS[routine or "rn"])
    if op.primitive in _SUMS and op.attribute.kind == "sum":
        return Accuracy(flushes=op.primitive is Primitive.ATOMIC and dtype == F32)
    if op.primitive not in _ROUNDING:
        return EXACT
    if routine in ROUNDINGS:
        return replace(ROUNDINGS[routine], flushes=op.routine.flushes and dtype == F32)
    function = op.attribute if op.primitive is Primitive.MATH else op.primitive.name.lower()
    if dtype == F64:
        return DOUBLE.get(function, NEAREST)
    return SINGLE.get((routine, function)) or SINGLE.get(("", function), NEAREST)


def _of_cast(source: DType, target: DType, rounding: Accuracy) -> Accuracy:
    if not target.is_float or (target.holds(source) if source.is_float else source.bits <= target.precision):
        return EXACT
    return replace(rounding, saturates=True) if target.bits == 8 else rounding


def format_of(op: Op) -> DType:
    """What an operation rounds to. That is its result's dtype, unless the tensor core's accumulator is shorter."""
    if op.routine.name == "short":
        return F22
    return op.operands[-1].dtype if op.result is None else op.result.dtype


def products_of(op: Op) -> int:
    """How many additions in `format_of(op)` an operand may pass through in a matrix product.

    For a DOT, those of one run, after which the sum moves to the result's dtype. For the ADD of an accumulator
    that the products are added to one by one, the number of products. For any other operation, 1.
    """
    return op.routine.products or (op.operands[0].shape[-1] if op.primitive is Primitive.DOT else 1)


def operand_format(op: Op) -> DType | None:
    """What a matrix product cuts its operands to, if that is narrower than they are."""
    return _OPERAND_FORMATS.get(op.attribute) if op.primitive is Primitive.DOT else None
