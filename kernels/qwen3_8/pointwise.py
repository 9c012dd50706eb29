"""The nodes of Qwen3.8-27B that copy elements, or map them one by one."""

import torch
import triton
import triton.language as tl

import formalera

MODEL = "Qwen/Qwen3.8-27B@1.0:"
BLOCK = tl.constexpr(1024)  # It divides every row that is mapped with no mask.


@triton.jit
def _block():
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


def _grid(x):
    return (triton.cdiv(x.numel(), BLOCK.value),)


@triton.jit
def _lookup(Ids, Table, Y, WIDTH: tl.constexpr):
    t, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + t * WIDTH + i, tl.load(Table + tl.load(Ids + t) * WIDTH + i))


@formalera.implements(MODEL + "embedding")
def embedding(ids, table):
    y = table.new_empty(ids.shape[0], table.shape[1])
    _lookup[(y.shape[0], y.shape[1] // BLOCK.value)](ids, table, y, y.shape[1])
    return y


@triton.jit
def _add(X, Update, Y):
    i = _block()
    tl.store(Y + i, tl.load(X + i) + tl.load(Update + i))


@formalera.implements(MODEL + "layers[*].mixer_residual")
@formalera.implements(MODEL + "layers[*].mlp_residual")
def add(x, update):
    y = torch.empty_like(x)
    _add[_grid(x)](x, update, y)
    return y


@triton.jit
def _gate(Gate, X, Y, SILU: tl.constexpr):
    i = _block()
    gate, x = tl.load(Gate + i).to(tl.float32), tl.load(X + i).to(tl.float32)
    tl.store(Y + i, (gate * tl.sigmoid(gate) if SILU else tl.sigmoid(gate)) * x)


@formalera.implements(MODEL + "layers[*].mlp.activation")
def swiglu(gate, x):
    y = torch.empty_like(x)
    _gate[_grid(x)](gate, x, y, SILU=True)
    return y


@formalera.implements(MODEL + "layers[*].attn.output_gate")
def output_gate(gate, x):
    y = torch.empty_like(x)
    _gate[_grid(x)](gate, x, y, SILU=False)
    return y


@triton.jit
def _split(X, Q, Gate, WIDTH: tl.constexpr, DIM: tl.constexpr, HEADS: tl.constexpr):
    t = tl.program_id(0).to(tl.int64)
    n, i = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, DIM)[None, :]
    q, gate = 2 * DIM * n + i, 2 * DIM * n + DIM + i
    tl.store(Q + t * WIDTH + DIM * n + i, tl.load(X + 2 * t * WIDTH + q))
    tl.store(Gate + t * WIDTH + DIM * n + i, tl.load(X + 2 * t * WIDTH + gate))


@formalera.implements(MODEL + "layers[*].attn.q_gate_split")
def split_query_and_gate(x):
    q, gate = x.new_empty(x.shape[0], 24, 256), x.new_empty(x.shape[0], 24, 256)
    _split[(x.shape[0], 24 // 4)](x, q, gate, 24 * 256, 256, 4)
    return q, gate


@triton.jit
def _decay(A, ALog, Bias, G, count, HEADS: tl.constexpr):
    i = _block()
    rate = tl.exp(tl.load(ALog + i % HEADS).to(tl.float32))
    u = tl.load(A + i, i < count, 0.0).to(tl.float32) + tl.load(Bias + i % HEADS).to(tl.float32)
    tl.store(G + i, -rate * (tl.maximum(u, 0.0) + tl.log(1 + tl.exp(-tl.abs(u)))), i < count)


@formalera.implements(MODEL + "layers[*].deltanet.decay")
def decay(a, a_log, dt_bias):
    g = torch.empty_like(a, dtype=torch.float32)
    _decay[_grid(a)](a, a_log, dt_bias, g, a.numel(), a.shape[1])
    return g


@triton.jit
def _sigmoid(X, Y, count):
    i = _block()
    tl.store(Y + i, tl.sigmoid(tl.load(X + i, i < count, 0.0).to(tl.float32)), i < count)


@formalera.implements(MODEL + "layers[*].deltanet.beta")
def beta(b):
    y = torch.empty_like(b)
    _sigmoid[_grid(b)](b, y, b.numel())
    return y
