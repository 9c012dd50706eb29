"""Each case of corpus/unspecified.py gets the result that its label gives, for the reason that it gives."""

import inspect
import re

import pytest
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
