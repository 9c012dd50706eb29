"""What running one program leaves behind."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from formalera.domains.core.primitives import Location, Op, Statement, pointee_of
from formalera.engine.refute.replay.tiles import Array

Pid = tuple[int, int, int]
ViolationKind = Literal["out-of-bounds", "overflow", "undefined", "negative-division", "false-promise", "bad-step"]


class Inconclusive(Exception):
    """The replay can say nothing either way."""

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.location = location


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

    LANES_PER_OPERATION = 4096  # About as slow as dispatching one operation.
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
            raise Inconclusive("the replay needs too many operations", location)

    def keep(self, lanes: int, location: Location) -> None:
        self._room -= lanes
        if self._room < 0:
            raise Inconclusive("the replay touches too much memory", location)
