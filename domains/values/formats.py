"""The float-format domain: the roundings to narrow formats that lie on the paths to a value.

A format is narrow if it does not hold the context's working format. A rounding lies on a path too if it
only decides which value is taken, through a condition, a mask or an address.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Literal, NamedTuple, Protocol

from formalera.domains.core.dtypes import DTYPES, F64, DType
from formalera.domains.core.primitives import Location, Op, Primitive
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, Sort, Term, TermOp
from formalera.domains.terms.core import BINDERS
from formalera.domains.values.domain import Context, Domain
from formalera.domains.values.term_values import TermValues

ACCUMULATES = 16  # This many narrow roundings in a row make an accumulator, in a loop or unrolled.
ARITHMETIC = frozenset(
    Primitive[name] for name in ("ADD", "SUBTRACT", "MULTIPLY", "DIVIDE", "MATH", "CAST", "FOLD", "SCAN", "DOT")
)
FLOATS = frozenset(dtype for dtype in DTYPES.values() if dtype.is_float)

# "last" made this very value. It becomes an "operand" if a dot takes that value, and else a "value".
Role = Literal["last", "operand", "value", "accumulator"]


@dataclass(frozen=True, slots=True)
class Rounding:
    dtype: DType
    role: Role
    location: Location | None
    site: Hashable  # The operation.


@dataclass(frozen=True, slots=True)
class Format:
    roundings: frozenset[Rounding] = frozenset()
    fits: frozenset[DType] = frozenset()  # The formats that hold every lane exactly.
    run: int = 0  # Narrow roundings since the last reduction, maximum or function, up to ACCUMULATES.
    sums: int = 0  # How many of its factors are reductions, up to 2.
    cancels: frozenset[Location] = frozenset()  # Where a product of two reductions was taken from a third.
    computed: bool = False  # Whether any float arithmetic lies on a path.


class FormatContext(Context, Protocol):
    @property
    def working(self) -> DType: ...


NOTHING = Format(fits=FLOATS, run=-1)
ANYTHING = Format(run=ACCUMULATES + 1)


def _join(a: Format, b: Format) -> Format:
    if a is b or a is NOTHING or b is ANYTHING:
        return b
    if b is NOTHING or a is ANYTHING:
        return a
    run, sums, computed = max(a.run, b.run), max(a.sums, b.sums), a.computed or b.computed
    return Format(a.roundings | b.roundings, a.fits & b.fits, run, sums, a.cancels | b.cancels, computed)


def _leq(a: Format, b: Format) -> bool:
    return a is NOTHING or (b is not NOTHING and _join(a, b) == b)


def _widen(old: Format, new: Format) -> Format:
    """Only `run` has a long chain."""
    both = _join(old, new)
    return replace(both, run=ACCUMULATES) if 0 <= old.run < both.run < ACCUMULATES else both


FORMATS = Domain("formats", ANYTHING, NOTHING, _leq, _join, _widen)


def joined(formats: Iterable[Format]) -> Format:
    return reduce(_join, formats, NOTHING)


@cache
def stored_as(dtype: DType) -> Format:
    """Any value of a dtype."""
    if dtype.is_float:
        return Format(fits=frozenset(other for other in FLOATS if other.holds(dtype)))
    return _integers(max(map(abs, dtype.limits)))


def _integers(magnitude: float) -> Format:
    return Format(fits=frozenset(dtype for dtype in FLOATS if magnitude <= 2**dtype.precision))


def _used(value: Format, role: Role = "value") -> Format:
    """The result of arithmetic on `value`, before it is rounded."""
    roundings = frozenset(replace(r, role=role) if r.role == "last" else r for r in value.roundings)
    return Format(roundings, frozenset(), value.run, value.sums, value.cancels, True)


def steered(value: Format, *choices: Format) -> Format:
    """`value`, as chosen by conditions or addresses."""
    deciding = (Format(_used(choice).roundings, FLOATS, computed=True) for choice in choices if choice.computed)
    return joined([value, *deciding])


def rounded(
    value: Format, dtype: DType, working: DType, location: Location | None, site: Hashable, *, sums: bool = False
) -> Format:
    """`value` in `dtype`. With `sums`, so is every partial sum that led to it."""
    if dtype in value.fits:
        # It is exact only since an earlier one rounded, so a replay that leaves that out must leave this out too.
        last = {r.site for r in value.roundings if r.role == "last" and r.dtype == dtype}
        again = [replace(r, site=site) for r in value.roundings if r.site in last and r.dtype == dtype]
        return replace(value, roundings=value.roundings.union(again)) if again else value
    value = replace(value if dtype.holds(working) else _used(value), fits=stored_as(dtype).fits, computed=True)
    if dtype.holds(working):
        return value
    run = min(value.run + 1, ACCUMULATES)
    roles: tuple[Role, ...] = ("last", "accumulator") if sums or run == ACCUMULATES else ("last",)
    return replace(value, roundings=value.roundings.union(Rounding(dtype, r, location, site) for r in roles), run=run)


def _result(context: FormatContext, op: Op, value: Format, *, sums: bool = False) -> Format:
    if not op.out.dtype.is_float:
        return value
    return rounded(value, op.out.dtype, context.working, op.location, op, sums=sums)


@FORMATS.transfer(Primitive.ADD, Primitive.SUBTRACT, Primitive.MULTIPLY, Primitive.DIVIDE)
def arithmetic(context: FormatContext, op: Op, a: Format, b: Format) -> Format:
    if not op.operands[0].dtype.is_float:
        return _join(a, b)
    value = _used(_join(a, b))
    if op.primitive is Primitive.SUBTRACT and (a.sums, b.sums) == (1, 2):
        value = replace(value, cancels=value.cancels | {op.location})
    sums = {Primitive.MULTIPLY: min(a.sums + b.sums, 2), Primitive.DIVIDE: a.sums}.get(op.primitive, value.sums)
    return _result(context, op, replace(value, sums=sums))


@FORMATS.transfer(Primitive.MATH)
def function(context: FormatContext, op: Op, a: Format) -> Format:
    return _result(context, op, replace(_used(a), run=0, sums=0))


@FORMATS.transfer(Primitive.MINIMUM, Primitive.MAXIMUM)
def extreme(context: FormatContext, op: Op, a: Format, b: Format) -> Format:
    """A maximum ends a run of roundings, unless one operand is a constant such as -inf."""
    both = _join(a, b)
    return replace(both, run=both.run if FLOATS in (a.fits, b.fits) else 0, sums=0)


@FORMATS.transfer(Primitive.FOLD, Primitive.SCAN)
def fold(context: FormatContext, op: Op, a: Format) -> Format:
    (tile,), how = op.operands, op.attribute
    if how.kind != "sum" or not tile.dtype.is_float or tile.shape[how.axis] == 1:
        return replace(a, run=0, sums=0)
    return _result(context, op, replace(_used(a), run=0, sums=1), sums=True)


@FORMATS.transfer(Primitive.DOT)
def dot(context: FormatContext, op: Op, a: Format, b: Format) -> Format:
    """The products are rounded to the result's dtype, and so is each partial sum."""
    if not op.operands[0].dtype.is_float:
        return replace(_join(a, b), run=0, sums=0)
    products = _result(context, op, _used(_join(a, b), "operand"))
    return _result(context, op, replace(_used(products), run=0, sums=1), sums=True)


@FORMATS.transfer(Primitive.COMBINE)
def combine(context: FormatContext, op: Op, *tiles: Format) -> Format:
    """What a combiner rounds, it rounds at every level of the tree."""
    value = replace(joined(tiles), run=0, sums=0)
    for inner in op.attribute.combiner.body:
        if inner.primitive in ARITHMETIC and inner.result.dtype.is_float and inner.operands[0].dtype.is_float:
            value = _result(context, inner, _used(value), sums=inner.primitive is not Primitive.CAST)
    return value


@FORMATS.transfer(Primitive.CAST)
def cast(context: FormatContext, op: Op, a: Format) -> Format:
    (source,) = op.operands
    if not source.dtype.is_float and op.out.dtype.is_float:
        fits = stored_as(source.dtype).fits
        if op.out.dtype not in fits and not op.out.dtype.holds(context.working):
            span = context.range_of(source)
            fits = _integers(max(-span.lo, span.hi)).fits
        a = replace(a, fits=fits)
    return _result(context, op, a)


@FORMATS.transfer(Primitive.LITERAL)
def literal(context: FormatContext, op: Op) -> Format:
    """The prover has already read it in its own dtype."""
    return _number(op.attribute, op.out.dtype)


@cache
def _number(value: float, dtype: DType) -> Format:
    short = dtype.is_float and (value == 0 or abs(value) in (1, float("inf")))
    return Format(fits=FLOATS) if short else stored_as(dtype)


@FORMATS.transfer(Primitive.SELECT)
def select(context: FormatContext, op: Op, condition: Format, then: Format, otherwise: Format) -> Format:
    return steered(_join(then, otherwise), condition)


@FORMATS.transfer(Primitive.LOAD)
def load(context: FormatContext, op: Op, offset: Format, mask: Format, *other: Format) -> Format:
    return steered(joined([context.contents(FORMATS, op.attribute.buffer), *other]), offset, mask)


def _passes_on(context: FormatContext, op: Op, *operands: Format) -> Format:
    """Moves, comparisons and integer operations round nothing."""
    return joined(operands) if operands else stored_as(op.out.dtype)


FORMATS.transfer(*(primitive for primitive in Primitive if primitive not in FORMATS.transfers))(_passes_on)


class _Formula(NamedTuple):
    """The context of a term, whose operations are in the working format except where it says `rounded`."""

    read: Callable[[str], Format]
    working: DType
    location: Location | None
    site: Hashable


def of_term(
    term: Term, read: Callable[[str], Format], working: DType, location: Location | None, site: Hashable
) -> Format:
    return TermValues(FORMATS, Facts.of(TRUE), _Formula(read, working, location, site))(term)


@FORMATS.term()
def _constant(of: TermValues[Format], term: Term) -> Format | None:
    if term.ops.isdisjoint({TermOp.READ, TermOp.ROUNDED}):
        return Format(fits=FLOATS if term.sort is not Sort.REAL or not term.args else stored_as(F64).fits)
    return None


def _operation(of: TermValues[Format], term: Term) -> Format:
    value = joined(map(of, term.args))
    if term.op in (TermOp.SELECT, TermOp.NEGATIVE, TermOp.REAL_MAX, TermOp.MAX_OVER) or term.sort is not Sort.REAL:
        return value
    if term.op is TermOp.SCAN:  # Whatever its step rounds to holds the state.
        value = replace(value, roundings=value.roundings.union(replace(r, role="accumulator") for r in value.roundings))
    return replace(_used(value), run=0 if term.op in BINDERS else value.run)


FORMATS.term(TermOp.READ)(lambda of, term: of.context.read(term.name))
FORMATS.term(TermOp.ROUNDED)(lambda of, term: rounded(of(term.args[0]), term.rounding, *of.context[1:]))
FORMATS.term(*(op for op in TermOp if op not in FORMATS.term_transfers))(_operation)
