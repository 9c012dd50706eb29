"""A slice of the mutation benchmark, and the evidence that its oracle sees what it should."""

import ast
import dataclasses
import json
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benchmarks"))

from soundness import experiment, report, run
from soundness.mutants import Mutant, mutants_of, shuffled
from soundness.operators import OPERATORS
from soundness.subjects import labelled_subjects, subjects

from formalera.engine.checks import safety
from formalera.engine.ir.verdict import Draw, Fault, Verdict, Witness
from formalera.runtime.pool import Pool, Task
from formalera.runtime.workers import Fork

pytestmark = pytest.mark.skipif(
    not experiment.machine.SUPPORTED, reason="the oracle mends the interpreter of one release of Triton"
)


def edited(name, old, new):
    subject = subjects()[name]
    assert old in subject.source, subject.source
    return Mutant(dataclasses.replace(subject, source=subject.source.replace(old, new)))


@pytest.fixture(scope="module", autouse=True)
def warm():
    experiment.warm_up([subjects()["vector_add_a"]])


def test_the_oracle_imports_nothing_from_formalera():
    script = "import sys, soundness.oracle; print([name for name in sys.modules if name.startswith('formalera')])"
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=Path(run.__file__).parents[1], text=True).strip()
        == "[]"
    )


@pytest.mark.parametrize("operator", OPERATORS)
def test_an_operator_gives_other_valid_python(operator):
    chosen = [subjects()[name] for name in ("attention_42", "embedding_grad_b")]
    mutants = [mutant for subject in chosen for mutant in mutants_of(subject, operator)]
    assert mutants
    for mutant in mutants:
        tree, original = ast.parse(mutant.source), ast.parse(mutant.subject.source)
        assert ast.dump(tree) != ast.dump(original), mutant.name
        assert ast.dump(tree.body[-1]) == ast.dump(original.body[-1]), "the reference is never mutated"


def test_the_seed_decides_the_order():
    def names(seed):
        return [mutant.name for mutant in islice(shuffled([subjects()["gelu_60"]], seed), 30)]

    assert names(1) == names(1) != names(2)
    assert len(set(names(1))) == 30


# For each thing that the oracle watches: a kernel, an edit, and how its opinion starts.
FAULTS = [
    ("vector_add_a", "idx < size", "idx <= size", "out of bounds: reads"),
    ("vector_add_a", "idx < size", "idx < size - 1", "value: nan"),
    ("vector_add_a", "idx < size", "idx + idx // (size - size) < size", "value: nan"),
    ("max_by_where", "range(0, N, B)", "range(0, N, N - N)", "a loop never ends"),
    ("vector_add_a", "torch.empty_like(a)", "a", "changes an input"),
    ("vector_add_a", "WIDTH=16", "WIDTH=17", "raises: CompilationError"),
    ("vector_add_a", "return c", "return c.half()", "shape or dtype"),
    ("vector_add_a", "// 16,)", "// 16, 65536)", "grid"),
    ("vector_sum_a", ", other=0.0", "", "value: nan"),
    ("vector_sum_a", "tl.atomic_add", "tl.store", "race"),
    ("rms_norm_rows_a", ".to(tl.int64)", "", "out of bounds"),
    ("vector_sum_a", "axis=0)", "axis=0).to(tl.bfloat16)", "precision"),
    ("rmsnorm_18", "x.stride(0)", "x.shape[1]", "out of bounds: reads"),
    ("embedding_grad_b", ", reset_to_zero=['dw_ptr']", "", "value"),
    ("max_by_where", "range(0, N, B)", "range(0, N, B + 1)", "value"),
    ("layernorm_76", "m2_a + m2_b", "m2_a - m2_b", "value"),
    ("bumped_pointers", "1e-06", "2e-06", "value"),
]


def opinion_on(mutant):
    Path("mutant.py").write_text(mutant.source)
    with Pool(Fork(), 1) as pool:
        return pool.map([Task(experiment.examine, (mutant.subject, Path("mutant.py"), None), 120)])[0]


@pytest.mark.parametrize(("name", "old", "new", "expected"), FAULTS)
def test_the_oracle_sees(name, old, new, expected):
    opinion = opinion_on(edited(name, old, new))
    assert opinion["oracle"] == "wrong"
    assert opinion["detail"].startswith(expected)


def test_a_single_masked_lane_holds_its_other():
    assert opinion_on(edited("row_sum_one_block", "sum_rows(x, 1", "sum_rows(x, 2"))["oracle"] == "not shown wrong"


def test_the_oracle_sees_a_division_by_zero_that_only_moves_a_read():
    mutant = edited("vector_add_a", "    ok =", "    tl.load(a_ptr + idx // (idx - idx) % size)\n    ok =")
    assert opinion_on(mutant)["detail"].startswith("undefined: an address")


def test_the_oracle_gives_up_on_a_loop_that_never_ends():
    mutant = edited("vector_add_a", "    ok =", "    while tl.program_id(0) >= 0:\n        tl.load(a_ptr)\n    ok =")
    assert opinion_on(mutant)["oracle"] == "could not run"


def test_a_seeded_slice_agrees_with_the_oracle_and_resumes(capsys, monkeypatch):
    arguments = ["vector_add_a", "vector_sum_a", "matvec_tiles", "--results", "results.jsonl", "--count"]
    monkeypatch.setattr(run, "_WARMING", ())
    assert run.main([*arguments, "10"]) == 0
    results = Path("results.jsonl")
    first = results.read_text()
    found = [json.loads(line) for line in first.splitlines()]
    assert {(r["verdict"], r["oracle"]) for r in found} == {("FAILED", "wrong"), ("PASSED", "not shown wrong")}
    assert all(record["witness"] == "confirmed" for record in found if record["verdict"] == "FAILED")

    results.write_text(first + '{"mutant": "cut sh')
    capsys.readouterr()
    assert run.main([*arguments, "11"]) == 0
    assert results.read_text().startswith(first)
    assert len({json.loads(line)["mutant"] for line in results.read_text().splitlines()}) == 11
    assert re.search(r"^all +11 ", capsys.readouterr().out, re.MULTILINE)


def test_a_file_of_something_else_is_left_alone(capsys):
    Path("notes.txt").write_text("notes")
    with pytest.raises(SystemExit):
        run.main(["vector_add_a", "--count", "1", "--results", "notes.txt"])
    assert "cannot keep results" in capsys.readouterr().err
    assert Path("notes.txt").read_text() == "notes"


def test_a_rule_that_is_broken_on_purpose_shows_as_a_false_pass(monkeypatch):
    mutant = edited("vector_add_a", "idx < size", "idx <= size")
    assert not report.false_passes(list(experiment.records([mutant])))
    monkeypatch.setattr(safety, "check_bounds", lambda *_: iter(()))
    lines = list(report.lines(list(experiment.records([mutant]))))
    assert lines[0] == "PASSED, but the oracle shows it wrong: 1"
    assert "out of bounds" in lines[3]


def test_an_invented_fault_is_not_confirmed(monkeypatch):
    witness = Witness("minimal", {"N": 3}, "output[0]: kernel 1.5, spec 2.5", draw=Draw("normal", 1.0, (1.0,), 0, {}))
    verdict = Verdict("FAILED", faults=(Fault("COUNTEREXAMPLE", "wrong value", None, (witness,)),))
    monkeypatch.setattr(experiment, "verdict_on", lambda *_: verdict)
    assert len(report.unconfirmed(list(experiment.records([Mutant(subjects()["vector_add_a"])])))) == 1


def test_a_module_is_put_to_the_oracle_beside_its_problem():
    subject = labelled_subjects("idioms", "work")["parameter_item"]
    wrong = dataclasses.replace(subject, source=subject.source.replace("v + shift", "v - shift"))
    found = [(r["verdict"], r["oracle"]) for r in experiment.records(map(Mutant, (subject, wrong)))]
    assert found == [("PASSED", "not shown wrong"), ("FAILED", "wrong")]
