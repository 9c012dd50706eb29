"""A reference as the torch calls that it makes, traced as a wrapper is, so that the two can be matched call by call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import FALSE, Term
from formalera.domains.terms.rounding import computed_as
from formalera.engine.ir.operators import is_layer
from formalera.engine.ir.plan import Compute, Halt, Plan
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import ReferenceCalls, Spec
from formalera.frontends.host.regions import cover
from formalera.frontends.host.tracing import single_calls
from formalera.frontends.pytorch.aten import rewriting
from formalera.frontends.pytorch.steps import formulas
from formalera.frontends.standins.base.profiles import DEFAULT_DEVICE
from formalera.frontends.standins.sizes.guards import GUARDS, Guards


def programs_of(function: Callable[..., Any], signature: Signature, device: str) -> tuple[ReferenceCalls, ...]:
    """One for each region of the sizes. There are none unless they cover the domain, and there is a layer to cut at."""
    found: dict[tuple[int, ...], tuple[Term | None, ...]] = {}

    def attempt(guards: Guards, most_steps: int) -> Plan:
        if len(found) == LIMITS.reference_regions:
            return Plan(signature.domain, guards.named, halt=Halt("unsupported", "it has too many regions", None))
        plan = call(guards, most_steps)
        if not plan.halt:
            token = GUARDS.set(guards)
            try:
                found[tuple(plan.example.values())] = _formulas(plan, signature)
            finally:
                GUARDS.reset(token)
        return plan

    with single_calls(function, signature, device) as call:
        trace = cover(signature, attempt)
    steps = [step for plan in trace.plans for step in plan.steps]
    is_whole = trace.uncovered is FALSE and not any(plan.halt or plan.kernels for plan in trace.plans)
    if not (is_whole and any(isinstance(step, Compute) and is_layer(step.name) for step in steps)):
        return ()
    return tuple(ReferenceCalls(plan, found[tuple(plan.example.values())]) for plan in trace.plans)


def _formulas(plan: Plan, signature: Signature) -> tuple[Term | None, ...]:
    dtypes = {tensor.name: tensor.dtype for tensor in (*signature.tensors, *plan.buffers)}

    def as_spec(marked: Term) -> Term:
        marked = rewriting.settled(marked)
        return computed_as(rewriting.as_torch(marked), rewriting.plain(marked))

    def formula(step: Compute) -> Term | None:
        again = formulas.derived(step, dtypes, as_spec) if step.formula is not None else step
        return again.formula if again.sources == step.sources else None

    return tuple(formula(step) for step in plan.steps if isinstance(step, Compute))


def by_calls(
    function: Callable[..., Any], signature: Signature, name: str, device: str = DEFAULT_DEVICE
) -> Spec | None:
    """For a reference that has no formula as a whole: a Spec that has only its calls."""
    programs = programs_of(function, signature, device)
    steps = [step for program in programs for step in program.plan.steps if isinstance(step, Compute)]
    written = {step.target.buffer for step in steps} & {tensor.name for tensor in signature.tensors}
    signature = replace(signature, mutable=signature.mutable | written)
    return Spec(name, signature, (), programs=programs) if programs else None
