"""`distinct`: no two elements are equal. That may be said of each row, and may leave out a marker such as -1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from formalera.domains.core.dtypes import DType
from formalera.domains.core.hashing import random_bits
from formalera.domains.terms import FALSE, TRUE, ZERO, Sort, Term, TermOp, all_of, any_of, equal, within_box
from formalera.domains.terms.core import rebuild, unbind
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.lookups import as_sum, located
from formalera.domains.terms.ops import Search
from formalera.domains.terms.polynomials import monomials, multiply_out
from formalera.domains.theories.theory import DrawRequest, LazyContents, TensorElement, Theory


@dataclass(frozen=True, eq=False)
class Distinct(Theory):
    in_rows: bool = False  # Only elements that differ in the last index alone need differ.
    start: int | None = None  # If the least value is a marker, which may repeat: the least of the others.
    pads_high: bool = False  # Whether the greatest value is the marker instead.

    @property
    def marker(self) -> int:
        """As in a `Search`."""
        return 1 if self.pads_high else -int(self.start is not None)

    @property
    def _mirrored(self) -> Distinct:
        """The theory of greatest - element, where the greatest is the marker."""
        return Distinct(self.name, in_rows=self.in_rows, start=1)

    def row_rank(self, rank: int) -> int:
        """How many leading indices name a row."""
        return max(rank - 1, 0) if self.in_rows else 0

    def holds(self, contents: NDArray[Any], least: int, greatest: int) -> bool:
        if self.pads_high:
            return self._mirrored.holds(greatest - np.asarray(contents, object), 0, greatest - least)
        shape = contents.shape
        rows = contents.reshape(math.prod(shape[: (n := self.row_rank(len(shape)))]), math.prod(shape[n:])).tolist()
        rows = [[value for value in row if self.start is None or value != least] for row in rows]
        floor = least if self.start is None else self.start
        return all(len(set(row)) == len(row) and min(row, default=floor) >= floor for row in rows)

    def is_marker(self, value: Term, least: Term, greatest: Term) -> Term:
        return {-1: value <= least, 0: FALSE, 1: value >= greatest}[self.marker]

    def each(self, a: TensorElement) -> Term:
        has_gap = self.start is not None and (a.least + 1 >= self.start) is not TRUE
        return (a.value <= a.least) | (a.value >= (self.start or 0)) if has_gap else TRUE

    def pair(self, a: TensorElement, b: TensorElement) -> Term:
        rows = self.row_rank(len(a.indices))
        apart = any_of(~equal(i, j) for i, j in zip(a.indices[:rows], b.indices[:rows], strict=True))
        return ~equal(a.value, b.value) | apart | self.is_marker(a.value, a.least, a.greatest)

    def possible(self, sizes: tuple[Term, ...], least: Term, greatest: Term, dtype: DType) -> Term:
        if self.pads_high:
            return greatest <= dtype.limits[1]
        rows = self.row_rank(len(sizes))
        fits = greatest - least + 1 >= multiply_out(sizes[rows:])
        return TRUE if self.start is not None else fits | any_of(size <= 0 for size in sizes[:rows])

    def draw(self, request: DrawRequest) -> LazyContents | None:
        if self.pads_high:
            top, pins_below = request.greatest, {at: request.greatest - n for at, n in request.pinned.items()}
            below = self._mirrored.draw(request._replace(least=0, greatest=top - request.least, pinned=pins_below))
            return below and (lambda positions: np.uint64(top % (1 << 64)) - below(positions).astype(np.uint64))
        rows = self.row_rank(len(request.sizes))
        width, marker = math.prod(request.sizes[rows:]), request.least
        start = marker if self.start is None else max(self.start, marker + 1)
        greatest, pins = max(request.greatest, start - 1), dict[int, dict[int, int]]()
        # Each value below `start` is drawn at most once in a row, and stands for the marker.
        spare = 0 if self.start is None else max(width - (greatest - start + 1), width // 3 + 1)
        for position, value in request.pinned.items():
            if value < start and value != marker:
                return None
            pins.setdefault(position // width, {}).update({position % width: value} if value >= start else {})
        whole = request._replace(sizes=(width,), least=start - spare, greatest=greatest)
        any_row = _permuted(whole._replace(pinned={}))
        pinned = {row: _permuted(whole._replace(pinned=own)) for row, own in pins.items()}
        if not request.elements:
            return np.zeros_like
        if any_row is None or None in pinned.values():
            return None

        def at(positions: NDArray[Any]) -> NDArray[Any]:
            row, column = np.divmod(positions, width)
            turned = column
            if rows and request.pattern not in ("least", "greatest"):  # Each row starts somewhere else.
                turned = column + (random_bits(request.seed, [row]) >> np.uint64(40)).astype(np.int64)
            steps = any_row(turned)
            for number, drawn in pinned.items():
                steps = np.where(row == number, drawn(column), steps) if drawn else steps
            values = steps + np.uint64(whole.least % (1 << 64))  # Modulo 2^64, which is exact in the tensor's type.
            is_marked = (steps < spare) | np.isin(positions, [p for p, v in request.pinned.items() if v < start])
            return np.asarray(np.where(is_marked, np.uint64(marker % (1 << 64)), values))

        return at


def _permuted(request: DrawRequest) -> LazyContents | None:
    """How far each element lies above the least, by an affine permutation of the range.

    The position that had a pin's value takes the one that the pin freed.
    """
    least, span, pinned = request.least, request.greatest - request.least + 1, request.pinned
    if request.elements > span or len(set(pinned.values())) < len(pinned) or span < 1:
        return None
    start, step = {"least": (0, 1), "greatest": (-1, -1)}.get(request.pattern) or (
        request.seed,
        next(k for k in count(span * 618 // 1000 + request.seed % 7) if math.gcd(k, span) == 1),
    )
    freed = {value - least: (start + step * position) % span for position, value in pinned.items()}

    def at(positions: NDArray[Any]) -> NDArray[Any]:
        is_narrow = (int(np.max(positions, initial=0)) + 2) * (span + 64) < 1 << 62
        steps = generated = (start + step * positions.ravel().astype(np.int64 if is_narrow else object)) % span
        for taken, spare in freed.items():
            for _ in freed:
                spare = freed.get(spare, spare)
            steps = np.where(generated == taken, spare, steps)
        for position, value in pinned.items():
            steps[positions.ravel() == position] = value - least
        return np.asarray(steps.astype(np.uint64)).reshape(positions.shape)

    return at


DISTINCT = Distinct("distinct")


def is_distinct(term: Term) -> bool:
    """Whether it is an element of such a tensor."""
    return isinstance(term.data, Distinct) and bool(term.args[0].args)


def element_at(element: Term, indices: Sequence[Term]) -> Term:
    """Another element of the same tensor."""
    return rebuild(element, [rebuild(element.args[0], indices), *element.args[1:]])


def indices_of(element: Term, value: Term) -> list[Term]:
    """Where the row of `element` has `value`, if it has it and that is not the marker."""
    read = element.args[0]
    rows, marker = element.data.row_rank(len(read.args)), element.data.marker
    first = element_at(element, [*read.args[:rows], *[ZERO] * (len(read.args) - rows)])
    return [
        *read.args[:rows],
        *(located(value, first, Search(d, rows, marker)) for d in range(rows, len(read.args))),
    ]


def is_unique(element: Term) -> Term:
    """Where no other element of its row has its value."""
    read, least, greatest, *sizes = element.args
    theory: Distinct = element.data
    return within_box(read.args, sizes) & ~theory.is_marker(element, least, greatest)


def location_holds(location: Term) -> Term:
    """A row with as many elements as its range has values has each of them."""
    (value, first), search = location.args, location.data
    _, least, greatest, *sizes = first.args
    if search.marker or greatest - least + 1 is not multiply_out(sizes[search.rows :]):
        return TRUE
    at = indices_of(first, value)
    is_there = within_box(at[search.rows :], sizes[search.rows :]) & equal(element_at(first, at), value)
    return is_there | ~all_of([value >= least, value <= greatest, within_box(at[: search.rows], sizes[: search.rows])])


def as_location(total: Term) -> Term:
    """Undoes `lookups.as_sum`. Any other sum is left as it is."""
    if total.sort is not Sort.INT or total.args[1].op is not TermOp.VAR:
        return total
    variables, where, _ = unbind(total)
    for gap in (part.args[0] for part in conjuncts(where) if part.op is TermOp.ZERO):
        for element, sign in monomials(gap).items():
            if is_distinct(element) and sign in (1, -1) and element.args[0].args[-len(variables) :] == variables:
                found = (i for i in indices_of(element, element - gap * sign) if i.op is TermOp.LOCATED)
                total = next((i for i in found if i.free.isdisjoint(variables) and as_sum(i) is total), total)
    return total
