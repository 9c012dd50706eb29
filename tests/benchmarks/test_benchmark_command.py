"""benchmarks/run.py: which tables it writes and leaves alone, and a user's own cases and domain."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))
_SPEC = importlib.util.spec_from_file_location("benchmark_command", ROOT / "benchmarks" / "run.py")
command = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(command)

PAGE = "before\n<!-- table: one -->\nold\n<!-- end -->\nbetween\n<!-- table: two -->\n<!-- end -->\nafter\n"
TABLE = "| a | b |\n|---|---|\n| \\1 | 2³ |"
PRINTING = f"print('progress', {TABLE!r}, sep='\\n')\n"
RELU = """\
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(X, Y, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + i, tl.maximum(tl.load(X + i, mask=i < n), 0.0), mask=i < n)

def run(x):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(len(x), 64),)](x, y, len(x))
    return y

def reference(x):
    return torch.relu(x)
"""
LABELS = re.search(r"```toml\n(.*?)```", (ROOT / "docs" / "benchmarks.md").read_text(), re.DOTALL)[1]


@pytest.fixture
def run(capsys):
    def status_and_output(*arguments):
        try:
            status = command.main(arguments)
        except SystemExit as error:
            status = error.code
        return status, "".join(capsys.readouterr())

    return status_and_output


@pytest.fixture
def suite(tmp_path, monkeypatch):
    """Makes a script the only suite, `one`, and returns the only page of the docs."""

    def register(source=PRINTING, **fields):
        Path("script.py").write_text(source)
        Path("page.md").write_text(PAGE)
        monkeypatch.setattr(command, "HERE", tmp_path)
        monkeypatch.setattr(command, "DOCS", tmp_path)
        monkeypatch.setattr(command, "SUITES", [command.Suite("one", "1 s", "script.py", **fields)])
        return Path("page.md")

    return register


def cases(labels=LABELS, folder="my cases"):
    Path(folder).mkdir(parents=True)
    Path(folder, "relu.py").write_text(RELU)
    Path(folder, "cases.toml").write_text(labels)
    return folder


@pytest.mark.parametrize("listed", command.SUITES, ids=lambda listed: listed.name)
def test_each_suite_has_its_script_and_its_regions(listed, run):
    assert (command.HERE / listed.command.split()[0]).is_file()
    assert all(map(command.page_of, listed.written))
    assert f"`{listed.name}`" in (command.DOCS / "benchmarks.md").read_text()
    assert f"| {listed.name} |" in run("--list")[1]


def test_write_replaces_its_region_and_nothing_else(suite, run):
    page = suite(size="--count 5")
    status, printed = run()
    assert status == 0 and TABLE in printed and page.read_text() == PAGE
    for _ in range(2):
        assert run("--write")[0] == 0
        assert re.sub(r" on \d+ .*", "", page.read_text()) == PAGE.replace(
            "old", f"{TABLE}\n\nMeasured with `--count 5`"
        )


def test_each_table_goes_to_its_own_region(suite, run):
    page = suite("for n in range(3): print(f'\\n| {n} |\\n|---|')", regions=("one", None, "two"))
    assert run("--write")[0] == 0
    assert re.findall(r"table: (\w+) -->\n\| (\d)", page.read_text()) == [("one", "0"), ("two", "2")]


def test_a_missed_target_is_written(suite, run):
    from common import Figure, table

    page = suite(f"print({table('abc', [Figure('Ratio', 4.2, 0.5).row])!r})")
    status, printed = run("--write")
    assert status == 0 and "missed a target" in printed
    assert "| Ratio | 4.2 | At most 0.5: **missed** |" in page.read_text()


@pytest.mark.parametrize(
    ("source", "regions", "said"),
    [
        (PRINTING + "raise SystemExit(1)", (), "status 1"),
        ("print('no table')", (), "0 tables"),
        (PRINTING, ("one", "two"), "1 tables, not 2"),
    ],
)
def test_a_suite_that_fails_is_not_written(suite, run, source, regions, said):
    page = suite(source, regions=regions)
    status, printed = run("--write")
    assert status == 1 and said in printed and page.read_text() == PAGE


@pytest.mark.parametrize(
    ("needs", "said"),
    [
        ({"packages": ("an-absent-package",)}, "pip install an-absent-package\n"),
        ({"packages": ("pytest==0.1",)}, "pip install pytest==0.1, in a separate environment"),
        ({"checkout": command.Checkout("some/where", "*.txt", 2)}, "--one PATH, a checkout of some/where"),
    ],
)
def test_a_suite_that_lacks_something_is_skipped(suite, run, needs, said):
    page = suite(**needs)
    status, printed = run("--write")
    assert status == 0 and said in printed and page.read_text() == PAGE
    assert run("one")[0] == 1


def test_a_part_of_a_checkout_is_run_but_not_written(suite, run):
    page = suite(checkout=command.Checkout("some/where", "*.txt", 2))
    Path("a.txt").touch()
    status, printed = run("--write", "--one", ".")
    assert status == 1 and TABLE in printed and page.read_text() == PAGE
    Path("b.txt").touch()
    assert run("--write", "--one", ".")[0] == 0 and TABLE in page.read_text()


def test_jobs_and_results_pass_through(suite, run, tmp_path):
    suite(PRINTING + "import sys; print(*sys.argv[1:])", takes=("--jobs", "--results"))
    assert f"--results {tmp_path.resolve()}/kept/one.jsonl --jobs 3" in run("--jobs", "3", "--results", "kept")[1]
    assert Path("kept").is_dir() and run()[1] != run()[1]  # With no folder, nothing is resumed.


def test_a_region_with_no_end_stops_the_run_before_it_starts(suite, run):
    suite().write_text(PAGE.replace("<!-- end -->\n", "", 1))
    status, printed = run("--write")
    assert status == 2 and "<!-- table: one -->" in printed and "progress" not in printed


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["prof"], "there is no suite 'prof'"),
        (["--jobs", "0"], "not a positive integer"),
        (["proof", "--timeout", "5"], "--timeout is for --cases"),
        (["--cases", ".", "--write"], "take no SUITE, --write"),
        (["--cases", "."], "has no cases.toml"),
        (["--cases", "absent"], "is not a folder"),
        (["--domain", "absent.py"], "there is no domain file"),
    ],
)
def test_bad_options_are_refused(run, arguments, said):
    status, printed = run(*arguments)
    assert status == 2 and said in printed


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("[relu]", "[relu", "not valid TOML"),
        ("[relu]", "", "each case is one table"),
        ("[relu]", "[gelu]", "there is no file my cases/gelu.py"),
        ("where", "were", "did you mean 'where'?"),
        ('expect = "PASSED"', "", "`expect` is missing"),
        ("PASSED", "WRONG", "use PASSED, UNSAFE"),
        ('"PASSED"', '"RACE"\nalso = ["PASSED"]', "is not a value of `also`"),
        ('["x=f32[N]"]', "3", "`args` must be a list of strings"),
        ("f32[N]", "f32[N", "[relu]"),
    ],
)
def test_bad_labels_are_refused(run, old, new, said):
    status, printed = run("--cases", cases(LABELS.replace(old, new)))
    assert status == 2 and "my cases/cases.toml" in printed and said in printed


def test_a_verdict_that_is_not_as_labelled_is_listed(run):
    cases(LABELS, "all/right")
    cases(LABELS.replace("PASSED", "RACE"), "all/wrong")
    status, printed = run("--cases", "all")
    assert status == 1 and "| As labelled | 1 of 2 |" in printed
    assert "| wrong/relu | RACE | PROVED |" in printed and "right/relu" not in printed


def test_a_domain_is_compared_with_its_absence(run):
    status, printed = run("--cases", cases(), "--domain", str(ROOT / "formalera" / "extend" / "nan.py"))
    assert status == 0 and "| PROVED | 1 | 0 |" in printed and "| Seconds in all |" in printed
    assert "| relu | PROVED | FAILED (COUNTEREXAMPLE at line 8: " in printed
