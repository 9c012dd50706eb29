"""From an answer to the program that a sandbox may run."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass

from formalera.gate.screen import answers, examples
from formalera.gate.screen.additions import without_additions
from formalera.gate.screen.counters import counters
from formalera.gate.screen.entries import WantedEntry
from formalera.gate.screen.forms import Effects, Unset
from formalera.gate.screen.names import surveyed
from formalera.gate.screen.source import RolloutSource
from formalera.gate.screen.trimming import lasting, trimmed


@dataclass(frozen=True, slots=True)
class RolloutProgram:
    source: RolloutSource
    entry: str
    effects: Effects
    counters: frozenset[str]
    exposed: Mapping[str, bool]  # The globals that dropped tests could reach, and whether only to look into them.
    missing: Mapping[str, int]  # As in a Survey.

    @property
    def assumptions(self) -> tuple[str, ...]:
        names = {name for name, _ in self.effects.reads.values()} - self.effects.written
        return tuple(f"the environment variable {name} is not set" for name in sorted(names))

    def text(self) -> str:
        """As it was proved, so it reads no environment variable. This uses the tree up."""
        return (
            ast.unparse(Unset(self.effects).visit(self.source.tree) if self.effects.reads else self.source.tree) + "\n"
        )


def program_of(answer: str, wanted: WantedEntry) -> RolloutProgram:
    """Raises Refused."""
    source, entry = trimmed(without_additions(answers.read(answer, wanted)), wanted)
    survey, body = surveyed(source), source.tree.body
    survey.check(sparing_tools=True)
    if tests := examples.tests_in(body, lasting(body, entry), survey.with_tools):
        rest = ast.Module([statement for statement in body if statement not in tests], [])
        exposed = examples.exposed(tests, body, survey.risks, counters(rest))
        if exposed is not None:
            source, _ = trimmed(RolloutSource(source.text, rest), WantedEntry(entry, wanted.arguments))
            surveyed(source).check()
            # What the tests set stays set.
            return RolloutProgram(source, entry, survey.effects, counters(source.tree), exposed, survey.missing)
    survey.check()
    return RolloutProgram(source, entry, survey.effects, counters(source.tree), {}, survey.missing)
