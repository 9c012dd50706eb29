from pathlib import Path

import pytest

import formalera
from formalera.domains.core.budget import OutOfTime
from formalera.engine.explain import access_table

ROLLOUTS = Path(__file__).parents[3] / "kernels" / "rl_rollouts.py"


def rows(report):
    return [f"{a.operation} {a.tensor}[{', '.join(a.indices)}] {a.verdict}" for a in report.accesses]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tiles", ["load X[0..16*((M+15)//16)-1, 0..N-1] failed", "store Y[0..M-1, 0..N-1] safe"]),
        ("wraps", ["load X[0..T-1, 0..5119] failed", "store Y[0..T-1, 0..5119] failed"]),
        ("races", ["load Y[0] failed", "load X[0..N-1] safe", "store Y[0] failed"]),
        ("gathers", ["load IDS[0..T-1] safe", "load X[1..V] failed", "atomic Y[0..(T+1)//2-1] safe"]),
        ("tuned", ["load X[0..128*((N+127)//128)-1] failed", "store Y[0..N-1] safe"]),
        ("unwritten", ["load X[0..T-1, 0..31] safe", "store Y[0..T-1, 0..31] failed"]),
    ],
)
def test_each_access_has_its_range_and_its_own_verdict(faults, name, expected):
    assert rows(formalera.analyze(*faults(name))) == expected


def test_no_access_is_safe_while_some_sizes_are_not_analysed(faults):
    report = formalera.analyze(*faults("half_traced"))
    assert report.result == "UNKNOWN" and {access.verdict for access in report.accesses} == {"unknown"}
    assert {access.verdict for access in formalera.analyze(*faults("half_traced"), where="N <= 8").accesses} == {"safe"}


def test_the_rows_in_the_terminal_and_in_json(cli):
    target = f"{ROLLOUTS}::rollout_0977_rmsnorm"
    load = cli("analyze", target, "--json").results[0]["accesses"][0]
    assert "tl.load(X" in ROLLOUTS.read_text().splitlines()[load["line"] - 1]
    assert load == {
        "file": str(ROLLOUTS),
        "line": load["line"],
        "operation": "load",
        "tensor": "X",
        "indices": ["0..T-1", "0..8191"],
        "extent": ["T", "5120"],
        "verdict": "failed",
        "findings": ["F-0001"],
    }
    text = " ".join(cli("analyze", target).out.split())
    assert f"rl_rollouts.py:{load['line']} load X 0..T-1, 0..8191 T, 5120 F-0001" in text
    assert "store Y 0..T-1, 0..5119 T, 5120 safe" in text


def test_verify_keeps_no_access_table(monkeypatch):
    monkeypatch.setattr(access_table, "_Entry", lambda *_: 1 / 0)
    assert formalera.verify(f"{ROLLOUTS}::rollout_0977_rmsnorm").accesses == ()


def test_out_of_time_for_the_ranges_keeps_the_verdict_and_shows_the_index(write_kernels, monkeypatch):
    def late(*_):
        raise OutOfTime

    monkeypatch.setattr(access_table, "_ranges", late)
    report = formalera.analyze(write_kernels("safe"))
    assert report.level == "PROVED"
    assert all("64*pid_x" in row and "lane1" in row for row in rows(report)) and len(report.accesses) == 2
