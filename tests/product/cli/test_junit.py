"""What fails a run of `pytest --formalera` is in its JUnit file."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from warm_python import python

SUITE = """
import pytest, torch, triton, triton.language as tl

@triton.jit
def copy(x, y, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i), mask=(i < 8) & (i >= 0))

@triton.jit
def opaque(x):
    tl.store(x + tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, False, 1), 0)

@pytest.mark.parametrize("turn", range(4))
def test_strays(turn):
    copy[(1,)](torch.ones(7, device="cuda"), torch.ones(8, device="cuda"), 8)

def test_fits():
    copy[(1,)](torch.ones(8, device="cuda"), torch.ones(8, device="cuda"), 8)

def test_is_undecided():
    x = torch.ones(8, device="cuda", dtype=torch.int32)
    opaque[(1,)](x)
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_a_finding_is_a_failure_and_an_undecided_launch_is_skipped(workers):
    if workers:
        pytest.importorskip("xdist")
    Path("test_theirs.py").write_text(SUITE)
    command = ["-m", "pytest", "--disable-plugin-autoload", "-p", "formalera.cli.pytest_plugin", "--formalera"]
    command += ["-p", "xdist.plugin", "-n", str(workers)] if workers else []
    run = python(*command, "--junitxml=out.xml")
    assert run.returncode == 1 and "1 passed · 1 failed · 1 unknown" in run.stdout, run.stdout + run.stderr
    (suite,) = ElementTree.parse("out.xml").getroot()
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["8", "1", "0", "1"]
    (failure,) = suite.iter("failure")
    assert all(text in failure.text for text in ("out-of-bounds read of x", "test_theirs.py:7", "(i < 8) &"))
    assert "UNKNOWN" in suite.find("*/skipped").get("message")
