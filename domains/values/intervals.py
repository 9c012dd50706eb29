"""The interval domain: the range of the machine values in an integer tile. Floats are top.

It needs no closed form for a loop, so it bounds what the symbolic domain gives up on.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from formalera.domains.core.interval import EVERYTHING, NOTHING, Interval, exactly
from formalera.domains.core.primitives import Op, Primitive, Register
from formalera.domains.terms import Sort, Term
from formalera.domains.values.domain import Context, Domain


def longest(context: Context, extent: Term | int) -> int:
    """The most lanes that an axis of a tile may have."""
    return extent if isinstance(extent, int) else int(context.facts.box.bounds(extent).hi)


def _widen(old: Interval, new: Interval) -> Interval:
    """A falling end stops at 0 first: most counters never go below it."""
    if old.is_empty or new.is_empty:
        return old | new
    lo = old.lo if new.lo >= old.lo else 0 if new.lo >= 0 else -inf
    return Interval(lo, old.hi if new.hi <= old.hi else inf)


def _show(value: Interval) -> str:
    return "unreachable" if value.is_empty else str(value.lo) if value.lo == value.hi else f"{value.lo}..{value.hi}"


INTERVALS = Domain("intervals", EVERYTHING, NOTHING, Interval.__le__, Interval.__or__, _widen, show=_show)


def machine_range(register: Register, value: Interval) -> Interval:
    return EVERYTHING if register.dtype.is_float else value & Interval(*register.dtype.limits)


def _fitted(op: Op, exact: Interval) -> Interval:
    """The exact result if it fits the type; one that may wrap can be anything."""
    return EVERYTHING if op.out.dtype.is_float else exact.wrapped(op.out.dtype.limits)


def _bitwise_and(a: Interval, b: Interval) -> Interval:
    ceilings = [side.hi for side in (a, b) if side.lo >= 0]
    return Interval(0, min(ceilings)) if ceilings else EVERYTHING


_ARITHMETIC: dict[Primitive, Callable[..., Interval]] = {
    Primitive.ADD: Interval.__add__,
    Primitive.SUBTRACT: Interval.__sub__,
    Primitive.MULTIPLY: Interval.__mul__,
    Primitive.NEGATE: Interval.__neg__,
    Primitive.ABS: lambda a: a.maximum(-a).maximum(exactly(0)),
    Primitive.MINIMUM: Interval.minimum,
    Primitive.MAXIMUM: Interval.maximum,
    Primitive.QUOTIENT: Interval.truncdiv,
    Primitive.REMAINDER: Interval.truncmod,
    Primitive.AND: _bitwise_and,
    Primitive.SELECT: lambda condition, a, b: a | b,
    Primitive.COUNTER: lambda start, stop, step: start | stop,
    **dict.fromkeys((Primitive.BROADCAST, Primitive.RESHAPE, Primitive.PERMUTE, Primitive.CAST), lambda a: a),
}


@INTERVALS.transfer(*_ARITHMETIC)
def arithmetic(context: Context, op: Op, *operands: Interval) -> Interval:
    return _fitted(op, _ARITHMETIC[op.primitive](*map(machine_range, op.operands, operands)))


@INTERVALS.transfer(Primitive.LITERAL)
def literal(context: Context, op: Op) -> Interval:
    return EVERYTHING if isinstance(op.attribute, float) else _fitted(op, exactly(int(op.attribute)))


@INTERVALS.transfer(Primitive.SCALAR)
def scalar(context: Context, op: Op) -> Interval:
    return _fitted(op, context.facts.box.bounds(op.attribute) if op.attribute.sort is Sort.INT else EVERYTHING)


@INTERVALS.transfer(Primitive.PROGRAM)
def program(context: Context, op: Op) -> Interval:
    return _fitted(op, Interval(0, max(0, context.facts.box.bounds(context.grid[op.attribute]).hi - 1)))


@INTERVALS.transfer(Primitive.INDEX)
def index(context: Context, op: Op) -> Interval:
    return Interval(0, longest(context, op.out.shape[0]) - 1)


@INTERVALS.transfer(Primitive.FOLD, Primitive.SCAN)
def fold(context: Context, op: Op, a: Interval) -> Interval:
    count = Interval(1, longest(context, op.operands[0].shape[op.attribute.axis]) if op.attribute.kind == "sum" else 1)
    return _fitted(op, machine_range(op.operands[0], a) * count)
