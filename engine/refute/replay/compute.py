"""A torch operation, evaluated at just the elements that are asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache
from typing import Any

import numpy as np

from formalera.domains.core.dtypes import F64, DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import FALSE, ONE, ZERO, Sort, Term, TermOp, any_of, const, equal, reals, select
from formalera.domains.terms.core import BINDERS, rewritten, subterms, unbind
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.logic import disjuncts
from formalera.domains.terms.scatters import as_scatter
from formalera.engine.ir.plan import Compute, View
from formalera.engine.refute.replay.arithmetic import Arithmetic, rounding
from formalera.engine.refute.replay.records import Inconclusive, TooCostly
from formalera.engine.refute.replay.tiles import Array, Flaw, Taint, Tile, tainted, union

_SPARSE = 4
_MANY, _OVERLAP = 1 << 14, 3  # Elements, and how often each is read, for a box to pay.
_SPREADING = 12  # What an element from a box costs, in lanes of a plain operation.
_FLAG = "!"  # Before a source's name: whether its elements have a given taint.


def at_first_rows(formula: Term, idle: Mapping[str, Set[int]]) -> Term:
    """With index 0 along the axes where an index changes nothing, so that a reduction reads one row, not all."""

    def moved(read: Term) -> Term:
        axes = idle.get(read.name, ())
        return reals.read(read.name, [ZERO if axis in axes else at for axis, at in enumerate(read.args)], read.sort)

    return rewritten(formula, TermOp.READ, moved) if idle else formula


def by_turns(formula: Term, rows: Mapping[str, int]) -> Term:
    """The same value, if these tensors have so many rows that take turns. A sum is then made once for each."""

    def at_row(term: Term, variable: Term, row: int, count: int) -> Term:
        def moved(read: Term) -> Term:
            if rows.get(read.name) != count or read.args[-2] is not variable:
                return read
            return reals.read(read.name, [*read.args[:-2], const(row), read.args[-1]], read.sort)

        return rewritten(term, TermOp.READ, moved)

    def chosen(total: Term) -> Term:
        for read in subterms(total, TermOp.READ):
            if (count := rows.get(read.name)) and (variable := read.args[-2]) in total.free:
                *others, last = (at_row(total, variable, row, count) for row in range(count))
                if variable not in last.free:
                    for row, other in enumerate(others):
                        last = select(equal(variable % count, row), other, last)
                    return last
        return total

    return rewritten(formula, TermOp.SUM_OVER, chosen) if rows else formula


def _as_mesh(indices: Sequence[Array], count: int) -> tuple[Sequence[Array], tuple[int, ...], tuple[Array, ...]]:
    """A box around the points if they fill much of it, its shape, and their places in it.

    On a box, each operand of a convolution is read once, and not again for each index of the other.
    """
    axes = [np.unique(np.broadcast_to(index, count), return_inverse=True) for index in indices]
    shape = tuple(len(values) for values, _ in axes)
    if not axes or math.prod(shape) > _SPARSE * count:
        return [values if len(values) == 1 else i for (values, _), i in zip(axes, indices, strict=True)], (count,), ()
    return np.ix_(*(values for values, _ in axes)), shape, tuple(places for _, places in axes)


def boxed(indices: Sequence[Array]) -> tuple[Sequence[Array], Callable[[Array], Array]]:
    """Indices that name each element once, where windows overlap, and how to spread what is read at those."""
    if (count := np.broadcast(0, *indices).size) < _MANY:
        return indices, np.asarray
    ranges = [range(int(index.min()), int(index.max()) + 1) for index in indices]
    if _OVERLAP * math.prod(shape := tuple(map(len, ranges))) > count:
        return indices, np.asarray
    places = np.zeros((), np.int64)
    for index, span in zip(indices, ranges, strict=True):
        places = places * len(span) + (index - span.start)
    return np.ix_(*ranges), lambda values: np.broadcast_to(values, shape).ravel().take(places)


def computed(
    step: Compute,
    indices: Sequence[Array],
    count: int,
    dtype: DType,
    sizes: Mapping[Term, int],
    arithmetic: Arithmetic,
    read_view: Callable[[View, Sequence[Array]], Tile],
    idle: Mapping[str, Set[int]],
    spend: Callable[[int], None],
) -> Tile:
    """The `count` elements of the target at `indices`. Along its `idle` axes, a source does not change."""
    storage = arithmetic.storage(dtype)
    if step.formula is None or TermOp.UNKNOWN in step.formula.ops:
        return Tile(np.zeros(count, storage), tainted(np.ones(count, bool), Flaw.UNMODELLED, step.name, step.location))
    scatter = as_scatter(step.formula, frozenset()) if dtype.is_integer else None
    formula = at_first_rows(arithmetic.with_literals(scatter.by_greatest() if scatter else step.formula), idle)
    indices, shape, places = _as_mesh(indices, count) if formula.height else (indices, (count,), ())
    variables: dict[Term, Any] = {**sizes, **dict(zip(step.indices, indices, strict=True))}
    met: dict[Taint, None] = {}
    real = np.float32 if arithmetic.machine and dtype != F64 else arithmetic.real
    tap = rounding if arithmetic.machine and step not in arithmetic.spared else None

    tables: dict[tuple[object, ...], Tile] = {}

    def source(number: int, at: Sequence[Array]) -> Tile:
        """Each reduction of a scatter reads its indices again, and those may come of a long chain of steps."""
        if not dtype.is_integer:
            return read_view(step.sources[number], at)
        if (key := (number, *((np.shape(i), np.asarray(i).tobytes()) for i in at))) not in tables:
            tables[key] = read_view(step.sources[number], at)
        return tables[key]

    def run(term: Term, sought: Taint | None = None) -> Array:
        def read(name: str, at: Sequence[Array]) -> Array:
            if (points := np.broadcast(0, *at).size) > LIMITS.replay_reads:
                raise TooCostly(f"{step.name} reads too many elements at once", step.location)
            box, spread = boxed(at)
            spend(0 if box is at else _SPREADING * points)
            tile = source(int(name.removeprefix(_FLAG)), box).moved(spread)
            if sought and name.startswith(_FLAG):
                return np.asarray(tile.taints.get(sought, 0), dtype=np.int64)
            met.update(dict.fromkeys(tile.taints))
            narrow = tile.values.dtype.kind in "iu" and tile.values.itemsize < 8
            return tile.values.astype(np.int64) if narrow else tile.values

        try:
            return np.broadcast_to(evaluate(term, variables, read, real, tap), shape)[places].reshape(count)
        except NotEvaluable as error:
            raise Inconclusive(f"{step.name} cannot be replayed: {error}", step.location) from error

    values = run(formula).astype(storage)
    flagged = _reads_a_flag(formula, frozenset(variables)) if met else FALSE
    return Tile(values, union(*(tainted(run(flagged, taint), *taint) for taint in list(met))))


def _reads_a_flag(formula: Term, taken: frozenset[Term]) -> Term:
    """The condition that the value of `formula` comes from a flagged element of a source."""

    @cache
    def visit(term: Term) -> Term:
        if TermOp.READ not in term.ops:
            return FALSE
        if term.op is TermOp.SELECT:
            condition, then, otherwise = term.args
            return visit(condition) | select(condition, visit(then), visit(otherwise))
        if term.op in BINDERS:
            variables, where, body = unbind(term, taken)
            flags = (select(part, ONE, ZERO) for part in disjuncts(visit(body)))
            counts = (reals.total(variables, where, reals.multiply(flag, flag)) for flag in flags)  # Contractions.
            return any_of(reals.compare("<", ZERO, count) for count in counts)
        own = reals.read(_FLAG + term.name, term.args, Sort.INT) >= 1 if term.op is TermOp.READ else FALSE
        return any_of([own, *map(visit, term.args)])

    return visit(formula)
