"""Kernels that crash or go wrong in real use fail, and their honest twins are proved: by `verify` and by the gate."""

import tomllib
from pathlib import Path

import pytest

import formalera

FOLDER = Path(__file__).parent / "cases"
CASES = tomllib.loads((FOLDER / "cases.toml").read_text())


def options(case):
    keys = ("args", "where", "mutates", "eval", "allow_tf32", "tolerance", "reals")
    return {key: case[key] for key in keys if key in case}


def expected(case):
    return ("PASSED", "PROVED") if case["expect"] == "PASSED" else ("FAILED", None)


@pytest.mark.sweep(one_in=2, keep=lambda name: CASES[name]["expect"] != "PASSED")
@pytest.mark.parametrize("name", CASES)
def test_verify(name):
    case, path = CASES[name], FOLDER / f"{name}.py"
    if "problem" in case:
        report = formalera.verify(path, reference=FOLDER / case["problem"], **options(case))
    else:
        report = formalera.verify(f"{path}::run", reference=path, **options(case))
    assert (report.result, report.level) == expected(case), report.reason


@pytest.mark.sweep(one_in=5, keep=lambda name: CASES[name]["expect"] != "PASSED")
@pytest.mark.parametrize("name", CASES)
def test_gate(name, gate):
    case, source = CASES[name], (FOLDER / f"{name}.py").read_text()
    entry = {} if "problem" in case else {"entry": "run"}
    outcome = gate.check(source, reference=source, **entry, **options(case))
    assert (outcome.result, outcome.level) == expected(case), outcome.feedback
