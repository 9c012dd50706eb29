"""Each rule of the normal form: a term that it proves equal to a formula, and a near miss that differs."""

import math
from contextlib import suppress
from fractions import Fraction

import pytest
from term_generators import I, M, N, real_inputs
from term_oracle import TooLarge, close, value

from formalera.domains.core.dtypes import F16
from formalera.domains.normal.equality.comparison import Comparison
from formalera.domains.normal.literals import Literals
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, TRUE, ZERO, const, equal, reals, select, var, within_box
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.reals import MINUS_INFINITY, absolute, add, exp, log, maximum, power
from formalera.domains.terms.reals import divide as over
from formalera.domains.terms.reals import multiply as times
from formalera.domains.terms.reals import subtract as minus

j, k = var("j"), var("k")
sqrt = reals.FUNCTIONS["sqrt"]
GIVEN = (N >= 1) & (M >= 1) & (I >= 0)


def x(*indices):
    return reals.read("x" * len(indices), indices)


def total(v, size, body, start=0):
    return reals.total([v], (v >= start) & (v < size), body)


def most(v, size, body):
    return reals.max_over([v], within_box([v], [size]), body)


def tiled(fold, mask, padding):
    return fold(j, (N + 1) // 2, fold(k, 2, select(mask(2 * j + k), x(2 * j + k), padding)))


def softmax(shift, other_shift):
    return over(exp(minus(x(I), shift)), total(j, N, exp(minus(x(j), other_shift))))


a, b, row, peak = x(I), reals.read("y", [I]), total(j, N, x(j)), most(j, N, x(j))
negative = reals.compare("<", a, ZERO)
RULES = {  # name: (formula, an equal term, a near miss)
    "tiling a sum": (row, tiled(total, lambda t: t < N, ZERO), tiled(total, lambda t: t <= N, ZERO)),
    "padding a sum": (row, total(j, N + 3, select(j < N, x(j), ZERO)), total(j, N + 3, select(j < N, x(j), ONE))),
    "tiling a maximum": (peak, tiled(most, lambda t: t < N, MINUS_INFINITY), tiled(most, lambda t: t < N, ZERO)),
    "reversing": (row, total(j, N, x(N - 1 - j)), total(j, N, x(N - j))),
    "flattening": (
        total(j, M * N, x(j)),
        total(j, M, total(k, N, x(j * N + k))),
        total(j, M, total(k, N, x(j * M + k))),
    ),
    "exchanging sums": (
        total(j, M, total(k, N, x(j, k))),
        total(k, N, total(j, M, x(j, k))),
        total(k, N, total(j, M, x(k, j))),
    ),
    "merging disjoint sets": (
        total(j, N + M, x(j)),
        add(row, total(j, N + M, x(j), start=N)),
        add(row, total(j, N + M, x(j), start=N - 1)),
    ),
    "subtracting a subset": (
        total(j, N + M, x(j), start=N),
        minus(total(j, N + M, x(j)), row),
        minus(total(j, N + M, x(j)), total(j, N, x(j), start=-1)),
    ),
    "merging a point": (row, add(x(ZERO), total(j, N, x(j), start=1)), add(x(ZERO), row)),
    "a maximum ignores repeats": (peak, most(j, 2 * N, x(j // 2)), most(j, 2 * N + 1, x(j // 2))),
    "counting an idle variable": (times(M, row), total(k, M, row), total(k, M + 1, row)),
    "an empty count is not negative": (
        select(N > 2, times(N - 2, a), ZERO),
        total(k, N - 2, a),
        times(N - 2, a),
    ),
    "an idle variable that counts once": (
        row,
        total(j, 2 * N, select(equal(j % 2, 0), x(j // 2), ZERO)),
        total(j, 2 * N, x(j // 2)),
    ),
    "pulling out a factor": (times(b, row), total(j, N, times(b, x(j))), total(j, N, times(x(j), x(j)))),
    "a divisor of an empty sum": (
        total(j, N - 1, over(x(j), N - 1)),
        select(N > 1, over(total(j, N - 1, x(j)), N - 1), ZERO),
        over(total(j, N - 1, x(j)), N - 1),
    ),
    "cancelling": (a, over(times(a, exp(b)), exp(b)), over(times(a, b), b)),
    "a common denominator": (add(over(ONE, a), over(ONE, b)), over(add(a, b), times(a, b)), over(ONE, add(a, b))),
    "shifting a softmax": (softmax(ZERO, ZERO), softmax(peak, peak), softmax(peak, ZERO)),
    "root of a square": (absolute(a), sqrt(times(a, a)), power(sqrt(a), 2)),
    "a root is not negative": (times(a, a), times(sqrt(times(a, a)), absolute(a)), times(sqrt(times(a, a)), a)),
    "root of a product": (sqrt(times(N, a)), times(sqrt(N), sqrt(a)), times(sqrt(-N), sqrt(reals.negative(a)))),
    "roots of numbers": (times(const(2), sqrt(const(2))), sqrt(const(8)), sqrt(const(6))),
    "log of exp": (a, log(exp(a)), exp(log(a))),
    "log of a product": (log(times(a, exp(b))), add(log(a), b), add(log(a), log(exp(a)))),
    "log of a square": (log(times(a, a)), log(power(a, 2)), times(const(2), log(a))),
    "base two": (exp(a), reals.FUNCTIONS["exp2"](over(a, reals.LN2)), reals.FUNCTIONS["exp2"](a)),
    "exp of minus infinity": (ZERO, exp(add(a, MINUS_INFINITY)), exp(times(a, MINUS_INFINITY))),
    "a choice as a maximum": (maximum(a, ZERO), select(negative, ZERO, a), select(negative, a, ZERO)),
    "an arm that is not taken": (a, select(equal(N, 0), reals.NAN, a), select(equal(N, 1), reals.NAN, a)),
}


def is_proved(term, formula, given=GIVEN):
    return not Comparison(Facts.of(given), term, formula).open_cases()


def differs(term, formula):
    for point, read in real_inputs(40):
        with suppress(TooLarge):
            expected = value(formula, point, read) if value(GIVEN, point) else math.nan
            if not math.isnan(expected) and not close(value(term, point, read), expected):
                return True
    return False


@pytest.mark.parametrize("name", RULES)
def test_a_rule_fires(name):
    formula, term, _ = RULES[name]
    assert not differs(term, formula)
    assert is_proved(term, formula)


@pytest.mark.parametrize("name", RULES)
def test_a_near_miss_is_not_proved(name):
    formula, _, miss = RULES[name]
    assert differs(miss, formula)
    assert not is_proved(miss, formula)


def test_real_algebra_does_not_decide_a_comparison_of_rounded_values():
    def guarded(on_machine):
        return select(reals.compare("==", minus(add(a, b), b), a, on_machine=on_machine), a, ZERO)

    assert is_proved(guarded(False), a)
    assert not is_proved(guarded(True), a)


def test_a_maximum_of_neighbours_does_not_vouch_for_a_comparison_that_only_rounding_decides():
    pooled = maximum(x(I), x(I + 1))
    assert not is_proved(select(reals.compare("==", minus(add(a, b), b), a, on_machine=True), pooled, ZERO), pooled)


@pytest.mark.parametrize(
    ("written", "constant", "miss"),
    [
        (1.4426950408889634, power(reals.LN2, -1), 1.4427),
        (1.442695, power(reals.LN2, -1), 1.442696),
        (0.7978845608, sqrt(over(const(2), reals.PI)), 0.79788),
        (1 / 768, const(Fraction(1, 768)), 1 / 769),
        (128**-0.5, power(const(128), Fraction(-1, 2)), 0.0884),
        (1e-6, const(Fraction(1, 10**6)), 1.0001e-6),
    ],
)
def test_a_literal_is_a_constant_only_if_correctly_rounded(written, constant, miss):
    assert is_proved(times(a, reals.literal(written)), times(a, constant), TRUE)
    assert not is_proved(times(a, reals.literal(miss)), times(a, constant), TRUE)


def test_a_literal_near_an_integer_or_one_that_underflows_is_the_float_it_is():
    assert not is_proved(reals.literal(1.0000001), ONE)
    assert evaluate(Literals(ONE).read(reals.literal(1e-7, F16)), {}) == 2.0**-23


def test_two_floats_are_never_read_as_one_constant():
    assert not is_proved(minus(reals.literal(0.693147), reals.literal(math.log(2))), ZERO)
