"""Calls a PyTorch reference on formulas, and returns what it computes as a Spec."""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from formalera.domains.budget import deep_recursion
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Sort, Term, any_of, select, var, within_box
from formalera.domains.terms.logic import FALSE
from formalera.engine.errors import Unsupported
from formalera.engine.memory import input_element
from formalera.engine.plan import Halt, Plan
from formalera.engine.signature import Signature, Tensor
from formalera.engine.spec import Output, Spec
from formalera.frontends import tracing
from formalera.frontends.aten import rewriting
from formalera.frontends.aten.arrays import Array, tabulate
from formalera.frontends.device import CALL_PATCHES, stand_in_device
from formalera.frontends.guards import GUARDS, Guards
from formalera.frontends.patching import patched
from formalera.frontends.profiles import DEFAULT_DEVICE
from formalera.frontends.python import Substitutions
from formalera.frontends.recording import ACTIVE, Halted, Recording
from formalera.frontends.references.modes import Calls, Operators
from formalera.frontends.references.values import Values
from formalera.frontends.regions import Cover
from formalera.frontends.symbolic import number_for


@dataclass(frozen=True, slots=True)
class Reference:
    spec: Spec
    uncovered: Term = FALSE  # The sizes of which the spec says nothing.


def lower(function: Callable[..., Any], signature: Signature, name: str, device: str = DEFAULT_DEVICE) -> Reference:
    """Raises Unsupported if the function does what is not modelled, or raises."""
    results: dict[tuple[int, ...], list[Array]] = {}

    def attempt(guards: Guards, most_steps: int) -> Plan:
        example = {size.data: value for size, value in guards.example.items()}
        results[tuple(example.values())] = contextvars.copy_context().run(_call, function, signature, guards)
        return Plan(signature.domain, example)

    with tracing.ONE_AT_A_TIME, stand_in_device(device), tracing.uncompiled(), deep_recursion():
        trace = Cover(signature, attempt).run()
        cases = [(plan.region, results[tuple(plan.example.values())]) for plan in trace.plans]
        return Reference(Spec(name, signature, _outputs(signature, cases)), trace.uncovered)


def _argument(parameter: Any, values: Values) -> Any:
    if isinstance(parameter, Tensor):
        return values.tensor(tabulate(parameter.sizes, parameter.dtype, lambda at: input_element(parameter, at)))
    return number_for(parameter.value) if isinstance(parameter.value, Term) else parameter.value


def _call(function: Callable[..., Any], signature: Signature, guards: Guards) -> list[Array]:
    recording, values = Recording(sys._getframe(), 0), Values()
    GUARDS.set(guards)
    ACTIVE.set(recording)
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            with recording.running(host_code=False):
                arguments = [_argument(parameter, values) for parameter in signature.parameters]
            stack.enter_context(patched(CALL_PATCHES))
            stack.enter_context(Operators(recording, values))
            stack.enter_context(Calls(recording))
            stack.enter_context(Substitutions(recording).installed())
            results = [*tracing.returned(function(*arguments))]
        arrays = [values.of(result).read() for result in results]
    except Halted:
        pass
    except Exception as error:
        sizes = ", ".join(f"{size}={value}" for size, value in guards.example.items())
        text = f"raises {type(error).__name__}{f' at {sizes}' if sizes else ''}: {' '.join(str(error).split())[:300]}"
        recording.note("contract", text, tracing.origin_of(error))
    halt = recording.halt or (None if arrays else Halt("contract", "returns no tensor", None))
    if halt:
        lead = "the reference" if halt.kind == "contract" else "in the reference,"
        raise Unsupported(f"{lead} {halt.message}", halt.location)
    return arrays


def _outputs(signature: Signature, cases: Sequence[tuple[Term, list[Array]]]) -> tuple[Output, ...]:
    if len({tuple((x.rank, x.dtype) for x in arrays) for _, arrays in cases}) != 1:
        raise Unsupported("the number, ranks or dtypes of the reference's results depend on the sizes; use --where")
    domain, outputs = Facts.of(signature.domain), []
    for position, first in enumerate(cases[0][1]):
        name = "output" if len(cases[0][1]) == 1 else f"output{position}"
        indices = tuple(var(f"%{d}") for d in range(first.rank))
        arrays = [(region, results[position]) for region, results in cases]
        sizes = tuple(_by_region(domain, [(region, x.sizes[d]) for region, x in arrays]) for d in range(first.rank))
        marked = _by_region(domain, [(region, _element(Facts.of(region), x, indices)) for region, x in arrays])
        formula, stable = rewriting.plain(marked), rewriting.stable(marked)
        if "unknown" in formula.ops:
            raise Unsupported("the reference may return memory that it never wrote")
        outputs.append(Output(name, first.dtype, sizes, indices, formula, None if stable is formula else stable))
    return tuple(outputs)


def _element(facts: Facts, x: Array, indices: Sequence[Term]) -> Term:
    value = facts.assume(within_box(indices, x.sizes)).simplify(x[indices])
    return select(value, ONE, ZERO) if value.sort is Sort.BOOL else value


def _by_region(domain: Facts, cases: Sequence[tuple[Term, Term]]) -> Term:
    regions: dict[Term, list[Term]] = {}
    for region, term in cases:
        regions.setdefault(term, []).append(region)
    *others, result = regions
    for term in reversed(others):
        result = select(any_of(map(domain.gist, regions[term])), term, result)
    return result
