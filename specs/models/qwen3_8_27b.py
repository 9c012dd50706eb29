"""The text decoder of Qwen/Qwen3.8-27B, which has the Qwen3.5 architecture."""

from collections.abc import Collection

from formalera.specs import layers as L
from formalera.specs.language import Model, Node, Size, sigmoid
from formalera.specs.operators import silu


def qwen3_5(
    name: str,
    version: str,
    *,
    vocabulary: int,
    context: int,
    depth: int,
    attention_layers: Collection[int],
    hidden: int,
    intermediate: int,
    eps: float,
    heads: int,
    kv_heads: int,
    head_dim: int,
    rotary_dim: int,
    theta: float,
    key_heads: int,
    key_dim: int,
    value_heads: int,
    value_dim: int,
    taps: int,
) -> Model:
    """Gated attention in `attention_layers`, and Gated DeltaNet in the others. Norms store their scale less one."""
    T, S, pairs = Size("T", at_most=context), Size("S", at_most=context), rotary_dim // 2
    norm, add = L.rms_norm(T, hidden, eps=eps, offset=1), L.add(T, hidden)
    attention = [
        ("q_proj", L.linear(T, hidden, heads * 2 * head_dim), "h -> q_and_gate"),
        ("q_gate_split", L.split_each_head(T, heads, head_dim), "q_and_gate -> q, gate"),
        ("k_proj", L.linear(T, hidden, kv_heads, head_dim), "h -> k"),
        ("v_proj", L.linear(T, hidden, kv_heads, head_dim), "h -> v"),
        *L.head_norms(T, heads, kv_heads, head_dim, eps=eps, offset=1),
        *L.rotary_attention(T, S, heads, kv_heads, head_dim, pairs),
        ("output_gate", L.gated(T, heads, head_dim, activation=sigmoid), "gate, o -> o"),
        ("o_proj", L.heads_linear(T, heads, head_dim, hidden), "o -> update"),
    ]
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    deltanet = [
        ("qkv_proj", L.linear(T, hidden, channels), "h -> qkv"),
        ("z_proj", L.linear(T, hidden, value_heads, value_dim), "h -> z"),
        ("a_proj", L.linear(T, hidden, value_heads), "h -> a"),
        ("b_proj", L.linear(T, hidden, value_heads), "h -> b"),
        ("conv", L.causal_conv(T, channels, taps), "qkv -> qkv"),
        ("split", L.split_qkv(T, key_heads, key_dim, value_heads, value_dim), "qkv -> q, k, v"),
        ("q_l2norm", L.l2_norm(T, key_heads, key_dim, scaled=True), "q -> q"),
        ("k_l2norm", L.l2_norm(T, key_heads, key_dim), "k -> k"),
        ("decay", L.decay(T, value_heads), "a -> g"),
        ("beta", L.write_strength(T, value_heads), "b -> beta"),
        ("recurrence", L.gated_delta_rule(T, key_heads, key_dim, value_heads, value_dim), "q, k, v, g, beta -> o"),
        ("gated_norm", L.gated_rms_norm(T, value_heads, value_dim, eps=eps), "o, z -> o"),
        ("out_proj", L.heads_linear(T, value_heads, value_dim, hidden), "o -> update"),
    ]
    every = range(depth)
    recurrent = [layer for layer in every if layer not in attention_layers]
    nodes = [
        Node("embedding", L.embedding(T, vocabulary, hidden), "ids -> x"),
        Node("rotary", L.rotary(T, context, pairs, theta, axes=3), "positions -> cos, sin"),
        *L.repeated("", every, [("input_norm", norm, "x -> h")]),
        *L.repeated("attn.", attention_layers, attention),
        *L.repeated("deltanet.", recurrent, deltanet),
        *L.repeated("", every, [("mixer_residual", add, "x, update -> x"), ("post_attention_norm", norm, "x -> h")]),
        *L.repeated("mlp.", every, L.gated_mlp(T, hidden, intermediate, silu)),
        *L.repeated("", every, [("mlp_residual", add, "x, update -> x")]),
        Node("final_norm", norm, "x -> h"),
        Node("lm_head", L.linear(T, hidden, vocabulary), "h -> logits"),
    ]
    return Model(name, version, nodes)


MODEL = qwen3_5(
    "Qwen/Qwen3.8-27B",
    "1.0",
    vocabulary=248320,
    context=262144,
    depth=64,
    attention_layers=range(3, 64, 4),
    hidden=5120,
    intermediate=17408,
    eps=1e-6,
    heads=24,
    kv_heads=4,
    head_dim=256,
    rotary_dim=64,
    theta=10_000_000,
    key_heads=16,
    key_dim=128,
    value_heads=48,
    value_dim=128,
    taps=4,
)
