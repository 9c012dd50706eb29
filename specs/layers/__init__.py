"""The layers of a decoder, as definitions of nodes. Tokens come first, a weight is [out, in], and there is no batch."""

from formalera.specs.layers.assembly import layer, repeated
from formalera.specs.layers.attention import decode, head_norms, prefill, projections, rotary_attention, split_each_head
from formalera.specs.layers.deltanet import causal_conv, decay, gated_delta_rule, split_qkv, write_strength
from formalera.specs.layers.dense import add, embedding, gated, gated_mlp, heads_linear, linear
from formalera.specs.layers.experts import combine, experts_down, experts_gate_up, mixture, routing
from formalera.specs.layers.norms import gated_rms_norm, l2_norm, rms_norm
from formalera.specs.layers.positions import rope, rotary, slowed_past

__all__ = [
    "add",
    "causal_conv",
    "combine",
    "decay",
    "decode",
    "embedding",
    "experts_down",
    "experts_gate_up",
    "gated",
    "gated_delta_rule",
    "gated_mlp",
    "gated_rms_norm",
    "head_norms",
    "heads_linear",
    "l2_norm",
    "layer",
    "linear",
    "mixture",
    "prefill",
    "projections",
    "repeated",
    "rms_norm",
    "rope",
    "rotary",
    "rotary_attention",
    "routing",
    "slowed_past",
    "split_each_head",
    "split_qkv",
    "write_strength",
]
