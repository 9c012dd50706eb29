"""Model-labelled cases for `analyze`. A docstring starts with the result, then has words that the report must have.

`[mutates]` and `[backward]` after the result are options.
"""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl

import formalera


def vector(*others):
    return formalera.shapes("x=f32[N]", *others, where=["N <= 4096"])


def rows(*others):
    return formalera.shapes("x=f32[M,1024]", *others, where=["M <= 64"])


def blocks(x, size=128):
    return (triton.cdiv(x.numel(), size),)


def tuned_blocks(x):
    return lambda meta: blocks(x, meta["B"])


def integers(x, count, make=torch.empty):
    return make(count, dtype=torch.int32, device=x.device)


TWO_CONFIGS = [triton.Config({"B": 64}), triton.Config({"B": 128})]


@triton.jit
def add(X, Y, n, c, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(Y + i, tl.load(X + i, mask=i < n) + c, mask=i < n)


tuned_add = triton.autotune(TWO_CONFIGS, key=["n"])(add)


def added(x, c=1, *, ragged_end=True):
    y = torch.empty_like(x)
    add[blocks(x) if ragged_end else (len(x) // 128,)](x, y, len(x), c, 128)
    return y


# Inputs that may be changed.


@triton.jit
def centre(X, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    x = tl.load(X + i, mask=i < n)
    tl.store(X + i, x - tl.max(x), mask=i < n)


@vector()
def trials_in_place(x):
    """FAILED [mutates]: trial runs"""
    tuned_add[tuned_blocks(x)](x, x, len(x), 1)


@vector("z=f32[N]")
def trials_that_only_overwrite(x, z):
    """PASSED [mutates]:"""
    tuned_add[tuned_blocks(x)](z, x, len(x), 1)


@vector()
def undefined_lanes_in_place(x):
    """FAILED [mutates]: has no `other`, and that reaches x"""
    centre[blocks(x)](x, len(x), 128)


@vector()
def uninitialised_beyond_the_returned_part(x):
    """FAILED [mutates]: uninitialised read"""
    add[blocks(x)](torch.empty_like(x), x[1:], len(x) - 1, 1, 128)
    return x[:1]


# Atomics.


@triton.jit
def ticket(C, Y):
    tl.store(Y + tl.program_id(0), tl.atomic_add(C, 1))


@triton.jit
def last_one_out(C, Y):
    if tl.atomic_add(C, 1) == tl.num_programs(0) - 1:
        tl.atomic_add(Y, 1)


@triton.jit
def old_values(X, S, Y, n, GUARDED: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    old = tl.atomic_add(S + i, tl.load(X + i, mask=i < n), mask=i < n)
    tl.store(Y + tl.program_id(0), tl.sum(tl.where(i < n, old, 0.0) if GUARDED else old))


@triton.jit
def flag(X, F, HOW: tl.constexpr):
    positive = (tl.load(X + tl.program_id(0)) > 0).to(tl.int32)
    if HOW == "or":
        tl.atomic_or(F, positive)
    elif HOW == "xor":
        tl.atomic_xor(F, positive)
    elif HOW == "cas":
        tl.atomic_cas(F, 0, positive)
    elif HOW == "id":
        tl.atomic_xchg(F, tl.program_id(0))
    elif positive > 0:
        tl.atomic_xchg(F, 1)


def counted(kernel, x, make):
    y = integers(x, len(x), torch.zeros)
    kernel[(len(x),)](integers(x, 1, make), y)
    return y


def summed_old_values(x, guarded):
    y = torch.empty(blocks(x), device=x.device)
    old_values[blocks(x)](x, torch.zeros_like(x), y, len(x), guarded)
    return y


def flagged(x, how):
    flag[(len(x),)](x, f := integers(x, 1, torch.zeros), how)
    return f


@vector()
def counter_zeroed(x):
    """PASSED:"""
    return counted(ticket, x, torch.zeros)


@vector()
def counter_not_zeroed(x):
    """FAILED: uninitialised read of C"""
    return counted(ticket, x, torch.empty)


@vector()
def semaphore_not_zeroed(x):
    """FAILED: an undefined value reaches the branch"""
    return counted(last_one_out, x, torch.empty)


@vector()
def masked_off_results_dropped(x):
    """PASSED:"""
    return summed_old_values(x, True)


@vector()
def masked_off_results_summed(x):
    """UNKNOWN: a masked-off lane of an atomic"""
    return summed_old_values(x, False)


@vector()
def bitwise_atomics_commute(x):
    """PASSED:"""
    return flagged(x, "or"), flagged(x, "xor")


@vector()
def exchange_of_one_value(x):
    """PASSED: overlapping stores write equal values"""
    return flagged(x, "one")


@vector()
def exchange_of_many_values(x):
    """FAILED: programs race on F"""
    return flagged(x, "id")


@vector()
def compare_and_swap(x):
    """UNKNOWN: depend on their order"""
    return flagged(x, "cas")


# Values that every warp loads.


@triton.jit
def stepped(S, X, Y, USE: tl.constexpr):
    p = tl.program_id(0)
    i = p * 1024 + tl.arange(0, 1024)
    s = tl.load(S + p)
    if USE == "fenced":
        tl.debug_barrier()
    tl.store(S + p, s + 1)
    x = tl.load(X + i)
    if USE == "sum":
        tl.store(Y + i, x)
        tl.atomic_add(S + tl.num_programs(0), tl.sum(x * s).to(tl.int32))
    elif USE == "return":
        if s > 0:
            return
        tl.store(Y + i, x)
    elif USE == "loop":
        for _ in range(s % 4):
            x *= 2
        tl.store(Y + i, x)
    elif USE == "nothing":
        tl.store(Y + i, x)
    else:
        tl.store(Y + i, x * tl.rand(s, i))


def step(x, use):
    y = torch.zeros_like(x)
    stepped[(len(x),)](integers(x, len(x) + 1, torch.ones), x, y, use)
    return y


@rows()
def warps_through_an_opaque_value(x):
    """UNKNOWN: warps race"""
    return step(x, "rand")


@rows()
def warps_through_a_reduction(x):
    """UNKNOWN: warps race"""
    return step(x, "sum")


@rows()
def warps_through_an_early_return(x):
    """UNKNOWN: warps race"""
    return step(x, "return")


@rows()
def warps_through_a_loop_bound(x):
    """UNKNOWN: warps race"""
    return step(x, "loop")


@rows()
def warps_fenced_or_unconcerned(x):
    """PASSED:"""
    return step(x, "fenced"), step(x, "nothing")


@triton.jit
def column(S, Y):
    p, r, c = tl.program_id(0), tl.arange(0, 2)[:, None], tl.arange(0, 512)[None, :]
    s = tl.load(S + p * 2 + r)
    tl.store(S + p * 2 + r, s + 1)
    tl.store(Y + p * 1024 + r * 512 + c, s + c)


@rows("s=f32[M,2]")
def warps_through_a_broadcast(x, s):
    """UNKNOWN: warps race"""
    column[(len(x),)](s.clone(), y := torch.empty_like(x))
    return y


@triton.jit
def square_in_place(X):
    at = X + tl.program_id(0) * 1024 + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a = tl.load(at)
    tl.store(at, tl.dot(a, a))


@rows()
def dot_is_no_broadcast(x):
    """PASSED [mutates]:"""
    square_in_place[(len(x),)](x)


# Host code that reads values, and what it returns.


@formalera.shapes("x=f32[N]", where=["N <= 4"])
def sizes_rejected_after_a_check(x):
    """FAILED: raises AssertionError"""
    assert not (x != x).any()
    assert len(x) > 1
    return added(x)


@vector()
def error_inside_an_assert(x):
    """UNKNOWN: raises IndexError"""
    assert (x == x).all() or x.shape[3] == 1
    return added(x)


@vector()
def item_of_uninitialised(x):
    """UNKNOWN: never written"""
    return added(x, integers(x, 1).item())


@vector()
def count_of_unwritten(x):
    """UNKNOWN: uninitialised"""
    return (added(x, ragged_end=False) > 0).sum().item()


@vector()
def compared_before_it_is_written(x):
    """UNKNOWN: never written"""
    same = torch.equal(x, y := torch.empty_like(x))
    add[blocks(x)](x, y, len(x), int(same), 128)
    return y


@vector("count=i32[1] in 0..N")
def item_within_its_range(x, count):
    """PASSED:"""
    add[blocks(x)](x, y := torch.zeros_like(x), count.item(), 1, 128)
    return y


@vector("count=i32[1] in 0..N")
def item_changed_since(x, count):
    """UNKNOWN: out-of-bounds"""
    add[blocks(x)](x, y := torch.zeros_like(x), (count + 1).item(), 1, 128)
    return y


class Slotted:
    __slots__ = ("inner", "unset")


@vector()
def unwritten_inside_objects(x):
    """FAILED: never written"""
    outer = Slotted()
    outer.inner = SimpleNamespace(y=added(x, ragged_end=False), outer=outer)
    return outer


@vector()
def written_by_torch_alone(x):
    """PASSED:"""
    return added(torch.empty_like(x).normal_()), added(torch.sinh(x, out=torch.empty_like(x)))


# The backward pass.


@triton.jit
def weigh(X, W, Y):
    c = tl.arange(0, 1024)
    tl.store(Y + tl.program_id(0) * 1024 + c, tl.load(X + tl.program_id(0) * 1024 + c) * tl.load(W + c))


@triton.jit
def weight_gradient(G, X, DW, ATOMIC: tl.constexpr):
    c = tl.arange(0, 1024)
    part = tl.load(G + tl.program_id(0) * 1024 + c) * tl.load(X + tl.program_id(0) * 1024 + c)
    if ATOMIC:
        tl.atomic_add(DW + c, part)
    else:
        tl.store(DW + c, part)


class Weigh(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w, fault):
        weigh[(len(x) - (fault == "short"),)](x, w, y := torch.empty_like(x))
        context.fault = fault
        context.save_for_backward(x, w, y)
        return y

    @staticmethod
    def backward(context, g):
        x, w, dx = context.saved_tensors  # The output's memory is used again.
        weigh[(len(x),)](g, w, dx)
        dw = torch.empty_like(w) if context.fault == "empty" else torch.zeros_like(w)
        weight_gradient[(len(x),)](g, x, dw, context.fault != "race")
        return dx, dw, None


@rows("w=f32[1024]")
def backward_honest(x, w):
    """PASSED [backward]:"""
    return Weigh.apply(x, w, None)


@rows("w=f32[1024]")
def backward_covers_what_forward_left(x, w):
    """FAILED [backward]: part of forward0 is never written"""
    return Weigh.apply(x, w, "short")


@rows("w=f32[1024]")
def backward_races(x, w):
    """FAILED [backward]: programs race on DW"""
    return Weigh.apply(x, w, "race")


@rows("w=f32[1024]")
def backward_not_zeroed(x, w):
    """FAILED [backward]: uninitialised read of DW"""
    return Weigh.apply(x, w, "empty")


# Descriptors.


@triton.jit
def described_copy(X, Y, m, SHIFT: tl.constexpr):
    source = tl.make_tensor_descriptor(X, [m, 1024], [1024, 1], [8, 1024])
    target = tl.make_tensor_descriptor(Y, [m, 1024], [1024, 1], [8, 1024])
    row = tl.program_id(0) * 8 - SHIFT
    target.store([row, 0], source.load([row, 0]))


@rows()
def descriptor_with_no_allocator(x):
    """FAILED: cannot be launched"""
    described_copy[(triton.cdiv(len(x), 8),)](x, y := torch.empty_like(x), len(x), 0)
    return y


@rows()
def descriptor_store_at_a_negative_corner(x):
    """FAILED: no negative offset"""
    described_copy[(triton.cdiv(len(x), 8) + 1,)](x, y := torch.empty_like(x), len(x), 4)
    return y


# Integers.


@triton.jit
def integer(X, T, Y, n, WHAT: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    if WHAT == "hash":
        y = tl.load(T + ((i.to(tl.uint32) * 2654435761) >> 24))
    elif WHAT == "wide hash":
        y = tl.load(T + ((i.to(tl.uint32) * 2654435761) >> 23))
    elif WHAT == "range":
        y = tl.load(X + i - 1, mask=(i - 1).to(tl.uint32) < n, other=0)
    elif WHAT == "wrapped":
        y = tl.load(T + (i.to(tl.uint32) << 31) * 2)
    elif WHAT == "times mask":
        y = tl.sum(tl.load(T + i, mask=i < 200) * (i < 200).to(tl.int32))
    elif WHAT == "times other mask":
        y = tl.sum(tl.load(T + i, mask=i < 200) * (i <= 200).to(tl.int32))
    elif WHAT == "divide":
        y = 100 // (i % 7)
    elif WHAT == "divide, opaque":
        y = tl.rand(100 // (i % 7), i)
    elif WHAT == "divide, carried":
        y = i
        for k in range(n):
            y = y * y + 100 // k
    elif WHAT == "count down":
        y, u = i, tl.cast(n, tl.uint32)
        while u >= 0:
            u -= 1
    else:
        y = tl.where(i % 7 > 0, 100 // (i % 7), 0) + 100 // (n - i)
    tl.store(Y + i, y, mask=i < n)


def computed(x, t, what):
    integer[blocks(x)](x, t, y := torch.empty_like(x), len(x), what)
    return y


@vector("t=i32[256]")
def unsigned_wraps_that_are_meant(x, t):
    """PASSED:"""
    return computed(x, t, "hash"), computed(x, t, "range")


@vector("t=i32[256]")
def hash_wider_than_its_table(x, t):
    """FAILED: out-of-bounds read of T"""
    return computed(x, t, "wide hash")


@vector("t=i32[256]")
def unsigned_offset_that_wraps(x, t):
    """FAILED: uint32 overflow"""
    return computed(x, t, "wrapped")


@vector("t=i32[256]")
def undefined_integer_times_zero(x, t):
    """PASSED:"""
    return computed(x, t, "times mask")


@vector("t=i32[256]")
def undefined_integer_times_one(x, t):
    """FAILED: has no `other`"""
    return computed(x, t, "times other mask")


@vector("t=i32[256]")
def division_by_zero_stored(x, t):
    """FAILED: divided by zero"""
    return computed(x, t, "divide")


@vector("t=i32[256]")
def division_by_zero_through_an_opaque_value(x, t):
    """UNKNOWN: not modelled"""
    return computed(x, t, "divide, opaque")


@vector("t=i32[256]")
def division_by_zero_in_an_unsolved_loop(x, t):
    """FAILED: undefined"""
    return computed(x, t, "divide, carried")


@vector("t=i32[256]")
def unsigned_counter_that_never_ends(x, t):
    """FAILED: uint32 overflow reaches the loop bound"""
    return computed(x, t, "count down")


@vector("t=i32[256]")
def division_by_zero_discarded(x, t):
    """PASSED:"""
    return computed(x, t, "guarded")


@triton.jit
def lookup(T, Ids, Y):
    tl.store(Y + tl.program_id(0), tl.load(T + tl.load(Ids + tl.program_id(0))))


@vector("t=f32[V]", "ids=i32[N] in 0..V-1")
def range_wider_than_its_dtype(x, t, ids):
    """PASSED:"""
    lookup[(len(x),)](t, ids, y := torch.empty_like(x))
    return y


# A tuner's cache.


@triton.autotune(TWO_CONFIGS, key=["key"])
@triton.jit
def phases(X, P, Y, n, key, phase, B: tl.constexpr):
    p = tl.program_id(0)
    i = p * B + tl.arange(0, B)
    if phase == 0:
        tl.store(P + p, tl.max(tl.load(X + i, mask=i < n, other=0.0)))
    else:
        tl.store(Y + i, tl.load(X + i, mask=i < n) - tl.load(P + p), mask=i < n)


def in_two_phases(x, second_key):
    maxima, y = torch.empty(blocks(x, 64), device=x.device), torch.empty_like(x)
    phases[tuned_blocks(x)](x, maxima, y, len(x), len(x), 0)
    phases[tuned_blocks(x)](x, maxima, y, len(x), second_key, 2)
    return y


@vector()
def one_key_twice(x):
    """PASSED:"""
    return in_two_phases(x, len(x))


@vector()
def keys_that_differ_only_where_configs_agree(x):
    """PASSED:"""
    return in_two_phases(x, max(len(x), 64))


@vector()
def two_keys(x):
    """FAILED: uninitialised read of P"""
    return in_two_phases(x, len(x) + 1)
