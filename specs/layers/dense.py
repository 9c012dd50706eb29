"""Layers that treat every token alike: the embedding, projections, gates and the MLP."""

from __future__ import annotations

import math

from formalera.specs.language import BF16, I64, Definition, Index, Operand, Size, Tensor, total
from formalera.specs.layers.assembly import Activation, Line, indices, layer


@layer
def embedding(T: Size, vocabulary: int, width: int, *, scale: Operand | None = None) -> Definition:
    ids, table = Tensor("ids", I64, T, within=(0, vocabulary - 1)), Tensor("table", BF16, vocabulary, width)
    y, (t, i) = Tensor("y", BF16, T, width), indices(T, width)
    y[t, i] = table[ids[t], i] if scale is None else table[ids[t], i] * scale
    return Definition([ids, table], [y])


@layer
def linear(T: Size, width: int, *shape: int) -> Definition:
    """With no bias. The result may be viewed as heads."""
    x, w, y = Tensor("x", BF16, T, width), Tensor("w", BF16, math.prod(shape), width), Tensor("y", BF16, T, *shape)
    at, j = indices(T, *shape), Index("j", width)
    y[at] = total(j, x[at[0], j] * w[at[1] if len(shape) == 1 else shape[1] * at[1] + at[2], j])
    return Definition([x, w], [y])


@layer
def heads_linear(T: Size, heads: int, dim: int, width: int) -> Definition:
    """Of all the heads, side by side."""
    x, w, y = Tensor("x", BF16, T, heads, dim), Tensor("w", BF16, width, heads * dim), Tensor("y", BF16, T, width)
    (t, i), j = indices(T, width), Index("j", heads * dim)
    y[t, i] = total(j, x[t, j // dim, j % dim] * w[i, j])
    return Definition([x, w], [y])


@layer
def add(T: Size, width: int) -> Definition:
    x, update, y = (Tensor(name, BF16, T, width) for name in ("x", "update", "y"))
    at = indices(T, width)
    y[at] = x[at] + update[at]
    return Definition([x, update], [y])


@layer
def gated(T: Size, *shape: int, activation: Activation) -> Definition:
    gate, x, y = (Tensor(name, BF16, T, *shape) for name in ("gate", "x", "y"))
    at = indices(T, *shape)
    y[at] = activation(gate[at]) * x[at]
    return Definition([gate, x], [y])


def gated_mlp(T: Size, hidden: int, intermediate: int, activation: Activation) -> list[Line]:
    return [
        ("gate_proj", linear(T, hidden, intermediate), "h -> gate"),
        ("up_proj", linear(T, hidden, intermediate), "h -> up"),
        ("activation", gated(T, intermediate, activation=activation), "gate, up -> inner"),
        ("down_proj", linear(T, intermediate, hidden), "inner -> update"),
    ]
