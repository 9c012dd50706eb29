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


def without_anchors(file):
    """As release 0.1 wrote it."""
    document = json.loads(Path(file).read_text())
    for entry in document["accepted"]:
        del entry["relative_to"]
    Path(file).write_text(json.dumps(document))


def entries(file):
    return [(entry["source"], entry["spec"]) for entry in json.loads(Path(file).read_text())["accepted"]]


@pytest.mark.parametrize(("file", "old"), [("accepted.json", False), ("ci/accepted.json", True)])
def test_a_baseline_matches_from_any_folder_and_in_another_checkout(cli, write_kernels, monkeypatch, file, old):
    write_kernels("unsafe", file="one/ops/ops.py")
    Path("one/ci").mkdir()
    Path("one/ops/plain.py").write_text("def twice(x): return x + x")
    Path("one/ops/t.toml").write_text('[table]\ntarget = "ops.py"\nreference = "plain.py::twice"')

    def check(root, *words):
        given = f"{root}ops", "--reference", f"{root}ops/plain.py::twice", "--baseline", root + file, "--jobs", 1
        table = "--targets", f"{root}ops/t.toml", "--baseline", root + file, "--jobs", 1
        return cli("verify", *given, *words).status, cli("verify", *table, *words).status

    monkeypatch.chdir("one")
    assert check("", "--update-baseline") == (0, 0)
    written = Path(file).read_text()
    if old:
        without_anchors(file)
        typed = Path(file).read_text().replace("../", "").replace("ops/plain.py", "plain.py", 1)
        Path(file).write_text(typed)
    monkeypatch.chdir(Path.cwd().rename("../two").resolve())
    assert check("") == (0, 0)
    monkeypatch.chdir("ops")
    assert check("../") == check("../", "--update-baseline") == (0, 0)
    assert Path("..", file).read_text() == written


@pytest.mark.parametrize("old", [False, True])
def test_an_update_from_a_subfolder_keeps_the_entries_of_a_namesake(cli, write_kernels, monkeypatch, old):
    cli("analyze", write_kernels("unsafe"), *BASELINE, "--update-baseline")
    if old:
        without_anchors("accepted.json")
    write_kernels("unsafe", file="sub/ops.py")
    monkeypatch.chdir("sub")
    # An old entry may have been written from here, and matches as it did.
    assert cli("analyze", "ops.py", "--baseline", "../accepted.json").status == (0 if old else 1)
    assert cli("analyze", "ops.py", "--baseline", "../accepted.json", "--update-baseline").status == 0
    monkeypatch.chdir("..")
    assert entries("accepted.json") == [("ops.py", ""), ("sub/ops.py", "")]
    assert cli("analyze", ".", *BASELINE, "--jobs", 1).status == 0


def test_a_copy_of_the_baseline_elsewhere_matches(cli, write_kernels, tmp_path_factory):
    cli("analyze", write_kernels("unsafe"), "ops::unsafe", *BASELINE, "--update-baseline", "--jobs", 1)
    assert entries("accepted.json") == [("ops", ""), ("ops.py", "")]
    copy = Path("accepted.json").rename(tmp_path_factory.mktemp("elsewhere") / "b.json")
    assert cli("analyze", "ops.py", "ops::unsafe", "--baseline", copy, "--jobs", 1).status == 0


def test_an_update_keeps_what_the_user_added(cli, write_kernels):
    cli("analyze", write_kernels("unsafe_a", "unsafe_b"), *BASELINE, "--update-baseline")
    document = json.loads(Path("accepted.json").read_text()) | {"owner": "kernels"}
    for entry in document["accepted"]:
        entry["why"] = f"the callers of {entry['kernel']} pad"
    Path("accepted.json").write_text(json.dumps(document))
    cli("analyze", "ops.py::unsafe_a", *BASELINE, "--update-baseline")
    assert json.loads(Path("accepted.json").read_text()) == document


@pytest.fixture
def accepting(cli):
    return lambda *given: cli(*given, *BASELINE, "--update-baseline", "--json").results[0]


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_an_accepted_result_lists_its_assumptions_and_strict_refuses_it(cli, accepting, write_kernels):
    file, listed = write_kernels("unsafe"), "the plug-in `flat` is trusted"
    Path("flat.py").write_text("from formalera.extend import Domain\nD = Domain('flat', 1, 0, int.__le__, max, max)")
    trusting = ("analyze", file, "--domain", "flat.py", "--trust", "flat")
    assert cli(*trusting, "--json").results[0]["assumptions"] == []
    result = accepting(*trusting)
    assert (result["result"], result["assumptions"]) == ("ACCEPTED", [listed])
    result = accepting(*trusting, "--strict")
    assert (result["result"], result["assumptions"]) == ("UNKNOWN", [listed]) and listed in result["reason"]
    assert accepting("analyze", file, "--strict")["result"] == "ACCEPTED"


@pytest.mark.parametrize("pinned_by", ["host", "reference"])
def test_accepting_a_fault_does_not_hide_the_sizes_that_were_left_out(accepting, write_kernels, pinned_by):
    file = write_kernels("unsafe", top="def reference(x):\n    return x * 2 + 0 * sum(x.unbind())\n")
    given = ("verify", f"{file}::unsafe", "--reference", f"{file}::reference", "--where", "N <= 200")
    if pinned_by == "host":
        edit(file, "return double(x, m", "{}.get(str(len(x))); return double(x, m")
        given = ("analyze", file, "--where", "N <= 200")
    result = accepting(*given)
    assert result["result"] == "UNKNOWN" and "--bounded" in result["reason"]
    assert accepting(*given, "--bounded")["result"] == "ACCEPTED"


@pytest.mark.parametrize(
    ("last", "wanted", "code"), [(".double()", "", "wrong-output-type"), (".exp()", ".exp()", "torch-does-the-work")]
)
def test_an_accepted_breach_of_contract_hides_no_wrong_value(cli, accepting, write_kernels, last, wanted, code):
    file = write_kernels("safe", top=f"def reference(x):\n    return (x * 2){wanted}\n")
    edit(file, "return double(x)", f"return double(x){last}")
    given = ("verify", f"{file}::safe", "--reference", f"{file}::reference", "--allow-torch", "matmul")
    result = accepting(*given)
    assert (result["result"], [finding["code"] for finding in result["findings"]]) == ("ACCEPTED", [code])
    edit(file, "x * 2, mask", "x * 30, mask")
    findings = cli(*given, *BASELINE, "--json").results[0]["findings"]
    assert [finding["code"] for finding in findings if not finding["accepted"]] == ["wrong-value"]
