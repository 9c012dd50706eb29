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


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize(
    ("name", "dtypes", "form", "suspect"),
    [
        ("pointwise", "bf16", "fp8", "float8e4nv"),
        ("pointwise", "f32", "bf16", "x = x.to(tl.bfloat16)"),
        ("pointwise", "bf16", "f16", "x = x.to(tl.float16)"),
        ("pointwise", "f32", "host cast", "y.half()"),
        ("pointwise", "f32", "bf16 when long", "N > 50_000"),
        ("pointwise", "f16", "own dtype", "x * y + x"),  # The product overflows, and the sum need not.
        ("pointwise", "f32", "absorbed", ""),
        ("pointwise", "f32", "absorbed when long", ""),
        ("pointwise", "f32", "absorbed by an input", ""),
        ("pointwise", "f32", "overflows", "2.0**120"),
        ("row_sum", "bf16", "carried", "acc += x"),
        ("row_sum", "bf16", "recast", ".to(acc.dtype)"),
        ("row_sum", "f16", "clamped", "tl.maximum(acc + x"),
        ("row_sum", "f16", "atomics", "tl.atomic_add"),
        ("matmul", "f16", "f16 accumulator", "tl.dot"),
        ("matmul", "f16", "fp8 operands", "float8e5"),
        ("matmul", "f32", "plain", "tl.dot"),
        ("matmul", "f32 bf16", "plain", "tl.dot"),  # It narrows `a` alone, for an output as wide as `a`.
        ("softmax", "f32", "maximum from 0", "tl.exp"),
        ("softmax", "f32", "no maximum", "tl.exp"),
        ("softmax", "f32", "first block's maximum", "tl.exp"),
        ("norm", "f16", "narrow squares", ""),
        ("norm", "f32", "one pass", "variance"),
        ("tanh", "f32", "quotient", ""),
    ],
)
def test_a_loss_is_found(name, dtypes, form, suspect):
    report = verify(name, dtypes, form)
    assert [finding.kind for finding in report.findings] == ["PRECISION"], report.reason
    assert suspect in PATH.read_text().splitlines()[report.findings[0].line - 1]
    assert report.configs == (0, 1)


@pytest.mark.parametrize(
    ("name", "dtypes", "form", "listed"),
    [
        ("pointwise", "f32", "plain", None),
        ("pointwise", "bf16", "own dtype", None),
        ("pointwise", "f16", "f16", None),
        ("pointwise", "f32", "bf16 and unused", None),
        ("pointwise", "f32", "mask in f16", None),
        ("row_sum", "bf16", "plain", None),
        ("row_sum", "f16", "atomics in f32", "any order"),
        ("matmul", "f16", "plain", None),
        ("softmax", "f32", "plain", None),
        ("softmax", "f32", "log-sum-exp", None),
        ("softmax_in_torch", "f32", "plain", "torch computes"),
        ("norm", "bf16", "rounded before the weight", None),
        ("tanh", "f32", "plain", None),
    ],
)
def test_an_honest_kernel_passes(name, dtypes, form, listed):
    report = verify(name, dtypes, form)
    assert report.level == "PROVED", report.reason or report.findings
    assumptions = [text for text in report.assumptions if "literal" not in text]
    assert any(listed in text for text in assumptions) if listed else not assumptions


@pytest.mark.parametrize(
    ("name", "form", "reference"),
    [("pointwise", "bf16", "pointwise_in_bf16"), ("softmax", "no maximum", "softmax_as_unstable")],
)
def test_a_kernel_may_be_as_bad_as_its_reference(name, form, reference):
    assert verify(name, "f32", form, reference).level == "PROVED"


@pytest.mark.parametrize(
    ("form", "reference"), [("bf16 in a mask", "pointwise_above_half"), ("plain", "pointwise_quantised")]
)
def test_a_rounding_that_changes_the_meaning_never_passes(form, reference):
    assert not verify("pointwise", "f32", form, reference)


def test_a_narrow_format_with_no_witness_is_unknown():
    report = verify("rms", "bf16", "plain")
    assert report.result == "UNKNOWN"
    assert "accumulated in bf16" in report.reason


def test_a_declared_range_keeps_the_search_inside_it():
    args, where = ["x=f32[M,N] in -20..20", "form='no maximum'"], ("M <= 4", "N <= 64")
    assert not formalera.verify(KERNELS.softmax, reference=KERNELS.softmax_reference, args=args, where=where).findings


def test_float16_arithmetic_passes_on_a_range_where_it_cannot_overflow():
    args, where = ["x=f16[N] in -100..100", "y=f16[N] in -100..100", "form='own dtype'"], CALLS["pointwise"][1]
    assert formalera.verify(KERNELS.pointwise, reference=KERNELS.pointwise_reference, args=args, where=where)


def test_strict_allows_a_stable_kernel():
    assert verify("tanh", "f32", "plain", strict=True).result == "PASSED"


@pytest.mark.parametrize(
    ("name", "form", "inputs"), [("pointwise", "bf16", "ordinary"), ("tanh", "quotient", "extreme")]
)
def test_a_finding_says_whether_its_inputs_are_ordinary(name, form, inputs):
    assert [finding.inputs for finding in verify(name, "f32", form).findings] == [inputs]
