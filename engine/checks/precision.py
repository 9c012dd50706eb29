"""What equality over the reals cannot see: a format narrower than the spec allows, overflow and absorption.

The format domain proves that no narrow format lies on a path. For the rest, a rounded replay searches.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from formalera.domains.core.dtypes import F32, F64, DType
from formalera.domains.core.primitives import Location, Op, Primitive
from formalera.domains.terms import TRUE
from formalera.domains.values.formats import ARITHMETIC, Format, Rounding
from formalera.engine.checks.formats import Allowance, buffer_formats
from formalera.engine.checks.suspicion import Suspicion, Undecided
from formalera.engine.ir.plan import Compute, View
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.engine.ir.verdict import Code
from formalera.engine.prove.analysis import Analysis
from formalera.engine.refute.replay import Pattern
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.patterns import normal
from formalera.engine.refute.witnesses import blame, rounding, search_hints
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import Element
from formalera.engine.refute.witnesses.search import Evidence, SearchBudget, SearchTask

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
_EFFORT, _SEARCH = 60_000, 1_000_000  # Operations, for one replay and for all at one point.
_COSTLY = 4_000  # After this many, every other scale will do.
_MARGINS = (8, 1.5)  # A glaring witness if there is one. Else any output that is clearly rounded the wrong way.
_LENGTHS = (37, 1024)
_ROWS = 4  # In each, a later block may or may not hold the maximum.
_MOST_BRANCHES = 4


class Search(NamedTuple):
    review: OutputPrecision
    lead: SearchTask
    evidence: Evidence | None
    gave_up: str | None


@dataclass(frozen=True)
class OutputPrecision:
    """One output of one analysis."""

    analysis: Analysis
    view: View
    output: SpecOutput
    format: Format
    allowance: Allowance
    real: bool  # Whether every input of its sizes runs it. Else the host chose it by a tensor's values.

    @cached_property
    def yardstick(self) -> rounding.ErrorBaseline:
        found, allowance = self.format.roundings, self.allowance
        spared = {r.site for r in found if allowance.excuses(r) or (r.role == "accumulator" and allowance.permits(r))}
        spared -= {r.site for r in found if not allowance.permits(r)}
        element = Element(self.output.name, self.view, self.output.indices)
        return rounding.ErrorBaseline(element, self.output.evaluated, self.output.dtype, frozenset(spared))

    @cached_property
    def arithmetic(self) -> frozenset[Hashable]:
        """The float operations, whatever the tile sizes. Regions and configs that have the same share one search."""
        ops = [op for op in search_hints.operations(self.analysis.setting) if _is_float(op)]
        steps = [(step.location, step.formula) for step in self.analysis.plan.steps if isinstance(step, Compute)]
        return frozenset((*steps, *(_signature(op) for op in ops if _rounds(op))))

    @cached_property
    def exponentiates(self) -> bool:
        return search_hints.exponentiates(self.analysis.setting)

    @cached_property
    def stand_ins(self) -> list[float]:
        """Finite numbers that a maximum under an exponential may start at, or be padded with, in place of -inf."""
        ops = list(search_hints.operations(self.analysis.setting))
        has_maximum = any(op.primitive is Primitive.FOLD and op.attribute[0] == "max" for op in ops)
        literals = {op.attribute for op in ops if op.primitive is Primitive.LITERAL and _is_float(op)}
        return sorted(c for c in literals if -math.inf < c <= -64) if has_maximum and self.exponentiates else []

    def warnings(self) -> Iterator[str]:
        for floor in self.stand_ins:
            yield f"{floor:g} stands in for -inf, so each row needs a value above it"
        for r in _in_order(self.format.roundings):
            if self.allowance.excuses(r):
                yield f"an operand of `tl.dot` is rounded to {r.dtype}, the dtype of an input"
        for location in sorted(self.format.cancels, key=str):
            yield f"`{location.text}` looks like a one-pass variance, which cancels where the mean is large"

    def omissions(self) -> Iterator[Undecided]:
        """A spec rounds to eight bits in order to quantise. Over the reals, leaving that out changes nothing."""
        done = {r.dtype for r in self.format.roundings} | {self.output.dtype}
        for dtype in sorted((dtype for dtype in self.allowance.values - done if dtype.bits == 8), key=str):
            reason = f"the spec rounds to {dtype} on the way to {self.output.name}, and the kernel does not"
            yield Undecided(reason, self.analysis.stages[-1].step.location if self.analysis.stages else None)

    def narrow(self) -> Iterator[list[SearchTask]]:
        """One for each format that the spec does not allow, as a value and as an accumulator; by margin."""
        groups: dict[tuple[DType, bool], list[Rounding]] = {}
        for r in _in_order(r for r in self.format.roundings if not self.allowance.permits(r)):
            groups.setdefault((r.dtype, r.role == "accumulator"), []).append(r)
        for (dtype, accumulates), found in groups.items():
            if not accumulates and (dtype, True) in groups:
                continue
            what = "is accumulated in" if accumulates else "passes through"
            message = f"{self.output.name} {what} {dtype}, which is narrower than the spec allows"
            sites = frozenset(r.site for r in self.format.roundings if not self.allowance.permits(r))
            location = found[0].location
            doubt = Undecided(f"{message}; no input was found on which that matters. Use a wider format", location)
            confirms = (partial(rounding.too_narrow, self.yardstick, sites, margin) for margin in _MARGINS)
            yield [self._lead(Code.NARROW_FORMAT, message, doubt, confirm, _FOR_NARROW) for confirm in confirms]

    def long_sums(self, lead: SearchTask) -> Evidence | None:
        """A narrow format shows best among many elements, and a narrow accumulator after many terms."""
        for terms in _LENGTHS:
            floor = search_hints.wanted(self.output.formula, self.output.sizes, lead.sizes, _ROWS, terms)
            point = search_hints.ordinary_point(lead.setting, self.analysis.facts, floor, 1)
            if point is not None and (found := lead.at(point, slice(3))):
                return found
        return None

    def lead(self, *, positive: bool = False) -> SearchTask:
        """On overflow and absorption. Nothing suggests them: they are only searched for."""
        dtype, message = self.output.dtype, f"{self.output.name} is far less accurate in floats than the spec"
        # The large scale takes a narrow output out of its range, and exp out of what floats resolve.
        exponents = (0, 1, 2, 3, 4) if self.exponentiates else (0, 2, 4) if dtype.largest < 1e10 else (0, 4)
        patterns = [replace(normal(exponent), seed=8 * exponent) for exponent in exponents]
        if positive:
            patterns = [replace(p, shape="positive", description=f"{p.description}, made positive") for p in patterns]
        elif self.exponentiates and not self.format.cancels and search_hints.is_softmax_like(self.analysis.setting):
            patterns.append(_FAR_BELOW_ZERO)
            patterns += [Pattern(f"normal - {-2 * floor:g}", "shifted", 2.0 * floor) for floor in self.stand_ins[-2:]]
        elif (
            self.exponentiates
            and len(self.analysis.signature.tensors) > 1
            and search_hints.maximises(self.analysis.setting)
        ):
            patterns.append(_OPPOSED)
        if self.exponentiates and not positive and len(self.analysis.signature.tensors) > 1:
            patterns += [] if search_hints.loops(self.analysis.setting) else [_FIRST_IS_LARGE]
        confirm, last = partial(rounding.unstable, self.yardstick), self.analysis.stages[-1].step.location
        return self._lead(
            Code.UNSTABLE,
            message,
            Undecided(message, last),
            confirm,
            patterns,
            partial(blame.from_reals, self.yardstick),
        )

    @cached_property
    def floor(self) -> search_hints.Point:
        rows = _ROWS if self.exponentiates and search_hints.loops(self.analysis.setting) else 1
        return search_hints.wanted(self.output.formula, self.output.sizes, self.analysis.signature.sizes, rows)

    def remoteness(self) -> tuple[float, float]:
        """How far its sizes are from ordinary ones: first below, then above."""
        spans = [(self.analysis.facts.box.bounds(size), least) for size, least in self.floor.items()]
        return sum(max(0, least - span.hi) for span, least in spans), sum(span.lo for span, _ in spans)

    def search(self, *, positive: bool = False) -> Search:
        """On each side of what the kernels ask about the sizes."""
        setting, facts, lead = self.analysis.setting, self.analysis.facts, self.lead(positive=positive)
        branches = search_hints.size_branches(setting)[:_MOST_BRANCHES]
        points: list[search_hints.Point] = []
        for side in (TRUE, *branches, *(~branch for branch in branches)):
            if any(search_hints.holds(side, point) for point in points):
                continue
            # A running maximum that is out of date shows only once a loop has gone on.
            point = search_hints.ordinary_point(setting, facts.assume(side), self.floor, 3 if self.exponentiates else 1)
            if point is not None:
                points.append(point)
        for point in points:
            # The first row is the likeliest to be trivial, as in anything causal.
            rows = zip(self.output.indices[:-1], numbers(self.output.sizes, point), strict=False)
            at = {**point, **{index: size - 1 for index, size in rows}}
            lead.budget.left = _SEARCH
            for pattern in lead.suspicion.patterns:
                if pattern.scale in (1e1, 1e3) and lead.budget.left < _SEARCH - _COSTLY:
                    continue
                if (evidence := lead.attempt(at, pattern)) or lead.budget.gave_up:
                    return Search(self, lead, evidence, lead.budget.gave_up)
        return Search(self, lead, None, None if points else "no sizes were found to replay")

    def _lead(
        self,
        code: Code,
        message: str,
        doubt: Undecided,
        confirm: Callable[[ConcreteCall], SeenFault | None],
        patterns: Sequence[Pattern],
        locate: Callable[[ConcreteCall, SeenFault], Location | None] | None = None,
    ) -> SearchTask:
        analysis, condition = self.analysis, self.analysis.facts.condition
        suspicion = Suspicion(code, message, doubt.location, condition, confirm, doubt, about_values=True)
        suspicion = replace(suspicion, patterns=tuple(patterns), locate=locate)
        return SearchTask(suspicion, analysis.setting, condition, analysis.label, SearchBudget(effort=_EFFORT))


def _is_float(op: Op) -> bool:
    return op.result is not None and op.result.dtype.is_float


def _rounds(op: Op) -> bool:
    """A size that is 1 in some region is a literal there, and a cast elsewhere: neither tells regions apart."""
    if op.primitive is Primitive.LITERAL:
        return bool(op.attribute != 1)
    return op.primitive in ARITHMETIC and op.operands[0].dtype.is_float


def _signature(op: Op) -> Hashable:
    assert op.result is not None
    return op.location, op.primitive, op.result.dtype, op.attribute if op.primitive is Primitive.LITERAL else None


def _in_order(roundings: Iterable[Rounding]) -> list[Rounding]:
    """The narrowest first, then as in the text."""
    return sorted(
        roundings, key=lambda r: (r.dtype.precision, r.location.line if r.location else 0, str(r.location), r.role)
    )


def reviews(analysis: Analysis, spec: Spec, real: bool) -> Iterator[OutputPrecision]:
    """Of each output that floats have a part in."""
    results = spec.results(analysis.plan)
    working = F64 if any(output.dtype == F64 for _, output in results) else F32
    held, inputs = buffer_formats(analysis, working), {t.name: t.dtype for t in analysis.signature.tensors}
    for view, output in results:
        review = OutputPrecision(analysis, view, output, held[view.buffer], Allowance.of(output, inputs, working), real)
        if review.format.computed or any(review.omissions()):
            yield review


def searched(scales: Collection[float]) -> str | None:
    if not scales:
        return None
    span = f"scales 1 to {max(scales):g}"
    return f"a replay in floats found no overflow or absorption on inputs of {span}; that is a search, not a proof"


def searches(found: Iterable[OutputPrecision]) -> Iterator[tuple[Search, Sequence[OutputPrecision]]]:
    """One for each output and way of computing it, with the reviews that it stands for."""
    groups: dict[Hashable, list[OutputPrecision]] = {}
    for review in (review for review in found if review.format.computed):
        groups.setdefault((review.output.name, review.arithmetic), []).append(review)
    for group in groups.values():
        search = min(group, key=OutputPrecision.remoteness).search()
        yield search.review.search(positive=True) if search.gave_up == rounding.UNDEFINED else search, group
