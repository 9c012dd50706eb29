"""Labelled cases at one large size, as a benchmark's problem states them."""

import tomllib
from pathlib import Path

import pytest

import formalera

CASES = {
    name: (table.parent / f"{name}.py", case)
    for table in Path(__file__).parents[1].glob("cases/*/*.toml")
    for name, case in tomllib.loads(table.read_text()).items()
}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("attention_74", {"S": 1024, "D": 32}),  # Every block is full, so its mask says nothing of a lane.
        ("attention_74", {"S": 32, "D": 30}),
        ("layernorm_76", {"N": 1024}),
        ("matmul_87", {"M": 1024, "N": 1024, "K": 1024}),  # No small box holds the writer of a grouped tile.
        ("matmul_20", {"M": 1024, "N": 1024, "K": 1024}),  # The input that shows it is not among the first.
        ("finite_floor_bad", {"T": 1024}),
    ],
)
def test_the_verdict_is_the_labels(name, sizes):
    path, case = CASES[name]
    where = [*case["where"], *(f"{size} == {value}" for size, value in sizes.items())]
    report = formalera.verify(f"{path}::run", reference=str(path), args=case["args"], where=where)
    assert ({finding.kind for finding in report.findings} or {report.result}) == {case["expect"]}, report.reason
