"""What a function owes its caller besides values: that it returns, returns the right things, and uses a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from formalera.domains.core.dtypes import BF16, F16
from formalera.domains.core.primitives import Location
from formalera.domains.terms import TRUE, Term, all_of, equal, var
from formalera.engine.checks.observed import check_observed, last_write
from formalera.engine.checks.outputs import OutputElement
from formalera.engine.checks.safety import check_bounds
from formalera.engine.checks.suspicion import Suspicion, unless_impossible
from formalera.engine.checks.weights import check_kept, check_starts
from formalera.engine.checks.work import complaints
from formalera.engine.interpret.events import Site
from formalera.engine.interpret.torch_steps import whole_view
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.verdict import Code
from formalera.engine.prove.analysis import Analysis
from formalera.engine.refute.witnesses import confirm


def broken(
    analysis: Analysis, code: Code, message: str, location: Location | None, where: Term = TRUE
) -> Iterator[Suspicion]:
    """A fault that running the host code has already shown."""
    witness = partial(confirm.observed, where, message, ())
    return unless_impossible(analysis.facts, where, code, message, location, witness)


def _code_of(halt: str) -> Code:
    starts = {"keeps state": Code.KEEPS_STATE, "returns ": Code.WRONG_OUTPUT_TYPE}
    return next((code for start, code in starts.items() if halt.startswith(start)), Code.RAISES)


def _of_update(note: Suspicion | str, name: str) -> Suspicion | str:
    remark = f"the reference updates {name} in place, so what {name} holds after the call is part of the result"
    return note if isinstance(note, str) else replace(note, notes=(*note.notes, remark))


def check_results(analysis: Analysis, spec: Spec | None) -> Iterator[Suspicion | str]:
    """Everything about what the function returns and updates, in an analysis that reached the end of its Plan."""
    plan, facts, memory = analysis.plan, analysis.facts, analysis.memory
    if plan.halt:
        example = all_of(equal(var(name), value) for name, value in plan.example.items())
        yield from broken(analysis, _code_of(plan.halt.message), plan.halt.message, plan.halt.location, example)
        return
    if spec and len(plan.outputs) != len(spec.outputs):
        yield from broken(
            analysis, Code.WRONG_OUTPUT_TYPE, f"returns {len(plan.outputs)} tensors, not {len(spec.outputs)}", None
        )
        return
    for message, location in complaints(analysis, spec) if spec and not plan.circumstances.may_fall_back else ():
        yield from broken(analysis, Code.TORCH_DOES_THE_WORK, message, location)
        return
    suspected: set[str] = set()
    for position, (view, wanted) in enumerate(spec.results(plan) if spec else ((view, None) for view in plan.outputs)):
        name = wanted.name if wanted else "output" if len(plan.outputs) == 1 else f"output{position}"
        suspect = last_write(analysis, view.buffer)
        returned = whole_view(facts, memory, view, Site(None, suspect or Location("", 0)))
        yield from check_bounds(facts, len(plan.steps), returned, memory.buffers[view.buffer])
        result = OutputElement(facts, memory, view, name, suspect)
        if wanted and wanted.dtype.is_float and result.dtype in (F16, BF16) and plan.circumstances.may_narrow:
            wanted = replace(wanted, dtype=result.dtype)
        mistyped = list(result.check_type(wanted)) if wanted else []
        # A spec may divide by zero too, so with one that is left to the comparison.
        unfit = mistyped or list(result.check_defined(divisions=not spec))
        suspected.update([view.buffer] if unfit else [])
        yield from unfit
        if wanted and not mistyped:
            notes = result.check_value(wanted)
            yield from notes if position < len(plan.outputs) else (_of_update(note, name) for note in notes)
    yield from check_observed(analysis, suspected, divisions=not spec)
    if spec:
        yield from check_starts(analysis, spec)
        yield from check_kept(analysis, spec, partial(_is_proved, spec))


def _is_proved(spec: Spec, analysis: Analysis) -> bool:
    if analysis.stopped or analysis.suspicions:
        return False
    return not any(isinstance(note, Suspicion) for note in check_results(analysis, spec))
