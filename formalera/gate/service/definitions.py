"""A request whose task is a benchmark suite's definition. Its answer is a solution's JSON, or code as usual."""

from __future__ import annotations

from dataclasses import dataclass, replace

from formalera.engine.ir.verdict import Verdict
from formalera.gate.messages import Refused
from formalera.gate.screen.linking import Linked, linked
from formalera.runtime.errors import UsageError
from formalera.targets.suites import documents
from formalera.targets.suites.definitions import Passing, SuiteDefinition
from formalera.targets.suites.solutions import solution_of


@dataclass(frozen=True, slots=True)
class SuiteAnswer:
    definition: SuiteDefinition
    passing: Passing
    code: str
    entry: str | None = None
    linked: Linked | None = None

    def reported(self, verdict: Verdict) -> Verdict:
        """With the lines of the solution's own files."""
        if self.linked:
            faults = tuple(replace(fault, location=self.linked.origin(fault.location)) for fault in verdict.faults)
            verdict = replace(verdict, faults=faults, location=self.linked.origin(verdict.location))
        return self.definition.qualified(verdict, self.passing)


def answer_to(definition: SuiteDefinition, answer: str) -> SuiteAnswer:
    """Raises Refused."""
    if not documents.is_object(answer):
        return SuiteAnswer(definition, definition.passing(None), answer)
    try:
        solution = solution_of(documents.parsed(answer))
    except UsageError as error:
        raise Refused(f"the solution cannot be used: {error}") from None
    joined = linked(solution.files, solution.file, solution.function)
    return SuiteAnswer(definition, definition.passing(solution), joined.text, solution.function, joined)
