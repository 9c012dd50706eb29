import json
from pathlib import Path

import pytest

import formalera

BASELINE = ("--baseline", "accepted.json")


def accepted():
    return [entry["kernel"] for entry in json.loads(Path("accepted.json").read_text())["accepted"]]


def test_an_accepted_finding_stops_failing_the_run_and_a_new_one_fails_it(cli, write_kernels):
    assert cli("analyze", write_kernels("unsafe_old", "safe"), *BASELINE, "--update-baseline").status == 0

    shifted = write_kernels("unsafe_old", "safe", top="\n\n\n")
    run = cli("analyze", shifted, *BASELINE)
    assert run.status == 0
    assert run.out.splitlines()[2].split()[:4] == ["unsafe_old", "0/1", "ACCEPTED", "F-0001"]
    assert run.out.endswith("1 passed · 0 failed · 0 unknown · 1 accepted\n")
    report = formalera.analyze(shifted, baseline="accepted.json")
    assert report and (report.result, report.level, report.findings[0].accepted) == ("ACCEPTED", None, True)

    run = cli("analyze", write_kernels("unsafe_old", "unsafe_new"), *BASELINE, "--json")
    assert run.status == 1 and [result["result"] for result in run.results] == ["ACCEPTED", "FAILED"]


def test_a_new_finding_in_an_accepted_function_fails(cli, write_kernels):
    file = write_kernels("unsafe")
    cli("analyze", file, *BASELINE, "--update-baseline")
    file.write_text(file.read_text().replace("x * 2, mask=i < n", "x * 2"))
    run = cli("analyze", file, *BASELINE, "--json")
    assert run.status == 1 and [finding["accepted"] for finding in run.results[0]["findings"]] == [True, False]


def test_accepting_a_fault_does_not_hide_what_is_undecided(cli, faults):
    run = cli("analyze", *faults("faulty_and_half_traced"), *BASELINE, "--update-baseline", "--json")
    (result,) = run.results
    assert (run.status, result["result"]) == (3, "UNKNOWN")
    assert result["reason"].startswith("faults.py:") and result["findings"][0]["accepted"]


def test_an_update_drops_what_is_fixed_and_keeps_what_it_did_not_check(cli, write_kernels):
    file = write_kernels("unsafe_a", "unsafe_b")
    cli("analyze", file, *BASELINE, "--update-baseline")
    assert accepted() == ["unsafe_a", "unsafe_b"]
    cli("analyze", "ops.py::unsafe_a", "--where", "N % 64 == 0", *BASELINE, "--update-baseline")
    assert accepted() == ["unsafe_b"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("import torch", "not valid JSON"),
        ("[]", "needs the keys"),
        ('{"formalera_baseline": 2}', "version 2"),
        ('{"formalera_baseline": 1, "accepted": [{"source": 1}]}', "entry 1 needs a string `source`"),
    ],
)
def test_a_file_that_is_no_baseline_is_refused_and_kept(cli, write_kernels, content, cause):
    Path("accepted.json").write_text(content)
    run = cli("analyze", write_kernels("safe"), *BASELINE, "--update-baseline")
    assert run.status == 2 and cause in run.err
    assert Path("accepted.json").read_text() == content


def test_a_baseline_must_be_named_and_exist(cli, write_kernels):
    assert "there is no baseline" in cli("analyze", write_kernels("safe"), *BASELINE).err
    assert "needs --baseline" in cli("analyze", "ops.py", "--update-baseline").err


OVERFLOWS = """
import torch, triton, triton.language as tl, formalera

@triton.jit
def copy(X, Y, N, B: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, B)
    x = tl.load(X + row * N + columns, mask=columns < N)
    tl.store(Y + row * N + columns, x, mask=columns < N)

@formalera.shapes("x=f32[T,N]", where=["T <= 2**22", "2 <= N <= 1024"])
def rows(x):
    y = torch.empty_like(x)
    copy[(len(x),)](x, y, x.shape[1], 1024)
    return y
"""


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [("", "", None), ("Y + row * N", "Y + row // 2 * N", "RACE"), ("(len(x),)", "(len(x) - 1,)", "COUNTEREXAMPLE")],
)
def test_an_accepted_overflow_hides_no_later_check(cli, old, new, kind):
    Path("rows.py").write_text(OVERFLOWS)
    assert cli("analyze", "rows.py", *BASELINE, "--update-baseline").status == 0
    Path("rows.py").write_text(OVERFLOWS.replace(old, new))
    run = cli("analyze", "rows.py", *BASELINE, "--json")
    fresh = [finding["kind"] for finding in run.results[0]["findings"] if not finding["accepted"]]
    assert (run.status == 1 and kind in fresh) if kind else (run.status, fresh) == (0, [])
