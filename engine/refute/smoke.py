"""One concrete run at ordinary sizes, for a proof that is slow or has failed. It needs nothing from the prover."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from formalera.domains.core.limits import LIMITS
from formalera.engine.checks.outputs import never_written, undefined, wrong_value
from formalera.engine.checks.symptoms import Element
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.plan import View
from formalera.engine.ir.spec import SpecOutput
from formalera.engine.refute.replay import PATTERNS
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.witnesses import search_hints
from formalera.engine.refute.witnesses.search import Evidence, SearchBudget, SearchTask

_GROSS = 1e-4  # A smaller gap may be a literal that the prover would read as a constant.
_ROWS, _TRIPS = 4, 3


class SmokeRun:
    def __init__(self) -> None:
        self._cleared: set[Hashable] = set()  # The code that it found right, whatever the tile sizes.
        self._found: dict[Analysis, tuple[SearchTask, Evidence]] = {}

    @property
    def has_found(self) -> bool:
        return bool(self._found)

    def applies_to(self, analysis: Analysis) -> bool:
        plan, spec = analysis.plan, analysis.spec
        if not (spec and analysis.reachable) or plan.halt or len(plan.outputs) != len(spec.outputs):
            return False
        return not (self._cleared and _lines(analysis) in self._cleared)

    def run(self, analysis: Analysis) -> tuple[SearchTask, Evidence] | None:
        if analysis not in self._found and self.applies_to(analysis):
            attempts = (_tried(analysis, view, wanted) for _, view, wanted in analysis.outputs() if wanted)
            if found := next(filter(None, attempts), None):
                self._found[analysis] = found
            else:
                self._cleared.add(_lines(analysis))
        return self._found.get(analysis)


def _lines(analysis: Analysis) -> Hashable:
    return frozenset(op.location for op in analysis.operations())


def _tried(analysis: Analysis, view: View, output: SpecOutput) -> tuple[SearchTask, Evidence] | None:
    floor = search_hints.wanted(output.formula, output.sizes, analysis.signature.sizes, _ROWS)
    point = search_hints.ordinary_point(analysis, analysis.facts, floor, _TRIPS)
    if point is None or numbers(view.sizes, point) != numbers(output.sizes, point):
        return None
    element, last = Element(output.name, view, output.indices), analysis.last_write(view.buffer)
    where = analysis.facts.condition
    wrong = wrong_value(element, output.evaluated, last, where)
    # A comparison of values passes over the elements that have none.
    for obligation in wrong, never_written(element, last, where), undefined(element, last, where):
        task = SearchTask(replace(obligation, about_values=True, indices=element.indices), analysis)
        evidence = replace(task, budget=SearchBudget(effort=LIMITS.smoke_work)).attempt(point, PATTERNS[0])
        if evidence and (obligation is not wrong or not evidence.seen.gap < _GROSS):
            return task, evidence
    return None
