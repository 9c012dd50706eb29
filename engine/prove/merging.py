"""Lets the configs of a launch go on as one where they leave the same memory, so that launches add up.

Each config's own launch is checked before this. Later steps and the checks of results see it only through memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, Cause, Term, reals, within_box
from formalera.domains.values.definedness import improper
from formalera.engine.checks.table import RESULT_CHECKS, run_checks
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.floats import float_memory, with_stage
from formalera.engine.interpret.memory import Memory, UnknownWrite, generic_element
from formalera.engine.interpret.tuning import may_share_key
from formalera.engine.ir.obligations import CheckResult, Obligation, Undecided
from formalera.engine.ir.plan import KernelLaunch

Group = Sequence[Analysis]  # What some configs make of one state.
Step = Callable[[Analysis], Iterable[Analysis]]


def _is_open(results: Iterable[CheckResult]) -> bool:
    return any(isinstance(result, Obligation | Undecided) for result in results)


def _is_worth_merging(state: Analysis) -> bool:
    """The next launch is tuned, and so is a later one. None of those may take over its config."""
    step, *rest = state.plan.steps[len(state.stages) :]
    if not isinstance(step, KernelLaunch) or len(step.variants) == 1:
        return False
    later = [other for other in rest if isinstance(other, KernelLaunch)]
    return any(len(other.variants) > 1 for other in later) and not any(may_share_key(step, other) for other in later)


def _parted(groups: Iterable[Group], key: Callable[[Analysis], Hashable]) -> list[Group]:
    parts: list[Group] = []
    for group in groups:
        found: dict[Hashable, list[Analysis]] = {}
        for member in group:
            found.setdefault(key(member) if len(group) > 1 else None, []).append(member)
        parts += found.values()
    return parts


def _outline(state: Analysis, member: Analysis) -> Hashable:
    """One with a doubt stays apart, and so does one whose loops a proof of values would have to look into."""
    has_systems = state.spec and len(member.memory.systems) > len(state.memory.systems)
    if member.stopped or has_systems or _is_open(member.results[len(state.results) :]):
        return member
    return member.facts.conditions, frozenset((access.buffer, access.kind) for access in member.accesses[-1])


def _written(state: Analysis, member: Analysis) -> list[str]:
    layers = member.memory.layers
    return [name for name in sorted(layers) if layers[name] is not state.memory.layers.get(name)]


def _generic(facts: Facts, memory: Memory, buffer: str) -> tuple[Facts, Term]:
    element = generic_element(tensor := memory.buffers[buffer])
    return facts.assume(within_box(element, tensor.sizes)), memory.read(buffer, element)


def _element(facts: Facts, memory: Memory, buffer: str) -> Term:
    return Facts.simplify(*_generic(facts, memory, buffer))


def _contents(state: Analysis, member: Analysis) -> Hashable:
    return tuple((name, _element(member.facts, member.memory, name)) for name in _written(state, member))


def _in_floats(state: Analysis, before: Memory, member: Analysis) -> Hashable:
    """With every rounding, so that a bound for one config is a bound for the others."""
    memory = with_stage(member, before, len(state.stages))
    if len(memory.systems) > len(before.systems):
        return member
    return tuple(_element(member.facts, memory, name) for name in _written(state, member))


def _equal(state: Analysis, group: Group) -> list[Group]:
    groups = _parted([group], partial(_contents, state))
    if state.spec and not state.spec.claim.reals and len(groups) < len(group):
        return _parted(groups, partial(_in_floats, state, float_memory(replace(state, facts=group[0].facts))))
    return groups


def _joined(state: Analysis, group: Group) -> Analysis:
    first, *others = group
    if not others:
        return first
    labels = tuple(dict.fromkeys(label for member in group for label in member.choices[-1]))
    assumptions = dict.fromkeys(result for member in group for result in member.results[len(state.results) :])
    accesses = (*first.merged_accesses, *(access for other in others for access in other.accesses[-1]))
    results, choices = (*state.results, *assumptions), (*first.choices[:-1], labels)
    return replace(first, choices=choices, results=results, merged_accesses=accesses)


def _plain_floats(state: Analysis, member: Analysis) -> Iterator[str]:
    """The buffers of floats that it leaves written and defined throughout."""
    for name in _written(state, member):
        facts, value = _generic(member.facts, member.memory, name)
        if member.memory.buffers[name].dtype.is_float and facts.proves(~facts.simplify(improper(value))):
            yield name


def _all_but_floats(state: Analysis, member: Analysis) -> Hashable:
    plain, names = set(_plain_floats(state, member)), _written(state, member)
    return tuple((name, None if name in plain else _element(member.facts, member.memory, name)) for name in names)


def _with_any_floats(state: Analysis, member: Analysis) -> Analysis:
    memory, at = member.memory, member.stages[-1].step.location
    for number, name in enumerate(_plain_floats(state, member)):
        cause = Cause(reals.UNMODELLED, f"{name} depends on the config", at, (len(state.stages), -1, number))
        memory = memory.with_layer(UnknownWrite(cause, memory.buffers[name], TRUE))
    return replace(member, memory=memory)


def _if_proved(analyses: Iterable[Analysis]) -> list[Analysis]:
    """All of them, or none."""
    found = []
    for analysis in islice(analyses, LIMITS.config_paths + 2):  # The caller refuses that many.
        if analysis.stopped or _is_open(chain(analysis.results, run_checks(RESULT_CHECKS, analysis))):
            return []
        found.append(analysis)
    return found


def explored(state: Analysis, step: Step, *, merges: bool, forgets: bool) -> Iterator[Analysis]:
    """Each way to the end of the Plan.

    Safety seldom rests on the values of floats. So with `forgets`, configs that differ only in those are first tried
    as one, with any values there.
    """
    go_on = partial(explored, step=step, merges=merges, forgets=forgets)
    while not (state.stopped or len(state.stages) == len(state.plan.steps)):
        successors = iter(step(state))
        first = [*islice(successors, 2)]
        if len(first) != 1:
            break
        state = first[0]
    else:
        yield state
        return
    if not (merges and _is_worth_merging(state)):
        for successor in chain(first, successors):
            yield from go_on(successor)
        return
    groups = _parted([[*first, *successors]], partial(_outline, state))
    for group in _parted(groups, partial(_all_but_floats, state)) if forgets else groups:
        tries = forgets and len(group) > 1
        if tries and (proved := _if_proved(go_on(_with_any_floats(state, _joined(state, group))))):
            yield from proved
            continue
        for equal in _equal(state, group):
            yield from go_on(_joined(state, equal), forgets=forgets and not tries)
