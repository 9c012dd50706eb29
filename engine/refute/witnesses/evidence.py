"""All the evidence for one fault, and the finding that it makes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from formalera.domains.core.budget import OutOfTime, OutOfWork, WorkPhase, in_phase
from formalera.domains.core.errors import PluginError
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.engine.checks.symptoms import WrongValue
from formalera.engine.ir.placement import is_placement
from formalera.engine.ir.verdict import Code, Draw, Fault, Witness
from formalera.engine.refute.witnesses import failing_sizes
from formalera.engine.refute.witnesses.blame import first_wrong_line
from formalera.engine.refute.witnesses.picture import picture, programs_of
from formalera.engine.refute.witnesses.search import Evidence, SearchTask

# The compiler says nothing of the sizes that were not compiled.
_SHOWN_BY_COMPILER = (Code.CANNOT_LAUNCH, Code.RACE_BETWEEN_WARPS, Code.RACE_WITH_PREFETCH)
_SMALL = 64  # Past this size a witness is no longer degenerate, and a larger one is slow to replay.


@dataclass
class FaultEvidence:
    """All the obligations of one fault, in every region and config, and the evidence for them."""

    tasks: list[SearchTask] = field(default_factory=list)
    found: dict[str, tuple[SearchTask, Evidence]] = field(default_factory=dict)  # The least, by config.
    configs: dict[str, None] = field(default_factory=dict)  # Those, and the ones that share their analyses.
    misses: int = 0
    brief: bool = False  # Then any witness will do, and only its line is worked out.
    is_ordinary: bool = False  # Whether the witness came from a run at ordinary sizes, and was not shrunk.
    typical: tuple[SearchTask, Evidence] | None = None  # Once `fault` has found one.

    def search(
        self, task: SearchTask, known: Evidence | None = None, *, far: bool = False, most: int = LIMITS.search_work
    ) -> bool:
        """Whether this fault is now confirmed for the task's config. `known` is evidence at any sizes.

        A task is first searched near its least sizes, and only after that `far` from them. `most` bounds the work.
        """
        self.tasks += [] if far else [task]
        with suppress(OutOfWork), in_phase(WorkPhase.SEARCH):
            self._improve(task, known, far, most)
        if confirmed := task.label in self.found:
            self.configs.update(dict.fromkeys(task.analysis.labels))
        return confirmed

    def _improve(self, task: SearchTask, known: Evidence | None, far: bool, most: int) -> None:
        best = self.found.get(task.label)
        if known and not best:
            self.found[task.label], self.is_ordinary = (task, known), self.brief
            if self.brief:
                return
        elif self.misses >= LIMITS.misses:
            return
        floor = tuple(Facts.of(task.condition).box.bounds(size).lo for size in task.sizes)
        least = None if best and floor >= best[1].sizes else task.point()
        if least is not None and (best is None or tuple(least[size] for size in task.sizes) < best[1].sizes):
            # Each search that found nothing makes the next less likely to, and a smaller witness is a luxury.
            work = min(most, LIMITS.search_work >> self.misses // 2)
            task.budget.left = max(LIMITS.late_search_work, 0 if best else work)
            if known:
                task.budget.left //= 5
                evidence: Evidence | None = task.at(least) or task.shrunk(known, least)
            else:
                evidence = task.anywhere(least) if far else task.nearby(least)
            task.budget.left = LIMITS.late_search_work
            self.misses += evidence is None
            if evidence and (best is None or evidence.sizes < best[1].sizes):
                self.found[task.label] = task, evidence

    def fault(self) -> Fault:
        task, minimal = min(self.found.values(), key=lambda pair: pair[1].sizes)
        obligation, code = task.obligation, task.obligation.code
        witnesses = (_witness("typical" if self.is_ordinary else "minimal", task, minimal),)
        suspect = minimal.seen.suspect or obligation.location
        fault = Fault(code.kind, obligation.message, suspect, witnesses, code=code, subject=obligation.subject)
        fault = replace(fault, configs=tuple(self.configs), notes=obligation.notes)
        if code.kind == "CONTRACT" or code in _SHOWN_BY_COMPILER:
            return fault
        with suppress(OutOfTime, PluginError):  # The fault stands without the rest.
            if any(map(is_placement, task.sizes)):
                fault = replace(fault, only_when=failing_sizes.as_usual(task))
                return replace(fault, location=_suspect(task, minimal) or suspect)
            needs_typical = isinstance(obligation.symptom, WrongValue) and max(minimal.sizes, default=0) <= _SMALL
            if self.is_ordinary or (self.brief and not needs_typical):
                return replace(fault, location=_suspect(task, minimal) or suspect)
            tasks = [other for other in self.tasks if other.label in self.found]
            attempts = ((other, failing_sizes.typical(other, minimal)) for other in (task, *tasks[:4]))
            shown, typical = next((pair for pair in attempts if pair[1]), (task, None))
            if typical:
                self.typical = shown, typical
                fault = replace(fault, witnesses=(*witnesses, _witness("typical", shown, typical)))
            fault = replace(fault, location=_suspect(shown, typical or minimal) or suspect)
            # Under circumstances, the sizes alone do not decide it.
            sweep = not self.brief and not str(task.analysis.plan.circumstances)
            if sweep and code.kind != "PRECISION":  # A loss shows by chance, so sizes without one are not right.
                swept = list(failing_sizes.sweeps(tasks, typical or minimal))
                others = [evidence for _, evidence in self.found.values()]
                condition, proved = failing_sizes.only_when(tasks, minimal, typical or minimal, swept, others)
                notes = (*fault.notes, *map(str, swept))
                fault = replace(fault, only_when=condition, only_when_proved=proved, notes=notes)
        return fault


def distinct(faults: Sequence[Fault]) -> tuple[tuple[Fault, ...], list[int]]:
    """One for each that a reader can tell apart, and which of those each has become.

    Obligations of different lines come to the same finding once their witnesses name the same suspect.
    """
    keys = [(f.kind, f.message, f.location and (f.location.file, f.location.line)) for f in faults]
    order = list(dict.fromkeys(keys))
    groups = ([fault for fault, key in zip(faults, keys, strict=True) if key == wanted] for wanted in order)
    return tuple(map(_merged, groups)), [order.index(key) for key in keys]


def _merged(faults: Sequence[Fault]) -> Fault:
    least = min(faults, key=lambda fault: (len(sizes := fault.witnesses[0].sizes), *sizes.values()))
    configs = tuple(dict.fromkeys(config for fault in faults for config in fault.configs))
    if all(fault.only_when == least.only_when for fault in faults):
        return replace(least, configs=configs)
    return replace(least, configs=configs, only_when=None, only_when_proved=False)


def _suspect(task: SearchTask, evidence: Evidence) -> Location | None:
    return first_wrong_line(task.obligation.symptom, evidence.call, evidence.seen)


def _witness(label: Literal["minimal", "typical"], task: SearchTask, evidence: Evidence) -> Witness:
    call = evidence.call
    chosen = [f"{name}[{', '.join(map(str, at))}] = {value:g}" for (name, at), value in call.overrides.items()]
    sizes = {size.data: value for size, value in call.sizes.items()}
    pattern, drawn, elements = call.pattern, None, dict(call.overrides)
    with suppress(OutOfTime, PluginError):
        elements |= call.inputs.listed()
        drawn = picture(task.obligation, call)
    draw = Draw(pattern.shape, pattern.scale, pattern.factors, pattern.seed, elements, pattern.recipes)
    inputs = ", ".join([pattern.description, *chosen])
    extreme = evidence.hinted or not pattern.is_ordinary
    witness = Witness(label, sizes, evidence.seen.text, inputs, draw, task.label, programs_of(call), drawn, extreme)
    return replace(witness, circumstances=task.analysis.plan.circumstances, bands=evidence.seen.bands)
