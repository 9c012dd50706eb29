"""Whatever goes wrong with one target, it is not PASSED, and the others finish."""

import os
import time
from pathlib import Path

import pytest

from formalera.api.tasks import InternalError
from formalera.domains.core.budget import check_deadline
from formalera.domains.core.primitives import Location
from formalera.engine import judge
from formalera.engine.ir.verdict import Verdict
from formalera.runtime.cache import user_folder
from formalera.runtime.pool import Lost, Pool, Task
from formalera.runtime.workers import Fork


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_dying_worker_costs_only_its_own_target(cli, write_kernels, jobs):
    names = ["crashes", "safe_a", "quits", "exits", "safe_b"]
    results = cli("analyze", write_kernels(*names), "--json", "--jobs", jobs).results
    assert [result["kernel"] for result in results] == names
    crashes, first, quits, exits, second = results
    assert first["result"] == second["result"] == "PASSED"
    assert crashes["result"] == quits["result"] == "UNKNOWN" and exits["result"] != "PASSED"
    assert "signal 9" in crashes["reason"] and "status 0" in quits["reason"]


def test_a_hung_worker_is_killed_and_replaced():
    def gone(pid):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)

    with Pool(Fork("state"), 1) as pool:
        before, lost, after = pool.map(
            [Task(pid_after, (0,), None), Task(pid_after, (3600,), 0.01), Task(pid_after, (0,), None)]
        )
        assert isinstance(lost, Lost) and lost.death is None
        gone(before)
    gone(after)


def pid_after(state, seconds):
    time.sleep(seconds)
    return os.getpid()


def test_a_hang_in_the_function_or_its_import_is_unknown(cli, write_kernels):
    Path("slow.py").write_text("import time\ntime.sleep(3600)")
    run = cli("analyze", "slow.py", write_kernels("hangs"), "--timeout", 0.2, "--jobs", 2, "--json")
    assert run.status == 3
    assert [result["reason"].partition(";")[0] for result in run.results] == ["timed out after 0.2 s"] * 2


def test_the_engine_sees_the_deadline(cli, write_kernels, monkeypatch):
    def spin(*task, **how):
        try:
            while True:
                check_deadline()
                time.sleep(0.01)
        finally:
            Path("unwound").touch()

    monkeypatch.setattr(judge, "judge", spin)
    monkeypatch.setattr("formalera.frontends.trace", lambda *_, **how: ())
    run = cli("analyze", write_kernels("safe"), "--timeout", 2, "--json")
    assert "timed out" in run.results[0]["reason"]
    assert Path("unwound").exists()
    assert not any(user_folder().iterdir())


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\nimport absent_library", "broken.py:2: importing broken.py raised ModuleNotFoundError"),
        ("\n\ndef f(:", "broken.py:3: importing broken.py raised SyntaxError"),
        ("import sys\nsys.exit(0)", "broken.py:2: importing broken.py raised SystemExit"),
        ("import json\njson.loads('')", "broken.py:2: importing broken.py raised JSONDecodeError"),
    ],
    ids=range(4),
)
def test_an_import_that_raises_is_unknown_with_its_line(cli, write_kernels, source, cause):
    Path("broken.py").write_text(source)
    run = cli("analyze", "broken.py", write_kernels("safe"))
    assert run.status == 3
    assert cause in run.out and "1 passed · 0 failed · 1 unknown" in run.out


def test_a_target_that_changes_directory_moves_nothing_else(cli, write_kernels):
    Path("elsewhere").mkdir()
    run = cli("analyze", write_kernels("unsafe", top="import os; os.chdir('elsewhere')\n"), "--json")
    assert run.results[0]["findings"][0]["file"] == "ops.py"
    assert not any(Path("elsewhere").iterdir())


def test_an_internal_error_is_unknown_and_not_cached(cli, write_kernels, monkeypatch):
    file = write_kernels("safe")
    with monkeypatch.context() as patch:
        patch.setattr(judge, "judge", lambda *task, **how: 1 / 0)
        with pytest.raises(InternalError, match="ZeroDivisionError"):
            cli("analyze", file)
        patch.delenv("FORMALERA_DEBUG")
        run = cli("analyze", file)
    assert (run.status, run.err) == (3, "")
    assert "internal error: ZeroDivisionError" in run.out
    assert cli("analyze", file).status == 0


def test_the_table_is_followed_by_reasons_and_assumptions(cli, write_kernels, monkeypatch):
    where = Location(str(Path("ops.py").absolute()), 12, "y = tl.sort(x[None])")
    verdict = Verdict("UNKNOWN", reason="tl.sort is not modelled", location=where, assumptions=("no aliasing",))
    monkeypatch.setattr(judge, "judge", lambda *task, **how: verdict)
    assert cli("analyze", write_kernels("safe")).out.splitlines()[4:8] == [
        "safe  for 1 <= N <= 4096",
        "  ops.py:12: tl.sort is not modelled",
        "      y = tl.sort(x[None])",
        "  assumption: no aliasing",
    ]


def test_namesakes_in_different_folders_are_kept_apart(cli, write_kernels):
    late = "\n@vector\ndef late(x):\n    import setting\n    return double(x, setting.MASKED)\n"
    for folder, masked in ("a", False), ("b", True), (".", False):
        file = write_kernels(file=f"{folder}/ops.py", top="import setting\n")
        file.write_text(file.read_text() + late)
        Path(folder, "setting.py").write_text(f"MASKED = {masked}")
    results = cli("analyze", "a/ops.py", "b/ops.py", "ops::late", "--jobs", 1, "--json").results
    assert [result["result"] for result in results] == ["FAILED", "PASSED", "FAILED"]
