"""Each node as a function of its inputs, made of transformers' own code.

Where a node is a few lines inside a module's `forward`, that forward runs with stand-ins around those lines.
"""

import sys
from contextlib import ExitStack
from itertools import starmap
from types import SimpleNamespace
from unittest.mock import patch

import torch
from beside_transformers import MODULES, holder, module_of, name_of
from torch.func import functional_call
from transformers import masking_utils

from formalera.specs.notation.model import Step


class _Reached(Exception):
    pass


def _stop(*args, **kwargs):
    raise _Reached(*args, *kwargs.values())


def _giving(value):
    return lambda *args, **kwargs: value


def _same(x):
    return x


def _source(module):
    return sys.modules[type(module).__module__]


def _run(module, *args, **parts):
    """The module's forward, with some of its attributes or of the functions that it calls replaced.

    If one is `_stop`, this gives the arguments that reach it.
    """
    with ExitStack() as stack:
        for name, part in parts.items():
            home = next((home for home in (module, _source(module), torch) if hasattr(home, name)), module)
            stack.enter_context(patch.dict(vars(home), {name: part}))
        try:
            return module(*args)
        except _Reached as reached:
            return reached.args


def _weighted(module):
    """Its inputs, and then its weight. Heads lie side by side for a projection."""

    def reference(*inputs):
        *inputs, weight = inputs
        inputs = [x.flatten(1) for x in inputs] if isinstance(module, torch.nn.Linear) else inputs
        return functional_call(module, {"weight": weight}, tuple(inputs))

    return reference


def _embedding(module):
    """Gemma's scale is a buffer, which has no value in a model without weights."""
    scale = torch.tensor(getattr(module, "scalar_embed_scale", 1)).bfloat16().item()
    return lambda ids, table: _run(module, ids, weight=table, embed_scale=table.new_full((), scale))


def _rotary(real, layer_type, positions):
    """transformers repeats each angle for the second column of its pair."""
    module, kinds = real.model.rotary_emb, [layer_type] if hasattr(real.model.rotary_emb, "layer_types") else []
    x = positions.new_zeros((), dtype=real.dtype)
    tables = type(module)(real.config)(x, positions.unsqueeze(-2), *kinds)
    return tuple(table[0].chunk(2, -1)[1] for table in tables)


def _residual(layer, x, mixed, fed_forward):
    stand_ins = {"self_attn": _giving((mixed, None)), "linear_attn": _giving(mixed), "mlp": _giving(fed_forward)}
    return _run(layer, x, None, **{name: stand_ins.get(name, _same) for name, _ in layer.named_children()})


def _q_gate_split(layer, x):
    attention, rows = layer.self_attn, x.new_zeros(1, x.shape[0], layer.self_attn.head_dim)
    (q,) = _run(attention, rows, None, None, q_proj=_giving(x[None]), q_norm=_stop)
    (gate,) = _past_attention(attention, x, rows, sigmoid=_stop)
    return q[0], gate[0]


def _past_attention(attention, q_and_gate, o, **parts):
    rows = o.new_zeros(1, q_and_gate.shape[0], attention.head_dim)
    parts |= {"q_proj": _giving(q_and_gate[None]), **dict.fromkeys(("k_proj", "v_proj", "q_norm", "k_norm"), _same)}
    parts |= {"apply_rotary_pos_emb": _giving((None, None)), "eager_attention_forward": _giving((o, None))}
    return _run(attention, rows, (None, None), None, **parts)


def _output_gate(layer, gate, o):
    q_and_gate = torch.cat([torch.zeros_like(gate), gate], -1).flatten(1)
    return _past_attention(layer.self_attn, q_and_gate, o[None], o_proj=_same)[0][0]


def _heads_first(x):
    return x[None].transpose(1, 2)


def _rope(which):
    def reference(layer, x, *angles):
        cos, sin = (torch.cat([table, table], -1)[None] for table in angles)
        turned = _source(layer).apply_rotary_pos_emb(_heads_first(x), _heads_first(x), cos, sin)
        return turned[which][0].transpose(0, 1)

    return reference


def _attention(layer, q, k, v):
    """The queries are the last tokens. The eager mask's least float stands for -inf."""
    attention, keys = layer.self_attn, torch.arange(k.shape[0], device=k.device)
    window, queries = getattr(attention, "sliding_window", None), keys[k.shape[0] - q.shape[0] :, None]
    sees = masking_utils.sliding_window_causal_mask_function(window) if window else masking_utils.causal_mask_function
    mask = torch.where(sees(0, 0, queries, keys), 0.0, -torch.inf).to(q.dtype)
    forward = _source(layer).eager_attention_forward
    return forward(attention, *map(_heads_first, (q, k, v)), mask, scaling=attention.scaling)[0][0]


def _activation(layer, gate, x):
    return _run(layer.mlp, None, gate_proj=_giving(gate), up_proj=_giving(x), down_proj=_same)


def _conv(layer, x, w, past):
    """transformers' cache is a token longer than what is read of it."""
    net, cache = layer.linear_attn, torch.cat([torch.zeros_like(past[:1]), past]).T[None]
    y = _source(net).causal_conv1d_update(x.T[None], cache, w, activation=net.activation)
    return y[0].T, cache[0, :, 1:].T


def _before_recurrence(layer, rows, **given):
    """q, k, v, g and beta, as the delta rule gets them."""
    net = layer.linear_attn

    def zeros(width):
        return rows.new_zeros(rows.shape[0], width)

    heads = net.num_v_heads
    widths = {"qkv": net.conv_dim, "z": net.value_dim, "a": heads, "b": heads}
    parts = {f"in_proj_{name}": _giving(given.get(name, zeros(width))[None]) for name, width in widths.items()}
    parts |= {name: given.get(name, rows.new_zeros(heads)) for name in ("A_log", "dt_bias")}
    parts |= {"causal_conv1d_forward": lambda conv, x, *args, **kwargs: x, "torch_chunk_gated_delta_rule": _stop}
    return [x[0] for x in _run(net, rows[None], **parts)[:5]]


def _recurrence(layer, q, k, v, g, beta, state):
    """transformers scales q inside the rule, and the spec in `q_l2norm`."""
    batch = (x[None] for x in (q * q.shape[-1] ** 0.5, k, v.float(), g, beta))
    rule = _source(layer).torch_recurrent_gated_delta_rule
    o, final = rule(*batch, initial_state=state[None], output_final_state=True)
    return o[0].to(v.dtype), final[0]


def _router(layer, x, w):
    return _run(
        layer.mlp.gate, x, weight=w, F=SimpleNamespace(linear=lambda *args: _stop(torch.nn.functional.linear(*args)))
    )


def _routing(layer, logits):
    parts = {"hidden_dim": logits.shape[1], "weight": torch.eye(logits.shape[1], dtype=logits.dtype)}
    _, shares, experts = _run(layer.mlp.gate, logits, **parts)
    return experts, shares


def _experts(layer, x, experts, gate_up, down, shares):
    return _run(layer.mlp.experts, x, experts, shares, gate_up_proj=gate_up, down_proj=down)


# These four are one loop in transformers, so they are checked as one run.
EXPERTS = "moe.gate_up_proj+moe.activation+moe.down_proj+moe.combine"
_INSIDE_MODULES = {  # Functions of the layer, or of the whole model, and then of the inputs.
    "rotary": lambda real, positions: _rotary(real, "full_attention", positions),
    "local_rotary": lambda real, positions: _rotary(real, "sliding_attention", positions),
    "mixer_residual": lambda layer, x, update: _residual(layer, x, update, torch.zeros_like(x)),
    "mlp_residual": lambda layer, x, update: _residual(layer, x, torch.zeros_like(x), update),
    "attn.q_gate_split": _q_gate_split,
    "attn.q_rope": _rope(0),
    "attn.k_rope": _rope(1),
    "attn.prefill": _attention,
    "attn.decode": _attention,
    "attn.output_gate": _output_gate,
    "mlp.activation": _activation,
    "deltanet.conv": _conv,
    "deltanet.split": lambda layer, x: tuple(_before_recurrence(layer, x, qkv=x)[:3]),
    "deltanet.q_l2norm": lambda layer, x: _source(layer).l2norm(x.float()) / layer.linear_attn.head_k_dim**0.5,
    "deltanet.k_l2norm": lambda layer, x: _source(layer).l2norm(x.float()),
    "deltanet.decay": lambda layer, a, log, bias: _before_recurrence(layer, a, a=a, A_log=log, dt_bias=bias)[3],
    "deltanet.beta": lambda layer, b: _before_recurrence(layer, b, b=b)[4],
    "deltanet.recurrence": _recurrence,
    "moe.router": _router,
    "moe.routing": _routing,
    EXPERTS: _experts,
}


def _unshaped(real, steps):
    name = "+".join(name_of(step.node) for step in steps).replace("attn.local.", "attn.")
    if name in _INSIDE_MODULES:
        return lambda *inputs: _INSIDE_MODULES[name](holder(real, steps[0].layer), *inputs)
    assert name in MODULES
    return (_embedding if name == "embedding" else _weighted)(module_of(real, steps[0]))


def reference(real, nodes, spec):
    """In the first layer that has the nodes. It returns a tuple, with the heads of each result apart."""
    function = _unshaped(real, [Step(node, min(node.layers, default=None)) for node in nodes])

    def shaped(y, output):
        return y if y.ndim == len(output.sizes) else y.unflatten(1, [n.data for n in output.sizes[1:]])

    def call(*inputs):
        made = function(*inputs)
        return tuple(starmap(shaped, zip(made if isinstance(made, tuple) else [made], spec.outputs, strict=True)))

    return call
