"""Runs a Plan step by step, for each choice of autotune configs, with the checks on each step."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from formalera.domains.core.budget import working_on
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Block, Location
from formalera.domains.induction import System
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, Cause, Term, TermOp, any_of, reals
from formalera.engine.checks.compiled.builds import Fit, check_builds, fit_of
from formalera.engine.checks.jumps import meant_formats
from formalera.engine.checks.table import STEP_CHECKS, ExecutedStep, run_checks
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.events import COMMUTING, READ, Event, MemoryAccess
from formalera.engine.interpret.inference import kinds_in
from formalera.engine.interpret.launches import PlanLaunches
from formalera.engine.interpret.lemmas import DomainLemmas
from formalera.engine.interpret.memory import KnownWrite, Memory, UnknownWrite, generic_element, promised, within_dtype
from formalera.engine.interpret.overlaps import in_loops
from formalera.engine.interpret.symbolic import may_write_first, run_launch
from formalera.engine.interpret.torch_steps import run_compute
from formalera.engine.interpret.tuning import cached_choices
from formalera.engine.ir.compiler import Compiler, Unit
from formalera.engine.ir.errors import Invalid, Split, Unsupported
from formalera.engine.ir.obligations import Undecided
from formalera.engine.ir.plan import Compute, KernelLaunch, Plan, Variant, buffers_in, identical
from formalera.engine.ir.registry import BUILT_IN_ONLY, Registry
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.stage import Stage
from formalera.engine.lowering import Lowered, lower
from formalera.engine.prove.merging import explored


def _run(state: Analysis, stage: Stage, lowered: Lowered | None = None, units: Sequence[Unit] = ()) -> ExecutedStep:
    """The symbolic run of the next stage. Nothing is checked yet."""
    facts, memory, index = state.facts, state.memory, len(state.stages)
    events: Sequence[Event]
    if isinstance(stage.step, Compute):
        events = run_compute(stage.step, facts, memory, index, kept=kinds_in(state.spec))
    else:
        assert stage.variant is not None and stage.program is not None
        grid, lemmas = stage.variant.grid, _lemmas(state, stage) if lowered else None  # Only checks use lemmas.
        events = run_launch(stage.program, grid, facts, memory, index, ideal=state.past_faults, lemmas=lemmas)
    writes = {}
    for write in (event for event in events if isinstance(event, MemoryAccess) and event.kind != READ):
        tensor = memory.buffers[write.buffer]
        writes[write] = KnownWrite(facts, write, tensor, generic_element(tensor), (index, write.site.order))
    return ExecutedStep(state, stage, events, writes, lowered, units)


def _lemmas(state: Analysis, stage: Stage) -> DomainLemmas | None:
    if not (trusted := state.registry.trusted_domains):
        return None
    launches = PlanLaunches((*state.stages, stage), state.accesses, state.facts, state.memory, trusted)
    return DomainLemmas(trusted, launches.by_stage[len(state.stages)])


def _checked(step: ExecutedStep) -> Analysis:
    results = [*run_checks(STEP_CHECKS, step)]
    return _written(step, step.unsafe_lines).with_results(results)


def _written(step: ExecutedStep, overflows: Container[Location | None] = ()) -> Analysis:
    state, stage, events, writes = step.before, step.stage, step.events, dict(step.writes)
    index, facts, memory = len(state.stages), state.facts, state.memory
    accesses = tuple(event for event in events if isinstance(event, MemoryAccess))
    memory = replace(memory, systems=(*memory.systems, *(event for event in events if isinstance(event, System))))
    for write, known in list(writes.items()):
        # Where an address that may overflow lands is slow to work out, and no pass rests on it.
        if TermOp.WRAP in write.offset.ops and write.site.location in overflows:
            reason, serial = "the address of this store may overflow", (index, write.site.order)
            cause = Cause(reals.UNMODELLED, reason, write.site.location, serial)
            memory = memory.with_layer(UnknownWrite(cause, writes.pop(write).tensor, TRUE))
        else:
            memory = memory.with_layer(known)
    # Layers stack in the order of the text, which a loop can reverse.
    for early, late in in_loops(facts, [*writes]):
        if not (late.kind == early.kind in COMMUTING) and may_write_first(facts, late, early):
            reason = "stores of different iterations overlap, which is not modelled"
            cause = Cause(reals.UNTRACKED, reason, late.site.location, (index, late.site.order))
            both = writes[late].where & writes[early].where
            memory = memory.with_layer(UnknownWrite(cause, writes[late].tensor, both))
    return replace(state, memory=memory, stages=(*state.stages, stage), accesses=(*state.accesses, accesses))


def memory_after(analysis: Analysis, programs: Mapping[int, Block]) -> Memory:
    """What the steps would leave if the launch at each stage ran another program. Nothing is checked."""
    state = replace(analysis, memory=replace(analysis.memory, layers={}, systems=()), stages=(), accesses=())
    for index, stage in enumerate(analysis.stages):
        state = _written(_run(state, replace(stage, program=programs.get(index))))
    return state.memory


def _lowered(state: Analysis, launch: KernelLaunch, variant: Variant) -> Iterator[tuple[Facts, Lowered]]:
    """The kernel, once for each case of the sizes in which it compiles differently."""
    pending = [state.facts]
    while pending:
        facts = pending.pop()
        try:
            yield facts, lower(state.plan, launch, variant, state.memory.buffers, facts)
        except Split as split:
            sides = [facts.assume(side) for side in (~split.condition, split.condition)]
            if facts in sides:
                reason = "how this compiles depends on the sizes in a way that is not modelled"
                raise Unsupported(reason, split.location) from None
            pending += [side for side in sides if not side.is_empty()]


def _distinct(launch: KernelLaunch) -> list[list[Variant]]:
    """Configs that differ only in options for the back end, such as `num_warps`. Most run one program."""
    groups: list[list[Variant]] = []
    for variant in launch.variants:
        alike = (g for g in groups if identical((g[0].grid, g[0].arguments), (variant.grid, variant.arguments)))
        if (group := next(alike, None)) is None:
            groups.append([variant])
        elif not any(identical(variant, other) for other in group):
            group.append(variant)
    return groups


def _after_trials(state: Analysis, launch: KernelLaunch) -> Analysis:
    """The tuner may have run every config on these very buffers, so what any of them writes is spoilt."""
    memory, index = state.memory, len(state.stages)
    for buffer in launch.zeroed:
        if buffer in memory.inputs or not (memory.is_blank(buffer) or memory.is_zero(state.facts, buffer)):
            raise Unsupported(f"the tuner zeroes {buffer} on some calls only: zero it in the wrapper", launch.location)
    passed = set(buffers_in(tuple(variant.arguments for variant in launch.variants)))
    exposed = {b for b in passed - launch.zeroed - launch.restored if not memory.is_blank(b)}
    # An input that may not change is reported as such if it does.
    exposed -= memory.inputs - state.signature.mutable
    spoilt: dict[str, list[Term]] = {}
    for variant, *_ in _distinct(launch) if exposed else ():
        for facts, lowered in _lowered(state, launch, variant):
            trial = _run(replace(state, facts=facts), Stage(launch, variant, lowered.program))
            sizes = TRUE if facts is state.facts else facts.condition
            for write, known in trial.writes.items():
                if write.buffer in exposed:
                    spoilt.setdefault(write.buffer, []).append(known.where & sizes)
    for number, (buffer, places) in enumerate(spoilt.items()):
        reason = f"the autotuner's trial runs leave their writes in {buffer}, which it neither resets nor restores"
        cause = Cause(reals.LEFT_OVER, reason, launch.location, (index, -1 - number), buffer)
        memory = memory.with_layer(UnknownWrite(cause, memory.buffers[buffer], any_of(places)))
    return replace(state, memory=memory)


def _stopped(state: Analysis, stage: Stage, error: Unsupported) -> Analysis:
    prefix = "Triton would refuse to compile this for some sizes: " if isinstance(error, Invalid) else ""
    doubt = Undecided(prefix + error.reason, error.location or stage.step.location)
    return replace(state, stages=(*state.stages, stage), stopped=doubt)


def _step(state: Analysis) -> Iterator[Analysis]:
    step = state.plan.steps[len(state.stages)]
    working_on(step.location)
    if isinstance(step, Compute):
        yield _checked(_run(state, Stage(step)))
        return
    earlier = [stage.step for stage in state.stages if isinstance(stage.step, KernelLaunch)]
    for facts, first in cached_choices(state.facts, earlier, step):
        yield from _launch(replace(state, facts=facts), step, None if first is None else state.choices[first])


class _Case(NamedTuple):
    """Configs that run one program at these sizes."""

    facts: Facts
    lowered: Lowered
    fits: tuple[Fit, ...]  # One for each config.


def _cases(state: Analysis, step: KernelLaunch, group: Sequence[Variant]) -> Iterator[_Case]:
    buffers, sizes = state.memory.buffers, state.signature.sizes
    units = [Unit(state.compiler, state.plan, step, variant, buffers, sizes) for variant in group]
    for facts, lowered in _lowered(state, step, group[0]):
        yield _Case(facts, lowered, tuple(fit_of(u, lowered, facts) for u in units if lowered.serves(u.variant)))
        if others := [variant for variant in group if not lowered.serves(variant)]:
            yield from _cases(replace(state, facts=facts), step, others)


def _launch(state: Analysis, step: KernelLaunch, cached: Sequence[str] | None) -> Iterator[Analysis]:
    """`cached` has the labels of what the tuner chose at an earlier launch with this key."""
    tunes = len(step.variants) > 1 and not cached
    if cached and not set(cached) <= {variant.label for variant in step.variants}:
        error = Unsupported("the tuner keeps a config from an earlier launch that it would prune here", step.location)
        yield _stopped(state, Stage(step), error)
        return
    step = replace(step, variants=tuple(v for v in step.variants if v.label in cached)) if cached else step

    def choosing(state: Analysis, variants: Iterable[Variant]) -> Analysis:
        labels = tuple(dict.fromkeys(variant.label for variant in variants))
        return replace(state, choices=(*state.choices, ("",) if cached else labels))

    cases: list[_Case] = []
    stops: list[Analysis] = []
    for group in _distinct(step):
        try:
            for case in _cases(state, step, group):
                cases.append(case)
        except Unsupported as error:
            stops.append(_stopped(choosing(state, group), Stage(step, group[0]), error))
    fits = [fit for case in cases for fit in case.fits]
    refusals = [*check_builds(fits, tuned=tunes, complete=not stops)] if fits else []
    tuned = None if tunes else state
    for case in cases:
        units = [fit.unit for fit in case.fits if refusals or not fit.is_skipped]
        if not (variants := [unit.variant for unit in units]):
            continue
        try:
            tuned = tuned or _after_trials(state, step)
            chosen = replace(choosing(tuned, variants), facts=case.facts)
            if any(fit.failures for fit in case.fits) or not any(fit.failures for fit in fits):
                chosen = chosen.with_results(refusals)
            yield _checked(_run(chosen, Stage(step, variants[0], case.lowered.program), case.lowered, units))
        except Unsupported as error:
            yield _stopped(choosing(state, variants), Stage(step, variants[0]), error)
    yield from stops


def analyses(
    plan: Plan,
    signature: Signature,
    spec: Spec | None = None,
    compiler: Compiler | None = None,
    registry: Registry = BUILT_IN_ONLY,
    *,
    past_faults: bool = False,
    apart: bool = False,
) -> Iterator[Analysis]:
    """Together, they cover every size of the Plan's region and every choice of configs.

    With `apart`, configs that run different programs share no analysis.
    """
    facts, given = Facts.of(signature.domain & plan.region), [b for b in plan.buffers if b.name in plan.given]
    facts = facts.assume(promised(signature, registry)) if signature.predicates else facts
    signature = replace(signature, parameters=(*signature.parameters, *given), mutable=signature.mutable | plan.given)
    buffers = {tensor.name: within_dtype(facts, tensor) for tensor in (*signature.tensors, *plan.buffers)}
    memory = Memory(buffers, frozenset(t.name for t in signature.tensors), registry, meant=meant_formats(spec))
    start = Analysis(plan, signature, spec, compiler or Compiler(), registry, facts, memory, past_faults=past_faults)
    start, halt = start.with_results(plan.assumptions), plan.halt
    untraced = Undecided(halt.message, halt.location) if halt and halt.kind == "unsupported" else None
    merges = not (apart or past_faults or registry.names)
    for count, analysis in enumerate(explored(start, _step, merges=merges, forgets=not (spec or halt))):
        if count > LIMITS.config_paths or prod(map(len, analysis.choices)) > LIMITS.config_choices:
            limit = "config_paths" if count > LIMITS.config_paths else "config_choices"
            yield replace(start, stopped=Undecided(LIMITS.more_than(limit, "combinations of configs and sizes"), None))
            return
        yield replace(analysis, stopped=analysis.stopped or untraced)
