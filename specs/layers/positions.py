"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Callable

from formalera.specs.language import (
    BF16,
    I64,
    PI,
    Array,
    Definition,
    Expr,
    Index,
    Size,
    Tensor,
    cos,
    exp,
    log,
    sin,
    where,
)
from formalera.specs.layers.assembly import indices, layer
from formalera.specs.notation.expressions import number

Scaling = Callable[[Array, Index], Expr]  # From the frequencies, that of one pair.


@layer
def rotary(
    T: Size, context: int, pairs: int, theta: float, *, axes: int | None = None, scaled: Scaling | None = None
) -> Definition:
    """With `axes`, a token has that many positions, which the pairs take in turn."""
    positions = Tensor("positions", I64, *([axes] if axes else []), T, within=(0, context - 1))
    c, s, (t, i) = Tensor("cos", BF16, T, pairs), Tensor("sin", BF16, T, pairs), indices(T, pairs)
    frequency, angle = Array("frequency"), Array("angle")
    frequency[i] = exp(-(i / pairs) * log(theta))
    position = positions[i % axes, t] if axes else positions[t]
    angle[t, i] = position * (scaled(frequency, i) if scaled else frequency[i])
    c[t, i], s[t, i] = cos(angle[t, i]), sin(angle[t, i])
    return Definition([positions], [c, s])


@layer
def rope(T: Size, heads: int, dim: int, pairs: int) -> Definition:
    """Turns the pairs (i, i + pairs). The columns past them stay."""
    x, y, (t, n, i) = Tensor("x", BF16, T, heads, dim), Tensor("y", BF16, T, heads, dim), indices(T, heads, dim)
    c, s = Tensor("cos", BF16, T, pairs), Tensor("sin", BF16, T, pairs)
    first = x[t, n, i] * c[t, i] - x[t, n, i + pairs] * s[t, i]
    second = x[t, n, i] * c[t, i - pairs] + x[t, n, i - pairs] * s[t, i - pairs]
    turns_all = number(dim).term is number(2 * pairs).term
    y[t, n, i] = where(i < pairs, first, second if turns_all else where(i < 2 * pairs, second, x[t, n, i]))
    return Definition([x, c, s], [y])


def slowed_past(original_context: int, factor: float, low: float, high: float) -> Scaling:
    """Llama 3's scaling. A pair that turns under `low` times in the original context is slowed by `factor`.

    One that turns over `high` times keeps its frequency, and those between are blended.
    """

    def scaled(frequency: Array, i: Index) -> Expr:
        turns, blend, slow = Array("turns"), Array("blend"), frequency[i] / factor
        turns[i] = original_context * frequency[i] / (2 * PI)
        blend[i] = (turns[i] - low) / (number(high) - low)
        between = (1 - blend[i]) * slow + blend[i] * frequency[i]
        return where(turns[i] < low, slow, where(turns[i] > high, frequency[i], between))

    return scaled
