"""Kernels that are right only over the reals do not pass, and their honest twins do not fail."""

import tomllib
from pathlib import Path

import pytest

import formalera

FOLDER = Path(__file__).parents[1] / "cases" / "floats"
CASES = tomllib.loads((FOLDER / "labels.toml").read_text())
QUICK = ("absorb", "naive_spec", "one_pass", "small_input", "suffix_sum")


@pytest.mark.sweep(keep=lambda name: name.startswith(QUICK))
@pytest.mark.parametrize("name", CASES)
def test_verify(name):
    case, path = CASES[name], FOLDER / f"{name}.py"
    options = {key: case[key] for key in ("args", "where", "tolerance") if key in case}
    report = formalera.verify(f"{path}::run", reference=path, **options)
    right = "PROVED" if case["expect"] == "PASSED" else "FAILED"
    assert (report.level or report.result) == right, report.reason
