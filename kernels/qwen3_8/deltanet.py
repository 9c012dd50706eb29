"""The token mixing of Qwen3.8-27B's Gated DeltaNet: its convolution and its recurrence."""

import torch
import triton
import triton.language as tl

import formalera

MODEL = "Qwen/Qwen3.8-27B@1.0:"
CHANNELS, TAPS = tl.constexpr(10240), tl.constexpr(4)
KEY_HEADS, VALUE_HEADS, DIM = tl.constexpr(16), tl.constexpr(48), tl.constexpr(128)


@triton.jit
def _token(X, Past, s, c, T):
    """Token s of the past followed by x."""
    old = s < TAPS - 1
    new = tl.load(X + (s - (TAPS - 1)) * CHANNELS + c, ~old & (s < T + TAPS - 1), 0.0)
    return tl.where(old, tl.load(Past + s * CHANNELS + c, old, 0.0), new)


@triton.jit
def _conv(X, W, Past, Y, Kept, T, first, WIDTH: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr):
    t = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    column = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    c, m = first + column, tl.zeros([BT, BC], tl.float32)
    for j in tl.static_range(TAPS):
        m += tl.load(W + c * TAPS + j).to(tl.float32) * _token(X, Past, t + j, c, T).to(tl.float32)
    tl.store(Y + t * WIDTH + column, m * tl.sigmoid(m), t < T)
    if tl.program_id(0) == 0:
        r = tl.arange(0, TAPS).to(tl.int64)[:, None]
        tl.store(Kept + r * CHANNELS + c, _token(X, Past, T + r, c, T), r < TAPS - 1)


@formalera.implements(MODEL + "layers[*].deltanet.conv+layers[*].deltanet.split")
def conv_and_split(x, w, past):
    T, kept, first = x.shape[0], torch.empty_like(past), 0
    q, k, v = (x.new_empty(T, heads.value, DIM.value) for heads in (KEY_HEADS, KEY_HEADS, VALUE_HEADS))
    for y in q, k, v:
        width = y.shape[1] * y.shape[2]
        _conv[(triton.cdiv(T, 16), width // 256)](x, w, past, y, kept, T, first, width, 16, 256)
        first += width
    return kept, q, k, v


@triton.jit
def _delta_rule(Q, K, V, G, Beta, State, Out, Final, T, COLUMNS: tl.constexpr):
    n, i, j = tl.program_id(1), tl.arange(0, DIM), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    cell = (n * DIM + i[:, None]) * DIM + j[None, :]
    state = tl.load(State + cell)
    for t in range(T):
        key, head = (t * KEY_HEADS + n // (VALUE_HEADS // KEY_HEADS)) * DIM + i, t * VALUE_HEADS + n
        q, k, v = tl.load(Q + key), tl.load(K + key), tl.load(V + head * DIM + j).to(tl.float32)
        fade, beta = tl.exp(tl.load(G + head)), tl.load(Beta + head).to(tl.float32)
        state *= fade
        state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
        tl.store(Out + head * DIM + j, tl.sum(state * q[:, None], 0))
    tl.store(Final + cell, state)


@formalera.implements(MODEL + "layers[*].deltanet.recurrence")
def recurrence(q, k, v, g, beta, state):
    o, final = torch.empty_like(v), torch.empty_like(state)
    _delta_rule[(DIM.value // 8, VALUE_HEADS.value)](q, k, v, g, beta, state, o, final, q.shape[0], 8, num_warps=1)
    return o, final
