"""Covers the domain with traces.

A trace from a cell of the domain relies on conditions g1, g2, ... Its region is the cell with all of
them, and what is left are the cells `not g1`, `g1 and not g2`, and so on: disjoint, and each a conjunction.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts, smallest_point
from formalera.domains.terms import FALSE, Term, TermOp, all_of, any_of, equal
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import constant_part, multiply_out
from formalera.domains.terms.printing import show
from formalera.engine.ir.placement import is_placement
from formalera.engine.ir.plan import Gap, Plan, Trace
from formalera.engine.ir.signature import Signature
from formalera.frontends.standins.sizes.guards import Guards

_MOST_ELEMENTS = 1 << 52  # Far past any memory, and short of where torch's own arithmetic overflows.
_FEW_VALUES = 64  # A size with no more values than this is worth tracing at every one.

Point = dict[Term, int]
_Cell = tuple[tuple[int, ...], int, Term]  # Its smallest point, a tie-breaker, and its condition.


def _tidy(condition: Term) -> Term:
    """Keeps only the tightest of the bounds on each expression."""
    tightest: dict[Term, Term] = {}
    others = []
    for part in conjuncts(condition):
        if part.op is not TermOp.NONNEGATIVE:
            others.append(part)
            continue
        slack = constant_part(part.args[0])
        known = tightest.setdefault(part.args[0] - slack, part)
        if slack < constant_part(known.args[0]):
            tightest[part.args[0] - slack] = part
    return all_of([*others, *tightest.values()])


def _by_emptiness(signature: Signature) -> list[Term]:
    """The domain, split by which sizes are 0. The part with none comes last."""
    parts = [Facts.of(signature.domain)]
    for size in signature.sizes:
        if not (is_placement(size) or Facts.of(signature.domain).proves(size >= 1)):
            check_deadline()
            sides = (part.assume(side) for part in parts for side in (equal(size, 0), size >= 1))
            parts = [side for side in sides if not side.is_empty()]
    return [part.condition for part in parts]


def cover(signature: Signature, trace_at: Callable[[Guards, int], Plan]) -> Trace:
    """torch treats empty tensors apart throughout, so each size is either a plain 0 in a trace or is at least 1."""
    traces = [_Cover(replace(signature, domain=part), trace_at).run() for part in _by_emptiness(signature)]
    plans, gap = (plan for trace in traces for plan in trace.plans), next((t.gap for t in traces if t.gap), None)
    return Trace(tuple(plans), any_of(trace.uncovered for trace in traces), gap)


class _Cover:
    def __init__(self, signature: Signature, trace_at: Callable[[Guards, int], Plan]) -> None:
        self._sizes, self._trace_at = signature.sizes, trace_at
        self._domain = Facts.of(signature.domain)
        self._counts = [*signature.sizes, *(multiply_out(tensor.extents) for tensor in signature.tensors)]
        self._decided: dict[Term, bool | None] = {}
        self._plans: list[Plan] = []
        self._cells: list[_Cell] = []  # A heap.
        self._without_point: list[Term] = []  # Not shown empty, yet with no point to trace at.
        self._serial = count()
        self._pinned: set[frozenset[tuple[Term, int]]] = set()  # Values of sizes that a trace holds for alone.
        self._pinned_by: tuple[Term, Location] | None = None  # One of those sizes, and the line that needed its value.
        self._add(signature.domain)

    def run(self) -> Trace:
        while self._cells and len(self._plans) < LIMITS.regions and len(self._pinned) < LIMITS.pinned_values:
            values, _, cell = heapq.heappop(self._cells)
            self._keep(cell, *self._trace(dict(zip(self._sizes, values, strict=True)), LIMITS.plan_steps))
        limit = LIMITS.cite("regions" if len(self._plans) >= LIMITS.regions else "pinned_values")  # If cells are left.
        is_about_strides = self._pinned_by and is_placement(self._pinned_by[0])  # No bounded proof is given for those.
        if self._cells and not is_about_strides and not any(plan.halt for plan in self._plans):
            self._sample()
        uncovered = any_of([*self._without_point, *(cell for *_, cell in self._cells)])
        return Trace(tuple(self._plans), uncovered, None if uncovered is FALSE else self._gap(limit))

    def _gap(self, limit: str) -> Gap:
        if self._cells and self._pinned_by:
            size, line = self._pinned_by
            reason = f"Python needs {show(size)} as a plain number here, so each of its values is traced apart"
            return Gap(f"{reason} {limit}", line)
        last = next((step.location for plan in reversed(self._plans) for step in plan.steps), None)
        if self._cells:
            return Gap(f"the host code treats too many ranges of sizes differently {limit}", last)
        return Gap("the host code branches on sizes at which it could not be traced", last)

    def _add(self, cell: Term) -> bool:
        """Queues a cell, unless it is proved empty."""
        if Facts.of(cell).is_empty():
            return False
        point = smallest_point(cell, self._sizes) if self._sizes else {}
        if point is None or not self._fits(point):
            self._without_point.append(cell)
        else:
            heapq.heappush(self._cells, (tuple(point[size] for size in self._sizes), next(self._serial), cell))
        return True

    def _fits(self, point: Point) -> bool:
        return all(evaluate(n, point) <= _MOST_ELEMENTS for n in self._counts)

    def _trace(self, point: Point, most_steps: int) -> tuple[Plan, Guards]:
        check_deadline()
        guards = Guards(self._domain, point, self._decided)
        return self._trace_at(guards, most_steps), guards

    def _keep(self, cell: Term, plan: Plan, guards: Guards) -> None:
        """Takes the Plan's region out of the cell, and queues the rest."""
        conditions, point = list(guards.conditions), guards.example
        if not evaluate(all_of([cell, *conditions]), point):
            raise AssertionError(f"the sizes {point} lie outside the region that was traced at them")
        for condition in conditions:
            narrowed = _tidy(cell & condition)
            if narrowed is not cell and self._add(_tidy(cell & ~condition)):
                cell = narrowed
        self._plans.append(replace(plan, region=cell))
        # Ordinary branches single out the first few values too.
        suspects = guards.pinned | {size for size, value in point.items() if value > 4}
        single = {size for size in suspects if Facts.of(cell).proves(equal(size, point[size]))}
        if many := frozenset((size, point[size]) for size in single if self._span(size) > _FEW_VALUES):
            self._pinned.add(many)
            lines = ((size, line) for size, line in guards.lines.items() if size in dict(many) and line.line)
            self._pinned_by = next(lines, self._pinned_by)

    def _span(self, size: Term) -> float:
        bounds = self._domain.bounds(size)
        return float(bounds.hi - bounds.lo + 1)

    def _sample(self) -> None:
        most_steps = max(LIMITS.sampled_plan_steps, *(len(plan.steps) for plan in self._plans))
        found = (hit for wanted in self._boundaries() for hit in self._find(wanted))
        for entry, point in islice(found, LIMITS.sampled_sizes):
            plan, guards = self._trace(point, most_steps)
            if plan.halt is None or plan.halt.kind == "contract":
                self._cells.remove(entry)
                self._keep(entry[2], plan, guards)

    def _find(self, wanted: Term) -> list[tuple[_Cell, Point]]:
        """The first cell that has such a point, if any does."""
        for entry in self._cells:
            check_deadline()
            if (point := smallest_point(entry[2] & wanted, self._sizes)) is not None and self._fits(point):
                return [(entry, {size: point[size] for size in self._sizes})]
        return []

    def _boundaries(self) -> Iterator[Term]:
        """Where faults tend to be: the largest sizes, and powers of two with their neighbours."""
        pinned = {size for values in self._pinned for size, _ in values}
        sizes = [size for size in self._sizes if size in pinned or not pinned]
        largest = {size: int(min(self._domain.bounds(size).hi, 1 << 31)) for size in sizes}
        yield all_of(equal(size, value) for size, value in largest.items())
        yield from (equal(size, value - gap) for gap in (0, 1) for size, value in largest.items())
        for gap in (1, 0, -1):
            for exponent in range(4, 32):
                value = (1 << exponent) + gap
                yield from (equal(size, value) for size in sizes if value < largest[size])
