"""Kernels that all equal their references over the reals. A constexpr `FORM` picks how each treats its floats."""

import torch
import triton
import triton.language as tl


@triton.jit
def pointwise_kernel(X, Y, OUT, N, FORM: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    x = tl.load(X + i, mask=i < N, other=0.0)
    y = tl.load(Y + i, mask=i < N, other=0.0)
    if FORM != "own dtype":
        x, y = x.to(tl.float32), y.to(tl.float32)
    if FORM == "fp8":
        x = x.to(tl.float8e4nv).to(tl.float32)
    if FORM == "bf16":
        x = x.to(tl.bfloat16).to(tl.float32)
    if FORM == "f16":
        x = x.to(tl.float16).to(tl.float32)
    if FORM == "bf16 when long":
        x = tl.where(N > 50_000, x.to(tl.bfloat16).to(tl.float32), x)
    if FORM == "bf16 and unused":
        x.to(tl.bfloat16)
    if FORM == "bf16 in a mask":
        x = tl.load(X + i, mask=(i < N) & (x.to(tl.bfloat16) > 0.5), other=0.0)
    if FORM == "absorbed":
        x = (x + 1e8) - 1e8
    if FORM == "absorbed when long":
        x = tl.where(N > 50_000, (x + 1e8) - 1e8, x)
    if FORM == "absorbed by an input":
        x = (x + y * y * y * y) - y * y * y * y
    if FORM == "overflows":
        x = (x * 2.0**120) * 2.0**-120
    if FORM == "mask in f16":
        x = x * (i < N).to(tl.float16)
    tl.store(OUT + i, x * y + x, mask=i < N)


def pointwise(x, y, form):
    out = torch.empty_like(x)
    narrow = y.half().float() if form == "host cast" else y
    pointwise_kernel[(triton.cdiv(len(x), 256),)](x, narrow, out, len(x), form)
    return out


def pointwise_reference(x, y, form):
    return (x.float() * y.float() + x.float()).to(x.dtype)


def pointwise_above_half(x, y, form):
    return pointwise_reference(torch.where(x > 0.5, x, 0.0), y, form)


def pointwise_quantised(x, y, form):
    return pointwise_reference(x.to(torch.float8_e5m2).float(), y, form)


def pointwise_in_bf16(x, y, form):
    """The reference itself rounds there."""
    x = x.bfloat16().float()
    return x * y + x


@triton.jit
def sum_kernel(X, OUT, N, FORM: tl.constexpr, BLOCK: tl.constexpr):
    X += tl.program_id(0) * N
    lanes = tl.arange(0, BLOCK)
    narrow: tl.constexpr = FORM == "carried" or FORM == "recast" or FORM == "clamped"
    acc = tl.zeros([BLOCK], X.dtype.element_ty if narrow else tl.float32)
    for start in range(0, N, BLOCK):
        x = tl.load(X + start + lanes, mask=start + lanes < N, other=0.0)
        if FORM == "recast":
            acc = (acc.to(tl.float32) + x).to(acc.dtype)
        elif FORM == "clamped":
            acc = tl.maximum(acc + x, -float("inf")).to(acc.dtype)
        elif FORM == "tile sums":
            acc += tl.where(lanes == 0, tl.sum(x), 0.0)
        else:
            acc += x
    tl.store(OUT + tl.program_id(0), tl.sum(acc.to(tl.float32)))


@triton.jit
def atomic_sum_kernel(X, OUT, N, BLOCK: tl.constexpr):
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + tl.program_id(0) * N + i, mask=i < N, other=0.0)
    tl.atomic_add(OUT + tl.program_id(0), tl.sum(x.to(tl.float32)))


def row_sum(x, form):
    M, N = x.shape
    if form.startswith("atomics"):
        out = x.new_zeros(M, dtype=torch.float32 if form == "atomics in f32" else x.dtype)
        atomic_sum_kernel[(M, triton.cdiv(N, 32))](x, out, N, 32)
        return out.to(x.dtype)
    out = x.new_empty(M)
    sum_kernel[(M,)](x, out, N, form, 32)
    return out


def row_sum_reference(x, form):
    return x.sum(1)


@triton.jit
def matmul_kernel(A, B, C, M, N, K, FORM: tl.constexpr):
    rows, cols = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    acc = tl.zeros((32, 32), tl.float16 if FORM == "f16 accumulator" else tl.float32)
    for start in range(0, K, 32):
        k = start + tl.arange(0, 32)
        a = tl.load(A + rows * K + k[None, :], mask=(rows < M) & (k[None, :] < K), other=0.0)
        b = tl.load(B + k[:, None] * N + cols, mask=(k[:, None] < K) & (cols < N), other=0.0)
        if FORM == "fp8 operands":
            a, b = a.to(tl.float8e5), b.to(tl.float8e5)
        acc = tl.dot(a.to(b.dtype), b, acc, out_dtype=acc.dtype)
    tl.store(C + rows * N + cols, acc, mask=(rows < M) & (cols < N))


def matmul(a, b, form):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    matmul_kernel[(triton.cdiv(M, 32), triton.cdiv(N, 32))](a, b, c, M, N, K, form)
    return c


def matmul_reference(a, b, form):
    return (a.float() @ b.float()).to(a.dtype)


@triton.jit
def softmax_kernel(X, Y, N, FORM: tl.constexpr, BLOCK: tl.constexpr):
    X, Y, lanes = X + tl.program_id(0) * N, Y + tl.program_id(0) * N, tl.arange(0, BLOCK)
    tops = tl.load(X + lanes, mask=lanes < N, other=-float("inf"))
    for start in range(0, BLOCK if FORM == "first block's maximum" else N, BLOCK):
        tops = tl.maximum(tops, tl.load(X + start + lanes, mask=start + lanes < N, other=-float("inf")))
    top = 0.0 if FORM == "no maximum" else tl.max(tops)
    if FORM == "maximum from 0":
        top = tl.maximum(top, 0.0)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, N, BLOCK):
        sums += tl.exp(tl.load(X + start + lanes, mask=start + lanes < N, other=-float("inf")) - top)
    for start in range(0, N, BLOCK):
        x = tl.load(X + start + lanes, mask=start + lanes < N, other=0.0)
        y = tl.exp(x - (top + tl.log(tl.sum(sums)))) if FORM == "log-sum-exp" else tl.exp(x - top) / tl.sum(sums)
        tl.store(Y + start + lanes, y, mask=start + lanes < N)


def softmax(x, form):
    y = torch.empty_like(x)
    softmax_kernel[(x.shape[0],)](x, y, x.shape[1], form, 64)
    return y


def softmax_reference(x, form):
    return x.softmax(1)


def softmax_as_unstable(x, form):
    return x.exp() / x.exp().sum(1, keepdim=True)


def softmax_in_torch(x, y, form):
    return pointwise(x.softmax(0), y, form)


def softmax_in_torch_reference(x, y, form):
    return pointwise_reference(x.softmax(0), y, form)


@triton.jit
def norm_kernel(X, W, Y, N, FORM: tl.constexpr):
    lanes = tl.arange(0, 128)
    x = tl.load(X + tl.program_id(0) * N + lanes, mask=lanes < N, other=0.0)
    w, wide = tl.load(W + lanes, mask=lanes < N, other=0.0), x.to(tl.float32)
    squares = (x * x).to(tl.float32) if FORM == "narrow squares" else wide * wide
    mean = tl.sum(wide) / N
    if FORM == "one pass" or FORM == "narrow squares":
        variance = tl.sum(squares) / N - mean * mean
    else:
        centred = tl.where(lanes < N, wide - mean, 0.0)
        variance = tl.sum(centred * centred) / N
    rstd = tl.rsqrt(variance + 1e-5)
    if FORM == "scale and shift":
        y = wide * (rstd * w) - mean * (rstd * w)
    elif FORM == "rounded before the weight":
        y = ((wide - mean) * rstd).to(x.dtype) * w
    else:
        y = (wide - mean) * rstd * w
    tl.store(Y + tl.program_id(0) * N + lanes, y, mask=lanes < N)


@triton.jit
def rms_kernel(X, Y, N, BLOCK: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=tl.arange(0, BLOCK) < N, other=0.0)
    squares = tl.sum(x * x)
    tl.store(Y + at, x * tl.rsqrt(squares / N + 1e-6), mask=tl.arange(0, BLOCK) < N)


def rms(x, form):
    """A tree of positive terms loses very little, even in bf16."""
    y = torch.empty_like(x)
    rms_kernel[(x.shape[0],)](x, y, x.shape[1], 8192)
    return y


def rms_reference(x, form):
    return torch.nn.functional.rms_norm(x.float(), x.shape[1:], eps=1e-6).to(x.dtype)


def norm(x, w, form):
    y = torch.empty_like(x)
    norm_kernel[(x.shape[0],)](x, w, y, x.shape[1], form)
    return y


def norm_reference(x, w, form):
    return torch.nn.functional.layer_norm(x, w.shape, w)


@triton.jit
def tanh_kernel(X, Y, N, FORM: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    e = tl.exp(2 * tl.load(X + i, mask=i < N, other=0.0))
    tl.store(Y + i, (e - 1) / (e + 1) if FORM == "quotient" else 1 - 2 / (e + 1), mask=i < N)


def tanh(x, form):
    y = torch.empty_like(x)
    tanh_kernel[(triton.cdiv(len(x), 256),)](x, y, len(x), form)
    return y


def tanh_reference(x, form):
    return x.tanh()
