"""Answers are shared between facts that differ only where a claim does not look, and never depend on earlier ones."""

import itertools
import random

import pytest
from term_generators import A, B, C, box, condition

from formalera.domains.core.memo import clear_memos
from formalera.domains.normal.equality import residue
from formalera.domains.polyhedra import Facts, conjunction
from formalera.domains.terms import ZERO, Sort, reals, var, within_box

M, N = var("M"), var("N")


def test_regions_that_differ_in_another_size_share_an_answer(monkeypatch):
    clear_memos()
    asked, by_isl = [], conjunction._by_isl
    monkeypatch.setattr(conjunction, "_by_isl", lambda facts, claim: asked.append(claim) or by_isl(facts, claim))
    for limit in 2, 4, 8:
        assert Facts.of(within_box([A, B], [B, M]) & (N >= 1) & (limit >= N)).proves(A < M)
    assert asked == [A < M]


def test_unrelated_facts_with_no_point_prove_anything():
    assert Facts.of((A < B) & (B < C) & (C < A)).proves(N >= 5)
    assert not Facts.of((A < B) & (B < C)).proves(N >= 5)


def test_a_later_fact_joins_two_groups():
    facts = Facts.of((A < B) & (M < N))
    assert not facts.proves(A < N)
    assert facts.assume(B < M).proves(A < N)


def test_a_fact_with_no_variable_bears_on_its_element():
    first = reals.read("lengths", (ZERO,), Sort.INT)
    assert Facts.of((first >= 3) & (N >= 1)).proves(first + N >= 4)


@pytest.mark.parametrize("seed", range(10))
def test_the_order_of_queries_changes_no_answer(seed):
    rng = random.Random(seed)
    inside = box(rng)[0]
    queries = [*itertools.product(*([condition(rng, 1)[0] for _ in range(3)] for _ in "fc"))]

    def answers(order):
        clear_memos()
        return {(given, claim): Facts.of(inside).assume(given).decide(claim) for given, claim in order}

    assert answers(queries) == answers(queries[::-1])


def test_a_quotient_by_a_product_cancels_in_intervals():
    facts = Facts.of(within_box([A, M - 1, N - 1, C], [40, 5, 5, 3]))
    points = [*itertools.product(range(40), range(1, 6), range(1, 6), range(3))]
    assert facts.box.bounds(A // (M * N) * M * N * C).hi == max(a // (m * n) * m * n * c for a, m, n, c in points)
    assert facts.box.bounds(A // (M * M) * M * N).hi >= max(a // (m * m) * m * n for a, m, n, _ in points)


def test_z3_solves_a_residue_once_and_gives_each_its_own_hint():
    residue._solved.cache_clear()
    for index in A, B:
        x = reals.read("x", (index,), Sort.REAL)
        is_impossible, hint = residue.refute(Facts.of(index >= 0), reals.compare("<", x, ZERO), ())
        assert not is_impossible
        assert hint[x] < 0
    assert residue._solved.cache_info().misses == 1
