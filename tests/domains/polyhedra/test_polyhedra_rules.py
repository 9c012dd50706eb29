"""Each rule of the polyhedral domain: a case where it fires, and a near miss where it must not."""

import pytest

from formalera.domains.core.interval import Interval
from formalera.domains.polyhedra import Facts, project, smallest_point, solve
from formalera.domains.polyhedra.simplify import RULES
from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Sort, const, equal, reals, select, var, within_box
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.integers import bitwise, ceildiv, maximum, minimum, truncdiv, truncmod, wrap
from formalera.domains.terms.logic import exists
from formalera.domains.theories.axioms import element_under
from formalera.domains.theories.distinct import Distinct, indices_of

row, col, t, k, B, M, N = map(var, ("row", "col", "t", "k", "B", "M", "N"))
flat = row * N + col
slot = element_under(Distinct("marked", start=0), reals.read("slots", [t], Sort.INT), -ONE, M, N)
column, one_too_many = within_box([col], [N]), within_box([col], [N + 1]) & (N > 0)

REWRITES = {  # name: (term, result, facts that are enough, facts that just fall short)
    "quotient digit": (flat // N, row, column, one_too_many),
    "remainder digit": (flat % N, col, column, one_too_many),
    "carry": (col // N, ONE, within_box([col - N], [N]), within_box([col - N], [N + 1]) & (N > 0)),
    "borrow": (col % N, col + N, within_box([col + N], [N]), within_box([col + N + 1], [N + 1]) & (N > 0)),
    "positive divisor": ((row * N) // N, row, N > 0, N >= 0),
    "truncated quotient": (truncdiv(col, N), col // N, (col >= 0) & (N > 0), (col >= -1) & (N > 0)),
    "truncated remainder": (truncmod(col, N), col % N, (col >= 0) & (N > 0), (col >= 0) & ~equal(N, 0)),
    "no overflow": (wrap(col, (-128, 127)), col, within_box([col], [128]), within_box([col], [129])),
    "no underflow": (wrap(-col, (-128, 127)), -col, within_box([col], [129]), within_box([col], [130])),
    "disjoint bits": (bitwise("or", 8 * N, col), 8 * N + col, within_box([col], [8]), within_box([col], [9])),
    "own position": (indices_of(slot, slot)[0], t, within_box([t], [N]) & (slot >= 0), within_box([t], [N])),
    "minimum": (minimum(col, N), col, col <= N, col <= N + 1),
    "maximum": (maximum(col, N), N, col <= N, col <= N + 1),
    "true by intervals": (col >= 3, TRUE, col >= 3, col >= 2),
    "false by intervals": (equal(col, 3), FALSE, col >= 4, col >= 3),
    "choice": (select(col < N, row, t), row, column, one_too_many),
    "pinned variable": (col + row, row + 2, equal(col, 2), within_box([col - 2], [2])),
    "witness": (exists([k], within_box([k], [N])), TRUE, N > 0, N >= 0),
}


@pytest.mark.parametrize(("term", "result", "enough", "too_little"), REWRITES.values(), ids=REWRITES)
def test_a_rewrite_fires_only_with_its_side_condition(term, result, enough, too_little):
    assert Facts.of(enough).simplify(term) is result
    assert Facts.of(too_little).simplify(term) is not result


def test_every_rule_has_a_case():
    assert set(RULES) <= {term.op for term, *_ in REWRITES.values()}


def test_an_arm_or_a_body_is_simplified_under_its_own_condition_only():
    facts, least = Facts.of(TRUE), minimum(col, N)
    assert facts.simplify(select(col < N, least, least + 1)) is select(col < N, col, N + 1)
    inside = facts.simplify(reals.total([col], column, reals.read("x", [col % N])))
    assert inside is reals.total([col], column, reals.read("x", [col]))
    assert facts.simplify((col < N) | (least > t)) is (col < N) | (least > t)


matrix, batch = within_box([row, col], [M, N]), within_box([k, row, col], [B, M, N])
SCALINGS = {  # name: (facts, a claim that follows, a claim that just does not)
    "flat address": (matrix, flat < M * N, flat < M * N - 1),
    "three axes": (batch, k * M * N + flat < B * M * N, k * M * N + flat + 1 < B * M * N),
    "cancelling a size": ((N > 0) & (row * N < M * N), row < M, row < M - 1),
    "row of an address": (within_box([t], [M * N]) & (N > 0), t // N < M, t // N < M - 1),
    "tiles cover": ((N > 0) & (B > 0), ceildiv(N, B) * B >= N, ceildiv(N, B) * B > N),
    "negative scale": ((row < M) & (N < 0), row * N > M * N, row * N < M * N),
    "scale may be zero": ((row < M) & (N >= 0), row * N <= M * N, row * N < M * N),
    "rows do not overlap": (
        within_box([col, t], [N, N]) & (row < k),
        ~equal(flat, k * N + t),
        ~equal(flat + 1, k * N + t),
    ),
}


@pytest.mark.parametrize(("given", "follows", "does_not"), SCALINGS.values(), ids=SCALINGS)
def test_the_scaling_lemma(given, follows, does_not):
    assert Facts.of(given).proves(follows)
    assert not Facts.of(given).proves(does_not)


def test_a_scale_of_unknown_sign_proves_nothing():
    assert Facts.of((row < M) & (N >= -1)).decide(row * N <= M * N) is None


def test_bounds_are_exact_for_linear_facts():
    assert Facts.of((col >= 0) & (row >= 0) & (row + col <= 5)).bounds(2 * row + col) == Interval(0, 10)


def test_gist_drops_only_what_is_implied():
    assert Facts.of(N <= 8).gist(column & (col < 8)) is column
    assert Facts.of(N <= 9).gist(column & (col < 8)) is column & (col < 8)


def test_solve_splits_an_address_only_if_its_digits_are_unique():
    unique = solve(Facts.of(N > 0), [row, col], matrix, [flat], [t])
    assert (unique.apply(row), unique.apply(col), unique.leftover) == (t // N, t % N, ())
    assert solve(Facts.of(N > 0), [row, col], within_box([row, col], [M, N + 1]), [flat], [t]).leftover


def test_smallest_point_finds_the_first_witness():
    assert smallest_point((N > 0) & (M > 0) & (M * N > 100) & (N <= 8), [M, N]) == {M: 13, N: 8}
    assert smallest_point(equal(2 * M + 1, 4 * N) | (const(0) < ZERO), [M]) is None


def test_project_keeps_strides_and_declines_products():
    shadow = Facts.of(project(equal(N, 3 * k + 1) & (k >= 0), [N]))
    assert shadow.proves(equal(N % 3, 1) & (N >= 1))
    assert not shadow.assume(equal(N, 4)).is_empty()
    assert project(equal(N, k * t) & (k > 1) & (t > 1), [N]) is None


def test_a_size_that_an_equation_defines_is_replaced_by_its_formula():
    chunks = ceildiv(M, const(64))
    assert Facts.of(equal(N, chunks)).assume(equal(B, 2 * N)).simplify(row * B) is 2 * row * chunks
    assert Facts.of(chunks <= N).simplify(row * N) is row * N


def test_equal_factors_give_equal_products():
    other, sizes = var("other"), (B >= 1) & (M >= 1) & (N >= 1)
    claim = equal(row % 2 * B * M * N, other % 2 * B * M * N)
    assert Facts.of(sizes & equal(row % 2, other % 2)).proves(claim)
    assert not Facts.of(sizes & (row % 2 <= other % 2)).proves(claim)


def test_three_digits_determine_an_index():
    other = var("other")
    same = [
        equal(digit(row), digit(other)) for digit in (lambda i: i % 2, lambda i: i // 2 % N, lambda i: i // (2 * N))
    ]
    assert Facts.of((N >= 1) & same[0] & same[1] & same[2]).proves(equal(row, other))
    assert not Facts.of((N >= 1) & same[0] & same[2]).proves(equal(row, other))


@pytest.mark.parametrize("programs", [264, 1056])
def test_equal_shares_cover_the_rows_however_many_programs_there_are(programs):
    facts = Facts.of(within_box([row], [M]))
    assert facts.proves(row // ceildiv(M, const(programs)) < programs)
    assert not facts.proves(row // ceildiv(M, const(programs + 1)) < programs)


def test_a_product_with_a_multiple_is_a_multiple():
    assert Facts.of(equal(N % 8, 0)).simplify(2 * M * N % 16) is ZERO
    assert Facts.of(equal(N % 4, 0)).simplify(2 * M * N % 16) is not ZERO


def test_a_quotient_times_its_divisor_is_at_most_the_dividend():
    facts = Facts.of(within_box([row, N - 1, M], [256, 32, 1025]))
    assert facts.box.bounds(row // N * N * M * M) == Interval(0, 255 << 20)
    assert facts.box.bounds(row // N * M * M * M).hi == 255 << 30


def test_a_product_is_bounded_from_the_corner_of_its_box():
    facts = Facts.of((M >= 2049) & (N >= 4097))
    assert facts.proves((M - 2048) * N >= 4097)
    assert not facts.proves((M - 2048) * N >= 4098)


def test_a_variable_with_one_value_is_not_left_over():
    where = within_box([row, col], [M - 8, N])
    assert solve(Facts.of(equal(M, 9)), [row, col], where, [col], [t]).leftover == ()
    assert solve(Facts.of(equal(M, 10)), [row, col], where, [col], [t]).leftover == (row,)


@pytest.mark.parametrize(
    ("digits", "joined"),
    [
        (lambda n: 3 * (n // 12) + n % 12 // 4, lambda n: n // 4),
        (lambda n: n % 12 % 4, lambda n: n % 4),
        (lambda n: 2 * (n // 12) + n % 12 // 4, None),
        (lambda n: 2 * (n // 12) + n % 12 // 5, None),
        (lambda n: n % 12 % 5, None),
    ],
)
def test_adjacent_digits_join_only_where_one_radix_divides_the_other(digits, joined):
    n = var("n")
    simplified = Facts.of(TRUE).simplify(digits(n))
    assert simplified is (joined or digits)(n)
    assert all(evaluate(simplified, {n: k}) == digits(k) for k in range(-30, 30))


def test_a_set_that_has_a_point_bounds_its_parameters():
    j, t = var("j"), var("t")
    assert t in Facts.of((t >= 2) & exists([j], (j >= 0) & (j + t <= 2))).pinned
    assert t not in Facts.of((t >= 2) & exists([j], (j >= -1) & (j + t <= 2))).pinned
    assert t not in Facts.of((t >= 2) & ~exists([j], (j >= 0) & (j + t <= 2))).pinned


def test_a_point_far_out_on_a_product_is_found_along_an_edge():
    m, n = var("m"), var("n")
    point = smallest_point((m >= 1) & (m <= 65536) & (n >= 1) & (n <= 8192) & (m * n > 65535 * 1024), [m, n])
    assert point[m] * point[n] > 65535 * 1024
