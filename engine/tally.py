"""What the checks and the witness search have found, and the Verdict that it adds up to."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import TypeVar

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, any_of
from formalera.domains.terms.printing import show
from formalera.engine.checks.approximations import WITHIN_TOLERANCE
from formalera.engine.checks.floats import envelope
from formalera.engine.explain.access_table import access_rows
from formalera.engine.explain.contrast import contrast
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import CheckResult, Obligation, Undecided
from formalera.engine.ir.placement import UNUSUAL
from formalera.engine.ir.plan import Gap, KernelLaunch, Plan, Trace
from formalera.engine.ir.registry import Registry
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.verdict import Code, Fault, FloatBound, Reading, Remark, Verdict
from formalera.engine.refute.refuter import Refuter
from formalera.engine.refute.witnesses.evidence import FaultEvidence, distinct

T = TypeVar("T")
_UNTRACED = Gap("the host code was not traced at the others", None)


@dataclass
class Tally:
    """For one placement of the inputs."""

    refuter: Refuter = field(default_factory=Refuter)
    analyses: list[Analysis] = field(default_factory=list)
    results: list[tuple[Analysis, CheckResult | Reading]] = field(default_factory=list)
    interrupted: Undecided | None = None

    def add(self, analysis: Analysis, results: Iterable[CheckResult | Reading], *, urgent: bool = False) -> bool:
        """Whether one of them is a fault. An obligation that gets no witness is kept as undecided."""
        faulty = False
        for result in results:
            if not isinstance(result, Obligation):
                self.results.append((analysis, result))
            elif self.refuter.refute(analysis, result, urgent=urgent):
                faulty = True
                if self.refuter.is_done:
                    break
            else:
                self.results.append((analysis, result.undecided))
        return faulty

    def all(self, kind: type[T]) -> list[T]:
        return [result for _, result in self.results if isinstance(result, kind)]

    def unsearched(self) -> Iterator[Undecided]:
        """The doubts that the refuter has no record of."""
        for analysis, result in self.results:
            if isinstance(result, Undecided) and (result.code in (None, Code.PLUGIN) or not analysis.reachable):
                yield result

    def stops(self) -> list[Undecided]:
        return [stop for stop in (self.interrupted, *(analysis.stopped for analysis in self.analyses)) if stop]

    def failing_configs(self) -> set[str]:
        failing = {analysis for analysis, result in self.results if isinstance(result, Undecided)}
        failing.update(analysis for analysis in self.analyses if analysis.stopped or analysis.obligations)
        faulted = (label for evidence in self.refuter.evidence.values() for label in evidence.configs)
        return {*faulted, *(label for analysis in failing for label in analysis.labels)}


def verdict_of(tallies: Sequence[Tally], trace: Trace, signature: Signature, registry: Registry) -> Verdict:
    """The first tally is that of the usual strides and offsets."""
    usual, evidence, doubts = tallies[0], _merged_evidence(tallies), [*_doubts(tallies)]
    found = {key: _fault(one) for key, one in evidence.items() if one.found}
    faults, places = distinct([*found.values()])
    stops, (passed, total) = [stop for tally in tallies for stop in tally.stops()], _configs(tallies)
    if any(tally.refuter.is_done for tally in tallies):  # No config was followed to its end.
        passed, total = 0, max(total, *map(_combinations, trace.plans))
    # Only a pass narrows its domain to the sizes that were traced.
    complete = not stops and (trace.uncovered is FALSE or not (faults or doubts))
    unusual = [analysis for tally in tallies[1:] for analysis in tally.analyses]
    rows = access_rows(usual.analyses, unusual, signature.domain, dict(zip(found, places, strict=True)), complete)
    verdict = Verdict("UNKNOWN", None, show(signature.domain), faults, configs_passed=passed, configs_total=total)
    verdict = replace(verdict, accesses=rows, domains=registry.names, bounds=_bounds(tallies))
    verdict = replace(verdict, remarks=_remarks(usual), readings=tuple(usual.all(Reading)))
    assumed = [assumption for tally in tallies for assumption in tally.all(str) if assumption != WITHIN_TOLERANCE]
    assumed += [f"the plug-in `{name}` is trusted" for name in sorted(registry.trusted)]
    assumptions, gap = tuple(dict.fromkeys(assumed)), trace.gap or _UNTRACED
    if faults:
        unsearched = (doubt for tally in tallies for doubt in tally.unsearched())
        left = next(iter((*stops, *_unconfirmed(evidence.values()), *unsearched)), None)
        verdict = replace(verdict, undecided=(left.reason, left.location) if left else None, assumptions=assumptions)
        return replace(verdict, result="FAILED", gap=None if trace.uncovered is FALSE else (gap.reason, gap.location))
    if not any(isinstance(step, KernelLaunch) for plan in trace.plans for p in (plan, *plan.paths) for step in p.steps):
        doubts.append(Undecided("no kernel is launched, so there is nothing to prove", None))
    if doubts:
        first, passed = usual.interrupted or doubts[0], min(passed, total - 1)
        verdict = replace(verdict, formulas=_open_formulas(first, evidence.values()))
        return replace(verdict, reason=first.reason, location=first.location, code=first.code, configs_passed=passed)
    covered = envelope(signature, usual.analyses[0].spec) if verdict.bounds else None
    return _passed(replace(verdict, assumptions=assumptions, envelope=covered), trace, gap, signature)


def _fault(evidence: FaultEvidence) -> Fault:
    """The least sizes often make a formula degenerate, so it is written for a typical witness."""
    fault = evidence.fault()
    task, shown = evidence.typical or min(evidence.found.values(), key=lambda pair: pair[1].sizes)
    element = dict(zip(task.obligation.indices, shown.seen.element or (), strict=False))
    return replace(fault, formulas=contrast(task.analysis, task.obligation, {**shown.call.point, **element}))


def _open_formulas(doubt: Undecided, evidence: Iterable[FaultEvidence]) -> tuple[str, ...]:
    """In the last region that has the doubt, where the sizes are largest."""
    tasks = [task for one in evidence for task in one.tasks if task.obligation.undecided == doubt]
    return contrast(tasks[-1].analysis, tasks[-1].obligation) if tasks else ()


def _passed(verdict: Verdict, trace: Trace, gap: Gap, signature: Signature) -> Verdict:
    if trace.uncovered is FALSE:
        return replace(verdict, result="PASSED", level="PROVED")
    domain = Facts.of(signature.domain)
    covered = any_of(domain.gist(plan.region) for plan in trace.plans) if gap.covered is TRUE else gap.covered
    sizes = show(signature.domain & covered)
    return replace(verdict, result="PASSED", level="BOUNDED", domain=sizes, gap=(gap.reason, gap.location))


def _doubts(tallies: Sequence[Tally]) -> Iterator[Undecided]:
    for tally in tallies:
        for doubt in (*reversed(tally.stops()), *tally.all(Undecided)):
            yield doubt if tally is tallies[0] else replace(doubt, reason=f"for {UNUSUAL}: {doubt.reason}")


def _merged_evidence(tallies: Iterable[Tally]) -> dict[Hashable, FaultEvidence]:
    """A fault that the usual inputs have is reported with those."""
    merged: dict[Hashable, FaultEvidence] = {}
    for key, evidence in (pair for tally in tallies for pair in tally.refuter.evidence.items()):
        if key not in merged or (evidence.found and not merged[key].found):
            merged[key] = evidence
    return merged


def _unconfirmed(evidence: Iterable[FaultEvidence]) -> list[Undecided]:
    """What no fault accounts for. One statement's race is suspected between programs and again between lanes."""
    obligations = [(one.tasks[0].obligation, one.found) for one in evidence]
    races = {o.location for o, found in obligations if found and o.code.kind == "RACE"}
    return [o.undecided for o, found in obligations if not (found or (o.code.kind == "RACE" and o.location in races))]


def _configs(tallies: Sequence[Tally]) -> tuple[int, int]:
    """How many pass, of how many. Sizes at which nothing is tuned have the empty label, and count for every config."""
    failing = {label for tally in tallies for label in tally.failing_configs()}
    labels = failing.union(*(analysis.labels for analysis in tallies[0].analyses))
    configs = labels - {""} or labels
    return 0 if "" in failing else len(configs - failing), len(configs) or 1


def _combinations(plan: Plan) -> int:
    return prod(len({v.label for v in step.variants}) for step in plan.steps if isinstance(step, KernelLaunch))


def _remarks(tally: Tally) -> tuple[Remark, ...]:
    """Each once, with the configs that have it, unless all do."""
    having: dict[Remark, list[Analysis]] = {}
    for analysis, result in tally.results:
        if isinstance(result, Remark):
            having.setdefault(result, []).append(analysis)
    return tuple(replace(remark, only=_only(some, tally.analyses)) for remark, some in having.items())


def _only(some: Sequence[Analysis], every: Sequence[Analysis]) -> str | None:
    labels = dict.fromkeys(analysis.label for analysis in some)
    at_some_sizes = any(analysis.label in labels for analysis in set(every).difference(some))
    configs = " | ".join(filter(None, labels)) if len(labels) < len({analysis.label for analysis in every}) else ""
    return ", ".join(filter(None, (configs, "at some sizes" * at_some_sizes))) or None


def _bounds(tallies: Sequence[Tally]) -> tuple[FloatBound, ...]:
    """For each output, the worst over all sizes and configs."""
    worst: dict[str, FloatBound] = {}
    for bound in (bound for tally in tallies for bound in tally.all(FloatBound)):
        known = worst.get(bound.output, bound)
        steps = max(known, bound, key=lambda b: b.factor)
        roundings, tolerance = max(known.roundings, bound.roundings), known.tolerance or bound.tolerance
        worst[bound.output] = replace(steps, roundings=roundings, tolerance=tolerance)
    return tuple(worst.values())
