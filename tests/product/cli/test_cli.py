import subprocess
import sys
from pathlib import Path

import pytest

from formalera import specs
from formalera.engine.ir.verdict import Fault
from formalera.runtime.store import Record, Store

NODE = "Qwen/Qwen3.8-27B@1.0:layers[*].input_norm"
ROLLOUTS = Path(__file__).parents[3] / "kernels" / "rl_rollouts.py"


def verdicts(run):
    return [(result["kernel"], result["result"]) for result in run.results]


def test_the_rollouts_from_table_to_explanation(cli):
    Path("rl_rollouts.py").write_text(ROLLOUTS.read_text())
    run = cli("verify", "rl_rollouts.py")
    assert run.status == 1
    assert [line.split()[:5] for line in run.out.splitlines()[2:5]] == [
        [f"rollout_{name}_rmsnorm", "layers[*].input_norm", "0/1", "FAILED", f"F-000{number}"]
        for number, name in enumerate(["0412", "0977", "1203"], 1)
    ]
    assert "UNSAFE" in run.out and "out-of-bounds read of X" in run.out
    assert run.out.endswith("0 passed · 3 failed · 0 unknown        run `formalera explain F-0001`\n")

    Path("rl_rollouts.py").unlink()
    line, store = next(pair for pair in enumerate(ROLLOUTS.read_text().splitlines(), 1) if "* w," in pair[1])
    text = " ".join(cli("explain", "F-0001").out.split())
    for expected in (
        f"F-0001 COUNTEREXAMPLE [wrong-value] rollout_0412_rmsnorm -> {NODE}",
        "failing configs 1 of 1",
        "witness (minimal) T=1 ",
        "witness (typical) T=",
        "correct only when never",
        "swept T = 1..64: 0 correct, 64 wrong",
        f"suspect rl_rollouts.py:{line} {store.strip()}",
    ):
        assert expected in text


def test_json_is_alone_on_standard_output(cli, write_kernels):
    file = write_kernels("prints", "unsafe", file="sub/ops.py", top="print('on import')\n")
    run = cli("analyze", file.absolute(), "--json")
    assert all(text in run.err for text in ("on import", "from python", "from c"))
    passed, failed = run.results
    assert passed.pop("seconds") > 0 and isinstance(passed.pop("assumptions"), list)
    assert [access["verdict"] for access in passed.pop("accesses")] == ["safe", "safe"]
    assert passed == {
        "kernel": "prints",
        "spec": None,
        "result": "PASSED",
        "level": "PROVED",
        "reason": None,
        "domain": "1 <= N <= 4096",
        "configs": {"passed": 1, "total": 1},
        "rounding": None,
        "findings": [],
    }
    (finding,) = failed["findings"]
    assert list(finding) == [
        "id",
        "kind",
        "code",
        "message",
        "file",
        "line",
        "sizes",
        "only_when",
        "inputs",
        "accepted",
    ]
    assert (finding["kind"], finding["file"], finding["sizes"]) == ("UNSAFE", "sub/ops.py", {"N": 1})
    assert file.read_text().splitlines()[finding["line"] - 1].strip() == "x = tl.load(X + i)"


def test_ids_follow_the_targets_and_survive_edits(cli, write_kernels):
    def ids(*names, top=""):
        run = cli("analyze", write_kernels(*names, top=top), "--json", "--jobs", 2)
        return [(f["id"], f["line"]) for result in run.results for f in result["findings"]]

    assert ids("unsafe_a", "unsafe_b") == [("F-0001", 16), ("F-0002", 16)]
    assert ids("unsafe_c", "unsafe_b", "unsafe_a", top="\n\n") == [("F-0003", 18), ("F-0002", 18), ("F-0001", 18)]
    assert "ops.py:18" in cli("explain", "F-0001").out


def test_options_reach_an_unmarked_function(cli, write_kernels):
    write_kernels()
    words = ["analyze", "ops.py::double", "--arg", "masked=False", "--arg", "x=f32[N]", "--where", "N <= 4096"]
    assert cli(*words).status == 1
    assert cli(*words, "--where", "N % 64 == 0").status == 0
    assert cli(*words, "--where", "N % 64 == 0", "--arg", "block=128").status == 1


def test_a_size_with_no_upper_bound_gets_one_that_is_stated(cli, write_kernels):
    write_kernels()
    (result,) = cli("analyze", "ops.py::double", "--arg", "x=f32[N]", "--json").results
    assert result["domain"] == f"1 <= N <= {2**40}"
    assert result["findings"][0]["sizes"]["N"] > 2**30


def test_mutates(cli, write_kernels):
    in_place = "def twice(x):\n    double_kernel[(1,)](x, x, 64, True, 64)\n    return x\n"
    write_kernels(top=in_place)
    words = ["analyze", "ops.py::twice", "--arg", "x=f32[64]", "--json"]
    assert cli(*words).results[0]["findings"][0]["kind"] == "CONTRACT"
    assert cli(*words, "--mutates", "x").status == 0


def test_analyze_takes_only_shapes_from_a_spec(cli):
    run = cli("analyze", ROLLOUTS, "--where", "T <= 8", "--json")
    assert [result["result"] for result in run.results] == ["PASSED", "FAILED", "PASSED"]
    assert {(result["spec"], result["domain"]) for result in run.results} == {(NODE, "1 <= T <= 8")}


def test_a_folder_runs_only_files_that_mark_and_each_function_once(cli, write_kernels):
    write_kernels("safe_b", file="lib/beta.py")
    write_kernels("safe_a", file="lib/alpha.py", top="from beta import safe_b\n")
    write_kernels("unsafe", file="lib/.hidden/ops.py")
    Path("lib/train.py").write_text("shapes = open('ran', 'w')")
    assert verdicts(cli("analyze", "lib", "--json")) == [("safe_a", "PASSED"), ("safe_b", "PASSED")]
    assert not Path("ran").exists()


def test_a_module_target(cli, write_kernels):
    write_kernels("safe", file="my_package/ops.py")
    assert verdicts(cli("analyze", "my_package.ops::safe", "--json")) == [("safe", "PASSED")]
    assert "my_package" not in sys.modules


def test_a_targets_file(cli, write_kernels):
    write_kernels("safe", "unsafe", file="suite/ops.py")
    long = "a_name_[bold]_longer_than_any_terminal_" * 6
    Path("suite/t.toml").write_bytes(
        f'\ufeff["{long}"]\r\ntarget = "ops.py::double"\r\nreference = "absent.py"\r\nargs = ["x=f32[8]"]\r\n'
        '[all]\r\ntarget = "ops.py"\r\n'.encode()
    )
    expected = [(long, "PASSED"), ("all::safe", "PASSED"), ("all::unsafe", "FAILED")]
    assert verdicts(cli("analyze", "--targets", "suite/t.toml", "--json")) == expected
    assert cli("analyze", "--targets", "suite/t.toml").out.splitlines()[2].split()[:3] == [long, "1/1", "PASSED"]
    Path("formalera.toml").write_text('[default]\ntarget = "suite/ops.py::safe"')
    assert verdicts(cli("analyze", "--json")) == [("default", "PASSED")]


def test_a_function_with_no_spec_among_some_with_one_is_unknown(cli):
    shaped = "@formalera.shapes('x=f32[4]')\ndef shaped(x): ...\n"
    Path("mixed.py").write_text(ROLLOUTS.read_text() + shaped)
    result = cli("verify", "mixed.py", "--json").results[-1]
    assert (result["kernel"], result["result"]) == ("shaped", "UNKNOWN")
    assert "needs a spec" in result["reason"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["analyze"], "no target is named"),
        (["analyze", "opz.py"], "no such file or folder: opz.py; did you mean 'ops.py'"),
        (["analyze", "ops.py:safe"], "two colons"),
        (["analyze", "ops.py::"], "cannot read the target"),
        (["analyze", "ops.py::doubel"], "no function 'doubel'; did you mean 'double'"),
        (["analyze", "ops.py::double_kernel"], "the Python function that launches it"),
        (["analyze", "ops.py::double"], "nothing supplies x"),
        (["analyze", "absent.module::f"], "no module absent"),
        (["analyze", "plain.py"], "no function is marked"),
        (["analyze", "ops.py", "--arg", "x=f32[N"], "--arg 'x=f32[N'"),
        (["analyze", "ops.py", "--where", "T < 4"], "unknown size T"),
        (["analyze", "ops.py", "--where", "N > 4096"], "the domain is empty"),
        (["analyze", "ops.py", "--where", "N % 4 == 1 and N % 2 == 0"], "the domain is empty"),
        (["analyze", "ops.py", "--mutates", "y"], "not a tensor input"),
        (["analyze", "ops.py", "--timeout", "nan"], "positive number"),
        (["analyze", "ops.py", "--jobs", "0"], "positive integer"),
        (["analyze", "--targets", "absent.toml"], "cannot read absent.toml"),
        (["verify", "ops.py"], "verify needs a spec"),
        (["verify", "ops.py", "--spec", NODE.replace("norm", "nrom")], NODE),
        (["verify", ROLLOUTS, "--where", "T > 2**18"], "the domain is empty"),
        (["spec", "show", NODE.lower()[:-1]], NODE),
        (["explain", "F-0009"], "no finding F-0009"),
        (["explain", "first"], "not the id of a finding"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_usage_error_exits_2_with_its_cause(cli, write_kernels, words, cause):
    write_kernels("safe")
    Path("plain.py").write_text("def f(x): ...")
    run = cli(*words)
    assert (run.status, run.out) == (2, "")
    assert cause in run.err and "Traceback" not in run.err
    assert not Path(".formalera").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "names no target"),
        (b"[a", "not valid TOML"),
        (b"[a]\ntarget =\xc2\xa0'ops.py'", "target =\\xa0"),
        (b"[a]\n# caf\xe9", "line 2 is not UTF-8"),
        (b"target = 'ops.py'", "each target is one table"),
        (b"[[a]]\ntarget = 'ops.py'", "each target is one table"),
        (b"[a.b]\ntarget = 'ops.py'", "needs quotes"),
        (b"[a]\nwhere = []", "[a]: `target` is missing"),
        (b"[a]\ntarget = 1", "`target` must be a string"),
        (b"[a]\ntarget = 'ops.py'\nargs = [1]", "`args` must be a list of strings"),
        (b"[a]\ntarget = 'ops.py'\narg = []", "unknown key 'arg'; did you mean 'args'"),
        (b"[a]\ntarget = 'ops.py'\nreference = 'absent.py'", "the reference: no such file"),
        (b"[a]\ntarget = 'ops.py'\nwhere = ['N <']", "[a]: --where 'N <'"),
    ],
    ids=range(13),
)
def test_a_malformed_targets_file(cli, write_kernels, content, cause):
    write_kernels("safe")
    Path("t.toml").write_bytes(content)
    run = cli("verify", "--targets", "t.toml")
    assert run.status == 2
    assert "t.toml" in run.err and cause in run.err


def test_the_version(cli, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"formalera": "1.2.3"}.get)
    run = cli("--version")
    assert (run.status, run.out) == (0, "formalera 1.2.3\n")


def test_spec_commands(cli):
    assert cli("spec", "list").out.splitlines() == specs.spec_ids()
    assert cli("spec", "show", NODE).out.strip() == specs.describe(NODE).strip()


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["--help"], 0),
        (["--version"], 0),
        (["verify", "--help"], 0),
        (["explain", "F-0001"], 0),
        (["spec", "list"], 0),
        (["spec", "show", NODE], 0),
        (["verify", "absent.py"], 2),
    ],
    ids=str,
)
def test_only_a_check_imports_the_heavy_libraries(words, status):
    Store(Path.cwd()).keep([("", Record("kernel", None, "", 1, Fault("RACE", "message", None, ())))])
    command = [sys.executable, "-X", "importtime", "-m", "formalera", *words]
    run = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in run.stderr.splitlines()}
    assert run.returncode == status
    assert "typer" in imported and not imported & {"torch", "triton", "z3", "islpy", "sympy"}
