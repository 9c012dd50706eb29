"""Kernels of the kind that serve models, against references as their tests write them. Each has wrong twins."""

import tomllib
from pathlib import Path

import pytest

import formalera

FOLDER = Path(__file__).parents[2] / "cases" / "serving"
CASES = tomllib.loads((FOLDER / "labels.toml").read_text())
TWINS = {
    "topk": [("e == tl.argmax(x, 0)", "e == tl.argmin(x, 0)")],
    "moe_sorted": [("(count + BM - 1) // BM * BM", "count")],
    "argmax_sample": [("p * BV + idx", "p * BV - idx")],
    "reference_item": [("gain + s * D", "gain + s // 2 * D"), ("cuts + s + 1)", "cuts + s + 1) - 1")],
    "paged_decode": [("(t < n)[None, :], tl.dot", "(t <= n)[None, :], tl.dot"), ("+ t // PAGE", "+ t // TILE")],
    "varlen_attention": [("j[None, :] <= i[:, None]", "j[None, :] < n"), ("if blk * BT >= n", "if blk * BT + 1 >= n")],
    "mask_reference": [("tl.where(lb < -1.0", "tl.where(la < -1.0")],
    "indexed_store": [("s % PAGE * D", "(s + 1) % PAGE * D"), ("X + t * D", "X + t // 2 * D")],
    "padded_slots": [("s >= 0", "s > 0")],
    "conv_step_a": [("(r + 1) * D", "r * D")],
    "flat_numel": [("n > 2**31 - 4096", "n > 2**32")],
    "tutorial_idioms": [("[lo, 0]", "[lo + 1, 0]")],
    "bitmask": [("v % 32", "(v + 1) % 32")],
    "splitk_decode": [("top + tl.log(den)", "top")],
    "max_seqlen": [],  # A fault after the host has read a value is never FAILED. See DOUBTED.
    "bisect_offsets": [("mid) <= t", "mid) < t"), ("0, B\n", "0, B - 1\n")],
    "padded_scatter": [("token < T", "token <= T"), ("token < T", "token < T - 1")],
    "guarded_max": [("len(v), len(v), BN", "len(v), 20, BN"), ('top, den, acc = float("-inf")', "top, den, acc = 0.0")],
    "scaled_as_it_goes": [("den / total * alpha", "den / total"), ("tl.exp(s - own)", "tl.exp(s) * tl.exp(-own)")],
    "accept_drafts": [("rejected = True", "rejected = False"), ("argmax(1)", "argmin(1)")],
    "padded_argmax": [("tl.argmax(p / noise, 0)", "tl.argmax(tl.where(v < V, p / noise, 0.01), 0)")],
    "round_away": [("libdevice.round(", "libdevice.floor(")],
}
DOUBTED = [
    ("bisect_offsets", "right = mid\n", "right = mid - 1\n"),
    ("max_seqlen", ".max())", ".min())"),
    ("max_seqlen", "cdiv(longest, 16)", "cdiv(longest - 1, 16)"),
    ("max_seqlen", "(cu[1:] - cu[:-1]).max()", "cu[1]"),
    ("max_seqlen", "(cu[1:] - cu[:-1]).max()", "(cu[1:] - cu[:-1]).to(torch.int8).max()"),
    ("max_seqlen", "(cu[1:] - cu[:-1]).max()", "(cu[1:] - cu[:-1]).bfloat16().max().int()"),
    ("max_seqlen", "cu[None, :] <= t", "cu[None, :] < t"),
    ("round_away", "libdevice.round(", "libdevice.rint("),
]


def verify(name, old="", new="", **options):
    source = (FOLDER / f"{name}.py").read_text()
    assert old in source
    Path("case.py").write_text(source.replace(old, new))
    own = {key: value for key, value in CASES[name].items() if key not in ("expect", "why")}
    return formalera.verify("case.py::run", reference="case.py", **own | options)


@pytest.mark.parametrize("name", CASES)
def test_it_is_proved(name):
    report = verify(name)
    assert report.level == "PROVED", report.reason or report.findings


@pytest.mark.parametrize(("name", "old", "new"), [(name, *twin) for name in CASES for twin in TWINS[name]])
def test_a_wrong_twin_fails(name, old, new):
    report = verify(name, old, new)
    assert report.result == "FAILED", report.reason


@pytest.mark.parametrize(("name", "old", "new"), DOUBTED)
def test_a_wrong_twin_does_not_pass(name, old, new):
    assert verify(name, old, new).result != "PASSED"


def test_the_last_offset_may_size_the_grid():
    assert verify("max_seqlen", "(cu[1:] - cu[:-1]).max()", "cu[-1]").level == "PROVED"


def test_padding_that_is_not_declared_distinct_races():
    args = ["x=f32[P,8]", "ids=i32[P] in 0..T", "like=f32[T,8]"]
    assert verify("padded_scatter", args=args).result != "PASSED"


def test_padding_of_zero_wins_if_quotients_may_be_negative():
    assert verify("padded_argmax", args=["p=f32[T,5]", "noise=f32[T,5] in -100..-1"]).result == "FAILED"


TWO_KERNELS = """
import torch, triton, triton.language as tl

@triton.jit
def small(X, O):
    tl.store(O + tl.program_id(0), tl.load(X + tl.program_id(0)) + {added})

@triton.jit
def large(X, O):
    tl.store(O + tl.program_id(0), tl.load(X + tl.program_id(0) + {shift}))

def run(x):
    o = torch.empty_like(x)
    (small if len(x) < 50 else large)[(len(x),)](x, o)
    return o

def reference(x):
    return x.clone()
"""


@pytest.mark.parametrize(("added", "shift", "fault"), [(0, 0, ""), (1, 0, "wrong value"), (1, 1, "out-of-bounds")])
def test_where_sizes_choose_the_kernel_safety_comes_first(added, shift, fault):
    Path("case.py").write_text(TWO_KERNELS.format(added=added, shift=shift))
    report = formalera.verify("case.py::run", reference="case.py", args=["x=f32[N]"], where=["N <= 100"])
    assert report.result == ("FAILED" if fault else "PASSED")
    assert all(fault in finding.message for finding in report.findings)
