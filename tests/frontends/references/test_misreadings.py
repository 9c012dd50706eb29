"""References that are easy to misread. Each is refused, or lowers to what torch computes."""

import gc
import time
from contextlib import suppress

import numpy as np
import pytest
import torch
from solutions import product
from torch.nn import functional

import formalera
from formalera import frontends
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.errors import Unsupported
from formalera.targets.shapes import parse_signature


class Schedule:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return float(self.calls)


def stateful_callable(x):
    weight, h = Schedule(), x * 0
    for _ in range(20):
        h = h + weight() * x
    return h


def closure(x):
    def scaled():
        return scale * x

    h, scale = x * 0, 1.0
    for _ in range(20):
        h = h + scaled()
        scale = 3.0
    return h


def shadowed_name(x):
    h, c = x * 1, 1.0
    for _ in range(20):
        h = h + c * sum(c for c in (1.0, 2.0))
        c = 5.0
    return h


def write_after_the_loop(x):
    h, states = x * 1, []
    for _ in range(20):
        h = h + x
        states.append(h)
    h.zero_()
    return torch.stack(states)[-1]


def write_through_a_view_after_the_loop(x):
    h = x * 1
    for _ in range(20):
        h = h + x
        part = h[:2]
    part.zero_()
    return h


def dropout_returns_its_input(x):
    h = x * 1
    same = functional.dropout(h, training=False)
    same += x
    return h + same


def einsum_returns_a_view(x):
    h = x * 1
    torch.einsum("i->i", h).zero_()
    return h


def negative_circular_margin(x):
    return functional.pad(x[None, None], (-1, 1), mode="circular")[0, 0]


def repeated_writers_agree(x):
    h = x * 1
    h[torch.arange(3) // 2] += 1
    return h


@pytest.mark.parametrize(
    "reference",
    [
        stateful_callable,
        closure,
        shadowed_name,
        write_after_the_loop,
        write_through_a_view_after_the_loop,
        dropout_returns_its_input,
        einsum_returns_a_view,
        negative_circular_margin,
        repeated_writers_agree,
    ],
)
def test_a_reference_is_refused_or_read_rightly(reference):
    x = np.array([1.0, -2.0, 4.0, 0.5])
    expected = values = reference(torch.tensor(x)).numpy()
    with suppress(Unsupported):
        (output,) = frontends.lower(reference, parse_signature(["x=f32[4]"], []), "reference").spec.outputs
        values = evaluate(output.formula, dict.fromkeys(output.indices, np.arange(4)), lambda _, at: x[at[0] % 4])
    assert np.allclose(values, expected)


def test_a_lambda_is_a_reference_in_a_worker_too():
    args, where = ["a=f32[N]", "b=f32[N]"], ["N <= 4096"]
    assert formalera.verify(product, reference=lambda a, b: a * b, args=args, where=where, timeout=60).level == "PROVED"


def test_a_callback_of_the_collector_is_no_part_of_the_reference():
    """hypothesis has one that reads the clock."""

    def reference(x):
        gc.collect(0)
        return x + 1

    gc.callbacks.append(lambda phase, details: time.perf_counter())
    try:
        lowered = frontends.lower(reference, parse_signature(["x=f32[N]"], ["N <= 8"]), "reference")
    finally:
        gc.callbacks.pop()
    assert len(lowered.spec.outputs) == 1
