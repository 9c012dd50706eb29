"""Wrappers whose first few calls, or whose usual sizes, do not show what they do."""

import itertools
import random

import numpy
import pytest
import torch
import triton
from hosting import T, argument, copy, halt_of, only_plan, plan_at, signature

from formalera.frontends import trace
from formalera.frontends.host import tracing

CALLS, TICKETS, CACHE, TOTAL = [0], itertools.count(), {}, 0
source = n = torch.ones(1)  # Named like the kernel's parameters.


class Meter:
    calls = 0


def in_a_list():
    CALLS[0] += 1


def rebound():
    global TOTAL
    TOTAL += 1


def in_a_class():
    Meter.calls += 1


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (in_a_list, "`CALLS`"),
        (rebound, "`TOTAL`"),
        (in_a_class, "`Meter`"),
        (lambda: next(TICKETS), "`TICKETS`"),
        (random.random, "random numbers"),
        (numpy.random.rand, "random numbers"),
    ],
)
def test_state_that_only_a_later_call_would_show(step, named):
    halt = halt_of(lambda x: (step(), x.clone()))
    assert halt.kind == "unsupported"
    assert named in halt.message


def test_a_cache_that_fills_once_is_not_state():
    assert argument(only_plan(lambda x: copy[(1,)](x, x, CACHE.setdefault("n", 7)))) == 7


def test_a_power_is_not_followed_past_its_turning_point():
    def host(x):
        copy[(1,)](x, x, int(len(x) < 100 and (100.0 - len(x)) ** 2 < 50))

    result = trace(host, signature(most=200))
    assert [size for size in range(1, 201) if argument(plan_at(result, {T: size}))] == list(range(93, 100))


@pytest.mark.parametrize(
    ("host", "op"),
    [(lambda x: x.to(torch.int8), "truncate"), (lambda x: torch.add(x > 0, x < 1, out=torch.empty_like(x)), "or")],
)
def test_a_cast_that_changes_values_shows_in_the_formula(host, op):
    assert op in only_plan(host, signature(8)).steps[-1].formula.ops


def test_too_many_warps():
    def tuned(*warps):
        kernel = triton.autotune([triton.Config({}, num_warps=count) for count in warps], key=[])(copy)
        return lambda x: kernel[(1,)](x, x, 1)

    only_plan(tuned(32, 64))
    for host in tuned(64, 128), lambda x: copy[(1,)](x, x, 1, num_warps=64):
        assert (halt_of(host).kind, "32 warps" in halt_of(host).message) == ("contract", True)


def _blocked(x, block, scale=1):
    out = torch.empty_like(x)
    copy[(1,)](x, out, x.shape[0] * scale, block)
    return out


def test_a_region_that_differs_only_in_its_block_is_called_once(monkeypatch):
    calls, call = [], tracing._HostTracer._call
    monkeypatch.setattr(tracing._HostTracer, "_call", lambda *args: calls.append(None) or call(*args))
    plans = trace(lambda x: _blocked(x, triton.next_power_of_2(x.shape[0])), signature(most=64)).plans
    assert [argument(plan, 3) for plan in plans] == [1, 2, 4, 8, 16, 32, 64]
    assert len(calls) <= len(plans) + 4


def _keeps_state_at_one_block(x):
    block = triton.next_power_of_2(x.shape[0])
    scale, x.seen = 1 + getattr(x, "seen", 0) * (block == 16), 1
    return _blocked(x, block, scale)


def _tells_plain_sizes_at_one_block(x):
    block = triton.next_power_of_2(x.shape[0])
    return _blocked(x, block, 1 + hasattr(x.shape[0], "numerator") * (block == 16))


@pytest.mark.parametrize("function", [_keeps_state_at_one_block, _tells_plain_sizes_at_one_block])
def test_what_only_another_call_shows_is_found_at_any_one_block(function):
    plans = trace(function, signature(most=64)).plans
    assert [plan.example for plan in plans if plan.halt] == [{"T": 9}]


def test_the_class_of_a_size_is_int():
    plan = only_plan(lambda x: _blocked(x, 64, 1 + (x.shape[0].__class__.__name__ == "int")), signature(most=64))
    assert argument(plan, 2) is 2 * T
