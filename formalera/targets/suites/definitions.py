"""A definition as `--arg`s, `--where`s and a reference, with what it leaves unsaid of its inputs."""

from __future__ import annotations

import ast
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp, const, substitute
from formalera.domains.terms.polynomials import multiply_out
from formalera.domains.terms.printing import show
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.verdict import Code, Fault, Verdict
from formalera.runtime.errors import UsageError, strings, suggestion
from formalera.targets.shapes import parse_signature
from formalera.targets.size_parser import names_in, parse_expression
from formalera.targets.suites.axes import SuiteAxes, checked_name
from formalera.targets.suites.documents import Document, field, within
from formalera.targets.suites.inputs import SuiteInput, number_input, tensor_input, tensor_text
from formalera.targets.suites.solutions import SuiteSolution
from formalera.targets.suites.workloads import Workload, workload_of

ENTRY = "run"  # The reference's function.
ZEROED = "the outputs start as zeros, as SOL-ExecBench makes them"
# With no workloads. A grid's second and third axes end at 65,535, and int32 offsets just past 2^31.
_LARGEST_AXIS, _MOST_ELEMENTS = 16384, 2**30
_WHATEVER_THE_INPUTS = (Code.GATE_RULE, Code.TORCH_DOES_THE_WORK)


class _Declared(NamedTuple):
    dtype: str
    shape: tuple[str, ...] | None  # None for a Python number.


class Passing(NamedTuple):
    """How a function hands over its outputs."""

    outputs: tuple[Buffer, ...]
    takes_outputs: bool | None  # None leaves it to the number of its parameters.
    zeroed: bool


@dataclass(frozen=True, slots=True)
class SuiteDefinition:
    name: str
    reference: str  # Source that defines ENTRY.
    args: tuple[str, ...]  # In the order of the call.
    where: tuple[str, ...]
    outputs: tuple[Buffer, ...]
    is_flashinfers: bool
    assumptions: tuple[str, ...]  # Where the inputs are fewer than those that it admits.
    doubts: tuple[str, ...]  # Where they may be more.

    def passing(self, solution: SuiteSolution | None) -> Passing:
        """A solution may be untrusted, so it cannot claim zeros from a harness that gives none."""
        if solution is None:
            return Passing(self.outputs, None, False)
        zeroed = solution.takes_outputs and solution.is_sols and not self.is_flashinfers
        return Passing(self.outputs, solution.takes_outputs, zeroed)

    def qualified(self, verdict: Verdict, passing: Passing) -> Verdict:
        """A proof for too many inputs stands. A witness among them may be a call that nobody makes."""
        # A function that is given its outputs has no say in their dtypes.
        if passing.takes_outputs and verdict.faults and all(map(_is_of_a_dtype, verdict.faults)):
            reason = f"{verdict.faults[0].message}: the definition's `outputs` and its reference may disagree"
            verdict = Verdict("UNKNOWN", reason=reason, configs_total=verdict.configs_total)
        if self.doubts and verdict.faults:
            fault, sure = verdict.faults[0], tuple(f for f in verdict.faults if f.code in _WHATEVER_THE_INPUTS)
            reason = f"{fault.message}, but perhaps only on inputs that the definition rules out: {self.doubts[0]}"
            unknown = Verdict("UNKNOWN", reason=reason, location=fault.location, configs_total=verdict.configs_total)
            verdict = replace(verdict, faults=sure) if sure else unknown
        assumptions = () if verdict.result == "UNKNOWN" else (*self.assumptions, *[ZEROED] * passing.zeroed)
        return replace(verdict, assumptions=(*verdict.assumptions, *assumptions))


def _is_of_a_dtype(fault: Fault) -> bool:
    return fault.code is Code.WRONG_OUTPUT_TYPE and fault.message.startswith("wrong dtype")


def _tensors(document: Document, key: str) -> dict[str, _Declared]:
    found = {}
    for name, tensor in field(document, key, dict).items():
        with within(f"the {key[:-1]} {name!r}"):
            dtype, shape = checked_name(field(tensor, "dtype", str)), field(tensor, "shape", list, [])
            if not all(type(size) in (str, int) for size in shape):
                raise UsageError("`shape` must be a list of axes")
            found[checked_name(name)] = _Declared(dtype, None if tensor.get("shape") is None else (*map(str, shape),))
    return found


def definition_of(document: Document, args: Sequence[str] = (), where: Sequence[str] = ()) -> SuiteDefinition:
    """Each of `args` replaces the input of its name. Any workloads are a list under the key `workloads`."""
    reference = field(document, "reference", str).replace("\r\n", "\n")
    inputs, outputs = _tensors(document, "inputs"), _tensors(document, "outputs")
    order = _in_order(reference, [*inputs])
    moved = [f"the inputs are passed in the order of the reference's parameters: {', '.join(order)}"] * (
        order != [*inputs]
    )
    inputs = {name: inputs[name] for name in order}
    axes = SuiteAxes(field(document, "axes", dict), {name: t.shape or () for name, t in (inputs | outputs).items()})
    constraints = strings(field(document, "constraints", list, []), "`constraints`")
    on_values = [text for text in constraints if not axes.constrain(text)]
    workloads = []
    for number, line in enumerate(field(document, "workloads", list, []), 1):
        with within(f"workload {number}"):
            workloads.append(workload_of(line))

    given = {text.partition("=")[0].strip(): text for text in args}
    for name in (name for name in given if name not in inputs):
        raise UsageError(f"it has no input {name!r}" + (suggestion(name, inputs) or f", only {', '.join(inputs)}"))
    is_custom, described = bool(field(document, "custom_inputs_entrypoint", str, "")), dict[str, SuiteInput]()
    for name, (dtype, shape) in inputs.items():
        with within(f"the input {name!r}"):
            if name in given:
                described[name] = SuiteInput(given[name])
            elif shape is None:
                described[name] = number_input(name, dtype, workloads)
            else:
                described[name] = tensor_input(name, dtype, shape, axes, workloads, is_custom=is_custom)
    written = tuple(entry.arg for entry in described.values())
    doubts = [entry.doubt for entry in described.values() if entry.doubt]
    unused = (name for name in axes.last_elements if name not in described or " offsets " not in described[name].arg)
    doubts += [f"its constraint on {name}[-1] cannot be expressed" for name in unused]

    results: list[Buffer] = []
    for name, (dtype, shape) in outputs.items():
        with within(f"the output {name!r}"):
            results += parse_signature([tensor_text(name, dtype, shape or (), axes)]).tensors
    conditions = [entry.where for entry in described.values() if entry.where]
    sizes = {size.data for size in parse_signature(written, conditions).sizes}
    for text in axes.conditions():
        if sizes.issuperset(names_in(parse_expression(text))):
            conditions.append(text)
        else:
            doubts.append(f"its condition `{text}` is on an axis that shapes no input")
    for text in on_values:
        try:
            parse_signature(written, [*conditions, text])  # It may be a predicate on tensors.
            conditions.append(text)
        except UsageError:
            doubts.insert(0, f"its constraint `{text}` cannot be expressed")
    conditions += where
    conditions += _limits(parse_signature(written, conditions), results, workloads)
    return SuiteDefinition(
        name=field(document, "name", str, "the definition"),
        reference=reference,
        args=written,
        where=tuple(conditions),
        outputs=tuple(results),
        is_flashinfers=not document.keys().isdisjoint(("tags", "constraints")),
        assumptions=(*moved, *(entry.assumption for entry in described.values() if entry.assumption)),
        doubts=tuple(doubts),
    )


def _in_order(reference: str, inputs: list[str]) -> list[str]:
    """That of the reference's parameters, if they have these names. A tool that sorts keys then changes nothing."""
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(reference.removeprefix("\ufeff")).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"`reference` is not valid Python: {error}") from None
    for function in (node for node in body if isinstance(node, ast.FunctionDef) and node.name == ENTRY):
        names = [formal.arg for formal in function.args.args]
        inputs = names if sorted(names) == sorted(inputs) else inputs
    return inputs


def _limits(signature: Signature, outputs: Sequence[Buffer], workloads: Sequence[Workload]) -> Iterator[str]:
    """For the sizes that nothing bounds: no axis and no tensor is larger than in some workload."""
    facts = Facts.of(signature.domain)
    free = [size for size in signature.sizes if facts.bounds(size).hi == math.inf]
    counts = [multiply_out(t.sizes) for t in (*signature.tensors, *outputs)]
    counts = [count for count in dict.fromkeys(counts) if count.free & {*free} and count.free <= {*signature.sizes}]
    points = [{size: const(w.axes[size.data]) for size in signature.sizes if size.data in w.axes} for w in workloads]

    def largest(term: Term, otherwise: int) -> int:
        values = [value.data for point in points if (value := substitute(term, point)).op is TermOp.CONST]
        return max(1, *values) if values else otherwise

    most: Mapping[Term, Term] = {size: const(largest(size, _LARGEST_AXIS)) for size in free}
    yield from (f"{size.data} <= {limit.data}" for size, limit in most.items())
    for count in counts:
        limit, corner = largest(count, _MOST_ELEMENTS), substitute(count, most)
        least = substitute(count, dict.fromkeys(count.free, const(1)))
        if (corner.op is not TermOp.CONST or corner.data > limit) and least.data <= limit:
            yield show(count <= limit)
