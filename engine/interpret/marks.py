"""Which loads a stored value is computed from, once operands that cancel are dropped, as the compiler may drop them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from formalera.domains.core.primitives import Block, Op, Primitive, Statement
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Cause, Term, TermOp, reals, var
from formalera.domains.terms.core import BINDERS, replace, subterms
from formalera.domains.values.definedness import improper
from formalera.domains.values.symbolic import in_tile
from formalera.engine.interpret.events import MemoryAccess
from formalera.engine.interpret.memory import Memory, unknown_value
from formalera.engine.interpret.symbolic import Grid, SymbolicRun
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.signature import Buffer


def _mark(load: Op) -> Term:
    return var(f"?load{load.out.number}")


class _MarkedRun(SymbolicRun):
    """A load may give anything, and has a variable as its mark. That is a taint, so unmodelled values inherit it."""

    def loaded(self, op: Op, load: MemoryAccess) -> Term:
        cause = Cause(reals.UNMODELLED, "a loaded value", op.location, (self.stage, op.out.number))
        marks = (_mark(op) >= 0) | improper(load.offset)
        return unknown_value(cause, self.memory.buffers[load.buffer].dtype, load.variables, marks)

    def op(self, op: Op) -> None:
        """A choice is settled at once, since an unmodelled value would take the marks of both sides."""
        super().op(op)
        if op.primitive is Primitive.SELECT and TermOp.COMPARE not in self.values[op.operands[0]].ops:
            test, then, otherwise = (self.values[register] for register in op.operands)
            self.values[op.out] = reals.choose(self.facts.assume(in_tile(op.out.shape)).simplify(test), then, otherwise)


@lru_cache(maxsize=16)
def _marked(
    program: Block, grid: Grid, sizes: Facts, buffers: tuple[Buffer, ...]
) -> Mapping[Statement | None, MemoryAccess]:
    run = _MarkedRun(program, grid, sizes, Memory({b.name: b for b in buffers}, frozenset()), 0, frozenset())
    try:
        run.block(program)
    except Unsupported:  # A loop may count steadily only by what is declared of the inputs.
        return {}
    return {event.site.statement: event for event in run.events if isinstance(event, MemoryAccess)}


def keeps_load(program: Block, grid: Grid, sizes: Facts, buffers: tuple[Buffer, ...], load: Op, store: Op) -> bool:
    """Whether the stored value still needs the load. A reduction does not count, since it is no one lane's."""
    if (write := _marked(program, grid, sizes, buffers).get(store)) is None:
        return False
    names = {term: var(f"?{n}") for n, term in enumerate(subterms(write.value, *BINDERS - {TermOp.EXISTS}))}
    return _mark(load) in sizes.assume(write.where).simplify(replace(write.value, names)).free
