"""All the evidence for one fault, and the finding that it makes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from formalera.domains.core.budget import OutOfTime
from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms.evaluate import NotEvaluable
from formalera.engine.ir.placement import is_placement
from formalera.engine.ir.verdict import Draw, Fault, Witness
from formalera.engine.refute.replay import Inconclusive
from formalera.engine.refute.witnesses import failing_sizes
from formalera.engine.refute.witnesses.picture import picture, programs_of
from formalera.engine.refute.witnesses.search import Evidence, SearchTask

_BUDGET, _LEAST_BUDGET = 100_000, 4_000
_MAX_MISSES = 24  # Searches for one fault that may find nothing, before the rest are left UNKNOWN.


@dataclass
class FaultEvidence:
    """All the suspicions of one fault, in every region and config, and the evidence for them."""

    leads: list[SearchTask] = field(default_factory=list)
    found: dict[str, tuple[SearchTask, Evidence]] = field(default_factory=dict)  # The least, by config.
    configs: dict[str, None] = field(default_factory=dict)  # Those, and the ones that share their analyses.
    misses: int = 0

    def pursue(self, lead: SearchTask, known: Evidence | None = None, *, far: bool = False) -> bool:
        """Whether this fault is now confirmed for the lead's config. `known` is evidence at any sizes.

        A lead is first pursued near its least sizes, and only after that `far` from them.
        """
        self.leads += [] if far else [lead]
        best = self.found.get(lead.label)
        if known and not best:
            self.found[lead.label] = lead, known
        elif self.misses >= _MAX_MISSES:
            return lead.label in self.found
        floor = tuple(Facts.of(lead.condition).box.bounds(size).lo for size in lead.sizes)
        least = None if best and floor >= best[1].sizes else lead.point()
        if least is not None and (best is None or tuple(least[size] for size in lead.sizes) < best[1].sizes):
            # Each search that found nothing makes the next less likely to, and a smaller witness is a luxury.
            lead.budget.left = _LEAST_BUDGET if best else max(_LEAST_BUDGET, _BUDGET >> self.misses // 2)
            if known:
                lead.budget.left //= 5
                evidence: Evidence | None = lead.at(least) or lead.shrunk(known, least)
            else:
                evidence = lead.anywhere(least) if far else lead.nearby(least)
            lead.budget.left = _LEAST_BUDGET
            self.misses += evidence is None
            if evidence and (best is None or evidence.sizes < best[1].sizes):
                self.found[lead.label] = lead, evidence
        return lead.label in self.found

    def fault(self, sweep: bool = True) -> Fault:
        lead, minimal = min(self.found.values(), key=lambda pair: pair[1].sizes)
        suspicion, witnesses = lead.suspicion, (_witness("minimal", lead, minimal),)
        suspect = minimal.seen.suspect or suspicion.location
        fault = Fault(
            suspicion.kind,
            suspicion.message,
            suspect,
            witnesses,
            configs=tuple(self.configs),
            notes=suspicion.notes,
            code=suspicion.code,
        )
        if suspicion.kind == "CONTRACT" or suspicion.compiled:
            return fault
        if any(map(is_placement, lead.sizes)):
            return replace(fault, location=_parting(lead, minimal) or suspect, only_when=failing_sizes.as_usual(lead))
        with suppress(OutOfTime):  # The fault stands without the rest.
            leads = [other for other in self.leads if other.label in self.found]
            attempts = ((other, failing_sizes.typical(other, minimal)) for other in (lead, *leads[:4]))
            shown, typical = next((pair for pair in attempts if pair[1]), (lead, None))
            if typical:
                fault = replace(fault, witnesses=(*witnesses, _witness("typical", shown, typical)))
            fault = replace(fault, location=_parting(shown, typical or minimal) or suspect)
            sweep = sweep and not str(lead.setting.circumstances)  # Then the sizes alone do not decide it.
            if sweep and suspicion.kind != "PRECISION":  # A loss shows by chance, so sizes without one are not right.
                swept = list(failing_sizes.sweeps(leads, typical or minimal))
                others = [evidence for _, evidence in self.found.values()]
                condition, proved = failing_sizes.only_when(leads, minimal, typical or minimal, swept, others)
                notes = (*fault.notes, *map(str, swept))
                fault = replace(fault, only_when=condition, only_when_proved=proved, notes=notes)
        return fault


def distinct(faults: Sequence[Fault]) -> tuple[tuple[Fault, ...], list[int]]:
    """One for each that a reader can tell apart, and which of those each has become.

    Suspicions of different lines come to the same finding once their witnesses name the same suspect.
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


def _parting(lead: SearchTask, evidence: Evidence) -> Location | None:
    with suppress(Inconclusive, NotEvaluable):
        return lead.suspicion.locate(evidence.scene, evidence.seen) if lead.suspicion.locate else None
    return None


def _witness(label: Literal["minimal", "typical"], lead: SearchTask, evidence: Evidence) -> Witness:
    scene = evidence.scene
    chosen = [f"{name}[{', '.join(map(str, at))}] = {value:g}" for (name, at), value in scene.overrides.items()]
    sizes = {size.data: value for size, value in scene.sizes.items()}
    pattern, drawn = scene.pattern, None
    with suppress(OutOfTime):
        drawn = picture(lead.suspicion, scene)
    draw = Draw(
        pattern.shape, pattern.scale, pattern.factors, pattern.seed, {**scene.overrides, **scene.inputs.listed()}
    )
    inputs = ", ".join([pattern.description, *chosen])
    extreme = evidence.hinted or not pattern.is_ordinary
    witness = Witness(label, sizes, evidence.seen.text, inputs, draw, lead.label, programs_of(scene), drawn, extreme)
    return replace(witness, circumstances=lead.setting.circumstances)
