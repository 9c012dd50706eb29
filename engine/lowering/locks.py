"""Reads a sum under a spin lock as atomic additions.

    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total, tl.load(total) + share)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)

Programs pass through such a section one at a time, in any order, and each leaves the lock as it found it. That is what
`tl.atomic_add(total, share)` does. A section may also skip the load while a flag is 0, and then set the flag. The total
must then start at 0, so that it does not matter if a slow warp already sees the flag that its own program sets.

This file matches the text. `checks/locks.py` proves the rest, which is about addresses and memory.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from formalera.domains.core.dtypes import BF16, BOOL, F16, F32
from formalera.domains.core.primitives import (
    PLAIN,
    AtomicAttribute,
    Block,
    Branch,
    Call,
    Loop,
    Merge,
    Op,
    Primitive,
    Register,
    Statement,
    While,
    ops_in,
    pointee_of,
    statements,
)
from formalera.engine.ir.dataflow import is_read
from formalera.engine.lowering.emit.builder import Builder

_EFFECTS = frozenset(Primitive[name] for name in ("LOAD", "STORE", "ATOMIC", "BARRIER", "PROMISE"))
_EXCHANGES = [Primitive[name] for name in ("FOLD", "SCAN", "COMBINE", "DOT", "GATHER", "PERMUTE", "BARRIER")]
_ON_NUMBERS: Mapping[Primitive, Callable[..., int]] = {
    Primitive.EQUAL: operator.eq,
    Primitive.LESS: operator.lt,
    Primitive.LESS_EQUAL: operator.le,
}
_SMALL = range(128)  # Every integer dtype holds these.


class LockedSection(NamedTuple):
    """The operations that stand for one section."""

    acquire: Op  # A load of the lock,
    free: int  # which must start with this value.
    additions: tuple[Op, ...]
    flags: Mapping[Op, Op]  # For an addition that the first program skips: the atomic that sets its flag.


class _NoMatch(Exception):
    """The text is not such a section."""


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


def _is_pure(statement: Statement) -> bool:
    return isinstance(statement, Op) and statement.primitive not in _EFFECTS


def _kind(statement: Statement) -> Primitive | str | None:
    if not isinstance(statement, Op):
        return None
    return statement.attribute.kind if statement.primitive is Primitive.ATOMIC else statement.primitive


class _Locks:
    def __init__(self, b: Builder, program: Block) -> None:
        self._b = b
        self._definitions = {op.result: op for op in ops_in(program)}
        self._casts: dict[Op, Op] = {}  # For a store, its share in the buffer's dtype.
        self.sections: list[LockedSection] = []
        self.dropped: set[Register] = set()  # What depends on who held the lock before.
        self._values: dict[str, int] = {}

    def _agreed(self, role: str, value: int) -> int:
        """A section's tests are tried at its own values alone, so every other section must write the same."""
        _require(self._values.setdefault(role, value) == value)
        return value

    def _number(self, register: Register, given: Mapping[Register, int] | None = None) -> int:
        """Of a scalar that is computed from small literals and the `given` registers."""
        if given and register in given:
            return given[register]
        op = self._definitions.get(register)
        if op is None or register.shape or register.dtype.is_float:
            raise _NoMatch
        if op.primitive is Primitive.LITERAL and op.attribute in _SMALL:
            return int(op.attribute)
        values = [self._number(operand, given) for operand in op.operands if _is_pure(op)]
        if op.primitive in (Primitive.CAST, Primitive.BROADCAST):
            return bool(values[0]) if register.dtype == BOOL else values[0]
        if op.primitive is Primitive.NOT and register.dtype == BOOL:
            return not values[0]
        _require(op.primitive in _ON_NUMBERS)
        return _ON_NUMBERS[op.primitive](*values)

    def _same(self, first: Register, second: Register) -> bool:
        a, b = self._definitions.get(first), self._definitions.get(second)
        if first is second or not (a and b and _is_pure(a)) or a.primitive is Primitive.OPAQUE:
            return first is second
        outlines = [(op.primitive, repr(op.attribute), op.out.dtype, op.out.shape) for op in (a, b)]
        return outlines[0] == outlines[1] and all(map(self._same, a.operands, b.operands))

    def _same_place(self, a: Op, b: Op) -> bool:
        buffers = [(pointee_of(op).buffer, pointee_of(op).tma) for op in (a, b)]
        return buffers[0] == buffers[1] and not buffers[0][1] and all(map(self._same, a.operands[:2], b.operands[:2]))

    def rewritten(self, block: Block) -> Block:
        done, rest = list[Statement](), list(block)
        while rest:
            match statement := rest.pop(0):
                case While() if ops_in(statement.test, Primitive.ATOMIC):
                    end = next((n for n, later in enumerate(rest) if _kind(later) == "exchange"), None)
                    if end is None:
                        raise _NoMatch
                    done += self._section(statement, tuple(rest[:end]), *ops_in((rest[end],)))
                    del rest[: end + 1]
                case Loop() | While() | Call():
                    done.append(replace(statement, body=self.rewritten(statement.body)))
                case Branch():
                    then, otherwise = map(self.rewritten, (statement.then, statement.otherwise))
                    done.append(replace(statement, then=then, otherwise=otherwise))
                case _:
                    done.append(statement)
        return tuple(done)

    def _section(self, spin: While, inside: Block, release: Op) -> Iterator[Statement]:
        takes = [op for op in spin.test if not _is_pure(op)]
        _require(len(takes) == 1 and _kind(takes[0]) in ("cas", "exchange") and not (spin.body or spin.carried))
        (take,) = ops_in(tuple(takes))
        free, written = self._number(release.operands[2]), take.operands[2]
        if _kind(take) == "cas":
            expected, written = self._definitions[written].operands
            _require(self._number(expected) == free)
        held = self._agreed("held", self._number(written))
        waits = [self._number(spin.condition, {take.out: found}) for found in (free, held)]
        _require(waits == [False, True] and self._same_place(take, release) and self._number(take.operands[1]))
        # One thread takes and frees the lock. The others learn of the first from its result, and need a barrier before
        # the second. Only the two orderings then make the section's accesses visible to the next holder.
        effects = [statement for statement in inside if not _is_pure(statement)]
        _require(effects and _kind(effects[-1]) is Primitive.BARRIER)
        _require(self._b.orderings.get(take.out) in ("acq_rel", "acquire"))
        _require(self._b.orderings.get(release.out) in ("acq_rel", "release"))
        self.dropped.update((take.out, release.out))
        lock = self._b.register(take.out.dtype, ())
        acquire = Op(Primitive.LOAD, lock, take.operands[:2], pointee_of(take), take.location)
        additions, flags, replaced = self._additions(inside)
        self.sections.append(LockedSection(acquire, free, additions, flags))
        for op in ops_in((*spin.test, *inside)):
            if op is take or op in replaced:
                yield from [self._casts[op]] if op in self._casts else []
                yield acquire if op is take else replaced[op]
            elif op.result in self.dropped or (_is_pure(op) and not self.dropped.isdisjoint(op.operands)):
                self.dropped.add(op.out)
            else:
                _require(_is_pure(op) or (op in inside and op.primitive in (Primitive.LOAD, Primitive.BARRIER)))
                yield op

    def _additions(self, inside: Block) -> tuple[tuple[Op, ...], dict[Op, Op], dict[Op, Op]]:
        """The atomic additions, their flags, and what stands for each write."""
        _require(all(isinstance(s, Op) or (isinstance(s, Branch) and s in inside) for s in statements(inside)))
        replaced, flags = dict[Op, Op](), dict[Op, Op]()
        merges: dict[Register, tuple[Merge, Op]] = {}  # With the first program's value as `then`.
        for branch in (statement for statement in inside if isinstance(statement, Branch)):
            setter, first_is_then = self._flag(branch, inside)
            replaced[setter] = self._atomic(setter, "max", setter.operands[2])
            for merge in branch.merges:
                turned = merge if first_is_then else Merge(merge.result, merge.otherwise, merge.then)
                merges[merge.result] = turned, replaced[setter]
                self.dropped.add(merge.result)
        stores = [op for op in inside if isinstance(op, Op) and op.primitive is Primitive.STORE]
        for store in stores:
            total = self._before_cast(store.operands[2])
            merge_of, flag = merges.get(total, (None, None))
            share = self._share(store, merge_of.otherwise if merge_of else total, inside)
            _require(merge_of is None or merge_of.then is share)
            # A sum in a wider format is read as if the share were rounded first, which can only add to its error.
            if share.dtype != (dtype := store.operands[2].dtype):
                _require(share.dtype.bits > dtype.bits)
                narrow = self._b.register(dtype, share.shape)
                self._casts[store], share = Op(Primitive.CAST, narrow, (share,), None, store.location), narrow
            replaced[store] = self._atomic(store, "sum", share)
            flags |= {replaced[store]: flag} if flag else {}
        _require(len(set(flags.values())) == len(replaced) - len(stores))
        return tuple(replaced[store] for store in stores), flags, replaced

    def _before_cast(self, register: Register) -> Register:
        """Of a half-precision float to a wider one, or back to nearest."""
        op = self._definitions.get(register)
        if op is None or op.primitive is not Primitive.CAST or op.routine != PLAIN:
            return register
        narrow, wide = sorted((op.out.dtype, op.operands[0].dtype), key=lambda dtype: dtype.bits)
        return op.operands[0] if narrow in (F16, BF16) and wide == F32 else register

    def _share(self, store: Op, total: Register, inside: Block) -> Register:
        """What the store adds to the value that this section has loaded from its place."""
        addition = self._definitions.get(total)
        if addition is None or addition.primitive is not Primitive.ADD or addition.routine != PLAIN:
            raise _NoMatch
        for old, share in addition.operands, addition.operands[::-1]:
            load = self._definitions.get(self._before_cast(old))
            if load and load in ops_in(inside, Primitive.LOAD) and self._same_place(load, store):
                self.dropped.add(load.out)
                return share
        raise _NoMatch

    def _flag(self, branch: Branch, inside: Block) -> tuple[Op, bool]:
        """The write that sets the flag which the branch tests, and whether it is in the first arm."""
        _require(not ops_in((branch,), *_EXCHANGES))  # Warps may take different arms, and then must not wait there.
        writes = ops_in((branch,), Primitive.STORE, Primitive.ATOMIC)
        _require(len(writes) == 1 and _kind(setter := writes[0]) in (Primitive.STORE, "exchange"))
        loads = [op for op in ops_in(inside, Primitive.LOAD) if op in inside and self._same_place(op, setter)]
        _require(len(loads) == 1 and self._number(setter.operands[1]))
        is_then, marked = setter in branch.then, self._agreed("marked", self._number(setter.operands[2]))
        taken = [self._number(branch.condition, {loads[0].out: found}) for found in (0, marked)]
        _require(taken == [is_then, not is_then])
        self.dropped.update(filter(None, (loads[0].result, setter.result)))
        return setter, is_then

    def _atomic(self, write: Op, kind: str, value: Register) -> Op:
        result, attribute = self._b.register(value.dtype, write.operands[0].shape), (pointee_of(write), kind)
        return Op(Primitive.ATOMIC, result, (*write.operands[:2], value), AtomicAttribute(*attribute), write.location)


def without_locks(b: Builder, program: Block) -> tuple[Block, tuple[LockedSection, ...]]:
    """The program as it is, unless every loop that waits on an atomic starts such a section."""
    if not b.orderings or not any(isinstance(statement, While) for statement in statements(program)):
        return program, ()
    locks = _Locks(b, program)
    try:
        rewritten = locks.rewritten(program)
    except _NoMatch:
        return program, ()
    if not locks.sections or any(is_read(rewritten, register) for register in locks.dropped):
        return program, ()
    return rewritten, tuple(locks.sections)
