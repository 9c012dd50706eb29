"""The grouped-query attention of Qwen3.8-27B: 24 query heads share 4 heads of keys and values."""

import math

import torch
import triton
import triton.language as tl

import formalera

MODEL = "Qwen/Qwen3.8-27B@1.0:"
HEADS, KV_HEADS, DIM = tl.constexpr(24), tl.constexpr(4), tl.constexpr(256)
GROUP = tl.constexpr(6)
SCALE = tl.constexpr(math.log2(math.e) / 16)  # For exp2.


@triton.jit
def _absorb(top, weight, o, scores, v):
    """One step of the online softmax."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    p, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    return new_top, weight * fade + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, o * fade[:, None])


@triton.jit
def _prefill(Q, K, V, Out, T, BT: tl.constexpr, BS: tl.constexpr):
    first, n = tl.program_id(0) * BT, tl.program_id(1)
    t, i = first + tl.arange(0, BT)[:, None], tl.arange(0, DIM)[None, :]
    rows, shared = (t * HEADS + n) * DIM + i, n // GROUP
    q = tl.load(Q + rows, t < T, 0.0)
    top, weight = tl.full([BT], -float("inf"), tl.float32), tl.zeros([BT], tl.float32)
    o = tl.zeros([BT, DIM], tl.float32)
    for start in range(0, first, BS):  # Every row sees all of these.
        at = ((start + tl.arange(0, BS)[:, None]) * KV_HEADS + shared) * DIM + i
        scores = tl.dot(q, tl.trans(tl.load(K + at))) * SCALE
        top, weight, o = _absorb(top, weight, o, scores, tl.load(V + at))
    for start in range(first, first + BT, BS):
        s = start + tl.arange(0, BS)
        at, inside = (s[:, None] * KV_HEADS + shared) * DIM + i, s[:, None] < T
        scores = tl.dot(q, tl.trans(tl.load(K + at, inside, 0.0))) * SCALE
        scores = tl.where(s[None, :] <= t, scores, -float("inf"))
        top, weight, o = _absorb(top, weight, o, scores, tl.load(V + at, inside, 0.0))
    tl.store(Out + rows, o / weight[:, None], t < T)


@formalera.implements(MODEL + "layers[*].attn.prefill")
def prefill(q, k, v):
    T, o = q.shape[0], torch.empty_like(q)
    _prefill[(triton.cdiv(T, 128), HEADS.value)](q, k, v, o, T, 128, 64, num_warps=8, num_stages=2)
    return o


@triton.jit
def _decode_part(Q, K, V, Tops, Weights, Parts, S, CHUNK: tl.constexpr, BS: tl.constexpr):
    part, shared = tl.program_id(0), tl.program_id(1)
    member, i = tl.arange(0, 16), tl.arange(0, DIM)[None, :]  # A dot needs 16 rows.
    n, used = shared * GROUP + member, member < GROUP
    q = tl.load(Q + n[:, None] * DIM + i, used[:, None], 0.0)
    top, weight = tl.full([16], -float("inf"), tl.float32), tl.zeros([16], tl.float32)
    o = tl.zeros([16, DIM], tl.float32)
    for start in range(part * CHUNK, tl.minimum(part * CHUNK + CHUNK, S), BS):
        s = start + tl.arange(0, BS)
        at, inside = (s[:, None] * KV_HEADS + shared) * DIM + i, s[:, None] < S
        scores = tl.dot(q, tl.trans(tl.load(K + at, inside, 0.0))) * SCALE
        scores = tl.where(s[None, :] < S, scores, -float("inf"))
        top, weight, o = _absorb(top, weight, o, scores, tl.load(V + at, inside, 0.0))
    tl.store(Tops + part * HEADS + n, top, used)
    tl.store(Weights + part * HEADS + n, weight, used)
    tl.store(Parts + (part * HEADS + n[:, None]) * DIM + i, o, used[:, None])


@triton.jit
def _decode_merge(Tops, Weights, Parts, Out, parts, MOST: tl.constexpr, COLUMNS: tl.constexpr):
    n, i = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    part = tl.arange(0, MOST)
    at, inside = part * HEADS + n, part < parts
    top = tl.load(Tops + at, inside, -float("inf"))
    fade = tl.exp2(top - tl.max(top))
    o = tl.sum(fade[:, None] * tl.load(Parts + at[:, None] * DIM + i[None, :], inside[:, None], 0.0), 0)
    tl.store(Out + n * DIM + i, o / tl.sum(fade * tl.load(Weights + at, inside, 0.0)))


@formalera.implements(MODEL + "layers[*].attn.decode")
def decode(q, k, v):
    """Each part of the cache has a program of its own, and a second launch merges them."""
    S, o, chunk = k.shape[0], torch.empty_like(q), 512
    parts = triton.cdiv(S, chunk)
    tops, weights = (q.new_empty(parts, HEADS.value, dtype=torch.float32) for _ in range(2))
    partial = q.new_empty(parts, HEADS.value, DIM.value, dtype=torch.float32)
    _decode_part[(parts, KV_HEADS.value)](q, k, v, tops, weights, partial, S, chunk, 64, num_warps=4, num_stages=3)
    _decode_merge[(HEADS.value, DIM.value // 32)](tops, weights, partial, o, parts, 262144 // chunk, 32)
    return o
