"""`formalera init` drafts a targets file that `verify` takes."""

import tomllib
from pathlib import Path

from warm_python import python

import formalera

OPS = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(X, IDS, Y, n, alpha, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(Y + row * n + i, alpha * tl.load(X + tl.load(IDS + row) * n + i, mask=i < n), mask=i < n)

def fill(x, ids, y, n, alpha, block):
    kernel[(len(ids),)](x, ids, y, n, alpha, block)

@torch.no_grad()
def rows(x, ids, alpha=1.0, block=64):
    fill(x, ids, y := x.new_empty(len(ids), x.shape[1]), x.shape[1], alpha, block)
    return y

def rows_in_torch(x, ids, alpha=1.0):
    return alpha * x[ids]

def cast(x, dtype):
    return rows(x, torch.arange(2, device="cuda")).to(dtype)
"""
TESTS = """
import pytest, torch
from ops import cast, fill, rows, rows_in_torch

@pytest.mark.parametrize("v", [5, 40])
@pytest.mark.parametrize("n", [3, 17, 64])
def test_rows(v, n):
    x, ids = torch.randn(v, n, device="cuda"), torch.randint(v, (7,), device="cuda")
    torch.testing.assert_close(rows(x, ids, 0.5).cpu(), rows_in_torch(x.clone(), ids, 0.5).cpu())

@pytest.mark.parametrize("block", [32, 64])
@pytest.mark.parametrize("n", [8, 20])
def test_fill(n, block):
    x, y = torch.randn(4, n, device="cuda"), torch.empty(4, n, device="cuda")
    fill(x, torch.randperm(4, device="cuda"), y, n, 2.0, block)
    assert y.sum().item() != 0

def test_cast():
    cast(torch.randn(4, 4, device="cuda"), torch.half)
"""


def init(*words):
    Path("ops.py").write_text(OPS)
    Path("test_ops.py").write_text(TESTS)
    return python("-m", "formalera", "init", "--disable-plugin-autoload", *words)


def test_the_sizes_that_varied_are_symbolic():
    done = init()
    assert done.returncode == 0 and "wrote formalera.toml, with 3 targets" in done.stdout, done.stdout + done.stderr
    assert "1 left out: in cast, dtype is a dtype" in done.stderr
    tables = tomllib.loads(Path("formalera.toml").read_text())
    assert tables["rows"] == {
        "target": "ops.py::rows",
        "reference": "ops.py::rows_in_torch",
        "args": ["x=f32[M,N]", "ids=i64[7] in 0..M-1", "alpha=0.5"],
        "where": ["5 <= M <= 40", "3 <= N <= 64"],
    }
    assert tables["fill_2"] == {
        "target": "ops.py::fill",
        "args": ["x=f32[4,M]", "ids=i64[4] in 0..3 distinct", "y=f32[4,M]", "n=M", "alpha=2.0", "block=64"],
        "where": ["8 <= M <= 20"],
        "mutates": ["y"],
    }
    assert formalera.analyze(targets="formalera.toml")


def test_the_draft_is_verified_from_its_own_folder():
    Path("checks").mkdir()
    assert init("-k", "test_rows", "--output", "checks/rows.toml").returncode == 0
    assert formalera.verify(targets="checks/rows.toml").level == "PROVED"


def test_nothing_is_overwritten(cli):
    Path("formalera.toml").write_text("mine")
    Path("link.toml").symlink_to("absent.toml")
    for run in cli("init"), cli("init", "--output", "link.toml"):
        assert run.status == 2 and "never overwritten" in run.err
    assert Path("formalera.toml").read_text() == "mine" and not Path("absent.toml").exists()


def test_a_run_with_nothing_to_draft_writes_nothing():
    done = init("-k", "cast")
    assert done.returncode == 2 and "is not written" in done.stderr and not Path("formalera.toml").exists()
