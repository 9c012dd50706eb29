"""What a kernel is timed against: its reference, or the layers of its spec as they are written in torch."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from formalera import frontends
from formalera.engine.ir.signature import Signature
from formalera.specs import layers, operators
from formalera.specs.catalogue import graph, library
from formalera.specs.language import sigmoid
from formalera.specs.notation.model import Node
from formalera.targets.calls import like

Function = Callable[..., Any]
_ACTIVATIONS: dict[object, Function] = {
    sigmoid: torch.sigmoid,
    operators.silu: F.silu,
    operators.gelu: F.gelu,
    operators.gelu_tanh: partial(F.gelu, approximate="tanh"),
}


def _unit(x: Tensor, eps: float) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


def _rope(x: Tensor, cos: Tensor, sin: Tensor, *, pairs: int, **_: Any) -> Tensor:
    a, b, c, s = x[..., :pairs], x[..., pairs : 2 * pairs], cos[:, None], sin[:, None]
    return torch.cat([a * c - b * s, b * c + a * s, x[..., 2 * pairs :]], -1)


def _rotary(positions: Tensor, *, pairs: int, theta: float, axes: int | None, **_: Any) -> tuple[Tensor, Tensor]:
    i = torch.arange(pairs, device=positions.device)
    angle = (positions[i % axes].T if axes else positions[:, None]) * theta ** (-i / pairs)
    return angle.cos().bfloat16(), angle.sin().bfloat16()


def _attend(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, dim: int, scalar: int | None, **_: Any) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    o = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=(scalar or dim) ** -0.5, enable_gqa=True)
    return o[0].transpose(0, 1)


def _conv(x: Tensor, w: Tensor, past: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    u = torch.cat([past, x])
    return F.silu(F.conv1d(u.T[None], w[:, None], groups=len(w))[0].T).contiguous(), u[len(x) :].clone()


def _split_qkv(x: Tensor, *, key_heads: int, key_dim: int, value_dim: int, **_: Any) -> tuple[Tensor, ...]:
    parts = x.tensor_split([key_heads * key_dim, 2 * key_heads * key_dim], 1)
    return tuple(p.view(len(x), -1, d).contiguous() for p, d in zip(parts, (key_dim, key_dim, value_dim), strict=True))


# Each takes the node's inputs, and the layer's settings by name.
_LAYERS: dict[object, Function] = {
    layers.embedding: lambda ids, table, *, scale, **_: F.embedding(ids, table) * scale if scale else table[ids],
    layers.rms_norm: lambda x, w, *, eps, offset, **_: (_unit(x, eps) * (offset + w.float())).to(x.dtype),
    layers.gated_rms_norm: lambda x, z, w, *, eps, **_: (_unit(x, eps) * w * F.silu(z.float())).to(x.dtype),
    layers.l2_norm: lambda x, *, dim, scaled, **_: _unit(x, 1e-6 / dim) / (dim if scaled else dim**0.5),
    layers.linear: lambda x, w, *, shape, **_: F.linear(x, w).view(-1, *shape),
    layers.heads_linear: lambda x, w, **_: F.linear(x.flatten(1), w),
    layers.add: lambda x, update, **_: x + update,
    layers.gated: lambda gate, x, *, activation, **_: _ACTIVATIONS[activation](gate) * x,
    layers.split_each_head: lambda x, *, dim, **_: tuple(
        p.contiguous() for p in x.unflatten(1, (-1, 2, dim)).unbind(2)
    ),
    layers.rotary: _rotary,
    layers.rope: _rope,
    layers.prefill: partial(_attend, causal=True),
    layers.decode: partial(_attend, causal=False),
    layers.causal_conv: _conv,
    layers.split_qkv: _split_qkv,
    layers.decay: lambda a, a_log, bias, **_: -a_log.float().exp() * F.softplus(a.float() + bias),
    layers.write_strength: lambda b, **_: b.sigmoid(),
}
_BY_DEFINITION = {inspect.unwrap(layer): function for layer, function in _LAYERS.items()}  # type: ignore[arg-type]


def of_node(node: Node) -> Function | None:
    """None for a user's own definition, and where torch has nothing that people would run."""
    if not isinstance(node.define, partial) or node.define.func not in _BY_DEFINITION:
        return None
    bound = inspect.signature(node.define.func).bind(*node.define.args, **node.define.keywords)
    bound.apply_defaults()
    settings = bound.arguments
    is_unusual = settings.get("window") or callable(settings.get("scaled"))
    if is_unusual or settings.get("activation", sigmoid) not in _ACTIVATIONS:
        return None
    return partial(_BY_DEFINITION[node.define.func], **settings)


def of_spec(spec_id: str) -> Function | None:
    """A function of the spec's inputs."""
    model, nodes = library.find(spec_id)
    functions = [function for node in nodes if (function := of_node(node))]
    if len(functions) < len(nodes):
        return None
    if len(nodes) == 1:
        return functions[0]
    wiring, arities = graph.runs(model, nodes)[0], [len(node.definition.inputs) for node in nodes]

    def fused(*inputs: Tensor) -> tuple[Tensor, ...]:
        unused, made = list(inputs), []  # The inputs come in the order of their first use.
        values: dict[object, Tensor] = {}
        for number, (function, wires) in enumerate(zip(functions, wiring.sources, strict=True)):
            for wire in (wire for wire in wires if wire not in values):
                values[wire] = unused.pop(0)
            weights = [unused.pop(0) for _ in range(arities[number] - len(wires))]
            results = function(*(values[w] for w in wires), *weights)
            for place, result in enumerate(results if isinstance(results, tuple) else (results,)):
                values[number, place] = result
                made += [] if (number, place) in wiring.hidden else [result]
        return tuple(made)

    return fused


def _imported(file: Path) -> ModuleType:
    """torch.compile looks a function's module up by name, so it has to be in `sys.modules`."""
    module = sys.modules["_formalera_reference"] = ModuleType("_formalera_reference")
    module.__file__ = str(file)
    sys.path.insert(0, str(file.resolve().parent))  # For the modules beside it.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def of_reference(
    place: Mapping[str, Any], signature: Signature, values: Sequence[Any], device: str
) -> Callable[[], Any]:
    """A problem keeps the parameters that it was built with: only the time counts."""
    scope = vars(_imported(Path(place["file"])) if place["file"] else importlib.import_module(place["module"]))
    if place["attribute"] in (None, "Model") and frontends.is_problem(type("Problem", (), scope)):  # type: ignore[arg-type]
        model = scope["Model"](*scope["get_init_inputs"]()).to(device).train(not place["eval"])
        return partial(model, *(x.to(device) if isinstance(x, Tensor) else x for x in scope["get_inputs"]()))
    first, *rest = (place["attribute"] or "reference").split(".")
    function = reduce(getattr, rest, scope[first])
    return partial(like(function, signature), *values)
