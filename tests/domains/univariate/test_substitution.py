"""Activations as kernels write them, with every operation rounded, beside the reference's."""

import pytest
from written_shapes import shape

from formalera.domains.core.accuracy import SINGLE
from formalera.domains.core.dtypes import F32
from formalera.domains.floats.terms import unwrapped
from formalera.domains.terms import TermOp, reals, var
from formalera.domains.terms.core import subterms
from formalera.domains.univariate import as_the_spec

X, Y = (reals.read(name, [var("i")]) for name in "xy")
SOFTPLUS, SIGMOID, TANH = "where(x > 20, x, log1p(exp(x)))", "1 / (1 + exp(-x))", "tanh(x)"
GELU = "x * 0.5 * (1 + erf(x * 0.7071067811865476))"
TANH_GELU = "0.5 * x * (1 + tanh(0.7978845608 * (x + 0.044715 * x * x * x)))"


def found(kernel, spec, tolerance=None, t="x", most=2.0**20):
    argument = shape(t, rounded=True, x=X, y=Y)
    written = shape(kernel, rounded=True, accuracy=SINGLE["", "exp"], x=argument, y=Y)
    result = as_the_spec(written, shape(spec, x=X, y=Y), lambda term: (-most, most), F32, F32, tolerance)
    return result, shape(spec, x=argument, y=Y)


@pytest.mark.parametrize(
    ("kernel", "spec"),
    [
        ("where(x > 20, x, log(1 + exp(x)))", SOFTPLUS),
        ("where(x >= 0, 1 / (1 + exp(-x)), exp(x) / (1 + exp(x)))", SIGMOID),
        ("e = exp(2 * min(max(x, -15), 15)); (e - 1) / (e + 1)", TANH),
        ("e = exp(-2 * abs(x)); where(x > 0, 1, where(x < 0, -1, 0)) * (1 - e) / (1 + e)", TANH),
        ("2 / (1 + exp(-2 * x)) - 1", TANH),
        ("where(x > 0, x, exp(min(x, 0)) - 1)", "where(x > 0, x, expm1(x))"),
        ("e = exp(x); n = e * e + 2 * e; where(x > 20, x, x * n / (n + 2))", "x * tanh(log1p(exp(x)))"),
        ("x * min(max(x * 0.16666667 + 0.5, 0), 1)", "x * (min(max(x + 3, 0), 6) / 6)"),
    ],
)
def test_a_stable_form_becomes_the_reference_s(kernel, spec):
    result, expected = found(kernel, spec, t="x * y + 1")
    coarsest = max(term.operation.accuracy.relative for term in subterms(result.term, TermOp.FLOAT))
    assert unwrapped(result.term) is unwrapped(expected) and result.factor <= coarsest <= 256


@pytest.mark.parametrize(
    ("kernel", "spec", "least", "greatest"),
    [
        ("e = exp(2 * x); (e - 1) / (e + 1)", TANH, 44, 2**20),
        ("exp(x) / (1 + exp(x))", SIGMOID, 88, 2**20),
        ("log(1 + exp(x))", SOFTPLUS, 88, 2**20),
        ("(exp(x) - 1) / x", "expm1(x) / x", -1e-3, 1e-3),
        ("(exp(x) - 1) / y", "expm1(x) / y", -1e-3, 1e-3),
    ],
)
def test_an_unstable_form_stays_and_says_where_it_fails(kernel, spec, least, greatest):
    result, _ = found(kernel, spec, most=2.0**20 if least > 0 else 8)
    assert result.misses[0].argument is X and least <= result.misses[0].at <= greatest
    assert not any(piece.by_allowance for piece in result.pieces if least < 0)


def test_a_declared_range_saves_a_form_that_would_overflow():
    result, expected = found("exp(x) / (1 + exp(x))", SIGMOID, most=80)
    assert unwrapped(result.term) is expected and not result.misses and not result.pieces[0].by_allowance


def test_a_function_that_is_always_small_has_no_absolute_allowance():
    assert found("2 / (1 + exp(-2 * x)) - 1", TANH, most=0.5)[0].pieces[0].by_allowance
    assert found("2 / (1 + exp(-2 * x)) - 1", TANH, most=1e-4)[0].misses


def test_factors_are_gathered_only_if_no_partial_product_overflows():
    text = "e = exp(2 * min(max(x, -{0}), {0})); y * (e - 1) / (e + 1)"
    result, expected = found(text.format(10), "tanh(x) * y")
    assert unwrapped(result.term) is expected
    assert found(text.format(44), "tanh(x) * y")[0] is None


def test_a_tolerance_is_used_only_where_it_is_needed():
    result, expected = found(TANH_GELU, GELU, 1e-3)
    assert result.by_tolerance and unwrapped(result.term) is expected
    assert not found("x / (1 + exp(-x))", f"x * ({SIGMOID})", 1e-3)[0].by_tolerance
    assert not found(TANH_GELU, GELU, 1e-5)[0].by_tolerance


def test_a_difference_of_literals_is_the_reference_s_unless_it_cancels_too_much():
    result, _ = found("(1 - 0.99) * x", "0.01 * x")
    assert reals.literal(0.01) in subterms(result.term) and 16 < result.factor < 32
    assert found("(1.0000001 - 1) * x", "0.0000001 * x")[0] is None
