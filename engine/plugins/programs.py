"""Random well-typed programs of primitives, and their concrete runs, for testing a domain."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from formalera.domains.core.dtypes import BOOL, F16, F32, I8, I32, I64, U8, U32, DType
from formalera.domains.core.primitives import (
    Block,
    Branch,
    Carried,
    Combiner,
    Location,
    Loop,
    Merge,
    Op,
    Pointee,
    Primitive,
    Register,
    Statement,
)
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, Term, const, equal, var
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.refute.replay import Arithmetic, Inconclusive
from formalera.engine.refute.replay.layout import Layout
from formalera.engine.refute.replay.operations import MATH
from formalera.engine.refute.replay.program import LaunchState, Program
from formalera.engine.refute.replay.records import Budget
from formalera.engine.refute.replay.registers import Registers
from formalera.engine.refute.replay.tiles import Array, Flaw, Tile
from formalera.engine.refute.replay.writes import CellRange

P = Primitive
Shape = tuple[int, ...]
SIZE = var("N")
_INTEGERS, _FLOATS = (I32, I32, I32, I64, I8, U8, U32), (F32, F32, F16)
_ELEMENTS = 64  # Of each buffer.
_SMALL = (0, 1, 1, 2, 3, 4, 8, 16, 100, -1, -2, -16)
_REALS = (0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e4, -1e-3, math.inf, -math.inf, math.nan)
_ON_NUMBERS = (P.ADD, P.SUBTRACT, P.MULTIPLY, P.MINIMUM, P.MAXIMUM, P.LESS, P.LESS_EQUAL, P.EQUAL, P.NEGATE, P.ABS)
_ELEMENTWISE: dict[Primitive, tuple[DType, ...]] = {
    **dict.fromkeys(_ON_NUMBERS, _INTEGERS + _FLOATS),
    **dict.fromkeys((P.QUOTIENT, P.REMAINDER, P.SHIFT_LEFT, P.SHIFT_RIGHT), _INTEGERS),
    **dict.fromkeys((P.AND, P.OR, P.XOR, P.NOT), (*_INTEGERS, BOOL)),
    **dict.fromkeys((P.DIVIDE, P.MATH), _FLOATS),
}


@dataclass(frozen=True, slots=True)
class Generated:
    program: Block
    grid: tuple[Term, Term, Term]
    facts: Facts
    sizes: range  # The values of SIZE at which the facts hold.


def _values_of(dtype: DType) -> list[Any]:
    if not dtype.is_integer:
        return list(_REALS) if dtype.is_float else [False, True]
    least, greatest = dtype.limits
    return [n for n in (*_SMALL, least, greatest, greatest // 2 + 1) if least <= n <= greatest]


class _ProgramMaker:
    def __init__(self, rng: random.Random, favoured: Collection[Primitive]) -> None:
        self.rng, self.numbers = rng, itertools.count(1)
        self.statements: list[Statement] = []
        self.visible: list[Register] = []
        self.choices = [*_ELEMENTWISE, *_MAKERS]
        self.weights = [6 if primitive in favoured else 1 for primitive in self.choices]

    def register(self, dtype: DType, shape: Shape) -> Register:
        return Register(next(self.numbers), dtype, shape)

    def op(self, primitive: Primitive, dtype: DType, shape: Shape, *operands: Register, attribute: Any = None) -> Op:
        result = self.register(dtype, shape)
        return Op(primitive, result, operands, attribute, Location("<generated>", result.number))

    def emit(self, *parts: Any, attribute: Any = None) -> Register:
        self.statements.append(op := self.op(*parts, attribute=attribute))
        self.visible.append(op.out)
        return op.out

    def literal(self, dtype: DType, value: Any = None) -> Register:
        return self.emit(P.LITERAL, dtype, (), attribute=self.rng.choice(_values_of(dtype)) if value is None else value)

    def pick(self, dtypes: Collection[DType] = (), fits: Callable[[Shape], bool] = lambda shape: True) -> Register:
        """Most often a recent one, so that chains form."""
        found = [r for r in self.visible if (not dtypes or r.dtype in dtypes) and fits(r.shape)]
        if found and (self.rng.random() < 0.85 or not fits(())):
            return self.rng.choice(found[-self.rng.choice((2, 5, 100)) :])
        return self.literal(self.rng.choice([*dtypes] or _INTEGERS))

    def tile(self) -> Register:
        return self.pick((*_INTEGERS, *_FLOATS), bool)

    def beside(self, dtype: DType, shape: Shape) -> Register:
        return self.pick([dtype], lambda other: _common(shape, other) is not None)

    def like(self, register: Register) -> Register:
        found = self.pick([register.dtype], lambda shape: _common(shape, register.shape) == register.shape)
        return found if found.shape == register.shape else self.emit(P.BROADCAST, found.dtype, register.shape, found)

    def elementwise(self, primitive: Primitive, first: Register | None = None) -> Register:
        operands = [a := first or self.pick(_ELEMENTWISE[primitive])]
        if primitive in (P.SHIFT_LEFT, P.SHIFT_RIGHT) and self.rng.random() < 0.8:
            operands.append(self.literal(a.dtype, self.rng.randrange(a.dtype.bits)))
        elif primitive not in (P.NEGATE, P.ABS, P.NOT, P.MATH):
            operands.append(self.like(a) if first else self.beside(a.dtype, a.shape))
        dtype = BOOL if primitive in (P.LESS, P.LESS_EQUAL, P.EQUAL) else a.dtype
        attributes: Mapping[Primitive, list[Any]] = {
            P.MATH: [*MATH],
            P.MINIMUM: [False, True],
            P.MAXIMUM: [False, True],
        }
        shape = _common(a.shape, operands[-1].shape)
        return self.emit(
            primitive, dtype, shape, *operands, attribute=self.rng.choice(attributes.get(primitive, [None]))
        )

    def select(self) -> None:
        a = self.pick()
        b = self.beside(a.dtype, a.shape)
        test = self.elementwise(self.rng.choice((P.LESS, P.EQUAL)), a) if a.dtype != BOOL else a
        condition = self.rng.choice((test, self.pick([BOOL], lambda shape: shape in ((), a.shape))))
        self.emit(P.SELECT, a.dtype, _common(a.shape, b.shape), condition, *self.rng.sample((a, b), 2))

    def cast(self) -> None:
        a = self.pick()
        self.emit(P.CAST, self.rng.choice([d for d in (*_INTEGERS, *_FLOATS, BOOL) if d != a.dtype]), a.shape, a)

    def broadcast(self) -> None:
        a = self.pick()
        self.emit(P.BROADCAST, a.dtype, tuple(4 if n == 1 else n for n in (1, *a.shape)[-2:]), a)

    def reshape(self) -> None:
        count = math.prod((a := self.tile()).shape)
        shapes = [(count,), (count, 1), (1, count), (2, count // 2), a.shape[::-1]]
        self.emit(P.RESHAPE, a.dtype, self.rng.choice([s for s in shapes if math.prod(s) == count]), a)

    def permute(self) -> None:
        a = self.tile()
        self.emit(P.PERMUTE, a.dtype, a.shape[::-1], a, attribute=tuple(reversed(range(len(a.shape)))))

    def gather(self) -> None:
        axis = self.rng.randrange(len((a := self.tile()).shape))
        index = self.emit(
            P.AND, I32, a.shape, self.like(self.register(I32, a.shape)), self.literal(I32, a.shape[axis] - 1)
        )
        self.emit(P.GATHER, a.dtype, a.shape, a, index, attribute=axis)

    def reduce(self, primitive: Primitive) -> None:
        axis = self.rng.randrange(len((a := self.tile()).shape))
        kind, reverse = self.rng.choice(("sum", "max", "min")), self.rng.random() < 0.5
        if primitive is P.SCAN:
            self.emit(P.SCAN, a.dtype, a.shape, a, attribute=(kind, axis, reverse))
            return
        attribute: tuple[Any, int] = (kind, axis)
        if primitive is P.COMBINE:
            pair, how = [self.register(a.dtype, ()) for _ in "ab"], self.rng.choice((P.ADD, P.MULTIPLY, P.MAXIMUM))
            merge = self.op(how, a.dtype, (), *pair, attribute=reverse if how is P.MAXIMUM else None)
            attribute = Combiner((pair[0],), (pair[1],), (merge.out,), (merge,), axis, None), 0
        self.emit(primitive, a.dtype, a.shape[:axis] + a.shape[axis + 1 :], a, attribute=attribute)

    def dot(self) -> None:
        a = self.pick((F32, F16, I8))
        rows, inner = (4 if n == 1 else n for n in (1, 1, *a.shape)[-2:])
        left, right = (self.like(self.register(a.dtype, shape)) for shape in ((rows, inner), (inner, 4)))
        self.emit(P.DOT, I32 if a.dtype == I8 else self.rng.choice((a.dtype, F32)), (rows, 4), left, right)

    def load(self, dtype: DType | None = None) -> None:
        dtype, index = dtype or self.rng.choice(_INTEGERS + _FLOATS), self.pick([I32], bool)
        inside = self.emit(P.AND, I32, index.shape, index, self.literal(I32, _ELEMENTS - 1))
        offset = self.emit(P.CAST, I64, index.shape, inside)
        mask = self.pick([BOOL], lambda shape: shape in ((), index.shape))
        pointee = Pointee(dtype.name, dtype.name)
        self.emit(P.LOAD, dtype, index.shape, offset, mask, self.literal(dtype), attribute=pointee)

    def scalar(self) -> None:
        self.emit(P.SCALAR, self.rng.choice((I32, I64, I8)), (), attribute=SIZE * self.rng.choice((1, 1, 4, -3)))

    @contextmanager
    def scope(self) -> Iterator[list[Statement]]:
        outer, self.statements, self.visible = (self.statements, self.visible), [], [*self.visible]
        yield self.statements
        self.statements, self.visible = outer

    def loop(self, depth: int) -> None:
        bounds = [self.literal(I32, self.rng.choice(ends)) for ends in ((0, 2, 8), (0, 9, 12), (1, 2, 4))]
        initials = [self.pick((*_INTEGERS, *_FLOATS)) for _ in range(self.rng.randint(1, 2))]
        index, currents = self.register(I32, ()), [self.register(r.dtype, r.shape) for r in initials]
        with self.scope() as body:
            self.visible += [index, *currents]
            self.block(3, depth)
            steps = (self.rng.choice((P.ADD, P.ADD, P.SUBTRACT, P.MULTIPLY, P.MAXIMUM, None)) for _ in currents)
            nexts = [
                self.elementwise(step, r) if step else self.like(r) for step, r in zip(steps, currents, strict=True)
            ]
        finals = [self.register(r.dtype, r.shape) for r in initials]
        carried = tuple(
            Carried(f"v{n}", *rs) for n, rs in enumerate(zip(initials, currents, nexts, finals, strict=True))
        )
        start, stop, step = bounds
        self.statements.append(Loop(index, start, stop, step, False, carried, tuple(body), Location("<generated>", 0)))
        self.visible += finals

    def branch(self, depth: int) -> None:
        condition = self.emit(P.LESS, BOOL, (), *(self.pick([I32], lambda shape: not shape) for _ in "ab"))
        model, arms = self.pick(), []
        for _ in "ab":
            with self.scope() as arm:
                self.block(2, depth)
                arms.append((self.like(model), arm))
        (a, then), (b, otherwise) = arms
        merge = Merge(self.register(model.dtype, model.shape), a, b)
        self.statements.append(Branch(condition, tuple(then), tuple(otherwise), (merge,), Location("<generated>", 0)))
        self.visible.append(merge.result)

    def block(self, length: int, depth: int) -> None:
        for primitive in self.rng.choices(self.choices, self.weights, k=length):
            if depth and self.rng.random() < 0.12:
                self.rng.choice((self.loop, self.branch))(depth - 1)
            elif primitive in _ELEMENTWISE:
                self.elementwise(primitive)
            else:
                _MAKERS[primitive](self)


_MAKERS: dict[Primitive, Callable[[_ProgramMaker], object]] = {
    P.SELECT: _ProgramMaker.select,
    P.CAST: _ProgramMaker.cast,
    P.BROADCAST: _ProgramMaker.broadcast,
    P.RESHAPE: _ProgramMaker.reshape,
    P.PERMUTE: _ProgramMaker.permute,
    P.GATHER: _ProgramMaker.gather,
    P.LOAD: _ProgramMaker.load,
    P.SCALAR: _ProgramMaker.scalar,
    P.PROGRAM: lambda g: g.emit(P.PROGRAM, I32, (), attribute=g.rng.randrange(2)),
    P.INDEX: lambda g: g.emit(P.INDEX, I32, (g.rng.choice((2, 4, 4, 8)),)),
    P.FOLD: lambda g: g.reduce(P.FOLD),
    P.SCAN: lambda g: g.reduce(P.SCAN),
    P.COMBINE: lambda g: g.reduce(P.COMBINE),
    P.DOT: _ProgramMaker.dot,
}


def _common(a: Shape, b: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        return None


def generate(rng: random.Random, favoured: Collection[Primitive]) -> Generated:
    generator = _ProgramMaker(rng, favoured)
    for primitive in (P.INDEX, P.PROGRAM, P.SCALAR):
        _MAKERS[primitive](generator)
    generator.load(F32)
    generator.block(16, depth=2)
    step = rng.choice((1, 1, 4, 16))
    sizes = range(first := step * rng.choice((1, 7, 30)), first + step * rng.choice((1, 5, 40)), step)
    facts = Facts.of((first <= SIZE) & (sizes[-1] >= SIZE) & equal(SIZE % step, 0))
    return Generated(tuple(generator.statements), (SIZE, const(3), ONE), facts, sizes)


Observer = Callable[[Register, Mapping[Register, Array]], None]  # Is shown each register as it gets a defined value.


class ObservedRegisters(Registers):
    def __init__(self, arithmetic: Arithmetic, observe: Observer) -> None:
        super().__init__(arithmetic)
        self._observe, self._defined = observe, dict[Register, Array]()

    def __setitem__(self, register: Register, tile: Tile) -> None:
        self.update([(register, tile)])

    def update(self, pairs: Iterable[tuple[Register, Tile]]) -> None:  # type: ignore[override]
        super().update(assigned := dict(pairs))
        for register, tile in assigned.items():
            self._defined[register] = tile.values
            if tile.lanes(Flaw.UNDEFINED, Flaw.UNMODELLED).any():
                del self._defined[register]
        for register in (register for register in assigned if register in self._defined):
            self._observe(register, self._defined)


def run(generated: Generated, size: int, rng: random.Random, observe: Observer) -> None:
    """One program at one size, with integers that wrap and floats that round."""
    arithmetic = Arithmetic(machine=True)
    contents = {
        dtype.name: np.array(rng.choices(_values_of(dtype), k=_ELEMENTS), arithmetic.storage(dtype))
        for dtype in dict.fromkeys(_INTEGERS + _FLOATS)
    }
    contents[F16.name] = F16.round(contents[F16.name]).astype(np.float32)
    launch = LaunchState(
        (size, 3, 1),
        arithmetic,
        Budget(20_000),
        lambda term: evaluate(term, {SIZE: size}),
        lambda buffer: Layout(0, (_ELEMENTS,), (1,)),
        lambda buffer, offsets, reader: CellRange(Tile(contents[buffer][offsets])),
    )
    program = Program(launch, (rng.choice((0, size - 1, rng.randrange(size))), rng.randrange(3), 0))
    program._registers = ObservedRegisters(arithmetic, observe)
    with suppress(Inconclusive):
        program.run(generated.program)
