"""Runs a program in any domain. It sees nothing of the domain but its lattice and transfer functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.interval import EVERYTHING, Interval
from formalera.domains.core.primitives import Block, Branch, Call, Loop, Op, Primitive, Register, Return, While
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term
from formalera.domains.values.domain import Context, Domain, V
from formalera.domains.values.intervals import INTERVALS, machine_range

_JOINS_BEFORE_WIDENING = 2
_MOST_ROUNDS = 500  # For each variable of a loop. A widening that needs more is taken to be none.


class EndlessChain(Exception):
    """A domain's `widen` lets a chain ascend for ever."""


def counter_of(loop: Loop) -> Op:
    return Op(Primitive.COUNTER, loop.index, (loop.start, loop.stop, loop.step), None, loop.location)


class _Fixpoint(Generic[V]):
    def __init__(self, domain: Domain[V], context: Context) -> None:
        self.domain, self.context = domain, context
        self.values: dict[Register, V] = {}
        self.results: Sequence[Register] = ()  # Of the Call being run.

    def get(self, register: Register) -> V:
        return self.values.get(register, self.domain.bottom)

    def op(self, op: Op) -> None:
        if op.result is not None:
            self.values[op.result] = self.domain.apply(self.context, op, [self.get(r) for r in op.operands])

    def block(self, block: Block) -> None:
        for statement in block:
            match statement:
                case Op(definition=()):
                    self.op(statement)
                case Op():  # The definition always runs, since another domain may ask about its registers.
                    self.block(statement.definition)
                    if statement.primitive in self.domain.transfers:
                        self.op(statement)
                case Branch():
                    self.block(statement.then)
                    self.block(statement.otherwise)
                    for merge in statement.merges:
                        self.values[merge.result] = self.domain.join(self.get(merge.then), self.get(merge.otherwise))
                case Loop() | While():
                    self.loop(statement)
                case Call():
                    outer, self.results = self.results, statement.results
                    self.values.update(dict.fromkeys(self.results, self.domain.bottom))
                    self.block(statement.body)
                    self.results = outer
                case Return():
                    for result, value in zip(self.results, statement.values, strict=False):
                        self.values[result] = self.domain.join(self.get(result), self.get(value))

    def loop(self, loop: Loop | While) -> None:
        """Ascends with widening, then narrows once. The last run of the body sees the final invariant."""
        domain = self.domain
        if isinstance(loop, Loop):
            self.op(counter_of(loop))

        def after(invariant: list[V]) -> list[V]:
            check_deadline()
            self.values.update(zip((c.current for c in loop.carried), invariant, strict=True))
            self.block(loop.body if isinstance(loop, Loop) else loop.test + loop.body)
            return [domain.join(self.get(c.initial), self.get(c.next)) for c in loop.carried]

        invariant, rounds = [self.get(c.initial) for c in loop.carried], 0
        while not all(map(domain.leq, reached := after(invariant), invariant)):
            if rounds > _MOST_ROUNDS * len(invariant):
                raise EndlessChain(f"the values of {domain.name} still grow after {rounds} rounds of a loop")
            grow: Callable[[V, V], V] = domain.join if rounds < _JOINS_BEFORE_WIDENING else domain.widen
            invariant, rounds = list(map(grow, invariant, reached)), rounds + 1
        if not all(map(domain.leq, invariant, reached)):
            after(reached)
        self.values.update(zip((c.final for c in loop.carried), reached, strict=True))


def interpret(domain: Domain[V], program: Block, context: Context) -> Mapping[Register, V]:
    """A value for each register that covers every execution of it."""
    run = _Fixpoint(domain, context)
    run.block(program)
    return run.values


class Product:
    """The context of a transfer function. A domain runs to its fixpoint the first time that it is asked about."""

    def __init__(self, program: Block, grid: tuple[Term, Term, Term], facts: Facts) -> None:
        self.grid = grid
        self.facts = facts  # What holds of the sizes.
        self._program = program
        self._values: dict[Domain[Any], Mapping[Register, Any] | None] = {}  # None while it runs.

    def range_of(self, register: Register) -> Interval:
        """The interval domain's value, within the dtype. Floats are unbounded."""
        found = machine_range(register, self._solved(INTERVALS).get(register, EVERYTHING))
        return machine_range(register, EVERYTHING) if found.is_empty else found

    def _solved(self, domain: Domain[V]) -> Mapping[Register, V]:
        if domain not in self._values:
            self._values[domain] = None
            try:
                self._values[domain] = interpret(domain, self._program, self)
            finally:
                if self._values[domain] is None:
                    del self._values[domain]
        if (values := self._values[domain]) is None:
            raise RecursionError(f"`{domain.name}` is asked for a value while it runs: queries may not form a cycle")
        return values
