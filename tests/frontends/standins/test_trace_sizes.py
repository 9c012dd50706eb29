"""Host arithmetic on sizes: at every size, the Plan that holds there agrees with plain Python."""

import functools
import math
import numbers
from math import sqrt

import numpy as np
import pytest
import torch
import triton
from hosting import N, T, argument, copy, halt_of, only_plan, plan_at, signature

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import FALSE, Sort, Term
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.signature import Scalar
from formalera.frontends import trace

MOST = 200
# Each with the most regions that it may take.
EXPRESSIONS = {
    "cdiv": (lambda n: triton.cdiv(n, 7), 1),
    "ceiling by negation": (lambda n: -(n // -7) - (-3 * n // (n + 1)) + (5 // -n) + (-n // -3), 1),
    "negated floor": (lambda n: -(-n // 7) + (5 - n) % 3, 1),
    "min and max": (lambda n: min(n, 32) + max([n, 2 * n - 50, 9]), 1),
    "abs and invert": (lambda n: abs(n - 70) + ~n, 1),
    "divmod": (lambda n: sum(divmod(n, 9)) + sum(divmod(500, n)), 1),
    "shifts and masks": (lambda n: (n << 2) + (n >> 3) + (n & 15) + ((n + 15) & ~15), 1),
    "power": (lambda n: n**2, 1),
    "bools as integers": (lambda n: (n - True) * True + (False + n) // True + n % True + (n & True), 1),
    "int": (lambda n: int(n) + int(n / 3), 1),
    "ceil": (lambda n: math.ceil(n / 132) + math.floor(float(n) / 4), 1),
    "float": (lambda n: float(n), 1),
    "reciprocal": (lambda n: 1.0 / n, 1),
    "sqrt": (lambda n: 1.4426950408889634 / math.sqrt(n) + sqrt(n) + n**-0.5, 1),
    "isinstance": (lambda n: 2 * isinstance(n, int) + isinstance(n, numbers.Integral) + isinstance(n / 2, float), 1),
    "type": (lambda n: 2 * (type(n) is int) + (int is int) + 4 * (np.dtype(int) == np.int64), 1),
    "branch": (lambda n: 3 if n % 4 == 1 and n > 50 else n, 3),
    "identity of a comparison": (lambda n: 5 if (n > 9) is True else 6, 2),
    "truth": (lambda n: 5 if n - 4 else 6, 2),
    "next power of 2": (lambda n: triton.next_power_of_2(n), 9),
    "next power of 2 from 0": (lambda n: triton.next_power_of_2(n // 2), 9),
    "bit length": (lambda n: (n - 9).bit_length(), 13),
    "log2": (lambda n: 2 ** math.ceil(math.log2(n)), 9),
    "integer root": (lambda n: int(n**0.5), 14),
    "power of 2 above a steep root": (lambda n: triton.next_power_of_2(math.ceil(math.sqrt(99 * n))), 6),
    "steep root, bounded and shifted": (lambda n: (max(16, int(n**1.5) // 3) - 1).bit_length(), 7),
    "steep root, compared": (lambda n: (int(n**1.5) == 27) + 2 * (int(n**1.5) > 500), 4),
    "rounding": (lambda n: round(n / 50), 5),
    "float comparison": (lambda n: 1 + (n * 0.1 > 3.0), 3),
    "trip count": (lambda n: sum(range(0, n, 64)) + sum(range(n, 100, -50)), 7),
    "symbolic step": (lambda n: sum(range(0, n, min(n, 64))), 4),
    "through a float": (lambda n: int(round(float(n))), 1),  # noqa: RUF046
}
PINNING = {
    "hash": lambda n: {7: 100}.get(n, 2),
    "cache": functools.lru_cache(lambda n: triton.cdiv(n, 3)),
    "text": lambda n: len(f"{n:d}") + len(str(n)),
    "or": lambda n: n | 5,
    "gcd": lambda n: math.gcd(n, 12),
    "sine": lambda n: math.sin(n),
}


def passing(expression):
    def host(x):
        copy[(1,)](x, x, expression(len(x)))

    return host


def check_every_size(expression):
    result = trace(passing(expression), signature(most=MOST))
    for n in range(1, MOST + 1):
        if plan := plan_at(result, {T: n}):
            assert plan.halt is None
            passed, expected = argument(plan), expression(n)
            is_float = passed.sort is Sort.REAL if isinstance(passed, Term) else isinstance(passed, float)
            assert is_float == isinstance(expected, float)
            assert (evaluate(passed, {T: n}) if isinstance(passed, Term) else passed) == pytest.approx(expected)
    return result


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_stays_symbolic(name):
    expression, most_regions = EXPRESSIONS[name]
    result = check_every_size(expression)
    assert result.uncovered is FALSE
    assert len(result.plans) <= most_regions


@pytest.mark.parametrize("name", PINNING)
def test_a_pinned_size_is_sampled_and_the_rest_left_uncovered(name):
    result = check_every_size(PINNING[name])
    traced = {plan.example["T"] for plan in result.plans}
    assert {1, 2, 127, 128, 129, MOST} <= traced
    assert plan_at(result, {T: 100}) is None


def test_a_pinned_size_with_few_values_is_covered():
    result = trace(passing(PINNING["hash"]), signature(most=20))
    assert (len(result.plans), result.uncovered) == (20, FALSE)


def test_one_odd_size_far_from_the_start_gets_its_own_region():
    result = trace(passing(lambda n: 0 if n == 77_777 else n), signature(most=262_144))
    assert [plan.example["T"] for plan in result.plans] == [1, 77_777]


def test_regions_partition_two_sizes_under_a_product():
    def host(x):
        copy[(1,)](x, x, 2 if x.numel() > 20 else 3 if x.shape[0] == x.shape[1] else 4)

    result = trace(host, signature(T, N, most=9))
    for t in range(1, 10):
        for n in range(1, 10):
            assert argument(plan_at(result, {T: t, N: n})) == (2 if t * n > 20 else 3 if t == n else 4)


def test_regions_are_capped(monkeypatch):
    monkeypatch.setitem(vars(LIMITS), "regions", 3)
    monkeypatch.setitem(vars(LIMITS), "sampled_sizes", 1)
    result = trace(passing(triton.next_power_of_2), signature())
    assert [plan.example["T"] for plan in result.plans] == [1, 2, 3, 1000]
    assert plan_at(result, {T: 100}) is None


def test_a_launch_for_each_row_is_not_followed_to_the_largest_size(monkeypatch):
    monkeypatch.setitem(vars(LIMITS), "pinned_values", 3)
    monkeypatch.setitem(vars(LIMITS), "sampled_sizes", 1)

    def host(x):
        for row in x:
            copy[(1,)](row, row, 4)

    result = trace(host, signature(T, 4))
    assert [(len(plan.steps), plan.halt) for plan in result.plans] == [(1, None), (2, None), (3, None)]
    assert plan_at(result, {T: 1000}) is None


def test_values_are_passed_in_order():
    def host(x, count, scale):
        copy[(count,)](x, x, scale)

    plan = only_plan(host, signature(extra=(Scalar("n", 2 * T), Scalar("eps", 1e-6))))
    assert (plan.steps[0].variants[0].grid[0], argument(plan)) == (2 * T, 1e-6)


def test_a_size_kept_from_the_first_call_is_not_taken_for_the_present_one():
    kept = {}
    result = trace(passing(lambda n: kept.setdefault("n", n)), signature(most=5))
    later = [plan for plan in result.plans if plan.circumstances.earlier and evaluate(plan.region, {T: 5})]
    assert argument(plan_at(result, {T: 5})) is T and 1 in map(argument, later)


def test_a_symbolic_size_has_the_class_of_a_real_one():
    result = trace(passing(lambda n: 2 if n.__class__.__name__ == "int" else 3), signature())
    assert [argument(plan) for plan in result.plans] == [2]


def test_a_limit_of_symbolic_sizes_stays_unsupported_when_caught():
    def host(x):
        try:
            x.shape[0].to_bytes(4, "little")
        except AttributeError:
            return torch.zeros_like(x)

    halt = halt_of(host, signature())
    assert (halt.kind, halt.location.text) == ("unsupported", 'x.shape[0].to_bytes(4, "little")')


def test_sizes_too_large_for_torch_are_left_uncovered():
    result = trace(passing(lambda n: 2 if n < 2**60 else 3), signature(most=2**62))
    assert argument(plan_at(result, {T: 2**40})) == 2
    assert plan_at(result, {T: 2**61}) is None


def test_a_steep_root_whose_value_is_needed_gets_a_region_for_each_step():
    result = check_every_size(lambda n: n % math.ceil(math.sqrt(30 * n)))
    assert len(result.plans) > 30
