"""Replays a domain's suspicion. The domain says what is wrong; the engine picks the point and runs the kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from formalera.domains.core.primitives import Primitive
from formalera.domains.terms import Term, TermOp, all_of
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.engine.checks import suspicion as engine
from formalera.engine.ir.registry import BUILT_IN_ONLY, Registry
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.verdict import Code
from formalera.engine.plugins.findings import Suspicion
from formalera.engine.plugins.subjects import Input, Output
from formalera.engine.prove.analysis import Analysis
from formalera.engine.refute.replay import PATTERNS, Inconclusive, Inputs, Pattern
from formalera.engine.refute.witnesses import search_hints
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import Element, Mesh
from formalera.engine.refute.witnesses.search import Evidence, Point, SearchTask

Overrides = Mapping[tuple[str, tuple[int, ...]], float | int]


def planted_inputs(
    signature: Signature,
    sizes: Mapping[Term, int],
    pattern: Pattern,
    overrides: Overrides,
    registry: Registry = BUILT_IN_ONLY,
) -> Inputs:
    """Here a float may also be set to NaN or an infinity. Its declared range speaks of the finite values."""
    floats = {tensor.name for tensor in signature.tensors if tensor.dtype.is_float}
    odd = {key: value for key, value in overrides.items() if key[0] in floats and not math.isfinite(value)}
    inputs = Inputs(
        signature, sizes, pattern, {key: value for key, value in overrides.items() if key not in odd}, registry
    )
    for (name, index), value in odd.items():
        inputs.tensors[name].fixed[index] = value
    return inputs


class _Scene(ConcreteCall):
    @cached_property
    def inputs(self) -> Inputs:
        return planted_inputs(self.setting.signature, self.sizes, self.pattern, self.overrides, self.setting.registry)


@dataclass(frozen=True, slots=True)
class _Trial(SearchTask):
    planted: Mapping[Input, float] = field(default_factory=dict)

    def attempt(self, point: Point, pattern: Pattern, hinted: bool = False, *, brief: bool = False) -> Evidence | None:
        if self.budget.left <= 0:
            return None
        scene, seen, self.budget.gave_up = None, None, None
        try:
            loaded = {
                t.args[0]: value for t, value in point.items() if t.op is TermOp.BOUNDED and t.args[0].op is TermOp.READ
            }
            chosen = [(read.data, read.args, value) for read, value in loaded.items()]
            overrides = {
                (name, tuple(int(evaluate(i, dict.fromkeys(i.free, 0) | {**point})) for i in indices)): value
                for name, indices, value in (*chosen, *((t.name, t.indices, v) for t, v in self.planted.items()))
            }
            scene = _Scene(self.setting, point, pattern, overrides, brief, self.budget.effort)
            legal = evaluate(self.setting.signature.domain, scene.sizes) and scene.inputs.legal
            seen = self.suspicion.confirm(scene) if legal else None
        except (Inconclusive, NotEvaluable) as reason:
            self.budget.gave_up = str(reason)
        self.budget.left -= scene.settle() if scene else 0
        return Evidence(scene, seen, bool(self.planted)) if scene and seen else None


def _expected(element: Element, formula: Term, scene: ConcreteCall, mesh: Mesh) -> float:
    """A formula does not keep which way torch's comparisons go on a NaN, so that must make no difference."""

    def on_nan(answer: bool) -> float:
        seen: dict[Term, Any] = {}

        def tap(term: Term, value: Any) -> Any:
            seen[term] = value
            for operand in term.args if term.op is TermOp.COMPARE else ():
                value = np.where(np.isnan(np.asarray(seen.get(operand, 0), float)), answer, value)
            return value

        return float(element.expected(formula, scene, mesh, tap=tap).item())

    value = on_nan(False)
    if TermOp.COMPARE in formula.ops and not np.array_equal(value, on_nan(True), equal_nan=True):
        raise Inconclusive("the spec compares a NaN")
    return value


def _shows(output: Output, wrong: Callable[[float, float | None], bool], scene: ConcreteCall) -> SeenFault | None:
    if not all(map(math.isfinite, scene.overrides.values())):
        atomics = (op for op in search_hints.operations(scene.setting) if op.primitive is Primitive.ATOMIC)
        if any(op.attribute[1] in ("max", "min") and op.operands[2].dtype.is_float for op in atomics):
            raise Inconclusive("what an atomic maximum makes of a NaN is not modelled")
    element = Element(output.name, output._view, output.indices)
    mesh, first = np.ix_(*([scene.point.get(index, 0)] for index in output.indices)), (0,) * len(output.indices)
    cells = scene.replay().read(element.view, mesh)
    if cells.undefined[first] or cells.unmodelled[first]:
        return None
    value = float(cells.values[first])
    expected = None if output.expected is None else _expected(element, output.expected, scene, mesh)
    if not wrong(value, expected):
        return None
    text = f"{element.label(mesh, first)}: kernel {value:.6g}" + ("" if expected is None else f", spec {expected:.6g}")
    return SeenFault(text, element=element.at(mesh, first))


def lead_for(said: Suspicion, analysis: Analysis) -> SearchTask:
    output, location = said.output, said.location or said.output.location
    condition = all_of([analysis.facts.condition, said.where, *(t.inside for t in (output, *said.inputs))])
    suspicion = engine.Suspicion(
        Code.PLUGIN,
        said.message,
        location,
        condition,
        partial(_shows, output, said.wrong),
        engine.Undecided(f"could neither rule out nor reproduce: {said.message}", location),
        about_values=True,
        patterns=PATTERNS[:9],
        indices=output.indices,
    )
    return _Trial(suspicion, analysis.setting, condition, analysis.label, planted=dict(said.inputs))
