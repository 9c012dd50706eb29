"""Values that leave the kernels other than as the final outputs: in a changed input, or to the host on the way."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial

from formalera.domains.core.primitives import Location
from formalera.domains.terms import ZERO
from formalera.engine.checks.outputs import OutputElement
from formalera.engine.checks.suspicion import Suspicion
from formalera.engine.interpret.events import READ
from formalera.engine.ir.plan import Observation, View
from formalera.engine.prove.analysis import Analysis
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault


def last_write(analysis: Analysis, buffer: str, steps: int | None = None) -> Location | None:
    writes = [a for accesses in analysis.accesses[:steps] for a in accesses if a.buffer == buffer and a.kind != READ]
    return writes[-1].site.location if writes else analysis.stages[-1].step.location if analysis.stages else None


def _after(steps: int, confirm: Callable[[ConcreteCall], SeenFault | None], scene: ConcreteCall) -> SeenFault | None:
    setting = replace(scene.setting, stages=scene.setting.stages[:steps], accesses=scene.setting.accesses[:steps])
    return confirm(replace(scene, setting=setting))


def check_observed(analysis: Analysis, spared: Container[str], *, divisions: bool) -> Iterator[Suspicion]:
    """`spared` are buffers whose final values are already suspect as outputs."""
    plan, memory, end = analysis.plan, analysis.memory, len(analysis.stages)
    mutable = analysis.signature.mutable - plan.given
    changed = (t for t in analysis.signature.tensors if t.name in mutable and t.name in memory.layers)
    left = [Observation(t.name, View(t.name, ZERO, t.sizes, t.strides), end) for t in changed]
    for seen in (*plan.observed, *left):
        buffer, then = seen.view.buffer, memory.before(seen.steps)
        is_final = len(then.layers.get(buffer, ())) == len(memory.layers.get(buffer, ()))
        if not (is_final and (seen.view in plan.outputs or buffer in spared)):
            result = OutputElement(analysis.facts, then, seen.view, seen.name, last_write(analysis, buffer, seen.steps))
            for suspicion in result.check_defined(divisions=divisions):
                yield replace(suspicion, confirm=partial(_after, seen.steps, suspicion.confirm))
