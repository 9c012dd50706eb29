"""Each case of corpus/unspecified.py gets the result that its label gives, for the reason that it gives."""

import inspect
import re

import pytest
import torch
from corpus import unspecified

import formalera

CASES = [f for _, f in inspect.getmembers(unspecified, inspect.isfunction) if f.__doc__]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_result(case):
    expected, option, words = re.fullmatch(r"(\w+)(?: \[(\w+)\])?: ?(.*)", case.__doc__).groups()
    options = {"mutates": {"mutates": ["x"]}, "backward": {"backward": True}, None: {}}[option]
    (result,) = formalera.analyze(case, no_cache=True, **options).results
    report = "\n".join([result.reason or "", *result.assumptions, *(f.message for f in result.findings)])
    assert (result.result, result.level) == (expected, "PROVED" if expected == "PASSED" else None), report
    assert words in report


class Twice(torch.autograd.Function):
    """Its backward pass overwrites its output."""

    @staticmethod
    def forward(context, x, first, later):
        y, context.later = unspecified.added(x, first), later
        context.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(context, gradient):
        x, y = context.saved_tensors
        unspecified.add[unspecified.blocks(x)](x, y, len(x), context.later, 128)
        return gradient, None, None


@pytest.mark.parametrize(("first", "later", "result"), [(2, 3, "PASSED"), (3, 2, "FAILED")])
def test_a_forward_output_is_compared_as_it_was_returned(first, later, result):
    options = {"args": "x=f32[N]", "where": "N <= 100", "backward": True, "no_cache": True}
    assert (
        formalera.verify(lambda x: Twice.apply(x, first, later), reference=lambda x: x + 2, **options).result == result
    )
