"""Traces a function after the calls that may have come before. One that keeps nothing is traced once.

A cache is traced empty at every region, and then as other regions leave it, until it no longer changes. State that
goes on changing is never passed: the calls go on, in search of one that does something else.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import all_of
from formalera.engine.ir.placement import is_placement
from formalera.engine.ir.plan import Halt, Plan, Trace
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.verdict import Circumstances, Code
from formalera.frontends.host import crosscheck
from formalera.frontends.host.answering import stopped
from formalera.frontends.host.regions import cover
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.environment.state import RANDOM, WATCHING, Change, HostState
from formalera.frontends.standins.python import NUMBER_PATCHES, SUBSTITUTE_IDS
from formalera.frontends.standins.sizes.guards import GUARDS, Guards

GOES_ON = "so a later call may do something else"


class _Traced(NamedTuple):
    """A region whose calls left the state as they found it."""

    state: object
    context: Mapping[Any, Any]
    guards: Guards
    plan: Plan


class History:
    """The calls that have changed a function's state since it was as it is loaded."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.state = HostState(function, SUBSTITUTE_IDS)
        self.earlier: tuple[tuple[Mapping[str, int], int], ...] = ()
        self.change: Change | None = None  # The latest change of state.
        self.has_changed = False  # Whether the latest call made it.
        self.never_settles = False  # Whether calls go on changing the state.
        self.is_counting = False  # Whether every call is taken to change it, which spares looking.
        self.can_restart = True
        self.left: list[Any] = []  # The state after the first call at each region, if that can be undone.
        self.starts: list[Guards] = []  # Of the first calls whose states are followed.
        self.traced: dict[Hashable, _Traced] = {}
        self.restart()

    def restart(self) -> None:
        # The calls have a context of their own, so that what they set (Triton's allocator, say) ends with them.
        if self.can_restart:
            self.context = contextvars.copy_context()
            self.context.run(WATCHING.set, self.state)
            with patched(NUMBER_PATCHES if self.earlier else ()):
                self.earlier = self.earlier if self.earlier and self.state.restore() else ()

    def as_first(self, call: Callable[[], Plan]) -> Plan:
        """Makes the first call again. One that cannot be made twice is made as a later one."""
        earlier = self.earlier
        with patched(NUMBER_PATCHES):
            resume = self.state.checkpoint()
            self.state.restore()
        if (plan := call()).halt:
            with patched(NUMBER_PATCHES):
                resume()
            plan = call()
        self.earlier = earlier
        return plan

    def after(self, plan: Plan) -> Plan:
        """Takes note of a call, and gives its Plan with the calls that came before."""
        sizes = plan.example
        plan = replace(plan, circumstances=Circumstances(earlier=self.earlier)) if self.earlier else plan
        if change := self.change if self.is_counting else self.state.change():
            repeats = self.earlier[-1][1] if self.earlier and self.earlier[-1][0] == sizes else 0
            self.earlier = (*self.earlier[: -1 if repeats else None], (sizes, repeats + 1))
            self.change = change
        self.has_changed = change is not None
        return plan


class Tracer(Protocol):
    history: History

    def start(self, guards: Guards) -> None:
        """Puts the state back to what the first traced call finds."""

    def plan(self, guards: Guards, most_steps: int) -> Plan:
        """The Plan at these sizes, checked by repeating the call."""

    def once(self, guards: Guards, most_steps: int) -> Plan:
        """The Plan of a single call on new tensors."""


def _plan(tracer: Tracer, guards: Guards, most_steps: int) -> Plan:
    """A region is not traced twice from one state, as it would be after the first had filled a package's cache."""
    history, key = tracer.history, (tracer, guards.domain, *guards.example.items(), most_steps)
    state, earlier = history.state.snapshot(), history.earlier
    context = {variable: value for variable, value in history.context.items() if variable is not GUARDS}
    known = history.traced.get(key)
    if known and known.state == state and _by_identity(known.context) == _by_identity(context):
        vars(guards).update(vars(known.guards))
        return known.plan
    plan = tracer.plan(guards, most_steps)
    if history.earlier is earlier and not history.never_settles:
        history.traced[key] = _Traced(state, context, guards, plan)
    return plan


def _by_identity(context: Mapping[Any, Any]) -> dict[Any, int]:
    return {variable: id(value) for variable, value in context.items()}


def _check_restart(tracer: Tracer, guards: Guards, first: Plan) -> None:
    """What a first call imports or registers is not undone with the variables that say so. Then those must stay."""
    history = tracer.history
    with patched(NUMBER_PATCHES):
        resume, before = history.state.checkpoint(), (history.context, history.earlier)
    tracer.start(guards.afresh())
    if not crosscheck.repeats(first, tracer.once(guards.afresh(), LIMITS.plan_steps)):
        with patched(NUMBER_PATCHES):
            resume()
        (history.context, history.earlier), history.can_restart = before, False


def _later_calls(tracer: Tracer, guards: Guards, signature: Signature, most_calls: int) -> Iterator[Trace]:
    """The first call that differs, and one more at every region."""
    tracer.history.restart()
    tracer.history.is_counting = True
    first = tracer.once(relied := guards.afresh(), LIMITS.plan_steps)
    for _ in range(min(most_calls, max(LIMITS.long_later_calls, LIMITS.plan_steps // max(len(first.steps), 1)))):
        check_deadline()
        later = tracer.once(guards := guards.afresh(), LIMITS.plan_steps)
        if later.halt and later.halt.kind == "unsupported" and not first.halt:
            message = "keeps state: a later call does something else"
            later = replace(later, halt=Halt("contract", message, later.halt.location, Code.KEEPS_STATE))
        if not crosscheck.repeats(first, later) or guards.conditions != relied.conditions:
            yield Trace((replace(later, region=all_of([guards.domain.condition, *guards.conditions])),))
            break
    yield Trace(cover(signature, tracer.once).plans)


def _settle(tracer: Tracer, signature: Signature) -> Iterator[Trace]:
    history = tracer.history
    for _ in range(LIMITS.settling_calls):
        before = history.state.snapshot()
        yield (trace := cover(signature, partial(_plan, tracer)))
        is_undecided = trace.gap and any(map(is_placement, signature.sizes))
        if history.state.snapshot() == before or history.never_settles or is_undecided:
            return
    history.never_settles = True


def _distinct_starts(starts: Sequence[tuple[Any, Guards]]) -> list[Guards]:
    distinct = [guards for n, (state, guards) in enumerate(starts) if all(state != other for other, _ in starts[:n])]
    return distinct if len(distinct) <= LIMITS.first_states else [distinct[0], distinct[-1]]


def _after_first_calls(first: Tracer, starts: Sequence[Guards], later: Tracer, signature: Signature) -> Iterator[Trace]:
    for guards in starts:
        if not first.history.never_settles:
            first.start(guards.afresh())
            first.plan(guards.afresh(), LIMITS.plan_steps)
            yield from _settle(later, signature)


@dataclass
class OtherCalls:
    """Calls over another signature. They share the function's state, so either kind may come first."""

    tracer: Tracer
    signature: Signature
    starts: Sequence[Guards]
    left: Sequence[Any]
    traces: list[Trace]  # Collects their traces after a first call of the other kind.


def after_any_calls(
    tracer: Tracer, signature: Signature, most_calls: int, other: OtherCalls | None = None
) -> Iterator[Trace]:
    history = tracer.history
    starts: list[tuple[Any, Guards]] = []

    def first_call(guards: Guards, most_steps: int) -> Plan:
        tracer.start(guards.afresh())
        plan = _plan(tracer, guards, most_steps)
        if history.earlier:
            starts.append((history.state.snapshot(), guards))
            if len(starts) == 1 and not plan.halt and not history.never_settles:
                _check_restart(tracer, guards, plan)
        return plan

    try:
        traces = [cover(signature, first_call)]
        history.starts = _distinct_starts(starts)
        if len(traces[0].plans) > 1:
            traces += _after_first_calls(tracer, history.starts, tracer, signature)
        if other:
            traces += _after_first_calls(other.tracer, other.starts, tracer, signature)
            if any(state not in other.left for state, _ in starts):
                other.traces += _after_first_calls(tracer, history.starts, other.tracer, other.signature)
        if history.never_settles:
            change, first = history.change or Change("keeps state", None), traces[0].plans[0]
            location = change.location or next((step.location for step in first.steps), None)
            halt = Halt("unsupported", f"{change.text}, {GOES_ON}", location)
            is_shown = any(plan.halt and plan.halt.code is Code.KEEPS_STATE for plan in traces[0].plans)
            traces.insert(int(first.halt is not None), Trace((stopped(first, halt),)))
            if most_calls and starts and not is_shown and change.text != RANDOM:  # No witness could repeat a draw.
                traces += _later_calls(tracer, starts[-1][1], signature, most_calls)
        yield from traces
    finally:
        if history.is_counting:
            history.state.change()
        history.restart()
        history.left = [] if history.earlier or history.never_settles else [state for state, _ in starts]
