"""Runs a program in any domain. It sees nothing of the domain but its lattice and transfer functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Generic

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import (
    Block,
    Branch,
    Call,
    Loop,
    Op,
    Primitive,
    Register,
    Return,
    Statement,
    While,
)
from formalera.domains.values.domain import Context, Domain, V
from formalera.engine.interpret.refinement import Lane, Refinement, Structure


class EndlessChain(Exception):
    """A domain's `widen` lets a chain ascend for ever."""


def next_invariant(domain: Domain[V], invariant: list[V], reached: list[V], rounds: int) -> list[V]:
    """The next guess at an invariant: by joins at first, and then by widening."""
    if rounds > LIMITS.widenings * len(invariant):
        growth = f"the values of {domain.name} still grow after {rounds} rounds of a loop"
        raise EndlessChain(f"{growth} {LIMITS.cite('widenings')}")
    return list(map(domain.join if rounds < LIMITS.joins else domain.widen, invariant, reached))


def counter_of(loop: Loop) -> Op:
    return Op(Primitive.COUNTER, loop.index, (loop.start, loop.stop, loop.step), None, loop.location)


class _Fixpoint(Generic[V]):
    def __init__(self, domain: Domain[V], program: Block, context: Context) -> None:
        self.domain, self.context = domain, context
        self.values: dict[Register, V] = {}
        self.results: Sequence[Register] = ()  # Of the Call being run.
        self.structure = Structure(program) if domain.lanewise else None

    def get(self, register: Register) -> V:
        return self.values.get(register, self.domain.bottom)

    def op(self, op: Op) -> None:
        if op.result is not None and self.structure and op in self.structure.tests:
            self.values[op.result] = self.at(op).result(op)
        elif op.result is not None:
            self.values[op.result] = self.domain.apply(self.context, op, [self.get(r) for r in op.operands])

    def at(self, statement: Statement) -> Refinement[V]:
        assert self.structure
        return Refinement(self.domain, self.context, self.structure, self.values, self.structure.tests[statement])

    def after_arm(self, branch: Branch, outcome: bool, register: Register) -> V:
        if not self.structure:
            return self.get(register)
        return self.at(branch).given(branch.condition, outcome).value(Lane.of(register))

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
                        then = self.after_arm(statement, True, merge.then)
                        otherwise = self.after_arm(statement, False, merge.otherwise)
                        self.values[merge.result] = self.domain.join(then, otherwise)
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
            invariant, rounds = next_invariant(domain, invariant, reached, rounds), rounds + 1
        if not all(map(domain.leq, invariant, reached)):
            after(reached)
        self.values.update(zip((c.final for c in loop.carried), reached, strict=True))


def interpret(domain: Domain[V], program: Block, context: Context) -> Mapping[Register, V]:
    """A value for each register that covers every execution of it."""
    run = _Fixpoint(domain, program, context)
    run.block(program)
    return run.values
