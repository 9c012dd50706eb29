"""A generated float program, and the evidence that its oracle can tell harm from none."""

import json
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benchmarks"))

from floats import bounds
from floats.expressions import apply, parse
from floats.programs import Program
from floats.search import Search, twin_of

SOFTMAX = "exp(a - top(a)) / sum(exp(a - top(a)))"


def worst(meaning, spelling, span=None):
    trees = (parse(text, a=apply("input", option="x")) for text in (meaning, spelling))
    program = Program(0, "block", "float32", "float32", {"x": span}, (), (), *trees)
    return Search(program, twin_of(program)).worst(9).ratio


@pytest.mark.parametrize(
    ("meaning", "harmless", "harmful"),
    [
        (SOFTMAX, "exp(a - top(a)) * (1 / running_sum(a, -inf))", "exp(a) / sum(exp(a))"),
        ("expm1(a) / a", "expm1(a) * (1 / a)", "(exp(a) - 1) / a"),
        ("a", "a * 3 / 3", "(a + 100) - 100"),
        ("mean((a - mean(a)) * (a - mean(a)))", "sum((a - mean(a)) * (a - mean(a)) / n)", "mean(a * (a - mean(a)))"),
        ("tanh(a)", "2 * sigmoid(2 * a) - 1", "cast(tanh(a), 'float16')"),
    ],
)
def test_the_search_finds_harm_only_where_there_is_some(meaning, harmless, harmful):
    assert worst(meaning, harmless) < 4 and worst(meaning, harmful) > bounds.HARM


def test_the_search_keeps_to_a_declared_range():
    assert worst(SOFTMAX, "exp(a) / sum(exp(a))", (-8, 8)) < 4


def test_a_program_stays_within_its_bound_and_a_smaller_bound_is_exceeded(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["bounds.py", "--count", "1", "--seed", "12080", "--results", "results.jsonl"])
    assert bounds.main() == 0
    records = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
    assert [(r["result"], r["disagrees"]) for r in records] == [("PROVED", {"torch": False, "interpreter": False})]
    assert not bounds.report([record | {"factor": 0.01} for record in records], lists=False)
