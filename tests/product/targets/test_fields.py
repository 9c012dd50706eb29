"""Arguments that are dataclasses or lists, given by their fields."""

from dataclasses import dataclass

import pytest
import torch
import triton
import triton.language as tl

import formalera

ARGS = ["x=f32[S]", "meta.rows=i64[T] in 0..S-1", "meta.scale=2.0", "more.0=f32[T]", "more.1=f32[T]", "shift=1.0"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@dataclass
class Meta:
    rows: torch.Tensor
    scale: float
    sign: int = -1

    def factor(self):
        return self.sign * self.scale


@triton.jit
def kernel(X, ROWS, B, Y, scale, shift):
    t = tl.program_id(0)
    tl.store(Y + t, scale * tl.load(X + tl.load(ROWS + t)) + tl.load(B + t) + shift)


def run(x, meta: "Meta", more, shift):
    y = x.new_empty(len(meta.rows))
    kernel[(len(y),)](x, meta.rows, more[1], y, meta.factor(), shift)
    return y


def verify(args=ARGS, entry=1):
    def reference(x, meta, more, shift):
        return more[entry] - meta.scale * x[meta.rows] + shift

    return formalera.verify(run, reference=reference, args=args, where="S <= 64 and T <= 64", jobs=1)


def test_fields_reach_both_functions():
    report = verify()
    assert report.level == "PROVED", report.reason
    assert verify(entry=0).result == "FAILED"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("more.1", "more.2", "numbered from 0"),
        ("meta.scale", "meta.scales", "do not make a Meta"),
        ("meta.scale", "meta", "both as a whole"),
        ("shift", "other.shift", "no parameter 'other.shift'"),
    ],
)
def test_a_slip_in_the_fields_gets_a_message(old, new, message):
    with pytest.raises(formalera.UsageError, match=message):
        verify([text.replace(old, new) for text in ARGS])
