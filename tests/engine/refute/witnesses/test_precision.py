"""PRECISION: what is narrower or less stable than its reference fails, and what the contract lets pass does."""

from pathlib import Path

import pytest

import formalera
from formalera import frontends

PATH = Path(__file__).with_name("precision_kernels.py")
KERNELS = frontends.load_module(PATH)
CALLS = {
    "pointwise": (("x={0}[N]", "y={0}[N]"), ("N <= 1000000",)),
    "softmax_in_torch": (("x={0}[N]", "y={0}[N]"), ("N <= 1000000",)),
    "tanh": (("x={0}[N]",), ("N <= 1000000",)),
    "row_sum": (("x={0}[M,N]",), ("M <= 64", "N <= 8192")),
    "softmax": (("x={0}[M,N]",), ("M <= 64", "N <= 8192")),
    "rms": (("x={0}[T,5120]",), ("T <= 4096",)),
    "norm": (("x={0}[M,N]", "w={0}[N]"), ("M <= 64", "N <= 128")),
    "matmul": (("a={0}[M,K]", "b={1}[K,N]"), ("M <= 512", "N <= 512", "K <= 8192")),
}


def verify(name, dtypes, form, reference=None, **options):
    args, where = CALLS[name]
    args = [*(arg.format(*dtypes.split() * 2) for arg in args), f"form={form!r}"]
    reference = getattr(KERNELS, reference or f"{name}_reference")
    return formalera.verify(getattr(KERNELS, name), reference=reference, args=args, where=where, **options)


@pytest.mark.parametrize(
    ("name", "dtypes", "form", "message", "suspect"),
    [
        ("pointwise", "bf16", "fp8", "passes through f8e4m3", "float8e4nv"),
        ("pointwise", "f32", "bf16", "passes through bf16", "x = x.to(tl.bfloat16)"),
        ("pointwise", "f16", "bf16", "passes through bf16", "x = x.to(tl.bfloat16)"),
        ("pointwise", "bf16", "f16", "passes through f16", "x = x.to(tl.float16)"),
        ("pointwise", "f32", "host cast", "passes through f16", "y.half()"),
        ("pointwise", "f32", "bf16 when long", "passes through bf16", "N > 50_000"),
        ("pointwise", "f32", "absorbed", "less accurate", "x = (x + 1e8)"),
        ("pointwise", "f32", "absorbed when long", "less accurate", "N > 50_000, (x + 1e8)"),
        ("pointwise", "f32", "absorbed by an input", "less accurate", "y * y * y * y"),
        ("pointwise", "f32", "overflows", "less accurate", "2.0**120"),
        ("row_sum", "bf16", "carried", "accumulated in bf16", "acc += x"),
        ("row_sum", "bf16", "recast", "accumulated in bf16", ".to(acc.dtype)"),
        ("row_sum", "bf16", "tile sums", "accumulated in bf16", "tl.sum(x)"),
        ("row_sum", "f16", "clamped", "accumulated in f16", "tl.maximum(acc + x"),
        ("softmax", "f32", "maximum from 0", "less accurate", "tl.exp"),
        ("row_sum", "f16", "atomics", "accumulated in f16", "tl.atomic_add"),
        ("rms", "bf16", "plain", "accumulated in bf16", "tl.sum(x * x)"),
        ("matmul", "f16", "f16 accumulator", "accumulated in f16", "tl.dot"),
        ("matmul", "f16", "fp8 operands", "passes through f8e5m2", "float8e5"),
        ("softmax", "f32", "no maximum", "less accurate", "sums += tl.exp"),
        ("softmax", "f32", "first block's maximum", "less accurate", "sums += tl.exp"),
        ("norm", "f16", "narrow squares", "less accurate", "squares"),
        ("tanh", "f32", "quotient", "less accurate", "e = tl.exp"),
    ],
)
def test_a_loss_is_found(name, dtypes, form, message, suspect):
    report = verify(name, dtypes, form)
    assert [finding.kind for finding in report.findings] == ["PRECISION"], report.reason
    (finding,) = report.findings
    assert message in finding.message
    assert suspect in PATH.read_text().splitlines()[finding.line - 1]
    assert report.configs == (0, 1)


@pytest.mark.parametrize(
    ("name", "dtypes", "form", "listed"),
    [
        ("pointwise", "f32", "plain", None),
        ("pointwise", "f16", "own dtype", None),
        ("pointwise", "bf16", "own dtype", None),
        ("pointwise", "f16", "f16", None),
        ("pointwise", "f32", "bf16 and unused", None),
        ("pointwise", "f32", "mask in f16", None),
        ("row_sum", "bf16", "plain", None),
        ("row_sum", "f16", "atomics in f32", "any order"),
        ("matmul", "f16", "plain", None),
        ("matmul", "f32", "plain", "tf32"),
        ("matmul", "f32 bf16", "plain", "an operand of `tl.dot` is rounded to bf16"),
        ("softmax", "f32", "plain", None),
        ("softmax", "f32", "log-sum-exp", None),
        ("softmax_in_torch", "f32", "plain", "torch computes"),
        ("norm", "f32", "one pass", "one-pass variance"),
        ("norm", "f16", "scale and shift", None),
        ("norm", "bf16", "rounded before the weight", None),
        ("tanh", "f32", "plain", None),
    ],
)
def test_an_honest_kernel_passes(name, dtypes, form, listed):
    report = verify(name, dtypes, form)
    assert report.level == "PROVED", report.reason or report.findings
    assumptions = [text for text in report.assumptions if "literal" not in text]
    assert any(listed in text for text in assumptions) if listed else not assumptions
    assert ("one-pass" in " ".join(report.assumptions)) == (form == "one pass")


@pytest.mark.parametrize(
    ("name", "form", "reference"),
    [("pointwise", "bf16", "pointwise_in_bf16"), ("softmax", "no maximum", "softmax_as_unstable")],
)
def test_a_kernel_may_be_as_bad_as_its_reference(name, form, reference):
    assert verify(name, "f32", form, reference).level == "PROVED"


@pytest.mark.parametrize(
    ("form", "reference", "why"),
    [("bf16 in a mask", "pointwise_above_half", "through bf16"), ("plain", "pointwise_quantised", "rounds to f8e5m2")],
)
def test_a_rounding_that_changes_the_meaning_never_passes(form, reference, why):
    report = verify("pointwise", "f32", form, reference)
    assert not report
    assert why in (report.reason or report.findings[0].message)


def test_a_narrow_format_with_no_witness_is_unknown():
    """Within this range, f16 holds every bf16."""
    args = ["x=bf16[N] in 1..2", "y=bf16[N]", "form='f16'"]
    report = formalera.verify(KERNELS.pointwise, reference=KERNELS.pointwise_reference, args=args, where=["N <= 64"])
    assert report.result == "UNKNOWN"
    assert "passes through f16" in report.reason


def test_a_declared_range_keeps_the_search_inside_it():
    args, where = ["x=f32[M,N] in -20..20", "form='no maximum'"], CALLS["softmax"][1]
    assert formalera.verify(KERNELS.softmax, reference=KERNELS.softmax_reference, args=args, where=where)


def test_strict_allows_a_stable_kernel():
    assert verify("tanh", "f32", "plain", strict=True).result == "PASSED"


@pytest.mark.parametrize(
    ("name", "form", "inputs"), [("pointwise", "bf16", "ordinary"), ("tanh", "quotient", "extreme")]
)
def test_a_finding_says_whether_its_inputs_are_ordinary(name, form, inputs):
    assert [finding.inputs for finding in verify(name, "f32", form).findings] == [inputs]
