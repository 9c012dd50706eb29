"""From a Trace to a Verdict.

PASSED needs every analysis to reach its end with no suspicion. FAILED needs a replayed witness.
Everything else is UNKNOWN.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from formalera.domains.budget import OutOfTime
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, any_of
from formalera.domains.terms.printing import show
from formalera.engine.analysis import Analysis, analyses
from formalera.engine.checks.contract import check_results
from formalera.engine.checks.suspicion import Doubt, Suspicion
from formalera.engine.plan import Launch, Plan, Trace
from formalera.engine.signature import Signature
from formalera.engine.spec import Spec
from formalera.engine.verdict import Fault, Verdict, Witness
from formalera.engine.witnesses import extent
from formalera.engine.witnesses.search import Evidence, Lead

NO_ALIASING = "the inputs do not alias one another"


def _shared(plans: Iterable[Plan]) -> list[Plan]:
    """Regions with the same steps share one proof."""
    merged: list[Plan] = []
    for plan in plans:
        for position, other in enumerate(merged):
            if not plan.halt and replace(other, region=plan.region, example=plan.example) == plan:
                merged[position] = replace(other, region=other.region | plan.region)
                break
        else:
            merged.append(plan)
    return merged


@dataclass
class _Case:
    """All the suspicions of one fault, in every region and config, and the evidence for them."""

    leads: list[Lead] = field(default_factory=list)
    found: dict[str, tuple[Lead, Evidence]] = field(default_factory=dict)  # The least, by config.

    def pursue(self, lead: Lead) -> bool:
        """Whether this fault is now confirmed for the lead's config."""
        self.leads.append(lead)
        least, best = lead.point(), self.found.get(lead.label)
        if least is not None and (best is None or tuple(least[size] for size in lead.sizes) < best[1].sizes):
            evidence = lead.smallest(least)
            if evidence and (best is None or evidence.sizes < best[1].sizes):
                self.found[lead.label] = lead, evidence
        return lead.label in self.found

    def fault(self) -> Fault:
        lead, minimal = min(self.found.values(), key=lambda pair: pair[1].sizes)
        suspicion, witnesses = lead.suspicion, (_witness("minimal", minimal),)
        suspect = minimal.seen.suspect or suspicion.location
        fault = Fault(suspicion.kind, suspicion.message, suspect, witnesses, configs=tuple(self.found))
        if suspicion.kind == "CONTRACT":
            return fault
        with suppress(OutOfTime):  # The fault stands without the rest.
            leads = [other for other in self.leads if other.label in self.found]
            typical = next(filter(None, (extent.typical(other, minimal) for other in (lead, *leads[:4]))), None)
            fault = replace(fault, witnesses=(*witnesses, _witness("typical", typical)) if typical else witnesses)
            swept = list(extent.sweeps(leads, typical or minimal))
            condition, proved = extent.only_when(leads, minimal, swept)
            fault = replace(fault, only_when=condition, only_when_proved=proved, notes=tuple(map(str, swept)))
        return fault


def _witness(label: Literal["minimal", "typical"], evidence: Evidence) -> Witness:
    scene = evidence.scene
    chosen = [f"{name}[{', '.join(map(str, at))}] = {value:g}" for (name, at), value in scene.overrides.items()]
    sizes = {size.data: value for size, value in scene.sizes.items()}
    return Witness(label, sizes, evidence.seen.text, ", ".join([scene.pattern.description, *chosen]))


class _Judgement:
    def __init__(self, spec: Spec | None) -> None:
        self.spec = spec
        self.cases: dict[object, _Case] = {}
        self.doubts: list[Doubt] = []
        self.passes: dict[str, bool] = {}  # By config.
        self.assumptions: dict[str, None] = {}

    def _pursue(self, analysis: Analysis, suspicions: Sequence[Suspicion]) -> bool:
        """Whether one of them is a fault."""
        confirmed = False
        for suspicion in suspicions:
            lead = Lead(suspicion, analysis.setting, suspicion.condition & analysis.facts.condition, analysis.label)
            if self.cases.setdefault(suspicion.key, _Case()).pursue(lead):
                confirmed = True
            else:
                self.doubts.append(suspicion.doubt)
        return confirmed

    def weigh(self, analysis: Analysis) -> None:
        halt, earlier = analysis.plan.halt, len(analysis.suspicions)
        stopped = analysis.stopped or (
            Doubt(halt.message, halt.location) if halt and halt.kind == "unsupported" else None
        )
        if stopped:
            self.doubts.insert(0, stopped)
        # After a stray access or a race, the values mean nothing.
        if not self._pursue(analysis, analysis.suspicions) and not stopped:
            analysis = analysis.noting(check_results(analysis, self.spec))
            found = analysis.suspicions[earlier:]
            if not self._pursue(analysis, [s for s in found if not s.about_values]):
                self._pursue(analysis, [s for s in found if s.about_values])
        self.passes[analysis.label] = self.passes.get(analysis.label, True) and not (stopped or analysis.suspicions)
        self.assumptions.update(dict.fromkeys(analysis.assumptions))
        if len(analysis.memory.inputs) > 1 and not analysis.memory.inputs.isdisjoint(analysis.memory.layers):
            self.assumptions[NO_ALIASING] = None

    def configs(self) -> tuple[int, int]:
        """Sizes at which nothing is tuned count for every config."""
        tuned = [passes and self.passes.get("", True) for label, passes in self.passes.items() if label]
        return (sum(tuned), len(tuned)) if tuned else (int(self.passes.get("", False)), 1)


def _all_analyses(trace: Trace, signature: Signature) -> Iterator[Analysis]:
    for plan in _shared(trace.plans):
        yield from analyses(plan, signature)


def judge(trace: Trace, signature: Signature, spec: Spec | None) -> Verdict:
    """Without a spec, only safety is judged."""
    judgement = _Judgement(spec)
    for analysis in _all_analyses(trace, signature):
        judgement.weigh(analysis)
    passed, total = judgement.configs()
    verdict = Verdict("UNKNOWN", domain=show(signature.domain), configs_passed=passed, configs_total=total)
    faults = tuple(case.fault() for case in judgement.cases.values() if case.found)
    if faults:
        return replace(verdict, result="FAILED", faults=faults)
    if not any(isinstance(step, Launch) for plan in trace.plans for step in plan.steps):
        judgement.doubts.append(Doubt("no kernel is launched, so there is nothing to prove", None))
    if judgement.doubts:
        doubt = judgement.doubts[0]
        return replace(verdict, reason=doubt.reason, location=doubt.location, configs_passed=min(passed, total - 1))
    verdict = replace(verdict, result="PASSED", level="PROVED", assumptions=tuple(judgement.assumptions))
    if trace.uncovered is FALSE:
        return verdict
    domain = Facts.of(signature.domain)
    covered = any_of(domain.gist(plan.region) for plan in trace.plans)
    return replace(verdict, level="BOUNDED", domain=show(signature.domain & covered))
