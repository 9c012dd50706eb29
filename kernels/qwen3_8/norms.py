"""The norms of Qwen3.8-27B. Each reads its row once."""

import torch
import triton
import triton.language as tl

import formalera

MODEL = "Qwen/Qwen3.8-27B@1.0:"
EPS = tl.constexpr(1e-6)


@triton.jit
def _row_norm(X, Update, W, Total, Y, WIDTH: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr):
    # A row of 5120 is 4096 + 1024, so no lane is masked.
    row = tl.program_id(0).to(tl.int64) * WIDTH
    i, j = tl.arange(0, HEAD), HEAD + tl.arange(0, TAIL)
    head, tail = tl.load(X + row + i), tl.load(X + row + j)
    if Update is not None:
        head, tail = head + tl.load(Update + row + i), tail + tl.load(Update + row + j)
        tl.store(Total + row + i, head)
        tl.store(Total + row + j, tail)
    head, tail = head.to(tl.float32), tail.to(tl.float32)
    scale = tl.rsqrt((tl.sum(head * head) + tl.sum(tail * tail)) / WIDTH + EPS)
    tl.store(Y + row + i, head * scale * (1 + tl.load(W + i).to(tl.float32)))
    tl.store(Y + row + j, tail * scale * (1 + tl.load(W + j).to(tl.float32)))


@formalera.implements(MODEL + "layers[*].input_norm")
@formalera.implements(MODEL + "layers[*].post_attention_norm")
@formalera.implements(MODEL + "final_norm")
def rms_norm(x, w):
    y = torch.empty_like(x)
    _row_norm[(x.shape[0],)](x, None, w, None, y, 5120, 4096, 1024, num_warps=4)
    return y


@formalera.implements(MODEL + "layers[*].mixer_residual+layers[*].post_attention_norm")
@formalera.implements(MODEL + "layers[*].mlp_residual+layers[*].input_norm")
def add_rms_norm(x, update, w):
    total, y = torch.empty_like(x), torch.empty_like(x)
    _row_norm[(x.shape[0],)](x, update, w, total, y, 5120, 4096, 1024, num_warps=4)
    return total, y


@triton.jit
def _tile(heads, DIM: tl.constexpr, ROWS: tl.constexpr):
    head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return head * DIM + tl.arange(0, DIM)[None, :], head < heads


@triton.jit
def _head_norm(X, W, Y, heads, DIM: tl.constexpr, ROWS: tl.constexpr):
    at, inside = _tile(heads, DIM, ROWS)
    x, w = tl.load(X + at, inside, 0.0).to(tl.float32), tl.load(W + tl.arange(0, DIM)).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + EPS)
    tl.store(Y + at, x * scale[:, None] * (1 + w[None, :]), inside)


@triton.jit
def _gated_norm(X, Z, W, Y, heads, DIM: tl.constexpr, ROWS: tl.constexpr):
    at, inside = _tile(heads, DIM, ROWS)
    x, z = tl.load(X + at, inside, 0.0).to(tl.float32), tl.load(Z + at, inside, 0.0).to(tl.float32)
    weight = tl.load(W + tl.arange(0, DIM)).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + EPS)
    tl.store(Y + at, x * scale[:, None] * weight[None, :] * (z * tl.sigmoid(z)), inside)


@triton.jit
def _l2_norm(X, Y, heads, factor, DIM: tl.constexpr, ROWS: tl.constexpr):
    at, inside = _tile(heads, DIM, ROWS)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    length = tl.sum(x * x, 1)
    tl.store(Y + at, x * (factor * tl.rsqrt(length + EPS))[:, None], inside)


def _over_heads(kernel, x, *tensors, scalars=()):
    heads, dim = x.shape[0] * x.shape[1], x.shape[2]
    rows = 2048 // dim
    kernel[(triton.cdiv(heads, rows),)](x, *tensors, heads, *scalars, dim, rows, num_warps=4)
    return tensors[-1]


@formalera.implements(MODEL + "layers[*].attn.q_norm")
@formalera.implements(MODEL + "layers[*].attn.k_norm")
def head_norm(x, w):
    return _over_heads(_head_norm, x, w, torch.empty_like(x))


@formalera.implements(MODEL + "layers[*].deltanet.gated_norm")
def gated_norm(x, z, w):
    return _over_heads(_gated_norm, x, z, w, torch.empty_like(x))


@formalera.implements(MODEL + "layers[*].deltanet.q_l2norm")
def query_l2_norm(x):
    return _over_heads(_l2_norm, x, torch.empty_like(x, dtype=torch.float32), scalars=[x.shape[2] ** -0.5])


@formalera.implements(MODEL + "layers[*].deltanet.k_l2norm")
def key_l2_norm(x):
    return _over_heads(_l2_norm, x, torch.empty_like(x, dtype=torch.float32), scalars=[1.0])
