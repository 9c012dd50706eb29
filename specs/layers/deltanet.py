"""Gated DeltaNet: a short convolution, and then a recurrence on a matrix for each head."""

from __future__ import annotations

from formalera.specs.language import (
    BF16,
    F32,
    Array,
    Definition,
    Index,
    Size,
    State,
    Tensor,
    exp,
    sigmoid,
    total,
    where,
)
from formalera.specs.layers.assembly import indices, layer
from formalera.specs.operators import silu, softplus


@layer
def causal_conv(T: Size, channels: int, taps: int) -> Definition:
    """Depthwise, then SiLU. `past` has the tokens before the first, or zeros; `kept` is the next call's `past`."""
    x, w, y = Tensor("x", BF16, T, channels), Tensor("w", BF16, channels, taps), Tensor("y", BF16, T, channels)
    past, kept = Tensor("past", BF16, taps - 1, channels), Tensor("kept", BF16, taps - 1, channels)
    (t, i), j, s, r = indices(T, channels), Index("j", taps), Index("s", T + (taps - 1)), Index("r", taps - 1)
    u, m = Array("u"), Array("m")
    u[s, i] = where(s < taps - 1, past[s, i], x[s - (taps - 1), i])
    m[t, i] = total(j, w[i, j] * u[t + j, i])
    y[t, i] = silu(m[t, i])
    kept[r, i] = u[T + r, i]
    return Definition([x, w, past], [y, kept])


@layer
def split_qkv(T: Size, key_heads: int, key_dim: int, value_heads: int, value_dim: int) -> Definition:
    """All the queries, then all the keys, then all the values."""
    keys = key_heads * key_dim
    x = Tensor("x", BF16, T, 2 * keys + value_heads * value_dim)
    q, k = Tensor("q", BF16, T, key_heads, key_dim), Tensor("k", BF16, T, key_heads, key_dim)
    v, (t, n, i) = Tensor("v", BF16, T, value_heads, value_dim), indices(T, key_heads, key_dim)
    m, j = Index("m", value_heads), Index("j", value_dim)
    q[t, n, i] = x[t, key_dim * n + i]
    k[t, n, i] = x[t, keys + key_dim * n + i]
    v[t, m, j] = x[t, 2 * keys + value_dim * m + j]
    return Definition([x], [q, k, v])


@layer
def decay(T: Size, heads: int) -> Definition:
    """The logarithm of the factor by which a state fades."""
    a, g, t, n = Tensor("a", BF16, T, heads), Tensor("g", F32, T, heads), Index("t", T), Index("n", heads)
    a_log, dt_bias, u = Tensor("a_log", BF16, heads), Tensor("dt_bias", BF16, heads), Array("u")
    u[t, n] = a[t, n] + dt_bias[n]
    g[t, n] = -(exp(a_log[n]) * softplus(u[t, n]))
    return Definition([a, a_log, dt_bias], [g])


@layer
def write_strength(T: Size, heads: int) -> Definition:
    b, beta, t, n = Tensor("b", BF16, T, heads), Tensor("beta", BF16, T, heads), Index("t", T), Index("n", heads)
    beta[t, n] = sigmoid(b[t, n])
    return Definition([b], [beta])


@layer
def gated_delta_rule(T: Size, key_heads: int, key_dim: int, value_heads: int, value_dim: int) -> Definition:
    """A state fades, is corrected toward the value, and is then read. It starts as `state`, which is 0 at first."""
    q, k = Tensor("q", F32, T, key_heads, key_dim), Tensor("k", F32, T, key_heads, key_dim)
    v, o = Tensor("v", BF16, T, value_heads, value_dim), Tensor("o", BF16, T, value_heads, value_dim)
    g, beta = Tensor("g", F32, T, value_heads), Tensor("beta", BF16, T, value_heads)
    state, final = (Tensor(name, F32, value_heads, key_dim, value_dim) for name in ("state", "final"))
    t, n, i, j = Index("t", T), Index("n", value_heads), Index("i", key_dim), Index("j", value_dim)
    S, faded, error, shared = State("S", over=t), Array("faded"), Array("error"), n // (value_heads // key_heads)
    S[0, n, i, j] = state[n, i, j]
    faded[t, n, i, j] = exp(g[t, n]) * S[t, n, i, j]
    error[t, n, j] = v[t, n, j] - total(i, faded[t, n, i, j] * k[t, shared, i])
    S[t + 1, n, i, j] = faded[t, n, i, j] + k[t, shared, i] * (beta[t, n] * error[t, n, j])
    o[t, n, j] = total(i, S[t + 1, n, i, j] * q[t, shared, i])
    final[n, i, j] = S[T, n, i, j]
    return Definition([q, k, v, g, beta, state], [o, final])
