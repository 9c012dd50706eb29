"""From a Trace to a Verdict.

PASSED needs every analysis to reach its end with no suspicion. FAILED needs a replayed witness.
Everything else is UNKNOWN.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from formalera.domains import proof_log
from formalera.domains.core.budget import OutOfTime, deadline, deep_recursion
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, any_of
from formalera.domains.terms.printing import show
from formalera.engine.checks import precision
from formalera.engine.checks.contract import check_results
from formalera.engine.checks.probe import SmokeRun
from formalera.engine.checks.suspicion import Suspicion, Undecided
from formalera.engine.explain.access_table import AccessTable
from formalera.engine.explain.derivation import inferences
from formalera.engine.interpret.memory import with_theories
from formalera.engine.ir.compiler import Backend, Compiler
from formalera.engine.ir.placement import UNUSUAL, by_placement, is_unusual
from formalera.engine.ir.plan import Gap, KernelLaunch, Plan, Trace, identical
from formalera.engine.ir.registry import BUILT_IN_ONLY, Registry
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.verdict import Verdict
from formalera.engine.plugins.checks import PluginChecks
from formalera.engine.prove.analysis import Analysis
from formalera.engine.prove.past_faults import hidden_by_faults
from formalera.engine.prove.paths import along_paths
from formalera.engine.refute.witnesses.evidence import FaultEvidence, distinct
from formalera.engine.refute.witnesses.search import Evidence, SearchTask

_PATIENCE = 1.5  # Seconds of a proof, before the kernel is tried. It changes what a finding says, never the verdict.
_NARROW_MISSES = 6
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


class _Judgement:
    def __init__(self, spec: Spec | None, panel: PluginChecks, compiler: Compiler) -> None:
        self.spec, self.panel, self.compiler = spec, panel, compiler
        self.weighed: list[tuple[Analysis, bool]] = []  # For the panel; and whether inputs are known to run it.
        self.cases: dict[object, FaultEvidence] = {}
        self.doubts: list[Undecided] = []
        self.passes: dict[str, bool] = {}  # By config.
        self.assumptions: dict[str, None] = {}
        self.stops: list[Undecided] = []
        self.ledger = AccessTable()
        self.probe = SmokeRun(spec) if spec else None
        self.finished: list[tuple[Analysis, bool]] = []  # With no fault; and whether inputs are known to run it.
        self.postponed: list[tuple[Analysis, SearchTask]] = []
        self.scales: set[float] = set()  # Of the rounded replays.

    @property
    def failed(self) -> bool:
        return any(case.found for case in self.cases.values())

    def _follow(
        self, analysis: Analysis, lead: SearchTask, known: Evidence | None = None, *, far: bool = False
    ) -> bool:
        case = self.cases.setdefault(lead.suspicion.key, FaultEvidence())
        if confirmed := case.pursue(lead, known, far=far):
            case.configs.update(dict.fromkeys(analysis.labels))
            self.passes.update(dict.fromkeys(analysis.labels, False))
        return confirmed

    def _doubt(self, analysis: Analysis, suspicion: Suspicion) -> None:
        self.doubts.append(suspicion.doubt)
        self.passes.update(dict.fromkeys(analysis.labels, False))

    def _pursue(self, analysis: Analysis, suspicions: Sequence[Suspicion], *, urgent: bool = False) -> bool:
        """Whether one of them is a fault. The long search for one that is not urgent waits for the other regions."""
        confirmed = False
        for suspicion in suspicions:
            lead = SearchTask(
                suspicion, analysis.setting, suspicion.condition & analysis.facts.condition, analysis.label
            )
            if self._follow(analysis, lead) or (urgent and self._follow(analysis, lead, far=True)):
                confirmed = True
            else:
                self._doubt(analysis, suspicion)
                self.postponed += [] if urgent else [(analysis, lead)]
        return confirmed

    def search_far(self) -> None:
        """For the configs that have no fault yet."""
        postponed, self.postponed = self.postponed, []
        for analysis, lead in postponed:
            if not any(lead.label in case.found for case in self.cases.values()):
                self._follow(analysis, lead, far=True)

    def _results(self, analysis: Analysis) -> list[Suspicion | str]:
        return list(proof_log.toward("outputs", check_results(analysis, self.spec)))

    def _notes(self, analysis: Analysis, probe: SmokeRun | None) -> list[Suspicion | str] | None:
        """What the proof of the results leaves. None if it is slow, and of a kernel that a run shows to be wrong."""
        if probe and analysis.memory.systems:  # Induction is apt to be slow, and would have to start again.
            probe.run(analysis)
        if probe and not probe.has_cleared(analysis):
            with suppress(OutOfTime), deadline(_PATIENCE):
                return self._results(analysis)
            if probe.run(analysis):
                return None
        return self._results(analysis)

    def _weigh_results(self, analysis: Analysis, real: bool) -> Analysis:
        probe = self.probe if real else None
        notes = self._notes(analysis, probe)
        found = [note for note in notes or () if isinstance(note, Suspicion)]
        faulty = self._pursue(analysis, [s for s in found if not s.about_values])
        faulty = faulty or self._pursue(analysis, [s for s in found if s.about_values])
        if not faulty and probe and (notes is None or found) and (probed := probe.run(analysis)):
            faulty = self._follow(analysis, *probed)
        if notes is None and not faulty:  # A proof that was cut short is no pass.
            notes = self._results(analysis)
            found = [note for note in notes if isinstance(note, Suspicion)]
            faulty = self._pursue(analysis, found)
        if not (faulty or analysis.plan.halt) and all(s.about_values for s in found):
            self.finished.append((analysis, real))
        return analysis.noting(notes or ())

    def weigh(self, analysis: Analysis, *, real: bool) -> None:
        halt = analysis.plan.halt
        stopped = analysis.stopped or (
            Undecided(halt.message, halt.location) if halt and halt.kind == "unsupported" else None
        )
        if stopped:
            self.doubts.insert(0, stopped)
            self.stops.append(stopped)
        # After a stray access or a race, the values mean nothing.
        if not self._pursue(analysis, analysis.suspicions, urgent=True) and not stopped:
            analysis = self._weigh_results(analysis, real)
        if self.spec is None:
            self.ledger.enter(analysis)
        for label in analysis.labels:
            self.passes[label] = self.passes.get(label, True) and not (stopped or analysis.suspicions)
        self.assumptions.update(dict.fromkeys(analysis.assumptions))
        if len(analysis.memory.inputs) > 1 and not analysis.memory.inputs.isdisjoint(analysis.memory.layers):
            self.assumptions[NO_ALIASING] = None
        self.weighed += [(analysis, real)] if self.panel.domains or self.panel.dumps else []

    def hear_domains(self) -> None:
        """They come last and only add, so whatever they do, the engine's own findings stand."""
        sound = {id(analysis.memory) for analysis, _ in self.finished}
        for analysis, real in self.weighed:
            known = len(self.panel.doubts)
            for lead in self.panel.review(analysis, sound=id(analysis.memory) in sound):
                if not (real and (self._follow(analysis, lead) or self._follow(analysis, lead, far=True))):
                    self.panel.doubts.append(lead.suspicion.doubt)
            if len(self.panel.doubts) > known:
                self.passes.update(dict.fromkeys(analysis.labels, False))
        self.doubts += self.panel.doubts

    def weigh_hidden(self, plan: Plan, signature: Signature) -> None:
        for analysis, suspicion in hidden_by_faults(plan, signature, self.spec, self.compiler, self.panel.registry):
            self._pursue(analysis, [suspicion], urgent=True)

    def _follow_narrow(self, review: precision.OutputPrecision, leads: Sequence[SearchTask]) -> bool:
        """The leads ask for less and less."""
        analysis, case = review.analysis, self.cases.get(leads[0].suspicion.key, FaultEvidence())
        if analysis.label in case.found:
            return self._follow(analysis, leads[0])
        if case.misses >= _NARROW_MISSES:
            return False
        for lead in leads:
            if known := review.long_sums(lead):
                return self._follow(analysis, lead, known)
        return self._follow(analysis, leads[-1]) or self._follow(analysis, leads[-1], far=True)

    def weigh_precision(self, spec: Spec) -> None:
        """Narrow formats first: they name a cause. On a path that no input is known to take, a loss is a doubt."""
        reviews = [
            review
            for analysis, real in self.finished
            if not analysis.plan.circumstances.may_narrow
            for review in precision.reviews(analysis, spec, real)
        ]
        for review in sorted(reviews, key=precision.OutputPrecision.remoteness):
            self.assumptions.update(dict.fromkeys(review.warnings()))
            self.doubts += review.omissions()
            for leads in review.narrow():
                if not (review.real and self._follow_narrow(review, leads)):
                    self._doubt(review.analysis, leads[0].suspicion)
        for search, group in () if self.failed else precision.searches(reviews):
            self.scales.update(pattern.scale for pattern in search.lead.suspicion.patterns if not search.gave_up)
            if search.gave_up:
                self.assumptions[f"overflow and absorption were not searched for: {search.gave_up}"] = None
            if search.evidence and not search.review.real:
                self._doubt(search.review.analysis, search.lead.suspicion)
            elif search.evidence:
                self._follow(search.review.analysis, search.lead, search.evidence)
                for other in (other for other in group if other.real and other is not search.review):
                    self._follow(other.analysis, other.lead())

    def include(self, other: _Judgement) -> None:
        """What inputs with unusual strides or offsets add. A fault that the usual ones have is reported with those."""
        for key, case in other.cases.items():
            if key not in self.cases or (case.found and not self.cases[key].found):
                self.cases[key] = case
        self.doubts += [replace(doubt, reason=f"for {UNUSUAL}: {doubt.reason}") for doubt in other.doubts]
        self.stops += other.stops
        self.assumptions.update(other.assumptions)
        self.passes.update({label: False for label, passes in other.passes.items() if not passes})
        self.ledger.include(other.ledger)

    def undecided(self) -> Undecided | None:
        """A doubt that no fault accounts for."""
        suspicions = [(case.leads[0].suspicion, bool(case.found)) for case in self.cases.values()]
        faulted = {(s.kind, s.location) for s, found in suspicions if found and s.kind == "RACE"}
        # One statement's race is suspected between programs and again between lanes.
        unconfirmed = (s.doubt for s, found in suspicions if not found and (s.kind, s.location) not in faulted)
        return next(iter(self.stops), None) or next(unconfirmed, None) or next(iter(self.panel.doubts), None)

    def configs(self) -> tuple[int, int]:
        """Sizes at which nothing is tuned count for every config."""
        tuned = [passes and self.passes.get("", True) for label, passes in self.passes.items() if label]
        return (sum(tuned), len(tuned)) if tuned else (int(self.passes.get("", False)), 1)


@contextmanager
def _faults_stand(judgement: _Judgement) -> Iterator[None]:
    """Even if the time runs out."""
    try:
        yield
    except OutOfTime:
        if not judgement.failed:
            raise
        judgement.stops.insert(0, Undecided("the time ran out before the rest was checked", None))


def _weighed(
    trace: Trace, signature: Signature, spec: Spec | None, thorough: bool, panel: PluginChecks, compiler: Compiler
) -> _Judgement:
    judgement = _Judgement(spec, panel, compiler)
    with _faults_stand(judgement):
        for plan in _shared(trace.plans):
            for analysis in proof_log.toward("safety", along_paths(plan, signature, spec, compiler, panel.registry)):
                judgement.weigh(analysis, real=not plan.paths or analysis.plan.halt is not None)
        judgement.search_far()
        for plan in _shared(trace.plans) if thorough and judgement.failed else ():
            if not plan.paths:  # Those are all proved, or leave the verdict undecided.
                judgement.weigh_hidden(plan, signature)
        if spec and not judgement.failed:
            judgement.weigh_precision(spec)
        judgement.hear_domains()
    return judgement


@deep_recursion()
def judge(
    trace: Trace,
    signature: Signature,
    spec: Spec | None,
    backend: Backend | None = None,
    *,
    thorough: bool = False,
    sweep: bool = True,
    registry: Registry = BUILT_IN_ONLY,
    dump: bool = False,
    proof: bool = False,
) -> Verdict:
    """Without a spec, only safety is judged. If `thorough`, no fault spares the later checks.

    Without a `backend`, a launch that only Triton's compiler can settle is UNKNOWN.
    Without `sweep`, a fault does not say at which sizes it is absent. `registry` has the user's plug-ins, and `dump`
    adds every domain's values to the verdict, as `proof` does the steps of a pass.
    """
    spec = spec and with_theories(spec, signature, registry)
    panel, compiler = PluginChecks(registry, spec, dumps=dump), Compiler(backend)
    with proof_log.recording(proof) as steps:
        unusual = by_placement(trace.plans, signature)
        trace = replace(trace, plans=tuple(plan for plan in trace.plans if not is_unusual(plan)))
        judgement = _weighed(trace, signature, spec, thorough, panel, compiler)
        with _faults_stand(judgement):
            for wide, plans in unusual:
                if thorough or not judgement.failed:
                    checks = PluginChecks(replace(registry, domains=()), spec, dumps=False)
                    judgement.include(_weighed(Trace(plans), wide, spec, thorough, checks, compiler))
    passed, total = judgement.configs()
    verdict = Verdict("UNKNOWN", domain=show(signature.domain), configs_passed=passed, configs_total=total)
    verdict = replace(verdict, domains=registry.names, remarks=panel.remarks(), readings=tuple(panel.readings))
    faults, places = distinct([case.fault(sweep) for case in judgement.cases.values() if case.found])
    # Only a pass narrows its domain to the sizes that were traced.
    complete = not judgement.stops and (trace.uncovered is FALSE or not (faults or judgement.doubts))
    confirmed = dict(zip((key for key, case in judgement.cases.items() if case.found), places, strict=True))
    verdict = replace(verdict, accesses=judgement.ledger.rows(signature.domain, confirmed, complete=complete))
    if faults:
        left = judgement.undecided()
        return replace(
            verdict, result="FAILED", faults=faults, undecided=(left.reason, left.location) if left else None
        )
    if not any(isinstance(step, KernelLaunch) for plan in trace.plans for p in (plan, *plan.paths) for step in p.steps):
        judgement.doubts.append(Undecided("no kernel is launched, so there is nothing to prove", None))
    if judgement.doubts:
        doubt = judgement.doubts[0]
        return replace(verdict, reason=doubt.reason, location=doubt.location, configs_passed=min(passed, total - 1))
    verdict = replace(verdict, result="PASSED", level="PROVED", assumptions=tuple(judgement.assumptions))
    verdict = replace(verdict, rounding=precision.searched(judgement.scales), proof=inferences(steps))
    if trace.uncovered is FALSE:
        return verdict
    domain = Facts.of(signature.domain)
    gap = trace.gap or Gap("the host code was not traced at the others", None)
    covered = any_of(domain.gist(plan.region) for plan in trace.plans) if gap.covered is TRUE else gap.covered
    verdict = replace(verdict, undecided=(gap.reason, gap.location))
    return replace(verdict, level="BOUNDED", domain=show(signature.domain & covered))
