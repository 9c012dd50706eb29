"""What a function owes its caller: that it returns, uses a kernel, and leaves the right tensors."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from formalera.domains.core.dtypes import BF16, F16
from formalera.domains.core.primitives import Location
from formalera.domains.terms import TRUE, ZERO, Term, all_of, equal, var
from formalera.engine.checks.outputs import OutputElement
from formalera.engine.checks.safety import check_bounds
from formalera.engine.checks.symptoms import AtSizes
from formalera.engine.checks.work import complaints
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.events import Site
from formalera.engine.interpret.torch_steps import whole_view
from formalera.engine.ir.obligations import Obligation, unless_impossible
from formalera.engine.ir.plan import Observation, View
from formalera.engine.ir.verdict import Code

NO_ALIASING = "the inputs do not alias one another"


def broken_call(analysis: Analysis) -> list[Obligation] | None:
    """A fault that running the host code has already shown. Unless this is None, there are no outputs to check."""
    plan, spec = analysis.plan, analysis.spec

    def broken(code: Code, message: str, location: Location | None, where: Term = TRUE) -> list[Obligation]:
        return [*unless_impossible(analysis.facts, where, code, message, location, AtSizes(where, message))]

    if halt := plan.halt:
        return broken(halt.code, halt.message, halt.location, all_of(equal(var(k), n) for k, n in plan.example.items()))
    if spec and len(plan.outputs) != len(spec.outputs):
        return broken(Code.WRONG_OUTPUT_TYPE, f"returns {len(plan.outputs)} tensors, not {len(spec.outputs)}", None)
    return None if analysis.past_faults else [*islice(_work_of_torch(analysis), 1)] or None


def _work_of_torch(analysis: Analysis) -> Iterator[Obligation]:
    spec, code = analysis.spec, Code.TORCH_DOES_THE_WORK
    found = complaints(analysis, spec) if spec and not analysis.plan.circumstances.may_fall_back else ()
    for message, at, notes in found:
        for obligation in unless_impossible(analysis.facts, TRUE, code, message, at, AtSizes(TRUE, message)):
            yield replace(obligation, notes=notes)


def check_work(analysis: Analysis) -> Iterable[Obligation]:
    """Past faults, every complaint counts, and the outputs are checked too. Otherwise the first ends the checks."""
    return _work_of_torch(analysis) if analysis.past_faults else ()


def check_outputs(analysis: Analysis) -> Iterator[Obligation | str]:
    """Everything that the function returns and updates."""
    plan, facts, memory = analysis.plan, analysis.facts, analysis.memory
    suspected, choices = set[str](), dict[object, object]()
    for position, (name, view, wanted) in enumerate(analysis.outputs()):
        suspect = analysis.last_write(view.buffer)
        returned = whole_view(facts, memory, view, Site(None, suspect or Location("", 0)))
        yield from check_bounds(facts, len(plan.steps), returned, memory.buffers[view.buffer])
        output = OutputElement(facts, memory, view, name, suspect)
        if wanted and wanted.dtype.is_float and output.dtype in (F16, BF16) and plan.circumstances.may_narrow:
            wanted = replace(wanted, dtype=output.dtype)
        if wanted and analysis.past_faults:  # The values may be wrong beside the dtype.
            yield from output.check_type(wanted)
            wanted = replace(wanted, dtype=output.dtype)
        mistyped = list(output.check_type(wanted)) if wanted else []
        # A spec may divide by zero too, so with one that is left to the comparison.
        unfit = mistyped or list(output.check_defined(divisions=not analysis.spec))
        suspected.update([view.buffer] if unfit else [])
        yield from unfit
        if analysis.spec and wanted and not mistyped:
            results = output.check_value(wanted, analysis.spec.claim, choices)
            yield from results if position < len(plan.outputs) else (_of_update(result, name) for result in results)
    yield from _check_observed(analysis, suspected)


def _of_update(result: Obligation | str, name: str) -> Obligation | str:
    note = f"the reference updates {name} in place, so what {name} holds after the call is part of the result"
    return result if isinstance(result, str) else replace(result, notes=(*result.notes, note))


def _check_observed(analysis: Analysis, spared: Container[str]) -> Iterator[Obligation]:
    """Values that leave in a changed input, or to the host on the way. `spared` buffers are suspect as outputs."""
    plan, memory, end = analysis.plan, analysis.memory, len(analysis.stages)
    mutable = analysis.signature.mutable - plan.given
    changed = (t for t in analysis.signature.tensors if t.name in mutable and t.name in memory.layers)
    left = [Observation(t.name, View(t.name, ZERO, t.sizes, t.strides), end) for t in changed]
    for seen in (*plan.observed, *left):
        buffer, then = seen.view.buffer, memory.before(seen.steps)
        is_final = len(then.layers.get(buffer, ())) == len(memory.layers.get(buffer, ()))
        if not (is_final and (seen.view in plan.outputs or buffer in spared)):
            output = OutputElement(analysis.facts, then, seen.view, seen.name, analysis.last_write(buffer, seen.steps))
            for obligation in output.check_defined(divisions=not analysis.spec):
                yield replace(obligation, steps=seen.steps)


def check_aliasing(analysis: Analysis) -> Iterator[str]:
    inputs = analysis.memory.inputs
    if len(inputs) > 1 and not inputs.isdisjoint(analysis.memory.layers):
        yield NO_ALIASING
