"""One concrete run at ordinary sizes, for a proof that is slow or has failed. It needs nothing from the prover."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import inf, prod
from typing import TypeVar

from formalera.domains import proof_log
from formalera.domains.core.budget import OutOfWork, WorkPhase, after_steps, in_phase
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Loop, Primitive, While, ops_in, statements
from formalera.domains.terms.cases import tensors_read
from formalera.domains.terms.evaluate import NotEvaluable
from formalera.engine.checks.outputs import never_written, undefined, wrong_value
from formalera.engine.checks.symptoms import Element, IgnoredInput, WrongValue
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import Obligation
from formalera.engine.ir.plan import Compute, View
from formalera.engine.ir.spec import SpecOutput
from formalera.engine.ir.verdict import Recipe
from formalera.engine.refute.floats.unaimed import evident_loss
from formalera.engine.refute.replay import PATTERNS, Inconclusive, Pattern
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.patterns import MASKED_PATTERNS, cheaper
from formalera.engine.refute.replay.records import TooCostly
from formalera.engine.refute.witnesses import search_hints
from formalera.engine.refute.witnesses.calibration import balanced, centred
from formalera.engine.refute.witnesses.calls import ConcreteCall
from formalera.engine.refute.witnesses.confirm import confirm
from formalera.engine.refute.witnesses.search import Evidence, SearchTask
from formalera.engine.refute.witnesses.search_hints import Point

T = TypeVar("T")
Found = tuple[SearchTask, Evidence]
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
        self._found: dict[Analysis, Found] = {}

    @property
    def has_found(self) -> bool:
        return bool(self._found)

    def _patience(self, analysis: Analysis) -> int:
        """The steps that a proof gets first. An `eager` run comes sooner, where it may be short."""
        least = (prod(analysis.facts.box.bounds(size).lo for size in t.sizes) for t in analysis.signature.tensors)
        is_cheap = self._eager and (max(least, default=0) <= _FEW_ELEMENTS or _is_straight(analysis))
        return LIMITS.steps_before_cheap_replay if is_cheap else LIMITS.steps_before_replay

    def _float_patience(self, analysis: Analysis) -> int:
        """After a cut, the replay is short too."""
        return LIMITS.steps_before_float_replay // (3 if self._eager and analysis.plan.given else 1)

    def comes_first(self, analysis: Analysis) -> bool:
        """Whether a search has nothing over it: there are no sizes to shrink, and any one fault will do.

        What a cut leaves is not searched at all.
        """
        return self._eager and not (analysis.signature.sizes or analysis.plan.given)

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
        return _pausing(analysis, proof, self._float_patience(analysis), pauses)

    def run(self, analysis: Analysis) -> Found | None:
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

    def run_both(self, analysis: Analysis) -> Found | None:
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


def _tried(analysis: Analysis, view: View, output: SpecOutput) -> Found | None:
    """Raises TooCostly if even the cheapest inputs are."""
    if (point := _ordinary_point(analysis, view, output)) is None:
        return None
    element, last = Element(output.name, view, output.indices), analysis.last_write(view.buffer)
    scaled = balanced(output.evaluated, analysis.signature, point)
    return _ignored_input(analysis, element, output, point, scaled) or _replayed(
        analysis, wrong_value(element, output.evaluated, last, analysis.facts.condition), point, scaled
    )


def _ordinary_point(analysis: Analysis, view: View, output: SpecOutput) -> Point | None:
    floor = search_hints.wanted(output.formula, output.sizes, analysis.signature.sizes, _ROWS)
    point = search_hints.ordinary_point(analysis, analysis.facts, floor, _TRIPS)
    if point is None or numbers(view.sizes, point) != numbers(output.sizes, point):
        return None
    if analysis.signature.sizes:
        return point
    # A large output is only sampled, and a grid that is too small misses its end.
    ends = [*numbers(view.sizes, point)]
    ends[-1:] = [end - _ROWS + 1 for end in ends[-1:]]
    return {**point, **{index: max(end - 1, 0) for index, end in zip(output.indices, ends, strict=True)}}


def _ignored_input(
    analysis: Analysis, element: Element, output: SpecOutput, point: Point, scaled: Pattern | None
) -> Found | None:
    """At large sizes this spares the replay, since only the spec has to be evaluated."""
    tensors = analysis.signature.tensors
    shapes, wanted = [numbers(tensor.sizes, point) for tensor in tensors], tensors_read(output.evaluated)
    unread = [t.name for t in tensors if t.dtype.is_float and t.name in wanted - _inputs_read(analysis)]
    if not unread or analysis.signature.sizes or max(map(prod, shapes)) <= _FEW_ELEMENTS:
        return None
    place = analysis.last_write(element.view.buffer)
    wrong = wrong_value(element, output.evaluated, place, analysis.facts.condition)
    for name, pattern in product(unread, cheaper(tensors, shapes, scaled) or [scaled or PATTERNS[0]]):
        task = SearchTask(replace(wrong, symptom=IgnoredInput(name, element, output.evaluated)), analysis)
        if evidence := task.attempt(point, pattern):
            return task, evidence
    return None


def _inputs_read(analysis: Analysis) -> set[str]:
    """It errs on the side of too many. A value that is not modelled may be a copy that a constructor made of one."""
    plan = analysis.plan
    calls = [step for step in plan.steps if isinstance(step, Compute)]
    is_whole = not (analysis.stopped or plan.observed) and len(analysis.accesses) == len(plan.steps)
    if not is_whole or any(step.formula is None for step in calls):
        return {tensor.name for tensor in analysis.signature.tensors}
    sources = (view for step in calls for view in step.sources)
    accessed = {access.buffer for accesses in analysis.accesses for access in accesses}
    return accessed | {view.buffer for view in (*sources, *plan.outputs)} | analysis.signature.mutable


def _replayed(analysis: Analysis, wrong: Obligation, point: Point, scaled: Pattern | None) -> Found | None:
    """On each kind of input in turn. Cheaper ones follow if the first shows nothing for its cost."""
    assert isinstance(wrong.symptom, WrongValue)
    element, tensors, first = wrong.symptom.element, analysis.signature.tensors, scaled or PATTERNS[0]
    # A comparison of values passes over the elements that have none.
    missing = [kind(element, wrong.location, wrong.condition) for kind in (never_written, undefined)]
    masked = MASKED_PATTERNS if any(tensor.infinities for tensor in tensors) else ()
    pending, found, error = [first, *masked, *search_hints.past_masks(analysis)], None, None
    while pending:
        call = ConcreteCall(analysis, point, pattern := pending.pop(0), effort=LIMITS.smoke_work)
        call = call.redrawn(centred(element, wrong.symptom.formula, call)) if scaled and pattern.recipes else call
        found, error = _shown(call, wrong, missing if pattern is first else ())
        if error and pattern is first:
            pending += cheaper(tensors, [numbers(tensor.sizes, point) for tensor in tensors], scaled)
        if call.settle() > LIMITS.smoke_work or found:  # Other values would cost as much.
            break
    if isinstance(error, TooCostly) and not pending:
        raise error
    return found and _repeatable(found, scaled)


def _repeatable(found: Found, scaled: Pattern | None) -> Found:
    """The same fault where a huge tensor repeats a few rows, if it shows there. A repro script can hold those."""
    task, evidence = found
    call, tensors = evidence.call, task.analysis.signature.tensors
    if not isinstance(task.obligation.symptom, WrongValue) or call.inputs.repeated or call.pattern in MASKED_PATTERNS:
        return found
    recipes = tuple(Recipe() if tensor.dtype.is_float else None for tensor in tensors)
    plain = call.pattern if scaled else replace(PATTERNS[0], recipes=recipes)
    for pattern in cheaper(tensors, [numbers(tensor.sizes, call.point) for tensor in tensors], plain):
        other = ConcreteCall(task.analysis, call.point, pattern, effort=LIMITS.smoke_work)
        again, _ = _shown(other, task.obligation, ())
        other.settle()
        if again:
            return again
    return found


def _shown(
    call: ConcreteCall, wrong: Obligation, others: Sequence[Obligation]
) -> tuple[Found | None, Exception | None]:
    """The first fault that the call shows, and why its values could not be compared, if they could not."""
    failure: Exception | None = None
    for obligation in (wrong, *others) if call.is_legal else ():
        try:
            seen = confirm(obligation, call)
        except (Inconclusive, NotEvaluable) as error:
            failure = error if obligation is wrong else failure
            if isinstance(error, TooCostly) and call.longest:
                break
            continue
        if seen and (obligation is not wrong or not seen.gap < _GROSS):
            task = SearchTask(replace(obligation, about_values=True, indices=wrong.indices), call.analysis)
            return (task, Evidence(call, seen, False, call.longest)), None
    return None, failure
