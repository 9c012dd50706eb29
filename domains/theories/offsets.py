"""`offsets`: a vector that starts at its least value, never falls, and ends at its greatest.

It cuts its range into segments. The lemmas about those belong to this theory alone. `sorted` is free at both ends.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from formalera.domains.core.dtypes import DType
from formalera.domains.core.hashing import random_bits, uniform
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, TermOp, equal, reals, substitute, within_box
from formalera.domains.terms.core import fresh, is_size, node, rebuild, subterms, unbind
from formalera.domains.terms.logic import conjuncts, exists
from formalera.domains.terms.polynomials import monomials, separate
from formalera.domains.theories.distinct import DISTINCT
from formalera.domains.theories.theory import DrawRequest, LazyContents, TensorElement, Theory


def _rising(a: TensorElement, b: TensorElement) -> Term:
    (i,), (j,) = a.indices, b.indices
    return ((i < j) & (a.value <= b.value)) | ((i > j) & (a.value >= b.value))


def _with_short_steps(
    request: DrawRequest, pins: list[int], heights: list[int], most: int, rise: int
) -> LazyContents | None:
    """A line with some noise, which is pulled to each pin as late as steps of `most` allow."""
    steps, slack = max(request.elements - 1, 1), heights[-1] - heights[0]
    is_steep = any(b - a > most * (j - i) for (i, a), (j, b) in pairwise(zip(pins, heights, strict=True)))
    if is_steep or steps * max(most, steps) >= 1 << 61:
        return None
    noise = min(slack // steps, most + -slack // steps)

    def at(positions: NDArray[Any]) -> NDArray[Any]:
        line = positions * (slack // steps) + positions * (slack % steps) // steps
        line += (random_bits(request.seed, [positions]) % np.uint64(max(noise, 0) + 1)).astype(np.int64)
        levels = heights[0] + {"least": 0 * line, "greatest": 0 * line + slack}.get(request.pattern, line)
        below, above = np.searchsorted(pins, positions, "right") - 1, np.searchsorted(pins, positions, "left")
        low, high = np.take(heights, below), np.take(heights, above)
        floor = np.maximum(low, high - most * (np.take(pins, above) - positions))
        ceiling = np.minimum(high, low + most * (positions - np.take(pins, below)))
        return np.asarray(np.clip(levels, floor, ceiling) + rise * positions)

    return at


class Sorted(Theory):
    extends = True

    def holds(self, contents: NDArray[Any], least: int, greatest: int) -> bool:
        return bool((contents[:-1] <= contents[1:]).all())

    def pair(self, a: TensorElement, b: TensorElement) -> Term:
        return _rising(a, b)

    def draw(self, request: DrawRequest) -> LazyContents | None:
        """As offsets, without the first and the last."""
        pinned = {position + 1: value for position, value in request.pinned.items()}
        drawn = Offsets("offsets").draw(request._replace(sizes=(request.elements + 2,), pinned=pinned))
        return drawn and (lambda positions: drawn(positions + 1))


@dataclass(frozen=True, eq=False)
class Offsets(Theory):
    rise: int = 0  # The least step from one element to the next: 1 if they are also distinct.
    longest: Term | None = None  # The greatest step, over the sizes. For `holds` and `draw` it is a constant.
    extends = True  # Past its ends, think of the vector as constant.

    def holds(self, contents: NDArray[Any], least: int, greatest: int) -> bool:
        values = contents.tolist()
        most = greatest - least if self.longest is None else self.longest.integer
        are_steps = all(self.rise <= b - a <= most for a, b in pairwise(values))
        return values[:1] == [least] and values[-1] == greatest and are_steps

    def each(self, a: TensorElement) -> Term:
        """Only where the index is evidently an end, since cases are costly."""
        ends = {a.sizes[0] - 1: a.greatest, ZERO: a.least}
        return equal(a.value, ends[a.indices[0]]) if a.indices[0] in ends else TRUE

    def pair(self, a: TensorElement, b: TensorElement) -> Term:
        (i,), (j,) = a.indices, b.indices
        if (i - j).free:
            return _rising(a, b)
        steps, climb = (j - i).integer, b.value - a.value
        is_short = TRUE if self.longest is None else climb <= self.longest * abs(steps)
        is_steep = (climb >= self.rise * steps) | (i < 0) | (j >= a.sizes[0]) if self.rise and steps > 0 else TRUE
        return _rising(a, b) & is_short & is_steep

    def possible(self, sizes: tuple[Term, ...], least: Term, greatest: Term, dtype: DType) -> Term:
        (length,), (low, high) = sizes, dtype.limits
        room = DISTINCT.possible(sizes, least, greatest, dtype) if self.rise else TRUE
        room &= TRUE if self.longest is None else greatest - least <= self.longest * (length - 1)
        return room & (length >= 1) & ((length >= 2) | equal(greatest, least)) & (least >= low) & (greatest <= high)

    def draw(self, request: DrawRequest) -> LazyContents | None:
        """Each element has its own share of the range, and stays between the pinned ones around it."""
        least, greatest, last, pinned = request.least, request.greatest, request.elements - 1, dict(request.pinned)
        if last < 0 or any(pinned.setdefault(at, end) != end for at, end in ((0, least), (last, greatest))):
            return None
        pins = sorted(pinned)
        heights = [pinned[pin] - self.rise * pin for pin in pins]  # With the rise taken out, they need only not fall.
        if heights != sorted(heights):
            return None
        if self.longest is not None:
            return _with_short_steps(request, pins, heights, self.longest.integer - self.rise, self.rise)
        steps = max(last, 1)
        slack = min(greatest - least - self.rise * steps, 1 << 53)

        def at(positions: NDArray[Any]) -> NDArray[Any]:
            fractions = {"least": positions * 0.0, "greatest": positions * 0.0 + 1, "ends": np.rint(positions / steps)}
            jittered = (positions - 0.5 + uniform(random_bits(request.seed, [positions]))) / steps
            levels = least + np.floor(np.clip(fractions.get(request.pattern, jittered), 0, 1) * slack).astype(np.int64)
            below, above = np.searchsorted(pins, positions, "right") - 1, np.searchsorted(pins, positions, "left")
            return np.asarray(np.clip(levels, np.take(heights, below), np.take(heights, above)) + self.rise * positions)

        return at


def _is_offset(term: Term, variables: Sequence[Term]) -> bool:
    """Whether it is `offsets[b]`, for one of the variables b."""
    return term.op is TermOp.BOUNDED and isinstance(term.data, Offsets) and term.args[0].args[0] in variables


def _element(start: Term, index: Term) -> Term:
    """Of the offsets of which `start` is an element too."""
    read, *declared = start.args
    return rebuild(start, [rebuild(read, [index]), *declared])


def bounds_in(term: Term) -> list[Term]:
    """The elements of offsets that a sum of integers adds or subtracts."""
    return [atom for atom in monomials(term) if atom.op is TermOp.BOUNDED and isinstance(atom.data, Offsets)]


def with_known_ends(term: Term) -> Term:
    """The first and the last of some offsets are the ends of their range."""
    for atom in bounds_in(term):
        read, least, greatest, length = atom.args
        term += ({length - 1: greatest, ZERO: least}.get(read.args[0], atom) - atom) * monomials(term)[atom]
    return term


def segment_of(start: Term, position: Term) -> Term:
    return node(TermOp.SEGMENT, Sort.INT, (position, _element(start, ZERO)))


def as_count(segment: Term) -> Term:
    """The same number without the theory: how many of the inner offsets are at most the position."""
    (t, start), (b,) = segment.args, fresh(1, segment.free)
    return reals.total([b], (b >= 1) & (b < start.args[3] - 1) & (_element(start, b) <= t), ONE, Sort.INT)


def as_segment(total: Term) -> Term:
    """Undoes `as_count`. Any other sum is left as it is."""
    if total.args[1] is not ONE or total.sort is not Sort.INT:
        return total
    variables, where, _ = unbind(total)
    for part in (part.args[0] for part in conjuncts(where) if part.op is TermOp.NONNEGATIVE):
        for start in (start for start in bounds_in(part) if _is_offset(start, variables)):
            segment = segment_of(start, part + start)
            if segment.free.isdisjoint(variables) and as_count(segment) is total:
                return segment
    return total


def in_its_segment(segment: Term) -> Term:
    t, start = segment.args
    inside = within_box([segment], [start.args[3] - 1])
    return inside & (_element(start, segment) <= t) & (t < _element(start, segment + 1))


def segment_holds(segment: Term) -> Term:
    """Each position in the range has a segment that holds it."""
    t, start = segment.args
    least, greatest, length = start.args[1:]
    return (t < least) | (t >= greatest) | (length < 2) | in_its_segment(segment)


def segment_instances(quantified: Term) -> Iterator[tuple[Term, Term]]:
    """For `exists b: offsets[b] <= t and ...`: the segment that holds t, and the body at it."""
    variables, where, _ = unbind(quantified)
    for part in conjuncts(where):
        for start, c in monomials(part.args[0]).items() if part.op is TermOp.NONNEGATIVE else ():
            if c == -1 and _is_offset(start, variables):
                (b,) = start.args[0].args
                position = separate(part.args[0], frozenset(variables))[1]
                if _element(start, b + 1) in monomials(part.args[0]) and all(map(is_size, position.free)):
                    continue  # It bounds a length, and names no position.
                segment = segment_of(start, position)
                yield segment, exists([v for v in variables if v is not b], substitute(where, {b: segment}))


def segments(
    proves: Callable[[Term], bool], variables: Sequence[Term], where: Term, positions: Sequence[Term]
) -> dict[Term, Term]:
    """The variables that are proved to number the segment of one of the `positions`, which determines them."""
    found: dict[Term, Term] = {}
    for start in subterms(where, TermOp.BOUNDED):
        if _is_offset(start, variables):
            (b,) = start.args[0].args
            inside = within_box([b], [start.args[3] - 1])
            held = (t for t in positions if proves(inside & (start <= t) & (t < _element(start, b + 1))))
            found.update((b, segment_of(start, t)) for t in islice(held, 1))
    return found
