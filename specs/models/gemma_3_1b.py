"""google/gemma-3-1b-pt. The instruction-tuned checkpoint has the same decoder."""

import math
from collections.abc import Collection
from fractions import Fraction

from formalera.specs import layers as L
from formalera.specs.language import BF16, Model, Node, Size
from formalera.specs.operators import gelu_tanh


def gemma3(
    name: str,
    version: str,
    *,
    vocabulary: int,
    context: int,
    depth: int,
    global_layers: Collection[int],
    hidden: int,
    intermediate: int,
    eps: float,
    heads: int,
    kv_heads: int,
    head_dim: int,
    scalar: float,
    window: int,
    theta: float,
    local_theta: float,
    slowdown: float = 1,
) -> Model:
    """Outside `global_layers`, a token sees the last `window`. Inside, rope's frequencies are divided by `slowdown`.

    Scores are divided by the root of `scalar`. Norms store their scale less one.
    """
    T, S, pairs, every = Size("T", at_most=context), Size("S", at_most=context), head_dim // 2, range(depth)
    norm, add = L.rms_norm(T, hidden, eps=eps, offset=1), L.add(T, hidden)
    ulp = Fraction(2) ** (math.isqrt(hidden).bit_length() - BF16.precision)
    scale = round(math.sqrt(hidden) / ulp) * ulp  # The model rounds this constant to bf16 before it multiplies.
    rotary = L.rotary(T, context, pairs, theta, scaled=None if slowdown == 1 else lambda f, i: f[i] / slowdown)
    local_layers, shape = [layer for layer in every if layer not in global_layers], (heads, kv_heads, head_dim)
    local_rotary = L.rotary(T, context, pairs, local_theta)
    local = L.rotary_attention(T, S, *shape, pairs, angles="local_cos, local_sin", window=window, scalar=scalar)
    o_proj = ("o_proj", L.heads_linear(T, heads, head_dim, hidden), "o -> update")
    output_norm = ("output_norm", norm, "update -> update")
    nodes = [
        Node("embedding", L.embedding(T, vocabulary, hidden, scale=scale), "ids -> x"),
        *([Node("rotary", rotary, "positions -> cos, sin")] if global_layers else []),
        *([Node("local_rotary", local_rotary, "positions -> local_cos, local_sin")] if local_layers else []),
        *L.repeated("", every, [("input_norm", norm, "x -> h")]),
        *L.repeated("attn.", every, [*L.projections(T, hidden, *shape), *L.head_norms(T, *shape, eps=eps, offset=1)]),
        *L.repeated("attn.", global_layers, L.rotary_attention(T, S, *shape, pairs, scalar=scalar)),
        *L.repeated("attn.local.", local_layers, local),
        *L.repeated("attn.", every, [o_proj, output_norm]),
        *L.repeated("", every, [("mixer_residual", add, "x, update -> x"), ("post_attention_norm", norm, "x -> h")]),
        *L.repeated("mlp.", every, [*L.gated_mlp(T, hidden, intermediate, gelu_tanh), output_norm]),
        *L.repeated("", every, [("mlp_residual", add, "x, update -> x")]),
        Node("final_norm", norm, "x -> h"),
        Node("lm_head", L.linear(T, hidden, vocabulary), "h -> logits"),
    ]
    return Model(name, version, nodes)


MODEL = gemma3(
    "google/gemma-3-1b-pt",
    "1.0",
    vocabulary=262144,
    context=32768,
    depth=26,
    global_layers=range(5, 26, 6),
    hidden=1152,
    intermediate=6912,
    eps=1e-6,
    heads=4,
    kv_heads=1,
    head_dim=256,
    scalar=256,
    window=512,
    theta=1_000_000,
    local_theta=10_000,
)
