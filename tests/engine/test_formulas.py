"""A wrong value is reported with the kernel's formula, the reference's, and where they part."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import formalera
from formalera.cli.commands import app
from formalera.domains.core.limits import LIMITS
from formalera.engine.explain import contrast

SOURCE = """
import torch, triton, triton.language as tl
import torch.nn.functional as F

@triton.jit
def kernel(X, W, Y, N):
    row, acc = tl.program_id(0), tl.zeros([32], tl.float32)
    for start in range(0, {stop}, 32):
        k = start + tl.arange(0, 32)
        v = tl.load(X + row * N + k, mask=k < {stop}, other=0.0)
        acc += v * v
    squares = tl.sum(acc)
    for start in range(0, N, 32):
        k = start + tl.arange(0, 32)
        x, w = tl.load(X + row * N + k, mask=k < N, other=0.0), tl.load(W + {column}, mask=k < N, other=0.0)
        tl.store(Y + row * N + k, {value}, mask=k < N)

def run(x, w):
    kernel[(len(x),)](x, w, y := torch.empty_like(x), x.shape[1])
    return y
"""
NORM = "x * w * tl.rsqrt(squares / N + 1e-6)"
REFERENCE = "x * w / ((x * x).mean(1, True) + 1e-6).sqrt()"
TASK = {"args": ["x=f32[M,N]", "w=f32[N]"], "where": ["2 <= M <= 64", "40 <= N <= 4096"]}


def sources(value=NORM, reference=REFERENCE, stop="N", column="k"):
    wanted = f"import torch.nn.functional as F\ndef reference(x, w):\n    return {reference}\n"
    return SOURCE.format(value=value, stop=stop, column=column), wanted


def feedback(gate, *parts, **slips):
    source, reference = sources(*parts, **slips)
    return gate.check(source, reference=reference, **TASK).feedback


def verify(*parts):
    Path("case.py").write_text("".join(sources(*parts)))
    return formalera.verify("case.py::run", reference="case.py::reference", no_cache=True, **TASK)


def test_a_loop_over_tiles_is_one_sum(gate):
    assert feedback(gate, NORM.replace("1e-6", "1e-3")).splitlines()[-3:] == [
        "  kernel:    output[i, j] = w[j] * x[i, j] / sqrt(sum(k < N: x[i, k]^2) / N + 0.001)",
        "  reference: output[i, j] = w[j] * x[i, j] / sqrt(sum(k < N: x[i, k]^2) / N + 1e-06)",
        "  the kernel has `0.001` where the reference has `1e-06`",
    ]


@pytest.mark.parametrize(
    ("slip", "said"),
    [
        ({"stop": "N - 1"}, "has `sum(k < N - 1: ...)` where the reference has `sum(k < N: ...)`"),
        ({"column": "N - 1 - k"}, "has `w[N - j - 1]` where the reference has `w[j]`"),
        ({"value": NORM.replace("* w ", "")}, "only the reference has the factor `w[j]`"),
        ({"value": NORM.replace("* w ", "* (1 + w) ")}, "only the kernel has the term `1`"),
        ({"value": f"tl.minimum({NORM}, 2.0)"}, "kernel:    output[i, j] = min(w[j] * x[i, j] / sqrt("),
        ({"value": "x * w", "reference": "x.tanh() * w.abs()"}, "reference: output[i, j] = abs(w[j]) * tanh(x[i, j])"),
        (
            {"value": "x * w", "reference": "(x * w).softmax(1)"},
            "exp(w[j] * x[i, j]) / sum(k < N: exp(w[k] * x[i, k]))",
        ),
        ({"value": "tl.where(row == 1, -x, x) * w", "reference": "x * w"}, "both where i == 1"),
    ],
)
def test_it_says_where_they_part(gate, slip, said):
    text = feedback(gate, **slip)
    assert said in text and not re.search(r"[#$@%']", text.partition("kernel:  ")[2]), text


def test_an_unknown_has_them_too(gate):
    text = feedback(gate, "x * (tl.sin(w) * tl.sin(w) + tl.cos(w) * tl.cos(w) + w)", "x * (1 + w)")
    assert text.startswith("UNKNOWN") and "has `cos(w[j])^2 + sin(w[j])^2` where the reference has `1`" in text, text


def test_a_long_formula_is_cut_down_to_the_place(gate):
    waves = " + ".join(f"{{0}}sin({n} * x + w)" for n in range(2, 30))
    text = feedback(
        gate, f"({waves.format('tl.')}) * (w + 2)", f"({waves.replace('{0}sin(', 'F.torch.sin(')}) * (w + 3)"
    )
    ours = next(line for line in text.splitlines() if line.startswith("  kernel:"))
    assert "..." in ours and "(w[j] + 2)" in ours and len(ours) < contrast.WIDTH + 30, text
    assert "the kernel has `2` where the reference has `3`" in text


def test_explain_has_the_same_lines(gate):
    wrong = NORM.replace("1e-6", "1e-3")
    printed = CliRunner().invoke(app, ["explain", verify(wrong).findings[0].id]).output
    assert all(line.strip() in printed for line in feedback(gate, wrong).splitlines()[-3:])


def test_the_verdict_does_not_depend_on_them(monkeypatch):
    monkeypatch.setattr(contrast, "LIMITS", replace(LIMITS, contrast_steps=0))
    (finding,) = verify("x * w").findings
    assert (finding.code, finding._fault.formulas) == ("wrong-value", ())


def test_a_pass_does_no_such_work(monkeypatch, tmp_path):
    monkeypatch.setattr(contrast, "_lines", lambda *args: [str((tmp_path / "called").touch())])
    assert verify().level == "PROVED" and not (tmp_path / "called").exists()
    assert verify("x * w").result == "FAILED" and (tmp_path / "called").exists()
