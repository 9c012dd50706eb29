"""What Triton's axis analysis knows of an integer tile. The meaning of `tl.multiple_of` depends on it.

`arange(64) + 64 * pid` has the contiguity 64: each aligned group of 64 lanes counts up by one. The same values,
loaded from memory, have the contiguity 1. Releases differ in what they find, so it is bounded from both sides.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import gcd

from formalera.domains.core.primitives import (
    Block,
    Branch,
    Carried,
    Loop,
    Merge,
    Op,
    Primitive,
    Register,
    While,
    statements,
)
from formalera.domains.terms import equal
from formalera.engine.lowering.emit.builder import Builder

_ANY = 1 << 62  # A power of two that the others divide.
_RESHAPES = frozenset(f"{kind}.{name}" for kind in ("tl", "tensor") for name in ("reshape", "view", "ravel"))


@dataclass(frozen=True, slots=True)
class Axis:
    """Along one axis of a tile. Each field is a power of two, and all but `most` are lower bounds."""

    contiguity: int = 1
    most: int = 1  # The contiguity is no greater.
    constancy: int = 1  # Each aligned group of this many lanes has one value.
    divisibility: int = 1  # Of the first value of each contiguous group.
    value: int | None = None  # Of a literal.

    def includes(self, other: Axis) -> bool:
        """Whether what this says is true of `other`."""
        sizes = other.contiguity == self.contiguity and other.most <= self.most and other.constancy >= self.constancy
        return sizes and other.divisibility >= self.divisibility


def power_in(n: int) -> int:
    """The greatest power of two that divides n."""
    return n & -n or _ANY


def _add(a: Axis, b: Axis) -> Axis:
    contiguity = max(gcd(a.contiguity, b.constancy), gcd(a.constancy, b.contiguity))
    # Where a group is cut short, the next starts within it.
    cut = [contiguity] if max(a.most, b.most) > contiguity else []
    return Axis(
        contiguity, max(a.most, b.most), gcd(a.constancy, b.constancy), gcd(a.divisibility, b.divisibility, *cut)
    )


def _subtract(a: Axis, b: Axis) -> Axis:
    return _add(a, b) if b.most == 1 else _unknown(a, b)


def _multiply(a: Axis, b: Axis) -> Axis:
    if 1 in (a.value, b.value):
        return b if a.value == 1 else a
    left, right = (x.divisibility if x.most == 1 else 1 for x in (a, b))
    return Axis(constancy=gcd(a.constancy, b.constancy), divisibility=min(left * right, _ANY))


def _remainder(size: int, a: Axis, b: Axis) -> Axis:
    if a.contiguity < size or b.constancy < size:
        return _unknown(a, b)
    return Axis(gcd(a.contiguity, a.divisibility, b.divisibility), a.most)


def _either(*arms: Axis) -> Axis:
    """A lane may take any arm, unless a literal one is an identity that the compiler removes."""
    return Axis(most=min((arm.most for arm in arms if arm.value is None), default=1))


def _unknown(*operands: Axis) -> Axis:
    return Axis(most=max((operand.most for operand in operands), default=1))


_BINARY: Mapping[Primitive, Callable[[Axis, Axis], Axis]] = {
    Primitive.ADD: _add,
    Primitive.SUBTRACT: _subtract,
    Primitive.MULTIPLY: _multiply,
    Primitive.MINIMUM: _either,
    Primitive.MAXIMUM: _either,
}
_HINTS: Mapping[str, Callable[[Axis, int], Axis]] = {
    "tl.multiple_of": lambda axis, n: replace(axis, divisibility=power_in(n)),
    "tl.max_contiguous": lambda axis, n: replace(axis, contiguity=power_in(n), most=power_in(n)),
    "tl.max_constancy": lambda axis, n: replace(axis, constancy=power_in(n)),
}


class Axes:
    def __init__(self, b: Builder, program: Block) -> None:
        self._b, self.reshapes = b, not _RESHAPES.isdisjoint(b.features)
        self._known: dict[tuple[Register, int], Axis] = {}
        self._definitions: dict[Register, Op | Loop | Carried | Merge] = {}
        for statement in statements(program):
            if isinstance(statement, Op) and statement.result:
                self._definitions[statement.result] = statement
            if isinstance(statement, Loop):
                self._definitions[statement.index] = statement
            for merge in statement.merges if isinstance(statement, Branch) else ():
                self._definitions[merge.result] = merge
            for variable in statement.carried if isinstance(statement, Loop | While) else ():
                self._definitions[variable.current] = self._definitions[variable.final] = variable

    def of(self, register: Register, axis: int) -> Axis:
        """`axis` counts from the end, -1 being the last, as it does when tiles broadcast."""
        if (register, axis) not in self._known:
            size = register.shape[axis] if -axis <= len(register.shape) else 1
            found = self._derived(register, axis, size)
            for hint in self._b.hints.get(register, ()):
                if not register.shape or -axis <= len(register.shape):
                    found = _HINTS[hint.name](found, hint.amounts[axis if register.shape else 0])
            if size == 1:  # It is broadcast along this axis.
                found = Axis(1, 1, _ANY, 1 if register.shape else found.divisibility, found.value)
            self._known[register, axis] = replace(
                found, contiguity=min(found.contiguity, size), most=min(found.most, size)
            )
        return self._known[register, axis]

    def _derived(self, register: Register, axis: int, size: int) -> Axis:
        match self._definitions.get(register):
            case Op() as op if register.dtype.is_integer and (size > 1 or not register.shape):
                return self._computed(op, register, axis, size)
            case Loop() as loop:
                return Axis(divisibility=gcd(*(self.of(r, axis).divisibility for r in (loop.start, loop.step))))
            case Merge() as merge:
                a, b = self.of(merge.then, axis), self.of(merge.otherwise, axis)
                if a.contiguity == a.most == b.contiguity == b.most:
                    return Axis(
                        a.contiguity, a.most, gcd(a.constancy, b.constancy), gcd(a.divisibility, b.divisibility)
                    )
            case Carried() as variable if register is variable.final:
                return self.of(variable.current, axis)
            case Carried() as variable:  # What holds at the start, if an iteration keeps it.
                start, before = replace(self.of(variable.initial, axis), value=None), dict(self._known)
                for guess in start, replace(start, divisibility=1):
                    self._known[register, axis] = guess
                    is_kept = guess.includes(self.of(variable.next, axis))
                    self._known = dict(before)
                    if is_kept:
                        return guess
        return Axis(most=size)

    def _computed(self, op: Op, result: Register, axis: int, size: int) -> Axis:
        match op.primitive:
            case Primitive.LITERAL:
                return Axis(divisibility=power_in(op.attribute), value=op.attribute)
            case Primitive.SCALAR:
                is_told = result not in self._b.unspecialised and self._b.proves(equal(op.attribute % 16, 0))
                return Axis(divisibility=16 if is_told else 1)
            case Primitive.INDEX:
                return Axis(size, size, 1, _ANY)
            case Primitive.LOAD | Primitive.ATOMIC | Primitive.SCAN | Primitive.PROGRAM:
                return Axis()
            case Primitive.CAST | Primitive.BROADCAST if op.operands[0].dtype.is_integer:
                return self.of(op.operands[0], axis)
            case Primitive.RESHAPE if not self.reshapes:
                ours, theirs = (_long_axes(tile) for tile in (result, op.operands[0]))
                if [result.shape[d] for d in ours] == [op.operands[0].shape[d] for d in theirs]:
                    return self.of(op.operands[0], theirs[ours.index(axis)])
            case Primitive.SELECT:
                return _unknown(*(self.of(arm, axis) for arm in op.operands[1:]))
            case Primitive.REMAINDER:
                return _remainder(size, *(self.of(operand, axis) for operand in op.operands))
            case primitive if primitive in _BINARY:
                return _BINARY[primitive](*(self.of(operand, axis) for operand in op.operands))
        return Axis(most=size)


def _long_axes(tile: Register) -> list[int]:
    return [axis for axis in range(-len(tile.shape), 0) if tile.shape[axis] > 1]
