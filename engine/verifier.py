"""From a Trace to a Verdict.

PASSED needs every analysis to reach its end with no suspicion. FAILED needs a replayed witness.
Everything else is UNKNOWN.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from formalera.domains.budget import OutOfTime, deep_recursion
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, any_of
from formalera.domains.terms.printing import show
from formalera.engine.analysis import Analysis
from formalera.engine.checks.contract import check_results
from formalera.engine.checks.suspicion import Doubt, Suspicion
from formalera.engine.ledger import Ledger
from formalera.engine.paths import along_paths
from formalera.engine.plan import Launch, Plan, Trace, identical
from formalera.engine.signature import Signature
from formalera.engine.spec import Spec
from formalera.engine.verdict import Draw, Fault, Verdict, Witness
from formalera.engine.witnesses import extent
from formalera.engine.witnesses.picture import picture, programs_of
from formalera.engine.witnesses.search import Evidence, Lead

_MAX_MISSES = 12  # Searches for one fault that may find nothing, before the rest are left UNKNOWN.
NO_ALIASING = "the inputs do not alias one another"


def _shared(plans: Iterable[Plan]) -> list[Plan]:
    """Regions with the same steps share one proof."""
    merged: list[Plan] = []
    for plan in plans:
        for position, other in enumerate(merged):
            if not plan.halt and identical(replace(other, region=plan.region, example=plan.example), plan):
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
    configs: dict[str, None] = field(default_factory=dict)  # Those, and the ones that share their analyses.
    misses: int = 0

    def pursue(self, lead: Lead) -> bool:
        """Whether this fault is now confirmed for the lead's config."""
        self.leads.append(lead)
        if self.misses >= _MAX_MISSES:
            return lead.label in self.found
        least, best = lead.point(), self.found.get(lead.label)
        if least is not None and (best is None or tuple(least[size] for size in lead.sizes) < best[1].sizes):
            evidence = lead.smallest(least)
            self.misses += evidence is None
            if evidence and (best is None or evidence.sizes < best[1].sizes):
                self.found[lead.label] = lead, evidence
        return lead.label in self.found

    def fault(self) -> Fault:
        lead, minimal = min(self.found.values(), key=lambda pair: pair[1].sizes)
        suspicion, witnesses = lead.suspicion, (_witness("minimal", lead, minimal),)
        suspect = minimal.seen.suspect or suspicion.location
        fault = Fault(
            suspicion.kind, suspicion.message, suspect, witnesses, configs=tuple(self.configs), notes=suspicion.notes
        )
        if suspicion.kind == "CONTRACT":
            return fault
        with suppress(OutOfTime):  # The fault stands without the rest.
            leads = [other for other in self.leads if other.label in self.found]
            attempts = ((other, extent.typical(other, minimal)) for other in (lead, *leads[:4]))
            shown, typical = next((pair for pair in attempts if pair[1]), (lead, None))
            if typical:
                fault = replace(fault, witnesses=(*witnesses, _witness("typical", shown, typical)))
            swept = list(extent.sweeps(leads, typical or minimal))
            condition, proved = extent.only_when(leads, minimal, swept)
            fault = replace(fault, only_when=condition, only_when_proved=proved, notes=(*fault.notes, *map(str, swept)))
        return fault


def _witness(label: Literal["minimal", "typical"], lead: Lead, evidence: Evidence) -> Witness:
    scene = evidence.scene
    chosen = [f"{name}[{', '.join(map(str, at))}] = {value:g}" for (name, at), value in scene.overrides.items()]
    sizes = {size.data: value for size, value in scene.sizes.items()}
    pattern, drawn = scene.pattern, None
    with suppress(OutOfTime):
        drawn = picture(lead.suspicion, scene)
    draw = Draw(pattern.shape, pattern.scale, pattern.factors, pattern.seed, dict(scene.overrides))
    inputs = ", ".join([pattern.description, *chosen])
    return Witness(label, sizes, evidence.seen.text, inputs, draw, lead.label, programs_of(scene), drawn)


class _Judgement:
    def __init__(self, spec: Spec | None) -> None:
        self.spec = spec
        self.cases: dict[object, _Case] = {}
        self.doubts: list[Doubt] = []
        self.passes: dict[str, bool] = {}  # By config.
        self.assumptions: dict[str, None] = {}
        self.stops: list[Doubt] = []
        self.ledger = Ledger()

    def _pursue(self, analysis: Analysis, suspicions: Sequence[Suspicion]) -> bool:
        """Whether one of them is a fault."""
        confirmed = False
        for suspicion in suspicions:
            lead = Lead(suspicion, analysis.setting, suspicion.condition & analysis.facts.condition, analysis.label)
            if self.cases.setdefault(suspicion.key, _Case()).pursue(lead):
                self.cases[suspicion.key].configs.update(dict.fromkeys(analysis.labels))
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
            self.stops.append(stopped)
        # After a stray access or a race, the values mean nothing.
        if not self._pursue(analysis, analysis.suspicions) and not stopped:
            analysis = analysis.noting(check_results(analysis, self.spec))
            found = analysis.suspicions[earlier:]
            if not self._pursue(analysis, [s for s in found if not s.about_values]):
                self._pursue(analysis, [s for s in found if s.about_values])
        if self.spec is None:
            self.ledger.enter(analysis)
        for label in analysis.labels:
            self.passes[label] = self.passes.get(label, True) and not (stopped or analysis.suspicions)
        self.assumptions.update(dict.fromkeys(analysis.assumptions))
        if len(analysis.memory.inputs) > 1 and not analysis.memory.inputs.isdisjoint(analysis.memory.layers):
            self.assumptions[NO_ALIASING] = None

    def undecided(self) -> Doubt | None:
        """A doubt that no fault accounts for."""
        suspicions = [(case.leads[0].suspicion, bool(case.found)) for case in self.cases.values()]
        faulted = {(s.kind, s.location) for s, found in suspicions if found and s.kind == "RACE"}
        # One statement's race is suspected between programs and again between lanes.
        unconfirmed = (s.doubt for s, found in suspicions if not found and (s.kind, s.location) not in faulted)
        return next(iter(self.stops), None) or next(unconfirmed, None)

    def configs(self) -> tuple[int, int]:
        """Sizes at which nothing is tuned count for every config."""
        tuned = [passes and self.passes.get("", True) for label, passes in self.passes.items() if label]
        return (sum(tuned), len(tuned)) if tuned else (int(self.passes.get("", False)), 1)


def _all_analyses(trace: Trace, signature: Signature, spec: Spec | None) -> Iterator[Analysis]:
    for plan in _shared(trace.plans):
        yield from along_paths(plan, signature, spec)


@deep_recursion()
def judge(trace: Trace, signature: Signature, spec: Spec | None) -> Verdict:
    """Without a spec, only safety is judged."""
    judgement = _Judgement(spec)
    for analysis in _all_analyses(trace, signature, spec):
        judgement.weigh(analysis)
    passed, total = judgement.configs()
    verdict = Verdict("UNKNOWN", domain=show(signature.domain), configs_passed=passed, configs_total=total)
    faults = tuple(case.fault() for case in judgement.cases.values() if case.found)
    # Only a pass narrows its domain to the sizes that were traced.
    complete = not judgement.stops and (trace.uncovered is FALSE or not (faults or judgement.doubts))
    confirmed = [key for key, case in judgement.cases.items() if case.found]
    verdict = replace(verdict, accesses=judgement.ledger.rows(signature.domain, confirmed, complete=complete))
    if faults:
        left = judgement.undecided()
        return replace(
            verdict, result="FAILED", faults=faults, undecided=(left.reason, left.location) if left else None
        )
    if not any(isinstance(step, Launch) for plan in trace.plans for p in (plan, *plan.paths) for step in p.steps):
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
