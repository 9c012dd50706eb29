"""A whole Plan, replayed lazily: reading a cell runs only the programs that it depends on."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Block, Location, Primitive, ops_in, pointee_of
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.core import BINDERS
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.plan import Compute, KernelLaunch, View
from formalera.engine.ir.signature import Buffer
from formalera.engine.ir.stage import Stage
from formalera.engine.refute.replay.arithmetic import Arithmetic
from formalera.engine.refute.replay.batch import LANES, Batch, Diverged
from formalera.engine.refute.replay.compute import computed
from formalera.engine.refute.replay.inputs import Inputs
from formalera.engine.refute.replay.layout import Layout, numbers
from formalera.engine.refute.replay.program import LaunchState, Program, Watch
from formalera.engine.refute.replay.records import Budget, Inconclusive, Pid, ProgramRecord, TooCostly
from formalera.engine.refute.replay.tiles import Array, Flaw, Tile, tainted
from formalera.engine.refute.replay.trips import widest
from formalera.engine.refute.replay.writes import UNINITIALISED, CellRange, Write, overlay

# (stage, buffer, lo, hi): a superset of the programs that may write offsets lo..hi. None if too many.
Writers = Callable[[int, str, int, int], Iterable[Pid] | None]
Writer = Callable[[int, str, int], Iterable[Pid]]  # (stage, buffer, offset): guesses at a program that writes it.

SMALL_GRID = 8  # Running this many programs costs less than asking which are needed.
FEW_OFFSETS = 64  # These are asked about one by one.
# What an element costs, in lanes of a plain operation.
_LOOKING_UP, _MOVING, _VIEWING, _DRAWING, _OVERLAYING, _SORTING = 3, 5, 16, 20, 40, 150
_REPEATING = 4  # Times as many programs fit in a batch, if the rows of their products repeat.
WIDE_GAP = 1024  # Offsets further apart than this are asked about separately.


class Origin(NamedTuple):
    location: Location | None
    cause: str  # A noun phrase, such as "a division by zero".


@dataclass(frozen=True, slots=True, eq=False)
class _Ran:
    """What a batch left."""

    record: ProgramRecord
    writes: Mapping[str, Sequence[Write]]
    trips: int


class Cells:
    """Elements of a view. A position is an index into `values`, or into them flattened."""

    def __init__(self, held: CellRange, shape: tuple[int, ...], initialised: bool) -> None:
        self._tile = held.tile.moved(lambda part: part.reshape(shape))
        self._writers = np.empty(shape, dtype=object) if held.writers is None else held.writers.reshape(shape)
        self.values = self._tile.values
        self.unmodelled = self._tile.lanes(Flaw.UNMODELLED)
        self.undefined = self._tile.lanes(Flaw.UNDEFINED) & ~self.unmodelled
        # Allocated and never written, and so undefined too. An input is never unwritten.
        self.unwritten = np.zeros(shape, dtype=bool)
        if not initialised and self.undefined.any():
            self.unwritten = ~self._writers.astype(bool)

    def origin(self, position: int | tuple[int, ...]) -> Origin | None:
        """Why an element is unmodelled or undefined."""
        lane = self._lane(position)
        taint = self._tile.taint_at(lane, Flaw.UNMODELLED) or self._tile.taint_at(lane, Flaw.UNDEFINED)
        return Origin(taint.location, taint.cause) if taint else None

    def writer(self, position: int | tuple[int, ...]) -> Location | None:
        location: Location | None = self._writers[self._lane(position)]
        return location

    def _lane(self, position: int | tuple[int, ...]) -> tuple[int, ...]:
        return (
            position if isinstance(position, tuple) else tuple(map(int, np.unravel_index(position, self.values.shape)))
        )


class Replay:
    """Memory version k is what stage k sees. Without `writers`, a read runs the whole grid."""

    def __init__(
        self,
        buffers: Mapping[str, Buffer],
        stages: Sequence[Stage],
        inputs: Inputs,
        writers: Writers | None = None,
        arithmetic: Arithmetic = Arithmetic(),  # noqa: B008
        operations: int = LIMITS.replay_work,
        watch: Watch | None = None,
        writer: Writer = lambda *_: (),
    ) -> None:
        self._buffers, self._stages, self._inputs = buffers, stages, inputs
        self._writers, self._writer, self._arithmetic, self._watch = writers, writer, arithmetic, watch
        self.budget = Budget(operations)
        self._written = [_written_buffers(stage) for stage in stages]
        self._layouts: dict[str | View, Layout] = {}
        self._launches: dict[int, LaunchState] = {}
        self._candidates: dict[tuple[int, str, int, int], list[Pid]] = {}
        self._runs: dict[tuple[int, Pid], ProgramRecord] = {}
        self._batches: dict[tuple[int, Pid], _Ran] = {}
        self._stores: dict[tuple[int, str], list[Write]] = {}  # Of all the batches so far.

    def read(self, view: View, indices: Sequence[Array]) -> Cells:
        """Elements of `view` after the last stage. The indices broadcast together."""
        with np.errstate(all="ignore"):
            held, shape = self._view(len(self._stages), view, indices, None)
        return Cells(held, shape, view.buffer in self._inputs.tensors)

    def run(self, stage_index: int, pid: Pid) -> ProgramRecord:
        """Raises Inconclusive if the program cannot be finished, unless it has a violation by then."""
        if (stage_index, pid) not in self._runs:
            stage, grid = self._stages[stage_index], self.grid(stage_index)
            assert stage.program is not None
            if not self._in_grid(stage_index, pid):
                raise Inconclusive(f"program {pid} is outside the grid {grid}", stage.step.location)
            self._runs[stage_index, pid] = Program(self._launch(stage_index), pid).run(stage.program)
        return self._runs[stage_index, pid]

    def grid(self, stage_index: int) -> tuple[int, ...]:
        return self._launch(stage_index).grid

    @property
    def runs(self) -> Mapping[tuple[int, Pid], ProgramRecord]:
        """Every program that has run so far, by stage and id. One that ran for a read has its batch's record."""
        return {key: ran.record for key, ran in self._batches.items()} | self._runs

    @property
    def most_trips(self) -> int:
        """How often one program has made one access, in the reads so far."""
        return max((ran.trips for ran in self._batches.values()), default=0)

    @property
    def atomics(self) -> Mapping[str, Sequence[Array]]:
        """The offsets that they have updated, in the reads so far, by buffer."""
        found: dict[str, list[Array]] = {}
        for (_, buffer), writes in self._stores.items():
            found.setdefault(buffer, []).extend(write.offsets for write in writes if write.atomic)
        return {buffer: parts for buffer, parts in found.items() if parts}

    @property
    def spent(self) -> int:
        """In operations on a small tile."""
        return self.budget.spent

    def _layout(self, source: str | View) -> Layout:
        if source not in self._layouts:
            shaped = self._buffers[source] if isinstance(source, str) else source
            self._layouts[source] = Layout.of(shaped, self._inputs.sizes)
        return self._layouts[source]

    def _launch(self, index: int) -> LaunchState:
        if index not in self._launches:
            variant, sizes = self._stages[index].variant, self._inputs.sizes
            assert variant is not None

            @cache
            def scalar(term: Term) -> int | float:
                value: int | float = evaluate(term, sizes)
                return value

            replay = weakref.proxy(self)  # In a cycle, its arrays would wait for the collector.
            layout, memory = partial(Replay._layout, replay), partial(Replay._cells, replay, index)
            self._launches[index] = LaunchState(
                numbers(variant.grid, sizes), self._arithmetic, self.budget, scalar, layout, memory, self._watch
            )
        return self._launches[index]

    def _execute(self, index: int, pids: Sequence[Pid]) -> None:
        """In as few batches as their tiles and their paths allow."""
        stage, pids = self._stages[index], [pid for pid in pids if (index, pid) not in self._batches]
        assert stage.program is not None
        room = LANES * (_REPEATING if self._inputs.repeated and _has_products(stage.program) else 1)
        most = max(room // widest(stage.program), 1) if len(pids) > 1 else 1
        for start in self.budget.paced(range(0, len(pids), most), stage.step.location):
            waiting = [pids[start : start + most]]
            while waiting:
                batch = Batch(self._launch(index), group := waiting.pop())
                try:
                    record = batch.run(stage.program)
                except Diverged as split:
                    waiting += [[*compress(group, split.choices == choice)] for choice in np.unique(split.choices)]
                    continue
                ran = _Ran(record, batch.writes, max(batch.executions.values(), default=0))
                self._batches.update(((index, pid), ran) for pid in group)
                for buffer, writes in () if record.stopped else batch.writes.items():
                    self._stores.setdefault((index, buffer), []).extend(writes)

    def _in_grid(self, index: int, pid: Pid) -> bool:
        return all(0 <= p < size for p, size in zip(pid, self.grid(index), strict=True))

    def _view(
        self, version: int, view: View, indices: Sequence[Array], reader: Location | None
    ) -> tuple[CellRange, tuple[int, ...]]:
        """An index outside the view gives an undefined cell: a formula reads there in an arm that it drops."""
        layout = self._layout(view)
        offsets = layout.offsets(indices)
        inside = np.asarray(self._layout(view.buffer).contains(offsets))
        for index, size in zip(indices, layout.sizes, strict=True):
            inside = inside & (index >= 0) & (index < size)
        inside = np.ravel(inside)
        if inside.any():
            held = self._cells(version, view.buffer, offsets.ravel()[inside], reader)
        else:
            held = CellRange(Tile(np.zeros(1, self._arithmetic.storage(self._buffers[view.buffer].dtype))))
        if not (inside.size and inside.all()):
            held = held.at(np.maximum(np.cumsum(inside) - 1, 0))
            outside = tainted(~inside, Flaw.UNDEFINED, f"an index outside {view.buffer}", reader)
            taints = {**{taint: lanes & inside for taint, lanes in held.tile.taints.items()}, **outside}
            held = CellRange(Tile(held.tile.values, taints), held.writers)
        return held, offsets.shape

    def _cells(self, version: int, buffer: str, offsets: Array, reader: Location | None) -> CellRange:
        """`offsets` are elements of the buffer: at least one, in one dimension."""
        check_deadline(0)
        storage = self._arithmetic.storage(self._buffers[buffer].dtype)
        index = next((i for i in reversed(range(version)) if buffer in self._written[i]), None)
        if index is not None:
            step = self._stages[index].step
            is_launch = isinstance(step, KernelLaunch)
            if isinstance(step, Compute) and _is_lanewise(step) and self._layout(step.target).holds(offsets):
                # To compute a cell twice is cheaper than to sort them.
                tile = self._copied(index, step, offsets) or self._computed_at(index, offsets).tile
                return CellRange(tile, np.broadcast_to(np.array(step.location), offsets.shape))
            is_sorted = (offsets[1:] >= offsets[:-1]).all()
            self.budget.spend((_OVERLAYING if is_sorted else _SORTING) * len(offsets), step.location)
            writes = self._launched(index, buffer, offsets) if is_launch else self._computed(index, offsets)
            return overlay(offsets, writes, lambda rest: self._cells(index, buffer, rest, reader), storage)
        if buffer in self._inputs.tensors:
            layout = self._layout(buffer)
            values = self._inputs.flat(buffer, offsets) if layout.is_row_major else None
            self.budget.charge(len(offsets) * (_DRAWING if values is None else _LOOKING_UP))
            values = self._inputs.read(buffer, layout.indices(offsets)) if values is None else values
            return CellRange(Tile(values.astype(storage, copy=False)).spread(offsets.shape))
        everywhere = np.ones(len(offsets), dtype=bool)
        return CellRange(
            Tile(np.zeros(len(offsets), storage), tainted(everywhere, Flaw.UNDEFINED, UNINITIALISED, reader))
        )

    def _copied(self, index: int, step: Compute, offsets: Array) -> Tile | None:
        """The cells, if the step only moves elements, as `w.t().contiguous()` does."""
        read = step.formula
        if read is None or read.op is not TermOp.READ or not {*read.args} <= {*step.indices}:
            return None
        view, axes = step.sources[int(read.name)], [*map(step.indices.index, read.args)]
        source, target = self._layout(view), self._layout(step.target)
        is_alike = self._buffers[view.buffer].dtype == self._buffers[step.target.buffer].dtype
        if not (is_alike and axes and source.sizes == tuple(target.sizes[axis] for axis in axes)):
            return None
        self.budget.spend(_MOVING * len(offsets), step.location)
        digits = target.indices(offsets)
        moved = source.offsets([digits[axis] for axis in axes])
        return (
            self._cells(index, view.buffer, moved, step.location).tile
            if self._layout(view.buffer).holds(moved)
            else None
        )

    def _computed(self, index: int, offsets: Array) -> Iterator[Write]:
        step = self._stages[index].step
        assert isinstance(step, Compute)
        if len(hit := np.unique(offsets[self._layout(step.target).contains(offsets)])):
            yield self._computed_at(index, hit)

    def _computed_at(self, index: int, hit: Array) -> Write:
        step = self._stages[index].step
        assert isinstance(step, Compute)
        target = self._layout(step.target)

        def read_view(view: View, indices: Sequence[Array]) -> Tile:
            self.budget.spend(_VIEWING * np.broadcast(0, *indices).size, step.location)
            held, shape = self._view(index, view, indices, step.location)
            return held.tile.moved(lambda part: part.reshape(shape))

        dtype, sizes = self._buffers[step.target.buffer].dtype, self._inputs.sizes
        idle = {str(number): axes for number, view in enumerate(step.sources) if (axes := self._idle_axes(index, view))}
        spend = partial(self.budget.spend, location=step.location)
        tile = computed(step, target.indices(hit), len(hit), dtype, sizes, self._arithmetic, read_view, idle, spend)
        return Write.of(hit, tile, None, step.location)

    def _idle_axes(self, version: int, view: View) -> set[int]:
        """Those that step from row to row of an input whose rows are all the same."""
        name = view.buffer
        if name not in self._inputs.alike or self._buffers[name].layout != "contiguous":
            return set()
        if any(name in written for written in self._written[:version]):
            return set()
        row = self._layout(name).sizes[-1]
        return {axis for axis, stride in enumerate(self._layout(view).strides) if stride % row == 0}

    def _launched(self, index: int, buffer: str, offsets: Array) -> Iterator[Write]:
        """The writes of the launch, program after program: that is one of the orders it may run in."""
        grid = self.grid(index)
        if min(grid) <= 0:
            return
        # A program that has stored all that is asked for may as well run last. Then no other matters.
        last: list[Sequence[Write]] = []
        is_small = math.prod(grid) <= SMALL_GRID
        if self._writers and not self._written[index][buffer]:
            if not is_small:
                last.append([*self._stores.get((index, buffer), ())])
                offsets = _without(offsets, last[0])
            offsets = self._cover(index, buffer, offsets, self._guesses(index, buffer, offsets), last)
            if not is_small and (len(offsets) <= FEW_OFFSETS or self._is_scattered(index, buffer, offsets)):
                offsets = self._cover_in_turn(index, buffer, offsets, last)
        if len(offsets) and (self._writers is None or is_small):
            for pid in _programs(grid):
                yield from self._writes(index, [pid], buffer)
        elif len(offsets):
            pids = {pid for lo, hi in _ranges(offsets) for pid in self._may_write(index, buffer, lo, hi)}
            yield from self._writes(index, sorted(pids), buffer)
        for writes in reversed(last):
            yield from writes

    def _is_scattered(self, index: int, buffer: str, offsets: Array) -> bool:
        """A box around the writers of a range may hold the whole grid, as with grouped tiles. One point does not."""
        try:
            for lo, hi in _ranges(offsets):
                self._may_write(index, buffer, lo, hi)
        except TooCostly:
            return True
        return False

    def _cover_in_turn(self, index: int, buffer: str, offsets: Array, ran: list[Sequence[Write]]) -> Array:
        """As `_cover`, with the writer of one offset after another."""
        offsets = np.unique(offsets)
        for done in range(FEW_OFFSETS):
            if not (left := len(offsets)):
                break
            offsets = self._cover(index, buffer, offsets, self._writer(index, buffer, int(offsets[0])), ran)
            if len(offsets) == left:
                break
            if not done and left - len(offsets) == 1 and left <= FEW_OFFSETS:  # One program each: they make a batch.
                pids = (pid for offset in offsets for pid in self._writer(index, buffer, int(offset)))
                self._execute(index, [pid for pid in dict.fromkeys(pids) if self._in_grid(index, pid)])
        return offsets

    def _cover(self, index: int, buffer: str, offsets: Array, pids: Iterable[Pid], ran: list[Sequence[Write]]) -> Array:
        """Runs programs until they have stored all the offsets, and gives those that are left."""
        for pid in filter(partial(self._in_grid, index), pids):
            ran.append(self._writes(index, [pid], buffer))
            if not len(offsets := _without(offsets, ran[-1])):
                break
        return offsets

    def _guesses(self, index: int, buffer: str, offsets: Array) -> list[Pid]:
        """The first programs tend to write the start of a buffer, and the last ones its end."""
        if not len(offsets):
            return []
        grid = self.grid(index)
        at_start, at_end = offsets.min() == 0, offsets.max() == self._layout(buffer).last
        if math.prod(grid) <= SMALL_GRID:
            return list(_programs(grid))[:: -1 if at_end and not at_start else 1]
        return [(0, 0, 0)] * int(at_start) + [(grid[0] - 1, grid[1] - 1, grid[2] - 1)] * int(at_end)

    def _writes(self, index: int, pids: Sequence[Pid], buffer: str) -> list[Write]:
        """Those of other programs in their batches too."""
        self._execute(index, pids)
        batches = dict.fromkeys(self._batches[index, pid] for pid in pids)
        if stopped := next((ran.record.stopped for ran in batches if ran.record.stopped), None):
            raise stopped
        return [write for ran in batches for write in ran.writes.get(buffer, ())]

    def _may_write(self, index: int, buffer: str, lo: int, hi: int) -> list[Pid]:
        key = index, buffer, lo, hi
        if key not in self._candidates:
            pids = self._writers(*key) if self._writers else None
            if pids is None:
                reason = f"too many programs may write {buffer} {LIMITS.cite('writers')}"
                raise TooCostly(reason, self._stages[index].step.location)
            self._candidates[key] = [pid for pid in pids if self._in_grid(index, pid)]
        return self._candidates[key]


def _is_lanewise(step: Compute) -> bool:
    return step.formula is not None and not step.formula.ops & BINDERS


@lru_cache(maxsize=64)
def _has_products(program: Block) -> bool:
    return bool(ops_in(program, Primitive.DOT))


def _programs(grid: Sequence[int]) -> Iterator[Pid]:
    return ((x, y, z) for x, y, z in product(*map(range, grid)))


def _without(offsets: Array, writes: Sequence[Write]) -> Array:
    least, greatest = int(offsets.min()), int(offsets.max())
    for write in (write for write in writes if write.least <= greatest and least <= write.greatest):
        near = (offsets >= write.least) & (offsets <= write.greatest)
        if near.any():
            near[near] = write.last_lanes(offsets[near])[0]
            offsets = offsets[~near]
    return offsets


def _ranges(offsets: Array) -> list[tuple[int, int]]:
    """A few ranges that cover the offsets, cut at the widest gaps."""
    ordered = np.sort(offsets)
    gaps = np.diff(ordered)
    wide = np.flatnonzero(gaps > WIDE_GAP)
    cuts = np.sort(wide[np.argsort(-gaps[wide], kind="stable")[: LIMITS.writer_queries - 1]])
    return [(int(part[0]), int(part[-1])) for part in np.split(ordered, cuts + 1)]


def _written_buffers(stage: Stage) -> Mapping[str, bool]:
    """For each, whether an atomic writes it."""
    if isinstance(stage.step, Compute):
        return {stage.step.target.buffer: False}
    assert stage.program is not None
    return _written_by(stage.program)


@lru_cache(maxsize=64)
def _written_by(program: Block) -> Mapping[str, bool]:
    kinds = (Primitive.STORE, Primitive.ATOMIC)
    return {pointee_of(op).buffer: kind is Primitive.ATOMIC for kind in kinds for op in ops_in(program, kind)}
