"""One concrete run before a proof that may be long. A kernel that it shows to be wrong need not wait for the end."""

from __future__ import annotations

from dataclasses import replace

from formalera.engine.analysis import Analysis
from formalera.engine.checks.contract import last_write
from formalera.engine.checks.outputs import wrong_value
from formalera.engine.checks.suspicion import Doubt
from formalera.engine.replay import PATTERNS
from formalera.engine.replay.layout import numbers
from formalera.engine.spec import Spec
from formalera.engine.witnesses import aims
from formalera.engine.witnesses.elements import Element
from formalera.engine.witnesses.search import Budget, Evidence, Lead

_EFFORT = 4_000


class Probe:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._cleared: set[object] = set()  # The code that has been run, whatever its tile sizes.

    def run(self, analysis: Analysis) -> tuple[Lead, Evidence] | None:
        setting, plan, facts = analysis.setting, analysis.plan, analysis.facts
        is_quick = len(plan.steps) == 1 and not aims.loops(setting)
        if is_quick or plan.halt or len(plan.outputs) != len(self._spec.outputs):
            return None
        code = frozenset(op.location for op in aims.operations(setting))
        if code in self._cleared:
            return None
        for view, output in zip(plan.outputs, self._spec.outputs, strict=True):
            point = aims.ordinary_point(
                setting, facts, aims.wanted(output.formula, output.sizes, setting.signature.sizes), 2
            )
            if point is None or numbers(view.sizes, point) != numbers(output.sizes, point):
                continue
            element, last = Element(output.name, view, output.indices), last_write(analysis, view.buffer)
            suspicion = wrong_value(element, output.evaluated, last, facts.condition, Doubt("a value is wrong", last))
            lead = Lead(suspicion, setting, facts.condition, analysis.label)
            if evidence := replace(lead, budget=Budget(effort=_EFFORT)).attempt(point, PATTERNS[0]):
                return lead, evidence
        self._cleared.add(code)
        return None
