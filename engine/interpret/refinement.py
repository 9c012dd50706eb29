"""What a lanewise domain knows of registers in the lanes where some tests have given outcomes.

Under `x < n`, the domain's own `refine` narrows `x` and `n`. What was computed from them lane by lane is then
computed again, so `tl.where(x < 0, 0, 2 * x)` and `tl.store(p + 2 * x, v, mask=x >= 0)` both see `2 * x >= 0`.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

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

P = Primitive
_MOVES = frozenset({P.BROADCAST, P.RESHAPE, P.PERMUTE, P.GATHER})  # Each lane is one of the first operand's.
_ELEMENTWISE = frozenset(
    {P.ADD, P.SUBTRACT, P.MULTIPLY, P.NEGATE, P.ABS, P.MINIMUM, P.MAXIMUM, P.DIVIDE, P.MATH, P.QUOTIENT, P.REMAINDER}
    | {P.AND, P.OR, P.XOR, P.NOT, P.SHIFT_LEFT, P.SHIFT_RIGHT, P.LESS, P.LESS_EQUAL, P.EQUAL}
    | {P.SELECT, P.CAST, P.BROADCAST, P.LOAD}
)
_PURE = _ELEMENTWISE - {P.LOAD} | {P.LITERAL, P.SCALAR, P.PROGRAM, P.INDEX, P.RESHAPE}


def long_axes(register: Register) -> tuple[int, ...]:
    """Those longer than 1, counted from the last, as broadcasting does."""
    return tuple(len(register.shape) - axis for axis, n in enumerate(register.shape) if n > 1)


class Lane(NamedTuple):
    """The lane of a register that one lane of some tile is computed from. `x[:, None]` and `x[None, :]` differ."""

    register: Register
    axes: tuple[int, ...]  # For each of the register's long axes, the axis of that tile along which it runs.

    @staticmethod
    def of(register: Register) -> Lane:
        return Lane(register, long_axes(register))


Test = tuple[Lane, bool]


class Structure:
    """The operation that defines each register, and the tests that hold wherever each statement runs."""

    def __init__(self, program: Block) -> None:
        self.definitions: dict[Register, Op] = {}
        self.tests: dict[Statement, frozenset[Test]] = {}
        self._numbers: dict[Register, Register] = {}  # Value numbering: each `i < n` is the same test.
        self._firsts: dict[Hashable, Register] = {}
        self._read(program, frozenset())

    def _read(self, block: Block, tests: frozenset[Test]) -> None:
        for statement in block:
            self.tests[statement] = tests
            match statement:
                case Op(result=Register() as result):
                    self._read(statement.definition, tests)
                    self.definitions[result] = statement
                    if statement.primitive in _PURE:
                        operands = (self._numbers.get(r, r) for r in statement.operands)
                        attribute = statement.attribute, str(statement.attribute)  # 0.0 == -0.0
                        key = statement.primitive, result.dtype, result.shape, attribute, *operands
                        self._numbers[result] = self._firsts.setdefault(key, result)
                case Branch():
                    condition, outer = Lane.of(statement.condition), tests
                    for outcome, arm in ((True, statement.then), (False, statement.otherwise)):
                        self._read(arm, outer | {(condition, outcome)})
                        if arm and isinstance(arm[-1], Return):
                            tests |= {(condition, not outcome)}
                case While():
                    self._read(statement.test, tests)
                    self._read(statement.body, tests | {(Lane.of(statement.condition), True)})
                case Loop() | Call():
                    self._read(statement.body, tests)

    def operands(self, lane: Lane) -> tuple[Lane, ...]:
        """The lanes that this one is computed from. Empty if it takes more than one lane of an operand."""
        if (op := self.definitions.get(lane.register)) is None:
            return ()
        if op.primitive in _ELEMENTWISE:
            along = dict(zip(long_axes(lane.register), lane.axes, strict=True))
            return tuple(Lane(r, tuple(along[axis] for axis in long_axes(r))) for r in op.operands)
        extents = [[n for n in register.shape if n > 1] for register in (lane.register, *op.operands)]
        return (Lane(op.operands[0], lane.axes),) if op.primitive is P.RESHAPE and extents[0] == extents[1] else ()

    def source(self, lane: Lane) -> Lane:
        """The same lane, before it was broadcast or given new axes."""
        while (operands := self.operands(lane)) and self.definitions[lane.register].primitive in _MOVES:
            lane = operands[0]
        return lane

    def key(self, lane: Lane) -> Lane:
        """Lanes with one key hold one number."""
        register, axes = self.source(lane)
        return Lane(self._numbers.get(register, register), axes)

    def slice(self, register: Register) -> list[Lane]:
        """Its own lane, and all that this is computed from since the loads."""
        lanes = [Lane.of(register)]
        for lane in lanes:  # Grows as it is read.
            if (operands := self.operands(lane)) and self.definitions[lane.register].primitive is not P.LOAD:
                lanes += [operand for operand in operands if operand not in lanes]
        return lanes


@dataclass(eq=False)
class Refinement(Generic[V]):
    """A view of `values`, each of which covers every execution of its register, from where the `tests` hold."""

    domain: Domain[V]
    context: Context
    structure: Structure
    values: Mapping[Register, V]
    tests: frozenset[Test]

    def __post_init__(self) -> None:
        self._outcomes: dict[Lane, bool] = {}
        self._narrowed: dict[Lane, V] = {}
        self._known: dict[Lane, V] = {}
        for lane, outcome in sorted(self.tests, key=lambda test: (test[0].register.number, test[1])):
            self._assume(lane, outcome)

    def given(self, condition: Register, outcome: bool = True) -> Refinement[V]:
        return replace(self, tests=self.tests | {(Lane.of(condition), outcome)})

    def _assume(self, lane: Lane, outcome: bool) -> None:
        lane, key = self.structure.source(lane), self.structure.key(lane)
        if key in self._outcomes:
            return
        self._outcomes[key] = outcome
        if not (operands := self.structure.operands(lane)):
            return
        op = self.structure.definitions[lane.register]
        if op.primitive in (P.NOT, P.AND if outcome else P.OR):
            for operand in operands:
                self._assume(operand, outcome != (op.primitive is P.NOT))
        elif op.primitive in self.domain.refiners:
            values = [*map(self.value, operands)]
            if not any(self.domain.leq(value, self.domain.bottom) for value in values):
                narrowed = self.domain.refiners[op.primitive](self.context, op, outcome, *values)
                self._narrowed.update(zip(map(self.structure.key, operands), narrowed, strict=True))
        self._known.clear()

    def _outcome(self, lane: Lane) -> bool | None:
        lane, key = self.structure.source(lane), self.structure.key(lane)
        op = self.structure.definitions.get(lane.register)
        if key in self._outcomes or op is None:
            return self._outcomes.get(key)
        if op.primitive is P.AND and all(map(self._outcome, self.structure.operands(lane))):
            return True
        return bool(op.attribute) if op.primitive is P.LITERAL else None

    def value(self, lane: Lane) -> V:
        if (key := self.structure.key(lane)) in self._narrowed:
            return self._narrowed[key]
        if lane not in self._known:
            value = self.values.get(lane.register, self.domain.top)
            op, operands = self.structure.definitions.get(lane.register), self.structure.operands(lane)
            if op and operands and not self.tests <= self.structure.tests[op]:
                again = self._apply(op, operands, [*map(self.value, operands)])
                value = again if self.domain.leq(again, value) else value
            self._known[lane] = value
        return self._known[lane]

    def result(self, op: Op) -> V:
        """The value of an operation that runs here. Each side of a choice is seen under its own outcome."""
        lanes = [*map(Lane.of, op.operands)]
        views = [self] * len(lanes)
        if op.primitive is P.SELECT and op.primitive not in self.domain.transfers:
            views[1:] = (self.given(op.operands[0], outcome) for outcome in (True, False))
        return self._apply(op, lanes, [view.value(lane) for view, lane in zip(views, lanes, strict=True)])

    def _apply(self, op: Op, operands: Sequence[Lane], values: list[V]) -> V:
        domain = self.domain
        if op.primitive in domain.transfers or op.primitive not in (*_MOVES, P.SELECT, P.LOAD):
            value = domain.apply(self.context, op, values)
            # Numbers give a number, if only an undefined one. Bottom here would prove anything.
            is_lost = domain.leq(value, domain.bottom) and not any(domain.leq(v, domain.bottom) for v in values)
            return domain.top if is_lost else value
        if op.primitive in _MOVES:
            return values[0]
        if op.primitive is P.SELECT:
            test, then, otherwise = operands[0], values[1], values[2]
        else:
            test, then = operands[1], self.context.contents(domain, op.attribute.buffer)
            otherwise = values[2] if len(values) > 2 else then  # An undefined value may be any: see `lemmas`.
        outcome = self._outcome(test)
        return domain.join(then, otherwise) if outcome is None else then if outcome else otherwise
