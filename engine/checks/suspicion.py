"""A property that was not proved. With a replayed witness it is a fault; without one, the verdict is UNKNOWN."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp, reals
from formalera.domains.terms.core import subterms
from formalera.engine.ir.verdict import Code, Kind
from formalera.engine.refute.replay import PATTERNS, Pattern
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault


@dataclass(frozen=True, slots=True)
class Undecided:
    reason: str
    location: Location | None


@dataclass(frozen=True, slots=True, eq=False)
class Suspicion:
    code: Code
    message: str
    location: Location | None
    condition: Term  # Covers every point at which the property fails.
    confirm: Callable[[ConcreteCall], SeenFault | None]  # Looks for the fault in a concrete run.
    doubt: Undecided  # What to report if no run shows it.
    about_values: bool = False  # Then it may hold at points of the condition too.
    thresholds: tuple[float, ...] = ()  # Input values worth trying,
    hint: Mapping[Term, Fraction] = field(default_factory=dict)  # and values of single reads.
    notes: tuple[str, ...] = ()  # For the report, if it is confirmed.
    patterns: tuple[Pattern, ...] = PATTERNS  # The kinds of input to try.
    indices: tuple[Term, ...] = ()  # Of the output's element, if it is about one.
    locate: Callable[[ConcreteCall, SeenFault], Location | None] | None = None  # Finds a better suspect, on a witness.
    compiled: bool = False  # The compiler showed it, which says nothing of the sizes that were not compiled.

    @property
    def kind(self) -> Kind:
        return self.code.kind

    @property
    def key(self) -> tuple[Code, str, Location | None]:
        return self.code, self.message, self.location


def unmodelled_in(*terms: Term) -> Undecided | None:
    """Where precision was lost, if these terms depend on a value that is not modelled."""
    causes = (t.data for term in terms for t in subterms(term, TermOp.UNKNOWN))
    return next(
        (Undecided(c.reason, c.location) for c in causes if c.kind in (reals.UNMODELLED, reals.UNTRACKED)), None
    )


def unless_impossible(
    facts: Facts,
    bad: Term,
    code: Code,
    message: str,
    location: Location | None,
    confirm: Callable[[ConcreteCall], SeenFault | None],
) -> Iterator[Suspicion]:
    if not facts.assume(bad).is_empty():
        doubt = unmodelled_in(bad) or Undecided(f"could neither rule out nor reproduce: {message}", location)
        yield Suspicion(code, message, location, facts.condition & bad, confirm, doubt)
