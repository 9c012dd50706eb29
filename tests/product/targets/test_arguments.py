"""Arguments that are no tensors and no literals: any float in a range, a dtype, a list of sizes, and choices."""

from pathlib import Path

import pytest
from warm_python import python

import formalera
from formalera.runtime.errors import UsageError
from formalera.targets.shapes import check_syntax, parse_signature

SOURCE = """
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(X, Y, N, eps, scale, NEGATE: tl.constexpr):
    j = tl.program_id(0) * N + tl.arange(0, 64)
    x = tl.load(X + j, mask=tl.arange(0, 64) < N, other=0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / N + eps) * scale
    tl.store(Y + j, -y if NEGATE else y, mask=tl.arange(0, 64) < N)

def run(x, shape, eps, scale, dtype, negate):
    assert eps > 0 and isinstance(shape, list)
    kernel[(len(x),)](x, y := torch.empty_like(x, dtype=dtype), shape[0], eps, scale * 2, negate)
    return y
"""
REFERENCE = """
import torch

def reference(x, shape, eps, scale, dtype, negate):
    assert eps > 0
    y = torch.nn.functional.rms_norm(x.float(), shape, eps=eps) * (scale * 2)
    return (-y if negate else y).to(dtype)
"""
COMMON = ["shape=[N]", "eps=float in 1e-6..1e-3", "scale=float in -4..4"]
ONE = ["x=f32[M,N]", *COMMON, "dtype=torch.float32", "negate=False"]
WHERE = "M <= 4096 and 2 <= N <= 64"
SLIPS = [("/ N + eps", "/ N + 1e-6"), ("scale * 2", "abs(scale) * 2")]


def verify(source, args=ONE, **options):
    Path("ops.py").write_text(source + REFERENCE)
    return formalera.verify("ops.py::run", reference="ops.py", args=args, where=[WHERE], **options)


def test_a_proof_covers_every_float_in_the_range():
    report = verify(SOURCE)
    assert report.level == "PROVED", report.reason or report.findings


@pytest.mark.parametrize("slip", SLIPS)
def test_a_kernel_that_is_right_for_some_floats_fails(slip):
    assert verify(SOURCE.replace(*slip)).result == "FAILED"


def test_a_script_passes_the_arguments_as_they_were(cli):
    verify(SOURCE.replace(*SLIPS[1]))
    args = [word for arg in ONE for word in ("--arg", arg)]
    assert cli("verify", "ops.py::run", "--reference", "ops.py", *args, "--where", WHERE, "--json").status == 1
    assert cli("explain", "F-0001", "--repro", "repro.py").status == 0
    assert python("repro.py").returncode == 1
    Path("ops.py").write_text(SOURCE + REFERENCE)
    assert python("repro.py").returncode == 0


def test_each_choice_has_a_result_and_equal_choices_of_dtypes_go_together():
    args = ["x=f32|bf16[M,N]", *COMMON, "dtype=torch.float32 | torch.bfloat16", "negate=False|True"]
    report = verify(SOURCE.replace("-y if NEGATE", "y if NEGATE"), args, reals=True)
    assert [(result.domain.partition(", ")[2].partition(";")[0], result.result) for result in report.results] == [
        ("x=f32, negate=False", "PASSED"),
        ("x=f32, negate=True", "FAILED"),
        ("x=bf16, negate=False", "PASSED"),
        ("x=bf16, negate=True", "FAILED"),
    ]


def test_the_gate_takes_one_call(gate):
    task = {"reference": REFERENCE, "args": ONE, "where": [WHERE]}
    assert (outcome := gate.check(SOURCE, **task)).passed, outcome.feedback
    assert not gate.check(SOURCE.replace(*SLIPS[0]), **task).passed
    with pytest.raises(UsageError, match="a task is one call"):
        gate.check(SOURCE, **task | {"args": [*ONE[:-1], "negate=False|True"]})


def test_a_bar_in_a_string_is_text():
    check_syntax(["mode='a|b'", "mode='a|b' | None"], [])
    assert parse_signature(["mode='a|b'"]).parameters[0].value == "a|b"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["a=f16|f17[N]"], "unknown dtype 'f17'"),
        (["a=torch.nothing"], "unknown dtype"),
        (["a=float"], "float in 0..1"),
        (["a=float in 1..0"], "the range is empty"),
        (["a=float in 0..inf"], "finite ends"),
        (["a=[M, 2]"], "M is neither"),
        ([f"a{n}=True|False" for n in range(9)], "make 512 calls"),
    ],
)
def test_a_slip_is_named(args, cause):
    with pytest.raises(UsageError, match=cause):
        formalera.analyze(lambda **values: None, args=args)
