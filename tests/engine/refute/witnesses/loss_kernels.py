"""Pairs of kernels that equal one reference over the reals. `STABLE` picks the one that is right in floats too."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def normed_layer_kernel(X, W, B, Y, K, N: tl.constexpr, BIAS_FIRST: tl.constexpr):
    rows, cols = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, N)[None, :]
    acc = tl.zeros([16, N], tl.float32) + (tl.load(B + cols) if BIAS_FIRST else 0.0)
    for start in range(0, K, 16):
        k = start + tl.arange(0, 16)
        acc = tl.dot(tl.load(X + rows * K + k[None, :]), tl.load(W + cols * K + k[:, None]), acc)
    acc += 0.0 if BIAS_FIRST else tl.load(B + cols)
    centred = acc - tl.sum(acc, 1)[:, None] / N
    tl.store(Y + rows * N + cols, centred * tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / N + 1e-5))


def normed_layer(x, w, b, bias_first):
    y = b.new_empty(len(x), len(w))
    normed_layer_kernel[(len(x) // 16,)](x, w, b, y, x.shape[1], len(w), bias_first)
    return y


def normed_layer_reference(x, w, b, bias_first):
    return torch.nn.functional.layer_norm(x.float() @ w.float().T + b, b.shape)


@triton.jit
def lane_kernel(X, Y, OUT, N, KIND: tl.constexpr, STABLE: tl.constexpr):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    x, y = tl.load(X + i, mask=i < N, other=1), tl.load(Y + i, mask=i < N, other=1)
    if KIND == "softplus":
        out = tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x))) if STABLE else tl.log(1 + tl.exp(x))
    elif KIND == "roots":
        out = 1 / (tl.sqrt(x * x + 1) + tl.abs(x)) if STABLE else tl.sqrt(x * x + 1) - tl.abs(x)
    elif KIND == "log ratio":
        out = (libdevice.log1p(x * x) if STABLE else tl.log(1 + x * x)) / (x * x)
    elif KIND == "late":
        offset = 0.0 if STABLE else tl.where(i >= 3000, 1e7, 0.0)
        out = (x + offset) - (y + offset)
    elif KIND == "bucket":
        out = tl.floor(tl.div_rn(x, y) if STABLE else x * tl.div_rn(1.0, y))
    elif KIND == "reciprocal":
        out = tl.floor(x * tl.div_rn(1.0, y))
    elif KIND == "elapsed":
        out = (x - y).to(tl.float32) if STABLE else x.to(tl.float32) - y.to(tl.float32)
    elif KIND == "phase":
        out = tl.sin(x * (i.to(tl.float32) if STABLE else i.to(tl.float16).to(tl.float32)))
    tl.store(OUT + i, out, mask=i < N)


def lanes(x, y, kind, stable):
    out = torch.empty_like(x, dtype=torch.float32)
    lane_kernel[(triton.cdiv(len(x), 512),)](x, y, out, len(x), kind, stable)
    return out


def lanes_reference(x, y, kind, stable):
    return {
        "softplus": lambda: torch.logaddexp(x, torch.zeros_like(x)),
        "roots": lambda: 1 / ((x * x + 1).sqrt() + x.abs()),
        "log ratio": lambda: (x * x).log1p() / (x * x),
        "late": lambda: x - y,
        "bucket": lambda: (x / y).floor(),
        "reciprocal": lambda: (x * (1 / y)).floor(),
        "elapsed": lambda: (x - y).float(),
        "phase": lambda: (x * torch.arange(len(x), device=x.device)).sin(),
    }[kind]()


@triton.jit
def row_kernel(X, Y, OUT, N, KIND: tl.constexpr, STABLE: tl.constexpr):
    j = tl.arange(0, 256)
    at, inside = tl.program_id(0) * N + j, j < N
    x, y = tl.load(X + at, mask=inside, other=0.0), tl.load(Y + at, mask=inside, other=0.0)
    if KIND == "covariance":
        a, b = tl.sum(x) / N, tl.sum(y) / N
        out = tl.sum(tl.where(inside, (x - a) * (y - b), 0.0)) / N if STABLE else tl.sum(x * y) / N - a * b
    elif KIND == "all but first":
        out = tl.sum(tl.where(j > 0, x, 0.0)) if STABLE else tl.sum(x) - tl.sum(tl.where(j == 0, x, 0.0))
    elif KIND == "floor":
        top = tl.maximum(tl.max(tl.where(inside, x, -float("inf"))), -float("inf") if STABLE else -5e4)
        out = top + tl.log(tl.sum(tl.where(inside, tl.exp(x - top), 0.0)))
    elif KIND == "gap":
        out = tl.sum(x - y) if STABLE else tl.sum(x.to(tl.float16).to(tl.float32) - y)
    tl.store(OUT + tl.program_id(0), out)


def rows(x, y, kind, stable):
    out = x.new_empty(len(x))
    row_kernel[(len(x),)](x, y, out, x.shape[1], kind, stable)
    return out


def rows_reference(x, y, kind, stable):
    return {
        "covariance": lambda: ((x - x.mean(1, keepdim=True)) * (y - y.mean(1, keepdim=True))).mean(1),
        "all but first": lambda: x[:, 1:].sum(1),
        "floor": lambda: x.logsumexp(1),
        "gap": lambda: (x - y).sum(1),
    }[kind]()


@triton.jit
def gate_kernel(S, OUT, N: tl.constexpr, STABLE: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    s = tl.load(S + at)
    e = tl.exp(s - tl.max(s) if STABLE else s)
    tl.store(OUT + at, e / tl.sum(e))


def layer(x, w, b, kind, stable):
    scores = torch.nn.functional.gelu(torch.nn.functional.linear(x, w, b))
    out = torch.empty_like(scores)
    gate_kernel[(len(x),)](scores, out, len(w), stable)
    return out


def layer_reference(x, w, b, kind, stable):
    return torch.nn.functional.gelu(torch.nn.functional.linear(x, w, b)).softmax(1)


@triton.jit
def guard_kernel(X, OUT, N, EPSILON: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + i, mask=i < N, other=1.0)
    tl.store(OUT + i, x / (tl.abs(x) + EPSILON), mask=i < N)


def guarded(x):
    out = torch.empty_like(x)
    guard_kernel[(triton.cdiv(len(x), 64),)](x, out, len(x), 2e-9)
    return out


def guarded_reference(x):
    return x / (x.abs() + 1e-9)
