"""A mixture of experts. A token has a slot k for each expert that it is sent to."""

from __future__ import annotations

from formalera.specs.language import BF16, I64, Array, Definition, Index, Size, Tensor, exp, greatest, ranked, total
from formalera.specs.layers.assembly import Activation, Line, indices, layer
from formalera.specs.layers.dense import gated, linear


@layer
def routing(T: Size, count: int, chosen: int, *, renormalised: bool) -> Definition:
    """The experts with the greatest logits, best first, and their shares of a softmax.

    Of equal logits, the expert with the lower number comes first. `renormalised` shares add up to 1.
    """
    logits = Tensor("logits", BF16, T, count)
    experts, shares = Tensor("experts", I64, T, chosen), Tensor("shares", BF16, T, chosen)
    t, k, e, top, weight = Index("t", T), Index("k", chosen), Index("e", count), Array("top"), Array("weight")
    experts[t, k] = ranked(e, logits[t, e], k)
    top[t] = greatest(e, logits[t, e])
    weight[t, e] = exp(logits[t, e] - top[t])
    whole = total(k, weight[t, experts[t, k]]) if renormalised else total(e, weight[t, e])
    shares[t, k] = weight[t, experts[t, k]] / whole
    return Definition([logits], [experts, shares])


@layer
def experts_gate_up(T: Size, count: int, chosen: int, hidden: int, inner: int) -> Definition:
    """An expert's weight has the rows of its gate, and then those of its up projection."""
    x, experts = Tensor("x", BF16, T, hidden), Tensor("experts", I64, T, chosen, within=(0, count - 1))
    w = Tensor("w", BF16, count, 2 * inner, hidden)
    gate, up = Tensor("gate", BF16, T, chosen, inner), Tensor("up", BF16, T, chosen, inner)
    t, k, i, j = Index("t", T), Index("k", chosen), Index("i", inner), Index("j", hidden)
    gate[t, k, i] = total(j, x[t, j] * w[experts[t, k], i, j])
    up[t, k, i] = total(j, x[t, j] * w[experts[t, k], inner + i, j])
    return Definition([x, experts, w], [gate, up])


@layer
def experts_down(T: Size, count: int, chosen: int, inner: int, hidden: int) -> Definition:
    x, experts = Tensor("x", BF16, T, chosen, inner), Tensor("experts", I64, T, chosen, within=(0, count - 1))
    w, y = Tensor("w", BF16, count, hidden, inner), Tensor("y", BF16, T, chosen, hidden)
    t, k, i, j = Index("t", T), Index("k", chosen), Index("i", hidden), Index("j", inner)
    y[t, k, i] = total(j, x[t, k, j] * w[experts[t, k], i, j])
    return Definition([x, experts, w], [y])


@layer
def combine(T: Size, chosen: int, width: int) -> Definition:
    x, shares, y = Tensor("x", BF16, T, chosen, width), Tensor("shares", BF16, T, chosen), Tensor("y", BF16, T, width)
    (t, i), k = indices(T, width), Index("k", chosen)
    y[t, i] = total(k, x[t, k, i] * shares[t, k])
    return Definition([x, shares], [y])


def mixture(
    T: Size, count: int, chosen: int, hidden: int, inner: int, activation: Activation, *, renormalised: bool
) -> list[Line]:
    """Each token goes through `chosen` of `count` gated MLPs."""
    return [
        ("router", linear(T, hidden, count), "h -> scores"),
        ("routing", routing(T, count, chosen, renormalised=renormalised), "scores -> experts, shares"),
        ("gate_up_proj", experts_gate_up(T, count, chosen, hidden, inner), "h, experts -> gate, up"),
        ("activation", gated(T, chosen, inner, activation=activation), "gate, up -> inner"),
        ("down_proj", experts_down(T, count, chosen, inner, hidden), "inner, experts -> updates"),
        ("combine", combine(T, chosen, hidden), "updates, shares -> update"),
    ]
