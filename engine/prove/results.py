"""Checks what an analysis leaves at the end of its Plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from formalera.engine.checks.contract import broken_call
from formalera.engine.checks.symptoms import ChangedBySecondCall
from formalera.engine.checks.table import OUTPUTS, RESULT_CHECKS, run_checks
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import CheckResult, Obligation, Undecided
from formalera.engine.prove.driver import analyses


def check_results(analysis: Analysis, outputs: Sequence[CheckResult] | None = None) -> Iterator[CheckResult]:
    """`outputs` is what the check of the outputs gives, if that is known."""
    known = replace(OUTPUTS, function=lambda _: outputs)
    checks = (known if check is OUTPUTS and outputs is not None else check for check in RESULT_CHECKS)
    broken = broken_call(analysis)
    for result in run_checks(checks, analysis) if broken is None else broken:
        if isinstance(result, Obligation) and isinstance(symptom := result.symptom, ChangedBySecondCall):
            later = analyses(symptom.later, analysis.signature, analysis.spec, analysis.compiler, analysis.registry)
            if not any(map(first_undecided, later)):
                continue
        yield result


def first_undecided(analysis: Analysis) -> Undecided | None:
    """None if all is proved. No witness is looked for."""
    if halt := analysis.plan.halt:
        return Undecided(halt.message, halt.location)
    for result in chain([analysis.stopped], analysis.results, check_results(analysis)):
        if isinstance(result, Obligation | Undecided):
            return result.undecided if isinstance(result, Obligation) else result
    return None


def hidden_by_faults(past_faults: Analysis) -> list[CheckResult]:
    """Races and results are not checked after a fault, so a baseline that accepts the fault must look again."""
    return [*past_faults.results, *([past_faults.stopped] if past_faults.stopped else check_results(past_faults))]
