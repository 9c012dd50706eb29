"""One way through code that branches on data, or on the counter of a loop.

No example can answer such a test, since it may go either way at the same sizes. So the code runs once for each answer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, Term, TermOp, all_of
from formalera.frontends.standins.base.recording import here


class DataPath:
    def __init__(self, facts: Facts, given: Sequence[Term] = ()) -> None:
        self.tests, self._given = list(given), len(given)  # Each holds on this path.
        self.facts = facts.assume(self.condition)
        self.line: Location | None = None  # Of the last test that could go either way.

    @property
    def condition(self) -> Term:
        return all_of(self.tests)

    def decide(self, test: Term) -> bool | None:
        if test in self.tests or ~test in self.tests:
            return test in self.tests
        return self.facts.decide(self.facts.simplify(test))

    def take(self, test: Term, region: Term = TRUE) -> bool:
        """An equation that may fail does so first, which makes the first path the most general.

        The `region` is what has been relied on of the sizes.
        """
        outcome = self.decide(test)
        self.line = here() if outcome is None or test in self.tests or ~test in self.tests else self.line
        if outcome is None and region is not TRUE and not (there := self.facts.assume(region)).is_empty():
            outcome = there.decide(there.simplify(test))
        if outcome is None:
            outcome = test.op is not TermOp.ZERO
            self.tests.append(test if outcome else ~test)
            self.facts = self.facts.assume(self.tests[-1])
        return outcome

    def others(self) -> Iterator[tuple[Term, ...]]:
        """With this path, they partition the points at which its given tests hold."""
        return ((*self.tests[:n], ~self.tests[n]) for n in range(self._given, len(self.tests)))
