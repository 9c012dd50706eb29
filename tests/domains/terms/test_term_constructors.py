"""Constructors, substitution, evaluation and printing keep a term's value."""

import pickle
import random
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest
import term_oracle as oracle
from term_generators import VARIABLES, A, B, C, N, Reals, box, condition, integer, real_inputs
from term_oracle import value

from formalera.domains.terms import ONE, TRUE, ZERO, Sort, const, integers, reals, substitute, var, within_box
from formalera.domains.terms.core import fresh, rebind, unbind
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.logic import exists
from formalera.domains.terms.polynomials import divide
from formalera.domains.terms.printing import show
from formalera.domains.values.definedness import extended

SEEDS = range(40)
J, K = var("j"), var("k")


def sum_below(variable, size, body):
    return reals.total([variable], within_box([variable], [size]), body, Sort.INT)


@pytest.mark.parametrize("seed", SEEDS)
def test_constructors_and_evaluate_agree_with_python(seed):
    rng = random.Random(seed)
    points = box(rng)[1]
    columns = {v: np.array([point[v] for point in points]) for v in VARIABLES}
    for term, meaning in (integer(rng, 4), condition(rng, 3)):
        expected = list(map(meaning, points))
        assert [value(term, point) for point in points] == expected, term
        with suppress(NotEvaluable):
            assert evaluate(term, points[0]) == expected[0], term
            assert np.broadcast_to(evaluate(term, columns), len(points)).tolist() == expected, term


@pytest.mark.parametrize("seed", SEEDS)
def test_evaluate_agrees_with_python_on_reals(seed):
    term = Reals(seed).term(3)
    for point, read in real_inputs(5):

        def gather(name, indices, read=read):
            return np.vectorize(lambda *at: read(name, *map(int, at)), otypes=[float])(*indices)

        with suppress(oracle.TooLarge, NotEvaluable):
            if not value(extended(term).undefined, point, read, total=True):
                assert oracle.close(evaluate(term, point, gather), value(term, point, read)), (term, point)


@pytest.mark.parametrize("seed", SEEDS)
def test_substitution_is_simultaneous_and_does_not_capture(seed):
    rng = random.Random(seed)
    (term, meaning), (first, f), (second, g) = condition(rng, 3), integer(rng, 2), integer(rng, 1)
    result = substitute(term, {A: first, B: second + sum_below(J, C, J)})
    for point in box(rng)[1]:
        assert value(result, point) == meaning({**point, A: f(point), B: g(point) + sum(range(point[C]))}), term


@pytest.mark.parametrize("seed", SEEDS)
def test_polynomial_division_leaves_its_remainder(seed):
    rng = random.Random(seed)
    (n, f), (d, g) = integer(rng, 3), integer(rng, 1)
    q, r = divide(n * d + n, d)
    assert all(value(q, p) * g(p) + value(r, p) == f(p) * g(p) + f(p) for p in box(rng)[1])


@pytest.mark.parametrize("seed", SEEDS)
def test_printed_terms_read_back_as_python(seed):
    rng = random.Random(seed)
    names = {**oracle.PLAIN, "true": True, "false": False, "select": lambda c, a, b: a if c else b}
    names["wrap"] = lambda x: oracle.wrap(x, -4, 3)
    terms = (generate(rng, 2) for generate in (integer, condition) * 4)
    for term, meaning in (pair for pair in terms if pair[0].ops.isdisjoint({"exists", "bitwise"})):
        code = compile(show(term).replace("^", "**"), "<term>", "eval")
        for point in box(rng)[1]:
            with suppress(ZeroDivisionError):
                assert eval(code, names | {v.data: k for v, k in point.items()}) == meaning(point), (term, point)


def test_equal_polynomials_and_renamed_reductions_are_one_object():
    assert (A + B) * (A - B) is A * A - B * B
    assert B * (A // B) + A % B is A
    assert B * (A // B) + 2 * (A % B) is not A
    assert sum_below(J, N, J * A) is sum_below(K, N, K * A)


def test_a_binder_hides_its_variable():
    term = sum_below(J, N, J * K)
    assert term.free == {N, K}
    assert substitute(term, {J: const(9)}) is term
    assert value(substitute(term, {K: J}), {N: 4, J: 10}) == 60
    assert value(substitute(term, {K: term}), {N: 4, K: 1}) == 36


def test_opening_a_binder_avoids_taken_names_and_closing_restores_it():
    first, second = fresh(2, frozenset())
    term = sum_below(J, first, J + sum_below(K, J, K))
    variables, where, body = unbind(term, frozenset({second}))
    assert {first, second}.isdisjoint(variables)
    assert rebind(term, variables, where, body) is term


def test_pickling_keeps_identity():
    term = Reals(3).term(4)
    assert pickle.loads(pickle.dumps(term)) is term


def test_a_term_has_no_truth_value():
    with pytest.raises(TypeError, match="no truth value"):
        bool(TRUE)


def test_an_unbounded_reduction_is_not_evaluated():
    with pytest.raises(NotEvaluable, match="no evident bounds"):
        evaluate(exists([J], J > A), {A: 0})


@pytest.mark.parametrize("mask", [0, 1, 6, 7, -1, -4, -6])
def test_a_bit_mask_keeps_its_value(mask):
    term = integers.bitwise("and", A, const(mask))
    assert all(value(term, {A: a}) == a & mask for a in range(-20, 20))


@pytest.mark.parametrize("name", sorted(set(reals.FUNCTIONS) - {"erf", "rsqrt"}))
def test_a_named_function_is_numpy_s(name):
    assert evaluate(reals.FUNCTIONS[name](const(Fraction(5, 4))), {}) == pytest.approx(getattr(np, name)(1.25))


def test_real_constructors_do_not_cancel_what_may_be_undefined():
    x = reals.log(A)
    for term in (reals.subtract(x, x), reals.divide(x, x), reals.multiply(ZERO, x), reals.maximum(x, ONE)):
        assert np.isnan(evaluate(term, {A: -1}))
