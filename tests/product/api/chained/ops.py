"""A kernel for each node of model.py."""

import torch
import triton
import triton.language as tl

import formalera

WIDTH = tl.constexpr(16)
FADE = tl.constexpr(0.5)


@triton.jit
def _lookup(Ids, Table, Y):
    t, i = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(Y + t * WIDTH + i, tl.load(Table + tl.load(Ids + t) * WIDTH + i))


@formalera.implements("model.py:tokens")
@formalera.implements("model.py:places")
def lookup(ids, table):
    y = table.new_empty(len(ids), 16)
    _lookup[(len(ids),)](ids, table, y)
    return y


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[])
@triton.jit
def _add(X, Update, Y):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(Y + at, tl.load(X + at) + tl.load(Update + at))


@formalera.implements("model.py:sum")
@formalera.implements("model.py:layers[*].residual")
def add(x, update, out=None):
    y = torch.empty_like(x) if out is None else out
    _add[(len(x),)](x, update, y)
    return y


@triton.jit
def _linear(X, W, Y):
    t, i = tl.program_id(0), tl.arange(0, WIDTH)
    w = tl.load(W + i[:, None] * WIDTH + i[None, :]).to(tl.float32)
    tl.store(Y + t * WIDTH + i, tl.sum(w * tl.load(X + t * WIDTH + i).to(tl.float32)[None, :], 1))


@formalera.implements("model.py:head")
@formalera.implements("model.py:layers[*].o_proj")
def linear(x, w):
    y = x.new_empty(len(x), 16)
    _linear[(len(x),)](x, w, y)
    return y


@formalera.implements("model.py:layers[*].k_proj")
@formalera.implements("model.py:layers[*].v_proj")
def to_head(x, w):
    return linear(x, w)[:, None]


@triton.jit
def _conv(Joined, W, Y):
    t, i = tl.program_id(0), tl.arange(0, WIDTH)
    m = tl.load(W + 2 * i).to(tl.float32) * tl.load(Joined + t * WIDTH + i).to(tl.float32)
    m += tl.load(W + 2 * i + 1).to(tl.float32) * tl.load(Joined + (t + 1) * WIDTH + i).to(tl.float32)
    tl.store(Y + t * WIDTH + i, m * tl.sigmoid(m))


@formalera.implements("model.py:layers[*].conv")
def conv(x, w, past):
    joined, y = torch.cat([past, x]), torch.empty_like(x)
    _conv[(len(x),)](joined, w, y)
    return y, joined[-1:].clone()


@triton.jit
def _fade(X, State, Y, Final, T):
    i = tl.arange(0, WIDTH)
    h = tl.load(State + i)
    for t in range(T):
        h = h * FADE + tl.load(X + t * WIDTH + i).to(tl.float32)
        tl.store(Y + t * WIDTH + i, h)
    tl.store(Final + i, h)


@formalera.implements("model.py:layers[*].fade")
def fade(x, state):
    y, final = torch.empty_like(x), torch.empty_like(state)
    _fade[(1,)](x, state, y, final, len(x))
    return y, final


@triton.jit
def _attend(Q, K, V, Out, earlier):
    t, s, i = tl.program_id(0), tl.arange(0, 32), tl.arange(0, WIDTH)
    at, seen = s[:, None] * WIDTH + i[None, :], s <= earlier + t
    k, v = tl.load(K + at, seen[:, None], 0.0).to(tl.float32), tl.load(V + at, seen[:, None], 0.0).to(tl.float32)
    scores = tl.where(seen, tl.sum(k * tl.load(Q + t * WIDTH + i).to(tl.float32)[None, :], 1) / 4, -float("inf"))
    weights = tl.exp(scores - tl.max(scores))
    tl.store(Out + t * WIDTH + i, tl.sum(weights[:, None] * v, 0) / tl.sum(weights))


@formalera.implements("model.py:layers[*].prefill")
@formalera.implements("model.py:layers[*].decode")
def attend(q, k, v):
    o = torch.empty_like(q)
    _attend[(len(q),)](q, k, v, o, len(k) - len(q))
    return o
