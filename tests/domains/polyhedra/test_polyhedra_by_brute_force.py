"""Whatever the polyhedral domain says of generated conditions is true at every point of a small box."""

import itertools
import random

import pytest
from term_generators import VARIABLES, A, B, C, box, condition, integer
from term_oracle import value

from formalera.domains.polyhedra import Facts, project, smallest_point, solve
from formalera.domains.terms import TRUE, ZERO, all_of, const, var, within_box
from formalera.domains.terms.core import subterms
from formalera.domains.terms.logic import conjuncts

SEEDS = range(40)


def situation(seed):
    """Facts, and some of their points. Bounds are left out at times, so that some sets are infinite."""
    rng = random.Random(seed)
    (inside, points), (given, holds) = box(rng), condition(rng, rng.randint(0, 2))
    bounds = all_of(part for part in conjuncts(inside) if rng.random() < 0.85)
    return rng, Facts.of(bounds).assume(given), list(filter(holds, points))


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_decided_holds_everywhere(seed):
    rng, facts, points = situation(seed)
    assert not (points and facts.is_empty())
    for depth in (0, 1, 2, 3):
        claim, holds = condition(rng, depth)
        outcomes = set(map(holds, points))
        assert not (False in outcomes and facts.proves(claim)), (facts.condition, claim)
        assert facts.decide(claim) is None or outcomes <= {facts.decide(claim)}, (facts.condition, claim)


@pytest.mark.parametrize("seed", SEEDS)
def test_bounds_cover_every_value(seed):
    rng, facts, points = situation(seed)
    term, meaning = integer(rng, 3)
    for span in (facts.box.bounds(term), facts.bounds(term)):
        assert all(span.lo <= meaning(point) <= span.hi for point in points), (facts.condition, term, span)


@pytest.mark.parametrize("seed", SEEDS)
def test_simplify_and_gist_keep_the_value(seed):
    rng, facts, points = situation(seed)
    (term, meaning), (first, f), (second, g) = integer(rng, 3), condition(rng, 2), condition(rng, 1)
    plainer, either, gist = facts.simplify(term), facts.simplify(first | second), facts.gist(first & second)
    for point in points:
        assert value(plainer, point) == meaning(point), (facts.condition, term, plainer, point)
        assert value(either, point) == (f(point) or g(point)), (facts.condition, first | second, either, point)
        assert value(gist, point) == (f(point) and g(point)), (facts.condition, first & second, gist, point)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_smallest_point_is_the_first_that_brute_force_finds(seed):
    rng = random.Random(seed)
    (inside, points), (wanted, holds) = box(rng), condition(rng, 2)
    for division in subterms(wanted, "floordiv", "mod", "truncdiv", "truncmod"):
        if any(not division.free <= set(VARIABLES) or value(division.args[1], point) == 0 for point in points):
            wanted, holds = TRUE, lambda point: True  # A zero divisor gives any value that the search likes.
    found = smallest_point(inside & wanted, VARIABLES)
    assert found is None or {v: found[v] for v in VARIABLES} == next(filter(holds, points), None), inside & wanted


@pytest.mark.parametrize("seed", SEEDS)
def test_a_projection_is_exact(seed):
    rng = random.Random(seed)
    (inside, points), (wanted, holds) = box(rng), condition(rng, rng.randint(0, 3))
    shadow = project(inside & wanted, [A, B])
    if shadow is not None:
        found = {(a, b) for a in range(-4, 7) for b in range(-4, 7) if value(shadow, {A: a, B: b})}
        assert found == {(point[A], point[B]) for point in points if holds(point)}, (inside & wanted, shadow)


@pytest.mark.parametrize("seed", SEEDS)
def test_solutions_are_in_bijection_with_the_leftover_points(seed):
    rng, n = random.Random(seed), var("n")
    starts = [rng.choice((0, 0, 0, 1, -1)) for _ in VARIABLES]
    sizes = [rng.choice((n, n, const(2), const(3), n + 1)) for _ in VARIABLES]
    where = within_box([v - start for v, start in zip(VARIABLES, starts, strict=True)], sizes)
    where &= condition(rng, 0)[0] if rng.random() < 0.3 else where
    strides = (0, 1, 1, -1, 2, 3, 6, n, n, -n, 2 * n, n * n, n + 1)
    flat, other = (sum((v * rng.choice(strides) for v in VARIABLES), ZERO) + rng.choice((0, 1, n)) for _ in "12")
    d = rng.choice((n, const(2)))
    indices = rng.choice(
        ([flat], [flat], [flat, other], [flat // d, flat % d], [flat % d, C], [A // d + B, A % d], [integer(rng, 2)[0]])
    )
    targets = [var(f"t{k}") for k in range(len(indices))]
    solution = solve(Facts.of(n >= 1), VARIABLES, where, indices, targets)
    window = range(-1, 5)
    for size in (1, 2, 3):
        preimages = {(0,) * len(targets): [], (7,) * len(targets): []}
        for values in itertools.product(window, repeat=3):
            point = {n: size, **dict(zip(VARIABLES, values, strict=True))}
            if value(where, point):
                preimages.setdefault(tuple(value(index, point) for index in indices), []).append(values)
        for image, expected in preimages.items():
            known = {n: size, **dict(zip(targets, image, strict=True))}
            rest = itertools.product(window, repeat=len(solution.leftover))
            points = (known | dict(zip(solution.leftover, values, strict=True)) for values in rest)
            found = [tuple(value(solution.apply(v), p) for v in VARIABLES) for p in points if value(solution.where, p)]
            assert sorted(found) == expected, (where, indices, solution, known)
