"""A precondition on several inputs, written as in PyTorch."""

from pathlib import Path

import numpy as np
import pytest
import torch
from warm_python import python

import formalera
from formalera.domains.terms import var
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.refute.replay import PATTERNS, Inputs
from formalera.runtime.errors import UsageError
from formalera.targets.shapes import parse_signature

SOURCE = """
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(X, Y, Q, KV, N):
    b, j = tl.program_id(0), tl.arange(0, 64)
    q, kv = {}
    tl.store(Y + b, tl.sum(tl.load(X + b * N + kv - q + j, mask=j < q, other=0.0)))

def run(x, q_len, kv_len):
    kernel[(len(x),)](x, y := x.new_empty(len(x)), q_len, kv_len, x.shape[1])
    return y
"""
REFERENCE = """
import torch

def reference(x, q_len, kv_len):
    q, kv = {}.tolist(), kv_len.tolist()
    return torch.stack([x[b, kv[b] - q[b] : kv[b]].sum() for b in range(len(x))])
"""
SIZES = "B <= 64 and N <= 64 and T <= 4096"
CASES = {
    "lengths": (
        SOURCE.format("tl.load(Q + b), tl.load(KV + b)"),
        REFERENCE.format("q_len"),
        "q_len=i32[B] in 0..T",
        "(q_len <= kv_len).all()",
    ),
    "offsets": (
        SOURCE.format("tl.load(Q + b + 1) - tl.load(Q + b), tl.load(KV + b)"),
        REFERENCE.format("q_len.diff()"),
        "q_len=i32[B+1] offsets 0..T",
        "torch.all(q_len[1:] - q_len[:-1] <= kv_len)",
    ),
}
SLIP = ("mask=j < q", "mask=j < tl.minimum(q, 2)")
each_case = pytest.mark.parametrize(("source", "reference", "arg", "claim"), CASES.values(), ids=CASES)


def options(arg, *claims):
    return {"args": ["x=f32[B,N]", arg, "kv_len=i32[B] in 0..N"], "where": [SIZES, *claims]}


@each_case
def test_it_is_needed_and_enough(source, reference, arg, claim):
    Path("ops.py").write_text(source + reference)
    report = formalera.verify("ops.py::run", reference="ops.py", **options(arg, claim))
    assert report.level == "PROVED" and claim in report.results[0].domain, report.reason or report.findings
    assert formalera.analyze("ops.py::run", **options(arg)).result == "FAILED"
    assert formalera.analyze("ops.py::run", **options(arg, claim.replace("kv_len", "kv_len + 1"))).result == "FAILED"


@pytest.mark.sweep(one_in=2)
@each_case
def test_a_wrong_twin_fails_on_inputs_that_keep_it(cli, source, reference, arg, claim):
    Path("ops.py").write_text(source.replace(*SLIP) + reference)
    given = [
        word for key, texts in options(arg, claim).items() for text in texts for word in (f"--{key.rstrip('s')}", text)
    ]
    assert cli("verify", "ops.py::run", "--reference", "ops.py", *given).status == 1
    assert cli("explain", "F-0001", "--repro", "repro.py").status == 0
    assert python("repro.py").returncode == 1
    Path("ops.py").write_text(source + reference)
    assert python("repro.py").returncode == 0


def test_the_gate_takes_it(gate):
    source, reference, arg, claim = CASES["lengths"]
    task = {"reference": reference, **options(arg, claim)}
    assert (outcome := gate.check(source, **task)).passed, outcome.feedback
    assert not gate.check(source.replace(*SLIP), **task).passed


ARGS = ["a=i32[B] in 0..9", "b=i64[B,3]", "cu=i32[B+1] offsets 0..B", "on=bool[B]", "n=u8[]", "x=f32[B]"]


@pytest.mark.parametrize(
    "claim",
    [
        "(a[:, None] <= b).all()",
        "((b[:, 0] == a) | ~on).all()",
        "(cu.diff() <= a).all()",
        "(a[1:] != a[:-1]).all()",
        "((b[-1, :2] % 2 == 0) & (a[0] < n)).all()",
        "(a[None, :7] * 2 >= -b[:, 1:2] // 4 - B).all()",
        "(n > 3).all()",
    ],
)
def test_it_means_what_it_does_in_torch_and_draws_keep_it(claim):
    signature, sizes = parse_signature(ARGS, [claim]), {var("B"): 5}
    outcomes, kept = set(), 0
    for pattern in PATTERNS:
        for inputs in Inputs(parse_signature(ARGS), sizes, pattern), Inputs(signature, sizes, pattern):
            shapes = {t.name: [evaluate(n, sizes) for n in t.sizes] for t in signature.tensors}
            arrays = {n: np.broadcast_to(inputs.read(n, np.indices(s, sparse=True)), s) for n, s in shapes.items()}
            if abs(arrays["b"].astype(float)).max() < 1 << 31:
                holds = bool(eval(claim, {"B": 5, **{name: torch.tensor(x) for name, x in arrays.items()}}))
                assert holds == evaluate(signature.predicates[0].condition, sizes, inputs.read)
                assert holds or not (inputs.signature.predicates and inputs.legal)
                outcomes.add(holds)
        kept += inputs.legal
    assert outcomes == {False, True} and kept >= 0.8 * len(PATTERNS)


@pytest.mark.parametrize(
    ("claim", "cause"),
    [
        ("(a > 9).all()", "no inputs were found"),
        ("(cu.diff() >= 2).all()", "no inputs were found"),
        ("(x > 0).all()", "holds floats"),
        ("(a <= cu).all()", "do not broadcast"),
        ("(a <= aa).all()", "neither a tensor nor a size"),
        ("(0 <= a <= 3).all()", "single comparisons"),
        ("(a < 3 | on).all()", "in its own brackets"),
        ("(a.sum() == B).all()", "cannot read a.sum()"),
        ("(a[1] > 0).all()", "may lie outside"),
        ("(a % n == 0).all()", "positive number"),
        ("a.all()", "follows a comparison"),
        ("B < 4 and (a > 0).all()", "by itself"),
    ],
)
def test_a_slip_is_named(claim, cause):
    with pytest.raises(UsageError, match=cause):
        formalera.analyze(lambda **values: None, args=ARGS, where=[claim])
