"""Calls a PyTorch reference on formulas, and returns what it computes as a Spec."""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from formalera.domains.budget import deep_recursion
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Sort, Term, all_of, any_of, equal, select, substitute, var, within_box
from formalera.domains.terms.logic import FALSE, TRUE
from formalera.engine.errors import Unsupported
from formalera.engine.memory import input_element
from formalera.engine.plan import Halt, Plan
from formalera.engine.signature import Signature, Tensor
from formalera.engine.spec import Output, Spec
from formalera.frontends.aten import rewriting
from formalera.frontends.aten.arrays import Array, tabulate
from formalera.frontends.host import gradients, tracing
from formalera.frontends.host.regions import cover
from formalera.frontends.host.results import returned
from formalera.frontends.references.loops import Loops
from formalera.frontends.references.modes import Calls, Operators
from formalera.frontends.references.plain import raises_in_torch
from formalera.frontends.references.recurrences import Uneven
from formalera.frontends.references.values import Values
from formalera.frontends.standins.device import CALL_PATCHES, stand_in_device
from formalera.frontends.standins.guards import GUARDS, Guards
from formalera.frontends.standins.patching import patched
from formalera.frontends.standins.profiles import DEFAULT_DEVICE
from formalera.frontends.standins.python import Substitutions
from formalera.frontends.standins.recording import ACTIVE, Halted, Recording
from formalera.frontends.standins.symbolic import number_for

_FIRST_FEW = 8  # Values of a size that Python needs as a plain number, as to unroll a loop.
_MOST_OPERATIONS = 2048
_Case = tuple[Term, list[Array]]  # A region of sizes, and the results there.


@dataclass(frozen=True, slots=True)
class Reference:
    spec: Spec
    covered: Term = TRUE  # The spec says nothing of other sizes.
    ideal: Spec | None = None  # Without torch's cut-offs, if it has any.


def lower(
    function: Callable[..., Any], signature: Signature, name: str, device: str = DEFAULT_DEVICE, backward: bool = False
) -> Reference:
    """Raises Unsupported if the function does what is not modelled, or raises.

    The spec's domain leaves out the empty tensors for which it raises, as for the maximum of nothing.

    With `backward`, the spec is that of `gradients.through(function)`: its signature ends with the outputs' gradients.
    """
    with tracing.ONE_AT_A_TIME, stand_in_device(device), tracing.uncompiled(), deep_recursion():
        signature = _where_it_returns(function, signature)
        cases, covered = _cover(function, signature, backward=False)
        names = ["output"] if len(cases[0][1]) == 1 else [f"output{n}" for n in range(len(cases[0][1]))]
        outputs = _outputs(signature, cases, names)
        if backward:
            function = gradients.through(function, len(signature.parameters))
            names += [f"grad_{tensor.name}" for tensor in signature.tensors if tensor.dtype.is_float]
            given = (
                Tensor(f"grad_{output.name}", output.dtype, output.sizes) for output in outputs if output.dtype.is_float
            )
            signature = replace(signature, parameters=(*signature.parameters, *given))
            cases, covered = _cover(function, signature, backward=True)
            outputs = _outputs(signature, cases, names)
        spec = Spec(name, signature, outputs)
        if not any("cut off" in x.element.ops for _, arrays in cases for x in arrays):
            return Reference(spec, covered)
        return Reference(spec, covered, replace(spec, outputs=_outputs(signature, cases, names, ideal=True)))


class _Raises(Unsupported):
    """The reference lets out an exception."""


def _where_it_returns(function: Callable[..., Any], signature: Signature) -> Signature:
    def attempt(guards: Guards, most_steps: int) -> Plan:
        plan = Plan(signature.domain, {size.data: value for size, value in guards.example.items()})
        try:
            contextvars.copy_context().run(_Call(function, signature, guards, backward=False).unrolled)
        except _Raises as error:
            if raises_in_torch(function, signature, guards.example):
                return replace(plan, halt=Halt("contract", error.reason, error.location))
        except Unsupported:
            pass  # It is met again, unless a loop need not be unrolled.
        return plan

    domain = Facts.of(signature.domain)
    empty = any_of(equal(size, 0) for size in signature.sizes if not domain.proves(size >= 1))
    if empty is FALSE:
        return signature
    plans = cover(replace(signature, domain=signature.domain & empty), attempt).plans
    raises = any_of(domain.gist(plan.region) for plan in plans if plan.halt)
    needed = all_of(size >= 1 for size in empty.free if domain.assume(equal(size, 0)).proves(raises))
    narrowed = signature.domain & needed & domain.assume(needed).gist(~raises)
    return signature if Facts.of(narrowed).is_empty() else replace(signature, domain=narrowed)


class _Pinned(Exception):
    """A trace holds for one value of sizes that have many. Carries the condition that they have their first few."""


def _cover(function: Callable[..., Any], signature: Signature, backward: bool) -> tuple[list[_Case], Term]:
    """The results in each region, and the part of the domain that the regions make up."""
    results: dict[tuple[int, ...], list[Array]] = {}
    unrolling = backward  # Autograd would see two passes of a loop.

    def attempt(guards: Guards, most_steps: int) -> Plan:
        nonlocal unrolling
        call = _Call(function, signature, guards, backward)
        arrays = None if unrolling else contextvars.copy_context().run(call.with_scans)
        if arrays is None:
            unrolling, guards.conditions, guards.pinned = True, {}, set()
            arrays = contextvars.copy_context().run(call.unrolled)
        spans = {size: guards.domain.bounds(size) for size in guards.pinned}
        few = [size < int(span.lo) + _FIRST_FEW for size, span in spans.items() if span.hi >= span.lo + _FIRST_FEW]
        if few:
            raise _Pinned(all_of(few))
        results[tuple(guards.example.values())] = arrays
        return Plan(signature.domain, {size.data: value for size, value in guards.example.items()})

    try:
        trace = cover(signature, attempt)
    except _Pinned as pinned:
        cases, covered = _cover(function, replace(signature, domain=signature.domain & pinned.args[0]), backward)
        return cases, covered & pinned.args[0]
    cases = [(plan.region, results[tuple(plan.example.values())]) for plan in trace.plans]
    regions = (Facts.of(signature.domain).gist(region) for region, _ in cases)
    return cases, TRUE if trace.uncovered is FALSE else any_of(regions)


def _argument(parameter: Any, values: Values, guards: Guards) -> Any:
    if isinstance(parameter, Tensor):
        sizes = [substitute(size, guards.sizes) for size in parameter.sizes]
        return values.tensor(tabulate(sizes, parameter.dtype, lambda at: input_element(parameter, at)))
    return (
        number_for(substitute(parameter.value, guards.sizes)) if isinstance(parameter.value, Term) else parameter.value
    )


@dataclass(frozen=True, slots=True)
class _Call:
    function: Callable[..., Any]
    signature: Signature
    guards: Guards
    backward: bool

    def unrolled(self) -> list[Array]:
        return self._run(Recording(sys._getframe(), _MOST_OPERATIONS), Values())

    def with_scans(self) -> list[Array] | None:
        """None if a loop has to be unrolled after all."""
        recording, values, guards = Recording(sys._getframe(), _MOST_OPERATIONS), Values(), self.guards
        before = guards.domain, guards.example, guards.decided
        loops = recording.loops = Loops(recording, values, guards)
        try:
            arrays = self._run(recording, values)
        except (Uneven, Unsupported):
            if not loops.count:
                raise
            return None
        finally:
            guards.domain, guards.example, guards.decided = before
        terms = [*guards.conditions, *(term for x in arrays for term in (x.element, *x.sizes))]
        return None if any(loops.escapes(term) for term in terms) else arrays

    def _run(self, recording: Recording, values: Values) -> list[Array]:
        GUARDS.set(self.guards)
        ACTIVE.set(recording)
        arrays = []
        try:
            with ExitStack() as stack:
                stack.enter_context(gradients.enabled() if self.backward else torch.inference_mode())
                with recording.running(host_code=False):
                    arguments = [_argument(parameter, values, self.guards) for parameter in self.signature.parameters]
                stack.enter_context(patched(CALL_PATCHES))
                stack.enter_context(Operators(recording, values))
                stack.enter_context(Calls(recording))
                stack.enter_context(Substitutions(recording).installed())
                results = [*returned(self.function(*arguments))]
            arrays = [values.of(result).read() for result in results]
        except Halted:
            pass
        except Exception as error:
            sizes = ", ".join(f"{size}={self.guards.example[size]}" for size in self.signature.sizes)
            text = f"{type(error).__name__}{f' at {sizes}' if sizes else ''}: {' '.join(str(error).split())[:300]}"
            recording.note("contract", f"raises {text}", tracing.origin_of(error))
        halt = recording.halt or (None if arrays else Halt("contract", "returns no tensor", None))
        if halt:
            error_type, lead = (
                (_Raises, "the reference") if halt.kind == "contract" else (Unsupported, "in the reference,")
            )
            raise error_type(f"{lead} {halt.message}", halt.location)
        return arrays


def _outputs(
    signature: Signature, cases: Sequence[_Case], names: Sequence[str], ideal: bool = False
) -> tuple[Output, ...]:
    if len({tuple((x.rank, x.dtype) for x in arrays) for _, arrays in cases}) != 1:
        raise Unsupported("the number, ranks or dtypes of the reference's results depend on the sizes; use --where")
    domain, outputs = Facts.of(signature.domain), []
    for position, (name, first) in enumerate(zip(names, cases[0][1], strict=True)):
        indices = tuple(var(f"%{d}") for d in range(first.rank))
        arrays = [(region, results[position]) for region, results in cases]
        sizes = tuple(_size(signature, [(region, x.sizes[d]) for region, x in arrays]) for d in range(first.rank))
        marked = _formula(domain, arrays, indices)
        formula = rewriting.plain(rewriting.settled(marked, ideal=ideal))
        stable = rewriting.stable(rewriting.settled(marked))
        if "unknown" in formula.ops:
            raise Unsupported("the reference may return memory that it never wrote")
        outputs.append(Output(name, first.dtype, sizes, indices, formula, None if stable is formula else stable))
    return tuple(outputs)


def _size(signature: Signature, cases: Sequence[tuple[Term, Term]]) -> Term:
    """One term for every region, if there is one."""
    for size in dict.fromkeys([*(size for _, size in cases), *signature.sizes]):
        if all(own is size or Facts.of(region).proves(equal(own, size)) for region, own in cases):
            return size
    return _by_region(Facts.of(signature.domain), cases)


def _formula(domain: Facts, cases: Sequence[tuple[Term, Array]], indices: Sequence[Term]) -> Term:
    """Most regions come of torch's shortcuts for a size of 1, and there the last one's formula says the same."""
    last = cases[-1][1]
    general = _element(domain, last, indices)

    def own(region: Term, x: Array) -> Term:
        if x is last:
            return general
        found = _element(Facts.of(region), x, indices)
        inside = Facts.of(region).assume(within_box(indices, x.sizes))
        return general if inside.simplify(general) is found else found

    return _by_region(domain, [(region, own(region, x)) for region, x in cases])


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
