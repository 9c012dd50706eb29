"""For each operator, the ball of its result from those of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from formalera.domains.core.dtypes import F64
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.tables import entry
from formalera.domains.floats.balls.evaluation import RULES, Ball, BallEvaluation, if_unsure, is_exact
from formalera.domains.floats.setting import FOOTROOM, HEADROOM
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, Sort, Term, TermOp, const
from formalera.domains.terms.core import TABLE
from formalera.domains.terms.evaluate import NotEvaluable, contraction
from formalera.domains.values.extents import extents

_TINY_DIVISOR = 2.0**-12  # A function that is divided by less has to be accurate relative to its value.
_WORTH_CONTRACTING = 1 << 14
_ABSOLUTE = ("tanh", "erf", "expm1", "log1p", "log", "log2", "sin", "cos")
_WHOLE = ("floor", "rint", "trunc")
_rule = partial(entry, RULES)


def _apart(a: Any, b: Any) -> Any:
    gap = abs(a - b)
    return gap if np.all(gap < np.inf) else np.where(a == b, 0.0, np.where(np.isnan(gap), np.inf, gap))


def _between(value: Any, low: Any, high: Any) -> Ball:
    return Ball(value, np.maximum(_apart(value, low), _apart(high, value)))


def _monotone(function: Callable[[Any], Any], value: Any, radius: Any) -> Ball:
    return _between(function(value), function(value - radius), function(value + radius))


@_rule(TermOp.CONST, TermOp.PI, TermOp.LITERAL)
def _constant(e: BallEvaluation, term: Term) -> Ball:
    plain, dtype = TABLE[term.op].value, term.literal.dtype if term.op is TermOp.LITERAL else e.rules.working
    assert plain
    value, dtype = e.floats(plain(e, term)), e.rules.working if dtype == F64 else dtype
    held = dtype.round(value)
    return Ball(value, np.where(held == value, 0.0, np.maximum(e.rules.unit(dtype) * abs(value), abs(held - value))))


@_rule(TermOp.READ)
def _read(e: BallEvaluation, term: Term) -> Ball:
    value, radius = e.element(term), if_unsure(e, *term.args)
    if term.sort is Sort.REAL and e.rules.rounds_inputs:
        radius = radius + e.unit * np.where(np.isinf(value), 0, abs(value))
    return Ball(value, radius)


@_rule(TermOp.GROUP, TermOp.BOUNDED)
def _same(e: BallEvaluation, term: Term) -> Ball:
    return e.ball(term.args[0])


@_rule(TermOp.NEGATIVE)
def _negative(e: BallEvaluation, term: Term) -> Ball:
    value, radius = e.operand(term.args[0])
    return Ball(-value, radius)


@_rule(TermOp.ADD)
def _add(e: BallEvaluation, term: Term) -> Ball:
    a, b = map(e.operand, term.args)
    return e.rounded(a.value + b.value, a.radius + b.radius)


@_rule(TermOp.POLYNOMIAL)
def _polynomial(e: BallEvaluation, term: Term) -> Ball:
    weighted = [(abs(e.number(c)), *e.ball(arg)) for arg, c in zip(term.args, term.numbers, strict=True)]
    unit = e.unit * len(weighted) if term.sort is Sort.REAL else 0
    return Ball(e.polynomial(term), sum(c * (radius + unit * abs(value)) for c, value, radius in weighted))


def _times(e: BallEvaluation, a: Ball, b: Ball) -> Ball:
    value, radius = a.value * b.value, abs(a.value) * b.radius + (abs(b.value) + b.radius) * a.radius
    if not np.all(radius < np.inf):
        radius = np.where(np.isinf(value) & (a.radius + b.radius < np.inf), 0.0, radius)
    return e.rounded(np.where(np.isfinite(value) & (abs(value) > HEADROOM), np.nan, value), radius)


@_rule(TermOp.MULTIPLY)
def _multiply(e: BallEvaluation, term: Term) -> Ball:
    other, last = sorted(term.args, key=lambda arg: arg.op is TermOp.POWER and arg.number < 0)
    a, b = e.operand(other), e.operand(last)
    if last.op is not TermOp.POWER or last.number > 0:
        return _times(e, a, b)
    if other.ops & {TermOp.FUNCTION, TermOp.LOG} and np.any(is_tiny := abs(b.value) * _TINY_DIVISOR > 1):
        a = Ball(a.value, np.where(is_tiny, e.under(replace(e.rules, absolute=False)).operand(other).radius, a.radius))
    value, radius = _times(e, a, b)
    return Ball(np.where(np.isnan(value), value, e.product(term)), radius)  # So that a whole quotient is whole.


def _raised(e: BallEvaluation, base: Ball, exponent: int | Fraction, floor: float = 0) -> Ball:
    """No rounding takes the base under a `floor` that is positive."""
    power, size = e.number(exponent), abs(base.value)
    value, reach = base.value**power, (size + base.radius) ** power
    least = np.fmax(size - base.radius, floor) if floor > 0 else size - base.radius
    near = reach if exponent > 0 and exponent % 1 == 0 else least**power
    radius = _between(abs(value), near, reach).radius
    if exponent < 0:
        is_pole = (size == 0) & (base.radius == 0)
        value = np.where(is_pole | (abs(value) * FOOTROOM <= 1), value, np.nan)
        radius = np.where(least > 0, radius, np.inf)
    return e.rounded(value, radius)


@lru_cache(maxsize=1 << 8)
def _floor(base: Term) -> float:
    """A sum of squares plus an epsilon is at least the epsilon, however far off the sum is."""
    return extents(Facts.of(TRUE), {})(base).lo if base.op is TermOp.ADD and base.height else 0


@_rule(TermOp.POWER)
def _power(e: BallEvaluation, term: Term) -> Ball:
    return _raised(e, e.operand(term.args[0]), term.number, _floor(term.args[0]))


@_rule(TermOp.MONOMIAL)
def _monomial(e: BallEvaluation, term: Term) -> Ball:
    if term.sort is not Sort.REAL:
        return Ball(e.monomial(term, term.numbers), if_unsure(e, *term.args))
    factors = (_raised(e, e.operand(base), power) for base, power in zip(term.args, term.numbers, strict=True))
    return reduce(partial(_times, e), factors)


def _jump(e: BallEvaluation, name: str, operand: Term) -> Ball:
    value, radius = e.operand(operand)
    is_tie = name == "rint" or (operand.op is TermOp.ADD and const(Fraction(1, 2)) in operand.args)
    if e.rules.jumps == "landed" and not is_tie:
        radius = np.where((value % 1 == 0) & (radius < 1 / 2), 0.0, radius)
    return _monotone(getattr(np, name), value, 0.0 if e.rules.jumps == "exact" else radius)


@_rule(TermOp.TRUNCATE)
def _truncate(e: BallEvaluation, term: Term) -> Ball:
    (value, radius), (least, greatest) = _jump(e, "trunc", term.args[0]), term.limits
    fits = (value - radius >= least) & (value + radius <= greatest)
    return Ball(np.where(fits, value, 0).astype(np.int64), np.where(fits, radius, np.inf))


@_rule(TermOp.FUNCTION, TermOp.EXP, TermOp.LOG)
def _function(e: BallEvaluation, term: Term) -> Ball:
    name, (operand,) = term.name if term.op is TermOp.FUNCTION else term.op.value, term.args
    if name in _WHOLE:
        return _jump(e, name, operand)
    if name in ("sin", "cos"):
        angle, error = e.under(replace(e.rules, rounds_inputs=False)).operand(operand)
        value, slope = (np.sin(angle), np.cos(angle))[:: 1 if name == "sin" else -1]
        radius = np.where(error < np.inf, np.minimum(2, error * (abs(slope) + error)), np.inf)
    else:
        saturates = e.rules.saturates or (name == "tanh" and TermOp.EXP in operand.ops)
        given = e.under(replace(e.rules, saturates=saturates)).operand(operand)
        function = np.vectorize(math.erf, otypes=[np.float64]) if name == "erf" else getattr(np, name)
        value, radius = _monotone(function, *given)
        if name.startswith("exp"):
            value = np.where(np.isfinite(given.value) & (value > HEADROOM), np.nan, value)
            overflows = saturates & (function(given.value - given.radius) > e.rules.working.largest)
            value, radius = np.where(overflows, np.inf, value), np.where(overflows, 0.0, radius)
        else:  # What only comes near a pole need not be infinite in floats.
            value = np.where(np.isinf(value) & (given.radius != 0), np.nan, value)
    return e.rounded(value, radius + e.unit * (e.rules.absolute and name in _ABSOLUTE))


@_rule(TermOp.ROUNDED)
def _cast(e: BallEvaluation, term: Term) -> Ball:
    return e.rounded(*e.operand(term.args[0]), term.rounding)


@_rule(TermOp.REAL_MAX)
def _greatest(e: BallEvaluation, term: Term) -> Ball:
    balls = [*map(e.ball, term.args)]
    ends = ([ball.value + side * ball.radius if side else ball.value for ball in balls] for side in (0, -1, 1))
    return _between(*(reduce(np.maximum, end) for end in ends))


@_rule(TermOp.COMPARE)
def _compare(e: BallEvaluation, term: Term) -> Ball:
    plain, (a, b) = TABLE[term.op].value, map(e.operand, term.args)
    assert plain
    reach = 0.0 if e.rules.jumps == "exact" else a.radius + b.radius
    is_sure = ((abs(a.value - b.value) > reach) | (reach == 0)) & ~np.isnan(a.value) & ~np.isnan(b.value)
    return Ball(plain(e, term), np.where(is_sure, 0.0, np.inf))


@_rule(TermOp.SELECT)
def _select(e: BallEvaluation, term: Term) -> Ball:
    chosen, doubt = e.ball(term.args[0])
    arms = [*map(e.operand if term.sort is Sort.REAL else e.ball, term.args[1:])]
    value, radius = (np.where(chosen, *pair) for pair in zip(*arms, strict=True))
    if np.all(doubt == 0):
        return Ball(value, radius)
    both = np.maximum(*(_apart(e.floats(arm.value), e.floats(value)) + arm.radius for arm in arms))
    value = np.where((doubt != 0) & np.isinf(value), np.nan, value) if term.sort is Sort.REAL else value
    return Ball(value, np.where(doubt == 0, radius, both))


def _count(e: BallEvaluation, terms: Any, in_a_row: int | None = None) -> Any:
    """The relative error of a sum of so many terms."""
    serial = np.minimum(terms, e.rules.serial if in_a_row is None else in_a_row) * e.rules.working.roundoff
    return e.unit * (np.log2(np.maximum(terms, 1)) + 1) + serial


def _sum_of_products(e: BallEvaluation, inner: BallEvaluation, term: Term, shape: tuple[int, ...]) -> Ball:
    (a, b), arity = map(inner.operand, term.args[1].args), term.binder.arity
    masks, count = inner.masks(term), math.prod(shape[:arity])

    def total(factors: list[Any]) -> Any:
        return contraction([*factors, *masks], arity, shape)

    mass = e.masses[term] = total([abs(a.value), abs(b.value)])
    carried = total([abs(a.value), b.radius]) + total([a.radius, abs(b.value) + b.radius])
    own = (_count(e, count) + e.unit) * mass + count * e.rules.tiny(e.rules.working)
    return Ball(np.where(mass <= e.rules.working.largest, total([a.value, b.value]), np.nan), carried + own)


@_rule(TermOp.SUM_OVER, TermOp.MAX_OVER, TermOp.PRODUCT_OVER, TermOp.EXISTS)
def _reduction(e: BallEvaluation, term: Term) -> Ball:
    (where, body), (inner, shape) = term.args, e.inside(term)
    axes, is_real = tuple(range(term.binder.arity)), term.sort is Sort.REAL
    if math.prod(shape) > _WORTH_CONTRACTING and is_exact(where) and is_real and inner.is_contraction(term, shape):
        return _sum_of_products(e, inner, term, shape)
    if math.prod(shape) > LIMITS.evaluated_points:
        raise NotEvaluable(f"a reduction is too large {LIMITS.cite('evaluated_points')}")
    (inside, doubt), (value, radius) = inner.ball(where), inner.operand(body)

    def fold(name: str, points: Any, neutral: float) -> Any:
        chosen = points if np.all(inside) else np.where(inside, points, neutral)
        return getattr(np, name)(np.broadcast_to(chosen, shape), axis=axes)

    unsure = np.where(np.broadcast_to(doubt, shape).any(axes), np.inf, 0.0) if np.any(doubt) else 0.0
    if not is_real:
        plain = TABLE[term.op].value
        assert plain
        return Ball(plain(e, term), unsure + fold("sum", radius, 0))
    if term.op is TermOp.MAX_OVER:
        found = _between(*(fold("max", end, -np.inf) for end in (value, value - radius, value + radius)))
        return Ball(found.value, found.radius + unsure)
    if term.op is TermOp.PRODUCT_OVER:
        product = fold("prod", value, 1)
        reach = fold("prod", (abs(value) + radius) * (1 + e.unit), 1)
        return e.rounded(product, reach - abs(product) + unsure)
    mass = e.masses[term] = fold("sum", np.where(np.isinf(value), 0, abs(value)), 0)
    total = np.where(mass <= e.rules.working.largest, fold("sum", value, 0), np.nan)
    terms = fold("sum", 1, 0)
    own = _count(e, terms) * mass
    if biases := [t for t in body.args if body.op is TermOp.ADD and t.op is TermOp.READ and t.name in e.rules.apart]:
        rest = sum(abs(inner.operand(t).value) for t in body.args if t not in biases)
        apart = _count(e, terms, e.rules.serial_apart) * mass + _count(e, terms) * fold("sum", rest, 0)
        own = np.fmin(own, apart)
    return Ball(total, fold("sum", radius, 0) + own + unsure)


@_rule(TermOp.PREVIOUS, TermOp.STATE)
def _state(e: BallEvaluation, term: Term) -> Ball:
    packed = e.previous(*term.args) if term.op is TermOp.PREVIOUS else e.scan(*term.args)
    return Ball(packed.real, packed.imag)


@_rule(TermOp.PLACE)
def _place(e: BallEvaluation, term: Term) -> Ball:
    """It is certain unless the ball of its key meets another's."""
    found, (inner, shape) = e.place(term), e.inside(term.args[0])
    inside, (keys, radii) = inner(term.args[0].args[0]), inner.operand(term.args[0].args[1])
    keys, radii = np.broadcast_to(keys, shape), np.broadcast_to(np.where(inside, radii, 0), shape)
    order = np.argsort(keys, axis=0)
    gaps, reach = np.diff(np.take_along_axis(keys, order, 0), axis=0), 2 * radii.max(axis=0)
    is_near, edge = (gaps <= reach) & (reach > 0), np.zeros((1, *shape[1:]), bool)
    unsure = np.empty(shape, bool)
    np.put_along_axis(unsure, order, np.concatenate([edge, is_near]) | np.concatenate([is_near, edge]), 0)
    is_unsure = unsure[(found, *np.indices(shape[1:], sparse=True))]
    return Ball(found, np.where(is_unsure, np.inf, e.ball(term.args[1]).radius))
