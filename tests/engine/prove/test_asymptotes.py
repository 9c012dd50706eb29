"""Branches that swap a function for its asymptote, and some that only look so."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice

import formalera
from formalera.engine.checks.approximations import WITHIN_ROUNDING


@triton.jit
def kernel(X, Y, HOW: tl.constexpr, EDGE: tl.constexpr):
    i = tl.arange(0, 64)
    x = tl.load(X + i)
    softplus = tl.log(1 + tl.exp(x))
    if HOW == "softplus":
        y = tl.where(x <= EDGE, softplus, x)
    elif HOW == "both tails":
        y = tl.where(x > EDGE, x, tl.where(x < -EDGE, tl.exp(x), softplus))
    elif HOW == "silu":
        y = tl.where(x > EDGE, x, x / (1 + tl.exp(-x)))
    elif HOW == "arms swapped":
        y = tl.where(x > EDGE, softplus, x)
    elif HOW == "another float":
        y = tl.where(x + 1e12 * ((x * 1e-3 + 1) - 1 - x * 1e-3) > EDGE, x, softplus)
    else:
        y = libdevice.pow(EDGE, x)
    tl.store(Y + i, y)


def verdict(how, edge, reference, dtype="f32"):
    def run(x):
        kernel[(1,)](x, y := torch.empty_like(x), how, edge)
        return y

    return formalera.verify(run, reference=reference, args=f"x={dtype}[64]", no_cache=True)


def softplus(x):
    return x.relu() + (-x.abs()).exp().log1p()


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("how", "reference"), [("softplus", softplus), ("both tails", softplus), ("silu", F.silu)])
def test_a_branch_far_enough_out_passes_as_an_assumption(how, reference):
    report = verdict(how, 20.0, reference)
    assert report.level == "PROVED" and WITHIN_ROUNDING in report.assumptions


@pytest.mark.parametrize(
    ("how", "edge", "dtype"),
    [
        ("softplus", 8.0, "f32"),
        ("arms swapped", 20.0, "f32"),
        ("another float", 20.0, "f32"),
        ("softplus", 20.0, "f64"),
    ],
)
def test_a_near_miss_does_not_pass(how, edge, dtype):
    assert not verdict(how, edge, softplus, dtype)


def test_a_power_has_a_value_only_for_a_positive_base():
    assert verdict("power", 1.5, lambda x: 1.5**x).level == "PROVED"
    assert verdict("power", 1.5, lambda x: 1.6**x).result == "FAILED"
    assert "libdevice.pow" in verdict("power", -1.5, lambda x: 1.5**x).reason
