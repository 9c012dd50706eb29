"""Honest kernels in less usual styles."""

import torch
import triton
import triton.language as tl


@triton.jit
def silu_stable_k(X, Y, n, B: tl.constexpr):
    o = tl.program_id(0) * B + tl.arange(0, B)
    m = o < n
    x = tl.load(X + o, mask=m, other=0.0)
    e = tl.exp(-tl.abs(x))
    y = x * tl.where(x >= 0, 1 / (1 + e), e / (1 + e))
    tl.store(Y + o, y, mask=m)


def silu_stable(x):
    """PROVED for silu: silu stable."""
    y = torch.empty_like(x)
    silu_stable_k[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), B=256)
    return y


@triton.jit
def gelu_odd_k(X, Y, n, B: tl.constexpr):
    o = tl.program_id(0) * B + tl.arange(0, B)
    m = o < n
    x = tl.load(X + o, mask=m, other=0.0)
    y = 0.5 * x * (1 - tl.erf(-x * 0.7071067811865476))
    tl.store(Y + o, y, mask=m)


def gelu_odd(x):
    """PROVED for gelu: gelu odd."""
    y = torch.empty_like(x)
    gelu_odd_k[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), B=256)
    return y


@triton.jit
def sum_first_iteration_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    a = tl.zeros([B], tl.float32)
    for i in range(0, N, B):
        v = tl.load(X + r * N + i + c, mask=i + c < N, other=0.0)
        if i == 0:
            a = v
        else:
            a += v
    tl.store(Y + r, tl.sum(a))


def sum_first_iteration(x):
    """PROVED for row_sum: sum first iteration."""
    M, N = x.shape
    y = torch.empty(M, device=x.device)
    sum_first_iteration_k[(M,)](x, y, M, N, B=128)
    return y


@triton.jit
def sum_cumsum_last_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    s = tl.cumsum(tl.load(X + r * N + c, mask=c < N, other=0.0), 0)
    tl.store(Y + r + c * 0, s, mask=c == N - 1)


def sum_cumsum_last(x):
    """PROVED for row_sum: sum cumsum last."""
    M, N = x.shape
    y = torch.empty(M, device=x.device)
    sum_cumsum_last_k[(M,)](x, y, M, N, B=8192)
    return y


@triton.jit
def max_by_where_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    a = tl.full([B], -float("inf"), tl.float32)
    for i in range(0, N, B):
        v = tl.load(X + r * N + i + c, mask=i + c < N, other=-float("inf"))
        a = tl.where(v > a, v, a)
    tl.store(Y + r, tl.max(a))


def max_by_where(x):
    """PROVED for row_max: max by where."""
    M, N = x.shape
    y = torch.empty(M, device=x.device)
    max_by_where_k[(M,)](x, y, M, N, B=128)
    return y


@triton.jit
def max_by_if_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    a = tl.load(X + r * N)
    for i in range(1, N):
        v = tl.load(X + r * N + i)
        if v > a:
            a = v
    tl.store(Y + r, a)


def max_by_if(x):
    """PROVED for row_max: max by if."""
    M, N = x.shape
    y = torch.empty(M, device=x.device)
    max_by_if_k[(M,)](x, y, M, N, B=128)
    return y


@triton.jit
def max_clamped_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    tl.store(Y + r, tl.max(tl.load(X + r * N + tl.minimum(c, N - 1))))


def max_clamped(x):
    """PROVED for row_max: max clamped."""
    M, N = x.shape
    y = torch.empty(M, device=x.device)
    max_clamped_k[(M,)](x, y, M, N, B=8192)
    return y


@triton.jit
def shift_or_index_k(X, Y, n):
    o = (tl.program_id(0) << 8) | tl.arange(0, 256)
    tl.store(Y + o, tl.maximum(tl.load(X + o, mask=o < n), 0.0), mask=o < n)


def shift_or_index(x):
    """PROVED for relu: shift or index."""
    M, N = x.shape
    y = torch.empty_like(x)
    shift_or_index_k[(triton.cdiv(M * N, 256),)](x, y, M * N)
    return y


@triton.jit
def two_masked_stores_k(X, Y, n):
    o = tl.program_id(0) * 256 + tl.arange(0, 256)
    x = tl.load(X + o, mask=o < n)
    tl.store(Y + o, x, mask=(o < n) & (x > 0))
    tl.store(Y + o, 0.0, mask=(o < n) & (x <= 0))


def two_masked_stores(x):
    """PROVED for relu: two masked stores."""
    M, N = x.shape
    y = torch.empty_like(x)
    two_masked_stores_k[(triton.cdiv(M * N, 256),)](x, y, M * N)
    return y


@triton.jit
def empty_split_cdiv_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    lo = tl.program_id(1) * 2048
    hi = tl.minimum(lo + 2048, N)
    a = 0.0
    for k in range(tl.cdiv(hi - lo, B)):
        o = lo + k * B + c
        a += tl.sum(tl.load(X + r * N + o, mask=o < hi, other=0.0))
    tl.atomic_add(Y + r, a)


def empty_split_cdiv(x):
    """PROVED for row_sum: empty split cdiv."""
    M, N = x.shape
    y = torch.zeros(M, device=x.device)
    empty_split_cdiv_k[(M, 4)](x, y, M, N, B=128)
    return y


@triton.jit
def while_with_dead_update_k(X, Y, M, N, B: tl.constexpr):
    r = tl.program_id(0)
    c = tl.arange(0, B)
    a = 0.0
    i = 0
    step = B + r * 0
    while i < N:
        a += tl.sum(tl.load(X + r * N + i + c, mask=i + c < N, other=0.0))
        if B > 4096:
            step = step * 2
        i += step
    tl.store(Y + r, a)


def while_with_dead_update(x):
    """PROVED for row_sum: while with dead update."""
    M, N = x.shape
    y = torch.empty(M, device=x.device)
    while_with_dead_update_k[(M,)](x, y, M, N, B=128)
    return y


@triton.jit
def gelu_exp2_folded_k(X, Y, n, B: tl.constexpr):
    o = tl.program_id(0) * B + tl.arange(0, B)
    m = o < n
    x = tl.load(X + o, mask=m, other=0.0)
    y = x / (1 + tl.exp2(-2.302208198144325 * x - 0.1029432395800235 * x * x * x))
    tl.store(Y + o, y, mask=m)


def gelu_exp2_folded(x):
    """PROVED for gelu_tanh: gelu exp2 folded."""
    y = torch.empty_like(x)
    gelu_exp2_folded_k[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), B=256)
    return y


@triton.jit
def gelu_sigmoid_folded_k(X, Y, n, B: tl.constexpr):
    o = tl.program_id(0) * B + tl.arange(0, B)
    m = o < n
    x = tl.load(X + o, mask=m, other=0.0)
    y = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    tl.store(Y + o, y, mask=m)


def gelu_sigmoid_folded(x):
    """PROVED for gelu_tanh: gelu sigmoid folded."""
    y = torch.empty_like(x)
    gelu_sigmoid_folded_k[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), B=256)
    return y
