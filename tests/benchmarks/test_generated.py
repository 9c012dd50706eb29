"""A slice of the generated programs, and the evidence that each of their checks can fail."""

import ast
import json
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benchmarks"))

from generated import parts, run
from generated.programs import generate
from soundness import machine

from formalera.domains.core.interval import Interval

pytestmark = pytest.mark.skipif(not machine.SUPPORTED, reason="the oracle needs one release of Triton")


def test_a_name_decides_its_program():
    sources = [generate(f"0/{number}").source for number in range(40)]
    assert sources == [generate(f"0/{number}").source for number in range(40)]
    assert len({ast.dump(ast.parse(source)) for source in sources}) == 40


def test_a_slice_agrees_with_triton():
    assert run.main(["--count", "12", "--results", "results.jsonl"]) == 0
    found = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
    assert {("PASSED", "not shown wrong"), ("FAILED", "wrong")} <= {(r["verdict"], r["oracle"]) for r in found}
    assert all(sum(record[check].get("compared", 0) for record in found) > 50 for check in parts.CHECKS)


@pytest.mark.parametrize(("name", "step"), [("1/162", "tl.ceil(f3)"), ("1/3009", "tl.floor(tl.clamp(f1")])
def test_a_rounding_before_a_step_is_no_fault_of_the_formula(name, step):
    assert step in generate(name).source
    (record,) = run.records([name])
    # In floats it may take the other side of the step, so it does not pass either.
    assert (record["verdict"], record["oracle"]) == ("UNKNOWN", "not shown wrong")


def test_the_oracle_confirms_a_cast_of_an_infinity_to_an_integer():
    assert "other=-float('inf')" in generate("1/4075").source
    (record,) = run.records(["1/4075"])
    assert (record["kind"], record["witness"]) == ("UNSAFE", "confirmed")


def off_by_one(output):
    def broken(*arguments):
        cells = output(*arguments)
        cells.values[...] += 1
        return cells

    return broken


@pytest.mark.parametrize(
    ("check", "owner", "name", "breaking"),
    [
        ("types", parts, "_spelled", lambda spelled: lambda value: spelled(value).replace("int32", "int64")),
        ("intervals", parts.Launch, "range_of", lambda _: lambda *_: Interval(0, 1)),
        ("values", parts._Lowered, "output", off_by_one),
    ],
)
def test_a_part_that_is_broken_on_purpose_disagrees(monkeypatch, check, owner, name, breaking):
    monkeypatch.setattr(owner, name, breaking(getattr(owner, name)))
    (line,) = run.disagreements(list(run.records(["0/47"])))
    assert line.startswith(f"0/47: {check} at")
