"""A loss in floats is found even where the proof of values gets nowhere."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import formalera


@triton.jit
def _mish(v, STABLE: tl.constexpr):
    grown = 1 + tl.exp(tl.minimum(v, 20.0) if STABLE else v)
    return v * (grown * grown - 1) / (grown * grown + 1)


@triton.jit
def mish_twice(X, Y, STABLE: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + i, _mish(_mish(tl.load(X + i), STABLE), STABLE))


@triton.jit
def log_total(X, Y, STABLE: tl.constexpr):
    """Its loop has no closed form, since `seen` feeds on itself."""
    row, total, seen = X + tl.program_id(0) * 64, 0.0, 0.0
    shift = tl.max(tl.load(row + tl.arange(0, 64))) if STABLE else 0.0
    for at in range(64):
        seen = tl.sin(seen + tl.load(row + at))
        total += tl.exp(tl.load(row + at) - shift) * tl.where(seen > 2, 0.0, 1.0)
    tl.store(Y + tl.program_id(0), shift + tl.log(total))


def twice(x, stable):
    mish_twice[(len(x),)](x, y := torch.empty_like(x), stable)
    return y


def total(x, stable):
    log_total[(len(x),)](x, y := x.new_empty(len(x)), stable)
    return y


CASES = {twice: lambda x, stable: F.mish(F.mish(x)), total: lambda x, stable: x.logsumexp(1)}


@pytest.mark.parametrize("run", CASES)
def test_an_overflow_is_found(run):
    report = formalera.verify(run, reference=CASES[run], args=["x=f32[8,64]", "stable=False"])
    assert [finding.kind for finding in report.findings] == ["PRECISION"], report.reason


def test_a_stable_twin_is_not_accused():
    report = formalera.verify(total, reference=CASES[total], args=["x=f32[8,64]", "stable=True"])
    assert report.result == "UNKNOWN" and "no closed form" in report.reason
