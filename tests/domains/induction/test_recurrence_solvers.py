"""Each closed form of a carried variable against running the loop."""

import random

import pytest
from term_generators import N
from term_oracle import close, tensors, value

from formalera.domains.core.dtypes import F16
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Cause, Sort, const, equal, integers, reals, select, var, within_box
from formalera.domains.terms.core import replace
from formalera.domains.terms.reals import add, maximum, minimum, multiply, negative, subtract
from formalera.engine.interpret import recurrences
from formalera.engine.interpret.recurrences import Iterations, Recurrence, closed_form

K, CAUSE = var("k"), Cause(reals.UNMODELLED, "carried")
v, acc = integers.within(reals.unknown(CAUSE, Sort.INT, [K]), -128, 127), reals.unknown(CAUSE, Sort.REAL, [K])
SHORT = Facts.of(within_box([K], [6]))
x, y, odd = reals.read("x", [K]), reals.read("y", [K]), equal(K % 2, 1)


def recurrence(current, step):
    return Recurrence(
        current.sort, const(1) if current is v else reals.read("y", [-ONE]), current, step, K, CAUSE, SHORT
    )


def assert_matches_the_loop(r, form):
    after = form(Iterations(N, lambda j: within_box([j], [N])))
    assert K not in after.free
    for read in map(tensors, range(4)):
        state = r.initial
        for count in range(6):
            assert close(value(after, {N: count}, read), value(state, {}, read)), (r.next, after, count)
            state = replace(r.next, {r.current: state, K: const(count)})


SOLVED = {
    "pointer": (recurrences.integer_sum, v, v + 32),
    "triangle": (recurrences.integer_sum, v, v + K * K - 1),
    "greatest integer": (recurrences.integer_extreme, v, integers.maximum(v, 3 * K - K * K)),
    "guarded least integer": (recurrences.integer_extreme, v, select(odd, integers.minimum(v, 2 - K), v)),
    "end of a block": (recurrences.capped_sum, v, v + integers.minimum(30, integers.wrap(100 - v, (-128, 127)))),
    "sum": (recurrences.real_sum, acc, add(acc, x)),
    "sum in parts": (recurrences.real_sum, acc, subtract(add(x, acc), y)),
    "guarded sum": (recurrences.real_sum, acc, select(odd, add(acc, x), acc)),
    "rounded sum": (recurrences.real_sum, acc, reals.rounded(add(acc, x), F16)),
    "maximum": (recurrences.real_extreme, acc, maximum(maximum(acc, x), y)),
    "minimum": (recurrences.real_extreme, acc, minimum(acc, x)),
    "guarded minimum": (recurrences.real_extreme, acc, select(odd, minimum(acc, x), acc)),
    "flag": (recurrences.latch, v, select(odd, const(7), v)),
    "flag, set twice": (recurrences.latch, acc, select(K >= 4, ONE, select(odd, acc, ONE))),
    "pipeline": (recurrences.last_value, acc, y),
    "prefetch": (recurrences.last_value, acc, reals.read("x", [K + 1])),
}
UNSOLVED = {
    "doubling": (v, 2 * v + 1),
    "narrowed maximum": (v, integers.maximum(v, 100 * K)),
    "clamped integer": (v, integers.minimum(integers.maximum(v, K), 3)),
    "set to either": (v, select(K >= 4, ONE, select(odd, ZERO, v))),
    "wrapped before its cap": (v, integers.minimum(integers.wrap(v + 50, (-128, 127)), 120)),
    "past its cap": (v, integers.minimum(v + 3, -5)),
    "decay": (acc, add(multiply(acc, y), x)),
    "alternating": (acc, subtract(x, acc)),
    "added twice": (acc, add(acc, add(acc, x))),
    "reset": (acc, select(odd, add(acc, x), ZERO)),
    "guarded by itself": (acc, select(reals.compare("<", acc, ONE), add(acc, x), acc)),
    "clamped": (acc, minimum(maximum(acc, x), y)),
    "another lane": (acc, add(acc, reals.unknown(CAUSE, Sort.REAL, [K + 1]))),
}


@pytest.mark.parametrize(("solver", "current", "step"), SOLVED.values(), ids=SOLVED)
def test_a_solver_matches_the_loop(solver, current, step):
    r = recurrence(current, step)
    assert_matches_the_loop(r, solver(r))


def test_every_solver_has_a_case():
    in_floats = {recurrences.rounded_sum}  # The tests of `domains/floats` have its cases.
    assert set(recurrences.SOLVERS) - in_floats == {solver for solver, *_ in SOLVED.values()}


@pytest.mark.parametrize(("current", "step"), UNSOLVED.values(), ids=UNSOLVED)
def test_a_near_miss_has_no_closed_form(current, step):
    assert closed_form(recurrence(current, step)) is None


def generated_step(rng, depth):
    if depth == 0:
        return rng.choice((acc, acc, acc, x))
    inner, other = generated_step(rng, depth - 1), rng.choice((x, y, negative(x), ZERO, acc))
    choices = [f(inner, other) for f in (add, subtract, maximum, minimum)]
    return rng.choice([*choices, negative(inner), reals.rounded(inner, F16), select(odd, inner, other)])


@pytest.mark.parametrize("seed", range(10))
def test_any_closed_form_of_a_generated_step_matches_the_loop(seed):
    rng = random.Random(seed)
    for r in (recurrence(acc, generated_step(rng, rng.randint(1, 3))) for _ in range(10)):
        if form := closed_form(r):
            assert_matches_the_loop(r, form)
