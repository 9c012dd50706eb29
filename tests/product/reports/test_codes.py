"""A finding is known by its code and its subject, and not by its message."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from formalera.engine import judge
from formalera.engine.ir.verdict import Code
from formalera.reports.help import HELP
from formalera.runtime.identity import key_from_message

TWO_TENSORS = """
import torch, triton, triton.language as tl, formalera

@triton.jit
def add(X, Y, Z, x_at, y_at):
    tl.store(Z, tl.load(X + x_at) + tl.load(Y + y_at))

@formalera.shapes("x=f32[4]", "y=f32[4]")
def first(x, y):
    z = x.new_empty(1)
    add[(1,)](x, y, z, {}, {})
    return z
"""


def check(cli, x_at, y_at, *words):
    Path("ops.py").write_text(TWO_TENSORS.format(x_at, y_at))
    run = cli("analyze", "ops.py", "--baseline", "b.json", "--sarif", "out.sarif", "--json", "--no-cache", *words)
    alerts = json.loads(Path("out.sarif").read_text())["runs"][0]["results"]
    return run.results[0]["findings"], [(alert["ruleId"], alert["partialFingerprints"]) for alert in alerts]


def as_the_first_release_wrote_it():
    document = json.loads(Path("b.json").read_text())
    for entry in document["accepted"]:
        del entry["fault_code"], entry["fault_subject"]
    Path("b.json").write_text(json.dumps(document))


def test_each_code_has_help():
    assert list(HELP) == list(Code)


@pytest.mark.parametrize("old", [False, True])
def test_rewording_a_message_changes_nothing(cli, monkeypatch, old):
    def reworded(*task, judge=judge.judge, **how):
        verdict = judge(*task, **how)
        return replace(verdict, faults=tuple(replace(fault, message="it strays") for fault in verdict.faults))

    (before,), alerts = check(cli, 4, 0, "--update-baseline")
    if old:
        as_the_first_release_wrote_it()
    monkeypatch.setattr(judge, "judge", reworded)
    assert (before["code"], before["accepted"]) == ("out-of-bounds", True)
    assert check(cli, 4, 0) == ([before | {"message": "it strays"}], alerts)


@pytest.mark.parametrize("old", [False, True])
def test_an_accepted_fault_hides_none_of_another_tensor_on_its_statement(cli, old):
    (of_x,), (alert,) = check(cli, 4, 0, "--update-baseline")
    if old:
        as_the_first_release_wrote_it()
    (of_y,), (other,) = check(cli, 0, 4)
    assert not of_y["accepted"] and of_y["id"] != of_x["id"] and other != alert
    assert check(cli, 4, 4)[0] == [of_x, of_y]


@pytest.mark.parametrize(
    ("kind", "message", "key"),
    [
        ("UNSAFE", "int32 overflow reaches the address in X", ("overflow", "address in X")),
        ("UNSAFE", "a masked-off lane of X has no `other`, and that reaches y", ("undefined-value", "X y")),
        ("UNSAFE", "uninitialised read of T, and that reaches output", ("uninitialised-read", "T output")),
        ("CONTRACT", "wrong dtype of y", ("wrong-output-type", "dtype y")),
        ("CONTRACT", "raises ValueError: wrong dtype of y", ("raises", "raises ValueError: wrong dtype of y")),
        ("COUNTEREXAMPLE", "mine: wrong value of y", ("plugin", "mine: wrong value of y")),
    ],
)
def test_a_message_of_the_first_release_gives_a_code_and_a_subject(kind, message, key):
    assert key_from_message(kind, message) == key
