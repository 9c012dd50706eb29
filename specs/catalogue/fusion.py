"""The spec of several adjacent nodes, for a kernel that fuses them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from formalera.domains.core.dtypes import F32
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term, TermOp, all_of, const, reals, substitute, within_box
from formalera.domains.terms.core import rewritten
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.specs.catalogue.graph import Wiring
from formalera.specs.notation.errors import SpecError
from formalera.specs.notation.model import Node


def _own_name(node: Node, name: str) -> str:
    return f"{node.path.rpartition('.')[2]}_{name}"


def _names(node: Node, flowing: Sequence[str], tensors: Sequence[Buffer | SpecOutput]) -> list[str]:
    return [*flowing, *(_own_name(node, tensor.name) for tensor in tensors[len(flowing) :])]


def _check_fit(node: Node, tensor: Buffer, given: Buffer | SpecOutput, domain: Term) -> None:
    if (tensor.dtype, tensor.sizes) != (given.dtype, given.sizes):
        raise SpecError(f"{node.path} reads {given.name} as {tensor.name}, which has another dtype or shape")
    if tensor.dtype.is_integer and not _is_in_range(tensor, given, domain):
        raise SpecError(
            f"{node.path} reads {given.name} as {tensor.name}, and it is not proved an integer in that range"
        )


def _is_in_range(tensor: Buffer, given: Buffer | SpecOutput, domain: Term) -> bool:
    """A formula takes the range of what it reads for granted. In a run, no caller promises it."""
    least, greatest = _range(tensor)
    if isinstance(given, Buffer):
        low, high = _range(given)
        return Facts.of(domain).proves((low >= least) & (high <= greatest))
    value, facts = given.formula, Facts.of(domain & within_box(given.indices, given.sizes))
    return value.sort is Sort.INT and facts.proves((value >= least) & (value <= greatest))


def _range(tensor: Buffer) -> tuple[Term, Term]:
    least, greatest = map(const, tensor.dtype.limits)
    return (tensor.contents.least, tensor.contents.greatest) if tensor.contents else (least, greatest)


def _joined(output: SpecOutput, sources: Mapping[str, Buffer | SpecOutput]) -> SpecOutput:
    formula, stable = (_connected(output, attrgetter(form), sources) for form in ("formula", "evaluated"))
    return replace(output, formula=formula, stable=None if stable is formula else stable)


def _connected(
    output: SpecOutput, form: Callable[[SpecOutput], Term], sources: Mapping[str, Buffer | SpecOutput]
) -> Term:
    def element(read: Term) -> Term:
        source = sources[read.name]
        if isinstance(source, Buffer):
            return reals.read(source.name, read.args, read.sort)
        value = substitute(form(source), dict(zip(source.indices, read.args, strict=True)))
        # Apart, the nodes would round here, so a kernel may.
        return reals.rounded(value, source.dtype) if source.dtype.is_float and not source.dtype.holds(F32) else value

    return rewritten(form(output), TermOp.READ, element)


def fused(spec_id: str, nodes: Sequence[Node], wiring: Wiring) -> Spec:
    """It takes what the nodes read from outside, in order of use, and returns what is needed outside."""
    specs = [node.definition.spec(node.path) for node in nodes]
    sizes = tuple(dict.fromkeys(size for spec in specs for size in spec.signature.sizes))
    domain = all_of(spec.signature.domain for spec in specs)
    for index in (index for spec in specs for output in spec.outputs for index in output.indices if index in sizes):
        raise SpecError(f"{index} is a size in one of these nodes and an index in another: rename one")
    inputs: dict[str, Buffer] = {}
    made: dict[tuple[int, int], SpecOutput] = {}
    for number, (node, spec, wires) in enumerate(zip(nodes, specs, wiring.sources, strict=True)):
        tensors = spec.signature.tensors
        own = [_unused(_own_name(node, tensor.name), inputs) for tensor in tensors[len(wires) :]]
        sources: dict[str, Buffer | SpecOutput] = {}
        for tensor, wire in zip(tensors, (*wires, *own), strict=True):
            source = inputs.setdefault(wire, replace(tensor, name=wire)) if isinstance(wire, str) else made[wire]
            _check_fit(node, tensor, source, domain)
            sources[tensor.name] = source
        for place, (output, name) in enumerate(zip(spec.outputs, _names(node, node.writes, spec.outputs), strict=True)):
            made[number, place] = replace(_joined(output, sources), name=name)
    outputs: dict[str, SpecOutput] = {}
    for output in (output for place, output in made.items() if place not in wiring.hidden):
        name = _unused(output.name, {**inputs, **outputs})
        outputs[name] = replace(output, name=name)
    return Spec(spec_id, Signature(tuple(inputs.values()), sizes, domain), tuple(outputs.values()))


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return _unused(f"new_{name}", taken) if name in taken else name
