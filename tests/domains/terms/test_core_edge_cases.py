"""Corners of the core, each as small as it gets."""

from term_generators import A, B, C, N
from term_oracle import value

from formalera.domains.normal.equality.comparison import Comparison
from formalera.domains.polyhedra import Facts, project, smallest_point
from formalera.domains.terms import FALSE, ZERO, Sort, const, equal, integers, reals, select, substitute, var
from formalera.domains.terms.core import fresh
from formalera.domains.terms.logic import exists, within_box
from formalera.domains.terms.printing import show
from formalera.domains.values.definedness import extended

J, K = var("j"), var("k")


def x(index):
    return reals.read("x", [index])


def test_a_comparison_on_a_masked_sum_around_another_sum_is_matched_to_the_formula():
    twice = reals.multiply(const(2), reals.total([K], within_box([K], [N]), x(K)))
    centred = reals.total([J], within_box([J], [8]), select(J < N, reals.subtract(x(J), twice), ZERO))
    clamped = select(reals.compare("<", centred, ZERO, on_machine=True), ZERO, centred)
    assert Comparison(Facts.of(N > 0), clamped, reals.maximum(centred, ZERO)).open_cases() == []


def test_an_opened_binder_is_not_captured_by_a_substituted_name():
    (name,) = fresh(1, frozenset())
    size = reals.total([K], within_box([K], [N]), K, Sort.INT)
    term = reals.total([J], within_box([J], [A]), J, Sort.INT)
    assert value(substitute(term, {A: size, name: const(7)}), {N: 3}) == 0 + 1 + 2


def test_a_negated_quotient_is_printed_with_brackets():
    for term in (-(A // B), -(A % B), 1 - A // 2):
        assert eval(show(term), {"a": 3, "b": 2}) == value(term, {A: 3, B: 2})


def test_a_projection_through_nested_quantifiers_is_exact_or_declined():
    even = exists([K], equal(2 * K, A))
    shadow = project(equal(C, 0) & ~exists([J], within_box([J], [2]) & ((J < C) | even)), [A])
    assert shadow is None or [a for a in range(4) if value(shadow, {A: a})] == [1, 3]


def test_a_point_satisfies_a_condition_with_a_negative_divisor():
    assert smallest_point(equal(A, 1) & equal(integers.truncdiv(A, const(-2)), 5), [A]) is None


def test_infinity_to_the_power_zero_is_not_infinite():
    assert extended(reals.power(reals.INFINITY, 0)).plus is FALSE


def test_a_point_satisfies_a_condition_with_nested_quantifiers():
    some_positive = exists([J], (J >= -2) & (J <= A) & exists([K], (K >= 1) & (K <= J)))
    assert smallest_point(equal(A, 1) & ~some_positive, [A]) is None
