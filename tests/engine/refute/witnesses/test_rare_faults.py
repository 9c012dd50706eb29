"""Faults that random tests miss are found, and the line where they begin is named."""

from pathlib import Path

import pytest

import formalera
from formalera import frontends
from formalera.domains.core.budget import check_deadline
from formalera.engine import judge

PATH = Path(__file__).with_name("rare_kernels.py")
KERNELS = frontends.load_module(PATH)


def only_finding(function, reference, args, where):
    report = formalera.verify(function, reference=reference, args=args, where=where)
    assert [finding.kind for finding in report.findings] == ["COUNTEREXAMPLE"], report.reason
    (finding,) = report.findings
    return finding, PATH.read_text().splitlines()[finding.line - 1]


def decay(fault):
    args = ["x=f32[M,N]", f"fault={fault!r}"]
    return only_finding(KERNELS.decay, KERNELS.decay_reference, args, ["M <= 65536", "N <= 1024"])


@pytest.mark.parametrize(
    ("fault", "sizes", "inputs", "suspect"),
    [
        ("size", {"M": 913, "N": 1}, "ordinary", "M == 913"),
        ("row", {"M": 40_504, "N": 1}, "ordinary", "row == 40_503"),
        ("value", {"M": 1, "N": 1}, "extreme", "x == 7.0"),
        ("pole", {"M": 1, "N": 1}, "extreme", "x == 50.0"),
        ("large", {"M": 1, "N": 1}, "extreme", "30_000"),
        ("late", {"M": 1, "N": 202}, "ordinary", None),
    ],
)
def test_a_fault_at_one_point(fault, sizes, inputs, suspect):
    finding, line = decay(fault)
    assert (finding.sizes, finding.inputs) == (sizes, inputs)
    assert suspect is None or suspect in line


def test_a_tie_between_blocks():
    where = ["M <= 64", "N <= 4096"]
    finding, _ = only_finding(KERNELS.last_block_wins_ties, KERNELS.argmax_reference, ["x=f32[M,N]"], where)
    assert (finding.sizes, finding.inputs) == ({"M": 1, "N": 33}, "extreme")


def test_an_empty_split_gives_nan():
    finding, line = only_finding(KERNELS.empty_split, KERNELS.logsumexp_reference, ["x=f32[N]"], ["N <= 256"])
    assert (finding.sizes, finding.inputs) == ({"N": 1}, "ordinary")
    assert "kernel nan" in finding._fault.witnesses[0].shows
    assert "tl.exp(x - top)" in line


@pytest.fixture
def endless_proofs(monkeypatch):
    def endless(analysis):
        while True:
            check_deadline(1000)

    monkeypatch.setattr(judge, "check_results", endless)


def test_a_wrong_kernel_fails_however_slow_its_proof(endless_proofs):
    finding, _ = only_finding(KERNELS.empty_split, KERNELS.logsumexp_reference, ["x=f32[N]"], ["N <= 256"])
    assert finding.sizes == {"N": 1}


def test_a_slow_proof_never_passes_on_the_strength_of_a_run(endless_proofs):
    report = formalera.verify(
        KERNELS.empty_split, reference=KERNELS.logsumexp_reference, args=["x=f32[N]"], where=["N <= 256", "N > 192"]
    )
    assert report.result == "UNKNOWN"
