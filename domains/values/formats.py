"""The format domain: the formats narrower than float32 that a tile's values were rounded to. No proof rests on it."""

from __future__ import annotations

from formalera.domains.core.accuracy import accuracy_of, format_of
from formalera.domains.core.dtypes import DTYPES, F22, F32, DType
from formalera.domains.core.primitives import Op, Primitive
from formalera.domains.values.domain import Context, Domain

Formats = frozenset[DType] | None  # None for a tile that no run computes.
NARROW = frozenset(dtype for dtype in (*DTYPES.values(), F22) if dtype.is_float and not dtype.holds(F32))


def _show(value: Formats) -> str:
    return f"rounded to {', '.join(sorted(dtype.name for dtype in value or ()))}"


def _join(a: Formats, b: Formats) -> Formats:
    return b if a is None else a if b is None else a | b


FORMATS = Domain[Formats]("formats", NARROW, None, lambda a, b: _join(a, b) == b, _join, _join, show=_show)


@FORMATS.transfer(*Primitive)
def operation(context: Context, op: Op, *operands: Formats) -> Formats:
    rounds = (
        op.result and op.result.dtype.is_float and op.primitive is not Primitive.LITERAL and accuracy_of(op).relative
    )
    return frozenset({format_of(op)} & NARROW if rounds else ()).union(*(operand or () for operand in operands))
