"""Calls a PyTorch reference on formulas, and returns what it computes as a Spec."""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from formalera.domains.core.budget import deep_recursion
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp, all_of, any_of, equal, select
from formalera.domains.terms.logic import FALSE, TRUE
from formalera.engine.interpret.memory import input_element, promised
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Halt, Plan
from formalera.engine.ir.registry import BUILT_IN_ONLY
from formalera.engine.ir.signature import Buffer, Scalar, Signature
from formalera.engine.ir.spec import Spec
from formalera.frontends.host import gradients
from formalera.frontends.host.regions import cover
from formalera.frontends.host.results import returned
from formalera.frontends.host.tracing import isolated
from formalera.frontends.pytorch.aten.arrays import Formula, tabulate
from formalera.frontends.references.contents import float_for
from formalera.frontends.references.iterables import Iterables
from formalera.frontends.references.loops import Loops, escapes
from formalera.frontends.references.masks import ORDER_MATTERS, has_positions
from formalera.frontends.references.merging import common, every_path, merged
from formalera.frontends.references.modes import NEEDS_PLAIN_SIZES, Calls, Operators
from formalera.frontends.references.outputs import spec_outputs
from formalera.frontends.references.plain import raises_in_torch
from formalera.frontends.references.recurrences import NeedsUnrolling
from formalera.frontends.references.values import Values
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.base.profiles import DEFAULT_DEVICE
from formalera.frontends.standins.base.recording import ACTIVE, Halted, Recording, one_line, origin_of, refuse
from formalera.frontends.standins.environment.device import CALL_PATCHES
from formalera.frontends.standins.python import Substitutions
from formalera.frontends.standins.sizes.guards import GUARDS, Guards
from formalera.frontends.standins.sizes.paths import DataPath
from formalera.frontends.standins.tensors.memory import scalar_for


@dataclass(frozen=True, slots=True)
class _Effect:
    returned: list[Formula]
    written: dict[str, Formula]  # What the arguments that it changed hold afterwards.
    operations: Term | None = None  # Not known of a loop that was not unrolled.
    has_stages: bool = False  # Whether it has a layer, and any other arithmetic.


_Case = tuple[Term, _Effect]  # A region of sizes, and what a call does there.


@dataclass(frozen=True, slots=True)
class Reference:
    spec: Spec
    covered: Term = TRUE  # The spec says nothing of other sizes.
    ideal: Spec | None = None  # Without torch's cut-offs, if it has any.
    pinned_at: Location | None = None  # The line that keeps it to the covered sizes.
    may_be_cut: bool = False  # Whether a proof may gain by its calls too.


def lower(
    function: Callable[..., Any], signature: Signature, name: str, device: str = DEFAULT_DEVICE, backward: bool = False
) -> Reference:
    """Raises Unsupported if the function does what is not modelled, or raises.

    The spec's domain leaves out the empty tensors for which it raises, as for the maximum of nothing.

    With `backward`, the spec is that of `gradients.through(function)`: its signature ends with the outputs' gradients.
    """
    lines: list[Location | None] = []
    with isolated(device), deep_recursion():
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
            floats = [output for output in spec_outputs(signature, returns, names) if output.dtype.is_float]
            function = gradients.through(function, len(signature.parameters))
            names += [f"grad_{tensor.name}" for tensor in signature.tensors if tensor.dtype.is_float]
            given = (Buffer(f"grad_{output.name}", output.dtype, output.sizes) for output in floats)
            signature = replace(signature, parameters=(*signature.parameters, *given))
            cases, both_ways = _cover(function, signature, True, lines)
            returns, covered = [(region, effect.returned) for region, effect in cases], covered & both_ways

        def spec(*, ideal: bool) -> Spec:
            updates = spec_outputs(signature, leaves, [*written], ideal)
            outputs = spec_outputs(signature, returns, names, ideal)
            return Spec(name, signature, outputs, updates=updates, operations=_operations(cases))

        cuts_off = any(TermOp.CUT_OFF in x.element.ops for _, arrays in (*returns, *leaves) for x in arrays)
        # With symbolic sizes, torch's branches on them would cost more traces than a cut is likely to save.
        sorts = any(TermOp.RANKING in x.element.ops for _, arrays in (*returns, *leaves) for x in arrays)
        may_be_cut = not backward and (sorts or (cases[0][1].has_stages and not signature.sizes))
        ideal = spec(ideal=True) if cuts_off else None
        return Reference(spec(ideal=False), covered, ideal, next(iter(lines), None), may_be_cut)


def _operations(cases: Sequence[_Case]) -> Term | None:
    total = cases[0][1].operations
    for region, effect in cases[1:]:
        total = None if total is None or effect.operations is None else select(region, effect.operations, total)
    return total


class _Aliased(Exception):
    """Whether a write went to an argument or to a copy of it depends on the argument's strides."""


class _Raises(Unsupported):
    """The reference lets out an exception."""


def _where_it_returns(function: Callable[..., Any], signature: Signature) -> Signature:
    def attempt(guards: Guards, most_steps: int) -> Plan:
        plan = Plan(signature.domain, guards.named)
        try:
            call = _ReferenceCall(function, signature, guards, backward=False)
            if contextvars.copy_context().run(call.with_scans) is None:
                guards.conditions, guards.pinned = {}, set()
                contextvars.copy_context().run(call.unrolled)
        except _Raises as error:
            if raises_in_torch(function, signature, guards.example):
                return replace(plan, halt=Halt("contract", error.reason, error.location))
        except (Unsupported, _Aliased):
            pass  # It is met again.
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

    def effect_of(call: _ReferenceCall) -> _Effect:
        nonlocal unrolling
        effect = None if unrolling else contextvars.copy_context().run(call.with_scans)
        if effect is None:
            unrolling, call.guards.conditions, call.guards.pinned = True, {}, set()
            effect = contextvars.copy_context().run(call.unrolled)
        return effect

    def attempt(guards: Guards, most_steps: int) -> Plan:
        try:
            effect = effect_of(_ReferenceCall(function, signature, guards, backward))
        except _Aliased:  # Strides split the domain, so they are followed only now.
            effect = effect_of(_ReferenceCall(function, signature, guards, backward, with_strides=True))
        spans = {size: guards.domain.bounds(size) for size in guards.pinned}
        few = [
            size < int(span.lo) + LIMITS.reference_sizes
            for size, span in spans.items()
            if span.hi >= span.lo + LIMITS.reference_sizes
        ]
        if few:
            raise _Pinned(all_of(few), next(iter(guards.lines.values()), None))
        results[tuple(guards.example.values())] = effect
        return Plan(signature.domain, guards.named)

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
    finite = replace(tensor, contents=None) if tensor.infinities else tensor  # `with_theories` adds those to any spec.
    theory = BUILT_IN_ONLY.trusted_theory(tensor)
    return tabulate(tensor.sizes, tensor.dtype, lambda at: input_element(finite, at, theory))


@dataclass(frozen=True, slots=True)
class _ReferenceCall:
    function: Callable[..., Any]
    signature: Signature
    guards: Guards
    backward: bool
    with_strides: bool = False

    def _paths(self) -> Iterator[DataPath]:
        return every_path(self.guards, self.guards.domain.assume(promised(self.signature)))

    def unrolled(self) -> _Effect:
        try:
            return self._merged([(path, self._run()) for path in self._paths()])
        except Unsupported as error:
            if not error.reason.endswith(NEEDS_PLAIN_SIZES):
                raise
        # Autograd takes composite operators apart itself. Some, like matmul in torch 2.11, have a twin in Python.
        with torch._C._EnablePythonDispatcher():
            return self._merged([(path, self._run()) for path in self._paths()])

    def with_scans(self, *, even_short: bool = False, patient: bool = False) -> _Effect | None:
        """None if a loop has to be unrolled after all."""
        guards, cases, runs = self.guards, list[tuple[DataPath, _Effect]](), list[Loops]()

        def new_loops(recording: Recording, values: Values) -> Loops:
            runs.append(Loops(recording, values, guards, even_short=even_short, patient=patient or even_short))
            return runs[-1]

        try:
            for path in self._paths():
                cases.append((path, self._run(new_loops)))
                runs[-1].check_finished()
                # A few requests are best read as any number of them are, so that their paths do not multiply.
                if len(runs) == 1 and runs[0].left_short and not even_short and guards.reads_data:
                    before = dict(guards.conditions), set(guards.pinned)
                    if effect := self.with_scans(even_short=True):
                        return effect
                    guards.conditions, guards.pinned = before
            effect = self._merged(cases)
        except (NeedsUnrolling, Unsupported):
            if not (even_short or any(loops.count for loops in runs)):
                raise
            for way in ({"even_short": True}, {"patient": True}) if runs and runs[-1].is_crowded else ():
                guards.conditions, guards.pinned = {}, set()
                if found := self.with_scans(**way):
                    return found
            return None
        arrays = [*effect.returned, *effect.written.values()]
        terms = [term for x in arrays for term in (x.element, *x.sizes)]
        effect = replace(effect, operations=None) if any(loops.count for loops in runs) else effect
        return None if any(map(escapes, terms)) else effect

    def _merged(self, cases: Sequence[tuple[DataPath, _Effect]]) -> _Effect:
        """The effect on every path, in terms of the inputs."""
        guards, first = self.guards, cases[0][1]
        if len(cases) == 1 and not guards.reads_data:
            return first
        if len({tuple((x.rank, x.dtype) for x in effect.returned) for _, effect in cases}) > 1:
            raise Unsupported("the number, ranks or dtypes of the reference's results depend on its inputs' values")

        def one(arrays: Sequence[Formula]) -> Formula:
            own = [*zip((path for path, _ in cases), arrays, strict=True)]
            sizes = []
            for each in ([(path, x.sizes[d]) for path, x in own] for d in range(arrays[0].rank)):
                plain = [size for _, size in each if size.free.isdisjoint(guards.meanings)]
                if (size := common(guards, each, [*plain, *self.signature.sizes])) is None:
                    raise Unsupported("the size of the reference's result depends on data, which is not modelled")
                sizes.append(size)
            if has_positions((whole := merged(guards, own, sizes)).element):
                raise Unsupported(f"in the reference, {ORDER_MATTERS}")
            return whole

        changed = [t for t in self.signature.tensors if any(t.name in effect.written for _, effect in cases)]
        written = {t.name: one([effect.written.get(t.name) or _given(t) for _, effect in cases]) for t in changed}
        return _Effect([*map(one, zip(*(effect.returned for _, effect in cases), strict=True))], written)

    def _argument(self, parameter: Buffer | Scalar, values: Values) -> Any:
        if isinstance(parameter, Scalar):
            return scalar_for(parameter, self.guards.sizes)
        if parameter.is_number:
            return float_for(_given(parameter).element, parameter.span)
        sizes, strides, _ = parameter.placement(self.guards.sizes)
        return values.tensor(replace(_given(parameter), sizes=sizes), strides if self.with_strides else None)

    def _run(self, new_loops: Callable[[Recording, Values], Loops] | None = None) -> _Effect:
        recording, values = Recording(sys._getframe(), LIMITS.reference_operations, is_reference=True), Values()
        loops = recording.loops = new_loops(recording, values) if new_loops else None
        iterables = Iterables(loops.through if loops else lambda rows: None)
        GUARDS.set(self.guards)
        ACTIVE.set(recording)
        effect, entering = _Effect([], {}), {}
        is_network = not self.backward and len(self.signature.tensors) > LIMITS.network_tensors
        try:
            with ExitStack() as stack:
                stack.enter_context(gradients.enabled() if self.backward else torch.inference_mode())
                with recording.running(host_code=False):
                    arguments = [self._argument(p, values) for p in self.signature.parameters]
                    pairs = zip(self.signature.parameters, arguments, strict=True)
                    entering = {
                        p: (x, x.untyped_storage(), values.of(x))
                        for p, x in pairs
                        if isinstance(x, torch.Tensor) and isinstance(p, Buffer)
                    }
                stack.enter_context(patched([*CALL_PATCHES, *iterables.patches]))
                stack.enter_context(operators := Operators(recording, values, loops, is_network=is_network))
                stack.enter_context(Calls(recording, values, iterables, loops))
                stack.enter_context(Substitutions(recording, more=iterables.substitutes).installed())
                results = [*returned(self.function(*arguments))]
            has_stages = operators.layers > 0 and operators.layers + operators.others > 1
            effect = replace(effect, operations=operators.operations, has_stages=has_stages)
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
            text = f"{type(error).__name__}{f' at {sizes}' if sizes else ''}: {one_line(error)}"
            recording.note("contract", f"raises {text}", origin_of(error))
        if not self.with_strides and any(isinstance(value.cell.contents, str) for *_, value in entering.values()):
            raise _Aliased
        if halt := recording.halt:
            if halt.kind == "contract" and self.guards.reads_data:  # Torch can give no second opinion on that.
                raise Unsupported(f"for some values of its inputs, the reference {halt.message}", halt.location)
            if halt.kind == "contract":
                raise _Raises(f"the reference {halt.message}", halt.location)
            raise Unsupported(f"in the reference, {halt.message}", halt.location)
        return effect
