"""What a loop's text says about running its trips side by side."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from formalera.domains.core.primitives import (
    Block,
    Branch,
    Call,
    Carried,
    Loop,
    Op,
    Primitive,
    Register,
    Return,
    While,
    ops_in,
    pointee_of,
    statements,
)

_WRITES = (Primitive.STORE, Primitive.ATOMIC)
_ACCESSES = (Primitive.LOAD, *_WRITES)


@dataclass(frozen=True, slots=True)
class Trips:
    invariant: Block  # The operations that give the same in every trip.
    steps: Mapping[Carried, Register]  # The integers to which each trip adds an invariant.
    own: frozenset[Register]  # All that the loop defines.
    in_turn: frozenset[Op]  # These wait for the trip before, whatever their operands.
    lanes: int  # That one trip of one program takes up.


@lru_cache(maxsize=256)
def trips_of(loop: Loop | While) -> Trips:
    block = loop.body if isinstance(loop, Loop) else loop.test + loop.body
    own, accesses = defined((loop,)), ops_in(block, *_ACCESSES)
    varying, invariant, sums = set(own), list[Op](), dict[Register, tuple[Register, ...]]()
    for op in block:
        if isinstance(op, Op) and op.result and op.primitive not in (*_ACCESSES, Primitive.DOT):
            if varying.isdisjoint(op.operands):
                varying.remove(op.result)
                invariant.append(op)
            elif op.primitive is Primitive.ADD and op.result.dtype.kind == "int":
                sums[op.result] = op.operands
    steps = {
        c: step
        for c in loop.carried
        for step in sums.get(c.next, ())
        if step not in varying and c.current in sums[c.next]
    }
    # An access keeps its place if the loop writes its buffer and has another access to it.
    written = {pointee_of(op).buffer for op in accesses if op.primitive in _WRITES}
    uses = Counter(pointee_of(op).buffer for op in accesses)
    in_turn = [op for op in accesses if (buffer := pointee_of(op).buffer) in written and uses[buffer] > 1]
    in_turn += ops_in(block, Primitive.DOT)  # The device adds its products to the accumulator one by one.
    lanes = max(widest(tuple(accesses)), widest(block) // 4)  # The widest tile is mostly an accumulator, which waits.
    return Trips(tuple(invariant), steps, own, frozenset(in_turn), lanes)


@lru_cache(maxsize=256)
def one_trip(loop: Loop) -> Block:
    """What it does if it runs once."""

    def copy(target: Register, source: Register) -> Op:
        return Op(Primitive.BROADCAST, target, (source,), None, loop.location)

    before = copy(loop.index, loop.start), *(copy(c.current, c.initial) for c in loop.carried)
    return (*before, *loop.body, *(copy(c.final, c.next) for c in loop.carried))


@lru_cache(maxsize=64)
def widest(block: Block) -> int:
    """The lanes of its largest tile."""
    tiles = (r for op in ops_in(block) for r in (*op.operands, op.result) if r)
    return max((math.prod(tile.shape) for tile in tiles), default=1)


def defined(block: Block) -> frozenset[Register]:
    found = set[Register | None]()
    for statement in statements(block):
        match statement:
            case Op():
                found.add(statement.result)
            case Branch():
                found.update(merge.result for merge in statement.merges)
            case Call():
                found.update(statement.results)
            case Loop() | While():
                found.update(r for c in statement.carried for r in (c.current, c.final))
                found.add(statement.index if isinstance(statement, Loop) else None)
    return frozenset(filter(None, found))


def used(block: Block) -> set[Register]:
    found = set[Register]()
    for statement in statements(block):
        match statement:
            case Op():
                found.update(statement.operands)
            case Branch():
                found.update([statement.condition], *((merge.then, merge.otherwise) for merge in statement.merges))
            case Return():
                found.update(statement.values)
            case Loop():
                found.update([statement.start, statement.stop, statement.step])
            case While():
                found.add(statement.condition)
        if isinstance(statement, Loop | While):
            found.update(r for c in statement.carried for r in (c.initial, c.next))
    return found
