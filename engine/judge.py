"""From a Trace to a Verdict: prove what can be proved, look for witnesses to the rest, and word the result.

PASSED needs every analysis to reach its end with no obligation left. FAILED needs a replayed witness.
Everything else is UNKNOWN.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from formalera.domains import proof_log
from formalera.domains.core.budget import OutOfTime, OutOfWork, WorkPhase, has_run_out, in_phase, metered
from formalera.domains.core.errors import PluginError
from formalera.domains.terms import all_of, any_of
from formalera.domains.terms.logic import conjuncts
from formalera.engine.checks.table import FLOAT_CHECKS, OUTPUTS, run_checks
from formalera.engine.cuts import proof as cuts
from formalera.engine.explain.derivation import inferences
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.memory import with_theories
from formalera.engine.ir.compiler import Backend, Compiler
from formalera.engine.ir.obligations import Check, CheckResult, Obligation, Undecided
from formalera.engine.ir.placement import by_placement, is_unusual
from formalera.engine.ir.plan import Plan, Trace, identical
from formalera.engine.ir.registry import BUILT_IN_ONLY, Registry
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.verdict import Code, Verdict
from formalera.engine.plugins.checks import check_loaded, undecided_by
from formalera.engine.prove.branches import with_tests_decided
from formalera.engine.prove.depth import however_deep
from formalera.engine.prove.driver import analyses
from formalera.engine.prove.families import Family, with_families
from formalera.engine.prove.paths import Analyser, along_paths
from formalera.engine.prove.results import check_results, hidden_by_faults
from formalera.engine.refute.refuter import Refuter
from formalera.engine.refute.smoke import SmokeRun
from formalera.engine.tally import Tally, verdict_of

_OUT_OF_TIME = Undecided("the time ran out before the rest was checked", None)


@however_deep
def judge(
    trace: Trace,
    signature: Signature,
    spec: Spec | None,
    backend: Backend | None = None,
    *,
    thorough: bool = False,
    first_fault: bool = False,
    registry: Registry = BUILT_IN_ONLY,
    dump: bool = False,
    proof: bool = False,
) -> Verdict:
    """Without a spec, only safety is judged. If `thorough`, no fault spares the later checks.

    Without a `backend`, a launch that only Triton's compiler can settle is UNKNOWN.
    With `first_fault`, it stops at the first witness, which need not be the least, and does not sweep the sizes.
    `registry` has the user's plug-ins, and `dump` adds every domain's values to the verdict, as `proof` does the steps
    of a pass.
    """
    options = {"thorough": thorough, "first_fault": first_fault, "dump": dump, "proof": proof}
    trace, by_pieces = decided(trace, signature, backend), None
    if spec and spec.programs and (spec.has_only_calls or not (dump or proof or registry.names)):
        attempt = cuts.Attempt(
            trace, spec, Compiler(backend), partial(_examine, thorough=False, apart=False), first_fault
        )
        for parts in cuts.attempts(trace, spec):
            if _is_decided(verdict := metered(partial(attempt.verdict, parts), _is_decided)):
                return attempt.with_formulas(verdict)
            by_pieces = by_pieces or verdict
    if not (spec and spec.has_only_calls):
        return metered(partial(_judge, trace, signature, spec, backend, registry, **options), _is_decided)
    shallow = replace(trace, plans=tuple(map(cuts.without_layers, trace.plans)))
    safety = metered(partial(_judge, shallow, signature, None, backend, registry, **options), _is_decided)
    if safety.result == "FAILED":
        return safety
    return attempt.with_formulas(by_pieces) if by_pieces else Verdict("UNKNOWN")


def decided(trace: Trace, signature: Signature, backend: Backend | None) -> Trace:
    """Without the host's tests of values that are proved to go one way."""
    if not any(plan.paths for plan in trace.plans):
        return trace
    return metered(partial(with_tests_decided, trace, signature, Compiler(backend)), lambda found: found != trace)


def _is_decided(verdict: Verdict) -> bool:
    return verdict.result != "UNKNOWN"


def _judge(
    trace: Trace,
    signature: Signature,
    spec: Spec | None,
    backend: Backend | None,
    registry: Registry,
    *,
    thorough: bool,
    first_fault: bool,
    dump: bool,
    proof: bool,
) -> Verdict:
    usual = replace(trace, plans=tuple(plan for plan in trace.plans if not is_unusual(plan)))
    # For the usual strides and offsets, then for each other placement of the inputs.
    tallies = [Tally(Refuter(first_fault=first_fault))]
    try:
        spec = spec and with_theories(spec, signature, registry)
        analyse = partial(analyses, spec=spec, compiler=Compiler(backend), registry=registry, apart=dump)
        examine = partial(_examine, spec=spec, thorough=thorough, apart=proof or dump or bool(registry.names))
        with proof_log.recording(proof) as steps:
            examine(tallies[0], usual.plans, partial(analyse, signature=signature))
            _run_loaded_checks(tallies[0], dump)
            for wider, plans in by_placement(trace.plans, signature):
                if thorough or not any(tally.refuter.failed for tally in tallies):
                    tallies.append(Tally(Refuter(first_fault=first_fault)))
                    examine(tallies[-1], plans, partial(analyse, signature=wider))
    except OutOfWork as error:  # What was shown so far stands.
        tallies[0].interrupted = Undecided(error.reason, error.location)
    except (OutOfTime, PluginError) as error:
        if isinstance(error, OutOfTime) and not any(tally.refuter.failed for tally in tallies):
            raise
        tallies[0].interrupted = _OUT_OF_TIME if isinstance(error, OutOfTime) else undecided_by(error, registry)
    with in_phase(WorkPhase.EXPLAINING):
        verdict = verdict_of(tallies, usual, signature, registry)
    if verdict.result == "UNKNOWN" and verdict.code and has_run_out(WorkPhase.SEARCH):
        return replace(verdict, reason=f"{verdict.reason}; {WorkPhase.SEARCH.ran_out}")
    return replace(verdict, proof=inferences(steps)) if verdict.result == "PASSED" else verdict


def _examine(
    tally: Tally,
    plans: Sequence[Plan],
    analyse: Analyser,
    spec: Spec | None,
    *,
    thorough: bool,
    apart: bool,
) -> None:
    """Safety before values, and the reals before floats. Long searches wait for the short ones in every region.

    With `apart`, no proof stands for several blocks: `--proof` and plug-ins see the tiles as they are.
    """
    plans, smoke, families = _shared(plans), SmokeRun(eager=tally.refuter.first_fault), dict[Analysis, Family | None]()
    found = proof_log.toward("safety", (analysis for plan in plans for analysis in along_paths(plan, spec, analyse)))
    checked = _with_safety(tally, ((analysis, None) for analysis in found) if apart else with_families(found))
    # Where sizes choose between kernels, a long proof of one's values must not hide another's stray access.
    ahead = [*checked] if len({frozenset(plan.kernels) for plan in plans}) > 1 else []
    is_settled = bool(ahead) and tally.refuter.failed and not thorough
    for analysis, family, is_safe in ahead or checked:
        goes_on = is_safe and not (is_settled or tally.refuter.is_done)
        if is_safe and is_settled:
            tally.add(analysis, [Undecided("results were not checked, since other sizes have a fault", None)])
        tally.analyses.append(_examine_results(tally, analysis, smoke, family) if goes_on else analysis)
        families[tally.analyses[-1]] = family
    if tally.refuter.is_done:
        return
    in_floats = not (spec and spec.claim.reals)
    tally.refuter.search_postponed(slow_too=not in_floats)
    if not tally.refuter.failed:
        if in_floats:
            _examine_floats(tally, families, smoke)
    elif thorough:
        for plan in (plan for plan in plans if not plan.paths):  # Paths are all proved, or leave it undecided.
            for analysis in analyse(plan, past_faults=True):
                tally.add(analysis, hidden_by_faults(analysis), urgent=True)


def _with_safety(
    tally: Tally, found: Iterable[tuple[Analysis, Family | None]]
) -> Iterator[tuple[Analysis, Family | None, bool]]:
    """Each with whether its values mean anything, which they do not after a stray access or a race."""
    for analysis, family in found:
        yield analysis, family, not (tally.add(analysis, analysis.results, urgent=True) or analysis.stopped)
        if tally.refuter.is_done:
            return


def _shared(plans: Iterable[Plan]) -> list[Plan]:
    """Regions with the same steps share one proof."""
    merged: list[Plan] = []
    for plan in plans:
        for position, other in enumerate(merged):
            is_alike = not plan.halt and identical(other.steps, plan.steps)  # Most differ there, which is quick to see.
            if is_alike and identical(replace(other, region=plan.region, example=plan.example), plan):
                # What both regions say stays a fact of its own, so that a size which both fix is still seen as fixed.
                common = {*conjuncts(other.region)} & {*conjuncts(plan.region)}
                rests = (all_of({*conjuncts(own.region)} - common) for own in (other, plan))
                merged[position] = replace(other, region=all_of(common) & any_of(rests))
                break
        else:
            merged.append(plan)
    return merged


def _prove_results(analysis: Analysis, smoke: SmokeRun, family: Family | None) -> list[CheckResult]:
    """A slow proof is given up if a run shows that the kernel is wrong. The results then stay undecided."""
    shared = smoke.beside(analysis, partial(family.proof, OUTPUTS)) if family and not smoke.has_found else None
    if shared is not None:
        return [*check_results(analysis, shared)]
    results = smoke.beside(analysis, lambda: [*proof_log.toward("outputs", check_results(analysis))])
    return [Undecided("a run showed a wrong value", None, Code.WRONG_VALUE)] if results is None else results


def _examine_results(tally: Tally, analysis: Analysis, smoke: SmokeRun, family: Family | None) -> Analysis:
    try:
        with in_phase(WorkPhase.EQUALITY, analysis.result_line):
            shared = family.known_faults(analysis) if family and tally.refuter.has_failed(analysis) else None
            results = _prove_results(analysis, smoke, family) if shared is None else [*check_results(analysis, shared)]
    except OutOfWork as error:  # A run may still show a fault, and the other regions may still be shown to be safe.
        results = [Undecided(error.reason, error.location)]
    values = [result for result in results if isinstance(result, Obligation) and result.about_values]
    others = [result for result in results if result not in values]
    is_open = any(isinstance(result, Obligation | Undecided) for result in others)
    faulty = tally.add(analysis, others)
    if not faulty and not (values and smoke.comes_first(analysis) and smoke.run(analysis)):
        faulty = tally.add(analysis, values)
    if not faulty and (is_open or values) and (found := smoke.run(analysis)):
        faulty = tally.refuter.search(*found)
    if family and faulty:
        family.note_faults(result.key for result in results if isinstance(result, Obligation))
    return replace(analysis.with_results(results), outputs_valid=not (faulty or is_open or analysis.plan.halt))


def _prove_floats(analysis: Analysis, check: Check[Analysis], family: Family | None) -> list[CheckResult]:
    shared = family.proof(check) if family else None
    return [*(run_checks([check], analysis) if shared is None else shared)]


def _examine_floats(tally: Tally, families: Mapping[Analysis, Family | None], smoke: SmokeRun) -> None:
    for analysis in tally.analyses:
        family = families[analysis] if analysis.outputs_valid else None
        with in_phase(WorkPhase.FLOATS, analysis.result_line):
            for check in FLOAT_CHECKS:
                results = smoke.beside_floats(analysis, partial(_prove_floats, analysis, check, family))
                tally.add(analysis, [Undecided("a run showed a loss in floats", None)] if results is None else results)
                if results is None and (found := smoke.run(analysis)):
                    tally.refuter.search(*found)
        if tally.refuter.is_done:
            return
    tally.refuter.search_postponed()
    if unproved := next((analysis for analysis in tally.analyses if not analysis.outputs_valid), None):
        tally.refuter.search_unaimed(unproved)


def _run_loaded_checks(tally: Tally, dump: bool) -> None:
    """They come last and only add, so whatever they do, the engine's own findings stand."""
    for analysis in tally.analyses:
        check_loaded(analysis, partial(tally.add, analysis, urgent=True), dump=dump)
