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
from formalera.engine.ir.verdict import Code, Verdict
from formalera.runtime.errors import UsageError, strings, suggestion
from formalera.targets.shapes import parse_signature
from formalera.targets.size_parser import names_in, parse_expression
from formalera.targets.suites.axes import Axes, checked_name
from formalera.targets.suites.documents import Document, field, within
from formalera.targets.suites.solutions import Solution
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
class Definition:
    name: str
    reference: str  # Source that defines ENTRY.
    args: tuple[str, ...]  # In the order of the call.
    where: tuple[str, ...]
    outputs: tuple[Buffer, ...]
    is_flashinfers: bool
    assumptions: tuple[str, ...]  # Where the inputs are fewer than those that it admits.
    doubts: tuple[str, ...]  # Where they may be more.

    def passing(self, solution: Solution | None) -> Passing:
        """A solution may be untrusted, so it cannot claim zeros from a harness that gives none."""
        if solution is None:
            return Passing(self.outputs, None, False)
        zeroed = solution.takes_outputs and solution.is_sols and not self.is_flashinfers
        return Passing(self.outputs, solution.takes_outputs, zeroed)

    def qualified(self, verdict: Verdict, passing: Passing) -> Verdict:
        """A proof for too many inputs stands. A witness among them may be a call that nobody makes."""
        if self.doubts and verdict.faults:
            fault, sure = verdict.faults[0], tuple(f for f in verdict.faults if f.code in _WHATEVER_THE_INPUTS)
            reason = f"{fault.message}, but perhaps only on inputs that the definition rules out: {self.doubts[0]}"
            unknown = Verdict("UNKNOWN", reason=reason, location=fault.location, configs_total=verdict.configs_total)
            verdict = replace(verdict, faults=sure) if sure else unknown
        assumptions = () if verdict.result == "UNKNOWN" else (*self.assumptions, *[ZEROED] * passing.zeroed)
        return replace(verdict, assumptions=(*verdict.assumptions, *assumptions))


def _tensors(document: Document, key: str) -> dict[str, _Declared]:
    found = {}
    for name, tensor in field(document, key, dict).items():
        with within(f"the {key[:-1]} {name!r}"):
            dtype, shape = checked_name(field(tensor, "dtype", str)), field(tensor, "shape", list, [])
            if not all(type(size) in (str, int) for size in shape):
                raise UsageError("`shape` must be a list of axes")
            found[checked_name(name)] = _Declared(dtype, None if tensor.get("shape") is None else (*map(str, shape),))
    return found


def definition_of(document: Document, args: Sequence[str] = (), where: Sequence[str] = ()) -> Definition:
    """Each of `args` replaces the input of its name. Any workloads are a list under the key `workloads`."""
    reference = field(document, "reference", str).replace("\r\n", "\n")
    inputs, outputs = _tensors(document, "inputs"), _tensors(document, "outputs")
    _check_order(reference, [*inputs])
    axes = Axes(field(document, "axes", dict), {name: t.shape or () for name, t in (inputs | outputs).items()})
    constraints = strings(field(document, "constraints", list, []), "`constraints`")
    doubts = [f"its constraint `{text}` cannot be expressed" for text in constraints if not axes.constrain(text)]
    workloads = []
    for number, line in enumerate(field(document, "workloads", list, []), 1):
        with within(f"workload {number}"):
            workloads.append(workload_of(line))

    given = {text.partition("=")[0].strip(): text for text in args}
    for name in (name for name in given if name not in inputs):
        raise UsageError(f"it has no input {name!r}" + (suggestion(name, inputs) or f", only {', '.join(inputs)}"))
    is_custom = bool(field(document, "custom_inputs_entrypoint", str, ""))
    written, assumptions, conditions = [], [], [*axes.conditions(), *where]
    for name, (dtype, shape) in inputs.items():
        is_integer, last = "int" in dtype, axes.last_elements.pop(name, None)
        with within(f"the input {name!r}"):
            if name in given:
                written.append(given[name])
            elif shape is None:
                written.append(f"{name}={_scalar(name, workloads, conditions)}")
            elif last is not None and is_integer and len(shape) == 1:
                written.append(f"{_tensor(name, dtype, shape, axes)} offsets 0..{axes.size(last)}")
                assumptions.append(f"the elements of {name} start at 0 and never fall")
                continue
            else:
                written.append(_tensor(name, dtype, shape, axes))
                if is_custom or any(name in w.supplied for w in workloads) or (is_integer and not workloads):
                    doubts.append(f"it does not say what {name} holds; declare that, as in '{written[-1]} in 0..9'")
        if last is not None:
            doubts += [] if " offsets " in written[-1] else [f"its constraint on {name}[-1] cannot be expressed"]
    doubts += [f"its constraint on {name}[-1] cannot be expressed" for name in axes.last_elements]

    results: list[Buffer] = []
    for name, (dtype, shape) in outputs.items():
        with within(f"the output {name!r}"):
            results += parse_signature([_tensor(name, dtype, shape or (), axes)]).tensors
    # An axis that shapes no input is a size only if a condition or an output needs it.
    known = {size.data for size in parse_signature(written, _mentions(written, conditions)).sizes}
    for name in (name for text in axes.conditions() for name in names_in(parse_expression(text)) if name not in known):
        doubts.append(f"its conditions on {name}, which shapes no input, cannot be expressed")
        conditions = [text for text in conditions if text in where or name not in names_in(parse_expression(text))]
    signature = parse_signature(written, conditions)
    conditions += _limits(signature, results, workloads)
    is_flashinfers = not document.keys().isdisjoint(("tags", "constraints"))
    return Definition(
        field(document, "name", str, "the definition"),
        reference,
        tuple(written),
        tuple(conditions),
        tuple(results),
        is_flashinfers,
        tuple(assumptions),
        tuple(doubts),
    )


def _check_order(reference: str, inputs: list[str]) -> None:
    """Arguments go by position, so a tool that sorts keys changes the task."""
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(reference.removeprefix("\ufeff")).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"`reference` is not valid Python: {error}") from None
    for function in (node for node in body if isinstance(node, ast.FunctionDef) and node.name == ENTRY):
        names = [formal.arg for formal in function.args.args]
        if names != inputs and sorted(names) == sorted(inputs):
            raise UsageError(f"`inputs` must keep the order of its reference's parameters: {', '.join(names)}")


def _mentions(args: Sequence[str], conditions: Sequence[str]) -> list[str]:
    """The conditions that declare a scalar as a size."""
    names = [name for name, _, value in (text.partition("=") for text in args) if name.strip() == value.strip()]
    return [f"{name} >= 1" for name in names if any(name in names_in(parse_expression(text)) for text in conditions)]


def _tensor(name: str, dtype: str, shape: Sequence[str], axes: Axes) -> str:
    if dtype.startswith("float4"):
        raise UsageError(f"the dtype {dtype} is not modelled")
    return f"{name}={dtype}[{','.join(map(axes.size, shape))}]"


def _scalar(name: str, workloads: Sequence[Workload], conditions: list[str]) -> str:
    """Its value. An integer that has several becomes a size, with a further condition."""
    values = sorted({workload.scalars[name] for workload in workloads if name in workload.scalars})
    if len(values) == 1 and math.isfinite(values[0]):
        return repr(values[0])
    if values and all(type(value) is int and value >= 0 for value in values):
        conditions.append(f"{name} in {{{', '.join(map(str, values))}}}")
        return name
    cause = f"its workloads give it {len(values)} values" if len(values) > 1 else "no workload gives it a finite value"
    raise UsageError(f"{cause}; choose one as an argument, such as {name}={values[0] if values else 1}")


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
