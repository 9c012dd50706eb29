"""The tensors that a module holds: it starts with the problem's, and keeps no state of its own in others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from formalera.domains.normal.equality.comparison import Comparison
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, ZERO, Term, TermOp, reals, within_box
from formalera.domains.terms.core import rewritten, subterms
from formalera.engine.checks.observed import last_write
from formalera.engine.checks.outputs import OutputElement
from formalera.engine.checks.suspicion import Suspicion, Undecided
from formalera.engine.ir.plan import Compute, View
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.engine.ir.verdict import Code
from formalera.engine.prove.analysis import Analysis, analyses
from formalera.engine.refute.witnesses import confirm
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import Element, first_of

_WAYS_OUT = (
    "make it as Model does, with the same random draws in the same order, "
    "or give --copy-weights (`copy_weights` in a task) if the harness copies it"
)


def _ignores(facts: Facts, output: SpecOutput, name: str) -> bool:
    """Proved so: it is the same if the input has other values."""

    def renamed(read: Term) -> Term:
        return reals.read(f"{name}'" if read.data == name else read.data, read.args, read.sort)

    if all(read.data != name for read in subterms(output.formula, TermOp.READ)):
        return True
    inside = facts.assume(within_box(output.indices, output.sizes))
    return not Comparison(inside, rewritten(output.formula, TermOp.READ, renamed), output.formula).open_cases()


def check_starts(analysis: Analysis, spec: Spec) -> Iterator[Suspicion]:
    """A weight that no result depends on may start anywhere."""
    for start in analysis.plan.starts:
        if not all(_ignores(analysis.facts, y, start.name) for y in (*spec.outputs, *spec.updates)):
            message, at = f"{start.name} does not start with Model's values: {_WAYS_OUT}", start.location
            reason = f"{start.name} was neither proved to start with Model's values nor seen to differ: {_WAYS_OUT}"
            witness = partial(confirm.observed, TRUE, start.shows, ()) if start.shows else lambda scene: None
            where = analysis.facts.condition
            yield Suspicion(Code.WRONG_INITIAL_WEIGHTS, message, at, where, witness, Undecided(reason, at))


def _second_call(elements: Sequence[Element], fills: Sequence[int], scene: ConcreteCall) -> SeenFault | None:
    """Runs the steps again, on what they left in the module's own tensors, and compares with running them once."""
    setting = scene.setting
    again = [number for number in range(len(setting.stages)) if number not in fills]
    stages, accesses = [setting.stages[n] for n in again], [setting.accesses[n] for n in again]
    twice = replace(setting, stages=(*setting.stages, *stages), accesses=(*setting.accesses, *accesses))
    for element in elements:
        mesh = element.sample(scene)
        a, b = (s.replay().read(element.view, mesh) for s in (scene, replace(scene, setting=twice, _writers={})))
        proper = ~(a.undefined | a.unmodelled | b.undefined | b.unmodelled)
        if (at := first_of(proper & ~np.isclose(a.values, b.values, rtol=1e-6, atol=0, equal_nan=True))) is not None:
            return SeenFault(
                f"{element.label(mesh, at)}: {a.values[at]:.6g} from one call, {b.values[at]:.6g} from the next"
            )
    return None


def _is_restored(analysis: Analysis, name: str, fill: int) -> bool:
    tensor = analysis.memory.buffers[name]
    view = View(name, ZERO, tensor.sizes, tensor.strides)
    first, last = (
        OutputElement(analysis.facts, m, view, name, None) for m in (analysis.memory.before(fill + 1), analysis.memory)
    )
    return TermOp.UNKNOWN not in last.value.ops and not Comparison(last.facts, last.value, first.value).open_cases()


def check_kept(analysis: Analysis, spec: Spec, is_proved: Callable[[Analysis], bool]) -> Iterator[Suspicion]:
    """The Plan is the first call. It stands for the later ones if each kept buffer ends as it began, or is scratch."""
    plan, memory = analysis.plan, analysis.memory
    steps = reversed(list(enumerate(plan.steps)))
    fills = {s.target.buffer: n for n, s in steps if isinstance(s, Compute) and s.target.buffer in plan.kept}
    changed = [b for b, n in fills.items() if len(memory.layers.get(b, ())) > 1 and not _is_restored(analysis, b, n)]
    if not changed:
        return
    unfilled = tuple(step for n, step in enumerate(plan.steps) if n not in map(fills.get, changed))
    later = replace(
        plan, region=analysis.facts.condition, steps=unfilled, kept=plan.kept.difference(changed), starts=()
    )
    if all(map(is_proved, analyses(later, analysis.signature, analysis.compiler, analysis.registry))):
        return
    message = "keeps state: a call reads what the one before it wrote to a tensor of the module"
    at = last_write(analysis, changed[0])
    # A call that also changes its inputs may rightly give something else the next time.
    is_pure = memory.inputs.isdisjoint(memory.layers)
    elements = [Element(y.name, view, y.indices) for view, y in spec.results(plan) if is_pure]
    doubt = Undecided(f"could neither rule out nor reproduce: {message}", at)
    yield Suspicion(
        Code.KEEPS_STATE,
        message,
        at,
        analysis.facts.condition,
        partial(_second_call, elements, [*fills.values()]),
        doubt,
    )
