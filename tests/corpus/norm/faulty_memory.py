"""Kernels that touch what they do not own, use what nothing defined, or race."""

import torch
import triton
import triton.language as tl

import formalera

node = formalera.implements("Qwen/Qwen3.8-27B@1.0:layers[*].input_norm")


@triton.jit
def kernel(X, W, Y, stride, N, eps, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(1 if FAULT == "axis" else 0)
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    start = row * stride
    if FAULT == "bytes":
        start = row * (2 * stride) // 2  # suspect: byte_offset_overflows
    if FAULT == "long mask":
        x = tl.load(X + start + cols, mask=cols <= N, other=0.0)  # suspect: load_one_long
    elif FAULT == "no other":
        x = tl.load(X + start + cols, mask=mask)  # suspect: load_without_other
    else:
        x = tl.load(X + start + cols, mask, 0.0)  # suspect: long_stride, spare_program, byte_offset_overflows
    x = x.to(tl.float32)
    w = tl.load(W + cols, mask=mask, other=0.0).to(tl.float32)
    if FAULT == "weights":
        w = tl.load(W + cols).to(tl.float32)  # suspect: weights_unmasked
    y = x * tl.rsqrt(tl.sum(x * x) / N + eps) * (1.0 + w)
    if FAULT == "long store":
        tl.store(Y + row * N + cols, y, mask=cols <= N)  # suspect: store_one_long
    else:
        tl.store(Y + row * N + cols, y, mask=mask)  # suspect: spare_program


def launch(x, w, fault="", stride=5120, grid=None):
    y = torch.empty_like(x)
    grid = grid or (x.shape[0],)
    kernel[grid](x, w, y, stride, x.shape[1], 1e-6, FAULT=fault, BLOCK=8192)  # suspect: rows_on_second_axis
    return y


@node
def load_one_long(x, w):
    """UNSAFE at T=1: the load's mask is cols <= N."""
    return launch(x, w, "long mask")


@node
def store_one_long(x, w):
    """UNSAFE at T=1: the store's mask is cols <= N."""
    return launch(x, w, "long store")


@node
def weights_unmasked(x, w):
    """UNSAFE at T=1: reads past w, though those lanes are never stored."""
    return launch(x, w, "weights")


@node
def load_without_other(x, w):
    """UNSAFE at T=1: masked-off lanes, which are undefined, reach the sum."""
    return launch(x, w, "no other")


@node
def long_stride(x, w):
    """UNSAFE at T=2: steps a whole block from row to row."""
    return launch(x, w, stride=8192)


@node
def spare_program(x, w):
    """UNSAFE at T=1: one program more than there are rows."""
    return launch(x, w, grid=(x.shape[0] + 1,))


@node
def byte_offset_overflows(x, w):
    """UNSAFE at T=209717: the offset in bytes of row 209716 does not fit in an int32."""
    return launch(x, w, "bytes")


@node
def rows_on_second_axis(x, w):
    """UNSAFE at T=65536: the grid's second axis ends at 65535."""
    return launch(x, w, "axis", grid=(1, x.shape[0]))


@triton.jit
def sum_kernel(X, S, N, ATOMIC: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x = tl.load(X + row * N + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)
    if ATOMIC:
        tl.atomic_add(S + row, tl.sum(x * x))  # suspect: scratch_not_zeroed, scratch_too_small
    else:
        tl.store(S + row, tl.load(S + row) + tl.sum(x * x))  # suspect: sum_without_atomics


@triton.jit
def scale_kernel(X, W, S, Y, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    ss = tl.load(S + row)  # suspect: scratch_not_zeroed, scratch_too_small, sum_read_too_early
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + row * N + cols).to(tl.float32)
    tl.store(Y + row * N + cols, x * tl.rsqrt(ss / N + eps) * (1.0 + tl.load(W + cols).to(tl.float32)))


def through_scratch(x, w, sums, atomic=True):
    T, N = x.shape
    y = torch.empty_like(x)
    sum_kernel[(T, 5)](x, sums, N, ATOMIC=atomic, BLOCK=1024)
    scale_kernel[(T, 5)](x, w, sums, y, N, 1e-6, BLOCK=1024)
    return y


@node
def scratch_not_zeroed(x, w):
    """UNSAFE at T=1: adds into uninitialised memory."""
    return through_scratch(x, w, torch.empty(x.shape[0], dtype=torch.float32, device=x.device))


@node
def scratch_too_small(x, w):
    """UNSAFE at T=4097: the scratch buffer has room for 4096 rows."""
    return through_scratch(x, w, torch.zeros(4096, dtype=torch.float32, device=x.device))


@node
def sum_without_atomics(x, w):
    """RACE at T=1: five programs load, add to and store one sum."""
    return through_scratch(x, w, torch.zeros(x.shape[0], dtype=torch.float32, device=x.device), atomic=False)


@triton.jit
def fused_kernel(X, W, S, Y, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x = tl.load(X + row * N + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)
    tl.atomic_add(S + row, tl.sum(x * x))  # suspect: sum_read_too_early
    tl.debug_barrier()
    scale_kernel(X, W, S, Y, N, eps, BLOCK)


@node
def sum_read_too_early(x, w):
    """RACE at T=1: a barrier does not wait for other programs' atomics."""
    T, N = x.shape
    y = torch.empty_like(x)
    fused_kernel[(T, 5)](x, w, torch.zeros(T, dtype=torch.float32, device=x.device), y, N, 1e-6, BLOCK=1024)
    return y


@triton.jit
def one_slot_kernel(X, W, S, Y, N, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * N + cols
    x = tl.load(X + offsets, mask=cols < N, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=cols < N, other=0.0).to(tl.float32)
    tl.store(S, tl.rsqrt(tl.sum(x * x) / N + eps))  # suspect: one_slot_for_all_rows
    tl.debug_barrier()
    tl.store(Y + offsets, x * tl.load(S) * (1.0 + w), mask=cols < N)  # suspect: one_slot_for_all_rows


@node
def one_slot_for_all_rows(x, w):
    """RACE at T=2: every row keeps its scale in the same element."""
    T, N = x.shape
    y = torch.empty_like(x)
    one_slot_kernel[(T,)](x, w, torch.empty(1, dtype=torch.float32, device=x.device), y, N, 1e-6, BLOCK=8192)
    return y
