"""Runs many programs in lockstep, and many trips of a loop at once, for their writes alone.

A tile that differs between programs has an axis in front for them, and before that may have one for the trips.
Lockstep is one of the orders in which a launch may run, and each float goes through the same operations as in a
`Program`. But no access is recorded, and a violation does not say whose it is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from formalera.domains.core.primitives import Block, Branch, Loop, Op, Primitive, Register, Statement, While
from formalera.engine.ir.dataflow import is_used
from formalera.engine.refute.replay import ring
from formalera.engine.refute.replay.arithmetic import machine_type
from formalera.engine.refute.replay.program import LaunchState, Program
from formalera.engine.refute.replay.records import Pid
from formalera.engine.refute.replay.tiles import Array, Tile
from formalera.engine.refute.replay.trips import one_trip, trips_of, used

LANES = 1 << 17  # Of one operation. Its temporaries still fit in the cache.
FEW_TRIPS = 8  # Fewer run one by one.
_SPECULATED = 1 << 10  # Trips of a `while` whose tests are made at once.


class Diverged(Exception):
    """The programs take different paths."""

    def __init__(self, choices: Array) -> None:
        super().__init__()
        self.choices = choices  # One for each program.


class Batch(Program):
    def __init__(self, launch: LaunchState, pids: Sequence[Pid]) -> None:
        super().__init__(launch, pids[0])
        self.executions = Counter[Op]()  # Of each access, by one program.
        self._pids = pids
        self._registers.has_batches = len(pids) > 1
        self._trips = 1  # That are running at once.

    def _program_id(self, op: Op) -> Tile:
        ids = [pid[op.attribute] for pid in self._pids]
        if min(ids) == max(ids):
            return super()._program_id(op)
        return Tile(np.array(ids, machine_type(op.out.dtype)), reach=max(ids))

    def _control(self, register: Register, statement: Statement, role: str) -> int:
        tile = self._registers[register]
        self._check(tile, statement, role)
        if tile.values.size > 1 and (tile.values != tile.values.flat[0]).any():
            raise Diverged(tile.values.ravel())
        return int(tile.values.flat[0])

    def _record(self, op: Op, offsets: Array, active: Array, value: Tile | None) -> None:
        if value is not None:
            self._launch.budget.keep(offsets.size, op.location)
        self.executions[op] += self._trips

    def _write(self, op: Op, offset: Tile, mask: Tile, value: Tile) -> None:
        if op.primitive is Primitive.ATOMIC:  # Each program and trip adds its own, even if all are the same.
            lanes = np.broadcast_shapes(*(operand.shape for operand in op.operands))
            offset = offset.spread((self._trips, len(self._pids), *lanes))
        super()._write(op, offset, mask, value)

    # Loops.

    def _iterate(self, loop: Loop, indices: range) -> None:
        if len(indices) < FEW_TRIPS or (most := self._width(loop)) < FEW_TRIPS:
            super()._iterate(loop, indices)
            return
        for start in self._launch.budget.paced(range(0, len(indices), most), loop.location):
            part = indices[start : start + most]
            values = np.arange(part.start, part.stop, part.step).astype(machine_type(loop.index.dtype))
            self._registers[loop.index] = Tile(values[:, None], reach=max(abs(part[0]), abs(part[-1])))
            self._at_once(loop, loop.body, len(part), {loop.index})

    def _skip_ahead(self, loop: While) -> None:
        """Runs the trips that the test is sure to allow, going by the counters alone."""
        most = min(self._width(loop), _SPECULATED)
        if most < FEW_TRIPS or not all(_is_pure(statement) for statement in loop.test):
            return
        while (count := self._sure_trips(loop, most)) >= FEW_TRIPS:
            self._at_once(loop, loop.test + loop.body, count, set())

    def _sure_trips(self, loop: While, most: int) -> int:
        before, pending = dict(self._registers), self._spread_counters(loop, most, set())
        self._ahead(loop, loop.test, pending)
        holds = None if loop.condition in pending else self._registers[loop.condition]
        self._registers.update(before)
        if holds is None or holds.taints or holds.values.ndim < 2:
            return 0
        return int(np.logical_and.accumulate(holds.values.all(1)).sum())

    def _width(self, loop: Loop | While) -> int:
        return LANES // (trips_of(loop).lanes * len(self._pids))

    def _at_once(self, loop: Loop | While, block: Block, count: int, given: set[Register]) -> None:
        """First what no trip needs from the one before, for all of them. Then the rest, trip by trip."""
        registers, trips = self._registers, trips_of(loop)
        pending = self._spread_counters(loop, count, given)
        stepped = [c for c in loop.carried if c.current in pending]
        self._trips = count
        rest = self._ahead(loop, block, pending)
        self._trips = 1
        # A register of an arm that was not taken stays pending.
        ready = (trips.own - pending) & (used(rest) | {c.next for c in stepped})
        columns = [(r, registers[r]) for r in ready if registers[r].values.ndim == len(r.shape) + 2]
        counters = [(c, registers[c.next]) for c in loop.carried if c not in stepped]
        for trip in self._launch.budget.paced(range(count), loop.location) if rest or stepped else ():
            self._launch.budget.spend(0, loop.location)
            registers.update([(register, _at_trip(tile, trip)) for register, tile in columns])
            self._block(rest)
            self._carry(stepped, "next", "current")
        registers.update([(c.current, _at_trip(tile, count - 1)) for c, tile in counters])

    def _spread_counters(self, loop: Loop | While, count: int, given: set[Register]) -> set[Register]:
        """Gives each counter its values in the next trips, unless it might wrap. Returns what has no value yet."""
        registers, trips = self._registers, trips_of(loop)
        pending, registers.has_batches = {*trips.own} - given, True
        self._ahead(loop, trips.invariant, pending)
        for carried, register in trips.steps.items():
            rank, dtype = len(carried.current.shape), carried.current.dtype
            first, step = registers[carried.current], registers.aligned(register, rank)
            reach = ring.magnitude(first.values) + count * ring.magnitude(step.values)
            if not (first.taints or step.taints) and reach <= dtype.limits[1]:
                numbers = np.arange(count).reshape(-1, *[1] * (rank + 1))
                values = first.values + (numbers * step.values).astype(first.values.dtype)
                registers[carried.current] = Tile(values, reach=reach)
                pending.remove(carried.current)
        return pending

    def _ahead(self, loop: Loop | While, block: Block, pending: set[Register]) -> Block:
        """Runs what needs nothing that is `pending`, and gives the other statements."""
        in_turn, rest = trips_of(loop).in_turn, list[Statement]()
        for statement in block:
            if isinstance(statement, Op) and pending.isdisjoint(statement.operands) and statement not in in_turn:
                if statement.primitive is Primitive.ATOMIC and is_used(self._program, statement):
                    rest.append(statement)
                elif statement.result is None or statement.result in pending:
                    self._op(statement)
                    pending -= {statement.result}
            elif isinstance(statement, Branch) and (taken := self._agreed(statement.condition, pending)) is not None:
                arm = self._ahead(loop, statement.then if taken else statement.otherwise, pending)
                rest.append(replace(statement, then=arm if taken else (), otherwise=() if taken else arm))
            elif isinstance(statement, Loop) and self._runs_once(statement, pending):
                rest += self._ahead(loop, one_trip(statement), pending)
            else:
                rest.append(statement)
        return tuple(rest)

    def _runs_once(self, loop: Loop, pending: set[Register]) -> bool:
        """In all these trips and programs, as a loop over a short dimension does."""
        bounds = loop.start, loop.stop, loop.step
        if not pending.isdisjoint(bounds):
            return False
        tiles = [self._registers[register] for register in bounds]
        if any(tile.taints or tile.values.size > 1 for tile in tiles) or loop.descending:
            return False
        start, stop, step = (int(tile.values.flat[0]) for tile in tiles)
        return start < stop <= start + step <= loop.index.dtype.limits[1]

    def _agreed(self, condition: Register, pending: set[Register]) -> bool | None:
        """Its value, if it is the same in all these trips and programs."""
        if condition in pending or (tile := self._registers[condition]).taints:
            return None
        return True if tile.values.all() else None if tile.values.any() else False


def _is_pure(statement: Statement) -> bool:
    return isinstance(statement, Op) and statement.primitive not in (Primitive.LOAD, Primitive.STORE, Primitive.ATOMIC)


def _at_trip(tile: Tile, trip: int) -> Tile:
    at = (trip, 0, ...) if tile.values.shape[1] == 1 else (trip, ...)
    return tile.moved(lambda part: part[at])
