"""A loaded theory, from `--arg` to the verdict and the repro script."""

import base64
import runpy
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import formalera
from formalera.domains.terms import const
from formalera.engine.ir import serial
from formalera.engine.ir.registry import Registry
from formalera.engine.ir.signature import Contents, LoadedContents
from formalera.gate.messages import RolloutTask
from formalera.gate.sandbox.tasks import goal_of
from formalera.targets.shapes import parse_signature
from formalera.testing import check_theory

EXAMPLE = Path(__file__).parents[3] / "examples" / "theory"
THEORY = runpy.run_path(str(EXAMPLE / "row_distinct.py"))["ROW_DISTINCT"]
LOAD, TRUST = ["--domain", "row_distinct.py"], ["--trust", "row_distinct"]
ARGS = ["weights=f32[T,K]", "experts=i32[T,K] in 0..E-1 row_distinct", "n=E"]
WHERE = ["T <= 8", "K <= 8", "E <= 16"]


@pytest.fixture
def analyze(formalera_command):
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__", ".formalera"))
    return lambda name, *words: formalera_command("analyze", f"scatter.py::{name}", "--json", *words)


def test_the_example_is_short_and_keeps_the_laws():
    assert len((EXAMPLE / "row_distinct.py").read_text().splitlines()) < 100
    assert check_theory(THEORY)


def test_a_proof_rests_on_the_theory_only_under_trust(analyze):
    assert analyze("scatter", *LOAD, *TRUST).results[0]["level"] == "PROVED"
    assert analyze("scatter", *LOAD, "--where", "T <= 4").results[0]["result"] == "UNKNOWN"


def test_without_the_declaration_there_is_a_witness(analyze):
    (result,) = analyze("scatter", *LOAD, *TRUST, "--arg", "experts=i32[T,K] in 0..E-1").results
    assert result["result"] == "FAILED" and result["findings"][0]["kind"] == "RACE"


def test_a_wrong_kernel_fails_on_contents_that_satisfy_the_theory(analyze, formalera_command):
    (result,) = analyze("scatter_into_one_row", *LOAD, *TRUST, "--where", "K >= 4").results
    assert result["result"] == "FAILED"
    assert formalera_command("explain", result["findings"][0]["id"], "--repro", "repro.py").status == 0
    script = runpy.run_path("repro.py")
    (shape,) = (argument["shape"] for argument in script["CASE"]["arguments"] if argument["name"] == "experts")
    experts = np.frombuffer(zlib.decompress(base64.b85decode(script["DATA"]["experts"])), "<i4").reshape(shape)
    assert shape == (2, 4) and THEORY.holds(experts, 0, 3) and set(experts[0]) & set(experts[1])


def test_a_script_is_refused_where_the_finding_could_not_keep_the_contents(analyze, formalera_command):
    (result,) = analyze("scatter_into_one_row", *LOAD, *TRUST, "--where", "T == 1024", "--where", "K == 8").results
    done = formalera_command("explain", result["findings"][0]["id"], "--repro", "repro.py")
    assert done.status == 2 and "8192 elements that `row_distinct` drew" in done.err


@triton.jit
def kernel(WEIGHTS, EXPERTS, OUT, K, E, CASE: tl.constexpr):
    token, k = tl.program_id(0), tl.arange(0, 8)
    if CASE == "overwrite":
        tl.store(EXPERTS + token * K + k, 0, mask=k < K)
    else:
        expert = tl.load(EXPERTS + token * K + k + (CASE == "past the end"), mask=k < K)
        tl.store(OUT + token * E + expert, tl.load(WEIGHTS + token * K + k, mask=k < K), mask=k < K)


def launching(*cases):
    def run(weights, experts, n):
        out = torch.zeros(weights.shape[0], n, device=weights.device)
        for case in cases:
            kernel[(weights.shape[0],)](weights, experts, out, weights.shape[1], n, CASE=case)
        return out

    return run


def trusting(theory, function, run=formalera.analyze, **options):
    return run(function, args=ARGS, where=WHERE, domains=[theory], trust=[theory.name], **options)


@pytest.mark.parametrize(("cases", "kind"), [(["past the end"], "UNSAFE"), (["overwrite", "scatter"], "RACE")])
def test_axioms_hide_no_fault(cases, kind):
    report = trusting(THEORY, launching(*cases), mutates=["experts"])
    assert kind in {finding.kind for finding in report.findings}


@triton.jit
def keep_kernel(WEIGHTS, EXPERTS, OUT, K):
    k = tl.arange(0, 8)
    at = tl.program_id(0) * K + k
    kept = (k < K) & (tl.load(EXPERTS + at, mask=k < K) >= 3)
    tl.store(OUT + at, tl.load(WEIGHTS + at, mask=kept, other=0), mask=k < K)


def test_a_reference_reads_the_tensor_as_the_kernel_does():
    def keep(weights, experts, n):
        out = torch.empty_like(weights)
        keep_kernel[(weights.shape[0],)](weights, experts, out, weights.shape[1])
        return out

    def reference(weights, experts, n):
        return torch.where(experts > 2, weights, 0)

    assert trusting(THEORY, keep, formalera.verify, reference=reference).level == "PROVED"


@pytest.mark.parametrize(
    ("method", "body", "reason"),
    [
        ("pair", lambda *_: 1 / 0, "ZeroDivisionError"),
        ("possible", lambda *_: 1 / 0, "ZeroDivisionError"),
        ("holds", lambda *_: 1 / 0, "ZeroDivisionError"),
        ("pair", lambda self, a, b: a.value == b.value, "for == write equal(a, b)"),
        ("draw", lambda *_: np.zeros(3), "`draw` returned float64[3]"),
    ],
)
def test_a_theory_that_raises_gives_unknown(method, body, reason):
    broken = type("Broken", (type(THEORY),), {method: body})("row_distinct", 2)
    (result,) = trusting(broken, launching("scatter" if method in ("pair", "possible") else "past the end")).results
    assert result.result == "UNKNOWN" and "`row_distinct` raised" in result.reason and reason in result.reason


def test_no_fault_is_reported_on_contents_that_the_theory_rules_out():
    careless = type("Careless", (type(THEORY),), {"draw": lambda self, r: np.zeros(r.sizes, int)})("row_distinct", 2)
    report = formalera.analyze(launching("scatter"), args=ARGS, where=WHERE, domains=[careless])
    assert report.results[0].result == "UNKNOWN"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x=i32[M,N] in 0..N-1 rows", "no theory named 'rows' is loaded, only distinct, offsets, row_distinct"),
        ("x=i32[N] row_distinct", "needs a tensor of 2 dimensions"),
        ("x=f32[M,N] row_distinct", "cannot read"),
        ("x=i32[N] offsets 0..N row_distinct", "a tensor has one theory"),
        ("x=i32[N] in 0.. distinct", "a range is LOW..HIGH"),
        ("x=i32[N] in 0..N offsets", "a tensor has one theory"),
    ],
)
def test_a_bad_declaration_is_a_usage_error(text, message):
    with pytest.raises(formalera.UsageError, match=message):
        parse_signature([text], registry=Registry(theories=(THEORY,)))


def test_the_gate_refuses_a_loaded_theory():
    task = RolloutTask(reference="def f(weights, experts, n): return weights + 1", args=tuple(ARGS))
    with pytest.raises(formalera.UsageError, match="no theory named 'row_distinct' is loaded"):
        goal_of(task, "h100")


def test_built_in_contents_are_stored_as_they_were_released():
    released = (
        '{"format":1,"terms":[["const","int",[],0],["const","int",[],9]],'
        '"value":{"Contents":{"least":{"term":0},"greatest":{"term":1},"offsets":true,"distinct":true}}}'
    )
    contents = serial.loads(released, Contents)
    assert contents.theory == "offsets distinct" and serial.dumps(contents) == released
    loaded = LoadedContents(const(0), const(9), name="row_distinct")
    assert serial.loads(serial.dumps(loaded), Contents) == loaded
