"""Where a register's value goes, read off the program. Terms cannot tell: they drop and cancel operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial

from formalera.domains.core.graphs import successors
from formalera.domains.core.primitives import (
    Block,
    Branch,
    Call,
    Loop,
    Op,
    Primitive,
    Register,
    Return,
    While,
    ops_in,
    statements,
)

_MOST_THREADS = 1024  # In one program. A tile of fewer elements may be held whole by several warps.
_MOVES_LANES = frozenset(
    Primitive[name] for name in ("RESHAPE", "PERMUTE", "GATHER", "FOLD", "DOT", "COMBINE", "OPAQUE")
)
_ACCESSES = (Primitive.LOAD, Primitive.STORE, Primitive.ATOMIC)
Node = Register | Op  # An Op stands for its effect.


def _edges(block: Block, results: Sequence[Register], after: Block) -> Iterator[tuple[Register, Node]]:
    """`results` are those of the enclosing Call, and `after` is what a Return in this block skips beyond it."""
    for position, statement in enumerate(block):
        match statement:
            case Op():
                yield from ((operand, statement) for operand in statement.operands)
            case Return():
                yield from zip(statement.values, results, strict=False)
            case Call():
                yield from _edges(statement.body, statement.results, ())
            case Branch():
                arms, rest = statement.then + statement.otherwise, block[position + 1 :] + after
                leaves = any(isinstance(inner, Return) for inner in statements(arms))
                steered: list[Node] = [*ops_in(arms + rest), *results] if leaves else [*ops_in(arms)]
                yield from ((statement.condition, node) for node in steered)
                for merge in statement.merges:
                    yield from ((source, merge.result) for source in (statement.condition, merge.then, merge.otherwise))
                for arm in statement.then, statement.otherwise:
                    yield from _edges(arm, results, rest)
            case Loop() | While():
                if isinstance(statement, Loop):
                    bounds, body = [statement.start, statement.stop, statement.step], statement.body
                else:
                    bounds, body = [statement.condition], statement.test + statement.body
                steered = [*ops_in(body), *(variable.final for variable in statement.carried)]
                yield from ((bound, node) for bound in bounds for node in steered)
                for v in statement.carried:
                    yield from ((v.initial, v.current), (v.next, v.current), (v.current, v.final))
                yield from _edges(body, results, ())


@lru_cache(maxsize=64)
def _users(program: Block) -> Mapping[Register, Sequence[Node]]:
    return successors(_edges(program, (), ()))


def is_read(program: Block, register: Register | None) -> bool:
    return register in _users(program)


def is_used(program: Block, op: Op) -> bool:
    return is_read(program, op.result)


def _waiting(block: Block, load: Op, waiting: set[Register]) -> None:
    """Adds the registers whose every lane is computed, on every path, from the same lane of the load's last run."""
    for statement in block:
        match statement:
            case Op(result=Register() as result):
                lanewise = statement.primitive not in _MOVES_LANES and result.shape == load.operands[0].shape
                if statement is load or (lanewise and not waiting.isdisjoint(statement.operands)):
                    waiting.add(result)
            case Branch():
                _waiting(statement.then + statement.otherwise, load, waiting)
                waiting.update(m.result for m in statement.merges if {m.then, m.otherwise} <= waiting)
            case Call():
                _waiting(statement.body, load, waiting)
            case Loop() | While():
                body = statement.body if isinstance(statement, Loop) else statement.test + statement.body
                kept = [variable for variable in statement.carried if variable.initial in waiting]
                while True:
                    _waiting(body, load, inside := waiting | {variable.current for variable in kept})
                    if kept == (kept := [variable for variable in kept if variable.next in inside]):
                        break
                waiting.update(inside, (variable.final for variable in kept))


def waits_for(program: Block, store: Op, load: Op) -> bool:
    """Whether each lane of the store needs what the same lane of the load gives."""
    _waiting(program, load, waiting := set[Register]())
    return store.operands[2] in waiting


def _reached(
    program: Block, load: Op, stops: Callable[[Register, Node], bool] = lambda register, user: False
) -> Iterator[Node]:
    """All that the loaded value flows to, short of the edges at which it `stops`."""
    users, pending, seen = _users(program), [load.out], {load.out}
    while pending:
        for user in users.get(register := pending.pop(), ()):
            if stops(register, user):
                continue
            yield user
            if (result := user.result if isinstance(user, Op) else user) and result not in seen:
                seen.add(result)
                pending.append(result)


@lru_cache(maxsize=64)
def loaded(program: Block) -> frozenset[Register]:
    """The registers that depend on memory."""
    users = _users(program)
    pending = [op.out for op in ops_in(program, Primitive.LOAD, Primitive.ATOMIC) if op.result]
    found = set(pending)
    while pending:
        results = {user.result if isinstance(user, Op) else user for user in users.get(pending.pop(), ())}
        pending += (new := [result for result in results if result and result not in found])
        found.update(new)
    return frozenset(found)


def reaches(program: Block, load: Op, store: Op) -> bool:
    """Whether any lane of the store may need any lane of the load."""
    return store in _reached(program, load)


def carriers(program: Block, load: Op) -> set[Register]:
    """The registers that are computed from the loaded value, other than by using it as an address or a mask."""

    def locates(register: Register, user: Node) -> bool:
        return isinstance(user, Op) and user.primitive in _ACCESSES and register not in user.operands[2:]

    results = (user.result if isinstance(user, Op) else user for user in _reached(program, load, locates))
    return {*filter(None, [load.result, *results])}


def _elements(node: Node) -> int:
    if isinstance(node, Register):
        return math.prod(node.shape)
    parts: list[Node] = [*node.operands, *node.definition]
    return max(map(_elements, [*parts, node.result] if node.result else parts), default=1)


def _is_exchanged(has_copies: bool, register: Register, user: Node) -> bool:
    """Whether warps get this operand from one another: a matrix of a `dot`, or a reduction that fills them all."""
    if not isinstance(user, Op) or user.result is None:
        return False
    if user.primitive is Primitive.DOT:
        return not has_copies and sum(n > 1 for n in register.shape) >= 2
    return user.primitive is Primitive.FOLD and _elements(register) >= _MOST_THREADS


def fans_out(program: Block, load: Op, threads: int) -> bool:
    """Whether the loaded value reaches a tile of more elements, so that several warps each load and use a copy."""
    own = _elements(load.out)
    return any(_elements(user) > own for user in _reached(program, load, partial(_is_exchanged, own < threads)))


def may_change_layout(program: Block, load: Op, store: Op, threads: int) -> bool:
    """Whether a tile too small for the threads may reach another access in another layout, by way of a copy."""
    if (own := _elements(load.out)) >= threads:
        return False
    users = [user for user in _reached(program, load) if isinstance(user, Op) and user is not store]
    if not any(op.primitive in _ACCESSES and _elements(op) == own for op in users):
        return False
    tiles = (load.out, *(op.result for op in users if op.result))
    is_matrix = any(sum(n > 1 for n in tile.shape) > 1 for tile in tiles)
    return is_matrix or any(op.primitive in (Primitive.GATHER, Primitive.DOT) for op in users)
