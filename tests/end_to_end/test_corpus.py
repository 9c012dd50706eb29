"""Every kernel of the corpus gets the verdict that its label gives."""

from functools import cache
from pathlib import Path

import pytest
from corpus.labels import CASES
from corpus.tasks import TASKS

import formalera
from formalera import frontends
from formalera.engine.judge import judge
from formalera.frontends import BUILDS

load_module = cache(frontends.load_module)


def check(case, result, level, configs, reason, faults):
    """`faults` has the kind, file, line, minimal sizes and message of each."""
    expected = ("FAILED", None) if case.kinds else ("PASSED", "PROVED")
    assert (result, level) == expected, reason or faults
    assert configs == case.configs
    if not case.kinds:
        assert not faults
        return
    # One mistake may be several faults, as when a stray store is also a race. The labelled one must be there.
    labelled = [(file, line) for kind, file, line, sizes, _ in faults if kind in case.kinds and sizes == case.sizes]
    assert labelled, f"no {' or '.join(case.kinds)} at {case.sizes} in {faults}"
    if case.suspects:
        blamed = {line for file, line in labelled if file and Path(file).resolve() == case.path}
        assert blamed & case.suspects, f"blames {labelled}, not one of the lines {sorted(case.suspects)}"


@pytest.mark.parametrize("case", [case for case in CASES if case.task == "input_norm"], ids=str)
def test_input_norm(case):
    (result,) = formalera.verify(getattr(load_module(case.path), case.name), no_cache=True).results
    faults = [(f.kind, f.file, f.line, dict(f.sizes), f.message) for f in result.findings]
    check(case, result.result, result.level, tuple(result.configs), result.reason, faults)


@pytest.mark.parametrize("case", [case for case in CASES if case.task != "input_norm"], ids=str)
def test_operation(case):
    spec = TASKS[case.task].spec
    trace = frontends.trace(getattr(load_module(case.path), case.name), spec.signature)
    verdict = judge(trace, spec.signature, spec, BUILDS)
    faults = [
        (f.kind, f.location and f.location.file, f.location and f.location.line, dict(f.witnesses[0].sizes), f.message)
        for f in verdict.faults
    ]
    reason = verdict.reason and f"{verdict.location}: {verdict.reason}"
    check(case, verdict.result, verdict.level, (verdict.configs_passed, verdict.configs_total), reason, faults)


@pytest.mark.parametrize(
    ("name", "kind", "suspect"),
    [
        ("rollout_0412_rmsnorm", "COUNTEREXAMPLE", "x * tl.rsqrt(ms + eps) * w, mask=mask)"),
        ("rollout_0977_rmsnorm", "UNSAFE", "tl.load(X + row * stride_x + cols)"),
        ("rollout_1203_rmsnorm", "COUNTEREXAMPLE", "head|tl.store"),
    ],
)
def test_rollout(name, kind, suspect):
    path = Path(__file__).resolve().parents[2] / "kernels" / "rl_rollouts.py"
    report = formalera.verify(getattr(load_module(path), name), no_cache=True)
    assert report.result == "FAILED", report.reason
    finding = report.findings[0]
    assert (finding.kind, finding.sizes) == (kind, {"T": 1})
    line = path.read_text().splitlines()[finding.line - 1]
    assert any(text in line for text in suspect.split("|")), line
