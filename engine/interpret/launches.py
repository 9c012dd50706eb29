"""The launches of a Plan as loaded domains see them, each with what the steps before it left in the buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any, overload

from formalera.domains.core.interval import Interval, exactly
from formalera.domains.core.primitives import Block, Register
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp, reals
from formalera.domains.values.domain import Domain, V
from formalera.engine.interpret.events import READ, MemoryAccess
from formalera.engine.interpret.memory import Memory
from formalera.engine.interpret.product import Before, Product, unknown_contents
from formalera.engine.interpret.symbolic import SymbolicRun
from formalera.engine.ir.plan import Compute
from formalera.engine.ir.stage import Stage


class Launch(Product):
    """The context of a transfer function. It also reaches the loaded domains, and the terms."""

    def __init__(
        self,
        program: Block,
        grid: tuple[Term, Term, Term],
        facts: Facts,
        loaded: Sequence[Domain[Any]] = (),
        before: Before = unknown_contents,
        terms: Callable[[], Mapping[Register, Term]] = dict,
    ) -> None:
        super().__init__(program, grid, facts, before)
        self._loaded, self._terms = {domain.name: domain for domain in loaded}, cache(terms)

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
        return self.values(domain).get(register, domain.top)

    def term_of(self, register: Register) -> Term | None:
        """The symbolic domain's value, if it has one. An integer is right modulo 2**bits."""
        return self._terms().get(register)


class Launches:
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
        """The join of all that was ever put there. Any value can stand for an unwritten element, but one has to."""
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
