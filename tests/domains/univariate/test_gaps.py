"""The enclosures and the proved bounds, against mpmath and against float32 itself, on random expressions."""

import math
import random
from contextlib import suppress

import mpmath
import numpy as np
import pytest
from flint import arb, ctx
from written_shapes import shape

from formalera.domains.core.accuracy import Accuracy
from formalera.domains.core.dtypes import F32
from formalera.domains.terms import TermOp
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.univariate.gaps import GapGoal, gap
from formalera.domains.univariate.machine import Finite, Kink, runs
from formalera.domains.univariate.models import RangeCell
from formalera.domains.univariate.shapes import T
from formalera.domains.univariate.spans import Unclear

SMOOTH = ["({} + {})", "({} - {})", "({} * {})", "({} / {})", "(-{})", "exp({})", "log(1 + exp({}))", "log({})"]
SMOOTH += [f"{name}({{}})" for name in ("tanh", "erf", "expm1", "log1p", "exp2", "log2", "sqrt", "rsqrt", "sin", "cos")]
BRANCHES = ["max({}, {})", "abs({})", "where({} < {}, {}, {})", "where({} == {}, {}, {})", "where({} >= {}, {}, {})"]
LOOSE = Accuracy(5, absolute=0, argument=2, mode="approx")


def expression(rng, forms, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(["x", "x", "x", "x", "1", "2", "0.5", "3", "40", "0.125"])
    form = rng.choice(forms[:4] * 3 + forms)
    return form.format(*(expression(rng, forms, depth - 1) for _ in range(form.count("{}"))))


def cell_ends(rng):
    centre = rng.choice([-1, 1]) * 2.0 ** rng.choice([rng.uniform(-3, 3), rng.uniform(3, 8), rng.uniform(-140, 30)])
    ends = sorted([centre, centre * (1 + 2.0 ** rng.uniform(-20, 3))])
    return [float(F32.round(end)) for end in ends]


def exactly(term, t):
    """Of a shape with no branch."""
    args = [exactly(arg, t) for arg in term.args]
    match term.op:
        case TermOp.OPAQUE:
            return mpmath.mpf(t)
        case TermOp.CONST | TermOp.POWER:
            number = mpmath.mpf(term.number.numerator) / term.number.denominator
            return args[0] ** number if args else number
        case TermOp.ADD | TermOp.MULTIPLY:
            return (mpmath.fsum if term.op is TermOp.ADD else mpmath.fprod)(args)
        case TermOp.NEGATIVE:
            return -args[0]
    name = term.name if term.op is TermOp.FUNCTION else term.op.value
    if abs(args[0]) > 1e15 and "log" not in name:
        raise OverflowError
    others = {"exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2)}
    return (others.get(name) or getattr(mpmath, name))(*args)


def number(end):
    if not end.is_finite():
        return math.inf if end > 0 else -math.inf
    mantissa, exponent = end.man_exp()
    return mpmath.ldexp(int(mantissa), int(exponent))


def on_machine(term, points, rng):
    """In float32, with the functions as wrong as their accuracy allows."""

    def tap(part, value):
        if part.op is TermOp.LITERAL:
            return F32.round(value)
        if part.op is not TermOp.FLOAT:
            return value
        off = (part.operation.accuracy.relative - 1) * 0.99 * F32.roundoff
        return F32.round(value * (1 + off * rng.choice([-1, 1])))

    return np.broadcast_to(evaluate(term, {T: points}, tap=tap), points.shape)


@pytest.fixture(autouse=True)
def precise():
    with ctx.workprec(192), mpmath.workprec(900):
        yield


@pytest.mark.sweep(one_in=40)
@pytest.mark.parametrize("seed", range(40))
def test_intervals_and_models_enclose_the_function(seed):
    rng, checked = random.Random(seed), 0
    for _ in range(150):
        text, (lo, hi) = expression(rng, SMOOTH, 3), cell_ends(rng)
        with suppress(Unclear, OverflowError):
            cell, term = RangeCell(lo, hi), shape(text)
            span, model = cell.span(term), cell.model(term)
            for t in (lo, hi, rng.uniform(lo, hi)):
                value, h = exactly(term, t), (2 * arb(t) - lo - hi) / (arb(hi) - lo) if lo < hi else arb(0)
                noise, modelled = abs(value) * mpmath.mpf(2) ** -400 + mpmath.mpf(2) ** -700, model(h)
                assert number(span.lo) - noise <= value <= number(span.hi) + noise, (text, lo, hi, t)
                if modelled.is_finite():
                    assert number(modelled.lower()) - noise <= value <= number(modelled.upper()) + noise, (text, t)
                checked += 1
    assert checked > 150


@pytest.mark.sweep(one_in=40)
@pytest.mark.parametrize("seed", range(40))
def test_some_run_covers_what_float32_computes(seed):
    def covers(value, t, seen):
        if not isinstance(value, Finite):
            return seen == value or math.isnan(value)  # NaN never passes, so it stands for anything.
        exact = exactly(value.exact, t)
        bound = number(value.relative) * abs(exact) + number(value.absolute) + mpmath.mpf(2) ** -700
        return number(value.span.lo) <= seen <= number(value.span.hi) and abs(seen - exact) <= bound

    rng, checked = random.Random(seed), 0
    for _ in range(150):
        text, (lo, hi) = expression(rng, SMOOTH + BRANCHES, 3), cell_ends(rng)
        if rng.random() < 0.3:  # Several uses of one large exponential share its error.
            text, lo, hi = f"x = exp(x); {text}", *F32.round([t := rng.uniform(9, 90), t + rng.random()]).tolist()
        term, points = shape(text, rounded=True, accuracy=LOOSE), F32.round(np.linspace(lo, hi, 4))
        with suppress(Unclear, Kink, OverflowError):
            values = list(runs(lo, hi, RangeCell(lo, hi), term))
            for t, seen in zip(points.tolist(), on_machine(term, points, rng).tolist(), strict=True):
                assert any(covers(value, t, seen) for value in values), (text, lo, hi, t, seen)
                checked += 1
    assert checked > 200


CHANGES = [
    "x = min(max(x, -{c}), {c}); {f}",
    "({f} + {c}) - {c}",
    "({f}) * (1 + {e})",
    "where(abs(x - {c}) < {e}, 0, {f})",
    "x = (x + {c}) - {c}; {f}",
    "{f} + {e} * exp(-(x - {c}) * (x - {c}) * 1024)",
]


@pytest.mark.sweep(one_in=40)
@pytest.mark.parametrize("seed", range(40))
def test_float32_never_exceeds_a_proved_bound(seed):
    """The bound is only its slack and u * |S| here, as a sine in the spec takes away the term in the slope."""
    rng, proved = random.Random(seed), 0
    for _ in range(12):
        f, c = expression(rng, SMOOTH + BRANCHES[:2], 2), rng.choice([1, 3.25, 6, 12])
        text, top = rng.choice(CHANGES).format(f=f, c=c, e=2.0 ** -rng.randint(8, 24)), rng.choice([4, 16])
        kernel, spec = shape(text, rounded=True, accuracy=LOOSE), shape(f"{f} + 0 * sin(x)")
        goal = GapGoal(rng.choice([-top, 0.5]), top, F32, 64, absolute=rng.choice([1e-6, 1e-4]))
        if (found := gap(kernel, spec, goal)).is_proved:
            points = F32.round([*np.linspace(goal.lo, top, 4001), min(c, top), *np.geomspace(0.5, 1, 9)])
            expected, seen = evaluate(spec, {T: points}), on_machine(kernel, points, rng)
            bound = found.factor * (F32.roundoff * np.abs(expected) + 2.0**-126) + goal.absolute
            with np.errstate(all="ignore"):
                assert np.all((np.abs(seen - expected) <= bound * 1.001) | ~np.isfinite(expected)), text
            proved += 1
    assert proved


def test_a_spike_between_all_samples_is_found():
    spike = shape("tanh(x) + 0.001 * exp(-(x - 3.3) * (x - 3.3) * 1e10)")
    found = gap(spike, shape("tanh(x)"), GapGoal(-F32.largest, F32.largest, F32, 4))
    assert not found.is_proved and abs(found.worst - 3.3) < 1e-4


def test_an_infinite_end_is_a_value():
    kernel, spec = shape("tanh(x) + 0 * x"), shape("tanh(x)")
    assert gap(kernel, spec, GapGoal(-F32.largest, F32.largest, F32, 4)).is_proved
    assert gap(kernel, spec, GapGoal(-math.inf, 0, F32, 4)).worst == -math.inf
