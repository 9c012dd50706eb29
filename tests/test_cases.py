"""`analyze` on the labelled cases: it finds each fault that needs no spec, and raises no false alarm."""

import tomllib
from pathlib import Path

import pytest

import formalera

CASES = {
    table.parent / f"{name}.py": case
    for table in sorted(Path(__file__).parent.glob("cases/*/cases.toml"))
    for name, case in tomllib.loads(table.read_text()).items()
}


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_analyze(path):
    case = CASES[path]
    result = formalera.analyze(f"{path}::run", args=case["args"], where=case["where"], no_cache=True)
    kinds = {finding.kind for finding in result.findings}
    assert kinds <= {case["expect"], *case.get("also", ())}
    if case["expect"] in ("UNSAFE", "RACE"):
        assert case["expect"] in kinds, result.reason
    elif not kinds:  # Honest, or wrong in a way that only the reference shows.
        assert result.level == "PROVED", result.reason
