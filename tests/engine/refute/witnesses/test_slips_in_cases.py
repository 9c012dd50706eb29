"""Small edits of honest cases. Each stands for a kind that mutation testing showed to be misjudged or undecided."""

import tomllib
from pathlib import Path

import pytest

import formalera
from formalera.domains.terms import const, var
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.integers import BITWISE, bitwise

CASES = {
    name: (table.parent, case)
    for table in Path(__file__).parents[3].glob("cases/*/cases.toml")
    for name, case in tomllib.loads(table.read_text()).items()
}


@pytest.fixture
def edited(tmp_path, monkeypatch):
    def verify(name, old, new):
        folder, case = CASES[name]
        source = (folder / f"{name}.py").read_text()
        assert old in source
        monkeypatch.chdir(tmp_path)
        Path("case.py").write_text(source.replace(old, new))
        return formalera.verify("case.py::run", reference="case.py", args=case["args"], where=case["where"])

    return verify


def test_a_maximum_that_starts_at_a_finite_number(edited):
    assert {finding.kind for finding in edited("softmax_56", 'peak = float("-inf")', "peak = -1000.0").findings} == {
        "PRECISION"
    }
    far = edited("softmax_56", 'peak = float("-inf")', "peak = -1e30")
    assert far.level == "PROVED" and not far.assumptions  # Each input of the envelope is above it.


def test_an_undefined_value_is_found_though_the_proof_of_values_is_slow(edited):
    assert {
        finding.kind for finding in edited("local_attention_b", "j[:, None] < n, other=0.0", "j[:, None] < n").findings
    } == {"UNSAFE"}


@pytest.mark.parametrize("name", BITWISE)
@pytest.mark.parametrize("mask", [1, 8, 12])
def test_an_operation_with_one_bit_is_arithmetic(name, mask):
    n = var("n")
    term = bitwise(name, n, const(mask))
    assert ("bitwise" in term.ops) == (mask == 12)
    assert all(evaluate(term, {n: k}) == BITWISE[name](k, mask) for k in range(-40, 40))
