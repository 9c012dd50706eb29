"""Softmax attention, in which groups of query heads share a key and value head."""

from __future__ import annotations

from collections.abc import Callable

from formalera.specs.language import BF16, Array, Definition, Expr, Index, Size, Tensor, exp, greatest, sqrt, total
from formalera.specs.layers.assembly import Line, indices, layer
from formalera.specs.layers.dense import linear
from formalera.specs.layers.norms import rms_norm
from formalera.specs.layers.positions import rope


@layer
def split_each_head(T: Size, heads: int, dim: int) -> Definition:
    """Each head has its query, and then its gate."""
    x, (t, n, i) = Tensor("x", BF16, T, heads * 2 * dim), indices(T, heads, dim)
    q, gate = Tensor("q", BF16, T, heads, dim), Tensor("gate", BF16, T, heads, dim)
    q[t, n, i] = x[t, 2 * dim * n + i]
    gate[t, n, i] = x[t, 2 * dim * n + dim + i]
    return Definition([x], [q, gate])


def _attend(
    T: Expr | int,
    S: Expr,
    heads: int,
    kv_heads: int,
    dim: int,
    scalar: float,
    sees: Callable[[Expr, Expr], Expr | None],
) -> Definition:
    """The maximum cancels over the reals. It is written, so that a kernel is held to a stable softmax."""
    q, o = Tensor("q", BF16, T, heads, dim), Tensor("o", BF16, T, heads, dim)
    k, v = Tensor("k", BF16, S, kv_heads, dim), Tensor("v", BF16, S, kv_heads, dim)
    (t, n, i), s, j = indices(T, heads, dim), Index("s", S), Index("j", dim)
    score, top, weight = Array("score"), Array("top"), Array("weight")
    shared, seen = n // (heads // kv_heads), sees(t, s)
    score[t, n, s] = total(j, q[t, n, j] * k[s, shared, j]) / sqrt(scalar)
    top[t, n] = greatest(s, score[t, n, s], only=seen)
    weight[t, n, s] = exp(score[t, n, s] - top[t, n])
    o[t, n, i] = total(s, weight[t, n, s] * v[s, shared, i], only=seen) / total(s, weight[t, n, s], only=seen)
    return Definition([q, k, v], [o])


@layer
def prefill(
    T: Size, heads: int, kv_heads: int, dim: int, *, window: int | None = None, scalar: float | None = None
) -> Definition:
    """Causal attention. Scores are divided by the root of `scalar`, which is `dim` unless given."""
    return _attend(
        T, T, heads, kv_heads, dim, scalar or dim, lambda t, s: (s <= t) & (s > t - window) if window else s <= t
    )


@layer
def decode(
    S: Size, heads: int, kv_heads: int, dim: int, *, window: int | None = None, scalar: float | None = None
) -> Definition:
    """One token attends to a cache of S, of which it is the last."""
    return _attend(1, S, heads, kv_heads, dim, scalar or dim, lambda t, s: s >= S - window if window else None)


def projections(T: Size, hidden: int, heads: int, kv_heads: int, dim: int) -> list[Line]:
    return [
        ("q_proj", linear(T, hidden, heads, dim), "h -> q"),
        ("k_proj", linear(T, hidden, kv_heads, dim), "h -> k"),
        ("v_proj", linear(T, hidden, kv_heads, dim), "h -> v"),
    ]


def head_norms(T: Size, heads: int, kv_heads: int, dim: int, *, eps: float, offset: int = 0) -> list[Line]:
    return [
        ("q_norm", rms_norm(T, heads, dim, eps=eps, offset=offset), "q -> q"),
        ("k_norm", rms_norm(T, kv_heads, dim, eps=eps, offset=offset), "k -> k"),
    ]


def rotary_attention(
    T: Size,
    S: Size,
    heads: int,
    kv_heads: int,
    dim: int,
    pairs: int,
    *,
    angles: str = "cos, sin",
    window: int | None = None,
    scalar: float | None = None,
) -> list[Line]:
    """Rope by the values named in `angles`, and then attention: for T tokens, or for one with a cache of S."""
    return [
        ("q_rope", rope(T, heads, dim, pairs), f"q, {angles} -> q"),
        ("k_rope", rope(T, kv_heads, dim, pairs), f"k, {angles} -> k"),
        ("prefill", prefill(T, heads, kv_heads, dim, window=window, scalar=scalar), "q, k, v -> o"),
        ("decode", decode(S, heads, kv_heads, dim, window=window, scalar=scalar), "q, k_cache, v_cache -> o"),
    ]
