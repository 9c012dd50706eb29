"""Backward passes, devices and scripts, from the command line to the verdict."""

import subprocess
import sys
from pathlib import Path

import pytest

import formalera

SCRIPT = """\
import sys

import torch
import triton
import triton.language as tl


@triton.jit
def copy(X, Y, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + i, tl.load(X + i), mask=i < n)


x = torch.randn(int(sys.argv[2]), device="cuda")
print("launching")
copy[(triton.cdiv(len(x), 64),)](x, torch.empty_like(x), len(x))
"""


def outcomes(report):
    return [result.result for result in report.results]


@pytest.mark.usefixtures("backward_in_workers")
def test_backward(cli, faults):
    assert cli("analyze", *faults("bad_gradient")).status == 0
    assert cli("analyze", *faults("bad_gradient"), "--backward").status == 1
    assert formalera.analyze(*faults("bad_gradient"), backward=True).findings[0].kind == "UNSAFE"


def test_a_backward_pass_that_torch_refuses_in_a_worker_is_no_fault(faults):
    program = f"""
import torch, formalera
torch.utils.backend_registration._setup_privateuseone_for_python_backend()  # A device, as a GPU would be.
torch.ones(1, requires_grad=True).sum().backward()
(result,) = formalera.analyze({faults("bad_gradient")[0]!r}, backward=True).results
print(result.result, result.reason)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.startswith("UNKNOWN") and "use the command line" in printed


def test_device(cli, faults):
    assert cli("analyze", *faults("one_program_per_sm")).status == 1
    assert cli("analyze", *faults("one_program_per_sm"), "--device", "a100").status == 0
    assert "A100" in " ".join(formalera.analyze(*faults("one_program_per_sm"), device="a100").assumptions)


def test_a_script_with_no_annotation(cli):
    Path("train.py").write_text(SCRIPT)
    run = cli("analyze", "--script", "train.py", "--script-arg", "--size", "--script-arg", "100", "--json")
    (finding,) = run.results[0]["findings"]
    assert (run.status, finding["kind"], finding["file"], finding["line"]) == (1, "UNSAFE", "train.py", 11)
    assert "shows its findings itself" in cli("explain", finding["id"], "--repro", "repro.py").err
    assert formalera.analyze(script="train.py", script_args=["--size", "128"]).result == "PASSED"
    assert "IndexError" in formalera.analyze(script="train.py").reason


@pytest.mark.usefixtures("backward_in_workers")
def test_the_keys_of_a_targets_file(faults):
    faults()
    Path("train.py").write_text(SCRIPT)
    Path("formalera.toml").write_text(
        '[a]\ntarget = "faults.py::one_program_per_sm"\ndevice = "a100"\n'
        '[b]\ntarget = "faults.py::one_program_per_sm"\n'
        '[c]\ntarget = "faults.py::bad_gradient"\nbackward = true\n'
        '[d]\nscript = "train.py"\nscript_args = ["--size", "128"]\n'
    )
    assert outcomes(formalera.analyze(jobs=1)) == ["PASSED", "FAILED", "FAILED", "PASSED"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["analyze", "ops.py", "--device", "h1000"], "the devices are h100"),
        (["analyze", "--script", "absent.py"], "no script absent.py"),
        (["analyze", "--script", "ops.py", "--where", "N < 4"], "makes its own calls"),
        (["analyze", "ops.py", "--script-arg", "1"], "needs --script"),
        (["analyze", "ops.py", "--reference", "ops.py"], "for verify"),
        (["verify", "--script", "ops.py"], "for analyze"),
    ],
)
def test_usage_errors(cli, write_kernels, words, cause):
    write_kernels("safe")
    run = cli(*words)
    assert run.status == 2 and cause in run.err
