import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import formalera
from formalera import frontends
from formalera.engine import judge as verifier
from formalera.engine.ir.verdict import Verdict
from formalera.runtime import cache

NODE = "Qwen/Qwen3.8-27B@1.0:layers[*].input_norm"


@pytest.fixture
def ops(write_kernels):
    return frontends.load_module(write_kernels("safe", "unsafe", "hangs").absolute())


@pytest.fixture
def proofs(monkeypatch):
    """Each call that reaches the engine."""
    calls, judge = [], verifier.judge
    monkeypatch.setattr(verifier, "judge", lambda *task, **how: calls.append(task) or judge(*task, **how))
    return calls


def test_the_public_names():
    classes = ["Access", "Finding", "Gate", "GateUnavailable", "Outcome", "Report", "Result", "UsageError"]
    assert dir(formalera) == [*classes, "analyze", "chains", "implements", "shapes", "verify"]
    assert all(getattr(formalera, name).__doc__ for name in formalera.__all__)


def test_marking_loads_nothing_else_and_changes_nothing():
    script = (
        "import sys, formalera; f = lambda x: x;"
        "assert formalera.implements('any')(formalera.shapes('x=f32[N]')(f)) is f;"
        "print(*sorted(m for m in sys.modules if m.startswith(('formalera', 'torch', 'triton', 'typer'))))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert loaded == [
        "formalera",
        *(f"formalera.{m}" for m in ("runtime", "runtime.errors", "targets", "targets.marks")),
    ]


@pytest.mark.parametrize("decorator", [formalera.implements, formalera.shapes])
def test_a_decorator_with_no_brackets_is_refused(decorator):
    with pytest.raises(formalera.UsageError, match=decorator.__name__):
        decorator(lambda x: x)


def test_a_function_is_checked_in_this_process(ops, monkeypatch):
    monkeypatch.setattr(os, "fork", pytest.fail)
    report = formalera.analyze(ops.safe, where="N >= 8")
    assert report and report.results[0]
    assert (report.kernel, report.result, report.level, report.domain) == ("safe", "PASSED", "PROVED", "8 <= N <= 4096")
    assert (report.configs.passed, report.configs.total, report.spec, report.reason) == (1, 1, None, None)


def test_a_report_of_several_results(ops, cli):
    report = formalera.analyze(ops.safe, "ops.py::unsafe")
    assert not report and (report.result, report.level) == ("FAILED", None)
    assert [(f.id, f.kind, f.sizes) for f in report.findings] == [("F-0001", "UNSAFE", {"N": 1})]
    with pytest.raises(AttributeError, match="2 results"):
        _ = report.domain
    ours, printed = json.loads(report.to_json())["results"][1], cli("analyze", "ops.py::unsafe", "--json").results[0]
    assert {**ours, "seconds": 0} == {**printed, "seconds": 0}


def test_a_timeout_applies_to_a_function_that_cannot_be_pickled(ops):
    report = formalera.analyze(lambda x: ops.hangs(x), args=["x=f32[4]"], timeout=0.1)
    assert report.result == "UNKNOWN" and "timed out" in report.reason


def test_marks_combine(ops):
    @formalera.implements(NODE)
    @formalera.shapes("masked=True", where="T <= 2")
    @formalera.shapes("masked=False", "block=8192", where="T <= 3")
    def norm(hidden, weight, *, masked, block=64):
        return ops.double(hidden, masked, block)

    results = formalera.analyze(norm).results
    assert [(r.spec, r.domain, r.result) for r in results] == [
        (NODE, "1 <= T <= 2", "PASSED"),
        (NODE, "1 <= T <= 3", "FAILED"),
    ]
    assert formalera.analyze(norm, args="masked=True")


def test_a_cached_verdict_is_used_only_for_the_same_question(ops, proofs, monkeypatch):
    def proved_again(**options):
        proofs.clear()
        formalera.analyze(ops.double, **{"args": "x=f32[N]", "where": "N <= 64", **options})
        return bool(proofs)

    assert proved_again() and not proved_again()
    assert proved_again(no_cache=True)
    assert proved_again(where="N <= 65")
    assert proved_again(mutates="x")
    assert proved_again(args=["x=f32[N]", "block=32"])
    monkeypatch.setattr(cache, "verifier_digest", lambda: "another release")
    assert proved_again()


def test_an_edited_kernel_is_proved_again(write_kernels):
    file = write_kernels("safe")
    assert formalera.analyze(file)
    file.write_text(file.read_text().replace("x * 2, mask=i < n", "x * 2, mask=i > n"))
    assert formalera.analyze(file).result == "FAILED"


def test_a_verdict_that_the_clock_cut_short_is_not_cached(ops, monkeypatch):
    monkeypatch.setattr(frontends, "trace", lambda *_, **how: ())
    monkeypatch.setattr(verifier, "judge", lambda *_, **how: time.sleep(0.3) or Verdict("UNKNOWN", reason="gave up"))
    assert formalera.analyze(ops.safe, timeout=0.2).result == "UNKNOWN"
    assert not any(path.is_file() for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("*"))


def test_an_unusable_store_is_a_warning(ops):
    Path(".formalera").touch()
    with pytest.warns(RuntimeWarning, match="cannot use .formalera"):
        assert formalera.analyze(ops.unsafe).findings[0].id is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs a spec"),
        ({"spec": 3}, "spec id"),
        ({"args": [1]}, "list of strings"),
        ({"timeout": "1"}, "positive number"),
        ({"targets": ["a.py"]}, "path of a targets file"),
    ],
)
def test_usage_errors(ops, options, cause):
    with pytest.raises(formalera.UsageError, match=cause):
        formalera.verify(ops.safe, **options)
