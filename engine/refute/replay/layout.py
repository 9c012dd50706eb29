"""Buffers and views at concrete sizes: from indices to offsets and back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from formalera.domains.terms import Term
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.plan import View
from formalera.engine.ir.signature import Buffer
from formalera.engine.refute.replay.records import Inconclusive
from formalera.engine.refute.replay.tiles import Array


def numbers(terms: Iterable[Term], sizes: Mapping[Term, int]) -> tuple[int, ...]:
    return tuple(int(evaluate(term, sizes)) for term in terms)


@dataclass(frozen=True)
class Layout:
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(source: Buffer | View, sizes: Mapping[Term, int]) -> Layout:
        offset = int(evaluate(source.offset, sizes)) if isinstance(source, View) else 0
        return Layout(offset, numbers(source.sizes, sizes), numbers(source.strides, sizes))

    @cached_property
    def count(self) -> int:
        return math.prod(self.sizes)

    @cached_property
    def last(self) -> int:
        """The greatest offset; one below the first if there are no elements."""
        reach = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return self.offset + (reach if self.count else -1)

    def offsets(self, indices: Sequence[Array]) -> Array:
        total = np.asarray(self.offset, dtype=np.int64)
        for index, stride in zip(indices, self.strides, strict=True):
            steps = np.asarray(index, dtype=np.int64)
            total = total + (steps if stride == 1 else steps * stride)
        return np.asarray(total)

    def indices(self, offsets: Array) -> list[Array]:
        """The inverse of `offsets`, on the elements."""
        digits = [np.broadcast_to(np.zeros((), offsets.dtype), offsets.shape)] * len(self.sizes)
        rest = offsets - self.offset if self.offset else offsets
        for axis in self._outermost_first():
            stride = self.strides[axis]
            if stride == 1:
                digits[axis] = rest
            else:
                digits[axis] = rest // stride
                rest = rest - digits[axis] * stride
        return digits

    @cached_property
    def is_dense(self) -> bool:
        self._outermost_first()
        return self.last - self.offset + 1 == self.count

    @cached_property
    def is_row_major(self) -> bool:
        """Whether an offset is the element's position in the flattened tensor."""
        return self.is_dense and not self.offset and (axes := self._outermost_first()) == sorted(axes)

    def holds(self, offsets: Array) -> bool:
        """Whether all of them are elements."""
        is_within = self.count and self.offset <= offsets.min() and offsets.max() <= self.last
        return bool(is_within and (self.is_dense or self.contains(offsets).all()))

    def contains(self, offsets: Array) -> Array:
        """Which offsets are elements, not gaps or beyond the ends."""
        inside: Array = (offsets >= self.offset) & (offsets <= self.last)
        if not self.count:
            return inside
        if not self.is_dense:
            digits = self.indices(offsets)
            inside = inside & (self.offsets(digits) == offsets)
            for digit, size in zip(digits, self.sizes, strict=True):
                inside = inside & (digit < size)
        return inside

    def _outermost_first(self) -> list[int]:
        """The axes that have more than one index. Each must step over all those inside it."""
        axes = sorted((axis for axis, size in enumerate(self.sizes) if size > 1), key=self.strides.__getitem__)
        reach = 0
        for axis in axes:
            if self.strides[axis] <= reach:
                raise Inconclusive("a view that is written has overlapping or interleaved dimensions")
            reach += (self.sizes[axis] - 1) * self.strides[axis]
        return axes[::-1]
