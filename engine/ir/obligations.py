"""What a check is, and what it may yield."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Generic, TypeVar

from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp, reals
from formalera.domains.terms.core import subterms
from formalera.engine.ir.verdict import Code, FloatBound, Remark

S = TypeVar("S")


@dataclass(frozen=True, slots=True)
class Undecided:
    """A reason for UNKNOWN."""

    reason: str
    location: Location | None
    code: Code | None = None


class Symptom:
    """A record of what a replay has to observe. `refute` has a function for each subclass."""


@dataclass(frozen=True, slots=True, eq=False)
class Obligation:
    """A property that was not proved. With a replayed witness it is a fault; without one, the verdict is UNKNOWN."""

    code: Code
    message: str
    location: Location | None
    condition: Term  # Covers every point at which the property fails.
    symptom: Symptom | None  # None if no replay can show it.
    why_open: Undecided | None = None  # If there is more to say than that it was not reproduced.
    about_values: bool = False  # Then the property may hold at points of the condition too.
    thresholds: tuple[float, ...] = ()  # Input values worth trying,
    hint: Mapping[Term, Fraction] = field(default_factory=dict)  # and values of single reads.
    indices: tuple[Term, ...] = ()  # Of the output's element, if it is about one.
    steps: int | None = None  # How many steps of the Plan to replay, if not all.
    notes: tuple[str, ...] = ()  # For the report, if it is confirmed.
    # Tells apart faults with one code on one statement, as by the tensor. Baselines hold it, so it is never reworded.
    subject: str = ""

    @property
    def key(self) -> tuple[Code, str, Location | None]:
        """The same in every region and config."""
        return self.code, self.message, self.location

    @property
    def undecided(self) -> Undecided:
        plain = Undecided(f"could neither rule out nor reproduce: {self.message}", self.location)
        return replace(self.why_open or plain, code=self.code)


CheckResult = Obligation | Undecided | Remark | FloatBound | str  # A string is an assumption, which a pass lists.


@dataclass(frozen=True, slots=True, eq=False)
class Check(Generic[S]):
    """`function(subject)` yields what it could not prove, and what it has to say."""

    name: str
    function: Callable[[S], Iterable[Any] | None]

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip() and callable(self.function)):
            raise TypeError('a Check takes a name and a function, as in Check("stores", check_stores)')


def unmodelled_in(term: Term) -> Undecided | None:
    """Where precision was lost, if the term depends on a value that is not modelled."""
    causes = (t.data for t in subterms(term, TermOp.UNKNOWN))
    return next(
        (Undecided(c.reason, c.location) for c in causes if c.kind in (reals.UNMODELLED, reals.UNTRACKED)), None
    )


def unless_impossible(
    facts: Facts, bad: Term, code: Code, message: str, location: Location | None, symptom: Symptom, subject: str = ""
) -> Iterator[Obligation]:
    if not facts.assume(bad).is_empty():
        yield Obligation(code, message, location, facts.condition & bad, symptom, unmodelled_in(bad), subject=subject)
