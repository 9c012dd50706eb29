"""Evaluates a term to a ball, by the rule for its operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from formalera.domains.core.dtypes import F32, F64, DType
from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.core import TABLE
from formalera.domains.terms.evaluate import Evaluation, NotEvaluable, Reader

# Near a jump: cover both sides; do so unless a floor's operand is exactly whole; or take the exact value's side.
Jumps = Literal["both", "landed", "exact"]
_FROM_FLOATS = frozenset({TermOp.COMPARE, TermOp.TRUNCATE, TermOp.RANKING})


class Ball(NamedTuple):
    value: Any
    radius: Any  # For a condition, 0 if it is certain.


@dataclass(frozen=True, slots=True)
class BallRules:
    """The defaults give the reference's own bound. The margins widen it step by step, so a jump sees them too."""

    working: DType = F32
    margin: float = 1  # How many roundings each one in the working precision counts as,
    narrow_margin: float = 1  # and each to a narrower format.
    serial: int = 0  # A sum may add this many of its terms one by one, at a rounding each.
    jumps: Jumps = "both"
    rounds_inputs: bool = True
    absolute: bool = True  # Whether tanh, log and the like may be off by a rounding of 1.
    # Where a sum's terms each add an element of one of these tensors, that part is added fewer times in a row.
    apart: frozenset[str] = frozenset()
    serial_apart: int = 0
    saturates: bool = False  # Under a tanh, which survives an exponential that is sure to overflow.

    def unit(self, dtype: DType) -> float:
        return dtype.roundoff * (self.margin if dtype.holds(F32) else self.narrow_margin)

    def tiny(self, dtype: DType) -> float:
        """What underflow costs. The device may flush a subnormal float32."""
        return math.ldexp(self.margin if dtype.holds(F32) else self.unit(dtype), dtype.min_exponent)


class BallEvaluation(Evaluation):
    """Called, it gives a term's exact value."""

    def __init__(self, values: Mapping[Term, Any], read: Reader | None, rules: BallRules) -> None:
        super().__init__(values, read, np.longdouble if rules.working == F64 else np.float64)
        self._start(rules)

    def _start(self, rules: BallRules) -> None:
        self.rules, self.unit = rules, rules.unit(rules.working)
        self.balls: dict[Term, Ball] = {}
        self.masses: dict[Term, Any] = {}  # Of each sum: that of its terms' magnitudes.
        self.twins: dict[BallRules, BallEvaluation] = {}

    def within(self, values: Mapping[Term, Any], states: Mapping[Term, Any]) -> Self:
        inner = super().within(values, states)
        inner._start(self.rules)
        return inner

    def under(self, rules: BallRules) -> BallEvaluation:
        if rules != self.rules and rules not in self.twins:
            self.twins[rules] = self.within(self.values, self.states)
            self.twins[rules]._start(rules)
        return self.twins.get(rules, self)

    def __call__(self, term: Term) -> Any:
        return super().__call__(term) if is_exact(term) else self.ball(term).value

    def ball(self, term: Term) -> Ball:
        if is_exact(term):
            return Ball(super().__call__(term), 0.0)
        if term not in self.balls:
            if (plain := TABLE[term.op].value) is None:
                raise NotEvaluable(f"no value for {term}")
            rule = RULES.get(term.op)
            self.balls[term] = rule(self, term) if rule else Ball(plain(self, term), if_unsure(self, *term.args))
        return self.balls[term]

    def operand(self, term: Term) -> Ball:
        """An integer is rounded only if the working precision cannot hold it."""
        value, radius = self.ball(term)
        value = self.floats(value)
        if term.sort is not Sort.REAL:
            radius = radius + np.where(abs(value) > 2.0**self.rules.working.precision, self.unit * abs(value), 0)
        return Ball(value, radius)

    def rounded(self, value: Any, radius: Any, dtype: DType | None = None) -> Ball:
        dtype, size = dtype or self.rules.working, abs(value)
        total = radius + self.rules.unit(dtype) * size + self.rules.tiny(dtype)
        if np.all(size <= dtype.largest):
            return Ball(value, total)
        infinite = np.isinf(value)  # Only an infinite operand or a pole gives one.
        return Ball(np.where(infinite | (size <= dtype.largest), value, np.nan), np.where(infinite, radius, total))

    def stored(self, term: Term) -> Any:
        """A scan keeps one array, so the radius goes in the imaginary part."""
        value, radius = np.broadcast_arrays(*self.operand(term))
        packed = value.astype(np.result_type(self.real, np.complex64))
        packed.imag = radius
        return packed

    def addends(self, term: Term) -> Any:
        """The sum of the magnitudes of what the last sum adds."""
        if term.op in (TermOp.ADD, TermOp.ROUNDED, TermOp.NEGATIVE):
            return sum(map(self.addends, term.args))
        if term.op is TermOp.SELECT:
            return np.where(self(term.args[0]), *map(self.addends, term.args[1:]))
        if term.op is TermOp.MULTIPLY and any(TermOp.READ not in arg.ops for arg in term.args):
            return math.prod(map(self.addends, term.args))
        size = abs(self.floats(self(term)))
        return self.masses.get(term, size)


RULES: dict[TermOp, Callable[[BallEvaluation, Term], Ball]] = {}  # `rules.py` fills it.


def is_exact(term: Term) -> bool:
    return term.sort is not Sort.REAL and term.ops.isdisjoint(_FROM_FLOATS)


def if_unsure(e: BallEvaluation, *terms: Term) -> Any:
    return np.where(sum(e.ball(term).radius for term in terms) == 0, 0.0, np.inf)
