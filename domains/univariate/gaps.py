"""Bounds the gap between two shapes over a range of t, by cutting the range into cells.

The claim, for a kernel's shape K and a reference's S, at each float t where S is defined:

    |K - S| <= factor * (u * (|S| + |t * S'| + allowance) + least normal number) + relative * |S| + absolute

`relative` and `absolute` are the goal's slack. |t * S'| is what one rounding of t does to S; beside a kink, the
steeper side counts. The allowance is the goal's, as an absolute error in each of `_ABSOLUTE`, carried to the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from flint import arb, ctx

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.dtypes import F64, DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import Term, TermOp, reals
from formalera.domains.terms.core import rewritten, subterms
from formalera.domains.univariate.machine import Finite, Kink, Value, runs
from formalera.domains.univariate.models import RangeCell
from formalera.domains.univariate.shapes import T, derivative, local_derivative, name_of
from formalera.domains.univariate.spans import ENDLESS, NOUGHT, UNIT, Unclear, above, product

_BITS = 192  # Enough to hold 1 + x to 24 bits of any float32 x.
_ABSOLUTE = frozenset({"tanh", "erf", "expm1", "log1p", "log", "log2", "sin", "cos"})
_LEAST_DIVISOR = 2.0**-64
_NEAR = 64  # Roundings of t within which a kink counts as beside it.
_STEPS_PER_CELL = 12
_PROBES = (1e-12, 1e-4, 0.1, 0.7, 1.5, 2.7, 6.0, 17.0, 50.0, 100.0, 1e4)


@dataclass(frozen=True, slots=True)
class GapGoal:
    lo: float  # An infinite end is itself a value of t.
    hi: float
    working: DType
    factor: float  # The greatest that will do.
    relative: float = 0
    absolute: float = 0
    allowance: float = 0  # At most 1.
    # Whether to leave out each t where S is too large for `working`, or has a divisor under 2^-64.
    enveloped: bool = False


@dataclass(frozen=True, slots=True)
class GapBound:
    factor: float  # Infinite if nothing was proved.
    worst: float | None = None  # Then a t where the bound fails, if one was seen.
    cells: int = 0

    @property
    def is_proved(self) -> bool:
        return math.isfinite(self.factor)


def _gain(cell: RangeCell, shape: Term) -> arb:
    """At most the magnitude of a factor, leaving out what it owes to a small divisor or a large exponential."""
    if TermOp.OPAQUE in shape.ops:
        if shape.op in (TermOp.MULTIPLY, TermOp.NEGATIVE):
            return math.prod((_gain(cell, arg) for arg in shape.args), start=UNIT)
        if shape.op is TermOp.POWER and shape.number < 0:
            return min(cell.span(shape).least, UNIT)
        if TermOp.EXP in shape.ops or _divisors(shape):
            return min(cell.span(shape).least, UNIT * 2**10)
    return cell.span(shape).least


def _allowance(cell: RangeCell, shape: Term, done: dict[Term, arb]) -> arb:
    """A lower bound. Dividing by a small number does not raise it."""
    if TermOp.OPAQUE not in shape.ops or shape is T or shape.ops.isdisjoint((TermOp.FUNCTION, TermOp.LOG)):
        return NOUGHT
    if shape not in done:
        parts, x = [_allowance(cell, arg, done) for arg in shape.args], shape.args[0]
        if shape.op in (TermOp.ADD, TermOp.NEGATIVE):
            found = sum(parts, NOUGHT)
        elif shape.op is TermOp.MULTIPLY:
            found = parts[0] * _gain(cell, shape.args[1]) + parts[1] * _gain(cell, x)
        else:
            found = UNIT if name_of(shape) in _ABSOLUTE else NOUGHT
            with suppress(Unclear):
                found += parts[0] if parts[0].is_zero() else parts[0] * _gain(cell, local_derivative(shape, x))
        done[shape] = found
    return done[shape]


@lru_cache(maxsize=1 << 8)
def _divisors(shape: Term) -> tuple[Term, ...]:
    return tuple(t.args[0] for t in subterms(shape, TermOp.POWER) if t.number < 0 and TermOp.OPAQUE in t.ops)


@lru_cache(maxsize=1 << 8)
def _in_one_power(shape: Term) -> Term:
    """1 / t^a is t^-a, wherever both are defined."""

    def joined(power: Term) -> Term:
        base = power.args[0]
        return reals.power(base.args[0], -base.number) if base.op is TermOp.POWER and power.number == -1 else power

    return rewritten(shape, TermOp.POWER, joined)


class _Prover:
    def __init__(self, kernel: Term, spec: Term, goal: GapGoal) -> None:
        self.kernel, self.spec, self.goal = kernel, spec, goal
        self.u, self.floor = goal.working.roundoff, 2.0**goal.working.min_exponent
        # The argument of a sine is taken as exact.
        self.has_slope = not any(f.name in ("sin", "cos") for f in subterms(spec, TermOp.FUNCTION))

    def factor(self, lo: float, hi: float, enough: float) -> float:
        """One that holds on the cell. Any up to `enough` is as good as another."""
        cell, worst = RangeCell(lo, hi), 0.0
        try:
            for expected in self._expected(lo, hi, cell):
                for value in runs(lo, hi, cell, self.kernel):
                    worst = max(worst, self._between(lo, hi, cell, value, expected, enough))
                    if worst > enough and lo < hi:
                        return math.inf
        except Unclear:
            return math.inf
        return worst

    def _expected(self, lo: float, hi: float, cell: RangeCell) -> Iterator[Value]:
        """The values of S that K has to follow."""
        for value in runs(lo, hi, cell, self.spec):
            if isinstance(value, float):
                yield from () if math.isnan(value) else (value,)
            elif not self.goal.enveloped or not (
                value.span.least > self.goal.working.largest * (1 - 2.0**-12)
                or any(cell.span(d).most < _LEAST_DIVISOR for d in _divisors(value.exact))
            ):
                yield value

    def _slope(self, cell: RangeCell, exact: Term) -> arb:
        with suppress(Unclear):
            return product(cell.span(T).least, cell.span(derivative(exact)).least) if self.has_slope else NOUGHT
        return NOUGHT

    def _slopes_beside(self, lo: float, hi: float) -> Iterator[arb]:
        step = _NEAR * self.u * min(abs(lo), abs(hi))
        for t in (lo + step, hi - step) if hi - lo < step else ():
            with suppress(Unclear):
                values = runs(t, t, cell := RangeCell(t, t), self.spec)
                yield min(self._slope(cell, v.exact).lower() if isinstance(v, Finite) else NOUGHT for v in values)

    def _between(self, lo: float, hi: float, cell: RangeCell, value: Value, expected: Value, enough: float) -> float:
        if isinstance(value, float) or isinstance(expected, float):
            return 0.0 if isinstance(value, float) and value == expected else math.inf
        goal, size = self.goal, cell.size(expected.exact)
        same = _in_one_power(value.exact) is _in_one_power(expected.exact)
        if same and value.absolute.is_zero() and value.relative <= min(enough, 32) * self.u:
            return _float_above(value.relative / self.u)
        slope = self._slope(cell, expected.exact).lower()
        rest = size.least + (goal.allowance and goal.allowance * _allowance(cell, expected.exact, {}))
        slack = goal.relative * size.least + goal.absolute

        def needed(gap: arb) -> float:
            unit = self.u * (rest + slope) + self.floor
            excess = gap * (1 + value.relative) + value.absolute - slack
            apart = value.relative / self.u + max(above(excess / unit), NOUGHT)
            return _float_above(min(above(apart), above((excess + product(value.relative, size.most)) / unit)))

        gap = NOUGHT if same else cell.span(value.exact).plus(size.negated()).most
        if not same and needed(gap) > enough / 4 and (needed(NOUGHT) <= enough or _is_thin(lo, hi)):
            with suppress(Unclear):
                gap = min(gap, cell.difference(value.exact, expected.exact).most)
        if (found := needed(gap)) <= enough:
            return found
        slope = max([slope, *self._slopes_beside(lo, hi)])
        return needed(gap)


def _is_thin(lo: float, hi: float) -> bool:
    return hi - lo < 1e-5 * abs(lo)


def _float_above(bound: arb) -> float:
    return max(math.nextafter(float(above(bound)), math.inf), 0.0) if bound < ENDLESS else math.inf


def _middle(lo: float, hi: float) -> float:
    """Of a cell on one side of 0. Functions bend at magnitudes near 1, so far from there the cuts are far apart."""
    if hi <= 0:
        return -_middle(-hi, -lo)
    if hi <= 4 * lo:
        return lo / 2 + hi / 2
    t = 2 ** math.sinh((math.asinh(math.log2(lo)) + math.asinh(math.log2(hi))) / 2)
    return t if lo < t < hi else lo / 2 + hi / 2


def _around(lo: float, t: float, hi: float) -> list[tuple[float, float]]:
    cells = (lo, math.nextafter(t, -math.inf)), (math.nextafter(t, math.inf), hi), (t, t)
    return [(a, b) for a, b in cells if lo <= a <= b <= hi]


@lru_cache(maxsize=1 << 10)
def gap(kernel: Term, spec: Term, goal: GapGoal) -> GapBound:
    with ctx.workprec(_BITS):
        return _subdivided(_Prover(kernel, spec, goal), goal)


def _subdivided(prover: _Prover, goal: GapGoal) -> GapBound:
    largest = (goal.working if goal.enveloped else F64).largest
    lo, hi = (math.copysign(largest, end) if math.isinf(end) else end for end in (goal.lo, goal.hi))
    probes = [*(t for size in _PROBES for t in (size, -size) if lo <= t <= hi), lo, hi]
    seen, worst = max(((prover.factor(t, t, goal.factor), t) for t in probes), key=lambda pair: pair[0])
    if seen > goal.factor:
        return GapBound(math.inf, worst)
    pending = _around(lo, 0.0, hi) if lo <= 0 <= hi else [(lo, hi)]
    pending += [(end, end) for end in (goal.lo, goal.hi) if math.isinf(end)]
    proved = 0.0
    for cells in range(LIMITS.cells):
        if not pending:
            return GapBound(proved, cells=cells)
        check_deadline(_STEPS_PER_CELL)
        lo, hi = pending.pop()
        # A bound near the worst point so far costs few cells, and says more than the goal's.
        enough = goal.factor if lo == hi else min(goal.factor, max(32, 4 * seen))
        try:
            found = prover.factor(lo, hi, enough)
        except Kink as kink:
            pending += _around(lo, kink.args[0], hi)
            continue
        if found <= enough:
            proved = max(proved, found)
            continue
        if lo == hi:
            return GapBound(math.inf, lo, cells)
        t = _middle(lo, hi)
        if cells % 4 == 0 and (seen := max(seen, prover.factor(t, t, goal.factor))) > goal.factor:
            return GapBound(math.inf, t, cells)
        pending += [(lo, t), (t, hi)] if lo < t < hi else [(lo, lo), (hi, hi)]
    return GapBound(math.inf, cells=LIMITS.cells)
