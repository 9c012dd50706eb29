"""What running one program leaves behind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from formalera.domains.core.primitives import Location, Op, Statement, pointee_of
from formalera.engine.refute.replay.tiles import Array

T = TypeVar("T")
_TOO_LONG = "the replay needs too many operations"
_TRIAL_ROUNDS, _HOPE = 3, 2  # Later rounds may be cheaper than the first, as those above a diagonal are.
Pid = tuple[int, int, int]
ViolationKind = Literal["out-of-bounds", "overflow", "undefined", "negative-division", "false-promise", "bad-step"]


class Inconclusive(Exception):
    """The replay can say nothing either way."""

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.location = location


class TooCostly(Inconclusive):
    """Other values in the inputs would most likely cost as much."""


@dataclass(frozen=True, slots=True, eq=False)
class ConcreteAccess:
    """One execution of a load, store or atomic. The arrays have one shape."""

    op: Op
    order: int  # How many accesses this program made before it.
    barriers: int  # And how many barriers it passed.
    offsets: Array
    active: Array  # The mask, less any lane whose address or mask is undefined.
    values: Array | None = None  # What a write was given.
    unknown: Array | None = None  # The lanes of `values` that are undefined or unmodelled.

    @property
    def buffer(self) -> str:
        return pointee_of(self.op).buffer


@dataclass(frozen=True, slots=True, eq=False)
class Violation:
    kind: ViolationKind
    statement: Statement
    lane: tuple[int, ...]  # The first that has it.
    detail: str
    origin: Location | None = None  # Where the overflow, undefined value or division came from.


@dataclass(frozen=True, slots=True, eq=False)
class ProgramRecord:
    accesses: tuple[ConcreteAccess, ...]
    violations: tuple[Violation, ...]  # In order; the first of each kind at each statement.
    stopped: Inconclusive | None = None  # Why it did not reach its end, after a violation.


class Budget:
    """Bounds the time and the memory of a replay, the same on every machine."""

    LANES_PER_OPERATION = 1 << 14  # About as slow as dispatching one operation.
    LANES_KEPT = 1 << 24

    def __init__(self, operations: int) -> None:
        self._lanes = operations * self.LANES_PER_OPERATION
        self._room, self._operations = self.LANES_KEPT, operations

    @property
    def spent(self) -> int:
        return self._operations - self._lanes // self.LANES_PER_OPERATION

    def spend(self, lanes: int, location: Location) -> None:
        self._lanes -= self.LANES_PER_OPERATION + lanes
        if self._lanes < 0:
            raise TooCostly(_TOO_LONG, location)

    def charge(self, lanes: int) -> None:
        """The next operation pays for these."""
        self._lanes -= lanes

    def paced(self, rounds: Sequence[T], location: Location) -> Iterator[T]:
        """Gives up early, if the rest would not fit even at the cost of the cheapest round so far."""
        least = self._lanes
        for done, item in enumerate(rounds):
            if done >= _TRIAL_ROUNDS and least * (len(rounds) - done) > _HOPE * self._lanes:
                raise TooCostly(_TOO_LONG, location)
            before = self._lanes
            yield item
            least = min(least, before - self._lanes)

    def keep(self, lanes: int, location: Location) -> None:
        self._room -= lanes
        if self._room < 0:
            raise TooCostly("the replay touches too much memory", location)
