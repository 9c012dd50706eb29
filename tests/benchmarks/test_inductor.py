"""Code that TorchInductor generates is proved against its source, and a slip in that code is found."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import formalera

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "inductor"
PROGRAMS = ("bias_relu", "transpose", "row_max", "short_cumsum")

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="the benchmark patches this release's Inductor")


@pytest.mark.sweep(keep=lambda programs: len(programs) == 1)
@pytest.mark.parametrize("programs", [("row_max",), PROGRAMS], ids=" ".join)
def test_generated_code_is_proved_and_a_slip_in_it_is_found(tmp_path, monkeypatch, programs):
    command = [sys.executable, BENCHMARK / "run.py", "--folder", tmp_path, "--jobs", "1", *programs]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stdout
    assert dict(line.split()[:2] for line in printed.splitlines()[: len(programs)]) == dict.fromkeys(programs, "PROVED")

    monkeypatch.chdir(tmp_path)
    module = tmp_path / "compiled_row_max.py"
    module.write_text(module.read_text().replace('float("-inf")', "0.0"))
    report = formalera.verify(
        f"{module}::run", reference=f"{BENCHMARK / 'folds.py'}::row_max", args=["x=f32[M,N]"], where=["M<=9", "N<=9"]
    )
    assert [finding.kind for finding in report.results[0].findings] == ["COUNTEREXAMPLE"]
