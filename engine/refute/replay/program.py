"""Runs one program: its control flow, its accesses, and the checks on both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.primitives import (
    PLAIN,
    Block,
    Branch,
    Call,
    Carried,
    Location,
    Loop,
    Op,
    Primitive,
    Register,
    Return,
    Statement,
    While,
    pointee_of,
)
from formalera.domains.terms import Term
from formalera.engine.ir.dataflow import is_used
from formalera.engine.refute.replay import ring
from formalera.engine.refute.replay.arithmetic import Arithmetic
from formalera.engine.refute.replay.layout import Layout
from formalera.engine.refute.replay.operations import select, unmodelled
from formalera.engine.refute.replay.records import (
    Budget,
    ConcreteAccess,
    Inconclusive,
    Pid,
    ProgramRecord,
    Violation,
    ViolationKind,
)
from formalera.engine.refute.replay.registers import Registers
from formalera.engine.refute.replay.tiles import (
    Array,
    Flaw,
    Tile,
    compact,
    first_lane,
    restricted,
    tainted,
    together,
    union,
)
from formalera.engine.refute.replay.writes import CellRange, Write, overlay

_VIOLATIONS: dict[ViolationKind, tuple[Flaw, ...]] = {
    "undefined": (Flaw.UNDEFINED,),
    "overflow": (Flaw.WRAPPED, Flaw.OVERFLOWED),
    "negative-division": (Flaw.NEGATIVE_DIVISION,),
}
_VERBS = {Primitive.LOAD: "reads", Primitive.STORE: "writes", Primitive.ATOMIC: "updates"}
_VARYING = frozenset({Primitive.PROGRAM, Primitive.LOAD, Primitive.ATOMIC})
_WRITING, _EXTENDED = 4, 4  # Lanes of a plain operation that cost as much as one that is written, or is a long double.
_PRODUCTS = 32  # In a matrix product, for the price of one lane.
Watch = Callable[[Op, Array], None]  # Is shown each float that a program computes.
Returned = tuple[Tile, ...] | None  # None if control goes on to the next statement.


@dataclass(frozen=True, slots=True)
class LaunchState:
    """What the programs of one launch share."""

    grid: tuple[int, ...]
    arithmetic: Arithmetic
    budget: Budget
    scalar: Callable[[Term], int | float]
    layout: Callable[[str], Layout]
    memory: Callable[[str, Array, Location], CellRange]  # As it was before the launch.
    watch: Watch | None = None
    uniform: dict[Register, Tile] = field(default_factory=dict)  # The same in every program and iteration.


class Program:
    def __init__(self, launch: LaunchState, pid: Pid) -> None:
        self.writes: dict[str, list[Write]] = {}
        self._launch = launch
        self._pid = pid
        self._registers = Registers(launch.arithmetic, launch.budget.spend)
        self._accesses: list[ConcreteAccess] = []
        self._violations: dict[tuple[ViolationKind, Statement], Violation] = {}
        self._barriers = 0
        self._program: Block = ()

    def run(self, block: Block) -> ProgramRecord:
        self._program, stopped = block, None
        try:
            with np.errstate(all="ignore"):
                self._block(block)
        except Inconclusive as reason:
            if not self._violations:
                raise
            stopped = reason
        return ProgramRecord(tuple(self._accesses), tuple(self._violations.values()), stopped)

    def _block(self, block: Block) -> Returned:
        check_deadline(0)
        for statement in block:
            match statement:
                case Op():
                    self._op(statement)
                case Branch():
                    if (returned := self._branch(statement)) is not None:
                        return returned
                case Loop():
                    self._loop(statement)
                case While():
                    self._while(statement)
                case Call():
                    self._registers.update(zip(statement.results, self._block(statement.body) or (), strict=True))
                case Return():
                    return tuple(self._registers[value] for value in statement.values)
        return None

    def _op(self, op: Op) -> None:
        registers, result, launch = self._registers, op.result, self._launch
        if result is None:
            launch.budget.spend(0, op.location)
            self._effect(op, registers.operands(op))
        elif result in launch.uniform:
            registers[result] = launch.uniform[result]
        else:
            tile = self._value(op)
            if launch.watch and result.dtype.is_float:
                launch.watch(op, tile.values)
            registers[result] = tile = tile.fitted(result.shape)
            is_whole = op.routine == PLAIN and op.primitive is not Primitive.DOT  # No later operation finishes it.
            if is_whole and op.primitive not in _VARYING and all(operand in launch.uniform for operand in op.operands):
                launch.uniform[result] = tile
            launch.budget.spend(_lanes(op, tile.values), op.location)

    def _value(self, op: Op) -> Tile:
        registers = self._registers
        if op.primitive is Primitive.SCALAR:
            return registers.constant(self._launch.scalar(op.attribute), op)
        if op.primitive not in _VARYING:
            return registers.compute(op)
        if op.primitive is Primitive.PROGRAM:
            return self._program_id(op)
        operands = registers.operands(op)
        if op.primitive is Primitive.LOAD:
            return self._load(op, *operands)
        return self._atomic(op, *operands)

    def _program_id(self, op: Op) -> Tile:
        return self._registers.constant(self._pid[op.attribute], op)

    def _effect(self, op: Op, operands: Sequence[Tile]) -> None:
        match op.primitive:
            case Primitive.STORE | Primitive.ATOMIC:
                self._write(op, *operands)
            case Primitive.BARRIER:
                self._barriers += 1
            case Primitive.PROMISE:
                (holds,) = operands
                broken = ~holds.values & ~holds.lanes(Flaw.UNDEFINED, Flaw.UNMODELLED)
                if broken.any():
                    self._report("false-promise", op, first_lane(broken), f"breaks the promise {op.attribute}")
            case _:
                raise Inconclusive(f"{op.primitive.name} is not replayed", op.location)

    # Control flow.

    def _branch(self, branch: Branch) -> Returned:
        taken = bool(self._control(branch.condition, branch, "a condition"))
        returned = self._block(branch.then if taken else branch.otherwise)
        if returned is None:
            for merge in branch.merges:
                self._registers[merge.result] = self._registers[merge.then if taken else merge.otherwise]
        return returned

    def _loop(self, loop: Loop) -> None:
        start, stop, step = (self._control(r, loop, "a loop bound") for r in (loop.start, loop.stop, loop.step))
        if step <= 0 and not loop.descending:
            self._report("bad-step", loop, (), f"loops with step {step}, which Triton takes to be positive")
            if start < stop:
                raise Inconclusive("a loop does not advance", loop.location)
            step = 1
        trips = max(0, -((start - stop) // step))
        # A descending loop is compiled as one that counts up from `stop`.
        counter = min(start, stop) + trips * abs(step)
        if counter > loop.index.dtype.limits[1]:
            detail = f"takes its loop counter to {counter}, which overflows {loop.index.dtype}"
            self._report("overflow", loop, (), detail, loop.location)
            raise Inconclusive("a loop counter overflows", loop.location)
        self._carry(loop.carried, "initial", "current")
        self._iterate(loop, range(start, stop, step))
        self._carry(loop.carried, "current", "final")

    def _iterate(self, loop: Loop, indices: range) -> None:
        for index in self._launch.budget.paced(indices, loop.location):
            self._launch.budget.spend(0, loop.location)
            self._registers[loop.index] = ring.constant(index, loop.index.dtype, loop.location)
            self._block(loop.body)
            self._carry(loop.carried, "next", "current")

    def _skip_ahead(self, loop: While) -> None:
        """Where a batch runs many trips at once."""

    def _while(self, loop: While) -> None:
        self._carry(loop.carried, "initial", "current")
        self._skip_ahead(loop)
        self._block(loop.test)
        while self._control(loop.condition, loop, "a loop condition"):
            if ("overflow", loop) in self._violations:  # It may never end.
                raise Inconclusive("a loop counter overflows", loop.location)
            self._launch.budget.spend(0, loop.location)
            self._block(loop.body)
            self._carry(loop.carried, "next", "current")
            self._block(loop.test)
        self._carry(loop.carried, "current", "final")

    def _carry(self, carried: Sequence[Carried], source: str, target: str) -> None:
        """All at once, since two variables may swap."""
        self._registers.update([(getattr(c, target), self._registers[getattr(c, source)]) for c in carried])

    def _control(self, register: Register, statement: Statement, role: str) -> int:
        tile = self._registers[register]
        self._check(tile, statement, role)
        return int(tile.values.item())

    # Memory.

    def _load(self, op: Op, offset: Tile, mask: Tile, other: Tile | None = None) -> Tile:
        pointee, storage = pointee_of(op), self._launch.arithmetic.storage(op.out.dtype)
        offset, mask = together(offset.fitted(op.out.shape), mask)
        shape, landed = offset.values.shape, self._access(op, offset, mask, None)

        def held_at(offsets: Array) -> Tile:
            below = partial(self._launch.memory, pointee.buffer)
            own = self.writes.get(pointee.buffer, ())
            return overlay(offsets, own, lambda rest: below(rest, op.location), storage).tile

        if not (mask.taints or offset.taints) and landed.all():
            return held_at(offset.values.ravel()).moved(lambda part: part.reshape(shape))
        loaded = Tile(np.zeros(shape, storage))
        if landed.any():
            held = held_at(offset.values[landed])
            loaded.values[landed] = held.values
            loaded = Tile(loaded.values, {t: _scattered(lanes, landed) for t, lanes in held.taints.items()})
        if (
            other is not None
            and not (mask.taints or loaded.taints or other.taints)
            and np.array_equal(landed, mask.values)
        ):
            return Tile(np.where(landed, loaded.values, other.values))
        stray = tainted(mask.values & ~landed, Flaw.UNDEFINED, f"a stray read of {pointee.parameter}", op.location)
        if other is None:
            cause = f"a masked-off lane of {pointee.parameter} with no `other`"
            other = Tile(np.zeros((), storage), tainted(np.array(True), Flaw.UNDEFINED, cause, op.location))
        condition = Tile(mask.values, {t: lanes for t, lanes in mask.taints.items() if t.flaw is Flaw.UNDEFINED})
        return select(condition, Tile(loaded.values, union(loaded.taints, stray)), other)

    def _atomic(self, op: Op, offset: Tile, mask: Tile, value: Tile) -> Tile:
        """What it returns depends on timing, but is undefined for the first to find an undefined element."""
        result = op.out
        old = unmodelled(self._launch.arithmetic.storage(result.dtype), "the value that an atomic returns", op)
        if is_used(self._program, op):
            recorded = len(self._accesses)
            found = self._load(op, offset, mask).fitted(result.shape)
            del self._accesses[recorded:]  # The write below is the access.
            undefined = found.lanes(Flaw.UNDEFINED) & ~found.lanes(Flaw.UNMODELLED)
            old = select(Tile(undefined), found, old)
        self._write(op, offset, mask, value)
        return old

    def _write(self, op: Op, offset: Tile, mask: Tile, value: Tile) -> None:
        offset, mask, value = together(offset, mask, value)
        landed = self._access(op, offset, mask, value)
        if landed.any():
            atomic = op.attribute.kind if op.primitive is Primitive.ATOMIC else None
            pick: Callable[[Array], Array] = np.ravel if landed.all() else lambda part: part[landed]
            write = Write.of(pick(offset.values), value.moved(pick), atomic, op.location)
            self._launch.budget.spend(_WRITING * len(write.offsets), op.location)
            if atomic == "sum" and self._launch.arithmetic.rounds(dtype := op.operands[2].dtype, op):
                write = replace(write, rounding=dtype)
            self.writes.setdefault(pointee_of(op).buffer, []).append(write)

    def _access(self, op: Op, offset: Tile, mask: Tile, value: Tile | None) -> Array:
        """Checks and records an access. Gives the lanes that land on an element."""
        name, offsets, active = pointee_of(op).parameter, offset.values, mask.values
        if mask.taints or offset.taints:
            self._check(mask, op, f"a mask for {name}")
            self._check(offset._replace(taints=restricted(offset.taints, active)), op, f"an address in {name}")
            active = active & ~mask.lanes(Flaw.UNDEFINED) & ~offset.lanes(Flaw.UNDEFINED)
        self._record(op, offsets, active, value)
        layout = self._launch.layout(pointee_of(op).buffer)
        if layout.holds(offsets):
            return active
        inside = layout.contains(offsets)
        if (stray := active & ~inside).any():
            lane = first_lane(stray)
            at = int(offsets[lane])
            self._report("out-of-bounds", op, lane, f"{_VERBS[op.primitive]} {name}[{at}]; {_why_outside(at, layout)}")
        return np.asarray(active & inside)

    def _record(self, op: Op, offsets: Array, active: Array, value: Tile | None) -> None:
        self._launch.budget.keep(offsets.size, op.location)
        written = () if value is None else (value.values, value.lanes(Flaw.UNDEFINED, Flaw.UNMODELLED))
        self._accesses.append(ConcreteAccess(op, len(self._accesses), self._barriers, offsets, active, *written))

    # Violations.

    def _check(self, tile: Tile, statement: Statement, role: str) -> None:
        """`tile` steers the program, so every lane must be clean."""
        if not tile.taints:
            return
        unknown = tile.lanes(Flaw.UNMODELLED)
        for kind, flaws in _VIOLATIONS.items():
            lanes = tile.lanes(*flaws) & ~unknown
            if lanes.any() and (taint := tile.taint_at(lane := first_lane(lanes), *flaws)):
                detail = f"takes {role} from {taint.cause}"
                if taint.location and taint.location != statement.location:
                    detail += f" on line {taint.location.line}"
                if taint.flaw is Flaw.WRAPPED and tile.ideal is not None:
                    detail += f": {tile.ideal[lane]} becomes {tile.values[lane]}"
                self._report(kind, statement, lane, detail, taint.location)
        if unknown.any() and (taint := tile.taint_at(first_lane(unknown), Flaw.UNMODELLED)):
            raise Inconclusive(f"{role} depends on {taint.cause}, which is not modelled", taint.location)

    def _report(
        self,
        kind: ViolationKind,
        statement: Statement,
        lane: tuple[int, ...],
        what: str,
        origin: Location | None = None,
    ) -> None:
        axes = max((axis + 1 for axis, size in enumerate(self._launch.grid) if size > 1), default=1)
        who = f"program {_point(self._pid[:axes])}" + (f", lane {_point(lane)}" if lane else "")
        self._violations.setdefault((kind, statement), Violation(kind, statement, lane, f"{who} {what}", origin))


def _lanes(op: Op, values: Array) -> int:
    """What it has cost. Only the usual floats have vector instructions, and a library for their matrix products."""
    lanes = compact(values).size * (_EXTENDED if values.dtype == np.longdouble else 1)
    if op.primitive is not Primitive.DOT:
        return lanes
    products = lanes * op.operands[0].shape[-1]
    return lanes + (products // _PRODUCTS if values.dtype in (np.float32, np.float64) else products)


def _point(coordinates: tuple[int, ...]) -> str:
    return str(coordinates[0] if len(coordinates) == 1 else coordinates)


def _scattered(flags: Array, lanes: Array) -> Array:
    spread = np.zeros(lanes.shape, dtype=bool)
    spread[lanes] = flags
    return spread


def _why_outside(offset: int, layout: Layout) -> str:
    if not layout.count:
        return "it has no elements"
    if offset < 0:
        return "the first element is 0"
    if offset > layout.last:
        return f"the last element is {layout.last}"
    return f"that is between rows, which have {layout.sizes[-1]} elements and start {layout.strides[-2]} apart"
