"""The theories that take parameters: their axioms, their draws under pins, and the searches that invert them."""

import math
from itertools import product

import numpy as np
import pytest

from formalera.domains.polyhedra import Facts
from formalera.domains.polyhedra.inverses import without_located
from formalera.domains.terms import Sort, const, equal, reals, var, within_box
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.lookups import as_sum
from formalera.domains.theories.axioms import about_one, about_two, element_under
from formalera.domains.theories.distinct import DISTINCT, Distinct, as_location, indices_of, location_holds
from formalera.domains.theories.drawing import admits, witness_contents
from formalera.domains.theories.holes import Holes
from formalera.domains.theories.offsets import Offsets, Sorted, as_count, as_segment, segment_of
from formalera.extend import DrawRequest
from formalera.testing import check_theory

pytestmark = pytest.mark.filterwarnings("ignore:overflow")  # The hash of a draw wraps.
I, J, V = map(var, ("'i", "'j", "'v"))  # noqa: E741
SHORT = Offsets("short", rank=1, longest=const(2))
# Each with a shape and a range.
THEORIES = [
    (DISTINCT, (2, 2), (0, 3)),
    (Distinct("rows", in_rows=True), (2, 2), (0, 2)),
    (Distinct("marked", start=0), (4,), (-1, 1)),
    (Distinct("marked in rows", in_rows=True, start=0), (2, 2), (-3, 1)),
    (Holes("holes", holes=((-2, -1), (1, 1))), (3,), (-3, 2)),
    (Sorted("sorted", rank=1), (4,), (0, 3)),
    (SHORT, (4,), (0, 4)),
    (Offsets("short and distinct", rank=1, rise=1, longest=const(2)), (4,), (0, 4)),
]
each_theory = pytest.mark.parametrize(("theory", "shape", "ends"), THEORIES, ids=[str(row[0]) for row in THEORIES])


def models(theory, shape, ends):
    every = product(range(ends[0], ends[1] + 1), repeat=math.prod(shape))
    return [x for flat in every if admits(theory, x := np.reshape(flat, shape), *ends)]


def element(theory, shape, ends, *at):
    return element_under(theory, reals.read("x", at, Sort.INT), *map(const, (*ends, *shape)))


def reader(x):
    return lambda name, at: x[tuple(np.clip(i, 0, n - 1) for i, n in zip(at, x.shape, strict=True))]


@each_theory
def test_the_laws(theory, shape, ends):
    assert check_theory(theory, shapes=[shape, (*shape[:-1], 1), (*shape[:-1], 0)], ranges=[ends]) > 1


@each_theory
def test_pins_are_met_whenever_they_can_be(theory, shape, ends):
    flat, values = [x.ravel() for x in models(theory, shape, ends)], range(ends[0], ends[1] + 1)
    patterns = ["normal", "least", "greatest", "ends"]
    for seed, (i, j, a, b) in enumerate(product(range(2), range(2, math.prod(shape)), values, values)):
        drawn = witness_contents(theory, DrawRequest(shape, *ends, seed, {i: a, j: b}, patterns[seed % 4]))
        assert (drawn is not None) == any(x[i] == a and x[j] == b for x in flat)
        if drawn:
            x = drawn(np.arange(math.prod(shape))).astype(np.int64)
            x[[i, j]] = a, b  # As a replay does.
            assert admits(theory, x.reshape(shape), *ends)


def test_long_draws_vary_and_keep_the_promise():
    steps = Offsets("steps", rank=1, longest=const(9))
    x = witness_contents(steps, DrawRequest((201,), 0, 1000, 3, {50: 100}))(np.arange(201))
    assert admits(steps, x, 0, 1000) and x[50] == 100 and len(set(np.diff(x))) > 5
    marked = Distinct("marked", in_rows=True, start=0)
    x = witness_contents(marked, DrawRequest((50, 8), -100, 15, 3, {}))(np.arange(400)).astype(np.int64).reshape(50, 8)
    assert admits(marked, x, -100, 15) and 0 < (x == -100).mean() < 0.5 and len({*map(tuple, x)}) > 9


def test_the_axioms_of_neighbours_and_ends():
    a, b, first, last = (element(SHORT, (4,), (0, 4), at) for at in (I, I + 2, const(0), const(3)))
    axioms = about_two(a, b) & about_one(first) & about_one(last)
    assert all(evaluate(axioms, {I: np.arange(-3, 6)}, reader(x)).all() for x in models(SHORT, (4,), (0, 4)))
    longer = (element(SHORT, (40,), (0, 50), at) for at in (I + 2, I))
    assert Facts.of(I >= 0).proves((gap := next(longer) - next(longer)) <= 4) and not Facts.of(I >= 0).proves(gap <= 3)


def test_a_segment_is_its_count():
    segment, at = segment_of(element(SHORT, (4,), (0, 4), I), V), {V: np.arange(-1, 6)}
    assert as_segment(as_count(segment)) is segment
    for x in models(SHORT, (4,), (0, 4)):
        assert (evaluate(segment, at, reader(x)) == evaluate(as_count(segment), at, reader(x))).all()


@pytest.mark.parametrize(("theory", "shape", "ends"), THEORIES[:4], ids=[str(row[0]) for row in THEORIES[:4]])
def test_a_location_is_its_sum(theory, shape, ends):
    at = {I: np.arange(2)[:, None], V: np.arange(-4, 5)}
    for location in indices_of(element(theory, shape, ends, *(I, J)[: len(shape)]), V)[theory.in_rows :]:
        assert as_location(as_sum(location)) is location
        for x in models(theory, shape, ends):
            assert np.all(evaluate(location, at, reader(x)) == evaluate(as_sum(location), at, reader(x)))
            assert np.all(evaluate(location_holds(location), at, reader(x)))


def test_only_a_unique_element_is_located():
    marked = element(THEORIES[2][0], (4,), (-1, 1), I)
    hits = within_box([I], [4]) & equal(marked, V)
    assert without_located(Facts.of(V >= 0), [I], hits, I)[0] == ()
    assert without_located(Facts.of(V >= -1), [I], hits, I)[0] == (I,)
    assert without_located(Facts.of(V >= 0), [I], (I >= 0) & equal(marked, V), I)[0] == (I,)
    assert without_located(Facts.of(V >= 0), [I], within_box([I], [4]) & equal(marked // 2, V), I)[0] == (I,)
