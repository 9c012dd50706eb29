"""Definitions and solutions in the JSON of SOL-ExecBench and FlashInfer-Bench, through `verify` and the gate."""

import json
import tempfile
from pathlib import Path

import pytest

import formalera
from formalera.gate.messages import Refused
from formalera.gate.screen.linking import linked
from formalera.targets.suites.definitions import ZEROED, definition_of

KERNEL = """\
import triton
import triton.language as tl

BLOCK = 64


@triton.jit
def kernel(X, Y, alpha, n, SIZE: tl.constexpr):
    i = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(Y + i, alpha * tl.load(X + i, mask=i < n), mask=i < n)
"""
HOST = """\
import triton
{imports}


def go(a, scale, out):
    {kernel}[(triton.cdiv(a.numel(), {block}),)](a, out, scale, a.numel(), {block})
"""
MAIN = HOST.format(imports="from .lib.kernels import BLOCK, kernel", kernel="kernel", block="BLOCK")
WRONG = KERNEL.replace("alpha * ", "alpha + ")
ADDS = KERNEL.replace("tl.store", "tl.atomic_add")
TENSOR = {"shape": ["rows", "width"], "dtype": "float32"}
DEFINITION = {
    "name": "scale",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 8},
        "width": {"type": "expr", "expression": "2 * half"},
    },
    "inputs": {"x": TENSOR, "alpha": {"shape": None, "dtype": "float32"}},
    "outputs": {"y": TENSOR},
    "reference": "def run(x, alpha):\n    alpha *= 2\n    return {'y': alpha * x / 2}\n",
}
WORKLOADS = [{"axes": {"rows": n}, "inputs": {"alpha": {"type": "scalar", "value": 0.5}}} for n in (3, 100.0)]
WHOLE = {**DEFINITION, "workloads": WORKLOADS}


def solution(kernel=KERNEL, main=MAIN, files=None, **spec):
    files = {"main.py": main, "lib/kernels.py": kernel} | (files or {})
    spec = {"languages": ["triton"], "entry_point": "main.py::go"} | spec
    sources = [{"path": path, "content": text} for path, text in files.items()]
    return {
        "name": "mine",
        "definition": "scale",
        "sources": sources,
        "spec": {key: value for key, value in spec.items() if value is not None},
    }


def save(answer, definition=DEFINITION):
    Path("solution.json").write_text(json.dumps(answer))
    Path("definition.json").write_text(json.dumps(definition, indent=1))
    Path("workload.jsonl").write_text("".join(json.dumps(line) + "\n" for line in WORKLOADS))


def test_a_solution_is_verified_against_the_definition_beside_it(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    save(solution())
    report = formalera.verify("solution.json")
    assert (report.kernel, report.spec, report.level) == ("mine", "scale", "PROVED")
    assert report.domain.startswith("1 <= rows <= 100;") and ZEROED in report.assumptions
    assert formalera.analyze("solution.json")
    assert not [*scratch.glob("formalera-*")]


def test_inputs_go_in_the_order_of_the_references_parameters():
    save(solution(), DEFINITION | {"inputs": dict(sorted(DEFINITION["inputs"].items()))})
    report = formalera.verify("solution.json")
    assert report.level == "PROVED" and any(line.endswith("parameters: x, alpha") for line in report.assumptions)


def test_a_finding_names_the_solutions_file_and_keeps_its_id():
    save(solution(WRONG))
    (first,), (second,) = (formalera.verify("solution.json").findings for _ in range(2))
    assert (first.code, first.file, first.line) == ("wrong-value", "solution.json/lib/kernels.py", 10)
    assert first.id == second.id


@pytest.mark.parametrize(
    ("spec", "more", "result"),
    [
        ({}, {}, "PASSED"),
        ({"languages": None, "language": "triton"}, {}, "FAILED"),
        ({}, {"constraints": []}, "FAILED"),
    ],
)
def test_outputs_start_as_zeros_only_in_the_harness_that_makes_them_so(spec, more, result):
    save(solution(ADDS, **spec), DEFINITION | more)
    assert formalera.verify("solution.json", reals=True).result == result


def test_a_python_file_may_return_its_outputs_or_take_them():
    save(solution())
    returns = "\ndef run(a, scale):\n    go(a, scale, out := a.new_empty(a.shape))\n    return out\n"
    Path("mine.py").write_text(KERNEL + HOST.format(imports="", kernel="kernel", block=64) + returns)
    assert formalera.verify("mine.py", "mine.py::go", reference="definition.json", args="alpha=3.0")


def test_flashinfers_data_set_is_searched_by_name():
    for file, text in {
        "definitions/ops/scale.json": json.dumps(DEFINITION),
        "workloads/ops/scale.jsonl": json.dumps({"definition": "scale", "workload": WORKLOADS[0]}),
        "solutions/me/ops/mine.json": json.dumps(solution(languages=None, language="triton")),
    }.items():
        Path(file).parent.mkdir(parents=True)
        Path(file).write_text(text)
    report = formalera.verify("solutions/me/ops/mine.json")
    assert report and report.domain.startswith("1 <= rows <= 3;")


def test_a_constraint_is_a_precondition_and_one_that_is_not_understood_fails_nothing():
    unmasked = solution(KERNEL.replace(", mask=i < n", ""))
    results = []
    for constraints in [], ["x.shape[0] % 4 == 0"], ["math.gcd(rows, 4) == 4"]:
        save(unmasked, DEFINITION | {"constraints": constraints})
        results.append(formalera.verify("solution.json"))
    assert [report.result for report in results] == ["FAILED", "PASSED", "UNKNOWN"]
    assert "`math.gcd(rows, 4) == 4` cannot be expressed" in results[2].reason


def ragged(**more):
    inputs = {
        "x": {"shape": ["total", "part"], "dtype": "bfloat16"},
        "starts": {"shape": ["length"], "dtype": "int32"},
        "ids": {"shape": ["batch"], "dtype": "int64"},
    }
    axes = dict.fromkeys(("total", "length", "batch"), {"type": "var"})  # noqa: RUF024
    axes["part"] = {"type": "expr", "expression": "total / 2"}
    constraints = ["length == batch + 1", "total == starts[-1].item()"]
    return {"axes": axes, "inputs": inputs, "outputs": {}, "reference": "", "constraints": constraints} | more


def test_axes_and_constraints_become_shapes():
    found = definition_of(ragged())
    assert found.args == ("x=bfloat16[total,part]", "starts=int32[batch + 1] offsets 0..total", "ids=int64[batch]")
    assert found.where[:2] == ("total % 2 == 0", "part == total // 2")
    assert "batch <= 16384" in found.where and "starts start at 0 and never fall" in found.assumptions[0]
    assert len(found.doubts) == 1 and "what ids holds" in found.doubts[0]
    declared = definition_of(ragged(), ["ids=i64[batch] in 0..total-1"], ["batch <= 100000"])
    assert not declared.doubts and "batch <= 16384" not in declared.where


def test_a_predicate_on_tensors_is_a_precondition():
    found = definition_of(ragged(constraints=["(ids >= 0).all()", "ids.sum() > 0"]))
    assert "(ids >= 0).all()" in found.where and "`ids.sum() > 0` cannot be expressed" in found.doubts[0]


def test_no_tensor_is_larger_than_in_a_workload():
    axes = {"rows": {"type": "var"}, "width": {"type": "var"}}
    workloads = [{"axes": {"rows": 1, "width": 4096}}, {"axes": {"rows": 64, "width": 128}}]
    found = definition_of(DEFINITION | {"axes": axes, "workloads": workloads}, ["alpha=2.0"])
    assert found.where == ("rows <= 64", "width <= 4096", "rows*width <= 8192")


@pytest.mark.parametrize(("values", "wrong"), [((0.5, 2.0), "FAILED"), ((), "UNKNOWN")])
def test_a_float_with_several_values_or_none_is_symbolic(values, wrong, gate):
    workloads = [{"axes": {"rows": 9}, "inputs": {"alpha": {"type": "scalar", "value": v}}} for v in values]
    task, right_at_one = DEFINITION | {"workloads": workloads}, KERNEL.replace("alpha * ", "0.5 * ")
    for kernel, result in (KERNEL, "PASSED"), (right_at_one, wrong):
        Path("solution.json").write_text(json.dumps(solution(kernel)))
        Path("definition.json").write_text(json.dumps(task))
        report, outcome = formalera.verify("solution.json"), gate.check(solution(kernel), reference=task)
        assert (report.result, outcome.result) == (result, result), (report.reason, outcome.reason)


def test_a_scalar_that_one_workload_draws_may_have_any_value():
    drawn = {"axes": {"rows": 4}, "inputs": {"alpha": {"type": "random"}}}
    assert definition_of(WHOLE | {"workloads": [*WORKLOADS, drawn]}).args[1].startswith("alpha=float in -")


def test_outputs_are_matched_by_name():
    main = MAIN.replace("scale, out):", "scale):\n    out = a.clone()") + "    return {'z': out}\n"
    save(solution(main=main, destination_passing_style=False), DEFINITION | {"outputs": {"y": TENSOR, "z": TENSOR}})
    assert "no output named 'y'" in formalera.verify("solution.json").findings[0].message


def test_a_solution_is_not_failed_for_the_dtype_that_it_is_given():
    save(solution(), DEFINITION | {"outputs": {"y": TENSOR | {"dtype": "bfloat16"}}})
    report = formalera.verify("solution.json")
    assert report.result == "UNKNOWN" and "`outputs` and its reference" in report.reason


def test_an_integer_with_several_values_takes_each():
    workloads = [{"axes": {"rows": 2}, "inputs": {"alpha": {"type": "scalar", "value": n}}} for n in (0, 32)]
    inputs = {"x": TENSOR, "alpha": {"shape": None, "dtype": "int32"}}
    found = definition_of(DEFINITION | {"inputs": inputs, "workloads": workloads})
    assert found.args[1] == "alpha=alpha" and "alpha in {0, 32}" in found.where


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (solution(languages=["cuda_cpp"]), "written in 'cuda_cpp', and Formalera checks only Triton"),
        (solution(languages=None, language="tilelang"), "written in 'tilelang'"),
        (solution(files={"../outside.py": "x = 1"}), "must be relative"),
        (solution(files={"lib/../../outside.py": "x = 1"}), "must be relative"),
        (solution(files={"lib": "x = 1"}), "both a file and a folder"),
        (solution(files={"./main.py": "x = 1"}), "given twice"),
        (solution(entry_point="mian.py::go"), "did you mean 'main.py'"),
        (solution(destination_passing_style="false"), "must be true or false"),
        ({"spec": []}, "`spec` must be an object"),
    ],
)
def test_a_bad_solution_gets_a_message(answer, message, cli, gate):
    save(answer)
    run = cli("verify", "solution.json")
    assert run.status == 2 and message in run.err
    outcome = gate.check(json.dumps(answer), reference=WHOLE)
    assert outcome.result == "FAILED" and message in outcome.feedback


def test_an_absolute_path_is_not_written(tmp_path):
    save(solution(files={str(tmp_path / "outside.py"): "x = 1"}))
    with pytest.raises(formalera.UsageError, match="must be relative"):
        formalera.verify("solution.json")
    assert not (tmp_path / "outside.py").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"axes": {"rows": {"type": "var"}}}, "the input 'x': there is no axis 'width'"),
        ({"axes": {"rows": {"type": "const"}}}, "the axis 'rows': `value` is missing"),
        ({"inputs": {"x]": TENSOR}}, "must be an ASCII identifier"),
        ({"inputs": {"x": TENSOR | {"dtype": "float4_e2m1"}}}, "float4_e2m1 is not modelled"),
        ({"workloads": [{"axes": {}, "inputs": {"x": {"type": "Random"}}}]}, "`type` must be random"),
        ({"reference": None}, "`reference` is missing"),
    ],
)
def test_a_bad_definition_gets_a_message(change, message):
    with pytest.raises(formalera.UsageError, match=message):
        definition_of(WHOLE | change)


def test_files_as_windows_saves_them(cli):
    save(solution())
    for file in map(Path, ("solution.json", "definition.json", "workload.jsonl")):
        file.write_text(file.read_text() + "\n\n", "utf-8-sig", newline="\r\n")
    assert cli("verify", "solution.json", "--json").results[0]["domain"].startswith("1 <= rows <= 100;")
    Path("workload.jsonl").write_text('{"axes": {"rows": 1}}\n{"axes": {"rows": "2"}}\n')
    assert "workload.jsonl: line 2: `rows` must be an integer" in cli("verify", "solution.json").err


@pytest.mark.parametrize(
    ("imports", "kernel", "block"),
    [
        ("from .lib.kernels import BLOCK, kernel", "kernel", "BLOCK"),
        ("from lib.kernels import kernel as scaled", "scaled", "64"),
        ("from lib import kernels as k", "k.kernel", "k.BLOCK"),
    ],
)
def test_the_gate_joins_a_solutions_files(gate, imports, kernel, block):
    main = HOST.format(imports=imports, kernel=kernel, block=block)
    right, wrong = gate.check_many([solution(KERNEL, main), solution(WRONG, main)], reference=json.dumps(WHOLE))
    assert right.passed and right.domain.startswith("1 <= rows <= 100"), right.feedback
    assert wrong.result == "FAILED" and "lib/kernels.py, line 10: tl.store" in wrong.feedback


def test_the_gate_takes_plain_code_and_screens_every_file(gate):
    code = KERNEL + HOST.format(imports="", kernel="kernel", block=64)
    assert gate.check(f"```python\n{code}```", reference=WHOLE).passed
    outcome = gate.check(solution("import subprocess\nRUN = subprocess.run\n" + KERNEL), reference=WHOLE)
    assert [finding.code for finding in outcome.findings[:1]] == ["gate-rule"]


def test_the_gate_fails_nothing_by_a_constraint_that_it_cannot_express(gate):
    task = WHOLE | {"constraints": ["math.gcd(rows, 4) == 4"]}
    assert gate.check(solution(KERNEL.replace(", mask=i < n", "")), reference=task).result == "UNKNOWN"


@pytest.mark.parametrize(
    ("main", "other", "message"),
    [
        ("from other import f\nN = 2", "N = 1\ndef f(): return N", "`N` means one thing"),
        ("from other import f\nmax = min", "def f(): return max(1, 2)", "`max` means one thing"),
        ("import other\nn = other.max(max(1, 2))", "max = abs", "`max` means one thing"),
        ("from other import n as m\nk = n", "n = 1", "`n` means one thing"),
        ("from other import f\nf = 1", "def f(): return f", "`f` means one thing"),
        ("from other import f\nx = tl", "import triton.language as tl\nf = 1", "`tl` means one thing"),
        ("import math as m\nfrom other import f", "import torch as m\nf = 1", "`m` means one thing"),
        ("from other import n", "n = 1\ndef f():\n    global n\n    n = 2", "changes it with `global`"),
        ("import other\nother.n = 2", "n = 1", "write `from other import n`"),
        ("import other\ndef g(n): return other.n", "n = 1", "write `from other import n`"),
        ("import other\nalias = other", "n = 1", "name what is used"),
        ("from other import n", "# coding: utf-7\nn = 1", "a coding line"),
        pytest.param("from other import n\n" + "#" * 60_000, "n = 1\n" + "#" * 60_000, "the limit is", id="long"),
        ("from other import *", "n = 1", r"in place of \*"),
        ("from other import n; n += 1", "n = 1", "a line of its own"),
        ("from other import n", "from main import go\nn = 1", "import each other"),
        ("from other import n", "from __future__ import annotations\nn = 1", "__future__"),
    ],
)
def test_files_are_not_joined_if_that_could_change_their_meaning(main, other, message):
    with pytest.raises(Refused, match=message):
        linked({"main.py": f"{main}\ndef go(): pass\n", "other.py": other}, "main.py", "go")


@pytest.mark.parametrize("path", ["einops.py", "torch/x.py", "math.py", "__init__.py", "sympy.py", "main.pyc"])
def test_no_file_may_run_unseen(path):
    with pytest.raises(Refused):
        linked({"main.py": "def go(): pass\n", path: "x = 1"}, "main.py", "go")
