"""On generated real terms, definedness, the normal form and proofs of equality agree with evaluation."""

import math
import random
from contextlib import suppress

import pytest
from term_generators import SIZES, Reals, algebra, odd_reductions, real_inputs
from term_oracle import TooLarge, close, value

from formalera.domains.normal.equality.comparison import Comparison
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, TRUE, reals, select
from formalera.domains.values.definedness import extended

SEEDS = range(50)


def generated(seed, **style):
    return Reals(seed, **style).term(2 + seed % 3)


def is_undefined(term, point, read):
    return value(extended(term).undefined, point, read, total=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_defined_term_has_its_ieee_value(seed):
    term = generated(seed, slips=0.1)
    parts = extended(term)
    for point, read in real_inputs():
        with suppress(TooLarge):
            if not is_undefined(term, point, read):
                plus, minus, real = (value(t, point, read, total=True) for t in (parts.plus, parts.minus, parts.real))
                claimed = math.inf if plus else -math.inf if minus else real
                assert close(claimed, value(term, point, read)), (term, point)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_normal_form_keeps_the_value_where_the_term_is_defined(seed):
    assert_keeps_its_value(generated(seed, slips=0.1))


@pytest.mark.parametrize("seed", SEEDS)
def test_dense_algebra_keeps_its_value(seed):
    assert_keeps_its_value(algebra(random.Random(seed), 4))


@pytest.mark.parametrize("seed", SEEDS[:16])
def test_reductions_over_odd_sets_keep_their_value(seed):
    assert_keeps_its_value(odd_reductions(random.Random(seed)))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_choice_between_algebraic_terms_is_proved_only_if_it_holds(seed):
    rng = random.Random(seed)
    a, b, c = algebra(rng, 1), algebra(rng, 3), algebra(rng, 1)
    assert_agree_where_proved(select(reals.compare(rng.choice(("<", "<=", "==")), b, c), ONE, a), a)


def assert_keeps_its_value(term):
    parts, normal, facts = extended(term), Normaliser(term, Facts.of(TRUE)), Facts.of(SIZES)
    form, undefined = normal.normalise(facts, parts.real), normal.normalise_tiled(facts, parts.undefined)
    for point, read in real_inputs():
        with suppress(TooLarge):
            assert value(undefined, point, read, total=True) == is_undefined(term, point, read), (term, point)
            if not is_undefined(term, point, read) and math.isfinite(expected := value(term, point, read)):
                assert close(value(form, point, read, total=True), expected), (term, form, point)


@pytest.mark.parametrize("seed", SEEDS)
def test_terms_agree_outside_the_open_cases(seed):
    assert_agree_where_proved(generated(seed, style=1, slips=0.1), generated(seed, style=2))


def assert_agree_where_proved(term, formula):
    cases = Comparison(Facts.of(SIZES), term, formula).open_cases()
    for point, read in real_inputs(30):
        with suppress(TooLarge):
            if not any(value(case.condition, point, read) for case in cases) and not is_undefined(formula, point, read):
                assert close(value(term, point, read), value(formula, point, read)), (term, formula, point)
