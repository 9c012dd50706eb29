"""What a model, or a run of its layers, asks of a function that chains its nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, all_of, const, reals, substitute, var, within_box
from formalera.domains.terms.core import rewritten
from formalera.domains.terms.polynomials import multiply_out
from formalera.engine.chains.claims import ChainClaim, ChainSlot, ModelValue, NodeUse
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.signature import Buffer, Contents, Scalar, Signature
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.specs.catalogue import graph, library, splitting
from formalera.specs.catalogue.graph import Edge
from formalera.specs.catalogue.splitting import spec_of, states_of, token_axis
from formalera.specs.notation.errors import SpecError
from formalera.specs.notation.model import Model, Node, Step

SEEN, _ROOM = var("seen"), var("room")
_MOST_ELEMENTS = 2**40  # As for a kernel, where the spec sets no limit.


def _path(node: Node, layer: int | None) -> str:
    return node.path.replace("*", str(layer))


class ModelPart:
    """Some layers of a model or, with None, all of it. Raises SpecError if it cannot be chained as asked."""

    def __init__(self, model: Model, layers: range | None, numbered: str | None) -> None:
        self._model, self._flow = model, graph.graph(model)
        self.steps = [step for step in model.steps() if layers is None or step.layer in layers]
        numbers = [self._flow.nodes[step]["number"] for step in self.steps]
        is_run = numbers and numbers[-1] - numbers[0] == len(numbers) - 1
        if not is_run or (layers is not None and {step.layer for step in self.steps} != {*layers}):
            raise SpecError(f"{model.id} has no layers {layers} that run one after another")
        self._nodes = [*dict.fromkeys(step.node for step in self.steps)]
        self._sizes = (*dict.fromkeys(size for node in self._nodes for size in spec_of(node).signature.sizes),)
        self._token = self._sizes[0] if len(self._sizes) == 1 else None
        self._edges: dict[Edge, ModelValue] = {}
        self.inputs: dict[str, ModelValue] = {}  # By the graph's names, without the one that is `numbered`.
        self._own: dict[str, ModelValue] = {}  # Weights and states, by their keys.
        self._numbered = numbered
        self._program = {step: self._wired(step) for step in self.steps}
        if numbered and not any(value.kind == "number" for value in self._edges.values()):
            raise SpecError(f"`numbered` must name an integer input that has tokens, and {numbered!r} is none")

    def _value(self, name: str, tensor: Buffer | SpecOutput, contents: Contents | None) -> ModelValue:
        buffer = Buffer(name, tensor.dtype, tensor.sizes, contents=contents)
        return ModelValue(buffer, "flow", token_axis(tensor.sizes, self._token))

    def _read(self, edge: Edge, tensor: Buffer, reader: str) -> ModelValue:
        if edge not in self._edges:
            value = self._value(f"the input `{edge.name}`", tensor, tensor.contents)
            if edge.name == self._numbered and tensor.dtype.is_integer and value.axis is not None:
                value = ModelValue(replace(value.tensor, name="the numbers of the tokens"), "number", value.axis)
            else:
                self.inputs[edge.name] = value
            self._edges[edge] = value
        value = self._edges[edge]
        if (value.tensor.dtype, value.tensor.sizes) != (tensor.dtype, tensor.sizes):
            raise SpecError(f"{reader} reads {edge.name} as {tensor.name}, which has another dtype or shape")
        return value

    def _wired(self, step: Step) -> NodeUse:
        node, path = step.node, _path(step.node, step.layer)
        spec, states, edges = spec_of(node), states_of(node), self._flow.nodes[step]["reads"]
        inputs = [self._read(edge, tensor, path) for edge, tensor in zip(edges, spec.signature.tensors, strict=False)]
        for tensor in spec.signature.tensors[len(edges) :]:
            key = f"{path}.{tensor.name}"
            self._own[key] = ModelValue(replace(tensor, name=key), "state" if len(inputs) in states else "weight")
            inputs.append(self._own[key])
        outputs: list[ModelValue | None] = [None] * len(spec.outputs)
        for position, (name, output) in enumerate(zip(node.writes, spec.outputs, strict=False)):
            value = self._value(f"`{name}` from {path}", output, _range_of(spec, output))
            outputs[position] = self._edges[Edge(name, step)] = value
        for state, position in states.items():
            outputs[position] = inputs[state]
        return NodeUse(path, spec, (*inputs,), (*outputs,), {})

    def _ender(self, step: Step) -> Node | None:
        """The optional node that computes this step's last token from a cache, to go by its shapes."""
        others = (
            n for n in self._model.nodes if n.optional and (step.layer in n.layers if n.layers else step.layer is None)
        )
        alike = (other for other in others if other.writes == step.node.writes)
        return next((other for other in alike if splitting.history_of(step.node, other)), None)

    def splits(self) -> dict[str, bool]:
        """For each node, whether it is proved that one more token, through the cache, continues the shorter run."""
        found = dict.fromkeys((node.path for node in self._nodes), True)
        for step in self.steps:
            other = self._ender(step)
            goes_on = splitting.ends(step.node, other) if other else splitting.resumes(step.node)
            found[step.node.path] &= goes_on and splitting.is_causal(step.node)
            found.update({other.path: goes_on and found.get(other.path, True)} if other else {})
        return found

    def _uses(self, spec_id: str, length: Term) -> Iterator[NodeUse]:
        nodes, spec = library.find(spec_id)[1], library.load(spec_id)
        if nodes[0].optional:
            for step, use in self._program.items():
                if self._ender(step) is nodes[0] and splitting.ends(step.node, nodes[0]):
                    name = _path(nodes[0], step.layer)
                    yield replace(use, name=name, spec=spec, sizes={spec.signature.sizes[0]: length})
            return
        wiring, runs = graph.runs(self._model, nodes) if len(nodes) > 1 else (None, [(s,) for s in self.steps])
        for run in (run for run in runs if run[0].node is nodes[0] and all(step in self._program for step in run)):
            uses, hidden = [self._program[step] for step in run], wiring.hidden if wiring else ()
            made = {value for use in uses for value in use.outputs if value and value.kind == "flow"}
            inputs = (
                [*dict.fromkeys(v for use in uses for v in use.inputs if v not in made)] if wiring else uses[0].inputs
            )
            outputs = [v for s, use in enumerate(uses) for o, v in enumerate(use.outputs) if (s, o) not in hidden]
            in_parts = self._token is not None and all(not self._ender(s) and splitting.resumes(s.node) for s in run)
            sizes = {size: length if size is self._token else size for size in spec.signature.sizes if not in_parts}
            name, window = "+".join(use.name for use in uses), self._token if in_parts else None
            for order in _orders(spec):
                yield NodeUse(name, spec, tuple(inputs[n] for n in order), (*outputs,), sizes, window)

    def _entries(self) -> Iterator[tuple[str, ModelValue]]:
        yield from ((key, value) for key, value in self._own.items() if value.kind == "state")
        for step, use in self._program.items():
            if other := self._ender(step):
                for n in splitting.history_of(step.node, other) or ():
                    yield f"{_path(other, step.layer)}.{spec_of(other).signature.tensors[n].name}", use.inputs[n]

    def _domain(self) -> Term:
        specs = [*map(spec_of, self._nodes)]
        facts = Facts.of(all_of(spec.signature.domain for spec in specs))
        endless = {size for size in self._sizes if facts.bounds(size).hi == float("inf")}
        counts = (multiply_out(tensor.sizes) for spec in specs for tensor in spec.signature.tensors)
        return facts.condition & all_of(n <= _MOST_ELEMENTS for n in (*endless, *counts) if n.free & endless)

    def claim(self, spec_ids: Sequence[str], *, caches: bool, decodes: bool, grows: bool, last: bool) -> ChainClaim:
        """`spec_ids` are those that have kernels. A step that `decodes` is proved only if every node splits."""
        token, domain = self._token, self._domain()
        if token is None and (caches or last):
            raise SpecError("a cache, and `last`, need a model whose nodes have one size: the number of tokens")
        for path in (path for path, splits in (self.splits() if decodes else {}).items() if not splits):
            reason = f"{path} is not proved to give a token the value that it has in a longer run, through a cache"
            raise Unsupported(reason, None)
        seen, length = (SEEN, SEEN + 1) if decodes else (ZERO, ONE if token is None else token)
        entries = dict(self._entries()) if caches else {}
        has_room = not grows and any(value.kind != "state" for value in entries.values())

        def slot(name: str, value: ModelValue, start: Term, end: Term, rows: Term) -> ChainSlot:
            if value.axis is None and start is not ZERO and value.kind == "flow":
                raise SpecError(f"{value.name} has no dimension of tokens")
            sizes = tuple(substitute(size, {} if token is None else {token: rows}) for size in value.tensor.sizes)
            return ChainSlot(Buffer(name, value.tensor.dtype, sizes), value, start, end)

        def cache(end: Term) -> dict[str, ChainSlot]:
            rows = _ROOM if has_room else end
            return {key: slot(f'cache["{key}"]', value, ZERO, end, rows) for key, value in entries.items()}

        inputs = [slot(name, value, seen, length, length - seen) for name, value in self.inputs.items()]
        before = cache(seen) if decodes else {k: replace(s, value=None) for k, s in cache(seen).items() if not grows}
        own = ((key, value) for key, value in self._own.items() if value.kind == "weight")
        weights = {key: slot(f'weights["{key}"]', value, ZERO, length, length) for key, value in own}
        first = length - 1 if last else seen
        results = [slot(edge.name, self._edges[edge], first, length, length - first) for edge in self._results()]
        sizes = (SEEN,) if decodes else self._sizes
        if token is not None and has_room:
            most = int(min(Facts.of(domain).bounds(token).hi, _MOST_ELEMENTS))
            sizes, domain = (*sizes, _ROOM), domain & (token <= _ROOM) & (most >= _ROOM)
        if token is not None and decodes:
            domain = substitute(domain, {token: length}) & (SEEN >= 1)
        tensors = (given.tensor for given in (*inputs, *before.values(), *weights.values()))
        signature = Signature((*tensors, Scalar("seen", seen)), sizes, domain)
        uses = {spec_id: [*self._uses(spec_id, length)] for spec_id in spec_ids}
        program = (*self._program.values(),)
        return ChainClaim(
            signature, (*inputs,), before, weights, (*results,), cache(length), token, length, program, uses
        )

    def _results(self) -> Iterator[Edge]:
        """What it computes that is read later, or not at all."""
        for edge in (Edge(name, step) for step in self.steps for name in step.node.writes):
            if not self._flow[edge] or any(reader not in self._program for reader in self._flow[edge]):
                yield edge


def _range_of(spec: Spec, output: SpecOutput) -> Contents | None:
    if not output.dtype.is_integer or output.formula.sort is not Sort.INT:
        return None
    span = Facts.of(spec.signature.domain & within_box(output.indices, output.sizes)).bounds(output.formula)
    least, greatest = output.dtype.limits
    return Contents(const(int(span.lo)), const(int(span.hi))) if least <= span.lo <= span.hi <= greatest else None


@cache
def _orders(spec: Spec) -> list[list[int]]:
    """Of its inputs: as written, and with any two exchanged that it treats alike, as a sum does."""
    tensors = spec.signature.tensors
    orders = [[*range(len(tensors))]]
    for a, b in combinations(orders[0], 2):
        names = {tensors[a].name: tensors[b].name, tensors[b].name: tensors[a].name}
        is_alike = replace(tensors[a], name=tensors[b].name) == tensors[b]
        if is_alike and all(_renamed(y.formula, names) is y.formula for y in spec.outputs):
            orders.append([{a: b, b: a}.get(n, n) for n in orders[0]])
    return orders


def _renamed(formula: Term, names: Mapping[str, str]) -> Term:
    return rewritten(
        formula, TermOp.READ, lambda read: reals.read(names.get(read.name, read.name), read.args, read.sort)
    )
