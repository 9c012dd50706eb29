"""The order of two accesses within one program, where only the compiled code can tell.

A lane is not a thread: each access spreads its lanes over the threads in a layout of its own, and the pipeliner
starts the loads of a loop some iterations early.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from formalera.domains.core.primitives import Op, Primitive
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, all_of, any_of, equal
from formalera.engine.interpret.events import MemoryAccess, primed, shared_loops
from formalera.engine.ir.compiler import Build, Instruction, Unit
from formalera.engine.ir.obligations import Obligation, Symptom, Undecided
from formalera.engine.ir.verdict import Code

_KINDS = {Primitive.LOAD: ("load", "prefetch"), Primitive.STORE: ("store",), Primitive.ATOMIC: ("atomic",)}
_Layout = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, slots=True)
class Pair:
    """Two accesses of one program to one element, in the order of the source's meaning."""

    stage: int
    first: MemoryAccess
    second: MemoryAccess
    meeting: Term  # With `first` as the twin.
    units: Sequence[Unit]  # The configs that run this program.

    @property
    def write(self) -> MemoryAccess:
        return self.first if op_of(self.second).primitive is Primitive.LOAD else self.second


def op_of(access: MemoryAccess) -> Op:
    assert isinstance(access.site.statement, Op)
    return access.site.statement


def _places(build: Build, access: MemoryAccess) -> list[int]:
    """Of every instruction that may be this access."""
    op = op_of(access)
    return [
        place
        for place, i in enumerate(build.code)
        if i.kind in _KINDS[op.primitive] and (i.file, i.line) == (op.location.file, op.location.line)
    ]


def _instructions(build: Build, access: MemoryAccess) -> list[Instruction]:
    return [build.code[place] for place in _places(build, access)]


def _layouts(build: Build, access: MemoryAccess) -> set[_Layout]:
    """The empty layout is one that is not known."""
    found = (i for i in _instructions(build, access) if i.shape == access.shape)
    return {i.layout if i.kind != "prefetch" else () for i in found} or {()}


def _has_copies(layout: _Layout, shape: tuple[int, ...]) -> bool:
    """Whether several threads hold one lane. Each then loads it, and one stores it."""
    return any(math.prod(counts) > size for *counts, size in zip(*layout[:3], shape, strict=True))


def _warps(layout: _Layout, shape: tuple[int, ...]) -> np.ndarray:
    """The first warp that holds each lane."""
    elements, threads, warps, order = layout
    number, lanes = np.zeros(shape, dtype=np.int64), np.indices(shape)
    for axis in reversed(order):
        number = number * warps[axis] + lanes[axis] // (elements[axis] * threads[axis]) % warps[axis]
    return number


def _is_synchronised(build: Build, pair: Pair) -> bool:
    """Whether the warps wait for each other at a place that every way from the one to the other passes."""
    firsts, seconds = _places(build, pair.first), _places(build, pair.second)
    if not (firsts and seconds):
        return False
    for sync in (i for i in build.code[max(firsts) : min(seconds)] if i.kind == "sync"):
        for places in firsts, seconds:
            if all(build.code[place].regions[: len(sync.regions)] == sync.regions for place in places):
                return True
    return False


@dataclass(frozen=True)
class CompiledRace(Symptom):
    """It shows only if the compiler, at the sizes of the call, leaves the pair unordered."""

    pair: Pair
    unit: Unit

    def is_safe(self, build: Build) -> bool:
        raise NotImplementedError

    def is_risky(self, build: Build) -> bool:
        """One that does not run is reported as such, or is passed over by the tuner."""
        return not (build.problem or self.is_safe(build))


@dataclass(frozen=True)
class WarpCollision(CompiledRace):
    """The two accesses give one lane to different warps."""

    spreads: bool  # A thread uses its own copy of a loaded lane, though another stores that lane.
    moves: bool  # An exchange between threads may take the lane from any copy.
    in_one_trip: bool

    def is_safe(self, build: Build) -> bool:
        layout, *others = _layouts(build, self.pair.first) | _layouts(build, self.pair.second)
        uses_copies = self.spreads or (self.moves and any(i.kind in ("sync", "exchange") for i in build.code))
        if layout and not others and not (uses_copies and _has_copies(layout, self.pair.first.shape)):
            return True
        return self.in_one_trip and _is_synchronised(build, self.pair)

    def warps(self, build: Build) -> tuple[np.ndarray, np.ndarray] | None:
        """The warp that runs each lane of the two, if that is known and nothing between them may order the warps."""
        first, second = self.pair.first, self.pair.second
        (ours, *more), (theirs, *others) = _layouts(build, first), _layouts(build, second)
        if more or others or not (ours and theirs and self.in_one_trip):
            return None
        places = _places(build, first) + _places(build, second)
        if any(i.kind in ("sync", "exchange") for i in build.code[min(places) : max(places)]):
            return None
        return _warps(ours, first.shape), _warps(theirs, first.shape)


@dataclass(frozen=True)
class EarlyLoad(CompiledRace):
    """The second is a load that should see the first, and the pipeliner starts it too soon."""

    def is_safe(self, build: Build) -> bool:
        loads = _instructions(build, self.pair.second)
        return len({i.regions for i in loads}) == 1 and all(i.kind == "load" for i in loads)

    def trips_ahead(self, build: Build) -> int | None:
        loads = _instructions(build, self.pair.second)
        if not loads or any(i.kind != "prefetch" for i in loads):
            return None
        depth = max(len(i.regions) for i in loads)
        return sum(len(i.regions) < depth for i in loads)  # One is started before the loop for each trip.


def _unless_ordered(facts: Facts, code: Code, message: str, tensor: str, race: CompiledRace) -> Iterator[Obligation]:
    pair, unit, location = race.pair, race.unit, race.pair.write.site.location
    risky = [case & pair.meeting for case, point in unit.every_case(facts) if race.is_risky(unit.build(point))]
    if possible := [case for case in risky if not facts.assume(case).is_empty()]:
        reason = f"could neither rule out nor reproduce: {message}; `tl.debug_barrier()` would order them"
        where = facts.condition & any_of(possible)
        yield Obligation(code, message, location, where, race, Undecided(reason, location), subject=tensor)


def check_same_lane(facts: Facts, pair: Pair, *, spreads: bool, moves: bool) -> Iterator[Obligation]:
    loops = shared_loops(pair.first.site, pair.second.site)
    one_trip = all_of(equal(primed(counter), counter) for counter in pair.second.site.counters[:loops])
    in_one_trip = facts.assume(pair.meeting & ~one_trip).is_empty()
    for unit in pair.units:
        race, name = WarpCollision(pair, unit, spreads, moves, in_one_trip), pair.write.name
        yield from _unless_ordered(facts, Code.RACE_BETWEEN_WARPS, f"warps race on {name}", name, race)


def check_prefetch(facts: Facts, pair: Pair) -> Iterator[Obligation]:
    message = f"a pipelined load of {pair.second.name} runs before the store that it should see"
    for unit in pair.units:
        yield from _unless_ordered(facts, Code.RACE_WITH_PREFETCH, message, pair.second.name, EarlyLoad(pair, unit))
