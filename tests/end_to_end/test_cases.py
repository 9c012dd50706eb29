"""The labelled cases get their verdicts: from `analyze`, from `verify`, and after rewrites that keep their meaning."""

import tomllib
from pathlib import Path

import pytest
from rewrites import REWRITES, rewritten

import formalera
from formalera import frontends

CASES = {
    table.parent / f"{name}.py": case
    for table in sorted(Path(__file__).parents[1].glob("cases/*/cases.toml"))
    for name, case in tomllib.loads(table.read_text()).items()
}
HONEST = [path for path, case in CASES.items() if case["expect"] == "PASSED"]
NOT_YET_PROVED = set()  # These may be UNKNOWN. None may fail.
LOST_BY_REWRITING = set()  # Likewise, as (case, rewrite).


def verify(path, case):
    """In this process, which keeps what torch loads on first use."""
    module = frontends.load_module(path)
    options = {key: case[key] for key in ("args", "where", "allow_tf32", "tolerance", "reals") if key in case}
    return formalera.verify(module.run, reference=module.reference, **options)


@pytest.mark.sweep(one_in=8, keep=lambda path: CASES[path]["expect"] in ("UNSAFE", "RACE"))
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


@pytest.mark.sweep(one_in=3, keep=lambda path: path not in HONEST)
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_verify(path):
    case = CASES[path]
    result = verify(path, case)
    kinds = {finding.kind for finding in result.findings}
    if case["expect"] != "PASSED":
        assert result.result == "FAILED", result.reason
        assert kinds <= {case["expect"], *case.get("also", ())}
    else:
        assert not kinds
        assert result.level == "PROVED" or path.stem in NOT_YET_PROVED, result.reason


def rewritings():
    """The rewrites take turns, so that each honest case gets one that changes it."""
    for number, path in enumerate(HONEST):
        turns = (REWRITES[(number + k) % len(REWRITES)] for k in range(len(REWRITES)))
        sources = ((rewrite.__name__, rewritten(path.read_text(), CASES[path], rewrite)) for rewrite in turns)
        name, source = next((name, source) for name, source in sources if source)
        yield pytest.param(path, name, source, id=f"{path.stem}-{name}")


REWRITINGS = [*rewritings()]
ONE_OF_EACH = {rewrite: path for path, rewrite, _ in (rewriting.values for rewriting in REWRITINGS)}


@pytest.mark.sweep(one_in=10, keep=lambda path, rewrite: ONE_OF_EACH[rewrite] == path)
@pytest.mark.parametrize(("path", "rewrite", "source"), REWRITINGS)
def test_a_rewrite_keeps_the_verdict(path, rewrite, source, tmp_path):
    (tmp_path / path.name).write_text(source)
    result = verify(tmp_path / path.name, CASES[path])
    assert not result.findings
    excused = path.stem in NOT_YET_PROVED or (path.stem, rewrite) in LOST_BY_REWRITING
    assert result.level == "PROVED" or excused, result.reason
