"""The tensors that a module holds: it starts with the problem's, and keeps no state of its own in others."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from formalera.domains.normal.equality.comparison import Comparison
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Term, TermOp, reals, within_box
from formalera.domains.terms.core import rewritten, subterms
from formalera.engine.checks.outputs import OutputElement
from formalera.engine.checks.symptoms import ChangedBySecondCall, Element, StartMatters
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import Obligation, Undecided
from formalera.engine.ir.plan import Compute, View
from formalera.engine.ir.spec import SpecOutput
from formalera.engine.ir.verdict import Code

_AS_MODEL = "make it as Model does, with the same random draws in the same order"
_OR_COPY = "or give --copy-weights (`copy_weights` in a task) if the harness copies it"


def _ignores(facts: Facts, output: SpecOutput, name: str) -> bool:
    """Proved so: it is the same if the input has other values."""

    def renamed(read: Term) -> Term:
        return reals.read(f"{name}'" if read.data == name else read.data, read.args, read.sort)

    if all(read.data != name for read in subterms(output.formula, TermOp.READ)):
        return True
    inside = facts.assume(within_box(output.indices, output.sizes))
    return not Comparison(inside, rewritten(output.formula, TermOp.READ, renamed), output.formula).open_cases()


def check_starts(analysis: Analysis) -> Iterator[Obligation]:
    """A weight that no result depends on may start anywhere."""
    results = (*analysis.spec.outputs, *analysis.spec.updates) if analysis.spec else ()
    for start in analysis.plan.starts:
        if not all(_ignores(analysis.facts, y, start.name) for y in results):
            advice = f"{_AS_MODEL}, " + (f"since {start.uncopied} and so is not copied" if start.uncopied else _OR_COPY)
            message, at = f"{start.name} does not start with Model's values: {advice}", start.location
            unseen = f"{start.name} does not start with Model's values, but no output was seen to depend on it"
            unproved = f"{start.name} was neither proved to start with Model's values nor seen to differ"
            reason = f"{unseen if start.shows else unproved}: {advice}"
            where, symptom = analysis.facts.condition, StartMatters(start) if start.shows else None
            yield Obligation(
                Code.WRONG_INITIAL_WEIGHTS, message, at, where, symptom, Undecided(reason, at), subject=start.name
            )


def _is_restored(analysis: Analysis, name: str, fill: int) -> bool:
    tensor = analysis.memory.buffers[name]
    view = View(name, ZERO, tensor.sizes, tensor.strides)
    first, last = (
        OutputElement(analysis.facts, m, view, name, None) for m in (analysis.memory.before(fill + 1), analysis.memory)
    )
    return TermOp.UNKNOWN not in last.value.ops and not Comparison(last.facts, last.value, first.value).open_cases()


def check_kept(analysis: Analysis) -> Iterator[Obligation]:
    """The Plan is the first call. It stands for the later ones if each kept buffer ends as it began, or is scratch."""
    plan, memory = analysis.plan, analysis.memory
    if not analysis.spec:
        return
    steps = reversed(list(enumerate(plan.steps)))
    fills = {s.target.buffer: n for n, s in steps if isinstance(s, Compute) and s.target.buffer in plan.kept}
    changed = [b for b, n in fills.items() if len(memory.layers.get(b, ())) > 1 and not _is_restored(analysis, b, n)]
    if not changed:
        return
    unfilled = tuple(step for n, step in enumerate(plan.steps) if n not in map(fills.get, changed))
    later = replace(
        plan, region=analysis.facts.condition, steps=unfilled, kept=plan.kept.difference(changed), starts=()
    )
    message = "keeps state: a call reads what the one before it wrote to a tensor of the module"
    # A call that also changes its inputs may rightly give something else the next time.
    is_pure = memory.inputs.isdisjoint(memory.layers)
    elements = tuple(Element(y.name, view, y.indices) for view, y in analysis.spec.results(plan) if is_pure)
    symptom = ChangedBySecondCall(elements, tuple(fills.values()), later)
    yield Obligation(Code.KEEPS_STATE, message, analysis.last_write(changed[0]), analysis.facts.condition, symptom)
