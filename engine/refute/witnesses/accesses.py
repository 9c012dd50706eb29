"""Looks for an unsafe statement or a race in a replay."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from formalera.domains.core.primitives import Primitive
from formalera.engine.checks.compiled.threads import CompiledRace, EarlyLoad, Pair, WarpCollision
from formalera.engine.checks.symptoms import Collision, UnsafeStatement
from formalera.engine.interpret.events import EXCHANGE, program_at
from formalera.engine.ir.compiler import Build
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.verdict import Code
from formalera.engine.refute import replay
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import first_of


def unsafe_statement(symptom: UnsafeStatement, call: ConcreteCall) -> SeenFault | None:
    stage, site, code = symptom.stage, symptom.site, symptom.code
    kind = "undefined" if code in (Code.UNDEFINED_VALUE, Code.DIVISION_BY_ZERO) else code.value
    if site.statement is None:
        return None
    run = call.replay().run(stage, program_at(call.point))
    here = [v for v in run.violations if v.statement is site.statement]
    found = next((v for v in here if v.kind == kind), None)
    if found and code is Code.NEGATIVE_DIVISION:  # Truncating is well defined: it is a fault once it goes astray.
        stray = next((v for v in run.violations if v.kind == "out-of-bounds"), None)
        return SeenFault(f"{found.detail}; {stray.detail}", found.origin) if stray else None
    return SeenFault(found.detail, found.origin) if found else None


def _overwrites(access: replay.ConcreteAccess) -> bool:
    op = access.op
    return op.primitive is Primitive.STORE or (op.primitive is Primitive.ATOMIC and op.attribute.kind == EXCHANGE)


def _clash(a: replay.ConcreteAccess, b: replay.ConcreteAccess, *, other_lanes: bool) -> int | None:
    """An offset that both touch, unless they only store equal values there."""
    touched = [np.flatnonzero(access.active) for access in (a, b)]
    offsets = [access.offsets.ravel()[lanes] for access, lanes in zip((a, b), touched, strict=True)]
    for offset in np.intersect1d(offsets[0], offsets[1])[:16]:
        for i, j in product(*(lanes[at == offset][:16] for lanes, at in zip(touched, offsets, strict=True))):
            if other_lanes and i == j and a.offsets.shape == b.offsets.shape:
                continue
            if a.op.primitive is b.op.primitive and _overwrites(a) and _overwrites(b):
                assert a.values is not None and b.values is not None
                unknown = any(x.unknown is not None and x.unknown.flat[k] for x, k in ((a, i), (b, j)))
                if unknown or np.isclose(a.values.flat[i], b.values.flat[j], rtol=1e-6, atol=0, equal_nan=True):
                    continue
            return int(offset)
    return None


def _rewrites(
    run: replay.ProgramRecord, read: replay.ConcreteAccess, write: replay.ConcreteAccess, offset: int
) -> bool:
    """Whether the reader has itself stored, before it reads, what the other program stores."""

    def stored(access: replay.ConcreteAccess) -> Any:
        is_store = access.op.primitive is Primitive.STORE and access.values is not None and access.buffer == read.buffer
        return np.asarray(access.values)[access.active & (access.offsets == offset)] if is_store else np.empty(0)

    own = np.concatenate([np.empty(0), *(stored(access) for access in run.accesses[: read.order])])
    theirs = stored(write)
    return read.op.primitive is Primitive.LOAD and bool(
        own.size and theirs.size and np.allclose(theirs, own[-1], 1e-6, 0)
    )


def collision(symptom: Collision, call: ConcreteCall) -> SeenFault | None:
    stage, first, second, between_programs = symptom.stage, symptom.first, symptom.second, symptom.between_programs
    run, one = call.replay().run, program_at(call.point)
    other = program_at(call.point, twin=True) if between_programs else one
    ours = [a for a in run(stage, other).accesses if a.op is first.statement]
    theirs = [a for a in run(stage, one).accesses if a.op is second.statement]
    for a, b in product(ours[:64], theirs[:64]):
        if not between_programs:
            early, late = sorted((a, b), key=lambda access: access.order)
            waits = symptom.may_wait and early.op.primitive is Primitive.LOAD and late is not early
            if a.barriers != b.barriers or waits:
                continue
        if (between_programs and one == other) or (offset := _clash(a, b, other_lanes=not between_programs)) is None:
            continue
        if between_programs and any(_rewrites(run(stage, p), r, w, offset) for p, r, w in ((other, a, b), (one, b, a))):
            continue
        who = (f"program {other}", f"program {one}") if between_programs else (f"a lane of program {one}", "another")
        verbs = _verb(a), _verb(b)
        lines = first.location.line, second.location.line
        return SeenFault(
            f"{who[0]} {verbs[0]} offset {offset} on line {lines[0]}, and {who[1]} {verbs[1]} it on line {lines[1]}"
        )
    return None


def _verb(access: replay.ConcreteAccess) -> str:
    return "reads" if access.op.primitive is Primitive.LOAD else "writes"


def _in_order(pair: Pair, call: ConcreteCall) -> Iterator[tuple[replay.ConcreteAccess, replay.ConcreteAccess]]:
    """The runs of two statements in the call's program, in that order."""
    accesses = call.replay().run(pair.stage, program_at(call.point)).accesses
    ours, theirs = ([a for a in accesses if a.op is x.site.statement][:64] for x in (pair.first, pair.second))
    return ((a, b) for a, b in product(ours, theirs) if a.order < b.order)


def _risky_build(race: CompiledRace, call: ConcreteCall) -> Build | None:
    try:
        build = race.unit.build(call.point)
    except Unsupported:
        return None
    return build if race.is_risky(build) else None


def warp_collision(race: WarpCollision, call: ConcreteCall) -> SeenFault | None:
    if not ((build := _risky_build(race, call)) and (warps := race.warps(build))):
        return None
    (ours, theirs), first, second = warps, race.pair.first.site, race.pair.second.site
    for a, b in _in_order(race.pair, call):
        meeting = a.active & b.active & (a.offsets == b.offsets) & (ours != theirs)
        if _overwrites(a) and _overwrites(b):
            assert a.values is not None and b.values is not None and a.unknown is not None
            meeting &= ~(a.unknown | b.unknown | np.isclose(a.values, b.values, rtol=1e-6, atol=0, equal_nan=True))
        if a.barriers == b.barriers and (lane := first_of(meeting)) is not None:
            return SeenFault(
                f"warp {ours[lane]} of program {program_at(call.point)} {_verb(a)} offset {a.offsets[lane]} on line "
                f"{first.location.line}, and warp {theirs[lane]} {_verb(b)} it on line {second.location.line}"
            )
    return None


def early_load(race: EarlyLoad, call: ConcreteCall) -> SeenFault | None:
    """The load of each iteration is started at the end of the one that is `ahead` before it."""
    if not ((build := _risky_build(race, call)) and (ahead := race.trips_ahead(build))):
        return None
    store, load = race.pair.first.site, race.pair.second.site
    pairs = list(_in_order(race.pair, call))
    for a, b in pairs:
        trips = sum(other.order < b.order for own, other in pairs if own is a) + (load.order < store.order)
        if trips < ahead and (offset := _clash(a, b, other_lanes=False)) is not None:
            return SeenFault(
                f"program {program_at(call.point)} writes offset {offset} on line {store.location.line}, "
                f"after the pipeliner has started to read it for line {load.location.line}"
            )
    return None
