"""The order of two accesses within one program, where only the compiled code can tell.

A lane is not a thread: each access spreads its lanes over the threads in a layout of its own, and the pipeliner
starts the loads of a loop some iterations early.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from formalera.domains.core.primitives import Op, Primitive
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, all_of, any_of, equal
from formalera.engine.checks.suspicion import Suspicion, Undecided
from formalera.engine.interpret.events import MemoryAccess, primed, shared_loops
from formalera.engine.ir.compiler import Build, Instruction, Unit
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.verdict import Code
from formalera.engine.refute.witnesses import confirm
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault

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
        return self.first if _op(self.second).primitive is Primitive.LOAD else self.second


def _op(access: MemoryAccess) -> Op:
    assert isinstance(access.site.statement, Op)
    return access.site.statement


def _places(build: Build, access: MemoryAccess) -> list[int]:
    """Of every instruction that may be this access."""
    op = _op(access)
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


def _suspicions(
    facts: Facts,
    pair: Pair,
    code: Code,
    message: str,
    is_safe: Callable[[Build], bool],
    shows: Callable[[Build, ConcreteCall], SeenFault | None],
) -> Iterator[Suspicion]:
    location = pair.write.site.location
    doubt = Undecided(
        f"could neither rule out nor reproduce: {message}; `tl.debug_barrier()` would order them", location
    )

    def witness(unit: Unit, scene: ConcreteCall) -> SeenFault | None:
        try:
            build = unit.build(scene.point)
        except Unsupported:
            return None
        return None if build.problem or is_safe(build) else shows(build, scene)

    for unit in pair.units:
        builds = ((case, unit.build(point)) for case, point in unit.every_case(facts))
        # One that does not run is reported as such, or is passed over by the tuner.
        unsafe = [case & pair.meeting for case, build in builds if not (build.problem or is_safe(build))]
        if possible := [case for case in unsafe if not facts.assume(case).is_empty()]:
            where = facts.condition & any_of(possible)
            yield Suspicion(code, message, location, where, partial(witness, unit), doubt, compiled=True)


def check_same_lane(facts: Facts, pair: Pair, *, spreads: bool, moves: bool) -> Iterator[Suspicion]:
    """A thread uses its own copy of a loaded lane, though another stores that lane, if the value `spreads`.

    If it `moves`, an exchange between threads may take the lane from any copy.
    """
    first, second, shape = pair.first, pair.second, pair.first.shape
    loops = shared_loops(first.site, second.site)
    one_trip = all_of(equal(primed(counter), counter) for counter in second.site.counters[:loops])
    in_one_trip = facts.assume(pair.meeting & ~one_trip).is_empty()

    def is_safe(build: Build) -> bool:
        layout, *others = _layouts(build, first) | _layouts(build, second)
        uses_copies = spreads or (moves and any(i.kind in ("sync", "exchange") for i in build.code))
        if layout and not others and not (uses_copies and _has_copies(layout, shape)):
            return True
        return in_one_trip and _is_synchronised(build, pair)

    def shows(build: Build, scene: ConcreteCall) -> SeenFault | None:
        (ours, *more), (theirs, *others) = _layouts(build, first), _layouts(build, second)
        if more or others or not (ours and theirs):
            return None
        places = _places(build, first) + _places(build, second)
        if any(i.kind in ("sync", "exchange") for i in build.code[min(places) : max(places)]) or not in_one_trip:
            return None
        return confirm.race_of_warps(
            pair.stage, first.site, second.site, _warps(ours, shape), _warps(theirs, shape), scene
        )

    return _suspicions(facts, pair, Code.RACE_BETWEEN_WARPS, f"warps race on {pair.write.name}", is_safe, shows)


def check_prefetch(facts: Facts, pair: Pair) -> Iterator[Suspicion]:
    """`second` is a load that should see `first`, in a loop that may be pipelined."""

    def is_safe(build: Build) -> bool:
        loads = _instructions(build, pair.second)
        return len({i.regions for i in loads}) == 1 and all(i.kind == "load" for i in loads)

    def shows(build: Build, scene: ConcreteCall) -> SeenFault | None:
        loads = _instructions(build, pair.second)
        if not loads or any(i.kind != "prefetch" for i in loads):
            return None
        depth = max(len(i.regions) for i in loads)
        ahead = sum(len(i.regions) < depth for i in loads)  # One is started before the loop for each trip.
        return confirm.early_load(pair.stage, pair.first.site, pair.second.site, ahead, scene)

    message = f"a pipelined load of {pair.second.name} runs before the store that it should see"
    return _suspicions(facts, pair, Code.RACE_WITH_PREFETCH, message, is_safe, shows)
