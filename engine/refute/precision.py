"""Where to look for a loss of precision: the sizes and the kinds of input for replays that round."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Op, Primitive
from formalera.domains.terms import TRUE
from formalera.domains.values.formats import ARITHMETIC
from formalera.engine.checks.precision import OutputPrecision, is_float
from formalera.engine.checks.symptoms import NarrowLoss
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import Obligation, Undecided
from formalera.engine.ir.plan import Compute
from formalera.engine.ir.verdict import Code
from formalera.engine.refute.replay import Pattern
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.patterns import normal
from formalera.engine.refute.witnesses import rounding, search_hints
from formalera.engine.refute.witnesses.search import Evidence, SearchBudget, SearchTask
from formalera.engine.refute.witnesses.search_hints import Point

# A narrow format is already against the spec, so any input may show what it costs.
_FOR_NARROW = (
    normal(0),
    Pattern("positive, |normal| * 1e4", "positive", 1e4),
    Pattern("positive, |normal|", "positive"),
    *map(normal, (2, 6, -6)),
    *(replace(normal(0), seed=seed) for seed in (2, 3, 4)),
)
_FAR_BELOW_ZERO = Pattern("normal - 128", "shifted", -128.0)  # For a running maximum that starts at 0.
# Every dot product of one tensor with the next is far below 0.
_OPPOSED = Pattern("positive and negative * 8, tensor by tensor", "positive", 8.0, (1.0, -1.0))
# Where every input is large, the spec may overflow too, and so set no standard.
_FIRST_IS_LARGE = Pattern("normal * 1e2 in the first tensor, and normal in the rest", "normal", 1e2, (1, *[1e-2] * 15))
_COSTLY = 4_000  # After this many, every other scale will do.
_MARGINS = (8, 1.5)  # A glaring witness if there is one. Else any output that is clearly rounded the wrong way.
_LENGTHS = (37, 1024)
_ROWS = 4  # In each, a later block may or may not hold the maximum.


def narrow_tasks(analysis: Analysis, obligation: Obligation, loss: NarrowLoss) -> list[SearchTask]:
    """They ask for less and less."""
    obligations = (replace(obligation, symptom=replace(loss, margin=margin)) for margin in _MARGINS)
    return [SearchTask(one, analysis, SearchBudget(effort=LIMITS.precision_work), _FOR_NARROW) for one in obligations]


def in_long_sums(task: SearchTask, loss: NarrowLoss) -> Evidence | None:
    """A narrow format shows best among many elements, and a narrow accumulator after many terms."""
    for terms in _LENGTHS:
        floor = search_hints.wanted(loss.output.formula, loss.output.sizes, task.sizes, _ROWS, terms)
        point = search_hints.ordinary_point(task.analysis, task.analysis.facts, floor, 1)
        if point is not None and (found := task.at(point, slice(3))):
            return found
    return None


class InstabilitySearch(NamedTuple):
    """For overflow and absorption. Nothing suggests them, and finding none proves nothing."""

    task: SearchTask
    evidence: Evidence | None
    gave_up: str | None


def instability_searches(
    outputs: Iterable[OutputPrecision],
) -> Iterator[tuple[InstabilitySearch, Iterator[SearchTask]]]:
    """One for each output and way of computing it, with tasks for the other analyses that it stands for."""
    groups: dict[Hashable, list[OutputPrecision]] = {}
    for output in (output for output in outputs if output.format.computed):
        groups.setdefault((output.output.name, _arithmetic(output.analysis)), []).append(output)
    for group in groups.values():
        nearest = min(group, key=remoteness)
        if (search := _search(nearest)).gave_up == rounding.UNDEFINED:
            search = _search(nearest, positive=True)
        yield search, map(_task, [other for other in group if other.analysis.reachable and other is not nearest])


def remoteness(output: OutputPrecision) -> tuple[float, float]:
    """How far its sizes are from ordinary ones: first below, then above."""
    spans = [(output.analysis.facts.box.bounds(size), least) for size, least in _floor(output).items()]
    return sum(max(0, least - span.hi) for span, least in spans), sum(span.lo for span, _ in spans)


def _floor(output: OutputPrecision) -> Point:
    rows = _ROWS if search_hints.loops(output.analysis) and output.analysis.exponentiates() else 1
    return search_hints.wanted(output.output.formula, output.output.sizes, output.analysis.signature.sizes, rows)


def _arithmetic(analysis: Analysis) -> frozenset[Hashable]:
    """The float operations, whatever the tile sizes. Regions and configs that have the same share one search."""
    steps = [(step.location, step.formula) for step in analysis.plan.steps if isinstance(step, Compute)]
    return frozenset((*steps, *(_signature(op) for op in analysis.operations() if is_float(op) and _rounds(op))))


def _rounds(op: Op) -> bool:
    """A size that is 1 in some region is a literal there, and a cast elsewhere: neither tells regions apart."""
    if op.primitive is Primitive.LITERAL:
        return bool(op.attribute != 1)
    return op.primitive in ARITHMETIC and op.operands[0].dtype.is_float


def _signature(op: Op) -> Hashable:
    assert op.result is not None
    return op.location, op.primitive, op.result.dtype, op.attribute if op.primitive is Primitive.LITERAL else None


def _patterns(output: OutputPrecision, positive: bool) -> Sequence[Pattern]:
    analysis, exponentiates = output.analysis, output.analysis.exponentiates()
    # The large scale takes a narrow output out of its range, and exp out of what floats resolve.
    exponents = (0, 1, 2, 3, 4) if exponentiates else (0, 2, 4) if output.output.dtype.largest < 1e10 else (0, 4)
    patterns = [replace(normal(exponent), seed=8 * exponent) for exponent in exponents]
    if positive:
        return [replace(p, shape="positive", description=f"{p.description}, made positive") for p in patterns]
    if not exponentiates:
        return patterns
    has_several = len(analysis.signature.tensors) > 1
    if not output.format.cancels and search_hints.is_softmax_like(analysis):
        patterns.append(_FAR_BELOW_ZERO)
        patterns += [Pattern(f"normal - {-2 * floor:g}", "shifted", 2.0 * floor) for floor in output.stand_ins[-2:]]
    elif has_several and analysis.maximises():
        patterns.append(_OPPOSED)
    return [*patterns, _FIRST_IS_LARGE] if has_several and not search_hints.loops(analysis) else patterns


def _task(output: OutputPrecision, positive: bool = False) -> SearchTask:
    analysis, message = output.analysis, f"{output.output.name} is far less accurate in floats than the spec"
    at, where = analysis.stages[-1].step.location, analysis.facts.condition
    obligation = Obligation(Code.UNSTABLE, message, at, where, output.loss, Undecided(message, at), about_values=True)
    obligation = replace(obligation, subject=output.output.name)
    return SearchTask(obligation, analysis, SearchBudget(effort=LIMITS.precision_work), _patterns(output, positive))


def _search(output: OutputPrecision, *, positive: bool = False) -> InstabilitySearch:
    """On each side of what the kernels ask about the sizes."""
    analysis, task, floor = output.analysis, _task(output, positive), _floor(output)
    branches = search_hints.size_branches(analysis)[: LIMITS.precision_branches]
    trips = 3 if analysis.exponentiates() else 1  # A running maximum that is out of date shows only after a few.
    points: list[Point] = []
    for side in (TRUE, *branches, *(~branch for branch in branches)):
        if any(search_hints.holds(side, point) for point in points):
            continue
        if (found := search_hints.ordinary_point(analysis, analysis.facts.assume(side), floor, trips)) is not None:
            points.append(found)
    for point in points:
        # The first row is the likeliest to be trivial, as in anything causal.
        rows = zip(output.output.indices[:-1], numbers(output.output.sizes, point), strict=False)
        at = {**point, **{index: size - 1 for index, size in rows}}
        task.budget.left = LIMITS.precision_search_work
        for pattern in task.patterns:
            if pattern.scale in (1e1, 1e3) and task.budget.left < LIMITS.precision_search_work - _COSTLY:
                continue
            if (evidence := task.attempt(at, pattern)) or task.budget.gave_up:
                return InstabilitySearch(task, evidence, task.budget.gave_up)
    return InstabilitySearch(task, None, None if points else "no sizes were found to replay")
