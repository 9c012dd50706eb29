"""Writes out a loop over the entries of a table of pointers, so that each trip knows its tensors and their sizes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, get_args

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import (
    Block,
    Branch,
    Call,
    Carried,
    Loop,
    Merge,
    Op,
    Primitive,
    Register,
    Statement,
    While,
    ops_in,
    statements,
)
from formalera.engine.lowering.emit.builder import Builder

_NODES = (Merge, Carried, *get_args(Statement))
_SMALL = 1 << 30  # A counter within this cannot overflow.


def _defined(block: Block) -> Iterator[Register]:
    for statement in statements(block):
        match statement:
            case Op(result=Register() as result):
                yield result
            case Branch():
                yield from (merge.result for merge in statement.merges)
            case Call():
                yield from statement.results
            case Loop() | While():
                yield from (r for variable in statement.carried for r in (variable.current, variable.final))
                yield from [statement.index] if isinstance(statement, Loop) else []


def _renamed(node: Any, names: dict[Register, Register]) -> Any:
    if isinstance(node, Register):
        return names.get(node, node)
    if type(node) in _NODES:
        return replace(node, **{f.name: _renamed(getattr(node, f.name), names) for f in fields(node) if f.init})
    return tuple(_renamed(part, names) for part in node) if type(node) is tuple else node


def _trips(b: Builder, loop: Loop, indices: range) -> Iterator[Statement]:
    state = [variable.initial for variable in loop.carried]
    for index in indices:
        names = {
            register: b.register(register.dtype, register.shape) for register in (loop.index, *_defined(loop.body))
        }
        names |= {variable.current: held for variable, held in zip(loop.carried, state, strict=True)}
        yield Op(Primitive.LITERAL, names[loop.index], (), index, loop.location)
        yield from _renamed(loop.body, names)
        state = [names.get(variable.next, variable.next) for variable in loop.carried]
    for variable, held in zip(loop.carried, state, strict=True):
        yield Op(Primitive.BROADCAST, variable.final, (held,), None, loop.location)


def with_tables_unrolled(b: Builder, program: Block) -> Block:
    """Of the outermost loops."""
    literals = {op.out: op.attribute for op in ops_in(program, Primitive.LITERAL)} if b.tables else {}

    def written_out(loop: Statement) -> Block:
        if not isinstance(loop, Loop) or ops_in(loop.body, Primitive.COMBINE):  # It has registers of its own.
            return (loop,)
        bounds = [literals.get(register, _SMALL) for register in (loop.start, loop.stop, loop.step)]
        counts = max(map(abs, bounds)) < _SMALL and bounds[2] > 0 and len(range(*bounds)) <= LIMITS.table_entries
        reads_a_table = any(op.attribute.buffer in b.tables for op in ops_in(loop.body, Primitive.LOAD))
        is_plain = loop.stages is None and "flatten" not in b.features  # Else its loads may run ahead.
        return tuple(_trips(b, loop, range(*bounds))) if counts and reads_a_table and is_plain else (loop,)

    return tuple(part for statement in program for part in written_out(statement)) if b.tables else program
