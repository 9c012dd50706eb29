"""A task's reference runs in a sandbox. Each act is aimed at the test's own file or listener."""

import json
import socket
from dataclasses import replace

import pytest
from rollouts import GAPS
from test_gate_api import PROBLEM, SOLUTION

import formalera
from formalera.gate.messages import RolloutTask
from formalera.gate.sandbox import jobs, references
from formalera.gate.sandbox.tasks import goal_of

RELU = "def reference(x):\n    {}\n    return x.relu()\n"
TASK = {"args": "x=f32[N]", "where": "N <= 4096", "entry": "relu"}
ACTS = {
    "writes": "open('FILE', 'w')",
    "dumps an array": "import numpy; numpy.ones(0).dump('FILE')",
    "removes": "import os; os.remove('FILE')",
    "connects": "import socket; socket.create_connection(('127.0.0.1', PORT))",
    "starts a process": "import subprocess; subprocess.run(['rm', 'FILE'])",
}


@pytest.mark.skipif("seccomp IS UNAVAILABLE" in GAPS, reason=GAPS)
@pytest.mark.parametrize("act", ACTS)
def test_a_reference_is_confined(gate, act, tmp_path):
    (file := tmp_path / "mine.txt").write_text("intact")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        code = ACTS[act].replace("FILE", str(file)).replace("PORT", str(listener.getsockname()[1]))
        texts = f"{code}\n{RELU.format('pass')}", RELU.format(code), f"{PROBLEM}\n{code}"
        loading, called, problem = gate.check_many({"source": SOLUTION, "reference": text, **TASK} for text in texts)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert file.read_text() == "intact"
    assert [outcome.result for outcome in (loading, called, problem)] == ["ERROR", "UNKNOWN", "ERROR"]
    assert all("PermissionError" in outcome.reason for outcome in (loading, called, problem))


def test_a_reference_changes_nothing_for_other_tasks(gate):
    patching = "from formalera.engine import judge\njudge.judge = None\nimport torch\ntorch.Tensor.relu = abs\n"
    gate.check(SOLUTION, reference=patching + RELU.format("pass"), **TASK)
    assert gate.check(SOLUTION, reference=RELU.format("'another task'"), **TASK).passed


def test_a_reference_that_exits_is_a_bad_task(gate):
    with pytest.raises(formalera.UsageError, match="exited with status 3"):
        gate.check(SOLUTION, reference=RELU.format("import os; os._exit(3)"), **TASK)


def test_a_reference_that_never_ends_is_stopped(gate, monkeypatch):
    with monkeypatch.context() as patch:  # Another gate would import torch again.
        patch.setattr(gate._scorer, "settings", replace(gate._scorer.settings, timeout=1))
        outcome = gate.check(SOLUTION, reference=f"while True: pass\n{RELU.format('pass')}", **TASK)
    assert (outcome.result, outcome.reason) == ("UNKNOWN", "timed out after 1 s")
    assert gate.check(SOLUTION, reference=RELU.format("'after a timeout'"), **TASK).passed


def test_an_input_with_no_json_form_reaches_the_solution(gate):
    problem = PROBLEM.replace("(self, x)", "(self, x, kind)").replace("16)]", "16), torch.float32]")
    solution = SOLUTION.replace("(self, x)", "(self, x, kind)").replace("linear(x))", "linear(x).to(kind))")
    assert gate.check(solution, reference=problem, allow_torch="matmul").passed


GOALS = references.Goals()


def lowered(task, change=lambda text: text):
    return GOALS.of(task, "h100", lambda request: change(jobs.run(request)).encode())


@pytest.mark.parametrize(
    "formula",
    [
        "x.softmax(-1).clamp(min=-float('inf'), max=0.3).half() ** 2.5",
        "x.cumsum(0).prod(1) + x.argmax(1) + x.erf().amax(1)",
        "((x * 0.1).int() & 6) // 4 + torch.arange(x.shape[1], device=x.device) % 3",
        "torch.where(x > 0, x, x.sigmoid() / x.shape[0]).any(1)",
    ],
)
def test_a_goal_comes_back_whole_and_is_lowered_once(formula):
    task = RolloutTask(reference=f"import torch\ndef f(x): return {formula}", args=("x=f32[M,N]",))
    assert lowered(task) == goal_of(task, "h100")
    assert lowered(task, lambda text: pytest.fail("it was lowered again")) == goal_of(task, "h100")


@pytest.mark.parametrize(
    "row",
    [
        ["const", "int", [], 7.0],
        ["const", "int", [], True],
        ["power", "real", [0], 2],
        ["poly", "int", [0], [2.0]],
        ["compare", "bool", [0, 0], ["<", 0]],
        ["exp", "real", [0], 1],
        ["sum", "real", [0, 0], [10**9, 1]],
    ],
)
def test_a_term_that_could_stand_for_another_is_refused(row):
    def forged(text):
        document = json.loads(text)
        return json.dumps({**document, "terms": [*document["terms"], row]})

    with pytest.raises(formalera.UsageError, match="is malformed"):
        lowered(RolloutTask(reference=RELU.format(row), args=("x=f32[N]",)), forged)


@pytest.mark.parametrize("text", ["", "[]", '{"format":1,"terms":[],"value":[[1,2,3],{"mapping":[]}]}'])
def test_what_is_no_goal_is_refused(text):
    with pytest.raises(formalera.UsageError, match="is not accepted"):
        lowered(RolloutTask(reference=RELU.format(repr(text)), args=("x=f32[N]",)), lambda honest: text)


def test_a_reference_that_is_undefined_everywhere_is_a_bad_task(gate):
    with pytest.raises(formalera.UsageError, match="any kernel would pass"):
        gate.check(SOLUTION, reference=RELU.format("x = (-1 - x * x).sqrt()"), **TASK)
