"""Looks for a witness to each obligation, and keeps the evidence by fault."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

from formalera.domains.core.budget import OutOfWork, WorkPhase, in_phase
from formalera.domains.core.limits import LIMITS
from formalera.domains.floats.hazards import Hazard
from formalera.engine.checks.symptoms import FloatLoss, WrongValue
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import Obligation
from formalera.engine.refute.floats.search import LossSearch
from formalera.engine.refute.floats.unaimed import suspected_losses
from formalera.engine.refute.witnesses.evidence import FaultEvidence
from formalera.engine.refute.witnesses.search import Evidence, SearchBudget, SearchTask


class Refuter:
    def __init__(self, *, first_fault: bool = False) -> None:
        self.first_fault = first_fault  # Whether one witness, of any size, is all that is wanted.
        self.evidence: dict[Hashable, FaultEvidence] = {}  # By the obligations' key.
        self._postponed: list[SearchTask] = []
        self._float_work = LIMITS.all_precision_work
        self._slow_work = LIMITS.all_slow_work

    @property
    def failed(self) -> bool:
        return any(evidence.found for evidence in self.evidence.values())

    @property
    def is_done(self) -> bool:
        return self.first_fault and self.failed

    def has_failed(self, analysis: Analysis) -> bool:
        """Whether each of its configs has a fault, at any sizes."""
        return {*analysis.labels} <= {label for evidence in self.evidence.values() for label in evidence.configs}

    def refute(self, analysis: Analysis, obligation: Obligation, *, urgent: bool) -> bool:
        """Whether it is a fault. Unless it is `urgent`, the long search waits for `search_postponed`."""
        if not analysis.reachable:  # A replay would not show that any input takes this path.
            return False
        if isinstance(obligation.symptom, FloatLoss):
            return not analysis.stopped and self._refute_loss(analysis, obligation, obligation.symptom)
        task = SearchTask(obligation, analysis)
        if self.search(task):
            return True
        self._postponed += [] if urgent else [task]
        return urgent and self.search(task, far=True)

    def search(self, task: SearchTask, known: Evidence | None = None, *, far: bool = False) -> bool:
        """Slow attempts at wrong values share one budget, however many outputs and configs there are."""
        evidence, budget = self._evidence_for(task.obligation), task.budget
        if known or not isinstance(task.obligation.symptom, WrongValue):
            return evidence.search(task, known, far=far)
        budget.effort = min(budget.effort, max(2 * self._slow_work, LIMITS.smoke_work))
        found = evidence.search(task, far=far, most=self._slow_work)
        self._slow_work, budget.wasted = self._slow_work - budget.wasted, 0
        return found

    def _evidence_for(self, obligation: Obligation) -> FaultEvidence:
        return self.evidence.setdefault(obligation.key, FaultEvidence(brief=self.first_fault))

    def search_postponed(self, *, slow_too: bool = True) -> None:
        """For the configs that have no fault yet. A search is slow if each of its attempts is."""
        postponed, self._postponed = self._postponed, []
        for task in postponed:
            if not slow_too and min(task.budget.costs.values(), default=0) > LIMITS.slow_attempt:
                self._postponed.append(task)
            elif not (self.is_done or any(task.label in evidence.found for evidence in self.evidence.values())):
                self.search(task, far=True)

    def search_unaimed(self, analysis: Analysis, hazards: Sequence[Hazard] = ()) -> None:
        """The last resort, for outputs that are not proved. A suspicion that gets no witness is not reported."""
        self._float_work = min(self._float_work, LIMITS.unaimed_work)
        for obligation, loss in suspected_losses(analysis, hazards):
            is_new = obligation.key not in self.evidence
            if not self.failed and not self._refute_loss(analysis, obligation, loss) and is_new:
                del self.evidence[obligation.key]

    def _refute_loss(self, analysis: Analysis, obligation: Obligation, loss: FloatLoss) -> bool:
        """What showed the loss in one config is tried first in the next."""
        evidence = self._evidence_for(obligation)
        if analysis.label in evidence.found:
            task, _ = evidence.found[analysis.label]
            again = replace(obligation, symptom=replace(loss, glaring=True))  # Only a smaller witness is of use.
            return self.search(SearchTask(again, analysis, SearchBudget(effort=LIMITS.late_search_work), task.patterns))
        earlier = [known for other in (evidence, *self.evidence.values()) for _, known in other.found.values()]
        work = min(max(self._float_work, LIMITS.late_search_work), LIMITS.precision_search_work)
        search = LossSearch(obligation, analysis, loss, work)
        found = None
        with suppress(OutOfWork), in_phase(WorkPhase.SEARCH):
            found = search.run(earlier[:1], brief=self.first_fault)
        if found is None:
            self._float_work -= work - search.left
            evidence.tasks.append(search.task)
        return found is not None and self.search(*found)
