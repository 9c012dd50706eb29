"""Pure builtins that have a type but no modelled value."""

from __future__ import annotations

import re
from functools import partial

from formalera.domains.core.dtypes import F32, I32, I64, U32, U64, DType
from formalera.domains.core.limits import LIMITS
from formalera.engine.ir.compiler import Assembly
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.lowering.builtins.elementwise import restricted
from formalera.engine.lowering.builtins.reductions import in_rounds
from formalera.engine.lowering.builtins.shapes import dtype_argument, tensor
from formalera.engine.lowering.builtins.table import builtin
from formalera.engine.lowering.emit import operators
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.promotion import checked_shape, with_sign
from formalera.engine.lowering.emit.values import Pointer, Value, as_tuple, describe, mismatch

_opaque = partial(builtin, opaque=True)

# PTX instructions that read and write nothing but registers.
_REGISTER_INSTRUCTIONS = frozenset(
    """abs add addc and bfe bfi bfind bmsk brev clz cnot copysign cos cvt div dp2a dp4a ex2 fma fns lg2 lop3 mad mad24
    madc max min mov mul mul24 neg not or popc prmt rcp rem rsqrt sad selp set setp shf shl shr sin slct sqrt sub subc
    szext tanh testp xor""".split()  # noqa: SIM905
)
_PTX_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_PTX_HEAD = re.compile(r"[\s{}]*(?:@!?[\w$%]+\s+)?(\.?\w*)")


def _random(name: str, dtype: DType, count: int, b: Builder, seed: Value, offset: Value, n_rounds: Value = 10) -> Value:
    results = tuple(b.opaque(name, dtype, b.tile(seed), b.tile(offset)) for _ in range(count))
    return results if count > 1 else results[0]


for _name, _dtype in (("tl.randint", U32), ("tl.rand", F32), ("tl.randn", F32)):
    _opaque(_name)(partial(_random, _name, _dtype, 1))
    _opaque(f"{_name}4x")(partial(_random, f"{_name}4x", _dtype, 4))


@_opaque("tl.philox")
def philox(b: Builder, seed: Value, c0: Value, c1: Value, c2: Value, c3: Value, n_rounds: Value = 10) -> Value:
    dtype = with_sign(restricted(b, "tl.philox", c0, [I32, U32, I64, U64]).dtype, signed=False)
    inputs = [b.tile(value) for value in (seed, c0, c1, c2, c3)]
    if len({counter.shape for counter in inputs[1:]} - {()}) > 1:
        raise Unsupported("`tl.philox` on counters of several shapes is not modelled")
    return tuple(b.opaque("tl.philox", dtype, *inputs) for _ in range(4))


@_opaque("tl.umulhi")
def umulhi(b: Builder, x: Value, y: Value) -> Value:
    left, right = operators.unify(b, x, y)
    return b.opaque("tl.umulhi", restricted(b, "tl.umulhi", left, [I32, U32, I64, U64]).dtype, left, right)


def _has_rounds(b: Builder, x: Value, dim: Value, count: int | None = None) -> bool:
    """Whether it takes so few floats that it is written out as maxima."""
    shape = tensor(x).shape
    if not shape or (dim is not None and b.integer(dim) != len(shape) - 1):
        raise Invalid("Triton sorts only along a tile's last axis")
    return x.dtype.is_float and x.dtype.bits > 8 and (count or shape[-1]) <= LIMITS.sorted_lanes


@_opaque("tl.bitonic_merge", method=True)
def merge(b: Builder, x: Value, dim: Value = None, descending: Value = False) -> Value:
    _has_rounds(b, x, dim)
    return b.opaque("a sort", x.dtype, x)


@_opaque("tl.sort", method=True)
def sort(b: Builder, x: Value, dim: Value = None, descending: Value = False) -> Value:
    is_short = _has_rounds(b, x, dim) and x.shape[-1] > 1
    return in_rounds(b, x, x.shape[-1], descending=b.flag(descending)) if is_short else merge(b, x, dim)


@_opaque("tl.topk")
def topk(b: Builder, x: Value, k: Value, dim: Value = None, descending: Value = True) -> Value:
    is_short = _has_rounds(b, x, dim, count := b.integer(k))
    if count > x.shape[-1]:
        raise Invalid(f"cannot take the top {count} of {describe(x)}")
    # Triton narrows the tile with `tl.max`, which widens small dtypes.
    widens = x.dtype.bits < 32 and (count < x.shape[-1] or count == 1)
    dtype = (F32 if x.dtype.is_float else I32) if widens else x.dtype
    shape = checked_shape((*x.shape[:-1], count))
    if is_short:
        return in_rounds(b, b.cast(x, dtype), count, descending=b.flag(descending))
    return b.opaque("tl.topk", dtype, x, shape=shape)


@_opaque("tl.histogram", method=True)
def histogram(b: Builder, input: Value, num_bins: Value, mask: Value = None) -> Value:
    if len(tensor(input).shape) != 1 or not input.dtype.is_integer:
        raise mismatch("a vector of integers", input)
    inputs = (input,) if mask is None else (input, b.tile(mask))
    return b.opaque("tl.histogram", I32, *inputs, shape=b.shape((num_bins,)))


@_opaque("tl.dot_scaled")
def dot_scaled(
    b: Builder,
    lhs: Value,
    lhs_scale: Value,
    lhs_format: Value,
    rhs: Value,
    rhs_scale: Value,
    rhs_format: Value,
    acc: Value = None,
    fast_math: Value = False,
    lhs_k_pack: Value = True,
    rhs_k_pack: Value = True,
    out_dtype: Value = F32,
) -> Value:
    left, right = tensor(lhs).shape, tensor(rhs).shape
    if not 2 <= len(left) == len(right) <= 3 or out_dtype != F32:
        raise Invalid(f"`tl.dot_scaled` cannot multiply {describe(lhs)} by {describe(rhs)} in {out_dtype}")
    # Four-bit elements that are not paired along K are paired along the other axis.
    rows, columns = left[-2] * (1 if b.flag(lhs_k_pack) else 2), right[-1] * (1 if b.flag(rhs_k_pack) else 2)
    inputs = [b.tile(value) for value in (lhs, lhs_scale, rhs, rhs_scale, acc) if value is not None]
    return b.opaque("tl.dot_scaled", F32, *inputs, shape=checked_shape((*left[:-2], rows, columns)))


@_opaque("tl.inline_asm_elementwise")
def inline_asm(
    b: Builder, asm: Value, constraints: Value, args: Value, dtype: Value, is_pure: Value, pack: Value
) -> Value:
    """`is_pure` is only the author's word, so the instructions are read."""
    if not isinstance(asm, str) or not isinstance(args, tuple):
        raise Unsupported("inline assembly is modelled only as a plain string with a list of arguments")
    for instruction in _PTX_COMMENT.sub(" ", asm).split(";"):
        head = _PTX_HEAD.match(instruction)
        opcode = head[1] if head else ""
        is_known = opcode in _REGISTER_INSTRUCTIONS or opcode == ".reg" or not instruction.strip("{} \t\r\n")
        if not is_known or any(mark in instruction for mark in "[:#"):
            raise Unsupported(f"the inline assembly `{instruction.strip()}` may touch memory or control flow")
    if any(isinstance(argument, Pointer) for argument in args):
        raise Unsupported("inline assembly on a pointer is not modelled")
    inputs = [b.tile(argument) for argument in args]
    dtypes = tuple(map(dtype_argument, as_tuple(dtype)))
    b.assembly.append(Assembly(asm, constraints, tuple(tile.dtype for tile in inputs), dtypes, pack))
    results = tuple(b.opaque("inline assembly", each, *inputs) for each in dtypes)
    return results if isinstance(dtype, tuple) else results[0]
