"""One launch, as a domain sees it: the operations, and what every domain knows of their registers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, overload

from formalera.domains.core.primitives import Block, Op, Register, statements
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp, reals
from formalera.domains.values.domain import Domain, V
from formalera.engine.interpret.events import READ
from formalera.engine.interpret.fixpoint import Product
from formalera.engine.interpret.symbolic import SymbolicRun
from formalera.engine.prove.analysis import Analysis


class Launch(Product):
    """The context of a transfer function. It also reaches the loaded domains, and the terms."""

    def __init__(
        self,
        program: Block,
        grid: tuple[Term, Term, Term],
        facts: Facts,
        loaded: Sequence[Domain[Any]] = (),
        origin: tuple[Analysis, int] | None = None,
    ) -> None:
        super().__init__(program, grid, facts)
        self._origin, self._loaded = origin, {domain.name: domain for domain in loaded}

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """In the order of the text, with calls inlined. A DOT follows the operations that define it."""
        ops = (statement for statement in statements(self._program) if isinstance(statement, Op))
        return tuple(part for op in ops for part in (*op.definition, op))

    @overload
    def value_of(self, domain: Domain[V], register: Register) -> V: ...
    @overload
    def value_of(self, domain: str, register: Register) -> Any: ...
    def value_of(self, domain: Domain[Any] | str, register: Register) -> Any:
        """A value that covers every execution of the register. A loaded domain may be given by its name."""
        if isinstance(domain, str):
            if domain not in self._loaded:
                raise LookupError(f"no domain named {domain!r} is loaded")
            domain = self._loaded[domain]
        return self._solved(domain).get(register, domain.top)

    def term_of(self, register: Register) -> Term | None:
        """The symbolic domain's value, if it has one. An integer is right modulo 2**bits."""
        return self._terms.get(register)

    @cached_property
    def _terms(self) -> Mapping[Register, Term]:
        if self._origin is None:
            return {}
        analysis, stage = self._origin
        loads = (access for access in analysis.accesses[stage] if access.kind == READ)
        lost = (
            a.site.statement for a in loads if a.value.op is TermOp.UNKNOWN and a.value.data.kind == reals.UNTRACKED
        )
        run = SymbolicRun(
            self._program, self.grid, self.facts, analysis.memory.before(stage), stage, frozenset(filter(None, lost))
        )
        run.block(self._program)
        return run.values


def launches_of(analysis: Analysis, loaded: Sequence[Domain[Any]]) -> dict[int, Launch]:
    """By stage, those that the engine could lower."""
    return {
        index: Launch(stage.program, stage.variant.grid, analysis.facts, loaded, (analysis, index))
        for index, stage in enumerate(analysis.stages)
        if stage.variant and stage.program is not None
    }
