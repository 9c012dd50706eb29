"""Tries to prove a Trace piece by piece."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from formalera.domains.core.budget import OutOfWork, WorkPhase, in_phase
from formalera.domains.floats.setting import ENVELOPE
from formalera.domains.polyhedra import Facts
from formalera.domains.terms.integers import maximum, minimum
from formalera.engine.checks.symptoms import FloatLoss
from formalera.engine.cuts import faults
from formalera.engine.cuts.matching import CutPoint, Matching
from formalera.engine.cuts.pieces import Pieces, PlanPiece
from formalera.engine.explain.contrast import contrast
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.memory import with_theories
from formalera.engine.ir.compiler import Compiler
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.obligations import Obligation, Undecided
from formalera.engine.ir.operators import is_layer
from formalera.engine.ir.placement import by_placement, is_unusual
from formalera.engine.ir.plan import Compute, KernelLaunch, Plan, Trace, Variant
from formalera.engine.ir.registry import BUILT_IN_ONLY
from formalera.engine.ir.signature import Contents, Signature
from formalera.engine.ir.spec import ReferenceCalls, Spec
from formalera.engine.ir.verdict import Code, FloatBound, Verdict
from formalera.engine.prove.driver import analyses
from formalera.engine.refute.refuter import Refuter
from formalera.engine.refute.witnesses.search import Evidence, SearchTask
from formalera.engine.tally import Tally, verdict_of

_MODERATE = "and what each layer hands to the next under 1e6"


class CutPlan(NamedTuple):
    """A Plan, in a region where the reference is one ReferenceCalls."""

    plan: Plan
    signature: Signature
    program: ReferenceCalls
    cuts: Sequence[CutPoint]


def has_stages(trace: Trace) -> bool:
    """Whether it could be cut anywhere."""

    launches = (sum(isinstance(step, KernelLaunch) for step in plan.steps) for plan in trace.plans)
    calls = (step for plan in trace.plans for step in plan.steps if isinstance(step, Compute))
    return max(launches, default=0) > 1 or any(is_layer(step.name) for step in calls)


def attempts(trace: Trace, spec: Spec) -> Iterator[list[CutPlan]]:
    """With every cut that is guessed, late and then early, and at last with only those at calls of torch."""
    if any(plan.halt or plan.observed or plan.given for plan in trace.plans):
        return
    usual = spec.signature, [plan for plan in trace.plans if not is_unusual(plan)]
    calls, late, early = list[CutPlan](), list[CutPlan](), list[CutPlan]()
    for signature, plans in (usual, *by_placement(trace.plans, spec.signature)):
        for whole, program in ((plan, program) for plan in plans for program in spec.programs):
            plan = replace(whole, region=whole.region & program.plan.region)
            if not Facts.of(signature.domain & plan.region).is_empty():
                matching = Matching(plan, program.plan, spec.signature, spec.claim)
                calls.append(CutPlan(plan, signature, program, matching.calls))
                for parts in late, early:
                    guesses = matching.between_kernels(early=parts is early)
                    parts.append(CutPlan(plan, signature, program, [*matching.calls, *guesses]))
    if late != calls:
        yield late
    if early not in (late, calls) and not spec.has_only_calls:
        yield early
    if any(part.cuts for part in calls):
        yield calls


@dataclass
class _NotProved(Exception):
    doubt: Undecided | Obligation
    analysis: Analysis | None = None


class _GivesUp(Refuter):
    """A piece's inputs are not the function's, so a witness for it would show nothing."""

    def refute(self, analysis: Analysis, obligation: Obligation, *, urgent: bool) -> bool:
        raise _NotProved(obligation, analysis)

    def search(self, task: SearchTask, known: Evidence | None = None, *, far: bool = False) -> bool:
        raise _NotProved(task.obligation, task.analysis)


@dataclass
class Attempt:
    trace: Trace
    spec: Spec
    compiler: Compiler
    examine: Callable[..., None]  # Runs every check, as `judge` does for a whole Plan.
    first_fault: bool
    _open: list[tuple[Analysis, Obligation]] = field(default_factory=list)  # What stopped each try.

    def verdict(self, parts: Sequence[CutPlan]) -> Verdict:
        """Deep in a network, intervals say nothing. The claim in floats is then for moderate values at the cuts."""
        verdict = self._verdict(parts)
        if not (self.spec.has_only_calls and verdict.result == "UNKNOWN" and verdict.code is Code.UNSTABLE):
            return verdict
        over_the_reals = replace(self, spec=replace(self.spec, claim=replace(self.spec.claim, reals=True)))
        if over_the_reals._verdict(_within(parts, None)).result != "PASSED":
            return verdict
        moderate = self._verdict(_within(parts, int(ENVELOPE)))
        return replace(moderate, envelope=f"{moderate.envelope}, {_MODERATE}") if moderate.envelope else moderate

    def with_formulas(self, verdict: Verdict) -> Verdict:
        """Those of the piece that was not proved, in which a name stands for each layer before it."""
        if verdict.result == "UNKNOWN":
            found = [pair for pair in self._open if pair[1].undecided.reason == verdict.reason]
            return replace(verdict, formulas=contrast(*found[0])) if found else verdict
        bare = [fault for fault in verdict.faults if fault.code is Code.WRONG_VALUE and not fault.formulas]
        formulas = contrast(*self._open[-1]) if bare and self._open else ()
        return replace(verdict, faults=tuple(replace(f, formulas=formulas) if f in bare else f for f in verdict.faults))

    def _verdict(self, parts: Sequence[CutPlan]) -> Verdict:
        total = Tally()
        try:
            for part in parts:
                if failed := self._prove(part, total):
                    return self._worded(failed)
        except (OutOfWork, Unsupported) as error:
            return Verdict("UNKNOWN", reason=error.reason, location=error.location)
        except _NotProved as error:
            doubt = error.doubt.undecided if isinstance(error.doubt, Obligation) else error.doubt
            return Verdict("UNKNOWN", reason=doubt.reason, location=doubt.location, code=doubt.code)
        return self._worded(total)

    def _worded(self, tally: Tally) -> Verdict:
        usual = replace(self.trace, plans=tuple(plan for plan in self.trace.plans if not is_unusual(plan)))
        with in_phase(WorkPhase.EXPLAINING):
            verdict = verdict_of([tally], usual, self.spec.signature, BUILT_IN_ONLY)
        configs = max(verdict.configs_total, *map(_combinations, usual.plans))  # No one piece lists them all.
        return replace(verdict, configs_passed=configs * (verdict.result == "PASSED"), configs_total=configs)

    def _prove(self, part: CutPlan, total: Tally) -> Tally | None:
        """Adds the whole Plan's analyses to `total`, with what its pieces assume. Or else gives a fault's tally."""
        pieces = Pieces(part.plan, part.program, self.spec, part.cuts)
        ran, bounds, piece = dict[int, Variant](), list[FloatBound](), None
        shortcuts = dict[int, Compute]()
        try:
            for piece in pieces.premises():
                tally = self._examined(piece, part.signature)
                ran |= _configs(piece, tally.analyses[0])
                shortcuts |= faults.shortcut(piece, tally.analyses[0]) if piece.plan.steps else {}
                bounds += sorted(tally.all(FloatBound), key=lambda bound: bound.factor)[-1:]
                total.results += [pair for pair in tally.results if not isinstance(pair[1], FloatBound)]
            tally = self._examined(piece := pieces.rest(ran), part.signature)
        except _NotProved as error:
            if error.analysis and isinstance(error.doubt, Obligation):
                self._open.append((error.analysis, error.doubt))
            if piece and (failed := self._fault(part, pieces, piece, error, shortcuts)):
                return failed
            raise
        total.analyses += [] if is_unusual(part.plan) else tally.analyses
        total.results += [(a, _after(bounds, r) if isinstance(r, FloatBound) else r) for a, r in tally.results]
        return None

    def _examined(self, piece: PlanPiece, signature: Signature) -> Tally:
        spec, tally = with_theories(piece.spec, signature, BUILT_IN_ONLY), Tally(_GivesUp(first_fault=True))

        def analyse(plan: Plan) -> Iterator[Analysis]:
            return analyses(plan, signature, spec, self.compiler)

        self.examine(tally, [piece.plan], analyse, spec)
        for doubt in (*tally.stops(), *tally.all(Undecided)):
            raise _NotProved(doubt)
        return tally

    def _fault(
        self, part: CutPlan, pieces: Pieces, piece: PlanPiece, error: _NotProved, shortcuts: Mapping[int, Compute]
    ) -> Tally | None:
        """Unless one fault is enough, a reference with a formula gets a fuller report without cuts."""
        analysis, spec, plan = error.analysis, self.spec, part.plan
        if not (analysis and (self.first_fault or spec.has_only_calls)) or is_unusual(plan):
            return None
        doubts = [error.doubt] if isinstance(error.doubt, Obligation) else []
        is_mere_guess = not (spec.has_only_calls or any(cut.is_call for cut in part.cuts) or shortcuts)
        if piece.is_premise and is_mere_guess and any(doubt.code is Code.WRONG_VALUE for doubt in doubts):
            return None  # The next attempt makes the same replay, if it needs one.
        if piece.is_premise:
            piece = pieces.in_configs(_configs(piece, analysis))
            analysis = next(analyses(piece.plan, part.signature, None, self.compiler))
            if analysis.stopped or any(doubt.code.kind not in ("UNSAFE", "RACE") for doubt in analysis.obligations):
                return None  # The tuner may pass over such a config.
            kept = (d for d in doubts if d.code is Code.WRONG_INITIAL_WEIGHTS or isinstance(d.symptom, FloatLoss))
            doubts = [*analysis.obligations, *kept]
        if spec.has_only_calls:
            analysis = faults.uncut(analysis, piece, without_layers(plan), part.signature, None, {})
        else:
            spec = with_theories(spec, part.signature, BUILT_IN_ONLY)
            analysis = faults.uncut(analysis, piece, plan, part.signature, spec, shortcuts)
        return faults.shown(analysis, doubts, first_fault=self.first_fault)


def _within(parts: Sequence[CutPlan], reach: int | None) -> list[CutPlan]:
    """With each cut's floats up to `reach` in magnitude, or with no range."""

    def narrowed(cut: CutPoint) -> CutPoint:
        old = cut.given.contents
        new = Contents(maximum(old.least, -reach), minimum(old.greatest, reach)) if old and reach else None
        return cut._replace(given=replace(cut.given, contents=new))

    return [part._replace(cuts=[*map(narrowed, part.cuts)]) for part in parts]


def _configs(piece: PlanPiece, analysis: Analysis) -> dict[int, Variant]:
    stages = zip(piece.positions, analysis.stages, strict=False)
    return {position: stage.variant for position, stage in stages if stage.variant}


def _after(earlier: Sequence[FloatBound], last: FloatBound) -> FloatBound:
    """To first order, the errors of the pieces add up."""
    factor, roundings = sum(bound.factor for bound in earlier), sum(bound.roundings for bound in earlier)
    return replace(last, factor=last.factor + factor, roundings=last.roundings + roundings)


def _combinations(plan: Plan) -> int:
    return prod(len({v.label for v in step.variants}) for step in plan.steps if isinstance(step, KernelLaunch))


def without_layers(plan: Plan) -> Plan:
    """For a network that no replay could run: torch's layers give floats that are not modelled."""
    floats = {tensor.name for tensor in plan.buffers if tensor.dtype.is_float}
    steps = (
        replace(s, formula=None) if isinstance(s, Compute) and is_layer(s.name) and s.target.buffer in floats else s
        for s in plan.steps
    )
    return replace(plan, steps=tuple(steps))
