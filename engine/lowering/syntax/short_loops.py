"""Writes out a few trips of plain arithmetic, such as Newton steps. They need no closed form."""

from __future__ import annotations

from dataclasses import replace

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Loop, Op, Primitive, Register
from formalera.engine.lowering.builtins.compile_time import LoopRange
from formalera.engine.lowering.emit.builder import Builder

_SMALL = 1 << 30  # A counter within this cannot overflow.
# Accesses keep their one row in a report, and a combiner has registers of its own.
_NOT_PLAIN = frozenset(Primitive[name] for name in ("LOAD", "STORE", "ATOMIC", "BARRIER", "PROMISE", "COMBINE"))


def emit_loop(b: Builder, loop: Loop, span: LoopRange) -> None:
    """The loop has been typed by Triton's rules for runtime loops, so its trips are copies of one body."""
    bounds = [n for n in (span.start, span.stop, span.step) if type(n) is int and abs(n) < _SMALL]
    trips = range(*bounds) if len(bounds) == 3 else range(0)
    body = [op for op in loop.body if isinstance(op, Op) and op.primitive not in _NOT_PLAIN]
    is_short = (
        0 < len(trips) <= LIMITS.unrolled_trips
        and len(trips) * sum(len(op.definition) or 1 for op in body) <= LIMITS.unrolled_operations
    )
    defined = [*(op.out for op in body), *(variable.current for variable in loop.carried)]
    if not is_short or len(body) < len(loop.body) or not b.hints.keys().isdisjoint(defined):
        b.statements.append(loop)
        return
    state = [variable.initial for variable in loop.carried]
    for index in trips:
        names: dict[Register, Register] = {v.current: held for v, held in zip(loop.carried, state, strict=True)}
        names[loop.index] = b.number(index, loop.index.dtype)
        for op in body:
            operands = tuple(names.get(operand, operand) for operand in op.operands)
            names[op.out] = b.register(op.out.dtype, op.out.shape)
            b.statements.append(replace(op, result=names[op.out], operands=operands))
        state = [names.get(variable.next, variable.next) for variable in loop.carried]
    for variable, held in zip(loop.carried, state, strict=True):
        b.statements.append(Op(Primitive.BROADCAST, variable.final, (held,), None, loop.location))
