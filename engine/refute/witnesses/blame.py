"""The line at which a kernel first departs from its spec, on a witness. It names a suspect, and decides nothing."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from formalera.domains.core.errors import PluginError
from formalera.domains.core.graphs import reachable
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import (
    Branch,
    Call,
    Location,
    Loop,
    Op,
    Primitive,
    Return,
    Statement,
    While,
    pointee_of,
    statements,
)
from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.evaluate import NotEvaluable
from formalera.domains.terms.rounding import expanded
from formalera.engine.checks.symptoms import Element, WrongValue
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import Symptom
from formalera.engine.ir.plan import Compute
from formalera.engine.refute.replay import Inconclusive
from formalera.engine.refute.replay.tiles import Array
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import expected

Edges = Mapping[Hashable, Sequence[Hashable]]  # Between registers and the names of buffers.
_LITERAL_ERROR = 1e-6
_MOVES = {Primitive.BROADCAST, Primitive.RESHAPE, Primitive.PERMUTE}


def _flows(statement: Statement) -> Iterator[tuple[Hashable, Hashable]]:
    """(to, from) for each way that a value, not an address or a mask, moves."""
    match statement:
        case Op(primitive=Primitive.LOAD):
            yield from (
                (statement.result, source) for source in (pointee_of(statement).buffer, *statement.operands[2:])
            )
        case Op(primitive=Primitive.STORE | Primitive.ATOMIC):
            yield pointee_of(statement).buffer, statement.operands[2]
        case Op():
            yield from ((statement.result, operand) for operand in statement.operands)
        case Branch():
            yield from ((merge.result, arm) for merge in statement.merges for arm in (merge.then, merge.otherwise))
        case Loop() | While():
            for c in statement.carried:
                yield from ((c.current, c.initial), (c.current, c.next), (c.final, c.current))
        case Call():
            for leaving in (s for s in statements(statement.body) if isinstance(s, Return)):
                yield from zip(statement.results, leaving.values, strict=False)


def edges(analysis: Analysis) -> tuple[Edges, Edges]:
    """To the sources of each value, and to its uses."""
    sources, uses = defaultdict[Hashable, list[Hashable]](list), defaultdict[Hashable, list[Hashable]](list)
    for stage in analysis.stages:
        flows = [flow for statement in statements(stage.program or ()) for flow in _flows(statement)]
        if isinstance(stage.step, Compute):
            flows = [(stage.step.target.buffer, source.buffer) for source in stage.step.sources]
        for to, source in flows:
            sources[to].append(source)
            uses[source].append(to)
    return sources, uses


def _between(element: Element, call: ConcreteCall) -> set[Hashable]:
    sources, uses = edges(call.analysis)
    return reachable([element.view.buffer], sources) & reachable(call.inputs.tensors, uses)


def _history(element: Element, at: Sequence[int], call: ConcreteCall) -> list[tuple[Op, Array]]:
    """The floats between the inputs and an element, in the order in which they were computed."""
    between, room = _between(element, call), LIMITS.blamed_lanes
    history: list[tuple[Op, Array]] = []

    def watch(op: Op, values: Array) -> None:
        nonlocal room
        if op.result in between and op.primitive not in _MOVES and (room := room - values.size) >= 0:
            history.append((op, values))

    call.replay(watch=watch).read(element.view, np.ix_(*([i] for i in at)))
    if room < 0:
        raise Inconclusive("there are too many values to compare")
    return history


def _fingerprints(values: Any) -> Array:
    """Signs are left out, and so are the values that anything may have."""
    sizes = np.abs(np.asarray(values, np.float64)).ravel()
    return np.asarray(sizes[np.isfinite(sizes) & (sizes != 0) & (sizes != 1)])


def _shares_a_value(ours: Array, theirs: Array, tolerance: float) -> bool:
    """`theirs` is sorted. Among many values the tolerance is narrowed, so that a match by chance stays rare."""
    tolerance = min(tolerance, max(1e-13, 1e-4 / (1 + ours.size * theirs.size)))
    below, above = (np.searchsorted(theirs, ours * (1 + side * tolerance)) for side in (-1, 1))
    return bool(np.any(below < above))


def _values_in_spec(element: Element, formula: Term, at: Sequence[int], call: ConcreteCall) -> tuple[Array, Array]:
    """What the spec reads for one element, and what else it computes. Both are sorted."""
    found: dict[bool, list[Array]] = {True: [np.empty(0)], False: [np.empty(0)]}

    def collect(term: Term, value: Any) -> Any:
        if term.sort is Sort.REAL and TermOp.READ in term.ops:
            found[term.op is TermOp.READ].append(_fingerprints(value))
        return value

    expected(element, formula, call, np.ix_(*([i] for i in at)), tap=collect)
    reads = np.unique(np.concatenate(found[True]))
    return reads, np.setdiff1d(np.concatenate(found[False]), reads)


def _chooser(op: Op, analysis: Analysis) -> Op:
    """A reduction of the right values has the wrong lanes, and they were chosen where its operand was masked."""
    makers, source = {maker.result: maker for maker in analysis.operations()}, op
    while source.primitive in _MOVES | {Primitive.CAST} or source is op:
        if op.primitive is not Primitive.FOLD or source.operands[0] not in makers:
            return op
        source = makers[source.operands[0]]
    return source if source.primitive in (Primitive.SELECT, Primitive.LOAD) else op


def _idle_loop(analysis: Analysis, between: Set[Hashable], ran: Set[Op]) -> Location | None:
    """One that the element depends on, and that computed nothing."""
    every = (statement for stage in analysis.stages for statement in statements(stage.program or ()))
    loops = (s for s in every if isinstance(s, Loop | While) and any(c.final in between for c in s.carried))
    return next((loop.location for loop in loops if ran.isdisjoint(statements(loop.body))), None)


def _from_spec(element: Element, formula: Term, call: ConcreteCall, seen: SeenFault) -> Location | None:
    """The earliest value that is none of the spec's for this element, and tasks to none. Or the first NaN."""
    if seen.element is None:
        return None
    call = call.redrawn(replace(call.pattern, distinct=not call.overrides and call.pattern.is_random))
    history, analysis = _history(element, seen.element, call), call.analysis
    if math.isnan(seen.gap):
        return next((op.location for op, values in history if np.isnan(values).any()), None)
    reads, computed = _values_in_spec(element, formula, seen.element, call)
    tolerance = min(_LITERAL_ERROR, seen.gap / 64)
    prints = [(op, _fingerprints(values)) for op, values in history]
    right = {op.result for op, ours in prints if _shares_a_value(ours, computed, tolerance)}
    # To equal an input shows nothing about what came before: a weight may have been 1.
    cleared = reachable(right, edges(analysis)[0])
    cleared |= {op.result for op, ours in prints if op.result not in cleared and _shares_a_value(ours, reads, 1e-15)}
    if blamed := next((op for op, _ in history if op.result not in cleared), None):
        return _chooser(blamed, analysis).location
    return _idle_loop(analysis, _between(element, call), {op for op, _ in history})


def first_wrong_line(symptom: Symptom | None, call: ConcreteCall, seen: SeenFault) -> Location | None:
    with suppress(Inconclusive, NotEvaluable, PluginError):
        if isinstance(symptom, WrongValue):
            return _from_spec(symptom.element, expanded(symptom.formula), call, seen)
    return None
