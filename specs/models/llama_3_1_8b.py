"""meta-llama/Llama-3.1-8B, with weights laid out as transformers has them."""

from formalera.specs import layers as L
from formalera.specs.language import Model, Node, Size
from formalera.specs.operators import silu


def llama(
    name: str,
    version: str,
    *,
    vocabulary: int,
    context: int,
    depth: int,
    hidden: int,
    intermediate: int,
    eps: float,
    heads: int,
    kv_heads: int,
    head_dim: int,
    theta: float,
    scaling: tuple[int, float, float, float] | None = None,
) -> Model:
    """`scaling` has the arguments of `layers.slowed_past`: the original context, the factor, and its two limits."""
    T, S, pairs, every = Size("T", at_most=context), Size("S", at_most=context), head_dim // 2, range(depth)
    norm, add = L.rms_norm(T, hidden, eps=eps), L.add(T, hidden)
    rotary = L.rotary(T, context, pairs, theta, scaled=L.slowed_past(*scaling) if scaling else None)
    nodes = [
        Node("embedding", L.embedding(T, vocabulary, hidden), "ids -> x"),
        Node("rotary", rotary, "positions -> cos, sin"),
        *L.repeated("", every, [("input_norm", norm, "x -> h")]),
        *L.repeated("attn.", every, L.projections(T, hidden, heads, kv_heads, head_dim)),
        *L.repeated("attn.", every, L.rotary_attention(T, S, heads, kv_heads, head_dim, pairs)),
        *L.repeated("attn.", every, [("o_proj", L.heads_linear(T, heads, head_dim, hidden), "o -> update")]),
        *L.repeated("", every, [("mixer_residual", add, "x, update -> x"), ("post_attention_norm", norm, "x -> h")]),
        *L.repeated("mlp.", every, L.gated_mlp(T, hidden, intermediate, silu)),
        *L.repeated("", every, [("mlp_residual", add, "x, update -> x")]),
        Node("final_norm", norm, "x -> h"),
        Node("lm_head", L.linear(T, hidden, vocabulary), "h -> logits"),
    ]
    return Model(name, version, nodes)


MODEL = llama(
    "meta-llama/Llama-3.1-8B",
    "1.0",
    vocabulary=128256,
    context=131072,
    depth=32,
    hidden=4096,
    intermediate=14336,
    eps=1e-5,
    heads=32,
    kv_heads=8,
    head_dim=128,
    theta=500_000,
    scaling=(8192, 8, 1, 4),
)
