"""Addresses and loop bounds that come from a tensor's contents."""

import pytest
import torch
import triton
import triton.language as tl

import formalera


@triton.jit
def scatter_kernel(X, SLOT, CACHE, T, D, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    t = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    d = tl.arange(0, BLOCK)[None, :]
    live = (t < T)[:, None] & (d < D)
    slot = tl.load(SLOT + t, mask=t < T, other=0)
    tl.store(CACHE + slot[:, None] * D + d, tl.load(X + t[:, None] * D + d, mask=live), mask=live)


def scatter(x, slot, cache):
    T, D = x.shape
    scatter_kernel[(triton.cdiv(T, 4),)](x, slot, cache, T, D, ROWS=4, BLOCK=128)


@triton.jit
def segment_kernel(X, CU, Y, BLOCK: tl.constexpr):
    first, end = tl.load(CU + tl.program_id(0)), tl.load(CU + tl.program_id(0) + 1)
    for start in range(first, end, BLOCK):
        t = start + tl.arange(0, BLOCK)
        tl.store(Y + t, tl.load(X + t, mask=t < end) + tl.program_id(0), mask=t < end)


def segments(x, cu):
    y = torch.zeros_like(x)
    segment_kernel[(cu.shape[0] - 1,)](x, cu, y, BLOCK=64)
    return y


def segments_into_empty(x, cu):
    y = torch.empty_like(x)
    segment_kernel[(cu.shape[0] - 1,)](x, cu, y, BLOCK=64)
    return y


def analyze_scatter(contents):
    args = ["x=f16[T,D]", f"slot=i64[T] {contents}".strip(), "cache=f16[S,D]"]
    where = ["T <= 4096", "S <= 65536", "D <= 128", "T <= S"]
    return formalera.analyze(scatter, args=args, where=where, mutates=["cache"], no_cache=True)


def analyze_segments(wrapper, contents):
    args = ["x=f32[T]", f"cu=i32[B+1] {contents}"]
    return formalera.analyze(wrapper, args=args, where=["T <= 65536", "B <= 256"], no_cache=True)


def test_distinct_slots_do_not_race():
    assert analyze_scatter("in 0..S-1 distinct").level == "PROVED"


def test_slots_that_may_repeat_race():
    assert {finding.kind for finding in analyze_scatter("in 0..S-1").findings} == {"RACE"}


def test_an_undeclared_range_is_inferred():
    notes = [note for finding in analyze_scatter("").findings for note in finding._fault.notes]
    assert "the elements of slot must lie in 0..S - 1" in notes


@pytest.mark.parametrize("wrapper", [segments, segments_into_empty])
def test_offsets_partition_the_tokens(wrapper):
    assert analyze_segments(wrapper, "offsets 0..T").level == "PROVED"


def test_bounds_in_any_order_overlap():
    assert {finding.kind for finding in analyze_segments(segments, "in 0..T").findings} == {"RACE"}


def test_offsets_that_stop_short_leave_output_unwritten():
    (finding,) = analyze_segments(segments_into_empty, "offsets 0..T-1").findings
    assert "never written" in finding.message
