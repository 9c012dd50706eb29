"""Where each node is in a model of transformers, and a forward pass made of nothing but nodes."""

import copy
import json
from pathlib import Path

import networkx
import numpy as np
import torch
from spec_values import results, shape_of
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

from formalera import specs
from formalera.specs.catalogue.graph import Edge, graph
from formalera.specs.catalogue.library import model_named
from formalera.specs.notation.model import Step

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")
# By a node's path within its layer. Of two names, a model has the first if it has both.
MODULES = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "lm_head": "lm_head",
    "input_norm": "input_layernorm",
    "post_attention_norm": "pre_feedforward_layernorm post_attention_layernorm",
    "attn.output_norm": "post_attention_layernorm",
    "mlp.output_norm": "post_feedforward_layernorm",
    **{f"attn.{name}": f"self_attn.{name}" for name in _ATTENTION},
    **{f"mlp.{name}_proj": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"deltanet.{name}_proj": f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "a", "b")},
    "deltanet.conv": "linear_attn.conv1d",
    "deltanet.gated_norm": "linear_attn.norm",
    "deltanet.out_proj": "linear_attn.out_proj",
    "moe.router": "mlp.gate",
}
_PARAMETERS = {
    "deltanet.decay": ["linear_attn.A_log", "linear_attn.dt_bias"],
    "moe.gate_up_proj": ["mlp.experts.gate_up_proj"],
    "moe.down_proj": ["mlp.experts.down_proj"],
}


class InFloat64(TorchFunctionMode):
    """The modules ask for float32 wherever they want to be exact. This gives them float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(wide, args), **{name: wide(value) for name, value in (kwargs or {}).items()})


def _built(config, dtype):
    config = AutoConfig.for_model(**copy.deepcopy(config)).get_text_config()
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_config(config, dtype=dtype, **options).eval().requires_grad_(False)


def without_weights(config):
    with torch.device("meta"):
        return _built(config, torch.bfloat16)


def with_random_weights(config):
    """The initialisers leave each norm's scale at 1, and the other weights too small to matter."""
    torch.manual_seed(0)
    with InFloat64():
        real = _built(config, torch.float64)
    for weight in real.parameters():
        weight.normal_(0, 0.4)
    if hasattr(embedding := real.model.embed_tokens, "embed_scale"):  # The bf16 model's constant.
        embedding.embed_scale = embedding.embed_scale.bfloat16()
    return real


def specified(config):
    """The model in the spec file that `from-config` makes."""
    Path("config.json").write_text(json.dumps(config))
    Path("model.py").write_text(specs.from_config(Path("config.json")))
    return model_named("model.py")


def name_of(node):
    return node.path.removeprefix("layers[*].")


def holder(real, layer):
    return real if layer is None else real.model.layers[layer]


def module_of(real, step):
    modules = dict(holder(real, step.layer).named_modules())
    return next(modules[name] for name in MODULES[name_of(step.node)].split() if name in modules)


def _weights(real, step):
    name = name_of(step.node)
    if name in MODULES:
        return [module_of(real, step).weight.squeeze()]  # A depthwise kernel is [channels, 1, taps].
    return [holder(real, step.layer).get_parameter(parameter) for parameter in _PARAMETERS.get(name, ())]


def forward(model, real, caches, **inputs):
    """The logits, in an order that only the graph vouches for. `caches` has what each step kept last time."""
    flow, values = graph(model), {Edge(name): np.asarray(x) for name, x in inputs.items()}
    for step in (part for part in networkx.topological_sort(flow) if isinstance(part, Step)):
        node, given = step.node, [values[value] for value in flow.nodes[step]["reads"]]
        if node.path.endswith(".prefill"):
            if step in caches:
                node = next(n for n in model.nodes if n.path == node.path.replace(".prefill", ".decode"))
                given[1:] = map(np.concatenate, zip(caches[step], given[1:], strict=True))
            caches[step] = given[1:]
        spec, given = node.definition.spec(node.path), [*given, *_weights(real, step)]
        if carried := spec.signature.tensors[len(given) :]:
            given += caches.get(step) or [np.zeros(shape_of(tensor, {})) for tensor in carried]
        made = results(spec, *given)
        values.update((Edge(name, step), x) for name, x in zip(node.writes, made, strict=False))
        if carried:
            caches[step] = made[len(node.writes) :]
    return next(x for value, x in values.items() if value.name == "logits")
