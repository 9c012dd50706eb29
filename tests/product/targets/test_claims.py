"""`reals`, `tolerance` and `allow_tf32`: how they are read, and that they reach the engine and each cache's key."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from warm_python import python

import formalera
from formalera import UsageError, adapters, frontends
from formalera.engine import judge
from formalera.engine.ir.claim import Claim
from formalera.engine.ir.plan import Trace
from formalera.engine.ir.verdict import Verdict
from formalera.gate.client.cache import ReplyCache
from formalera.gate.messages import GateReply, GateRequest, GateSettings, RolloutTask
from formalera.gate.sandbox import plans
from formalera.gate.sandbox.tasks import goal_of
from formalera.gate.service import worker
from formalera.reports.repro.script import write_script
from formalera.runtime.store import Store
from formalera.targets.options import Options, read_options
from formalera.targets.requests import gather

NARROW = """
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(X, Y, n):
    i = tl.arange(0, 8)
    tl.store(Y + i, tl.load(X + i, mask=i < n).to(tl.bfloat16).to(tl.float32) * 3, mask=i < n)

def run(x):
    y = torch.empty_like(x)
    kernel[(1,)](x, y, x.numel())
    return y
"""
REFERENCE = "def reference(x): return x * 3\n"
TASK = {"reference": REFERENCE, "args": ["x=f32[N]"], "where": ["N <= 8"]}
CLAIMS = [{}, {"reals": True}, {"tolerance": 1e-3}, {"tolerance": 1e-4}, {"allow_tf32": True}]


def table(text):
    Path("ops.py").write_text(NARROW + REFERENCE)
    call = 'target = "ops.py::run"\nreference = "ops.py"\nargs = ["x=f32[N]"]\nwhere = ["N <= 8"]'
    Path("formalera.toml").write_text(f"[a]\n{call}\n{text}")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        *(({"tolerance": t}, "a number above 0 and below 1") for t in (0, -1e-3, 1, math.inf, "1e-3", True, [1e-3])),
        *(({key: text}, "must be true or false") for key in ("reals", "allow_tf32") for text in ("false", 1)),
        ({"reals": True, "tolerance": 1e-3}, "not both"),
    ],
)
def test_a_bad_claim_is_refused_wherever_it_is_given(given, cause):
    table("\n".join(f"{key} = {json.dumps(value).replace('Infinity', 'inf')}" for key, value in given.items()))
    with pytest.raises(UsageError, match=rf"formalera.toml: \[a\]: .*{cause}"):
        formalera.verify()
    with pytest.raises(UsageError, match=cause):
        formalera.verify("ops.py::run", **given)
    with pytest.raises(UsageError, match=cause):
        RolloutTask.of(TASK | given)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("verify --tolerance nan", "above 0"),
        ("conformance m ops.py --reals --tolerance 1e-3", "not both"),
        ("bench --tolerance=-1", "above 0"),
        ("analyze --reals", "--reals is for verify"),
        ("analyze --tolerance 0.1", "--tolerance is for verify"),
        ("analyze --allow-tf32", "--allow-tf32 is for verify"),
    ],
)
def test_a_bad_flag_is_a_usage_error(cli, words, cause):
    run = cli(*words.split())
    assert run.status == 2 and cause in run.err


def test_a_runs_claim_replaces_a_tables_and_analyze_ignores_both():
    table("tolerance = 1e-3\nallow_tf32 = true")
    assert gather((), read_options({}, verifying=True))[0].options.claim == Claim(False, 1e-3, True)
    assert gather((), read_options({"reals": True}, verifying=True))[0].options.claim == Claim(True, None, True)
    assert Options(reals=True).under(Options(tolerance=0.1)).claim == Claim(False, 0.1)
    assert gather((), Options())[0].options.claim == Claim()


def test_an_empty_cell_of_a_task_asks_for_the_full_claim():
    assert RolloutTask.of(TASK | {"reals": None, "tolerance": math.nan, "allow_tf32": ""}).claim == Claim()


def test_each_claim_reaches_the_engine_and_is_cached_apart(monkeypatch):
    judged = []
    monkeypatch.setattr(judge, "judge", lambda _, __, spec, *a, **k: judged.append(spec.claim) or Verdict("UNKNOWN"))
    table("")
    module = frontends.load_module(Path("ops.py"))
    for claim in CLAIMS * 2:
        formalera.verify(module.run, **TASK | {"reference": module.reference}, **claim)
    assert judged == [Claim(**claim) for claim in CLAIMS]


def test_the_gate_caches_each_claim_apart():
    replies = ReplyCache(None)
    for claim in CLAIMS:
        request = GateRequest(NARROW, RolloutTask.of(TASK | claim), GateSettings(1, "h100"))
        assert replies.get(request) is None
        replies.put(request, GateReply(Verdict("PASSED")))
        assert replies.get(request)
    replies.close()


def test_the_gate_takes_the_claim_from_the_task_alone(monkeypatch):
    task, judged = RolloutTask.of(TASK | {"allow_tf32": True}), []
    goal = goal_of(task, "h100")
    monkeypatch.setattr(plans, "validated", lambda *_: Trace(()))
    monkeypatch.setattr(judge, "judge", lambda _, __, spec, *a, **k: judged.append(spec.claim) or Verdict("UNKNOWN"))
    weakened = replace(goal, spec=replace(goal.spec, claim=Claim(reals=True)))
    worker.judged(b"", weakened, GateRequest("", task, GateSettings(1, "h100")))
    assert judged == [Claim(allow_tf32=True)]


def test_reals_passes_what_is_wrong_only_in_floats(cli):
    table("")
    assert cli("verify", "--json").results[0]["findings"][0]["kind"] == "PRECISION"
    run = cli("verify", "--reals", "--strict")
    assert run.status == 0 and "a  for 1 <= N <= 8; over the reals only\n" in run.out


def test_so_does_the_gate(gate):
    assert gate.check(NARROW, **TASK, reals=True).feedback.endswith("for 1 <= N <= 8, over the reals only")
    columns = {key: [value] * 2 for key, value in TASK.items()}
    assert adapters.trl_reward([], [NARROW] * 2, gate=gate, reals=[None, True], **columns) == [0, 1]


def test_a_repro_script_accepts_a_fix_within_the_tolerance(cli):
    table("tolerance = 0.01")
    right = Path("ops.py").read_text().replace(".to(tl.bfloat16)", "")
    Path("ops.py").write_text(right.replace("* 3,", "* 30,"))
    assert cli("verify").status == 1 and cli("explain", "F-0001", "--repro", "repro.py").status == 0
    assert python("repro.py").returncode == 1
    Path("ops.py").write_text(right.replace("* 3,", "* 3.003,"))
    run = python("repro.py")
    assert run.returncode == 0 and "within the tolerance" in run.stdout + run.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU can tell")
def test_a_repro_script_does_not_ask_the_interpreter_about_tf32(cli):
    table("")
    cli("verify")
    record = Store(Path.cwd()).finding(1)
    write_script(Path("repro.py"), "F-0001", replace(record, fault=replace(record.fault, message="rounded to tf32")))
    run = python("repro.py")
    assert run.returncode == 3 and "needs a GPU" in run.stdout + run.stderr
