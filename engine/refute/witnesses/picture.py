"""Where the lanes of a witness's tile fall on the tensor, taken from the replay."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from formalera.domains.core.limits import LIMITS
from formalera.domains.values.symbolic import PROGRAMS
from formalera.engine.checks.symptoms import sites_of
from formalera.engine.interpret.events import primed, program_at
from formalera.engine.ir.obligations import Obligation
from formalera.engine.ir.verdict import Patch, Picture
from formalera.engine.refute import replay
from formalera.engine.refute.replay.layout import Layout, numbers
from formalera.engine.refute.replay.tiles import Array
from formalera.engine.refute.witnesses.calls import ConcreteCall


def programs_of(call: ConcreteCall) -> tuple[replay.Pid, ...]:
    """The program that shows the fault, then the one that it races with."""
    twins = (False, True) if any(primed(program) in call.point for program in PROGRAMS) else (False,)
    return tuple(dict.fromkeys(program_at(call.point, twin=twin) for twin in twins))


def picture(obligation: Obligation, call: ConcreteCall) -> Picture | None:
    """None unless some lanes of one access are to blame."""
    sites = sites_of(obligation.symptom)
    if obligation.code.kind not in ("UNSAFE", "RACE") or not sites:
        return None
    stages = enumerate(call.analysis.accesses)
    found = [(stage, a) for stage, accesses in stages for a in accesses if a.site.statement is sites[-1].statement]
    if not found or sites[-1].statement is None:
        return None
    (stage, access), programs, run = found[-1], programs_of(call), call.replay().run
    tensor = call.analysis.memory.buffers[access.buffer]
    layout = Layout.of(tensor, call.sizes)
    try:
        ours = [a for a in run(stage, programs[0]).accesses if a.op is sites[-1].statement]
        if obligation.code.kind == "RACE":
            theirs = [a for a in run(stage, programs[-1]).accesses if a.op is sites[0].statement]
            pairs = product(ours[: LIMITS.picture_executions], theirs[: LIMITS.picture_executions])
            marked = ((a, _shared(a, b)) for a, b in pairs)
        else:
            marked = ((a, a.active & ~layout.contains(a.offsets)) for a in ours)
        execution, bad = next((pair for pair in marked if pair[1].any()), (None, None))
    except replay.Inconclusive:
        return None
    if execution is None or bad is None:
        return None
    inner = tensor.order[-1] if tensor.sizes else None
    width, pitch = (1, 1) if inner is None else numbers((tensor.sizes[inner], tensor.extents[inner]), call.sizes)
    height = layout.count // width if width else 0
    rows, columns = _positions(execution.offsets, pitch if len(tensor.sizes) > 1 else 0)
    lanes = {"offending": bad, "active": execution.active & ~bad, "masked": ~execution.active}
    patches = [patch for state, flags in lanes.items() for patch in _patches(state, rows[flags], columns[flags])]
    counts = {state: int(np.sum(flags)) for state, flags in lanes.items()}
    return Picture(
        access.name,
        layout.sizes,
        (height, width),
        execution.offsets.shape,
        counts,
        tuple(patches[: LIMITS.picture_patches]),
    )


def _shared(ours: replay.ConcreteAccess, theirs: replay.ConcreteAccess) -> Array:
    """The lanes whose element another lane touches too."""
    offsets, counts = np.unique(theirs.offsets[theirs.active], return_counts=True)
    return np.asarray(ours.active & np.isin(ours.offsets, offsets[counts > (ours is theirs)]))


def _positions(offsets: Array, pitch: int) -> tuple[Array, Array]:
    """(row, column) with row * pitch + column == offset. A regular tile keeps its shape past the end of a row."""
    offsets = np.asarray(offsets, dtype=np.int64)
    if pitch <= 0:
        return np.zeros_like(offsets), offsets
    first = int(offsets.flat[0])
    axes = range(offsets.ndim)
    steps = [offsets[tuple(slice(None) if other == axis else slice(1) for other in axes)] - first for axis in axes]
    if np.any(first + sum(steps) != offsets) or offsets.min() < 0 <= first - offsets.size:  # Scattered, or wrapped.
        return offsets // pitch, offsets % pitch
    # Where rows have one element, every step is a whole number of rows; the last axis is then drawn across.
    down = [step // pitch for step in (steps if pitch > 1 else steps[:-1]) if not np.any(step % pitch)]
    rows = np.broadcast_to(first // pitch + sum(down), offsets.shape)
    return rows, offsets - rows * pitch


def _patches(state: str, rows: Array, columns: Array) -> Iterator[Patch]:
    """Rectangles that cover exactly these cells."""
    if not rows.size:
        return
    order = np.lexsort((columns, rows))
    rows, columns = rows[order], columns[order]
    cuts = np.flatnonzero((np.diff(rows) != 0) | (np.diff(columns) > 1)) + 1
    spans: dict[tuple[int, int], list[int]] = {}
    for start, stop in zip((0, *cuts), (*cuts, len(rows)), strict=True):
        spans.setdefault((int(columns[start]), int(columns[stop - 1])), []).append(int(rows[start]))
    for (left, right), found in spans.items():
        for top, bottom in _runs(found):
            yield Patch(state, top, left, bottom - top + 1, right - left + 1)


def _runs(values: Sequence[int]) -> Iterator[tuple[int, int]]:
    start = values[0]
    for value, following in zip(values, (*values[1:], None), strict=True):
        if following != value + 1:
            yield start, value
            start = following or 0
