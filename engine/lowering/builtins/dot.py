"""`tl.dot`, and the hardware that computes it."""

from __future__ import annotations

from formalera.domains.core.dtypes import BF16, F16, F32, F64, I8, I32, DType
from formalera.domains.core.primitives import Primitive, Register, Routine
from formalera.engine.ir.errors import Invalid
from formalera.engine.lowering.builtins.shapes import dtype_argument, tensor
from formalera.engine.lowering.builtins.table import builtin
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.promotion import checked_shape
from formalera.engine.lowering.emit.values import Value, describe, mismatch

_FP8_BLOCK = 32  # The products of one fp8 instruction.
_WARP_GROUP, _GROUP_ROWS = 4, 64  # The warps that share one of Hopper's instructions, and its rows.


def _dot_dtype(left: DType, right: DType, requested: DType) -> DType:
    both_fp8 = left.is_float and right.is_float and left.bits == right.bits == 8
    if not both_fp8 and (left != right or left not in (I8, F16, BF16, F32, F64)):
        raise Invalid(f"`tl.dot` cannot multiply {left} by {right}")
    if left == I8:
        return I32
    if requested == BF16 or (requested not in (F16, F32) and (both_fp8 or left == F16)):
        raise Invalid(f"`tl.dot` cannot accumulate {left} in {requested}")
    return {BF16: F32, F32: F32, F64: F64}.get(left, requested)


_NARROW_PRECISIONS = ("tf32", "bf16x3")  # The others keep about as many bits as float32 has.


def _precision(b: Builder, input_precision: Value, allow_tf32: Value) -> str:
    """The environment's default overrides even `allow_tf32=False`."""
    implied = "tf32" if allow_tf32 is None or b.flag(allow_tf32) else "ieee"
    name = (b.target.f32_default or implied) if input_precision is None else input_precision
    if not isinstance(name, str) or name.lower() not in ("ieee", "tf32x3", "bf16x6", *_NARROW_PRECISIONS):
        raise mismatch("the name of a precision", name)
    return name.lower()


def _routine(b: Builder, left: Register, dtype: DType, precision: str, imprecise: int | None) -> Routine:
    """`imprecise` is the most fp8 products that may be summed in the short accumulator, if there is a most."""
    inner, capability = left.shape[-1], b.target.capability
    if not dtype.is_float:
        return Routine()
    if dtype == F64 or (left.dtype == F32 and precision == "ieee"):
        return Routine("serial", inner)
    if left.dtype == F32 and precision != "tf32":
        return Routine("split", inner)
    if left.dtype.bits == 8 and dtype == F32:
        if capability == 89:  # It ignores the limit.
            return Routine("short", inner)
        # Hopper widens the operands to float16, unless its warp groups can take the product.
        fits = len(left.shape) == 2 and left.shape[0] >= _GROUP_ROWS and (imprecise is None or imprecise >= _FP8_BLOCK)
        if capability == 90 and fits and b.option("num_warps", _WARP_GROUP) >= _WARP_GROUP:
            return Routine("short", inner if imprecise is None else -(-imprecise // _FP8_BLOCK) * _FP8_BLOCK)
    return Routine("tensor", inner)


@builtin("tl.dot")
def dot(
    b: Builder,
    input: Value,
    other: Value,
    acc: Value = None,
    input_precision: Value = None,
    allow_tf32: Value = None,
    max_num_imprecise_acc: Value = None,
    out_dtype: Value = None,
) -> Value:
    left, right = tensor(input).shape, tensor(other).shape
    if not (len(left) == len(right) >= 2 and left[:-2] == right[:-2] and left[-1] == right[-2]):
        raise Invalid(f"`tl.dot` cannot multiply {describe(input)} by {describe(other)}")
    if out_dtype is None:
        out_dtype = tensor(acc).dtype if acc is not None and b.rules.dot_follows_accumulator else F32
    dtype = _dot_dtype(input.dtype, other.dtype, dtype_argument(out_dtype))
    least = 256 // input.dtype.bits
    if left[-1] < least:
        raise Invalid(f"`tl.dot` on {input.dtype} needs an inner dimension of at least {least}, got {left[-1]}")
    shape = checked_shape((*left[:-1], right[-1]))
    if acc is not None and not (tensor(acc).shape == shape and acc.dtype == dtype == out_dtype):
        raise Invalid(f"`tl.dot` gives {dtype}{list(shape)} for `out_dtype={out_dtype}`, but `acc` is {describe(acc)}")

    precision = _precision(b, input_precision, allow_tf32)
    operands = precision if input.dtype == F32 and precision in _NARROW_PRECISIONS else None
    mode = f" as {precision}" if input.dtype == F32 else ""
    b.uses(f"{'batched ' * (len(left) > 2)}dot of {input.dtype} into {dtype}{mode}")
    imprecise = None if max_num_imprecise_acc is None else b.integer(max_num_imprecise_acc)
    on_fp8 = input.dtype.is_float and input.dtype.bits == 8
    if on_fp8 and imprecise is not None and imprecise > left[-1]:
        raise Invalid(f"`max_num_imprecise_acc` is {imprecise}, but the inner dimension is only {left[-1]}")
    routine = _routine(b, input, dtype, precision, imprecise)
    result = b.emit(Primitive.DOT, dtype, shape, (input, other), operands, routine)
    on_hopper = on_fp8 and b.target.capability == 90
    # These are summed from 0, and only then added to the accumulator.
    is_apart = routine.name == "split" or (on_hopper and routine.name == "short" and imprecise is not None)
    if acc is not None:
        return b.map(Primitive.ADD, acc, result, routine=Routine() if is_apart else routine)
    if not is_apart and (imprecise == 0 or (imprecise is None and not on_hopper)):
        b.products[result] = routine  # Triton turns `acc + dot(a, b)` into `dot(a, b, acc)`.
    return result
