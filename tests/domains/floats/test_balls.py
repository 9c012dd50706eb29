"""The reference's bound at concrete inputs covers the reference in floats, and is no wider than its rules say."""

from fractions import Fraction

import numpy as np
import pytest

from formalera.domains.core.dtypes import BF16, F32
from formalera.domains.floats.balls import BallRules, reference_ball
from formalera.domains.terms import ONE, ZERO, const, reals, select, var
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.refute.replay.arithmetic import rounding

i, k, N = var("i"), var("k"), 256
x, y = reals.read("x", [i]), reals.read("y", [i])
U, ROW = F32.roundoff, (k >= 0) & (k < N)
x_k, y_k = reals.read("x", [k]), reals.read("y", [k])
MEAN = reals.divide(reals.total([k], ROW, x_k), const(N))
TOP = reals.max_over([k], ROW, x_k)
FORMULAS = {
    "difference": reals.subtract(reals.multiply(x, x), reals.multiply(y, y)),
    "softmax": reals.divide(
        reals.exp(reals.subtract(x, TOP)), reals.total([k], ROW, reals.exp(reals.subtract(x_k, TOP)))
    ),
    "variance": reals.total([k], ROW, reals.power(reals.subtract(x_k, MEAN), 2)),
    "prefix": reals.total([k], (k >= 0) & (k <= i), reals.multiply(x_k, y_k)),
    "product": reals.total([k], ROW, reals.multiply(x_k, reals.add(y, y_k))),
    "functions": reals.add(reals.library("tanh", x), reals.library("sin", reals.multiply(x, y))),
    "root": reals.power(reals.add(reals.absolute(x), ONE), Fraction(-1, 2)),
    "cast": reals.multiply(reals.rounded(reals.add(x, y), BF16), y),
    "floor": reals.library("floor", reals.divide(reals.multiply(x, y), y)),
    "choice": select(reals.compare("<", reals.divide(reals.multiply(x, y), y), x), x, y),
}


def ball(formula, xs, ys=(0.0,), output=None, **rules):
    data = {"x": np.asarray(xs, float), "y": np.asarray(ys, float)}
    return reference_ball(formula, {i: np.arange(len(xs))}, lambda n, at: data[n][at[0]], BallRules(**rules), output)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(("scale", "mean"), [(1, 0), (1e-6, 0), (20, 0), (1, 4096)])
def test_it_covers_the_reference_in_float32(name, scale, mean):
    xs, ys = F32.round(np.round(np.random.default_rng(0).normal(size=(2, N)), 2) * scale + mean + scale / 7)
    value, radius = ball(FORMULAS[name], xs, ys)
    read = lambda n, at: {"x": xs, "y": ys}[n][at[0]]  # noqa: E731
    assert np.allclose(value, evaluate(FORMULAS[name], {i: np.arange(N)}, read), rtol=1e-9, atol=0)
    assert np.isfinite(radius).all()
    single = evaluate(FORMULAS[name], {i: np.arange(N)}, read, np.float32, rounding)
    assert (abs(single - value) <= 2 * radius).all()  # numpy's functions are not correctly rounded.


def test_each_input_and_operation_counts_one_rounding_and_a_sum_its_depth():
    assert ball(reals.multiply(x, y), [3], [5]).radius == pytest.approx(3 * 15 * U)
    assert ball(reals.subtract(x, y), [1001], [1000]).radius == pytest.approx(2002 * U)
    total = reals.total([k], ROW, x_k)
    assert ball(total, [1] * N).radius == pytest.approx((1 + 9) * N * U)
    assert ball(total, [1] * N, margin=2, serial=30).radius == pytest.approx(50 * N * U)
    assert ball(reals.subtract(x, y), [1001], [1000], BF16).radius == pytest.approx(2001 * BF16.roundoff, rel=1e-3)


def test_a_function_has_an_absolute_error_unless_it_is_divided_by_little():
    assert ball(reals.library("expm1", x), [1e-8]).radius == pytest.approx(U, rel=1e-3)
    assert ball(reals.divide(reals.library("expm1", x), x), [1e-8]).radius < 8 * U
    assert ball(reals.library("sin", x), [1e6]).radius < 3 * U


def test_a_jump_covers_both_sides():
    quotient = reals.library("floor", reals.divide(x, y))
    assert list(ball(quotient, [8, 9], [4, 4]).radius) == [1, 0]
    assert list(ball(quotient, [8, 9], [4, 4], jumps="landed").radius) == [0, 0]
    assert list(ball(select(reals.compare("<", x, y), ONE, ZERO), [1, 1], [1, 2]).radius) == [1, 0]


def test_nothing_is_asked_where_the_reference_overflows_or_divides_by_too_little():
    assert np.isnan(ball(reals.log(reals.exp(x)), [100]).value).all()
    tiny, pole = ball(reals.divide(x, y), [1, 1], [1e-30, 0]).value
    assert np.isnan(tiny)
    assert pole == np.inf
    masked = ball(reals.exp(reals.add(x, y)), [1], [-np.inf])
    assert masked.value == 0
    assert masked.radius < 1e-30
