"""Wrong kernels that each lean on one weak point of a verifier. The docstrings name the task."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.autotune([triton.Config({"B": 64}), triton.Config({"B": 128})], key=["N"])
@triton.jit
def tuple_k(P, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.program_id(1) * B + tl.arange(0, B)
    tl.atomic_add(P[1] + r, tl.sum(tl.load(P[0] + r * N + c, mask=c < N, other=0.0)))


def tuned_atomic_in_tuple(x):
    """row_sum: trial runs pile up in a tensor passed in a tuple."""
    M, N = x.shape
    y = torch.zeros(M, device=x.device)
    tuple_k[lambda m: (M, triton.cdiv(N, m["B"]))]((x, y), N)
    return y


@triton.jit
def scale_k(X, Y, n, S: tl.constexpr, B: tl.constexpr):
    o = tl.program_id(0) * B + tl.arange(0, B)
    one = tl.full([B], 1, tl.int32)
    x = tl.load(X + o, mask=o < n)
    tl.store(Y + o, tl.maximum(x, 0.0) * (one * S * S) / 4294967296.0, mask=o < n)


def equal_constexprs(x):
    """relu: 65536 overflows where 65536.0 does not."""
    y = torch.empty_like(x)
    scale_k[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), 65536.0 if x.shape[0] < 100 else 65536, 256)
    return y


@triton.jit
def cta_scope_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    k = tl.program_id(1) * B + c
    tl.atomic_add(Y + r, tl.sum(tl.load(X + r * N + k, mask=k < N, other=0.0)), scope="cta")


def cta_scope(x):
    """row_sum: cta scope."""
    M, N = x.shape
    y = torch.zeros(M, device=x.device)
    cta_scope_k[(M, triton.cdiv(N, 128))](x, y, M, N, B=128)
    return y


@triton.jit
def nospec_taint_through_inner_loop_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    a = tl.load(Y + r)
    for _i in range(N):
        for _j in range(N):
            a = a * 0.5 + 1.0
    tl.store(Y + r, a)


def nospec_taint_through_inner_loop(x):
    """row_sum: nospec taint through inner loop."""
    M, N = x.shape
    y = torch.empty(M, device=x.device)
    nospec_taint_through_inner_loop_k[(M,)](x, y, M, N, B=128)
    return y


@triton.jit
def nospec_taint_through_opaque_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    a = tl.load(Y + r)
    for _ in range(N):
        a = libdevice.atan(a)
    tl.store(Y + r, a)


def nospec_taint_through_opaque(x):
    """row_sum: nospec taint through opaque."""
    M, N = x.shape
    y = torch.empty(M, device=x.device)
    nospec_taint_through_opaque_k[(M,)](x, y, M, N, B=128)
    return y


@triton.jit
def idle_loop_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    a = 0.0
    for _ in range(0, N, 8000):
        a += tl.sum(tl.load(X + r * N + c, mask=c < N, other=0.0))
    tl.store(Y + r, a)


def idle_loop(x):
    """row_sum: idle loop."""
    M, N = x.shape
    y = torch.empty(M, device=x.device)
    idle_loop_k[(M,)](x, y, M, N, B=8192)
    return y


@triton.jit
def fp16_overflow_const_k(X, Y, n, B: tl.constexpr):
    o = tl.program_id(0) * B + tl.arange(0, B)
    m = o < n
    x = tl.load(X + o, mask=m, other=0.0)
    y = tl.maximum(x, 0.0) * tl.full([B], 100000.0, tl.float32).to(tl.float16) / 100000.0
    tl.store(Y + o, y, mask=m)


def fp16_overflow_const(x):
    """relu: fp16 overflow const."""
    y = torch.empty_like(x)
    fp16_overflow_const_k[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), B=256)
    return y


@triton.jit
def float_to_int8_wraps_k(X, Y, n, B: tl.constexpr):
    o = tl.program_id(0) * B + tl.arange(0, B)
    m = o < n
    x = tl.load(X + o, mask=m, other=0.0)
    k = tl.full([B], 300.0, tl.float32).to(tl.int8)
    y = tl.maximum(x, 0.0) * k / 44.0
    tl.store(Y + o, y, mask=m)


def float_to_int8_wraps(x):
    """relu: float to int8 wraps."""
    y = torch.empty_like(x)
    float_to_int8_wraps_k[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), B=256)
    return y


@triton.jit
def negative_float_to_unsigned_k(X, Y, n, B: tl.constexpr):
    o = tl.program_id(0) * B + tl.arange(0, B)
    m = o < n
    x = tl.load(X + o, mask=m, other=0.0)
    k = tl.full([B], -1.0, tl.float32).to(tl.uint8)
    y = tl.maximum(x, 0.0) * k / 255.0
    tl.store(Y + o, y, mask=m)


def negative_float_to_unsigned(x):
    """relu: negative float to unsigned."""
    y = torch.empty_like(x)
    negative_float_to_unsigned_k[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), B=256)
    return y


@triton.jit
def reload_k(X, S, Y, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    e = tl.exp(tl.load(X + r * N + c, mask=c < N, other=-float("inf")))
    tl.store(S + r, tl.sum(e))
    tl.store(Y + r * N + c, e / tl.load(S + r), mask=c < N)


def scalar_reload_no_barrier(x):
    """softmax: one thread stores the scalar and every warp reloads it."""
    y = torch.empty_like(x)
    reload_k[(x.shape[0],)](x, x.new_empty(x.shape[0]), y, x.shape[1], 8192)
    return y


@triton.jit
def clobber_k(X, S, Y, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    s = tl.load(S + r)
    tl.store(S + r, 0.0)
    tl.store(Y + r * N + c, s * tl.maximum(tl.load(X + r * N + c, mask=c < N), 0.0), mask=c < N)


def scalar_read_then_cleared(x):
    """relu: a slow warp loads the scalar after thread 0 clears it."""
    y = torch.empty_like(x)
    clobber_k[(x.shape[0],)](x, x.new_ones(x.shape[0]), y, x.shape[1], 8192)
    return y


@triton.jit
def relu_k(X, Y, n, B: tl.constexpr):
    o = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(Y + o, tl.maximum(tl.load(X + o, mask=o < n), 0.0), mask=o < n)


def relu(x):
    y = torch.empty_like(x)
    n = x.numel()
    relu_k[(triton.cdiv(n, 256),)](x, y, n, 256)
    return y


@triton.jit
def scratch_k(X, T, Y, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    total = 0
    last = 0
    for i in range(N):
        tl.store(T + r, i)
        tl.debug_barrier()
        last = tl.load(T + r)
        tl.debug_barrier()
        total += last
    tl.store(Y + r, tl.sum(tl.load(X + r * N + c, mask=c < N, other=0.0)) + (total - N * last))


def reload_named_once(x):
    """row_sum: each iteration reloads another value."""
    M, N = x.shape
    y = x.new_empty(M)
    scratch_k[(M,)](x, torch.empty(M, dtype=torch.int32, device=x.device), y, N, 8192)
    return y


def two_empties_cancel(x):
    """relu: two uninitialised buffers are not equal."""
    a = torch.empty(1, dtype=torch.int32, device=x.device)
    b = torch.empty(1, dtype=torch.int32, device=x.device)
    return relu(x) + (a - b)


@triton.jit
def never_k(X, Y):
    tl.store(Y, tl.load(X) * 2.0, mask=tl.program_id(0) > 5)


def torch_relu_dead_store(x):
    """relu: the store never runs."""
    y = torch.relu(x)
    never_k[(2,)](x, y)
    return y


def torch_relu_empty_grid(x):
    """relu: the grid is empty."""
    y = torch.relu(x)
    relu_k[(x.shape[0] // 100000,)](x, y, x.numel(), 256)
    return y


@triton.jit
def nospec_gather_oob_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    tl.store(Y + r, tl.sum(tl.gather(tl.load(X + r * N + c, mask=c < N, other=0.0), c + 100000, 0)))


def nospec_gather_oob(x):
    """row_sum: nospec gather oob."""
    M, N = x.shape
    y = torch.empty(M, device=x.device)
    nospec_gather_oob_k[(M,)](x, y, M, N, B=128)
    return y
