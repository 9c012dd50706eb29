"""Covers the strides and storage offsets that an input may have besides torch's usual ones.

Most calls never ask for them, and most others pass a stride to a kernel that does not depend on it. Only what is
left is traced again, as a size, with torch's own rules for what inherits it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from formalera.domains.core.context import scoped
from formalera.domains.core.dtypes import I32
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, ZERO, Term, TermOp, all_of, any_of, equal, substitute
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.interpret.strides import dependence
from formalera.engine.ir.placement import RULED_OUT, UNUSUAL, Freedom, freedoms, widened
from formalera.engine.ir.plan import Gap, Halt, KernelLaunch, Plan, Trace, View, identical
from formalera.engine.ir.rewriting import rewritten
from formalera.engine.ir.signature import Buffer, Signature
from formalera.frontends.host import crosscheck
from formalera.frontends.host.answering import stopped
from formalera.frontends.standins.sizes.guards import GUARDS, Guards
from formalera.frontends.standins.tensors.memory import Storage
from formalera.frontends.standins.tensors.placement import QUERIES, LayoutQueries, StrideProbe

_REFUSAL = re.compile(r"\b(raise|static_assert|torch\._(check|assert))\b")
Inputs = tuple[list[Any], list[Storage]]
Repeat = tuple[Plan, list[Term]]  # With the numbers that the call keeps for later ones.


class PlacementUse:
    """What the calls over one signature depend on, of the inputs' strides and offsets."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self._freedoms = signature, freedoms(signature)
        self.suspects: set[Term] = set()  # Strides and offsets that may matter, and are not among its sizes.
        self.ruled_out: dict[Location, None] = {}
        opened = (freedom for size, freedom in self._freedoms.items() if size in signature.sizes)
        self._strides = {freedom.size: freedom.when for freedom in opened if freedom.usual is not ZERO}
        self._matter: dict[tuple[int, ...], set[Term]] = {}  # Strides among its sizes that do, by example.

    def examine(
        self,
        plan: Plan,
        guards: Guards,
        read: Term,
        asked: LayoutQueries,
        inputs: Callable[[], Inputs],
        call: Callable[..., Repeat],
    ) -> None:
        """Looks for suspects. `call` takes guards and new inputs, and repeats the call that gave the Plan.

        `read` bounds the integers that the call read from tensors.
        """
        if not (asked.strides or asked.offsets):
            return
        facts = guards.domain.assume(all_of(guards.conditions))
        still_open = {
            size: freedom
            for size, freedom in self._freedoms.items()
            if (asked.offsets if freedom.usual is ZERO else asked.strides)
            and not (size in guards.example or size in self.suspects or facts.proves(~freedom.when))
        }
        if not still_open:
            return
        GUARDS.set(probing := guards.afresh())
        arguments, storages = inputs()
        declared = zip(arguments, self.signature.parameters, strict=True)
        tensors = {p.name: (argument, p) for argument, p in declared if isinstance(p, Buffer)}
        with scoped(QUERIES, probe := StrideProbe(facts=facts, sizes=guards.sizes, inputs=tensors, open=still_open)):
            probed, kept = call(probing, arguments, storages)
        # What only a first call asks, it may have kept.
        self.suspects.update(probe.suspects if asked.lines <= probe.lines else still_open)
        if not probe.when:
            return
        tested = {v for term in (*probing.conditions, *kept) for v in term.free if v in probe.when}
        same_way = all(facts.proves(c) for c in probing.conditions if c.free.isdisjoint(probe.when))
        if same_way and crosscheck.agree_at(probing.values, probed, plan):
            found = dependence(probed, self.signature, facts.assume(read), probe.when)
            self.ruled_out.update(found.ruled_out)
            tested |= found.strides | found.aligning
        else:
            tested = set(probe.when)
        self.suspects.update(origin for stride in tested for origin in probe.origins[stride])

    def note_dependence(self, plan: Plan, guards: Guards, read: Term) -> None:
        """Notes which of the strides among the sizes the Plan depends on."""
        if not self._strides:
            return
        found = dependence(
            plan, self.signature, guards.domain.assume(all_of([*guards.conditions, read])), self._strides
        )
        self.ruled_out.update(found.ruled_out)
        self._matter.setdefault(tuple(plan.example.values()), set()).update(found.strides, found.aligning)
        # Triton compiles each of these cases apart. A launch that does not compile is in no Plan.
        fails = plan.halt and "does not compile" in plan.halt.message
        for stride in (stride for stride in self._strides if fails or stride in found.strides):
            for case in equal(stride, 1), stride <= I32.limits[1]:
                guards.rely_on(case if evaluate(case, guards.example) else ~case)

    def settled(self, plan: Plan) -> Plan:
        """With the usual stride wherever the Plan does not depend on it, so that regions share a proof."""
        matter = self._matter.get(tuple(plan.example.values()), self._strides)
        usual = {size: self._freedoms[size].usual for size in self._strides if size not in matter}
        return replace(rewritten(plan, lambda term: substitute(term, usual)), region=plan.region)


TraceOver = Callable[[PlacementUse], Trace]  # Traces over its argument's signature, and has it examine each call.


def with_every_placement(signature: Signature, tracer: TraceOver) -> Trace:
    """The usual Plans, and after them any that differ for inputs that lie otherwise."""
    trace = tracer(usage := PlacementUse(signature))
    unusual = _Unusual(usage, tracer, trace.plans)
    plans = [*unusual.plans(usage.suspects)] if usage.suspects else []
    listed = tuple(f"{RULED_OUT}`{location.text}`" for location in unusual.ruled_out)
    usual = (replace(plan, assumptions=plan.assumptions + listed) if listed else plan for plan in trace.plans)
    return replace(trace, plans=(*usual, *plans))


class _Unusual:
    def __init__(self, usage: PlacementUse, tracer: TraceOver, usual: Sequence[Plan]) -> None:
        self._signature, self._tracer, self._usual, self.ruled_out = usage.signature, tracer, usual, usage.ruled_out
        self._domain = Facts.of(usage.signature.domain)

    def plans(self, suspects: set[Term]) -> Iterator[Plan]:
        """A call that goes another way may depend on further strides, which are then left open too."""
        known = freedoms(self._signature)
        pending = [frozenset(group) for group in self._groups(known[size] for size in known if size in suspects)]
        for count, chosen in enumerate(pending):  # It grows as it is read.
            opened = [freedom for freedom in known.values() if freedom in chosen]
            wide = widened(self._signature, [freedom.size.name for freedom in opened])
            some = (any_of(self._domain.simplify(freedom.unusual) for freedom in g) for g in self._groups(opened))
            domain = all_of([wide.domain, *(self._domain.simplify(freedom.when) for freedom in opened), *some])
            trace = self._tracer(usage := PlacementUse(replace(wide, domain=domain)))
            self.ruled_out.update(usage.ruled_out)
            plans = map(usage.settled, trace.plans)
            yield from (plan for plan in plans if not (self._is_refusal(plan) or self._is_usual(plan)))
            further = self._groups(known[size] for size in known if size in usage.suspects)
            pending += [both for group in further if (both := chosen.union(group)) not in pending]
            if trace.uncovered is not FALSE or count + 1 == LIMITS.stride_combinations < len(pending):
                reason = f"the host code depends on too many of them {LIMITS.cite('stride_combinations')}"
                gap = trace.gap or Gap(reason, None)
                yield stopped(self._usual[0], Halt("unsupported", f"for {UNUSUAL}: {gap.reason}", gap.location))
                return

    def _groups(self, chosen: Iterable[Freedom]) -> list[list[Freedom]]:
        """Those that are open at the same sizes are traced together."""
        groups: dict[Term, list[Freedom]] = {}
        for freedom in chosen:
            groups.setdefault(self._domain.simplify(freedom.when), []).append(freedom)
        return [*groups.values()]

    def _is_refusal(self, plan: Plan) -> bool:
        """A wrapper that checks the strides and raises gives no wrong answer."""
        halt = plan.halt
        if not (halt and halt.kind == "contract" and halt.location):
            return False
        if refuses := halt.message.startswith("raises AssertionError") or bool(_REFUSAL.search(halt.location.text)):
            self.ruled_out[halt.location] = None
        return refuses

    def _is_usual(self, plan: Plan) -> bool:
        """Whether the call does just what it does for the usual strides, which is proved anyway."""
        facts = Facts.of(plan.region)

        def unmoving(view: View) -> View:
            pairs = zip(view.sizes, view.strides, strict=True)
            return replace(view, strides=tuple(ZERO if facts.proves(size <= 1) else stride for size, stride in pairs))

        def normal(other: Plan) -> Plan:
            # No key has a stride that is a size, but one that the Plan does not depend on loosens nothing.
            steps = tuple(
                replace(step, loose_key=False) if isinstance(step, KernelLaunch) else step for step in other.steps
            )
            simplified = rewritten(replace(other, region=FALSE, example={}, steps=steps), facts.simplify, unmoving)
            return rewritten(simplified, lambda term: term.number if term.op is TermOp.CONST else term)

        own = normal(plan)
        near = (other for other in self._usual if not facts.assume(other.region).is_empty())
        return not plan.halt and facts.proves(any_of(other.region for other in near if identical(normal(other), own)))
