"""Operators that models share. An activation maps a number; the others give their first argument its equation."""

from __future__ import annotations

from formalera.specs.language import (
    PI,
    Array,
    Expr,
    Index,
    SpecError,
    erf,
    exp,
    log,
    maximum,
    mean,
    rsqrt,
    sigmoid,
    sqrt,
    tanh,
    total,
)


def relu(u: Expr) -> Expr:
    return maximum(u, 0)


def silu(u: Expr) -> Expr:
    return u * sigmoid(u)


def softplus(u: Expr) -> Expr:
    """log(1 + exp(u)), written so that it does not overflow."""
    return maximum(u, 0) + log(1 + exp(-abs(u)))


def gelu(u: Expr) -> Expr:
    return u / 2 * (1 + erf(u / sqrt(2)))


def gelu_tanh(u: Expr) -> Expr:
    return u / 2 * (1 + tanh(sqrt(2 / PI) * (u + 0.044715 * u**3)))


def _row_indices(x: Array) -> tuple[Index, Index, Index]:
    """A row of the matrix `x`, and two of its columns."""
    if len(x.shape) != 2:
        raise SpecError(f"{x.written(x.shape)} is not a matrix")
    rows, columns = x.shape
    return Index("t", rows), Index("i", columns), Index("j", columns)


def rms_norm(y: Array, x: Array, w: Array, *, eps: float, offset: int = 0) -> None:
    """Each row at unit root mean square, scaled by offset + w."""
    t, i, j = _row_indices(x)
    ms = Array("ms")
    ms[t] = mean(j, x[t, j] ** 2)
    y[t, i] = x[t, i] * rsqrt(ms[t] + eps) * (offset + w[i] if offset else w[i])


def layer_norm(y: Array, x: Array, w: Array, b: Array, *, eps: float) -> None:
    t, i, j = _row_indices(x)
    mu, var = Array("mu"), Array("var")
    mu[t] = mean(j, x[t, j])
    var[t] = mean(j, (x[t, j] - mu[t]) ** 2)
    y[t, i] = (x[t, i] - mu[t]) * rsqrt(var[t] + eps) * w[i] + b[i]


def softmax(y: Array, x: Array) -> None:
    """Along each row. Over the reals, subtracting the row's maximum changes nothing."""
    t, i, j = _row_indices(x)
    y[t, i] = exp(x[t, i]) / total(j, exp(x[t, j]))


def matmul(c: Array, a: Array, b: Array) -> None:
    (t, _, j), (_, i, _) = _row_indices(a), _row_indices(b)
    c[t, i] = total(j, a[t, j] * b[j, i])
