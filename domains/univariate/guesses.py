"""Guesses which function of the spec a function of the kernel stands for, from their values at a few points."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import ONE, Sort, Term, TermOp, const, reals
from formalera.domains.terms.core import replace, subterms
from formalera.domains.terms.evaluate import Evaluation, evaluate
from formalera.domains.univariate.ranges import Range
from formalera.domains.univariate.shapes import Arguments, T, ideal, shape_of, without_roundings

_SIZES = np.array([0.013, 0.11, 0.29, 0.47, 0.71, 0.93, 1.27, 1.61, 1.97, 2.33, 2.71, 3.19, 3.83, 4.57, 5.9, 7.3])
_POINTS = np.concatenate([-_SIZES, _SIZES])
_HALF_LN2 = reals.multiply(reals.LN2, const(Fraction(1, 2)))
_SCALES = (ONE, -ONE, const(Fraction(1, 2)), const(2), reals.LN2, _HALF_LN2)  # Of t, as a kernel may fold them into it.
ROUGH = 1e-5  # A greater distance is more than rounding.


class Likeness(NamedTuple):
    argument: Term
    kernel: Term  # A shape, as is the next.
    spec: Term
    distance: float  # The greatest |kernel - spec| / (1 + |spec|) that was seen,
    at: float  # and where.

    @property
    def is_rough(self) -> bool:
        return self.distance > ROUGH


def _is_curved(shape: Term) -> bool:
    bends = subterms(shape, TermOp.POWER, TermOp.EXP, TermOp.LOG, TermOp.FUNCTION, TermOp.SELECT, TermOp.REAL_MAX)
    return any(TermOp.OPAQUE in bend.ops for bend in bends)


def _points(span: Range) -> Any:
    lo, hi = span
    inside = _POINTS[(lo <= _POINTS) & (hi >= _POINTS)]
    if len(inside) >= len(_POINTS) // 2:
        return inside
    start, end = max(lo, min(hi, 0) - 8), min(hi, max(lo, 0) + 8)
    return start + (end - start) * _SIZES / 7.4


class Guesses:
    """Call it for the guesses at one term of the kernel. That with the deepest argument comes first."""

    def __init__(
        self, spec: Term, arguments: Arguments, range_of: Callable[[Term], Range], far: float, *, lines: bool
    ) -> None:
        """No guess is at a distance beyond `far`. Without `lines`, no guess is a polynomial."""
        self._spec, self._arguments, self._range_of = spec, arguments, range_of
        self._far, self._lines = max(far, ROUGH), lines
        self._tables: dict[Range, Any] = {}
        self._samples: dict[Term, Evaluation] = {}
        self._done: dict[Term, list[Likeness]] = {}
        self._left = LIMITS.sampled_shapes

    def __call__(self, term: Term) -> list[Likeness]:
        if term not in self._done:
            with np.errstate(all="ignore"):
                self._done[term] = list(islice(self._guesses(term), 3))
        return self._done[term]

    @cached_property
    def _shapes(self) -> list[Term]:
        """Those of the spec, largest first."""
        terms = (term for term in reversed([*subterms(self._spec)]) if term.sort is Sort.REAL)
        pairs = ((term, t) for term in terms for t in self._arguments(term)[:0:-1] if t.sort is not Sort.BOOL)
        shapes = dict.fromkeys(without_roundings(shape_of(*pair)) for pair in islice(pairs, LIMITS.sampled_shapes))
        return [shape for shape in shapes if shape is not T and (self._lines or _is_curved(shape))]

    def _table(self, span: Range) -> Any:
        """The values by scale of t, shape and point."""
        if span not in self._tables:
            grid = np.outer([evaluate(scale, {}) for scale in _SCALES], _points(span))
            values = Evaluation({T: grid}, None, np.float64)
            self._tables[span] = np.stack([np.broadcast_to(values(shape), grid.shape) for shape in self._shapes], 1)
        return self._tables[span]

    def _guesses(self, term: Term) -> Iterator[Likeness]:
        if term.sort is not Sort.REAL or not self._arguments.is_value(term):
            return
        for t in self._arguments(term)[:0:-1]:
            if t.sort is Sort.REAL and self._arguments.is_value(t) and self._left > 0 and self._shapes:
                self._left -= 1
                yield from self._nearest(term, t)

    def _nearest(self, term: Term, t: Term) -> Iterator[Likeness]:
        span = self._range_of(t)
        points, table = _points(span), self._table(span)
        values = self._samples.setdefault(t, Evaluation({t: points}, None, np.float64))(term)
        known = np.isfinite(table)
        table, values = np.where(known, table, 0), np.where(known, values, 0)
        weight = 1 / (1 + table**2)
        gains = _snapped((values * table * weight).sum(-1) / (table * table * weight).sum(-1))
        expected = gains[..., None] * table
        apart = np.abs(values - expected) / (1 + np.abs(expected))
        distances = apart.max(-1)
        is_near = (distances < self._far) & (known.sum(-1) >= 4)
        is_near &= np.abs(values - expected).max(-1) <= np.abs(expected).max(-1) / 8
        # Among equally near ones, the spec's shape as it is comes first.
        near = sorted(
            np.argwhere(is_near).tolist(),
            key=lambda at: (round(math.log2(max(distances[*at], ROUGH))), at[0] > 0, gains[*at] != 1),
        )
        for scale, index in near[:1]:
            shape = replace(self._shapes[index], {T: reals.multiply(_SCALES[scale], T)})
            shape = reals.multiply(const(Fraction(gains[scale, index]).limit_denominator(64)), shape)
            kernel = shape_of(term, t)
            if ideal(kernel) is not T and sum(1 for _ in subterms(kernel)) <= LIMITS.shape_nodes:
                worst = float(points[apart[scale, index].argmax()])
                yield Likeness(t, kernel, shape, float(distances[scale, index]), worst)


def _snapped(ratios: Any) -> Any:
    """To the nearest n or 1/n, for a small n."""
    sizes = np.clip(np.nan_to_num(np.abs(ratios), nan=1), 1 / 8, 8)
    return np.where(ratios < 0, -1, 1) * np.where(sizes >= 1, np.rint(sizes), 1 / np.rint(1 / sizes))
