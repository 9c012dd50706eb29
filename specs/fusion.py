"""The spec of several adjacent nodes, for a kernel that fuses them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from formalera.domains.dtypes import F32
from formalera.domains.terms import Term, all_of, reals, substitute
from formalera.domains.terms.core import node as term_node
from formalera.domains.terms.core import rewritten
from formalera.engine.signature import Signature, Tensor
from formalera.engine.spec import Output, Spec
from formalera.specs.expressions import SpecError
from formalera.specs.graph import Wiring
from formalera.specs.model import Node


def _own_name(node: Node, name: str) -> str:
    return f"{node.path.rpartition('.')[2]}_{name}"


def _names(node: Node, flowing: Sequence[str], tensors: Sequence[Tensor | Output]) -> list[str]:
    return [*flowing, *(_own_name(node, tensor.name) for tensor in tensors[len(flowing) :])]


def _check_fit(node: Node, tensor: Tensor, given: Tensor | Output) -> None:
    if (tensor.dtype, tensor.sizes) != (given.dtype, given.sizes):
        raise SpecError(f"{node.path} reads {given.name} as {tensor.name}, which has another dtype or shape")


def _connected(formula: Term, sources: Mapping[str, Tensor | Output]) -> Term:
    def element(read: Term) -> Term:
        source = sources[read.data]
        if isinstance(source, Tensor):
            return term_node("read", read.sort, read.args, source.name)
        value = substitute(source.formula, dict(zip(source.indices, read.args, strict=True)))
        # Apart, the nodes would round here, so a kernel may.
        return reals.rounded(value, source.dtype) if source.dtype.is_float and not source.dtype.holds(F32) else value

    return rewritten(formula, "read", element)


def fused(spec_id: str, nodes: Sequence[Node], wiring: Wiring) -> Spec:
    """It takes what the nodes read from outside, in order of use, and returns what is needed outside."""
    specs = [node.definition.spec(node.path) for node in nodes]
    inputs: dict[str, Tensor] = {}
    made: dict[tuple[int, int], Output] = {}
    for number, (node, spec, wires) in enumerate(zip(nodes, specs, wiring.sources, strict=True)):
        tensors = spec.signature.tensors
        own = [_unused(_own_name(node, tensor.name), inputs) for tensor in tensors[len(wires) :]]
        sources: dict[str, Tensor | Output] = {}
        for tensor, wire in zip(tensors, (*wires, *own), strict=True):
            source = inputs.setdefault(wire, replace(tensor, name=wire)) if isinstance(wire, str) else made[wire]
            _check_fit(node, tensor, source)
            sources[tensor.name] = source
        for place, (output, name) in enumerate(zip(spec.outputs, _names(node, node.writes, spec.outputs), strict=True)):
            made[number, place] = replace(output, name=name, formula=_connected(output.formula, sources))
    outputs: dict[str, Output] = {}
    for output in (output for place, output in made.items() if place not in wiring.hidden):
        name = _unused(output.name, {**inputs, **outputs})
        outputs[name] = replace(output, name=name)
    sizes = tuple(dict.fromkeys(size for spec in specs for size in spec.signature.sizes))
    signature = Signature(tuple(inputs.values()), sizes, all_of(spec.signature.domain for spec in specs))
    return Spec(spec_id, signature, tuple(outputs.values()))


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return _unused(f"new_{name}", taken) if name in taken else name
