"""One program's registers, and the operations that need nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from formalera.domains.core.accuracy import PRODUCTS
from formalera.domains.core.dtypes import F32
from formalera.domains.core.primitives import FUSED, PLAIN, Combiner, Location, Op, Primitive, Register
from formalera.engine.refute.replay import ring
from formalera.engine.refute.replay.arithmetic import Arithmetic
from formalera.engine.refute.replay.device import LANEWISE, lanewise
from formalera.engine.refute.replay.operations import OPERATIONS, from_end, narrow_sum
from formalera.engine.refute.replay.products import product
from formalera.engine.refute.replay.records import Inconclusive
from formalera.engine.refute.replay.tiles import Array, Tile, compact, together

_SUMS = frozenset({Primitive.FOLD, Primitive.SCAN})
_ROUNDING = 12  # Lanes of a plain operation that cost as much as one that is rounded by hand.


class Registers(dict[Register, Tile]):
    def __init__(self, arithmetic: Arithmetic, spend: Callable[[int, Location], None] = lambda *_: None) -> None:
        self._arithmetic, self._spend = arithmetic, spend
        self.has_batches = False
        # The operations that a later one may finish, with their operands: matrix products, and what is fused.
        self._unfinished: dict[Register, tuple[Op, Sequence[Array]]] = {}

    def constant(self, number: int | float, op: Op) -> Tile:
        dtype = op.out.dtype
        if dtype.is_integer:
            return ring.constant(int(number), dtype, op.location)
        value = self._arithmetic.literal(float(number), dtype) if dtype.is_float else number
        return Tile(np.array(value, dtype=self._arithmetic.storage(dtype)))

    def compute(self, op: Op) -> Tile:
        return self._apply(op, self.operands(op))

    def operands(self, op: Op) -> list[Tile]:
        """So that they broadcast, with the axes of a batch too."""
        tiles = [self[operand] for operand in op.operands]
        if not self.has_batches or op.primitive is Primitive.RESHAPE:
            return tiles
        rank = max(len(register.shape) for register in (*op.operands, op.result) if register) if tiles else 0
        return [self.aligned(operand, rank) for operand in op.operands]

    def aligned(self, register: Register, rank: int) -> Tile:
        tile, own = self[register], len(register.shape)
        if own == rank or tile.values.ndim == own:
            return tile
        shape = (*tile.values.shape[: tile.values.ndim - own], *[1] * (rank - own), *register.shape)
        return tile.moved(lambda part: part.reshape(shape))

    def _apply(self, op: Op, operands: Sequence[Tile]) -> Tile:
        if op.primitive is Primitive.LITERAL:
            return self.constant(op.attribute, op)
        if op.primitive is Primitive.COMBINE:
            position: int = op.attribute.position
            return self._combine(op.attribute.combiner, together(*operands), from_end(op, 0))[position]
        if op.definition and not op.out.dtype.is_float:  # Integers may wrap at each step.
            values = dict(zip(op.operands, operands, strict=True))
            for part in op.definition:
                result = part.out
                values[result] = self._apply(part, [values[r] for r in part.operands]).fitted(result.shape)
            return values[op.out]
        rounds = self._arithmetic.rounds(op.out.dtype, op)
        if rounds and op.primitive in _SUMS and op.attribute.kind == "sum" and op.out.dtype.bits < 32:
            return narrow_sum(op, *operands)
        if op.primitive not in OPERATIONS:
            raise Inconclusive(f"{op.primitive.name} is not replayed", op.location)
        storage = self._arithmetic.storage(op.out.dtype)
        tile = OPERATIONS[op.primitive](op, storage, *operands)
        if rounds and not _is_native(op):
            return tile._replace(values=self._on_device(op, [operand.values for operand in operands]))
        if self._arithmetic.machine and op.primitive in LANEWISE:  # An operand may be fused, and so wider.
            return tile._replace(values=tile.values.astype(storage, copy=False))
        return tile

    def _on_device(self, op: Op, operands: Sequence[Array]) -> Array:
        def spend(lanes: int) -> None:
            self._spend(lanes, op.location)

        if op.primitive is Primitive.DOT or op.routine == FUSED:
            self._unfinished[op.out] = op, operands
        if op.primitive is Primitive.DOT:
            return product(op, operands[0], operands[1], None, spend)
        if op.routine.name == "erfc":
            begun = self._unfinished.get(op.operands[1])
            return lanewise(op, *begun[1]) if begun else np.asarray(operands[0] - operands[1])
        if op.routine.name in PRODUCTS:
            for side in (1, 0):
                dot, factors = self._unfinished.get(op.operands[side], (op, ()))
                if dot.primitive is Primitive.DOT:
                    return product(dot, factors[0], factors[1], operands[1 - side], spend)
            if op.out.dtype == F32:  # The products were spared, and so is their sum.
                return np.asarray(compact(operands[0]) + compact(operands[1]), np.float32)
        values = lanewise(op, *operands)
        spend(_ROUNDING * values.size)
        return values

    def _combine(self, combiner: Combiner, tiles: Sequence[Tile], first_axis: int) -> list[Tile]:
        """In a balanced tree of neighbours. A scan doubles the reach of every lane at each step."""
        order, axis = slice(None, None, -1 if combiner.reverse else 1), first_axis + combiner.axis
        tiles = [tile.moved(lambda part: np.moveaxis(part, axis, 0)[order]) for tile in tiles]
        for level in range(math.ceil(math.log2(len(tiles[0].values)))):
            if combiner.reverse is None:
                tiles = self._merge(combiner, _lanes(tiles, slice(0, None, 2)), _lanes(tiles, slice(1, None, 2)))
            else:
                step = 1 << level
                merged = self._merge(combiner, _lanes(tiles, slice(-step)), _lanes(tiles, slice(step, None)))
                tiles = list(map(_joined, _lanes(tiles, slice(step)), merged))
        if combiner.reverse is None:
            return [tile.moved(lambda part: np.asarray(part[0])) for tile in tiles]
        return [tile.moved(lambda part: np.moveaxis(part[order], 0, axis)) for tile in tiles]

    def _merge(self, combiner: Combiner, first: Sequence[Tile], second: Sequence[Tile]) -> list[Tile]:
        values = dict(zip(combiner.first + combiner.second, (*first, *second), strict=True))
        shape = first[0].values.shape
        for op in combiner.body:
            values[op.out] = self._apply(op, [values[operand] for operand in op.operands]).spread(shape)
        return [values[register] for register in combiner.merged]


def _is_native(op: Op) -> bool:
    """Whether numpy computes it as the device does."""
    if op.primitive in (Primitive.DIVIDE, Primitive.MATH, Primitive.DOT):
        return False
    return op.primitive not in LANEWISE or (op.routine == PLAIN and op.out.dtype.bits >= 32)


def _lanes(tiles: Sequence[Tile], which: slice) -> list[Tile]:
    return [tile.moved(lambda part: part[which]) for tile in tiles]


def _joined(head: Tile, tail: Tile) -> Tile:
    """One after the other along the first axis."""
    met = dict.fromkeys((*head.settled, *tail.settled))
    taints = {taint: np.concatenate([t.settled.get(taint, t.lanes()) for t in (head, tail)]) for taint in met}
    return Tile(np.concatenate([head.values, tail.values]), taints)
