"""The rotary embedding of Qwen3.8-27B, which turns the first 64 of a head's 256 columns."""

import math

import torch
import triton
import triton.language as tl

import formalera

MODEL = "Qwen/Qwen3.8-27B@1.0:"


@triton.jit
def _angles(Positions, Cos, Sin, T, step, PAIRS: tl.constexpr, TOKENS: tl.constexpr):
    t, i = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, PAIRS)[None, :]
    angle = tl.load(Positions + i % 3 * T + t, t < T, 0).to(tl.float32) * tl.exp(i * step)
    tl.store(Cos + t * PAIRS + i, tl.cos(angle), t < T)
    tl.store(Sin + t * PAIRS + i, tl.sin(angle), t < T)


@formalera.implements(MODEL + "rotary")
def rotary(positions):
    T = positions.shape[1]
    cos, sin = (positions.new_empty(T, 32, dtype=torch.bfloat16) for _ in range(2))
    _angles[(triton.cdiv(T, 16),)](positions, cos, sin, T, -math.log(1e7) / 32, 32, 16)
    return cos, sin


@triton.jit
def _turn(X, Cos, Sin, Y, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr):
    t, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    head, i, column = (t * HEADS + n) * DIM, tl.arange(0, PAIRS)[None, :], tl.arange(0, DIM)[None, :]
    cos, sin = tl.load(Cos + t * PAIRS + i).to(tl.float32), tl.load(Sin + t * PAIRS + i).to(tl.float32)
    first, second = head + i, head + PAIRS + i
    a, b = tl.load(X + first).to(tl.float32), tl.load(X + second).to(tl.float32)
    stays = column >= 2 * PAIRS
    rest = tl.load(X + head + column, stays)
    tl.store(Y + first, a * cos - b * sin)
    tl.store(Y + second, b * cos + a * sin)
    tl.store(Y + head + column, rest, stays)


@formalera.implements(MODEL + "layers[*].attn.q_rope")
@formalera.implements(MODEL + "layers[*].attn.k_rope")
def rope(x, cos, sin):
    (T, heads, dim), y = x.shape, torch.empty_like(x)
    rows = math.gcd(heads, 8)
    _turn[(T, heads // rows)](x, cos, sin, y, heads, dim, cos.shape[1], rows, num_warps=rows // 4)
    return y
