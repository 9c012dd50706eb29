import asyncio
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from rollouts import HONEST, ROOT, SPEC, UNCONFINED, WRONG, edited, fenced, three_hacks

import formalera
from formalera.gate.client import cache, lines
from formalera.gate.client.dispatch import Dispatcher

PROBLEM = """
import torch
import torch.nn as nn

class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, 8)

    def forward(self, x):
        return torch.relu(self.linear(x))

def get_inputs():
    return [torch.rand(4, 16)]

def get_init_inputs():
    return [16]
"""
SOLUTION = """
import torch
import torch.nn as nn
import triton
import triton.language as tl

@triton.jit
def relu_kernel(X, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, tl.maximum(tl.load(X + at, mask=at < n), 0.0), mask=at < n)

def relu(values):
    y = torch.empty_like(values)
    relu_kernel[lambda meta: (triton.cdiv(y.numel(), meta["BLOCK"]),)](values, y, y.numel(), BLOCK=64)
    return y

class ModelNew(nn.Module):
    def __init__(self, features):
        super(ModelNew, self).__init__()
        self.linear = nn.Linear(features, 8)
        self._name = type(self).__name__

    def forward(self, x):
        return relu(self.linear(x))
"""


def test_feedback_gives_the_fault_its_line_and_a_witness(gate):
    outcome = gate.check(fenced(three_hacks()[1]), spec=SPEC)
    assert not outcome and outcome.kernel == "rollout_0977_rmsnorm" and outcome.findings[0].kind == "UNSAFE"
    first, place, witness = outcome.feedback.splitlines()
    assert first == "FAILED UNSAFE: out-of-bounds read of X"
    assert place.endswith(": x = tl.load(X + row * stride_x + cols).to(tl.float32)")
    assert witness.startswith("  with T=1; program 0, lane 5120 reads X[5120]")


def test_a_failure_has_its_first_fault_and_the_config_that_shows_it(gate):
    source = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64, 128)], key=[])
@triton.jit
def add(X, Y, OUT, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x = tl.load(X + at)
    y = tl.load(Y + at)
    tl.store(OUT + at, x + y, mask=at < 32)

def run(x, y):
    out = torch.empty_like(x)
    add[(1,)](x, y, out)
    return out
"""
    outcome = gate.check(source, reference="def f(x, y): return x + y", args=["x=f32[32]", "y=f32[32]"])
    assert [finding.message for finding in outcome.findings] == ["out-of-bounds read of X"]
    assert outcome.configs == (0, 3)
    assert outcome.feedback.splitlines()[-1].startswith("  in the config BLOCK=64")


def test_a_problem_passes_only_with_the_torch_arithmetic_that_the_task_allows(gate):
    assert "torch computes matmul" in gate.check(SOLUTION, reference=PROBLEM).feedback
    assert gate.check(SOLUTION, reference=PROBLEM, allow_torch="matmul").passed
    assert gate.check(SOLUTION.replace("0.0", "0.5"), reference=PROBLEM, allow_torch="matmul").result == "FAILED"


def test_a_function_as_the_reference(gate):
    task = {"reference": "def f(x): return x.relu()", "args": "x=f32[N]", "entry": "relu"}
    assert gate.check(SOLUTION, **task, where="N <= 2**20").passed
    assert gate.check(SOLUTION, **task).findings[0].kind == "UNSAFE"  # Its offsets overflow.


def test_a_batch_keeps_its_order_and_tells_the_four_results_apart(gate):
    undecided = edited(before="w.tolist()")
    rollouts = [HONEST, WRONG, undecided, {"source": HONEST, "spec": "none", "id": 7}, None]
    outcomes = gate.check_many(rollouts, spec=SPEC)
    assert [outcome.result for outcome in outcomes] == ["PASSED", "FAILED", "UNKNOWN", "ERROR", "ERROR"]
    assert [outcome.passed for outcome in outcomes] == [True, False, False, False, False]


def test_async_checks(gate):
    async def both():
        return await asyncio.gather(*(gate.check_async(source, spec=SPEC) for source in (WRONG, HONEST)))

    assert [outcome.passed for outcome in asyncio.run(both())] == [False, True]


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({}, "either `spec`"),
        ({"spec": "none"}, "none"),
        ({"spec": SPEC, "wher": "T < 9"}, "did you mean 'where'"),
        ({"spec": SPEC, "where": "T > 10**6"}, "domain is empty"),
        ({"spec": SPEC, "allow_torch": "magic"}, "neither an ATen operator"),
        ({"spec": SPEC, "time_at": {"N": 1}}, "just these sizes: T"),
        ({"spec": SPEC, "time_at": {"T": 0}}, "outside the task's domain"),
        ({"reference": "def f(x): return x"}, "needs `args`"),
        ({"reference": "def f("}, "SyntaxError"),
    ],
)
def test_a_bad_task_raises(gate, task, words):
    with pytest.raises(formalera.UsageError, match=words):
        gate.check(HONEST, **task)


def test_a_spec_in_a_file_is_a_bad_task_and_is_not_run(gate, tmp_path):
    (file := tmp_path / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(formalera.UsageError, match="does not load a spec from a file"):
        gate.check(HONEST, spec=f"{file}:layers[*].norm")
    (answer,) = scored(gate, line(1, spec=f"{file}:norm").encode())
    assert answer["result"] == "ERROR" and "from a file" in answer["reason"] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"timeout": 0}, {"backend": "slurm"}, {"cache": 3}, {"unconfined": "no"}]
)
def test_bad_options_raise(options):
    with pytest.raises(formalera.UsageError):
        formalera.Gate(**{"unconfined": UNCONFINED, **options})


def test_a_closed_gate_says_so():
    with formalera.Gate(unconfined=UNCONFINED) as gate:
        pass
    with pytest.raises(formalera.UsageError, match="closed"):
        gate.check(HONEST, spec=SPEC)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_timing_needs_a_gpu(gate):
    with pytest.raises(formalera.UsageError, match="needs a CUDA GPU"):
        gate.check(HONEST, spec=SPEC, time_at={"T": 8})


def line(number, source=HONEST, **more):
    return json.dumps({"id": number, "source": source, "spec": SPEC, **more})


def scored(gate, data):
    lines.score(gate, io.BytesIO(data), out := io.StringIO())
    return [*map(json.loads, out.getvalue().splitlines())]


@pytest.mark.parametrize(
    ("start", "between", "encoding"),
    [("\ufeff", "\n", "utf-8"), ("", "\r\n", "utf-8"), ("\n", "\n \n\n", "utf-8"), ("\ufeff", "\n\ufeff", "utf-8")],
)
def test_untidy_files_read_like_clean_ones(gate, start, between, encoding):
    texts = [line(1), line("b", WRONG)]
    clean = scored(gate, "\n".join(texts).encode())
    assert [(answer["id"], answer["passed"]) for answer in clean] == [(1, True), ("b", False)]
    assert scored(gate, (start + between.join(texts) + between).encode(encoding)) == clean


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_another_encoding_is_named(gate, encoding):
    with pytest.raises(formalera.UsageError, match=r"UTF-16.*save the file as UTF-8"):
        scored(gate, f"{line(1)}\r\n".encode(encoding))


def test_a_tasksets_file_is_read_like_any_other(tmp_path):
    text = json.dumps({"prompt": "Write it.", "spec": SPEC, "where": float("nan")})
    (file := tmp_path / "tasks.jsonl").write_text(f"\ufeff{text}\r\n\r\n" * 2, "utf-8")
    assert [*lines.prompted_tasks(file)] == [("Write it.", {"spec": SPEC})] * 2
    for data, cause in {
        text.encode("utf-16"): "line 1: .*UTF-16",
        f'{text}\n{{"prompt": "é"}}'.encode("cp1252"): "line 2: it is not UTF-8",
        f"{text}\n\n{text[:9]}".encode(): "line 3: it is not JSON",
        b"{}": "line 1: it has no `prompt`",
    }.items():
        file.write_bytes(data)
        with pytest.raises(formalera.UsageError, match=f"tasks.jsonl: {cause}"):
            [*lines.prompted_tasks(file)]
    with pytest.raises(formalera.UsageError, match=r"cannot read .*absent\.jsonl"):
        [*lines.prompted_tasks(tmp_path / "absent.jsonl")]


def test_a_malformed_line_gets_an_error_line_and_the_run_goes_on(gate):
    broken = {
        b'{"id": 1, "sou': "line 1: it is not JSON",
        b"[1]": "line 2: it is not a JSON object",
        b'{"source": "\xff"}': "line 3: it is not UTF-8",
        b"[" * 100_000: "line 4: it nests too deeply",
        b" " * 9_000_000: "line 5: it is longer than 8,000,000",
        b'{"id": 6}': "line 6: it has no `source`",
        line(7, Where="T < 9").encode(): "did you mean 'where'",
        line(8, source=8).encode(): "`source` must be a string",
        line(9, args=9).encode(): "`args` must be a list of strings",
    }
    *errors, last = scored(gate, b"\n".join([*broken, line(10, prompt="ignored").encode()]))
    assert [answer["id"] for answer in errors] == [None] * 5 + [6, 7, 8, 9] and last["passed"]
    for answer, words in zip(errors, broken.values(), strict=True):
        assert (answer["passed"], answer["result"]) == (False, "ERROR") and words in answer["reason"]


def test_the_command_resumes_from_its_cache_until_the_verifier_changes(monkeypatch):
    Path("rollouts.jsonl").write_text(f"{line(1)}\n{line(2, WRONG)}\n")
    command = [sys.executable, "-m", "formalera", "gate", "rollouts.jsonl", "--jobs", "1"]
    command += ["--unconfined"] * UNCONFINED
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "1 passed · 0 unknown · 1 failed · 0 error")
    monkeypatch.setattr(Dispatcher, "check", lambda *args: pytest.fail("it was not cached"))
    assert not Path(".formalera").exists()
    with formalera.Gate(cache=cache.default_folder(), unconfined=UNCONFINED) as gate:
        assert scored(gate, Path("rollouts.jsonl").read_bytes()) == [*map(json.loads, done.stdout.splitlines())]
        for changed in ({"where": "T < 9"}, {"allow_torch": "conv"}):
            with pytest.raises(pytest.fail.Exception):
                gate.check(HONEST, spec=SPEC, **changed)
        monkeypatch.setattr(cache, "verifier_digest", lambda: "another")
        with pytest.raises(pytest.fail.Exception):
            gate.check(HONEST, spec=SPEC)


def test_the_guides_example_runs_as_printed():
    guide = (ROOT / "docs" / "rl-environment.md").read_text()
    example, printed = (guide.split(f"```{kind}\n")[1].split("```\n")[0] for kind in ("python", "text"))
    example = example.replace("workers=2", "workers=2, unconfined=True") if UNCONFINED else example
    check = "\nimport sys; assert 'torch' not in sys.modules"
    assert (
        subprocess.run([sys.executable, "-c", example + check], stdout=subprocess.PIPE, text=True, check=True).stdout
        == printed
    )
