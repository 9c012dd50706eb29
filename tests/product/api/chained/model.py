"""A small decoder: a convolution and a recurrence in the even layers, and attention in the odd ones."""

from formalera.specs import layers as L
from formalera.specs.language import BF16, F32, Definition, Index, Model, Node, Size, State, Tensor

CONTEXT, WIDTH = 32, 16
T, S = Size("T", at_most=CONTEXT), Size("S", at_most=CONTEXT)


def fading():
    x, y = Tensor("x", BF16, T, WIDTH), Tensor("y", BF16, T, WIDTH)
    state, final, t, i = Tensor("state", F32, WIDTH), Tensor("final", F32, WIDTH), Index("t", T), Index("i", WIDTH)
    h = State("h", over=t)
    h[0, i] = state[i]
    h[t + 1, i] = h[t, i] / 2 + x[t, i]
    y[t, i] = h[t + 1, i]
    final[i] = h[T, i]
    return Definition([x, state], [y, final])


recurrent = [("conv", L.causal_conv(T, WIDTH, 2), "x -> h"), ("fade", fading, "h -> update")]
attention = [
    ("k_proj", L.linear(T, WIDTH, 1, WIDTH), "x -> k"),
    ("v_proj", L.linear(T, WIDTH, 1, WIDTH), "x -> v"),
    ("prefill", L.prefill(T, 1, 1, WIDTH), "k, k, v -> o"),
    ("decode", L.decode(S, 1, 1, WIDTH), "k, keys, values -> o"),
    ("o_proj", L.heads_linear(T, 1, WIDTH, WIDTH), "o -> update"),
]
nodes = [
    Node("tokens", L.embedding(T, CONTEXT, WIDTH), "ids -> x"),
    Node("places", L.embedding(T, CONTEXT, WIDTH), "positions -> update"),
    Node("sum", L.add(T, WIDTH), "x, update -> x"),
    *L.repeated("", [0, 2], recurrent),
    *L.repeated("", [1, 3], attention),
    *L.repeated("", range(4), [("residual", L.add(T, WIDTH), "x, update -> x")]),
    Node("head", L.linear(T, WIDTH, WIDTH), "x -> logits"),
]
MODEL = Model("small", "1", nodes)
