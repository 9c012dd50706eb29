"""Rounding by a magic number: in float32, `(x + 12582912.0) - 12582912.0` is `rint(x)` while |x| <= 2^22.

Over the reals it would be x. So the sum is emitted as a choice between the two, which every domain then reads alike.
"""

from __future__ import annotations

from formalera.domains.core.primitives import Op, Primitive, Register
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.formats import magic_range
from formalera.engine.lowering.emit.builder import Builder


def _constant(b: Builder, register: Register) -> float | None:
    match b.float_ops.get(register):
        case Op(primitive=Primitive.LITERAL, attribute=written):
            return float(register.dtype.round(written))
        case Op(primitive=Primitive.SCALAR, attribute=Term(op=TermOp.CONST) as number):
            return float(register.dtype.round(float(number.number)))
        case Op(primitive=Primitive.BROADCAST | Primitive.CAST | Primitive.NEGATE as primitive, operands=(source,)):
            value = _constant(b, source)
            return value and float(register.dtype.round(-value if primitive is Primitive.NEGATE else value))
    return None


def _shifted(b: Builder, register: Register) -> tuple[Register, float] | None:
    """(x, c), if the register is x + c, rounded to nearest."""
    op = b.float_ops.get(register)
    if op is None or op.primitive not in (Primitive.ADD, Primitive.SUBTRACT) or op.routine.name not in ("", "rn"):
        return None
    left, right = op.operands
    if constant := _constant(b, right):
        return left, constant if op.primitive is Primitive.ADD else -constant
    return (right, constant) if op.primitive is Primitive.ADD and (constant := _constant(b, left)) else None


def with_magic_rounding(b: Builder, total: Register) -> Register:
    outer = _shifted(b, total)
    inner = outer and _shifted(b, outer[0])
    if not (outer and inner and inner[1] == -outer[1] and (ends := magic_range(inner[1], total.dtype))):
        return total
    x, (least, greatest) = inner[0], (b.number(end, total.dtype) for end in ends)
    within = b.map(Primitive.AND, b.map(Primitive.LESS_EQUAL, least, x), b.map(Primitive.LESS_EQUAL, x, greatest))
    return b.map(Primitive.SELECT, within, b.map(Primitive.MATH, x, attribute="rint"), total)
