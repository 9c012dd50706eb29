"""One program's registers, and the operations that need nothing else."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from formalera.domains.core.primitives import Combiner, Op, Primitive, Register
from formalera.domains.values.formats import ARITHMETIC
from formalera.engine.refute.replay import ring
from formalera.engine.refute.replay.arithmetic import Arithmetic, held_in
from formalera.engine.refute.replay.operations import OPERATIONS, narrow_sum
from formalera.engine.refute.replay.records import Inconclusive
from formalera.engine.refute.replay.tiles import Tile


class Registers(dict[Register, Tile]):
    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic

    def constant(self, number: int | float, op: Op) -> Tile:
        dtype = op.out.dtype
        if dtype.is_integer:
            return ring.constant(int(number), dtype, op.location)
        value = self._arithmetic.literal(float(number), dtype) if dtype.is_float else number
        return Tile(np.array(value, dtype=self._arithmetic.storage(dtype)))

    def compute(self, op: Op) -> Tile:
        return self._apply(op, [self[operand] for operand in op.operands])

    def _narrows(self, op: Op) -> bool:
        return op.primitive in ARITHMETIC and self._arithmetic.narrows(op.out.dtype, op)

    def _apply(self, op: Op, operands: Sequence[Tile]) -> Tile:
        if op.primitive is Primitive.LITERAL:
            return self.constant(op.attribute, op)
        if op.primitive is Primitive.COMBINE:
            position: int = op.attribute.position
            return self._combine(op.attribute.combiner, operands)[position]
        if op.definition and not op.out.dtype.is_float:  # Integers may wrap at each step.
            values = dict(zip(op.operands, operands, strict=True))
            for part in op.definition:
                result = part.out
                values[result] = self._apply(part, [values[r] for r in part.operands]).spread(result.shape)
            return values[op.out]
        if op.primitive in (Primitive.FOLD, Primitive.SCAN) and op.attribute.kind == "sum" and self._narrows(op):
            return narrow_sum(op, *operands)
        if op.primitive not in OPERATIONS:
            raise Inconclusive(f"{op.primitive.name} is not replayed", op.location)
        tile = OPERATIONS[op.primitive](op, self._arithmetic.storage(op.out.dtype), *operands)
        narrows = self._arithmetic.machine and self._narrows(op)
        return tile._replace(values=held_in(op.out.dtype, tile.values)) if narrows else tile

    def _combine(self, combiner: Combiner, tiles: Sequence[Tile]) -> list[Tile]:
        """In a balanced tree of neighbours. A scan doubles the reach of every lane at each step."""
        order = slice(None, None, -1 if combiner.reverse else 1)
        tiles = [tile.moved(lambda part: np.moveaxis(part, combiner.axis, 0)[order]) for tile in tiles]
        for level in range(math.ceil(math.log2(len(tiles[0].values)))):
            if combiner.reverse is None:
                tiles = self._merge(combiner, _lanes(tiles, slice(0, None, 2)), _lanes(tiles, slice(1, None, 2)))
            else:
                step = 1 << level
                merged = self._merge(combiner, _lanes(tiles, slice(-step)), _lanes(tiles, slice(step, None)))
                tiles = list(map(_joined, _lanes(tiles, slice(step)), merged))
        if combiner.reverse is None:
            return [tile.moved(lambda part: np.asarray(part[0])) for tile in tiles]
        return [tile.moved(lambda part: np.moveaxis(part[order], 0, combiner.axis)) for tile in tiles]

    def _merge(self, combiner: Combiner, first: Sequence[Tile], second: Sequence[Tile]) -> list[Tile]:
        values = dict(zip(combiner.first + combiner.second, (*first, *second), strict=True))
        shape = first[0].values.shape
        for op in combiner.body:
            values[op.out] = self._apply(op, [values[operand] for operand in op.operands]).spread(shape)
        return [values[register] for register in combiner.merged]


def _lanes(tiles: Sequence[Tile], which: slice) -> list[Tile]:
    return [tile.moved(lambda part: part[which]) for tile in tiles]


def _joined(head: Tile, tail: Tile) -> Tile:
    """One after the other along the first axis."""
    met = dict.fromkeys((*head.settled, *tail.settled))
    taints = {taint: np.concatenate([t.settled.get(taint, t.lanes()) for t in (head, tail)]) for taint in met}
    return Tile(np.concatenate([head.values, tail.values]), taints)
