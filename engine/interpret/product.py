"""The product of the domains over one launch. Each may ask about the others, and about the buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, reduce
from itertools import count
from typing import Any, overload

from formalera.domains.core.interval import EVERYTHING, Interval
from formalera.domains.core.primitives import Block, Op, Primitive, Register, Statement, ops_in, pointee_of
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term
from formalera.domains.values.domain import Domain, V
from formalera.domains.values.intervals import INTERVALS, machine_range
from formalera.engine.interpret.fixpoint import interpret, next_invariant
from formalera.engine.interpret.refinement import Lane, Refinement, Structure

Before = Callable[[Domain[Any], str], Any]  # A domain's value for the elements of a buffer, as a launch finds them.
_KEEPS_AN_OPERAND = ("max", "min", "exchange")  # These atomics leave the old value or the new one.


class Launch:
    """The context of a transfer function. A domain runs to its fixpoint the first time that it is asked about."""

    def __init__(
        self,
        program: Block,
        grid: tuple[Term, Term, Term],
        facts: Facts,
        loaded: Sequence[Domain[Any]] = (),
        before: Before = lambda domain, buffer: domain.top,
        terms: Callable[[], Mapping[Register, Term]] = dict,
    ) -> None:
        self.program, self.grid = program, grid
        self.facts = facts  # What holds of the sizes.
        self._loaded, self._before, self._terms = {domain.name: domain for domain in loaded}, before, cache(terms)
        self._values: dict[Domain[Any], Mapping[Register, Any]] = {}
        self._running: list[Domain[Any]] = []  # Each has asked about the next.
        self._contents: dict[tuple[Domain[Any], str], Any] = {}

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """In the order of the text, with calls inlined. A DOT follows the operations that define it."""
        return tuple(part for op in ops_in(self.program) for part in (*op.definition, op))

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.program)

    def range_of(self, register: Register) -> Interval:
        """The interval domain's value, within the dtype. Floats are unbounded."""
        found = machine_range(register, self.values(INTERVALS).get(register, EVERYTHING))
        return machine_range(register, EVERYTHING) if found.is_empty else found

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

    def contents(self, domain: Domain[V], buffer: str) -> V:
        """What the launch finds in a buffer. For a lanewise domain, also what it stores there."""
        # A domain that is being solved sees its own guess so far. Anyone else waits for the fixpoint.
        values = self.values(domain) if domain.lanewise and domain not in self._running[-1:] else None
        if (domain, buffer) not in self._contents:
            stored = () if values is None else self._stored(domain, values, buffer)
            self._contents[domain, buffer] = reduce(domain.join, stored, self._before(domain, buffer))
        value: V = self._contents[domain, buffer]
        return value

    def values(self, domain: Domain[V]) -> Mapping[Register, V]:
        """A value for each register that covers every execution of it."""
        if domain in self._running:
            raise RecursionError(f"`{domain.name}` is asked for a value while it runs: queries may not form a cycle")
        if domain not in self._values:
            self._running.append(domain)
            try:
                self._values[domain] = self._solve(domain)
            finally:
                self._running.pop()
        return self._values[domain]

    def at(self, domain: Domain[V], statement: Statement) -> Refinement[V]:
        """A lanewise domain's values, under the branches that lead to a statement."""
        return Refinement(domain, self, self.structure, self.values(domain), self.structure.tests[statement])

    def stored(self, domain: Domain[V], buffer: str) -> Iterator[V]:
        """A lanewise domain's value for each write to the buffer."""
        return self._stored(domain, self.values(domain), buffer)

    def _stored(self, domain: Domain[V], values: Mapping[Register, V], buffer: str) -> Iterator[V]:
        for op in self.ops:
            if op.primitive in (Primitive.STORE, Primitive.ATOMIC) and pointee_of(op).buffer == buffer:
                here = Refinement(domain, self, self.structure, values, self.structure.tests[op])
                is_kept = op.primitive is Primitive.STORE or op.attribute.kind in _KEEPS_AN_OPERAND
                yield here.given(op.operands[1]).value(Lane.of(op.operands[2])) if is_kept else domain.top

    def _solve(self, domain: Domain[V]) -> Mapping[Register, V]:
        """A load may see any store of its launch, so the buffers are variables of a loop around the program."""
        for rounds in count():
            values = interpret(domain, self.program, self)
            read = [buffer for owner, buffer in self._contents if owner is domain and domain.lanewise]
            held = [self.contents(domain, buffer) for buffer in read]
            reached = [reduce(domain.join, self._stored(domain, values, b), v) for b, v in zip(read, held, strict=True)]
            if all(map(domain.leq, reached, held)):
                break
            self._contents.update(
                zip(((domain, b) for b in read), next_invariant(domain, held, reached, rounds), strict=True)
            )
        return values
