"""Qwen/Qwen3-30B-A3B, in which every layer is a mixture of experts."""

from formalera.specs import layers as L
from formalera.specs.language import Model, Node, Size
from formalera.specs.operators import silu


def qwen3_moe(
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
    experts: int,
    chosen: int,
    renormalised: bool,
) -> Model:
    """Each token goes to `chosen` of the `experts`, each `intermediate` wide. None is shared."""
    T, S, pairs, every = Size("T", at_most=context), Size("S", at_most=context), head_dim // 2, range(depth)
    norm, add, shape = L.rms_norm(T, hidden, eps=eps), L.add(T, hidden), (heads, kv_heads, head_dim)
    attention = [
        *L.projections(T, hidden, *shape),
        *L.head_norms(T, *shape, eps=eps),
        *L.rotary_attention(T, S, *shape, pairs),
        ("o_proj", L.heads_linear(T, heads, head_dim, hidden), "o -> update"),
    ]
    nodes = [
        Node("embedding", L.embedding(T, vocabulary, hidden), "ids -> x"),
        Node("rotary", L.rotary(T, context, pairs, theta), "positions -> cos, sin"),
        *L.repeated("", every, [("input_norm", norm, "x -> h")]),
        *L.repeated("attn.", every, attention),
        *L.repeated("", every, [("mixer_residual", add, "x, update -> x"), ("post_attention_norm", norm, "x -> h")]),
        *L.repeated(
            "moe.", every, L.mixture(T, experts, chosen, hidden, intermediate, silu, renormalised=renormalised)
        ),
        *L.repeated("", every, [("mlp_residual", add, "x, update -> x")]),
        Node("final_norm", norm, "x -> h"),
        Node("lm_head", L.linear(T, hidden, vocabulary), "h -> logits"),
    ]
    return Model(name, version, nodes)


MODEL = qwen3_moe(
    "Qwen/Qwen3-30B-A3B",
    "1.0",
    vocabulary=151936,
    context=40960,
    depth=48,
    hidden=2048,
    intermediate=768,
    eps=1e-6,
    heads=32,
    kv_heads=4,
    head_dim=128,
    theta=1_000_000,
    experts=128,
    chosen=8,
    renormalised=True,
)
