"""Looks for one kind of fault in a concrete run. Only what these functions see is ever reported as FAILED."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from formalera.domains.core.primitives import Primitive
from formalera.domains.terms import ZERO, Term, TermOp
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.interpret.events import EXCHANGE, MemoryAccess, Site, program_at
from formalera.engine.ir.plan import KernelLaunch, View
from formalera.engine.refute import replay
from formalera.engine.refute.replay import Arithmetic
from formalera.engine.refute.replay.tiles import Array
from formalera.engine.refute.witnesses import search_hints
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import Element, Mesh, first_of

_NOISE = 1e-11  # For inputs of size 1.
_MARGIN = 16  # A gap must be this many times the spread between readings.
_NUDGED = Arithmetic(literals="nudged")
_OTHER_READINGS = (Arithmetic(literals="rounded"), _NUDGED)


def observed(condition: Term, text: str, terms: Sequence[Term], scene: ConcreteCall) -> SeenFault | None:
    """A fault of the host code, which the sizes alone decide."""
    values = ", ".join(str(evaluate(term, scene.sizes)) for term in terms)
    return SeenFault(f"{text} ({values})" if terms else text) if evaluate(condition, scene.sizes) else None


def violation(stage: int, site: Site, kind: str, scene: ConcreteCall) -> SeenFault | None:
    if site.statement is None:
        return None
    run = scene.replay().run(stage, program_at(scene.point))
    here = [v for v in run.violations if v.statement is site.statement]
    found = next((v for v in here if v.kind == kind), None)
    if found and kind == "negative-division":  # Truncating is well defined: it is a fault once it goes astray.
        stray = next((v for v in run.violations if v.kind == "out-of-bounds"), None)
        return SeenFault(f"{found.detail}; {stray.detail}", found.origin) if stray else None
    return SeenFault(found.detail, found.origin) if found else None


def changed_input(write: MemoryAccess, scene: ConcreteCall) -> SeenFault | None:
    tensor = scene.setting.buffers[write.buffer]
    element = [
        np.array([evaluate(c, dict.fromkeys(c.free, 0) | {**scene.point}, scene.inputs.read)])
        for c in write.coordinates
    ]
    view = View(tensor.name, ZERO, tensor.sizes, tensor.strides)
    cells, before = scene.replay().read(view, element), scene.inputs.read(tensor.name, element)
    if np.any(cells.undefined | cells.unmodelled) or np.allclose(cells.values, before, rtol=1e-6, atol=0):
        return None
    at = ", ".join(str(index[0]) for index in element)
    return SeenFault(f"{tensor.name}[{at}] was {np.ravel(before)[0]:.6g} and is now {cells.values.flat[0]:.6g}")


def _overwrites(access: replay.ConcreteAccess) -> bool:
    op = access.op
    return op.primitive is Primitive.STORE or (op.primitive is Primitive.ATOMIC and op.attribute[1] == EXCHANGE)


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


def race(
    stage: int, first: Site, second: Site, between_programs: bool, may_wait: bool, scene: ConcreteCall
) -> SeenFault | None:
    """`may_wait`: whether a store may have to wait for a load before it, which a replay cannot see."""
    run, one = scene.replay().run, program_at(scene.point)
    other = program_at(scene.point, twin=True) if between_programs else one
    ours = [a for a in run(stage, other).accesses if a.op is first.statement]
    theirs = [a for a in run(stage, one).accesses if a.op is second.statement]
    for a, b in product(ours[:64], theirs[:64]):
        if not between_programs:
            early, late = sorted((a, b), key=lambda access: access.order)
            if a.barriers != b.barriers or (may_wait and early.op.primitive is Primitive.LOAD and late is not early):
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


def _in_order(
    stage: int, first: Site, second: Site, scene: ConcreteCall
) -> Iterator[tuple[replay.ConcreteAccess, replay.ConcreteAccess]]:
    """The runs of two statements in the scene's program, in that order."""
    accesses = scene.replay().run(stage, program_at(scene.point)).accesses
    ours, theirs = ([a for a in accesses if a.op is site.statement][:64] for site in (first, second))
    return ((a, b) for a, b in product(ours, theirs) if a.order < b.order)


def race_of_warps(
    stage: int, first: Site, second: Site, ours: Array, theirs: Array, scene: ConcreteCall
) -> SeenFault | None:
    """`ours` and `theirs` give the warp that runs each lane of the two."""
    for a, b in _in_order(stage, first, second, scene):
        meeting = a.active & b.active & (a.offsets == b.offsets) & (ours != theirs)
        if _overwrites(a) and _overwrites(b):
            assert a.values is not None and b.values is not None and a.unknown is not None
            meeting &= ~(a.unknown | b.unknown | np.isclose(a.values, b.values, rtol=1e-6, atol=0, equal_nan=True))
        if a.barriers == b.barriers and (lane := first_of(meeting)) is not None:
            return SeenFault(
                f"warp {ours[lane]} of program {program_at(scene.point)} {_verb(a)} offset {a.offsets[lane]} on line "
                f"{first.location.line}, and warp {theirs[lane]} {_verb(b)} it on line {second.location.line}"
            )
    return None


def early_load(stage: int, store: Site, load: Site, ahead: int, scene: ConcreteCall) -> SeenFault | None:
    """The load of each iteration is started at the end of the one that is `ahead` before it."""
    pairs = list(_in_order(stage, store, load, scene))
    for a, b in pairs:
        trips = sum(other.order < b.order for own, other in pairs if own is a) + (load.order < store.order)
        if trips < ahead and (offset := _clash(a, b, other_lanes=False)) is not None:
            return SeenFault(
                f"program {program_at(scene.point)} writes offset {offset} on line {store.location.line}, "
                f"after the pipeliner has started to read it for line {load.location.line}"
            )
    return None


def undefined_output(element: Element, unwritten: bool, scene: ConcreteCall) -> SeenFault | None:
    mesh = element.sample(scene)
    cells = scene.replay().read(element.view, mesh)
    position = first_of(cells.unwritten if unwritten else cells.undefined & ~cells.unwritten)
    if position is None:
        return None
    if unwritten:
        return SeenFault(f"{element.label(mesh, position)} is never written")
    origin = cells.origin(position)
    return SeenFault(f"{element.label(mesh, position)} comes from {origin.cause}", origin.location) if origin else None


def spoilt_by_trials(element: Element, stage: int, scene: ConcreteCall) -> SeenFault | None:
    """Runs a tuned launch twice, as the least that the tuner does, and compares with running it once."""
    setting, mesh = scene.setting, element.sample(scene)
    twice = replace(
        setting,
        stages=(*setting.stages[: stage + 1], *setting.stages[stage:]),
        accesses=(*setting.accesses[: stage + 1], *setting.accesses[stage:]),
    )
    launch = setting.stages[stage].step
    if not isinstance(launch, KernelLaunch) or launch.zeroed or launch.restored:
        return None
    once, tuned = (s.replay().read(element.view, mesh) for s in (scene, replace(scene, setting=twice, _writers={})))
    proper = ~(once.undefined | once.unmodelled | tuned.undefined | tuned.unmodelled)
    position = first_of(proper & ~np.isclose(once.values, tuned.values, rtol=1e-6, atol=0, equal_nan=True))
    if position is None:
        return None
    values = f"{once.values[position]:.6g} after one run, {tuned.values[position]:.6g} after a trial and a run"
    return SeenFault(f"{element.label(mesh, position)}: {values}")


def wrong_value(element: Element, formula: Term, scene: ConcreteCall) -> SeenFault | None:
    return _differs(element, formula, scene, element.sample(scene))


def _differs(element: Element, formula: Term, scene: ConcreteCall, mesh: Mesh) -> SeenFault | None:
    cells = scene.replay().read(element.view, mesh)
    spec = partial(element.expected, formula, scene, mesh)
    with np.errstate(all="ignore"):
        ours, theirs = cells.values.astype(np.float64), spec(np.float64)
        comparable = ~(cells.undefined | cells.unmodelled) & np.isfinite(theirs)
        gap = np.abs(ours - theirs)
        wrong = comparable & ~(gap <= 1e-9 * np.maximum(np.abs(ours), np.abs(theirs))) | (comparable & np.isinf(ours))
        # Below this, a cancellation may have lost the value in every precision alike.
        wrong &= ~(gap < _NOISE * max(1.0, abs(scene.pattern.scale) * max(map(abs, scene.pattern.factors))))
        if (position := first_of(wrong)) is None:
            return None
        # One element is cheaper to run again, and most often is enough.
        alone = np.ix_(*([i] for i in element.at(mesh, position)))
        if math.prod(wrong.shape[:-1] or wrong.shape) > 1 and (seen := _differs(element, formula, scene, alone)):
            return seen
        # What changes with the reading of a literal or with the precision of the replay is not evidence.
        evident = scene.brief and np.all(gap > 1e-5 * np.abs(theirs))
        spread = 0 if evident else np.abs(spec(np.longdouble) - theirs)
        if not evident and TermOp.LITERAL in formula.ops:
            spread = spread + np.abs(element.expected(_NUDGED.with_literals(formula), scene, mesh) - theirs)
        literals = _OTHER_READINGS if not evident and search_hints.has_inexact_literals(scene.setting) else ()
        for arithmetic in () if evident else (*literals, Arithmetic(extended=True)):
            again = scene.replay(arithmetic).read(element.view, mesh).values
            wrong &= np.isfinite(again) == np.isfinite(ours)
            spread = spread + np.abs(again - ours)
        position = first_of(wrong & np.where(np.isfinite(ours), gap > _MARGIN * spread, _is_moderate(scene)))
    if position is None:
        return None
    digits = 6 if not gap[position] < 1e-4 * abs(theirs[position]) else 12
    text = f"kernel {ours[position]:.{digits}g}, spec {theirs[position]:.{digits}g}"
    relative = float(gap[position]) / (abs(float(theirs[position])) or 1.0)
    return SeenFault(
        f"{element.label(mesh, position)}: {text}", cells.writer(position), element.at(mesh, position), relative
    )


def _is_moderate(scene: ConcreteCall) -> bool:
    """Whether an infinity or a NaN in a replay is the kernel's own, and not `exp` leaving the range of floats."""
    pattern = scene.pattern
    small = pattern.shape != "heavy-tailed" and all(abs(pattern.scale * factor) <= 10 for factor in pattern.factors)
    return small or not search_hints.exponentiates(scene.setting)
