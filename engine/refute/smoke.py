"""One concrete run at ordinary sizes, for a proof that is slow or has failed. It needs nothing from the prover."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from math import inf, prod
from typing import TypeVar

from formalera.domains import proof_log
from formalera.domains.core.budget import OutOfWork, WorkPhase, after_steps, in_phase
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Loop, Primitive, While, ops_in, statements
from formalera.domains.terms.evaluate import NotEvaluable
from formalera.engine.checks.outputs import never_written, undefined, wrong_value
from formalera.engine.checks.symptoms import Element
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.plan import View
from formalera.engine.ir.spec import SpecOutput
from formalera.engine.refute.floats.unaimed import evident_loss
from formalera.engine.refute.replay import PATTERNS, Inconclusive
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.patterns import MASKED_PATTERNS, cheaper
from formalera.engine.refute.replay.records import TooCostly
from formalera.engine.refute.witnesses import search_hints
from formalera.engine.refute.witnesses.calibration import balanced, centred
from formalera.engine.refute.witnesses.calls import ConcreteCall
from formalera.engine.refute.witnesses.confirm import confirm
from formalera.engine.refute.witnesses.search import Evidence, SearchTask

T = TypeVar("T")
_GROSS = 1e-4  # A smaller gap may be a literal that the prover would read as a constant.
_ROWS, _TRIPS = 4, 3
_FEW_ELEMENTS = 1 << 14


class _Refuted(BaseException):
    """Ends a proof that is bound to fail."""


class SmokeRun:
    def __init__(self, *, eager: bool = False) -> None:
        self._eager = eager
        self._cleared: set[Hashable] = set()  # The code that it found right, whatever the tile sizes.
        self._stable: set[Hashable] = set()  # The same, in floats.
        self._found: dict[Analysis, tuple[SearchTask, Evidence]] = {}

    @property
    def has_found(self) -> bool:
        return bool(self._found)

    def _patience(self, analysis: Analysis) -> int:
        """The steps that a proof gets first. An `eager` run comes sooner, where it may be short."""
        least = (prod(analysis.facts.box.bounds(size).lo for size in t.sizes) for t in analysis.signature.tensors)
        is_cheap = self._eager and (max(least, default=0) <= _FEW_ELEMENTS or _is_straight(analysis))
        return LIMITS.steps_before_cheap_replay if is_cheap else LIMITS.steps_before_replay

    def comes_first(self, analysis: Analysis) -> bool:
        """Whether a search has nothing over it: there are no sizes to shrink, and any one fault will do."""
        return self._eager and not analysis.signature.sizes

    def applies_to(self, analysis: Analysis) -> bool:
        plan, spec = analysis.plan, analysis.spec
        if not (spec and analysis.reachable) or plan.halt or len(plan.outputs) != len(spec.outputs):
            return False
        return not (self._cleared and _lines(analysis) in self._cleared)

    def beside(self, analysis: Analysis, proof: Callable[[], T]) -> T | None:
        """What the proof gives. If it is slow, it waits for a run, and is given up if that shows a fault."""
        pauses = [(self.run, LIMITS.steps_before_float_replay), (self._run_in_floats, inf)]
        return _pausing(analysis, proof, self._patience(analysis), pauses)

    def beside_floats(self, analysis: Analysis, proof: Callable[[], T]) -> T | None:
        """The same for a proof in floats."""
        pauses = [(self._run_in_floats, inf)]
        return _pausing(analysis, proof, LIMITS.steps_before_float_replay, pauses)

    def run(self, analysis: Analysis) -> tuple[SearchTask, Evidence] | None:
        if analysis not in self._found and self.applies_to(analysis):
            attempts = (_tried(analysis, view, wanted) for _, view, wanted in analysis.outputs() if wanted)
            try:
                with suppress(OutOfWork), in_phase(WorkPhase.SEARCH), proof_log.paused():
                    if found := next(filter(None, attempts), None):
                        self._found[analysis] = found
            except TooCostly:  # One in floats would be so too.
                self._stable.add(_lines(analysis))
            if analysis not in self._found:
                self._cleared.add(_lines(analysis))
        return self._found.get(analysis)

    def run_both(self, analysis: Analysis) -> tuple[SearchTask, Evidence] | None:
        """Over the reals, and then in floats."""
        return self.run(analysis) or (self._found[analysis] if self._run_in_floats(analysis) else None)

    def _run_in_floats(self, analysis: Analysis) -> bool:
        if (lines := _lines(analysis)) not in self._stable:
            self._stable.add(lines)
            with suppress(OutOfWork), in_phase(WorkPhase.SEARCH), proof_log.paused():
                if found := evident_loss(analysis):
                    self._found[analysis] = found
                    self._stable.remove(lines)
        return analysis in self._found


def _is_straight(analysis: Analysis) -> bool:
    """Whether one program with no loop gives an element, however large the tensors are."""
    if len(analysis.stages) != 1 or (program := analysis.stages[0].program) is None:
        return False
    return not (ops_in(program, Primitive.ATOMIC) or any(isinstance(s, Loop | While) for s in statements(program)))


def _pausing(
    analysis: Analysis, proof: Callable[[], T], steps: int, pauses: Iterable[tuple[Callable[[Analysis], object], float]]
) -> T | None:
    """The first pause comes after so many steps. Each has a run, and the steps to the next."""
    pending = iter(pauses)

    def interrupt() -> float:
        run, steps_to_next = next(pending)
        if run(analysis):
            raise _Refuted
        return steps_to_next

    with suppress(_Refuted), after_steps(steps, interrupt):
        return proof()
    return None


def _lines(analysis: Analysis) -> Hashable:
    return frozenset(op.location for op in analysis.operations())


def _tried(analysis: Analysis, view: View, output: SpecOutput) -> tuple[SearchTask, Evidence] | None:
    """Raises TooCostly if even the cheapest inputs are."""
    floor = search_hints.wanted(output.formula, output.sizes, analysis.signature.sizes, _ROWS)
    point = search_hints.ordinary_point(analysis, analysis.facts, floor, _TRIPS)
    if point is None or numbers(view.sizes, point) != numbers(output.sizes, point):
        return None
    element, last = Element(output.name, view, output.indices), analysis.last_write(view.buffer)
    where = analysis.facts.condition
    if not analysis.signature.sizes:  # A large output is only sampled, and a grid that is too small misses its end.
        ends = [*numbers(view.sizes, point)]
        ends[-1:] = [end - _ROWS + 1 for end in ends[-1:]]
        point = {**point, **{index: max(end - 1, 0) for index, end in zip(output.indices, ends, strict=True)}}
    wrong = wrong_value(element, output.evaluated, last, where)
    # A comparison of values passes over the elements that have none.
    tensors, scaled = analysis.signature.tensors, balanced(output.evaluated, analysis.signature, point)
    first = scaled or PATTERNS[0]
    trials = {first: [wrong, never_written(element, last, where), undefined(element, last, where)]}
    if any(tensor.infinities for tensor in analysis.signature.tensors):
        trials |= {pattern: [wrong] for pattern in MASKED_PATTERNS}
    pending, costly = [*trials.items()], None
    while pending:
        pattern, obligations = pending.pop(0)
        call, found = ConcreteCall(analysis, point, pattern, effort=LIMITS.smoke_work), None
        call = call.redrawn(centred(element, output.evaluated, call)) if scaled and pattern.recipes else call
        for obligation in obligations:
            try:
                seen = confirm(obligation, call) if not found and call.is_legal else None
            except (Inconclusive, NotEvaluable) as error:
                costly = error if isinstance(error, TooCostly) else None
                if obligation is wrong and pattern is first:
                    shapes = [numbers(tensor.sizes, point) for tensor in tensors]
                    pending += [(other, [wrong]) for other in cheaper(tensors, shapes, scaled)]
                if costly and call.longest:
                    break
                continue
            costly = None if obligation is wrong else costly
            if seen and (obligation is not wrong or not seen.gap < _GROSS):
                task = SearchTask(replace(obligation, about_values=True, indices=element.indices), analysis)
                found = task, Evidence(call, seen, False, call.longest)
        if call.settle() > LIMITS.smoke_work or found:  # Other values would cost as much.
            break
    if costly and not (found or pending):
        raise costly
    return found
