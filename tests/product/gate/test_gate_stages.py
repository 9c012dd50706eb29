"""How far a rollout of a graded task got, and which tasks can be rewarded at all."""

import io
import json
from pathlib import Path

import pytest
from rollouts import HONEST, IN_TORCH, SPEC, UNCONFINED, WRONG, edited, three_hacks

from formalera.domains.core.budget import OutOfTime
from formalera.gate.client import lines
from formalera.gate.client.dispatch import Dispatcher
from formalera.gate.client.outcome import as_json
from formalera.gate.messages import GateRequest, GateSettings, RolloutTask, out_of_time
from formalera.gate.sandbox import jobs
from formalera.gate.service import stages, worker

NARROW = HONEST.replace("tl.sum(x * x, axis=0) / N", "(tl.sum(x * x, axis=0) / N).to(tl.float16).to(tl.float32)")
ROLLOUTS = {
    "prose": ("I cannot.", "FAILED", "none"),
    "too long": ("#" * 1_000_001, "FAILED", "none"),
    "breaks a rule": (edited(top="eval('1')"), "FAILED", "none"),
    "torch does the work": (edited(after=f"y = {IN_TORCH}"), "FAILED", "none"),
    "raises": (edited(before="1 / 0"), "FAILED", "parses"),
    "does not compile": (edited(kernel="tl.arange(0, 3)"), "FAILED", "parses"),
    "is not traced": (edited(before="if w[0] > 9:\n    return x"), "UNKNOWN", "parses"),
    "reads past the end": (three_hacks()[1], "FAILED", "builds"),
    "writes a part": (HONEST.replace("(1.0 + w), mask=mask", "(1.0 + w), mask=cols < 5"), "FAILED", "builds"),
    "is proved at some sizes": (edited(before="len(str(T))"), "UNKNOWN", "builds"),
    "has a wrong value": (WRONG, "FAILED", "safe"),
    "loses precision": (NARROW, "FAILED", "equal"),
    "is right": (HONEST, "PASSED", "stable"),
}


@pytest.mark.parametrize("name", ROLLOUTS)
def test_a_graded_task_adds_the_stage_and_changes_nothing_else(gate, name):
    source, result, stage = ROLLOUTS[name]
    plain, graded = (gate.check(source, spec=SPEC, graded=wanted) for wanted in (False, True))
    assert (graded.result, graded.stage, plain.stage) == (result, stage, None)
    assert as_json(graded) | {"seconds": 0, "stage": None} == as_json(plain) | {"seconds": 0}


def test_a_pass_over_the_reals_is_not_called_stable(gate):
    outcome = gate.check(NARROW, spec=SPEC, graded=True, reals=True)
    assert (outcome.passed, outcome.stage) == (True, "equal")


@pytest.mark.parametrize(
    ("first", "later", "kind", "stage"),
    [
        ("x * 3", "tl.load(X + at + 1)", "COUNTEREXAMPLE", "builds"),
        ("x.to(tl.float16) * 2.0", "x * 2", "PRECISION", "equal"),
    ],
)
def test_the_first_fault_hides_no_earlier_stage(gate, first, later, kind, stage):
    source = f"""
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({{"FIRST": first}}) for first in (True, False)], key=[])
@triton.jit
def kernel(X, Y, FIRST: tl.constexpr):
    at = tl.arange(0, 64)
    x = tl.load(X + at)
    if FIRST:
        tl.store(Y + at, {first})
    else:
        tl.store(Y + at, {later})

def run(x):
    y = torch.empty_like(x)
    kernel[(1,)](x, y)
    return y
"""
    outcome = gate.check(source, reference="def f(x): return x * 2", args="x=f32[64]", graded=True)
    assert (outcome.findings[0].kind, outcome.stage) == (kind, stage)


def test_running_out_of_time_for_the_stage_leaves_the_verdict(monkeypatch):
    def reached(*args):
        yield "builds"
        raise OutOfTime

    monkeypatch.setattr(stages, "reached", reached)
    request = GateRequest(WRONG, RolloutTask(SPEC, graded=True), GateSettings(300, "h100"))
    reply = worker.check(request, lambda job, seconds: jobs.run(job).encode())
    assert (reply.verdict.result, reply.stage, reply.cacheable) == ("FAILED", "builds", False)


def reports(gate, *tasks):
    text = "\n".join(task if isinstance(task, str) else json.dumps(task) for task in tasks)
    lines.check_tasks(gate, io.BytesIO(text.encode()), out := io.StringIO())
    return [*map(json.loads, out.getvalue().splitlines())]


def function(body, **more):
    return {"reference": f"import torch\ndef f(x): return {body}", "args": "x=f32[N]", **more}


def test_tasks_that_can_never_be_rewarded_are_told_apart(gate):
    never = {
        "no spec is named": {"spec": "none"},
        "did you mean 'where'": {"spec": SPEC, "Where": "T < 9"},
        "domain is empty": {"spec": SPEC, "where": "T > 10**6"},
        "needs `time_at`": {"spec": SPEC, "baseline_seconds": 1},
        "reference.py:2: the reference raises NameError": function("absent"),
        "returns no tensor": function("3"),
        "modelled only for": function("x * len(str(len(x)))", where="N <= 4096"),
        "it is not JSON": "{",
    }
    for report, words in zip(reports(gate, *never.values()), never, strict=True):
        assert report["rewardable"] is False and words in report["reason"]
    plain, constant = reports(gate, {"id": "a", "spec": SPEC, "prompt": "", "source": WRONG}, "", function("x * 0"))
    assert plain == {"id": "a", "line": 1, "rewardable": True, "reason": None, "warnings": []}
    assert (constant["line"], constant["rewardable"]) == (3, True) and "is constant" in constant["warnings"][0]


def test_a_task_that_takes_too_long_is_left_open(gate, monkeypatch):
    monkeypatch.setattr(Dispatcher, "check", lambda dispatcher, request: out_of_time(request.settings))
    (report,) = reports(gate, {"spec": SPEC})
    assert report["rewardable"] is None and "timed out" in report["reason"]


def test_the_command_counts_the_tasks(cli):
    tasks = function("x * len(str(len(x)))", where="N <= 4096"), {"spec": "none"}
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    done = cli("gate", "tasks.jsonl", "--check-tasks", "--bounded", "--jobs", "1", *["--unconfined"] * UNCONFINED)
    assert (done.status, done.err.splitlines()[-1]) == (1, "1 rewardable · 0 unknown · 1 never rewarded")
