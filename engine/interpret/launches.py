"""The launches of a Plan as loaded domains see them, each with what the steps before it left in the buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from formalera.domains.core.interval import Interval, exactly
from formalera.domains.core.primitives import Register
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp, reals
from formalera.domains.values.domain import Domain, V
from formalera.engine.interpret.events import READ, MemoryAccess
from formalera.engine.interpret.memory import Memory
from formalera.engine.interpret.product import Launch
from formalera.engine.interpret.symbolic import SymbolicRun
from formalera.engine.ir.plan import Compute
from formalera.engine.ir.stage import Stage


class PlanLaunches:
    """`accesses` are those of the stages that have run. Only those stages have terms."""

    def __init__(
        self,
        stages: Sequence[Stage],
        accesses: Sequence[Sequence[MemoryAccess]],
        facts: Facts,
        memory: Memory,
        loaded: Sequence[Domain[Any]],
    ) -> None:
        self._stages, self._accesses, self._facts, self._memory = stages, accesses, facts, memory
        self.by_stage = {
            n: Launch(s.program, s.variant.grid, facts, loaded, partial(self._before, n), partial(self._terms, n))
            for n, s in enumerate(stages)
            if s.variant and s.program is not None
        }

    def _terms(self, stage: int) -> Mapping[Register, Term]:
        if stage >= len(self._accesses):
            return {}
        launch, loads = self.by_stage[stage], (access for access in self._accesses[stage] if access.kind == READ)
        unknown = (a for a in loads if a.value.op is TermOp.UNKNOWN and a.value.data.kind == reals.UNTRACKED)
        memory, stale = self._memory.before(stage), frozenset(a.site.statement for a in unknown if a.site.statement)
        run = SymbolicRun(launch.program, launch.grid, self._facts, memory, stage, stale)
        run.block(launch.program)
        return run.values

    def _before(self, stage: int, domain: Domain[V], buffer: str) -> V:
        """The join of every earlier write. An unwritten element may take any value, so with no write it is top."""
        if not domain.lanewise:
            return domain.top
        value = reduce(domain.join, self._written(stage, domain, buffer), domain.bottom)
        return domain.top if domain.leq(value, domain.bottom) else value

    def _written(self, stage: int, domain: Domain[V], buffer: str) -> Iterator[V]:
        tensor = self._memory.buffers[buffer]

        def within(span: Interval) -> V:
            if not (domain.of_range and tensor.dtype.is_integer):
                return domain.top
            return domain.of_range(tensor.dtype, span.wrapped(tensor.dtype.limits))

        if buffer in self._memory.inputs and tensor.contents and tensor.dtype.is_integer:
            yield within(self._facts.bounds(tensor.contents.least) | self._facts.bounds(tensor.contents.greatest))
        elif buffer in self._memory.inputs:
            yield within(Interval(*tensor.dtype.limits)) if tensor.dtype.is_integer else domain.top
        for n, step in enumerate(earlier.step for earlier in self._stages[:stage]):
            if not isinstance(step, Compute):
                yield from self.by_stage[n].stored(domain, buffer)
            elif step.target.buffer == buffer:
                fill = step.formula.data if step.formula is not None and step.formula.op is TermOp.CONST else None
                yield within(exactly(fill)) if isinstance(fill, int) else domain.top
