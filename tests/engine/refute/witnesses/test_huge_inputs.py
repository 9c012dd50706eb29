"""Witnesses at the sizes of real problems, where one element needs tens of millions of terms."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import formalera
from formalera import frontends
from formalera.domains.core.budget import check_deadline
from formalera.domains.core.dtypes import F32
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import TRUE, const, reals, var
from formalera.domains.terms.evaluate import evaluate
from formalera.engine import judge
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.verdict import Recipe
from formalera.engine.refute import smoke
from formalera.engine.refute.replay import Inputs, Pattern
from formalera.engine.refute.replay.compute import by_turns
from formalera.targets.shapes import parse_signature


@triton.jit
def linear(X, W, B, Y, N, K):
    rows, cols = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    acc = tl.zeros([16, 64], tl.float32)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        acc += tl.dot(tl.load(X + rows * K + k[None, :]), tl.load(W + k[:, None] * N + cols))
    tl.store(Y + rows * N + cols, acc + tl.load(B + cols))


@triton.jit
def standardise(X, Y, N: tl.constexpr, ONE_PASS: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    v = tl.load(X + at)
    mean = tl.sum(v) / N
    variance = tl.sum(v * v) / N - mean * mean if ONE_PASS else tl.sum((v - mean) * (v - mean)) / N
    tl.store(Y + at, (v - mean) * tl.rsqrt(variance + 1e-5))


def normed(x, w, b, one_pass):
    (M, K), N = x.shape, len(w)
    hidden, y = x.new_empty(M, N), x.new_empty(M, N)
    linear[(M // 16, N // 64)](x, w.t().contiguous(), b, hidden, N, K)
    standardise[(M,)](hidden, y, N, one_pass)
    return y


def normed_reference(x, w, b, one_pass):
    return F.layer_norm(F.linear(x, w, b), b.shape)


@pytest.mark.parametrize(("one_pass", "kinds"), [(True, ["PRECISION"]), (False, [])])
def test_a_variance_in_one_pass_after_a_wide_layer(one_pass, kinds):
    args = ["x=f32[256,8192]", "w=f32[2048,8192]", "b=f32[2048]", f"one_pass={one_pass}"]
    report = formalera.verify(normed, reference=normed_reference, args=args, allow_tf32=True, allow_torch="*")
    assert [finding.kind for finding in report.findings] == kinds, report.reason


def norm(x):
    standardise[(len(x),)](x, y := torch.empty_like(x), x.shape[1], True)
    return y


def norm_reference(x):
    return F.layer_norm(x, x.shape[1:])


def test_a_slow_proof_in_floats_waits_for_a_run(monkeypatch):
    monkeypatch.setattr(smoke, "LIMITS", replace(LIMITS, steps_before_float_replay=0))
    monkeypatch.setattr(judge, "_prove_floats", lambda *_: check_deadline() or pytest.fail("the proof went on"))
    spec = frontends.lower(norm_reference, parse_signature(["x=f32[256,1024]"], []), "reference").spec
    verdict = judge.judge(frontends.trace(norm, spec.signature), spec.signature, spec, frontends.BUILDS)
    assert [fault.kind for fault in verdict.faults] == ["PRECISION"], verdict.reason


@triton.jit
def first_half(X, Y, MASK: tl.constexpr):
    at = tl.arange(0, 16)
    scores = tl.load(X + at) + tl.where(at < 8, 0, MASK)
    weights = tl.exp(scores - tl.max(scores))
    tl.store(Y + at, weights / tl.sum(weights))


def first_half_reference(x):
    return x.masked_fill(torch.arange(16) >= 8, float("-inf")).softmax(0)


@pytest.mark.parametrize(("mask", "is_found"), [(-1e4, True), (float("-inf"), False)])
def test_a_run_tries_scores_that_outweigh_a_finite_mask(monkeypatch, mask, is_found):
    def masked(x):
        first_half[(1,)](x, y := torch.empty_like(x), mask)
        return y

    found = []
    monkeypatch.setattr(
        smoke.SmokeRun, "beside", lambda self, analysis, proof: found.append(self.run(analysis)) or proof()
    )
    spec = frontends.lower(first_half_reference, parse_signature(["x=f32[16]"], []), "reference").spec
    judge.judge(frontends.trace(masked, spec.signature), spec.signature, spec, frontends.BUILDS)
    assert bool(found[0]) is is_found


@triton.jit
def double(X, Y):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(Y + at, 2 * tl.load(X + at))


def doubled(x, w):
    double[(x.numel() // 512,)](x, y := torch.empty_like(x))
    return y


def doubled_reference(x, w):
    """With all rows of `w` alike, the norm would be 0."""
    return 2 * x + F.layer_norm(x @ w.T, x.shape[1:])


def test_a_dropped_layer_is_found_and_its_script_shows_it(tmp_path):
    command = [sys.executable, "-m", "formalera"]
    options = ["--reference", f"{__file__}::doubled_reference", "--arg", "x=f32[2,6144]", "--arg", "w=f32[6144,6144]"]
    steps = (
        [*command, "verify", f"{__file__}::doubled", *options],
        [*command, "explain", "F-0001", "--repro", "repro.py"],
        [sys.executable, "repro.py"],
    )
    _, explained, shown = (subprocess.run(step, cwd=tmp_path, capture_output=True, text=True) for step in steps)
    assert explained.returncode == 0, explained.stderr
    assert "\nreproduced: output[" in shown.stdout, shown.stdout + shown.stderr


def test_a_sum_over_rows_that_take_turns_keeps_its_value():
    w, n, k = Buffer("w", F32, (const(11), const(40))), var("n"), var("k")
    inputs = Inputs(Signature((w,), (), TRUE), {}, Pattern("", recipes=(Recipe(period=16, rows=3),)))
    total = reals.total([k], (k >= 0) & (k < 40), reals.read("w", [n, k]))
    whole, short = (evaluate(term, {n: np.arange(11)}, inputs.read) for term in (total, by_turns(total, {"w": 3})))
    assert np.allclose(whole, short) and len(set(whole)) == 3
