"""Each phase has a budget of work. Running out names the phase and the line, and no clock or cache plays a part."""

import math

import pytest
import z3
from test_judge import SIGNATURE, halve_kernel, halving, judged

from formalera import frontends
from formalera.domains.core import budget
from formalera.domains.core.budget import OutOfWork, WorkPhase, after_steps, check_deadline, in_phase, metered, spend
from formalera.domains.core.limits import LIMITS
from formalera.domains.normal.equality import residue
from formalera.engine.judge import judge


@pytest.fixture
def limits(monkeypatch):
    def set_limits(**values):
        for name, value in {"cached_steps": -1, **values}.items():
            monkeypatch.setitem(vars(LIMITS), name, value)

    return set_limits


@pytest.mark.parametrize("phase", [WorkPhase.TRACING, WorkPhase.SAFETY, WorkPhase.EQUALITY, WorkPhase.FLOATS])
def test_a_proof_that_runs_out_names_its_phase_and_its_line(phase, limits):
    steps = 12 if phase is WorkPhase.TRACING else 3
    limits(**{phase.value[1]: steps})
    verdict = judged()
    assert verdict.result == "UNKNOWN"
    assert verdict.reason == f"{phase.activity} ran out of work (limit `{phase.value[1]}` = {steps})"
    assert verdict.location.file == halve_kernel.fn.__code__.co_filename


def test_a_fault_stands_if_the_work_runs_out_in_a_later_region(limits):
    trace = frontends.trace(lambda x: halving("out-of-bounds" if len(x) < 8 else "")(x), SIGNATURE)
    for steps in range(0, 200, 8):
        limits(safety_steps=steps)
        if (verdict := judge(trace, SIGNATURE, None)).faults:
            break
    assert (verdict.result, verdict.undecided[0]) == ("FAILED", WorkPhase.SAFETY.ran_out)


@pytest.mark.parametrize("limit", ["equality_steps", "explaining_steps"])
def test_a_fault_is_found_and_kept_whatever_else_runs_out(limit, limits):
    limits(**{limit: 0})
    assert [fault.code for fault in judged("wrong-value").faults] == ["wrong-value"]


def test_the_search_takes_nothing_from_the_proof(limits):
    limits(search_steps=0)
    assert judged().result == "PASSED"
    verdict = judged("out-of-bounds")
    assert verdict.result == "UNKNOWN" and verdict.reason.endswith(WorkPhase.SEARCH.ran_out)


def test_full_caches_decide_nothing_that_empty_ones_would_not(limits):
    def outcomes(steps):
        limits()
        judged()
        limits(equality_steps=steps, cached_steps=1 << 30)
        warm = judged().result
        limits(equality_steps=steps)
        cold = judged().result
        limits(equality_steps=1 << 20)
        return warm, cold

    assert {*map(outcomes, (4, 8, 16, 1000))} == {("UNKNOWN", "UNKNOWN"), ("PASSED", "PASSED")}


def test_a_task_far_from_its_limits_keeps_the_caches(monkeypatch):
    monkeypatch.setattr(budget, "_in_caches", 100)
    runs = []
    metered(lambda: runs.append(check_deadline(10)), lambda _: True)
    assert (len(runs), budget._in_caches) == (1, 110)


def test_a_phase_that_has_run_out_stays_so(limits):
    def task():
        for _ in range(2):
            with pytest.raises(OutOfWork), in_phase(WorkPhase.SEARCH):
                check_deadline(2)
        check_deadline()

    limits(search_steps=1)
    metered(task, lambda _: False)


def test_a_slow_block_is_interrupted_once_and_goes_on():
    calls = []
    with after_steps(2, lambda: calls.append(spend(100)) or math.inf):
        for step in range(5):
            check_deadline()
            assert len(calls) == (step >= 2)


def test_z3_is_interrupted_by_cpu_time(monkeypatch, limits):
    limits(z3_cpu_seconds=0)
    monkeypatch.setattr(residue, "_POLL", 0.001)
    solver = z3.Solver(ctx=(context := z3.Context()))
    holes = [z3.Int(f"hole{n}", context) for n in range(30)]
    solver.add(z3.Distinct(holes), *(z3.And(hole >= 1, hole < len(holes)) for hole in holes))
    with residue._interrupted_when_slow(context):
        assert solver.check() == z3.unknown
