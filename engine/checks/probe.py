"""One concrete run at ordinary sizes, for a proof that is slow or has failed. It needs nothing from the prover."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from formalera.engine.checks.observed import last_write
from formalera.engine.checks.outputs import never_written, undefined, wrong_value
from formalera.engine.checks.suspicion import Undecided
from formalera.engine.ir.plan import View
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.engine.prove.analysis import Analysis
from formalera.engine.refute.replay import PATTERNS
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.witnesses import search_hints
from formalera.engine.refute.witnesses.elements import Element
from formalera.engine.refute.witnesses.search import Evidence, SearchBudget, SearchTask

_GROSS = 1e-4  # A smaller gap may be a literal that the prover would read as a constant.
_EFFORT, _ROWS, _TRIPS = 20_000, 4, 3


class SmokeRun:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._cleared: set[Hashable] = set()  # The code that it found right, whatever the tile sizes.
        self._latest: tuple[Analysis, tuple[SearchTask, Evidence]] | None = None

    def has_cleared(self, analysis: Analysis) -> bool:
        return bool(self._cleared) and _code(analysis) in self._cleared

    def run(self, analysis: Analysis) -> tuple[SearchTask, Evidence] | None:
        plan = analysis.plan
        if self._latest and self._latest[0] is analysis:
            return self._latest[1]
        if plan.halt or len(plan.outputs) != len(self._spec.outputs) or self.has_cleared(analysis):
            return None
        for view, output in self._spec.results(plan):
            if found := _tried(analysis, view, output):
                self._latest = analysis, found
                return found
        self._cleared.add(_code(analysis))
        return None


def _code(analysis: Analysis) -> Hashable:
    return frozenset(op.location for op in search_hints.operations(analysis.setting))


def _tried(analysis: Analysis, view: View, output: SpecOutput) -> tuple[SearchTask, Evidence] | None:
    setting, facts = analysis.setting, analysis.facts
    floor = search_hints.wanted(output.formula, output.sizes, setting.signature.sizes, _ROWS)
    point = search_hints.ordinary_point(setting, facts, floor, _TRIPS)
    if point is None or numbers(view.sizes, point) != numbers(output.sizes, point):
        return None
    element, last = Element(output.name, view, output.indices), last_write(analysis, view.buffer)
    suspicion = wrong_value(element, output.evaluated, last, facts.condition, Undecided("a value is wrong", last))
    # A comparison of values passes over the elements that have none.
    lacks = (
        replace(suspicion, code=code, message=message, confirm=shows, locate=None)
        for code, message, _, shows in (never_written(element, last), undefined(element, last))
    )
    for tried in suspicion, *lacks:
        lead = SearchTask(tried, setting, facts.condition, analysis.label)
        evidence = replace(lead, budget=SearchBudget(effort=_EFFORT)).attempt(point, PATTERNS[0])
        if evidence and (tried is not suspicion or not evidence.seen.gap < _GROSS):
            return lead, evidence
    return None
