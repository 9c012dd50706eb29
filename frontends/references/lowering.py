"""Calls a PyTorch reference on formulas, and returns what it computes as a Spec."""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from formalera.domains.core.budget import deep_recursion
from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import (
    ONE,
    ZERO,
    Sort,
    Term,
    TermOp,
    all_of,
    any_of,
    equal,
    select,
    substitute,
    var,
    within_box,
)
from formalera.domains.terms.logic import FALSE, TRUE
from formalera.engine.interpret.memory import input_element
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Halt, Plan
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.frontends.host import gradients, tracing
from formalera.frontends.host.regions import cover
from formalera.frontends.host.results import returned
from formalera.frontends.pytorch.aten import rewriting
from formalera.frontends.pytorch.aten.arrays import Formula, tabulate
from formalera.frontends.references.loops import Loops
from formalera.frontends.references.modes import NEEDS_PLAIN_SIZES, Calls, Operators
from formalera.frontends.references.plain import raises_in_torch
from formalera.frontends.references.recurrences import Uneven
from formalera.frontends.references.values import Values
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.base.profiles import DEFAULT_DEVICE
from formalera.frontends.standins.base.recording import ACTIVE, Halted, Recording, refuse
from formalera.frontends.standins.environment.device import CALL_PATCHES, stand_in_device
from formalera.frontends.standins.python import Substitutions
from formalera.frontends.standins.sizes.guards import GUARDS, Guards
from formalera.frontends.standins.sizes.symbolic import number_for

_FIRST_FEW = 8  # Values of a size that Python needs as a plain number, as to unroll a loop.
_MOST_OPERATIONS = 2048


@dataclass(frozen=True, slots=True)
class _Effect:
    returned: list[Formula]
    written: dict[str, Formula]  # What the arguments that it changed hold afterwards.


_Case = tuple[Term, _Effect]  # A region of sizes, and what a call does there.
_Results = Sequence[tuple[Term, list[Formula]]]


@dataclass(frozen=True, slots=True)
class Reference:
    spec: Spec
    covered: Term = TRUE  # The spec says nothing of other sizes.
    ideal: Spec | None = None  # Without torch's cut-offs, if it has any.
    pinned_at: Location | None = None  # The line that keeps it to the covered sizes.


def lower(
    function: Callable[..., Any], signature: Signature, name: str, device: str = DEFAULT_DEVICE, backward: bool = False
) -> Reference:
    """Raises Unsupported if the function does what is not modelled, or raises.

    The spec's domain leaves out the empty tensors for which it raises, as for the maximum of nothing.

    With `backward`, the spec is that of `gradients.through(function)`: its signature ends with the outputs' gradients.
    """
    lines: list[Location | None] = []
    with (
        tracing.ONE_AT_A_TIME,
        stand_in_device(device),
        tracing.uncompiled(),
        tracing.no_gc_callbacks(),
        deep_recursion(),
    ):
        signature = _where_it_returns(function, signature)
        cases, covered = _cover(function, signature, False, lines)
        returns = [(region, effect.returned) for region, effect in cases]
        names = ["output"] if len(returns[0][1]) == 1 else [f"output{n}" for n in range(len(returns[0][1]))]
        written = {t.name: t for t in signature.tensors if any(t.name in effect.written for _, effect in cases)}
        leaves = [(region, [e.written.get(n) or _given(t) for n, t in written.items()]) for region, e in cases]
        if not (names or written):
            raise Unsupported("the reference returns no tensor")
        signature = replace(signature, mutable=signature.mutable.union(written))
        if backward:
            floats = [output for output in _outputs(signature, returns, names) if output.dtype.is_float]
            function = gradients.through(function, len(signature.parameters))
            names += [f"grad_{tensor.name}" for tensor in signature.tensors if tensor.dtype.is_float]
            given = (Buffer(f"grad_{output.name}", output.dtype, output.sizes) for output in floats)
            signature = replace(signature, parameters=(*signature.parameters, *given))
            cases, both_ways = _cover(function, signature, True, lines)
            returns, covered = [(region, effect.returned) for region, effect in cases], covered & both_ways

        def spec(*, ideal: bool) -> Spec:
            updates = _outputs(signature, leaves, [*written], ideal)
            return Spec(name, signature, _outputs(signature, returns, names, ideal), updates=updates)

        cuts_off = any(TermOp.CUT_OFF in x.element.ops for _, arrays in (*returns, *leaves) for x in arrays)
        return Reference(spec(ideal=False), covered, spec(ideal=True) if cuts_off else None, next(iter(lines), None))


class _Aliased(Exception):
    """Whether a write went to an argument or to a copy of it depends on the argument's strides."""


class _Raises(Unsupported):
    """The reference lets out an exception."""


def _where_it_returns(function: Callable[..., Any], signature: Signature) -> Signature:
    def attempt(guards: Guards, most_steps: int) -> Plan:
        plan = Plan(signature.domain, {size.name: value for size, value in guards.example.items()})
        try:
            contextvars.copy_context().run(_Call(function, signature, guards, backward=False).unrolled)
        except _Raises as error:
            if raises_in_torch(function, signature, guards.example):
                return replace(plan, halt=Halt("contract", error.reason, error.location))
        except (Unsupported, _Aliased):
            pass  # It is met again, unless a loop need not be unrolled.
        if guards.pinned:  # Every other count of a loop's trips is taken to return too, which excuses nothing.
            guards.conditions, guards.pinned = {}, set()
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
    """A trace holds for one value of sizes that have many. Carries that they have their first few, and the line."""


def _cover(
    function: Callable[..., Any], signature: Signature, backward: bool, lines: list[Location | None]
) -> tuple[list[_Case], Term]:
    """The results in each region, and the part of the domain that they make up. `lines` gets those that narrow it."""
    results: dict[tuple[int, ...], _Effect] = {}
    unrolling = backward  # Autograd would see two passes of a loop.

    def effect_of(call: _Call) -> _Effect:
        nonlocal unrolling
        effect = None if unrolling else contextvars.copy_context().run(call.with_scans)
        if effect is None:
            unrolling, call.guards.conditions, call.guards.pinned = True, {}, set()
            effect = contextvars.copy_context().run(call.unrolled)
        return effect

    def attempt(guards: Guards, most_steps: int) -> Plan:
        try:
            effect = effect_of(_Call(function, signature, guards, backward))
        except _Aliased:  # Strides split the domain, so they are followed only now.
            effect = effect_of(_Call(function, signature, guards, backward, with_strides=True))
        spans = {size: guards.domain.bounds(size) for size in guards.pinned}
        few = [size < int(span.lo) + _FIRST_FEW for size, span in spans.items() if span.hi >= span.lo + _FIRST_FEW]
        if few:
            raise _Pinned(all_of(few), next(iter(guards.lines.values()), None))
        results[tuple(guards.example.values())] = effect
        return Plan(signature.domain, {size.name: value for size, value in guards.example.items()})

    try:
        trace = cover(signature, attempt)
    except _Pinned as pinned:
        lines.append(pinned.args[1])
        cases, covered = _cover(function, replace(signature, domain=signature.domain & pinned.args[0]), backward, lines)
        return cases, covered & pinned.args[0]
    cases = [(plan.region, results[tuple(plan.example.values())]) for plan in trace.plans]
    regions = (Facts.of(signature.domain).gist(region) for region, _ in cases)
    return cases, TRUE if trace.uncovered is FALSE else any_of(regions)


def _given(tensor: Buffer) -> Formula:
    return tabulate(tensor.sizes, tensor.dtype, lambda at: input_element(tensor, at))


def _argument(parameter: Any, values: Values, guards: Guards, with_strides: bool) -> Any:
    if isinstance(parameter, Buffer):
        sizes, strides, _ = parameter.placement(guards.sizes)
        return values.tensor(replace(_given(parameter), sizes=sizes), strides if with_strides else None)
    return (
        number_for(substitute(parameter.value, guards.sizes)) if isinstance(parameter.value, Term) else parameter.value
    )


@dataclass(frozen=True, slots=True)
class _Call:
    function: Callable[..., Any]
    signature: Signature
    guards: Guards
    backward: bool
    with_strides: bool = False

    def unrolled(self) -> _Effect:
        try:
            return self._run(Recording(sys._getframe(), _MOST_OPERATIONS), Values())
        except Unsupported as error:
            if not error.reason.endswith(NEEDS_PLAIN_SIZES):
                raise
        # Autograd takes composite operators apart itself. Some, like matmul in torch 2.11, have a twin in Python.
        with torch._C._EnablePythonDispatcher():
            return self._run(Recording(sys._getframe(), _MOST_OPERATIONS), Values())

    def with_scans(self) -> _Effect | None:
        """None if a loop has to be unrolled after all."""
        recording, values, guards = Recording(sys._getframe(), _MOST_OPERATIONS), Values(), self.guards
        before = guards.domain, guards.example, guards.decided
        loops = recording.loops = Loops(recording, values, guards)
        try:
            effect = self._run(recording, values)
        except (Uneven, Unsupported):
            if not loops.count:
                raise
            return None
        finally:
            guards.domain, guards.example, guards.decided = before
        arrays = [*effect.returned, *effect.written.values()]
        terms = [*guards.conditions, *(term for x in arrays for term in (x.element, *x.sizes))]
        return None if any(loops.escapes(term) for term in terms) else effect

    def _run(self, recording: Recording, values: Values) -> _Effect:
        GUARDS.set(self.guards)
        ACTIVE.set(recording)
        effect, entering = _Effect([], {}), {}
        try:
            with ExitStack() as stack:
                stack.enter_context(gradients.enabled() if self.backward else torch.inference_mode())
                with recording.running(host_code=False):
                    arguments = [
                        _argument(p, values, self.guards, self.with_strides) for p in self.signature.parameters
                    ]
                    pairs = zip(self.signature.parameters, arguments, strict=True)
                    entering = {p: (x, x.untyped_storage(), values.of(x)) for p, x in pairs if isinstance(p, Buffer)}
                stack.enter_context(patched(CALL_PATCHES))
                stack.enter_context(Operators(recording, values))
                stack.enter_context(Calls(recording))
                stack.enter_context(Substitutions(recording).installed())
                results = [*returned(self.function(*arguments))]
            effect.returned.extend(values.of(result).read() for result in results)
            for tensor, (argument, storage, value) in entering.items():
                if argument.untyped_storage() is not storage:
                    refuse(f"changing the shape or the memory of the argument {tensor.name} is not modelled")
                if value.read().element is not _given(tensor).element:
                    effect.written[tensor.name] = value.read()
        except Halted:
            pass
        except Exception as error:
            sizes = ", ".join(f"{size}={self.guards.example[size]}" for size in self.signature.sizes)
            text = f"{type(error).__name__}{f' at {sizes}' if sizes else ''}: {' '.join(str(error).split())[:300]}"
            recording.note("contract", f"raises {text}", tracing.origin_of(error))
        if not self.with_strides and any(isinstance(value.cell.contents, str) for *_, value in entering.values()):
            raise _Aliased
        if halt := recording.halt:
            error_type, lead = (
                (_Raises, "the reference") if halt.kind == "contract" else (Unsupported, "in the reference,")
            )
            raise error_type(f"{lead} {halt.message}", halt.location)
        return effect


def _outputs(
    signature: Signature, cases: _Results, names: Sequence[str], ideal: bool = False
) -> tuple[SpecOutput, ...]:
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
        if TermOp.UNKNOWN in formula.ops:
            raise Unsupported("the reference may return memory that it never wrote")
        outputs.append(SpecOutput(name, first.dtype, sizes, indices, formula, None if stable is formula else stable))
    return tuple(outputs)


def _size(signature: Signature, cases: Sequence[tuple[Term, Term]]) -> Term:
    """One term for every region, if there is one."""
    for size in dict.fromkeys([*(size for _, size in cases), *signature.sizes]):
        if all(own is size or Facts.of(region).proves(equal(own, size)) for region, own in cases):
            return size
    return _by_region(Facts.of(signature.domain), cases)


def _formula(domain: Facts, cases: Sequence[tuple[Term, Formula]], indices: Sequence[Term]) -> Term:
    """Most regions come of torch's shortcuts for a size of 1, and there the last one's formula says the same."""
    last = cases[-1][1]
    general = _element(domain, last, indices)

    def own(region: Term, x: Formula) -> Term:
        if x is last:
            return general
        found = _element(Facts.of(region), x, indices)
        inside = Facts.of(region).assume(within_box(indices, x.sizes))
        return general if inside.simplify(general) is found else found

    return _by_region(domain, [(region, own(region, x)) for region, x in cases])


def _element(facts: Facts, x: Formula, indices: Sequence[Term]) -> Term:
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
