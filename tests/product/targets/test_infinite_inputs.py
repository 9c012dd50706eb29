"""A range with an infinite end, and an infinity that a kernel loses, from the command line to a script and the gate."""

import json
from pathlib import Path

import pytest
from warm_python import python

SOURCE = """
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(X, Y, n):
    i = tl.arange(0, 8)
    x = tl.load(X + i, mask=i < n)
    tl.store(Y + i, {}, mask=i < n)

def run(x):
    y = torch.empty_like(x)
    kernel[(1,)](x, y, x.numel())
    return y
"""
REFERENCE = "def reference(x): return x * 2\n"
RIGHT, NAN, FINITE = map(SOURCE.format, ("x + x", "x * 2 + x * 0", "tl.where(x == float('-inf'), 0.0, x * 2)"))
ARG, WHERE = "x=f32[N] in -inf..0", "N <= 8"


@pytest.mark.sweep(keep=lambda wrong: wrong is FINITE)
@pytest.mark.parametrize("wrong", [NAN, FINITE], ids=["nan", "finite"])
def test_a_script_shows_the_fault_and_then_its_repair(cli, wrong):
    Path("ops.py").write_text(wrong + REFERENCE)
    run = cli("verify", "ops.py::run", "--reference", "ops.py", "--arg", ARG, "--where", WHERE, "--json")
    assert run.status == 1
    json.loads(run.out, parse_constant=pytest.fail)
    assert "spec -inf" in cli("explain", "F-0001", "--repro", "repro.py").out
    assert python("repro.py").returncode == 1
    Path("ops.py").write_text(RIGHT + REFERENCE)
    assert python("repro.py").returncode == 0


def test_the_gate_takes_the_range(gate):
    task = {"reference": REFERENCE, "args": [ARG], "where": [WHERE]}
    assert gate.check(RIGHT, **task).passed
    assert "spec -inf" in gate.check(NAN, **task).feedback
