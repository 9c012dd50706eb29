"""The model of model.py, from the kernels of ops.py."""

import ops
import torch

import formalera


def recurrent(x, weights, cache, seen, at):
    past, state = cache[at + "conv.past"], cache[at + "fade.state"]
    if not seen:
        past, state = torch.zeros_like(past), torch.zeros_like(state)
    h, cache[at + "conv.past"] = ops.conv(x, weights[at + "conv.w"], past)
    update, cache[at + "fade.state"] = ops.fade(h, state)
    return update


def attention(x, weights, cache, seen, at):
    k = ops.to_head(x, weights[at + "k_proj.w"])
    v = ops.to_head(x, weights[at + "v_proj.w"])
    keys, values, end = cache[at + "decode.k"], cache[at + "decode.v"], seen + len(x)
    keys[seen:end] = k
    values[seen:end] = v
    o = ops.attend(k, keys[:end], values[:end])
    return ops.linear(o, weights[at + "o_proj.w"])


@formalera.chains("model.py", numbered="positions")
@formalera.chains("model.py", numbered="positions", decodes=True)
def forward(ids, weights, cache, seen):
    positions = torch.arange(seen, seen + len(ids), device=ids.device)
    x = ops.add(ops.lookup(ids, weights["tokens.table"]), ops.lookup(positions, weights["places.table"]))
    for layer in range(4):
        update = (attention if layer % 2 else recurrent)(x, weights, cache, seen, f"layers[{layer}].")
        x = ops.add(x, update)
    return ops.linear(x, weights["head.w"])
