"""Under `pytest --formalera`, a test's comparisons are proved, refuted, or reported as neither."""

import re
from pathlib import Path

import pytest
from warm_python import python

TESTS = Path(__file__).with_name("authors_tests.py").read_text()
STATUSES = {"proved": "PASSED", "refuted": "FAILED", "unproved": "SKIPPED", "ordinary": "PASSED", "failing": "XFAIL"}


def run(*flags):
    Path("test_theirs.py").write_text(TESTS)
    plugin = "--disable-plugin-autoload", "-p", "formalera.cli.pytest_plugin", "--formalera"
    return python("-m", "pytest", *plugin, *flags)


def test_each_test_gets_the_outcome_in_its_name():
    done = run("-v")
    found = dict(re.findall(r"^test_theirs.py::test_(\w+) ([A-Z]+)", done.stdout, re.MULTILINE))
    assert found == {name: STATUSES[name.partition("_")[0]] for name in re.findall(r"def test_(\w+)", TESTS)}
    proved, refuted, unproved = (TESTS.count(f"def test_{kind}_") for kind in ("proved", "refuted", "unproved"))
    unproved += TESTS.count("def test_failing_")
    assert f"tests: {proved} proved · {refuted} refuted · {unproved} not proved" in done.stdout
    assert done.returncode == 1 and "kernel 40, spec" in done.stdout


@pytest.mark.parametrize("workers", [0, 2])
def test_the_summary_groups_its_reasons(workers):
    if workers:
        pytest.importorskip("xdist")
    done = run("-k", "cancels or beside or plainly", *(["-p", "xdist.plugin", "-n", "2"] if workers else []))
    section = done.stdout.partition("= formalera =")[2]
    assert done.returncode == 0 and "tests: 1 proved · 0 refuted · 2 not proved" in section, done.stdout
    assert re.search(r"^ +2  not proved: no kernel takes part in it$", section, re.MULTILINE)
    assert len(section.splitlines()) <= 8
