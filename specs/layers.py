"""The layers of a decoder, as definitions of nodes. Tokens come first, a weight is [out, in], and there is no batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable
from typing import ParamSpec

from formalera.domains.dtypes import DType
from formalera.specs.language import (
    BF16,
    F32,
    I64,
    Array,
    Definition,
    Expr,
    Index,
    Node,
    Operand,
    Size,
    State,
    Tensor,
    cos,
    exp,
    greatest,
    log,
    mean,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    total,
    where,
)
from formalera.specs.operators import silu, softplus

P = ParamSpec("P")
Activation = Callable[[Expr], Expr]
Line = tuple[str, Callable[[], Definition], str]  # A node's name, definition and flow.


def layer(define: Callable[P, Definition]) -> Callable[P, Callable[[], Definition]]:
    """Puts off the definition until its node is used, so that a model costs nothing to import."""

    @functools.wraps(define)
    def later(*args: P.args, **kwargs: P.kwargs) -> Callable[[], Definition]:
        return functools.partial(define, *args, **kwargs)

    return later


def _indices(*shape: Expr | int) -> tuple[Index, ...]:
    """A token, a head if there are heads, and a column."""
    return tuple(map(Index, ("t", "i") if len(shape) == 2 else ("t", "n", "i"), shape))


@layer
def embedding(T: Size, vocabulary: int, width: int, *, scale: Operand | None = None) -> Definition:
    ids, table = Tensor("ids", I64, T, within=(0, vocabulary - 1)), Tensor("table", BF16, vocabulary, width)
    y, (t, i) = Tensor("y", BF16, T, width), _indices(T, width)
    y[t, i] = table[ids[t], i] if scale is None else table[ids[t], i] * scale
    return Definition([ids, table], [y])


def _normalised(x: Tensor, eps: float) -> tuple[tuple[Index, ...], Expr]:
    *row, i = _indices(*x.shape)
    j, ms = Index("j", i.extent), Array("ms")
    ms[*row] = mean(j, x[*row, j] ** 2)
    return (*row, i), x[*row, i] * rsqrt(ms[*row] + eps)


@layer
def rms_norm(T: Size, *shape: int, eps: float, offset: int = 0) -> Definition:
    """Over the last dimension, scaled by offset + w. All heads share w."""
    x, w, y = Tensor("x", BF16, T, *shape), Tensor("w", BF16, shape[-1]), Tensor("y", BF16, T, *shape)
    at, unit = _normalised(x, eps)
    y[at] = unit * (offset + w[at[-1]] if offset else w[at[-1]])
    return Definition([x, w], [y])


@layer
def linear(T: Size, width: int, *shape: int) -> Definition:
    """With no bias. The result may be viewed as heads."""
    x, w, y = Tensor("x", BF16, T, width), Tensor("w", BF16, math.prod(shape), width), Tensor("y", BF16, T, *shape)
    at, j = _indices(T, *shape), Index("j", width)
    y[at] = total(j, x[at[0], j] * w[at[1] if len(shape) == 1 else shape[1] * at[1] + at[2], j])
    return Definition([x, w], [y])


@layer
def heads_linear(T: Size, heads: int, dim: int, width: int) -> Definition:
    """Of all the heads, side by side."""
    x, w, y = Tensor("x", BF16, T, heads, dim), Tensor("w", BF16, width, heads * dim), Tensor("y", BF16, T, width)
    (t, i), j = _indices(T, width), Index("j", heads * dim)
    y[t, i] = total(j, x[t, j // dim, j % dim] * w[i, j])
    return Definition([x, w], [y])


@layer
def add(T: Size, width: int) -> Definition:
    x, update, y = (Tensor(name, BF16, T, width) for name in ("x", "update", "y"))
    at = _indices(T, width)
    y[at] = x[at] + update[at]
    return Definition([x, update], [y])


@layer
def gated(T: Size, *shape: int, activation: Activation) -> Definition:
    gate, x, y = (Tensor(name, BF16, T, *shape) for name in ("gate", "x", "y"))
    at = _indices(T, *shape)
    y[at] = activation(gate[at]) * x[at]
    return Definition([gate, x], [y])


@layer
def split_each_head(T: Size, heads: int, dim: int) -> Definition:
    """Each head has its query, and then its gate."""
    x, (t, n, i) = Tensor("x", BF16, T, heads * 2 * dim), _indices(T, heads, dim)
    q, gate = Tensor("q", BF16, T, heads, dim), Tensor("gate", BF16, T, heads, dim)
    q[t, n, i] = x[t, 2 * dim * n + i]
    gate[t, n, i] = x[t, 2 * dim * n + dim + i]
    return Definition([x], [q, gate])


@layer
def rotary(
    T: Size, context: int, pairs: int, theta: float, *, axes: int | None = None, scaled: Activation | None = None
) -> Definition:
    """With `axes`, a token has that many positions, which the pairs take in turn. `scaled` maps a frequency."""
    positions = Tensor("positions", I64, *([axes] if axes else []), T, within=(0, context - 1))
    c, s, (t, i) = Tensor("cos", BF16, T, pairs), Tensor("sin", BF16, T, pairs), _indices(T, pairs)
    frequency, angle = Array("frequency"), Array("angle")
    frequency[i] = exp(-(i / pairs) * log(theta))
    angle[t, i] = (positions[i % axes, t] if axes else positions[t]) * (scaled or (lambda f: f))(frequency[i])
    c[t, i], s[t, i] = cos(angle[t, i]), sin(angle[t, i])
    return Definition([positions], [c, s])


@layer
def rope(T: Size, heads: int, dim: int, pairs: int) -> Definition:
    """Turns the pairs (i, i + pairs). The columns past them stay."""
    x, y, (t, n, i) = Tensor("x", BF16, T, heads, dim), Tensor("y", BF16, T, heads, dim), _indices(T, heads, dim)
    c, s = Tensor("cos", BF16, T, pairs), Tensor("sin", BF16, T, pairs)
    first = x[t, n, i] * c[t, i] - x[t, n, i + pairs] * s[t, i]
    second = x[t, n, i] * c[t, i - pairs] + x[t, n, i - pairs] * s[t, i - pairs]
    y[t, n, i] = where(i < pairs, first, second if dim == 2 * pairs else where(i < 2 * pairs, second, x[t, n, i]))
    return Definition([x, c, s], [y])


def _attend(
    T: Expr | int, S: Expr, heads: int, kv_heads: int, dim: int, scalar: int, sees: Callable[[Expr, Expr], Expr | None]
) -> Definition:
    """The maximum cancels over the reals. It is written, so that a kernel is held to a stable softmax."""
    q, o = Tensor("q", BF16, T, heads, dim), Tensor("o", BF16, T, heads, dim)
    k, v = Tensor("k", BF16, S, kv_heads, dim), Tensor("v", BF16, S, kv_heads, dim)
    (t, n, i), s, j = _indices(T, heads, dim), Index("s", S), Index("j", dim)
    score, top, weight = Array("score"), Array("top"), Array("weight")
    shared, seen = n // (heads // kv_heads), sees(t, s)
    score[t, n, s] = total(j, q[t, n, j] * k[s, shared, j]) / sqrt(scalar)
    top[t, n] = greatest(s, score[t, n, s], only=seen)
    weight[t, n, s] = exp(score[t, n, s] - top[t, n])
    o[t, n, i] = total(s, weight[t, n, s] * v[s, shared, i], only=seen) / total(s, weight[t, n, s], only=seen)
    return Definition([q, k, v], [o])


@layer
def prefill(
    T: Size, heads: int, kv_heads: int, dim: int, *, window: int | None = None, scalar: int | None = None
) -> Definition:
    """Causal attention. Scores are divided by the root of `scalar`, which is `dim` unless given."""
    return _attend(
        T, T, heads, kv_heads, dim, scalar or dim, lambda t, s: (s <= t) & (s > t - window) if window else s <= t
    )


@layer
def decode(
    S: Size, heads: int, kv_heads: int, dim: int, *, window: int | None = None, scalar: int | None = None
) -> Definition:
    """One token attends to a cache of S, of which it is the last."""
    return _attend(1, S, heads, kv_heads, dim, scalar or dim, lambda t, s: s >= S - window if window else None)


@layer
def causal_conv(T: Size, channels: int, taps: int) -> Definition:
    """Depthwise, then SiLU. `past` has the tokens before the first, or zeros; `kept` is the next call's `past`."""
    x, w, y = Tensor("x", BF16, T, channels), Tensor("w", BF16, channels, taps), Tensor("y", BF16, T, channels)
    past, kept = Tensor("past", BF16, taps - 1, channels), Tensor("kept", BF16, taps - 1, channels)
    (t, i), j, s, r = _indices(T, channels), Index("j", taps), Index("s", T + (taps - 1)), Index("r", taps - 1)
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
    v, (t, n, i) = Tensor("v", BF16, T, value_heads, value_dim), _indices(T, key_heads, key_dim)
    m, j = Index("m", value_heads), Index("j", value_dim)
    q[t, n, i] = x[t, key_dim * n + i]
    k[t, n, i] = x[t, keys + key_dim * n + i]
    v[t, m, j] = x[t, 2 * keys + value_dim * m + j]
    return Definition([x], [q, k, v])


@layer
def l2_norm(T: Size, heads: int, dim: int, *, scaled: bool = False, dtype: DType = F32) -> Definition:
    """A sum of squares, not their mean. A `scaled` one is then divided by the root of `dim`."""
    x, y, (t, n, i) = Tensor("x", BF16, T, heads, dim), Tensor("y", dtype, T, heads, dim), _indices(T, heads, dim)
    j, ss = Index("j", dim), Array("ss")
    ss[t, n] = total(j, x[t, n, j] ** 2)
    unit = x[t, n, i] * rsqrt(ss[t, n] + 1e-6)
    y[t, n, i] = unit / sqrt(dim) if scaled else unit
    return Definition([x], [y])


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


@layer
def gated_rms_norm(T: Size, heads: int, dim: int, *, eps: float) -> Definition:
    """The norm comes before the gate, and scales by plain w."""
    x, z, y = (Tensor(name, BF16, T, heads, dim) for name in ("x", "z", "y"))
    w = Tensor("w", BF16, dim)
    at, unit = _normalised(x, eps)
    y[at] = unit * w[at[-1]] * silu(z[at])
    return Definition([x, z, w], [y])


def gated_mlp(T: Size, hidden: int, intermediate: int, activation: Activation) -> list[Line]:
    return [
        ("gate_proj", linear(T, hidden, intermediate), "h -> gate"),
        ("up_proj", linear(T, hidden, intermediate), "h -> up"),
        ("activation", gated(T, intermediate, activation=activation), "gate, up -> inner"),
        ("down_proj", linear(T, intermediate, hidden), "inner -> update"),
    ]


def repeated(prefix: str, layers: Collection[int], lines: Iterable[Line]) -> list[Node]:
    """The nodes `layers[*].<prefix><name>`, if there are any such layers. One named `decode` is optional."""
    return [
        Node(f"layers[*].{prefix}{name}", define, flow, tuple(layers), optional=name == "decode")
        for name, define, flow in (lines if layers else ())
    ]
