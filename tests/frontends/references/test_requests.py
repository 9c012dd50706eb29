"""References that loop over requests, and read lengths and offsets. Each is compared with torch at every element."""

import itertools
import math
from itertools import pairwise

import pytest
import torch
from beside_torch import check, lowered
from torch.nn import functional as F

from formalera.engine.ir.errors import Unsupported

ARGS = {
    "x": "f32[T,3]",
    "rows": "f32[B,T]",
    "gain": "f32[B,3]",
    "cu": "i32[B+1] offsets 0..T",
    "lens": "i32[B] in 1..T",
    "counts": "i64[B] in 0..T",
    "wild": "i64[B] in -9..9",
    "ends": "i32[B,2] in -9..9",
    "slots": "i64[B] in 0..B+1 distinct",
    "ids": "i64[T] in 0..B-1",
    "picks": "i64[T,2] in 0..B-1",
    "cuts": "i32[9] offsets 0..T",
}
POINTS = {"T": 1, "B": 1}, {"T": 2, "B": 4}, {"T": 7, "B": 3}
READ, UNROLLED, REFUSED = [], [], []


def listed(where, *details):
    return lambda function: where.append(pytest.param(function, *details, id=function.__name__)) or function


def args_of(function):
    code = function.__code__
    return [f"{name}={ARGS[name]}" for name in code.co_varnames[: code.co_argcount]]


@listed(READ)
def a_length(rows, lens):
    out = rows.new_empty(len(lens))
    for b in range(len(lens)):
        n = int(lens[b])
        out[b] = rows[b, :n].softmax(0) @ rows[b, :n] / math.sqrt(n) + rows[b, n - 1] * (1.0 / n)
    return out


@listed(READ)
def lengths_that_may_be_zero(rows, counts):
    tops, places = [], torch.zeros_like(counts)
    for b, n in enumerate(counts.tolist()):
        if n == 0:
            tops.append(rows.new_zeros(()))
            continue
        tops.append(rows[b, :n].max())
        places[b] = rows[b, :n].argmax()
    return torch.stack(tops), places


@listed(READ)
def bounds_that_torch_clamps(rows, ends):
    out = rows.new_empty(len(rows))
    for b in range(len(rows)):
        out[b] = rows[b, ends[b, 0] : ends[b, 1]].sum()
    return out


@listed(READ)
def a_write_that_torch_clamps(rows, wild):
    out = rows.clone()
    for b, row in enumerate(out):
        row[wild[b].item() :: 2] += b
    return out


@listed(READ)
def segments(x, gain, cu):
    out = torch.empty_like(x)
    for b in range(len(gain)):
        lo, hi = cu[b].item(), cu[b + 1].item()
        out[lo:hi] = x[lo:hi].cumsum(0) * gain[b]
        out[lo:hi] += x[lo:hi].mean(0)
    return out


@listed(READ)
def attention(x, cu):
    out, edges = torch.empty_like(x), cu.tolist()
    for lo, hi in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        part = x[None, lo:hi]
        out[lo:hi] = F.scaled_dot_product_attention(part, part, part, is_causal=True)[0]
    return out


@listed(READ)
def joined_segments(x, cu):
    out = []
    for lo, hi in pairwise(cu.tolist()):
        if hi > lo:
            out.append((x[lo:hi] - x[lo:hi].amax(0)).T)
    return torch.cat(out, 1)


@listed(READ)
def comprehensions(x, cu):
    parts = [x[lo:hi].flip(0) for lo, hi in zip(cu[:-1], cu[1:], strict=True)]  # noqa: RUF007
    return torch.cat(parts), torch.stack([x[a:b].sum(0) if b - a > 1 else x[0] for a, b in itertools.pairwise(cu)], 1)


@listed(READ)
def backwards(rows, lens):
    out = [rows[0, :1]]
    for n in reversed(lens.tolist()):
        out.append(rows[0, -n:].sum(0, keepdim=True))
    return torch.cat(out)


@listed(READ)
def pages(gain, ids, lens):
    out = []
    for b in range(len(lens)):
        n = lens[b].item()
        out.append(gain[ids[: math.ceil(n / 3)]].reshape(-1)[:n].sum())
    return torch.stack(out)


@listed(READ)
def an_inner_loop(rows, counts):
    out = rows.new_empty(len(rows))
    for b in range(len(rows)):
        h = rows.new_zeros(())
        for t in range(counts[b]):
            h = h * 0.5 + rows[b, t]
        out[b] = h
    return out


@listed(READ)
def carried_past_a_continue(rows, counts):
    total = rows[0, 0] * 2
    for row, n in zip(rows, counts, strict=True):
        if n < 2:
            continue
        total = total * 0.5 + row[:n].sum()
    return total


@listed(READ)
def distinct_slots(gain, slots):
    out = gain.new_zeros(len(gain) + 2, 3)
    for b in range(len(gain)):
        out[slots[b]] = gain[b]
    return out


@listed(READ)
def slots_that_repeat(x, gain, ids):
    last, total = gain.clone(), gain.clone()
    for t, e in enumerate(ids.tolist()):
        last[e] = x[t]
        total[e] += x[t]
    return last, total


@listed(READ)
def overlapping_writes(rows, counts):
    out = rows[0].clone()
    for b, n in enumerate(counts.tolist()):
        out[:n] = rows[b, :n]
    return out


@listed(READ)
def reading_an_earlier_segment(x, cu):
    out = x.clone()
    for lo, hi in pairwise(cu.tolist()):
        out[lo:hi] += out[:lo].sum(0)
    return out


@listed(READ)
def a_few_segments(x, cuts):
    out = torch.zeros_like(x)
    for s in range(8):
        lo, hi = int(cuts[s]), int(cuts[s + 1])
        if hi > lo:
            out[lo:hi] = x[lo:hi] * s
    return out


@listed(READ)
def rows_that_grow(rows):
    out = torch.zeros_like(rows)
    for t in range(rows.shape[1]):
        out[:, t] = rows[:, : t + 1].amax(1)
    return out


@listed(READ)
def blocks(x):
    out = torch.empty_like(x)
    for start in range(0, len(x), 3):
        out[start : start + 3] = x[start : start + 3] - x[start : start + 3].sum(0)
    return out


@listed(READ)
def with_no_loop(rows, wild, lens):
    n = int(wild[0])
    if n > 3 or (rows > 1).any():
        return rows[:, :n].sum(1) * lens.max().item()
    return rows[:, lens[-1] - 1] + torch.arange(lens[0]).sum()


@listed(READ)
def a_list_is_a_list(rows, lens):
    values = lens.tolist()
    return rows * (isinstance(values, list) and type(values) is list and len(values) + values[-1])


@listed(READ)
def through_a_mask(x, rows):
    out, skip = x * 2, x[:, 0] < 0
    if skip.any():
        out[skip] = x[skip].softmax(1) + x[skip].mean(0)
    out[x > 1] += x[x > 1] * rows.T[skip].sum()
    return out, x[skip, 1].square().sum(), (x[x > 0].max() if len(x[x > 0]) else x[0, 0])


@listed(READ)
def a_mask_of_later_dimensions(rows, ids):
    out = rows.clone()
    out[:, ids == 0] = rows[:, ids == 0].cumsum(0)
    out[:, ids == 1] = rows[:, :1]
    return out


@listed(READ)
def experts(x, gain, ids):
    out = torch.empty_like(x)
    for e in range(len(gain)):
        mine = ids == e
        if mine.sum() == 0:
            continue
        out[mine] = x[mine] * gain[e]
    return out


@listed(READ)
def several_experts_each(x, gain, picks):
    out = torch.zeros_like(x)
    for e in range(len(gain)):
        token, k = torch.where(picks == e)
        if token.numel():
            out.index_add_(0, token, x[token] * gain[e] * x[token, k, None])
    return out


@listed(READ)
def by_nonzero(x, ids):
    out, (at,) = x.clone(), ids.nonzero(as_tuple=True)
    out[at] += x[at] * at[:, None]
    return out


@listed(READ)
def searching(cu, wild, ids):
    edges, wild = cu.long(), wild * 1
    found = torch.searchsorted(edges, wild), torch.searchsorted(edges[1:], wild, side="right", out_int32=True)
    return *found, torch.bucketize(wild, edges[:-1], right=True), torch.searchsorted(torch.arange(len(ids)) // 2, wild)


@listed(READ)
def repeating(x, gain, cu):
    lengths = cu[1:] - cu[:-1]
    return x * gain.repeat_interleave(lengths, 0, output_size=len(x)), torch.repeat_interleave(cu.diff())


@listed(READ)
def shifting(ends, wild):
    small, counts = ends.to(torch.uint8), (wild * 5)[:, None]
    return ends >> counts.int(), ends << counts.int(), small >> counts.byte(), small << 3, ends >> 40, 1 << wild.abs()


@listed(READ)
def reinterpreting(ends):
    words = ends * 123456789
    small = words.view(torch.int8)
    return (
        small,
        words.view(torch.uint8),
        words.view(torch.int64) >> 20,
        small.view(torch.int16),
        (ends > 0).view(torch.uint8),
    )


@listed(READ)
def floats(x, rows):
    top, out = x.abs().max().item(), torch.empty_like(rows)
    for b, first in enumerate(rows[:, 0].tolist()):
        out[b] = rows[b] * (first * 2 if first >= top / 4 else -first)
    normed = F.layer_norm(x, (3,), eps=top) + F.rms_norm(x, (3,), None, top + 1)
    return out, normed / float(x[0, 0]), F.scaled_dot_product_attention(x[None], x[None], x[None], scale=top)


@listed(READ)
def a_running_start(x, cu):
    out, start, count = [], 0, 1
    for n in cu.diff().tolist():
        if n == 0:
            count += 2
            continue
        out.append(x[start : start + n].softmax(0) * count)
        start, count = start + n, count + 2
    return torch.cat(out) * start + count


@listed(READ)
def a_running_sum_of_any_lengths(x, counts):
    out, start = [], 0
    for n in counts.tolist():
        out.append(x[start : start + n].sum(0))
        start += n
    return torch.stack(out) * start


@listed(READ)
def a_counter_beside_a_tensor_index(rows, gain, ids):
    cube, out = rows[:, :, None] * gain[:, None], torch.zeros_like(rows)
    picked = torch.stack([cube[b, :, ids % 3].sum(1) + cube[..., ids * 0, b % 3][b] for b in range(len(rows))])
    for b in range(len(rows)):
        out[b, ids == b] = rows[b, ids == b] * 2
    return out, picked


@listed(READ)
def rows_of_a_reversed_copy(rows):
    out = rows.clone()
    for row in reversed(out):
        row += 1
    return out + reversed(rows)


@listed(READ)
def nested_reductions_of_selected_rows(x, rows):
    out = x.clone()
    out[x[:, 0] > 0] = x[x[:, 0] > 0].softmax(0)
    return out, rows[rows > 0].softmax(0).square().sum()


@listed(READ)
def pieces_of_which_the_first_is_empty(x, cu):
    out = []
    for lo, hi in pairwise(cu.tolist()):
        if hi <= lo:
            out.append(x[:0])
            continue
        out.append(x[lo:hi] * 0 + (x[lo:hi].sum(0) if (x > 1).any() else 0))
    return torch.cat(out)


@listed(READ)
def a_step_that_pins_its_counter(rows, wild):
    out = rows.clone()
    for b, n in enumerate(wild.tolist(), start=-1):
        out[b] += n * b
    return out


def _append_doubled(out, rows):
    for row in rows:
        out.append(row * 2)


@listed(UNROLLED)
def a_list_that_a_helper_fills(rows):
    _append_doubled(out := [], rows)
    return torch.stack(out[::-1]) / len(out)


@listed(UNROLLED)
def a_list_that_a_closure_fills(rows):
    def fill():
        for row in rows:
            out.append(row * 2)

    out = []
    fill()
    return rows * len(out)


def _exchanger(first):
    held = [first]

    def exchange(new):
        old, held[0] = held[0], new
        return old

    return exchange


@listed(UNROLLED)
def a_tensor_that_an_object_carries(rows):
    before = _exchanger(rows[0] * 2)
    return torch.stack([before(row) + row for row in rows])


@listed(UNROLLED)
def a_length_that_an_object_carries(rows, counts):
    out, before = rows.clone(), _exchanger(int(counts[0]))
    for b in range(len(rows)):
        out[b] *= before(int(counts[b]))
    return out


CALLS = [0]


def _count():
    CALLS[0] += 1
    return CALLS[0]


def _numbered(row):
    return row * _count()


@listed(UNROLLED)
def a_global_that_a_helpers_helper_changes(rows):
    CALLS[0] = 0
    return torch.stack([_numbered(row) for row in rows])


def _advanced(state, row):
    state.data = state + row
    return state * 2


@listed(UNROLLED)
def a_tensor_that_a_helper_moves(rows):
    state = rows[0] * 2
    return torch.stack([_advanced(state, row) for row in rows])


@listed(READ)
def a_size_that_may_be_minus_one(rows, counts):
    return torch.stack([rows[b, :1].expand(n - 1).sum() for b, n in enumerate(counts.tolist())])


@listed(UNROLLED)
def a_generator_that_runs_after_the_loop(rows, counts):
    scale = 1
    later = (rows * scale for _ in (0,))
    for n in counts.tolist():
        scale = 2 if n > 0 else 3
    return next(later)


@listed(UNROLLED)
def a_first_state_that_the_loop_writes(rows):
    base = rows.clone()
    h = base[0]
    for row in rows:
        base[0] += 1
        h = h + row
    return h


@listed(READ)
def windowed_attention_over_pages(x, gain, ids, cu, lens):
    counts, lengths, start, outputs = cu.diff().cpu().tolist(), lens.cpu().tolist(), 0, []
    for i in range(len(counts)):
        q_len, kv_len = counts[i], lengths[i]
        q = x[start : start + q_len] * 0.5
        k = gain[ids[: (kv_len + 2) // 3]].view(-1, 1)[:kv_len].repeat_interleave(3, dim=1)
        scores = torch.einsum("qd,kd->qk", q, k).float()
        ones = torch.ones(q_len, kv_len)
        mask = torch.triu(ones, diagonal=kv_len - q_len + 1).bool()
        mask |= torch.triu(ones, diagonal=kv_len - (q_len + 2) + 1).bool().logical_not()
        scores.masked_fill_(mask, -50.0)
        outputs.append(torch.einsum("qk,kd->qd", scores.softmax(-1).to(k.dtype), k))
        start += q_len
    return torch.cat(outputs, dim=0)


@listed(UNROLLED)
def counting_on_one_path(rows, counts):
    count = 0
    for n in counts.tolist():
        if n > 1:
            count += 1
    return rows * count


@listed(UNROLLED)
def the_length_before(rows, counts):
    out, last = rows.clone(), 0
    for b, n in enumerate(counts.tolist()):
        out[b] *= last
        last = n
    return out


@listed(UNROLLED)
def a_doubling_number(rows):
    out, scale = rows.clone(), 1
    for row in out:
        row *= scale
        scale = scale * 2
    return out


@listed(UNROLLED)
def an_exception_that_leaves_the_loop(rows, counts):
    try:
        for n in counts.tolist():
            _ = 1 // n
    except ZeroDivisionError:
        return rows * 2
    return rows


@listed(UNROLLED)
def a_comprehension_that_grows(rows):
    parts = [rows * 2 for _ in range(len(rows))]
    first = torch.stack(parts)
    parts.append(rows)
    return first, torch.stack(parts)


@listed(UNROLLED)
def a_write_to_the_first_entry(rows):
    first = h = rows[0] * 2
    out = []
    for row in rows:
        out.append(h)
        h = h + row
    first.zero_()
    return torch.stack(out)


@listed(UNROLLED)
def a_flag_that_outlives_the_loop(rows, counts):
    seen = 1
    for n in counts.tolist():
        if n == 0:
            seen = 2
    return rows * seen


@listed(UNROLLED)
def the_last_length(rows, lens):
    for b in range(len(lens)):
        n = int(lens[b])
    return rows[:, :n].sum(1)


@listed(UNROLLED)
def leaving_early(rows, counts):
    out = torch.zeros_like(rows)
    for b, n in enumerate(counts.tolist()):
        if n == 0:
            break
        out[b] = rows[b]
    return out


@listed(UNROLLED)
def turning_in_place(gain):
    square = gain[:1].T * gain[0, 0] + gain[0] * 2
    for _ in range(len(gain)):
        square.t_()
    return square


@listed(UNROLLED)
def an_iterator_used_twice(rows, lens):
    out, pairs = rows.clone(), enumerate(lens.tolist())
    for b, n in pairs:
        out[b] += n
    for b, n in pairs:
        out[b] += n
    return out


@listed(UNROLLED)
def a_comprehension_of_one_tensor(rows, lens):
    return torch.stack([rows for _ in lens])


@listed(REFUSED, "size of the reference's result depends on data")
def a_ragged_result(rows, lens):
    return rows[:, : int(lens[0])]


@listed(REFUSED, "for some values of its inputs, the reference raises.*extreme of no elements")
def the_maximum_of_an_empty_request(rows, counts):
    return torch.stack([rows[b, : counts[b]].max() for b in range(len(rows))])


@listed(REFUSED, "raises ZeroDivisionError")
def dividing_by_an_empty_length(rows, counts):
    return rows * (7 // int(counts[0]))


@listed(REFUSED, "as a plain number")
def a_length_as_a_key(rows, lens):
    return rows * {1: 5}.get(int(lens[0]), 0)


@listed(REFUSED, "as a plain number")
def the_bits_of_a_length(rows, lens):
    return rows * int(lens[0]).bit_length()


@listed(REFUSED, "as a plain number")
def pieces_of_a_request(rows, lens):
    return rows * len(rows[0, : lens[0]].split(2))


@listed(REFUSED, "order of the elements")
def the_first_selected(x):
    return x[x > 0][:1].sum()


@listed(REFUSED, "not selected by the same mask")
def selected_rows_reversed(x):
    out = x.clone()
    out[x > 0] = x[x > 0].flip(0)
    return out


@listed(REFUSED, "not declared `sorted`")
def searching_what_may_not_be_sorted(wild):
    return torch.searchsorted(wild, wild)


@listed(REFUSED, "not the differences of `offsets`")
def repeating_any_number_of_times(gain, counts):
    return gain.repeat_interleave(counts, 0).sum(0)


@listed(REFUSED, "of f32 as i32")
def the_bits_of_a_float(x):
    return x.view(torch.int32)


@listed(REFUSED, "as a plain number")
def a_divisor_that_is_zero_at_the_example(rows, counts):
    try:
        return rows * (7 // (int(counts[0]) - 3))
    except ZeroDivisionError:
        return rows


@listed(REFUSED, "cpu")
def arithmetic_on_the_host(lens):
    return lens.cpu().sum()


@listed(REFUSED, "paths through tests of values")
def many_tests(x, cuts):
    weights = [1, 2, 3, 4, 5, 6]
    return x * sum(w for w in weights if x[0, 0] > w)


@pytest.mark.parametrize("function", READ)
def test_it_is_read_for_every_size(function):
    check(function, args_of(function), (), *POINTS, seeds=8)


def test_einops_pins_no_size():
    einops = pytest.importorskip("einops")

    def reference(x, rows):
        wide = einops.repeat(rows, "b t -> b (t k)", k=3) * einops.rearrange(x, "t k -> 1 (t k)")
        return einops.reduce(wide, "b (t k) -> k b", "mean", k=3), einops.einsum(x, rows, "t k, b t -> b k")

    check(reference, args_of(reference), (), *POINTS)


def test_einops_unrolls_no_loop():
    einops = pytest.importorskip("einops")
    rearrange = einops.rearrange

    def reference(x):
        return torch.stack([rearrange(einops.repeat(row, "fresh -> fresh 2"), "a b -> (b a)") for row in x])

    check(reference, args_of(reference), (), *POINTS)


@pytest.mark.parametrize("function", UNROLLED)
def test_passes_that_depend_on_each_other_are_written_out(function):
    check(function, args_of(function), ["B <= 3"], POINTS[0], {"T": 2, "B": 2}, POINTS[2], seeds=8)


@pytest.mark.parametrize(("function", "reason"), REFUSED)
def test_what_is_not_modelled_is_refused(function, reason):
    with pytest.raises(Unsupported, match=reason):
        lowered(function, args_of(function))
