"""The symbolic domain: a tile is one term, over variables for its lanes.

A lane variable is named by its axis, counted from the last, and its extent, so broadcasting is free.
An integer term is congruent to the machine value. Wrapping commutes with +, - and *, so it is
applied only where the exact value is needed, and dropped again wherever the value is proved to fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial

from formalera.domains.core.accuracy import accuracy_of
from formalera.domains.core.dtypes import F32
from formalera.domains.core.interval import Interval
from formalera.domains.core.primitives import Op, Primitive, Register
from formalera.domains.terms import (
    ONE,
    ZERO,
    Sort,
    Term,
    TermOp,
    const,
    equal,
    integers,
    reals,
    select,
    substitute,
    var,
)
from formalera.domains.terms.core import fresh
from formalera.domains.terms.formats import directed
from formalera.domains.terms.logic import truth, within_box
from formalera.domains.terms.polynomials import add_up
from formalera.domains.terms.printing import show
from formalera.domains.terms.rounding import float_comparison
from formalera.domains.values.domain import Context, Domain
from formalera.domains.values.intervals import longest


class Flat(Enum):
    TOP = "top"  # The interpreter gives such a value a name of its own.
    BOTTOM = "bottom"


Symbolic = Term | Flat
Shape = tuple[int, ...]
PROGRAMS = (var("@x"), var("@y"), var("@z"))


def _leq(a: Symbolic, b: Symbolic) -> bool:
    return a is b or a is Flat.BOTTOM or b is Flat.TOP


def _join(a: Symbolic, b: Symbolic) -> Symbolic:
    return b if _leq(a, b) else a if _leq(b, a) else Flat.TOP


SYMBOLIC: Domain[Symbolic] = Domain("symbolic", Flat.TOP, Flat.BOTTOM, _leq, _join, widen=_join, strict=True)


def lane_variable(axis: int, extent: Term | int) -> Term:
    return var(f"@{axis}:{extent if isinstance(extent, int) else show(extent)}")


def lanes(shape: Shape) -> tuple[Term, ...]:
    """The index of the generic lane along each axis."""
    return tuple(ZERO if n == 1 else lane_variable(len(shape) - axis, n) for axis, n in enumerate(shape))


def lane_variables(shape: Shape) -> tuple[Term, ...]:
    return tuple(lane for lane in lanes(shape) if lane is not ZERO)


def in_tile(shape: Shape) -> Term:
    return within_box(lanes(shape), shape)


def at(tile: Term, shape: Shape, indices: Sequence[Term]) -> Term:
    return substitute(tile, {lane: i for lane, i in zip(lanes(shape), indices, strict=True) if lane is not ZERO})


def sort_of(register: Register) -> Sort:
    return Sort.REAL if register.dtype.is_float else Sort.INT if register.dtype.is_integer else Sort.BOOL


def _bounds(context: Context, register: Register, value: Term) -> Interval:
    return context.facts.assume(in_tile(register.shape)).box.bounds(value)


def exact(context: Context, register: Register, value: Term) -> Term:
    """The machine value of an integer tile."""
    if not register.dtype.is_integer or _bounds(context, register, value) <= Interval(*register.dtype.limits):
        return value
    return integers.wrap(value, register.dtype.limits)


_Function = Callable[..., Term]
_ON_FLOATS: dict[Primitive, _Function] = {
    Primitive.ADD: reals.add,
    Primitive.SUBTRACT: reals.subtract,
    Primitive.MULTIPLY: reals.multiply,
    Primitive.NEGATE: reals.negative,
    Primitive.DIVIDE: reals.divide,
    Primitive.ABS: reals.absolute,
    Primitive.MINIMUM: reals.minimum,
    Primitive.MAXIMUM: reals.maximum,
    Primitive.LESS: partial(float_comparison, "<"),
    Primitive.LESS_EQUAL: partial(float_comparison, "<="),
    Primitive.EQUAL: partial(float_comparison, "=="),
}
_ON_RESIDUES: dict[Primitive, _Function] = {
    Primitive.ADD: Term.__add__,
    Primitive.SUBTRACT: integers.subtract,
    Primitive.MULTIPLY: Term.__mul__,
    Primitive.NEGATE: Term.__neg__,
    Primitive.NOT: lambda a: -1 - a,
}
_ON_INTEGERS: dict[Primitive, _Function] = {
    Primitive.ABS: lambda a: integers.maximum(a, -a),
    Primitive.MINIMUM: integers.minimum,
    Primitive.MAXIMUM: integers.maximum,
    Primitive.QUOTIENT: integers.truncdiv,
    Primitive.REMAINDER: integers.truncmod,
    Primitive.AND: lambda a, b: integers.bitwise("and", a, b),
    Primitive.OR: lambda a, b: integers.bitwise("or", a, b),
    Primitive.XOR: lambda a, b: integers.bitwise("xor", a, b),
    Primitive.LESS: Term.__lt__,
    Primitive.LESS_EQUAL: Term.__le__,
    Primitive.EQUAL: equal,
}
_ON_BOOLS: dict[Primitive, _Function] = {
    Primitive.AND: Term.__and__,
    Primitive.OR: Term.__or__,
    Primitive.XOR: lambda a, b: select(a, ~b, b),
    Primitive.NOT: Term.__invert__,
}


@SYMBOLIC.transfer(*{**_ON_FLOATS, **_ON_RESIDUES, **_ON_INTEGERS, **_ON_BOOLS})
def elementwise(context: Context, op: Op, *operands: Term) -> Symbolic:
    dtype = op.operands[0].dtype
    if dtype.is_integer and op.primitive in _ON_INTEGERS:
        return _ON_INTEGERS[op.primitive](*(exact(context, r, v) for r, v in zip(op.operands, operands, strict=True)))
    table = _ON_FLOATS if dtype.is_float else _ON_RESIDUES if dtype.is_integer else _ON_BOOLS
    return table[op.primitive](*operands) if op.primitive in table else Flat.TOP


@SYMBOLIC.transfer(Primitive.SHIFT_LEFT, Primitive.SHIFT_RIGHT)
def shift(context: Context, op: Op, value: Term, count: Term) -> Symbolic:
    if not _bounds(context, op.operands[1], count) <= Interval(0, op.operands[0].dtype.bits - 1):
        return Flat.TOP
    if op.primitive is Primitive.SHIFT_LEFT:
        return integers.shifted("left", value, count)
    return integers.shifted("right", exact(context, op.operands[0], value), count)


@SYMBOLIC.transfer(Primitive.MATH)
def function(context: Context, op: Op, value: Term) -> Symbolic:
    return reals.FUNCTIONS[op.attribute](value)


@SYMBOLIC.transfer(Primitive.SELECT)
def choose(context: Context, op: Op, condition: Term, then: Term, otherwise: Term) -> Symbolic:
    return reals.choose(condition, then, otherwise)


def _scaled_integer(context: Context, source: Register, value: Term) -> Term | None:
    """The integer part of n * c, where c is a binary fraction and float32 holds n and the product exactly."""
    for n, c in (value.args, value.args[::-1]) if value.op is TermOp.MULTIPLY else ():
        # Cast to a narrower format, it would be `rounded`.
        was_cast = n.sort is Sort.INT and n.op not in (TermOp.CONST, TermOp.SELECT)
        is_binary = c.op is TermOp.CONST and c.number > 0 and c.number.denominator.bit_count() == 1
        if was_cast and is_binary and _bounds(context, source, n * c.number.numerator) <= Interval(0, 1 << 24):
            return n * c.number.numerator // c.number.denominator
    return None


@SYMBOLIC.transfer(Primitive.CAST)
def cast(context: Context, op: Op, value: Term) -> Symbolic:
    source, target = op.operands[0].dtype, op.out.dtype
    if source.kind == "bool":
        return value if target.kind == "bool" else select(value, ONE, ZERO)
    if source.is_float:
        if target.is_float:
            return value if target.holds(source) else reals.rounded(value, target)
        if (
            target.is_integer
            and target.bits >= 32
            and (whole := _scaled_integer(context, op.operands[0], value)) is not None
        ):
            return whole
        return reals.truncate(value, target) if target.is_integer else ~float_comparison("==", value, ZERO)
    if target.is_integer and target.bits <= source.bits:
        return value
    value = exact(context, op.operands[0], value)
    if target.is_float:
        # A constant that the format cannot hold is rounded as a literal is.
        if value.op is TermOp.CONST:
            return reals.literal(float(value.number), target)
        return value if target.holds(F32) else reals.rounded(value, target)
    return value if target.is_integer else ~equal(value, 0)


def with_its_rounding(op: Op, value: Term) -> Term:
    """The result of an operation, with what its term leaves out: the direction of a cast, and narrow arithmetic."""
    dtype, accuracy = op.out.dtype, accuracy_of(op)
    if op.primitive is Primitive.CAST and accuracy.relative and value.op is TermOp.ROUNDED:
        return reals.rounded(value.args[0], directed(dtype, accuracy.mode))
    is_narrow = op.primitive is not Primitive.CAST and op.operands and accuracy.relative and not dtype.holds(F32)
    return reals.rounded(value, directed(dtype, accuracy.mode)) if is_narrow else value


@SYMBOLIC.transfer(Primitive.LITERAL)
def literal(context: Context, op: Op) -> Symbolic:
    dtype = op.out.dtype
    if dtype.is_float:
        return reals.literal(float(op.attribute), dtype)
    return const(int(op.attribute)) if dtype.is_integer else truth(bool(op.attribute))


@SYMBOLIC.transfer(Primitive.SCALAR)
def scalar(context: Context, op: Op) -> Symbolic:
    value: Term = op.attribute
    return value if (value.sort is Sort.BOOL) == (op.out.dtype.kind == "bool") else Flat.TOP


@SYMBOLIC.transfer(Primitive.PROGRAM)
def program(context: Context, op: Op) -> Symbolic:
    axis: int = op.attribute
    return ZERO if context.grid[axis] is ONE else PROGRAMS[axis]


@SYMBOLIC.transfer(Primitive.INDEX)
def index(context: Context, op: Op) -> Symbolic:
    return lanes(op.out.shape)[0]


@SYMBOLIC.transfer(Primitive.BROADCAST)
def broadcast(context: Context, op: Op, tile: Term) -> Symbolic:
    return tile


@SYMBOLIC.transfer(Primitive.PERMUTE)
def permute(context: Context, op: Op, tile: Term) -> Symbolic:
    source = dict(zip(op.attribute, lanes(op.out.shape), strict=True))
    return at(tile, op.operands[0].shape, [source[axis] for axis in sorted(source)])


@SYMBOLIC.transfer(Primitive.RESHAPE)
def reshape(context: Context, op: Op, tile: Term) -> Symbolic:
    old, new = op.operands[0].shape, op.out.shape
    if [n for n in old if n != 1] == [n for n in new if n != 1]:
        return substitute(tile, dict(zip(lane_variables(old), lane_variables(new), strict=True)))
    flat = add_up(lane * math.prod(new[axis + 1 :]) for axis, lane in enumerate(lanes(new)))
    digits = [flat // math.prod(old[axis + 1 :]) % n for axis, n in enumerate(old)]
    return at(tile, old, [context.facts.assume(in_tile(new)).simplify(digit) for digit in digits])


@SYMBOLIC.transfer(Primitive.GATHER)
def gather(context: Context, op: Op, tile: Term, position: Term) -> Symbolic:
    shape, axis = op.operands[0].shape, op.attribute
    position, indices = exact(context, op.operands[1], position), list(lanes(op.out.shape))
    if not context.facts.assume(in_tile(op.out.shape)).proves(within_box([position], [shape[axis]])):
        return Flat.TOP
    indices[axis] = position
    return at(tile, shape, indices)


@SYMBOLIC.transfer(Primitive.FOLD, Primitive.SCAN)
def fold(context: Context, op: Op, tile: Term) -> Symbolic:
    (source,), kind, axis = op.operands, op.attribute.kind, op.attribute.axis
    sort, length, indices = sort_of(source), source.shape[axis], list(lanes(op.out.shape))
    if sort is Sort.BOOL:
        return Flat.TOP
    tile = tile if kind == "sum" else exact(context, source, tile)
    (j,) = fresh(1, tile.free | context.facts.free)
    where = within_box([j], [length])
    if op.primitive is Primitive.SCAN:
        own = indices.pop(axis)
        where &= j >= own if op.attribute.reverse else j <= own
    body = at(tile, source.shape, [*indices[:axis], j, *indices[axis:]])
    result = reals.FOLDS[kind]([j], where, body, sort)
    count = Interval(1, longest(context, length) if kind == "sum" else 1)
    span = _bounds(context, source, tile) * count if sort is Sort.INT else None
    return (
        result if span is None or math.isinf(span.hi - span.lo) else integers.within(result, int(span.lo), int(span.hi))
    )
