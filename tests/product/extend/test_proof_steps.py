"""`--proof` lists the steps behind a pass, and changes nothing else."""

import tomllib
from pathlib import Path

import nan_kernels as kernels
import pytest

import formalera
from formalera.domains import proof_log

VECTOR = {"reference": lambda x: x.relu(), "args": "x=f32[N]", "where": "N <= 4096"}


def test_each_method_is_listed_however_warm_the_caches_are():
    plain, first, second, last = (
        formalera.verify(kernels.relu("halved"), proof=proof, **VECTOR) for proof in (False, True, True, False)
    )
    steps = first.results[0].proof
    assert first.level == "PROVED" and steps == second.results[0].proof
    assert '"proof"' not in plain.to_json() + last.to_json() and '"proof": [{"goal": ' in first.to_json()
    (obligation,) = (step for step in steps if step.method == "z3")
    assert obligation.goal == "outputs" and obligation.claim.startswith("never ") and "x[" in obligation.claim
    assert "N <= 4096" in obligation.given and any(step.method == "rule" for step in steps)


def test_an_online_softmax_needs_induction_and_isl(formalera_command):
    path = Path(__file__).parents[2] / "cases" / "reported" / "softmax_pool_a.py"
    case = tomllib.loads(path.with_name("cases.toml").read_text())[path.stem]
    options = [f"--{name}={text}" for name, key in (("arg", "args"), ("where", "where")) for text in case[key]]
    done = formalera_command("verify", f"{path}::run", "--reference", path, *options, "--proof")
    assert done.status == 0
    for heading in ("safety, by ", "outputs, by rule closed form by induction", "outputs, by isl", "--json has all"):
        assert heading in done.out


def test_only_a_pass_has_a_proof():
    report = formalera.verify(kernels.relu("plain"), nan=True, proof=True, **VECTOR)
    assert report.result == "FAILED" and report.results[0].proof == ()


def test_nothing_is_recorded_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(proof_log, "ProofStep", pytest.fail)
    monkeypatch.setattr(proof_log, "clear_memos", pytest.fail)
    assert formalera.verify(kernels.relu("halved"), reference=lambda x: x.relu(), args="x=f32[K]", where="K <= 999")
