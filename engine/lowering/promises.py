"""Turns each hint into a promise at the definition of its value.

A hint is an attribute of the operation that computes the value, so it holds on every path from there, wherever
the call stands.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from formalera.domains.core.dtypes import BOOL, I32
from formalera.domains.core.primitives import Block, Branch, Call, Loop, Op, Primitive, Register, Statement, While
from formalera.engine.lowering.contiguity import Axes
from formalera.engine.lowering.emit.builder import Builder, Hint
from formalera.engine.lowering.emit.operators import arithmetic

_UNSURE = "which lanes the compiler takes for consecutive (`tl.max_contiguous` would tell it)"


def _within_group(b: Builder, tile: Register, axis: int, length: int) -> Register:
    return b.map(Primitive.REMAINDER, b.lanes(tile.shape, axis), b.number(min(length, tile.shape[axis]), I32))


def _multiple_of(b: Builder, axes: Axes, tile: Register, hint: Hint) -> None:
    """On a tile, it speaks of the first lane of each group that the compiler knows to be consecutive."""
    for axis, divisor in enumerate(hint.amounts):
        amount = tile if hint.unit == 1 else arithmetic(b, "*", tile, hint.unit)
        holds = arithmetic(b, "==", arithmetic(b, "%", amount, divisor), 0)
        if tile.shape:
            known = axes.of(tile, axis - len(tile.shape))
            surely, maybe = (
                arithmetic(b, ">", _within_group(b, tile, axis, n), 0) for n in (known.contiguity, known.most)
            )
            if known.contiguity < known.most:  # A lane that does not continue its neighbour starts a group for sure.
                before = arithmetic(b, "max", arithmetic(b, "-", b.lanes(tile.shape, axis), 1), 0)
                continues = arithmetic(b, "==", tile, arithmetic(b, "+", b.gather(tile, before, axis), 1))
                b.promise(_any(b, holds, b.map(Primitive.AND, maybe, continues)), hint.text(axis))
                holds = _any(b, holds, b.opaque(_UNSURE, BOOL))
            holds = _any(b, holds, surely)
            if hint.unit > 1 and tile.shape[axis] > 1 and known.most == 1 and _keeps_its_runs(b, axes, tile):
                holds = _any(b, holds, _varies(b, tile, axis))
        b.promise(holds, hint.text(axis))


def _keeps_its_runs(b: Builder, axes: Axes, pointers: Register) -> bool:
    """Whether they are consecutive along some axis, and no pointers made from them can be along another.

    If they are along none, a new axis inherits their alignment. A reshape or a later hint can make runs too.
    """
    later = (hint for tile, own in b.hints.items() if tile is not pointers for hint in own if hint.unit > 1)
    has_runs = any(axes.of(pointers, axis).contiguity > 1 for axis in range(-len(pointers.shape), 0))
    return has_runs and not axes.reshapes and all(hint.name != "tl.max_contiguous" for hint in later)


def _varies(b: Builder, pointers: Register, axis: int) -> Register:
    """Along an axis on which they are neither consecutive nor repeated, no sum with an offset is known to be
    consecutive either. Only a run of consecutive pointers is accessed at once, so nothing reads their alignment.
    """
    first = arithmetic(b, "*", b.lanes(pointers.shape, axis), 0)
    second = arithmetic(b, "+", first, 1)
    return arithmetic(b, "!=", b.gather(pointers, first, axis), b.gather(pointers, second, axis))


def _any(b: Builder, first: Register, second: Register) -> Register:
    return b.map(Primitive.OR, first, second)


def _groups(b: Builder, tile: Register, hint: Hint, *, rising: bool) -> None:
    """Each aligned group of lanes counts up from its first, or repeats it."""
    for axis, length in enumerate(hint.amounts):
        within = _within_group(b, tile, axis, length)
        expected = b.gather(tile, b.map(Primitive.SUBTRACT, b.lanes(tile.shape, axis), within), axis)
        if rising:
            expected = b.map(Primitive.ADD, expected, b.cast(within, tile.dtype))
        b.promise(b.map(Primitive.EQUAL, tile, expected), hint.text(axis))


def with_promises(b: Builder, program: Block) -> Block:
    if not b.hints:
        return program
    axes = Axes(b, program)

    def promises(defined: Iterable[Register]) -> Block:
        with b.block() as emitted:
            for tile, hint in ((r, hint) for r in defined for hint in b.hints.get(r, ())):
                b.location = hint.location
                if hint.name == "tl.multiple_of":
                    _multiple_of(b, axes, tile, hint)
                else:
                    _groups(b, tile, hint, rising=hint.name == "tl.max_contiguous")
        return tuple(emitted)

    def placed(block: Block) -> Block:
        return tuple(part for statement in block for part in followed(statement))

    def followed(statement: Statement) -> Block:
        match statement:
            case Op(result=Register() as result) if len(b.copies.get(result, ())) != 1:  # A copy's source has it.
                return statement, *promises([result])
            case Branch():
                arms = replace(statement, then=placed(statement.then), otherwise=placed(statement.otherwise))
                return arms, *promises(merge.result for merge in statement.merges)
            case Call():
                return replace(statement, body=placed(statement.body)), *promises(statement.results)
            case Loop() | While():
                start, loop = promises(variable.current for variable in statement.carried), statement
                if isinstance(loop, While):
                    loop, start = replace(loop, test=start + placed(loop.test)), ()
                return replace(loop, body=start + placed(loop.body)), *promises(v.final for v in loop.carried)
        return (statement,)

    return placed(program)
