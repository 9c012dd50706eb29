"""Qwen3.8-27B from its kernels: a prompt, and then a token at a time through the caches."""

import attention
import deltanet
import norms
import pointwise
import projections
import rope
import torch

import formalera

MODEL, DEPTH = "Qwen/Qwen3.8-27B@1.0", 64


def is_attention(layer):
    return layer % 4 == 3


def new_cache(room, device="cuda", layers=range(DEPTH), dtype=torch.bfloat16):
    """For up to `room` tokens. A prefill needs nothing in it."""
    cache = {}
    for layer in layers:
        if is_attention(layer):
            for name in "kv":
                cache[f"layers[{layer}].attn.decode.{name}"] = torch.empty(room, 4, 256, dtype=dtype, device=device)
        else:
            cache[f"layers[{layer}].deltanet.conv.past"] = torch.empty(3, 10240, dtype=dtype, device=device)
            cache[f"layers[{layer}].deltanet.recurrence.state"] = torch.empty(48, 128, 128, device=device)
    return cache


def _attention(h, cos, sin, weights, cache, seen, at):
    q, gate = pointwise.split_query_and_gate(projections.linear(h, weights[at + "q_proj.w"]))
    k = projections.to_attention_heads(h, weights[at + "k_proj.w"])
    v = projections.to_attention_heads(h, weights[at + "v_proj.w"])
    q = rope.rope(norms.head_norm(q, weights[at + "q_norm.w"]), cos, sin)
    k = rope.rope(norms.head_norm(k, weights[at + "k_norm.w"]), cos, sin)
    keys, values, end = cache[at + "decode.k"], cache[at + "decode.v"], seen + h.shape[0]
    keys[seen:end] = k
    values[seen:end] = v
    o = attention.decode(q, keys[:end], values[:end]) if seen else attention.prefill(q, k, v)
    return projections.from_heads(pointwise.output_gate(gate, o), weights[at + "o_proj.w"])


def _deltanet(h, weights, cache, seen, at):
    past, state = cache[at + "conv.past"], cache[at + "recurrence.state"]
    if not seen:
        past.zero_()
        state.zero_()
    qkv = projections.linear(h, weights[at + "qkv_proj.w"])
    cache[at + "conv.past"], q, k, v = deltanet.conv_and_split(qkv, weights[at + "conv.w"], past)
    q, k = norms.query_l2_norm(q), norms.key_l2_norm(k)
    a = projections.linear(h, weights[at + "a_proj.w"])
    g = pointwise.decay(a, weights[at + "decay.a_log"], weights[at + "decay.dt_bias"])
    beta = pointwise.beta(projections.linear(h, weights[at + "b_proj.w"]))
    o, cache[at + "recurrence.state"] = deltanet.recurrence(q, k, v, g, beta, state)
    z = projections.to_value_heads(h, weights[at + "z_proj.w"])
    return projections.from_heads(norms.gated_norm(o, z, weights[at + "gated_norm.w"]), weights[at + "out_proj.w"])


def _mlp(h, weights, at):
    gate = projections.linear(h, weights[at + "gate_proj.w"])
    up = projections.linear(h, weights[at + "up_proj.w"])
    return projections.linear(pointwise.swiglu(gate, up), weights[at + "down_proj.w"])


def _stack(x, cos, sin, weights, cache, seen, layers):
    """Each sum with the residual stream is fused with the norm after it."""
    h = norms.rms_norm(x, weights[f"layers[{layers[0]}].input_norm.w"])
    for layer in layers:
        at = f"layers[{layer}]."
        if is_attention(layer):
            update = _attention(h, cos, sin, weights, cache, seen, at + "attn.")
        else:
            update = _deltanet(h, weights, cache, seen, at + "deltanet.")
        x, h = norms.add_rms_norm(x, update, weights[at + "post_attention_norm.w"])
        update = _mlp(h, weights, at + "mlp.")
        if layer != layers[-1]:
            x, h = norms.add_rms_norm(x, update, weights[f"layers[{layer + 1}].input_norm.w"])
    return pointwise.add(x, update)


@formalera.chains(MODEL, layers=0)
@formalera.chains(MODEL, layers=0, decodes=True)
@formalera.chains(MODEL, layers=3)
@formalera.chains(MODEL, layers=3, decodes=True)
def through_layers(x, weights, cache, seen, layers, cos=None, sin=None):
    """A prompt if `seen` is 0, and otherwise one token. Only attention needs the angles."""
    return _stack(x, cos, sin, weights, cache, seen, layers)


def _hidden(ids, weights, cache, seen):
    """For text, in which a token's three positions are all its number."""
    positions = torch.arange(seen, seen + ids.shape[0], device=ids.device).repeat(3, 1)
    cos, sin = rope.rotary(positions)
    return _stack(pointwise.embedding(ids, weights["embedding.table"]), cos, sin, weights, cache, seen, range(DEPTH))


def _logits(x, weights):
    return projections.linear(norms.rms_norm(x, weights["final_norm.w"]), weights["lm_head.w"])


@formalera.chains(MODEL, numbered="positions", last=True)
def prefill(ids, weights, cache):
    """The logits of the prompt's last token."""
    return _logits(_hidden(ids, weights, cache, 0)[-1:], weights)


@formalera.chains(MODEL, numbered="positions", decodes=True)
def decode(ids, weights, cache, seen):
    """The logits of one more token, after `seen` of them."""
    return _logits(_hidden(ids, weights, cache, seen), weights)
