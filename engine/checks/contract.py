"""What a function owes its caller besides values: that it returns, returns the right things, and uses a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from formalera.domains.primitives import Location
from formalera.domains.terms import TRUE, Term, all_of, equal, var
from formalera.engine.analysis import Analysis
from formalera.engine.checks.observed import check_observed, last_write
from formalera.engine.checks.outputs import Result
from formalera.engine.checks.safety import check_bounds
from formalera.engine.checks.suspicion import Suspicion, unless_impossible
from formalera.engine.checks.work import complaints
from formalera.engine.interpreter.events import Site
from formalera.engine.interpreter.torch_steps import whole_view
from formalera.engine.spec import Spec
from formalera.engine.witnesses import confirm


def broken(analysis: Analysis, message: str, location: Location | None, where: Term = TRUE) -> Iterator[Suspicion]:
    """A fault that running the host code has already shown."""
    witness = partial(confirm.observed, where, message, ())
    return unless_impossible(analysis.facts, where, "CONTRACT", message, location, witness)


def check_results(analysis: Analysis, spec: Spec | None) -> Iterator[Suspicion | str]:
    """Everything about what the function returns, in an analysis that reached the end of its Plan."""
    plan, facts, memory = analysis.plan, analysis.facts, analysis.memory
    if plan.halt:
        example = all_of(equal(var(name), value) for name, value in plan.example.items())
        yield from broken(analysis, plan.halt.message, plan.halt.location, example)
        return
    if spec and len(plan.outputs) != len(spec.outputs):
        yield from broken(analysis, f"returns {len(plan.outputs)} tensors, not {len(spec.outputs)}", None)
        return
    for message, location in complaints(analysis, spec) if spec else ():
        yield from broken(analysis, message, location)
        return
    suspected: set[str] = set()
    for position, view in enumerate(plan.outputs):
        name = spec.outputs[position].name if spec else "output" if len(plan.outputs) == 1 else f"output{position}"
        suspect = last_write(analysis, view.buffer)
        returned = whole_view(facts, memory, view, Site(None, suspect or Location("", 0)))
        yield from check_bounds(facts, len(plan.steps), returned, memory.buffers[view.buffer])
        result = Result(facts, memory, view, name, suspect)
        mistyped = list(result.check_type(spec.outputs[position])) if spec else []
        # A spec may divide by zero too, so with one that is left to the comparison.
        unfit = mistyped or list(result.check_defined(divisions=not spec))
        suspected.update([view.buffer] if unfit else [])
        yield from unfit
        if spec and not mistyped:
            yield from result.check_value(spec.outputs[position])
    yield from check_observed(analysis, suspected, divisions=not spec)
