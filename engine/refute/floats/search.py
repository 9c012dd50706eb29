"""Looks for a witness to a loss in floats: first with the inputs that its hazard suggests, at sizes that grow."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Primitive
from formalera.domains.floats.hazards import Hazard
from formalera.domains.terms import TRUE, Term, TermOp
from formalera.domains.terms.cases import tensors_read
from formalera.domains.terms.core import BINDERS, subterms
from formalera.engine.checks.symptoms import FloatLoss
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import Obligation
from formalera.engine.refute.floats.families import SearchSpace, offset_by, patterns_for, scaled
from formalera.engine.refute.replay import Pattern
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.patterns import repeating
from formalera.engine.refute.witnesses import search_hints
from formalera.engine.refute.witnesses.calibration import widths
from formalera.engine.refute.witnesses.excuses import beside_products
from formalera.engine.refute.witnesses.losses import OUTSIDE
from formalera.engine.refute.witnesses.search import Evidence, SearchBudget, SearchTask
from formalera.engine.refute.witnesses.search_hints import Point

_ROWS, _COLUMNS, _TRIPS = 4, 128, 3
_LONG, _LONGER = 2500, (1 << 15) + 100
_LARGE = 1 << 15  # Elements of an input.
_STALLING = 1 << 22  # More float32 additions in a row than the claim allows.
_FURTHER = 12  # Attempts at a glaring witness, once there is a faint one.
_AGREEING = 4  # Elements that show a loss. The device's last bits may spare any one.
_EXPONENTS, _HALVINGS = (-100, 17), 9  # Of the scales between which the envelope's edge is sought.
_PLAIN_CONSTANTS = (0, 1, -1, 2, 0.5)


class LossSearch:
    def __init__(self, obligation: Obligation, analysis: Analysis, loss: FloatLoss, work: int) -> None:
        effort = min(LIMITS.precision_work, 2 * work)
        self.task = SearchTask(obligation, analysis, SearchBudget(work, effort))
        self._glance = replace(self.task, obligation=replace(obligation, symptom=replace(loss, last_only=True)))
        self._analysis, self._loss = analysis, loss
        self._subject = SearchSpace(analysis.signature.tensors, _constants(obligation, analysis, loss))
        self._tried: set[tuple[tuple[int, ...], Pattern, bool]] = set()
        self._found: Evidence | None = None
        self._further = _FURTHER

    @property
    def left(self) -> int:
        return self.task.budget.left

    def run(self, earlier: Sequence[Evidence] = (), *, brief: bool = False) -> tuple[SearchTask, Evidence] | None:
        """A witness, and the task of finding a smaller one that is as clear. `earlier` showed other losses.

        If `brief`, a faint witness will do.
        """
        self._further = 0 if brief else _FURTHER
        for known in earlier:
            if search_hints.holds(self._analysis.facts.condition, known.call.sizes):
                self._attempt(known.call.sizes, known.call.pattern)
        self._further *= self._found is None
        for point in self._ordinary[:1] if self._is_large else ():
            self._round(point, [*self._offsets(point), *patterns_for(self._subject, self._loss.hazard)], 1, glance=True)
        for point, patterns, share in self._rounds():
            if self._is_over:
                break
            self._round(point, patterns, share)
        for length in (self._long, _LONGER) if self._found and not brief else ():  # A faint loss may grow with the sum.
            for point in self._grown(length, summed=True):
                if self._found and not self._found.seen.glaring:
                    self._attempt(point, self._found.call.pattern)
        return self._result()

    def glance(self) -> tuple[SearchTask, Evidence] | None:
        """The same, from a few inputs and the last few elements. Only a glaring witness counts."""
        for point in self._ordinary[:1]:
            offsets = [*self._offsets(point)] if self._is_large else []
            alike = (p for p in patterns_for(self._subject, self._loss.hazard) if len({*p.recipes} - {None}) == 1)
            self._round(point, offsets or [*alike][:2], 1, glance=True)
        return self._result() if self._found and self._found.seen.glaring else None

    def _result(self) -> tuple[SearchTask, Evidence] | None:
        if (found := self._found) is None:
            return None
        loss = replace(self._loss, glaring=found.seen.glaring, count=min(len(found.seen.bands), _AGREEING))
        budget = SearchBudget(effort=LIMITS.typical_work)
        task = SearchTask(replace(self.task.obligation, symptom=loss), self._analysis, budget, [found.call.pattern])
        return task, found

    @property
    def _is_over(self) -> bool:
        return self.left <= 0 or (self._found is not None and (self._found.seen.glaring or self._further <= 0))

    @property
    def _is_large(self) -> bool:
        """Whether even the ordinary sizes make a replay slow, as fixed ones may."""
        shapes = (numbers(tensor.sizes, point) for point in self._ordinary[:1] for tensor in self._subject.tensors)
        return any(math.prod(shape) > _LARGE for shape in shapes)

    def _offsets(self, point: Point) -> Iterator[Pattern]:
        """A large mean in the factors of a layer swamps the reference too. Its bias is the least of what is summed."""
        output = self._loss.output
        summed = {name for total in subterms(output.formula, *BINDERS) for name in tensors_read(total)}
        tensors = [tensor for tensor in self._subject.tensors if tensor.name in summed and tensor.dtype.is_float]
        if self._loss.hazard is not Hazard.CANCELLATION or len(tensors) == 2:
            return
        if len(tensors) == 1 and len(self._subject.floats) > 1:  # Large weights would saturate what follows a norm.
            yield from offset_by(self._subject, tensors[0].name, (), {})
            return
        counts = {tensor.name: math.prod(numbers(tensor.sizes, point)) for tensor in tensors}
        if biases := [name for name in counts if counts[name] > 1 and name in beside_products(self._analysis)]:
            reads = subterms(output.formula, TermOp.READ) if len(output.indices) == 2 else ()
            batched = {read.name for read in reads if read.args[:-1] == output.indices[:1]} & counts.keys()
            layers = widths(output.evaluated, self._analysis.signature, point)
            yield from offset_by(self._subject, min(biases, key=counts.__getitem__), batched, layers)

    def _round(self, point: Point, patterns: Iterable[Pattern], share: int, *, glance: bool = False) -> None:
        floor = self.left - self.left // share if self.task.sizes else 0  # Fixed sizes leave only the inputs.
        for pattern in () if self._is_over else patterns:
            self._attempt(point, pattern, glance=glance)
            if self._is_over or self.left <= floor or self.task.budget.gave_up not in (None, OUTSIDE):
                break

    def _attempt(self, point: Point, pattern: Pattern, *, glance: bool = False) -> None:
        self.task.budget.gave_up = None
        if (key := (tuple(point[size] for size in self.task.sizes), pattern, glance)) in self._tried:
            return
        self._tried.add(key)
        if not any(recipe and recipe.period for recipe in pattern.recipes):
            pattern = repeating(pattern, [numbers(tensor.sizes, point) for tensor in self._subject.tensors])
        self._further -= self._found is not None
        task = self._glance if glance else self.task
        found, best = task.attempt({size: point[size] for size in self.task.sizes}, pattern), self._found
        if found and (best is None or (found.seen.glaring, found.seen.gap) > (best.seen.glaring, best.seen.gap)):
            self._found = found

    def _rounds(self) -> Iterator[tuple[Point, Iterable[Pattern], int]]:
        """Sizes, inputs, and the share of the remaining work that they get."""
        hazard, ordinary = self._loss.hazard, self._ordinary
        aimed = patterns_for(self._subject, hazard)
        others = patterns_for(self._subject, *(other for other in Hazard if other != hazard))
        summed = patterns_for(self._subject, Hazard.DEPTH)
        for point in ordinary[:1] if hazard is Hazard.FORMAT else ():  # In a short sum, no errors average out.
            short = {**point, **dict.fromkeys(self._summed - {*self._loss.output.sizes}, _ROWS)}
            if short != point and search_hints.holds(self._analysis.facts.condition, short):
                yield short, aimed, 8
        for point in ordinary:
            yield point, aimed, 2
            yield point, self._edges(point) if hazard in (Hazard.OVERFLOW, Hazard.UNDERFLOW) else (), 4
        if hazard in (Hazard.DEPTH, Hazard.FORMAT):
            yield from self._long_sums(summed)
        yield from ((point, aimed, 8) for point in self._grown(self._long))
        yield from ((point, summed[:2], 8) for point in self._grown(4 * self._long, summed=True))
        yield from ((point, others, 3) for point in ordinary)
        yield from ((point, self._edges(point), 8) for point in ordinary)
        yield from ((point, others, 8) for point in self._grown(self._long))
        yield from ((point, aimed[:4], 8) for point in self._grown(_LONGER))
        yield from ((point, aimed[:4], 8) for point in self._grown(1 << 26, summed=False))
        yield from self._long_sums(summed)

    def _long_sums(self, patterns: Sequence[Pattern]) -> Iterator[tuple[Point, Iterable[Pattern], int]]:
        """Only atomics add more terms in a row than a replay's loop could."""
        yield from ((point, patterns, 3) for point in self._grown(_LONGER, summed=True))
        yield from ((point, patterns[:1], 3) for point in self._grown(8 * _LONGER, summed=True))
        if any(op.primitive is Primitive.ATOMIC for op in self._analysis.operations()):
            yield from ((point, patterns[1:2], 1) for point in self._grown(_STALLING, summed=True))

    def _edges(self, point: Point) -> Iterator[Pattern]:
        """The smallest and the largest scale at which the reference still asks something, by bisection."""
        for end in _EXPONENTS:
            inside, outside = 0.0, float(end)
            for step in range(_HALVINGS + 1):
                exponent = (inside + outside) / 2 if step else outside
                yield scaled(self._subject, float(f"{2**exponent:.3g}"))
                if self.task.budget.gave_up == OUTSIDE:
                    outside = exponent
                elif step:
                    inside = exponent
                else:
                    break

    @cached_property
    def _ordinary(self) -> list[Point]:
        """On each side of what the kernels ask about the sizes."""
        analysis, output = self._analysis, self._loss.output
        floor = search_hints.wanted(output.formula, output.sizes, self.task.sizes, _ROWS)
        if len(output.sizes) == 1 and not self._summed:
            floor = dict.fromkeys(floor, _COLUMNS)
        branches, points = search_hints.size_branches(analysis)[: LIMITS.precision_branches], list[Point]()
        for side in (TRUE, *branches, *(~branch for branch in branches)):
            if not any(search_hints.holds(side, point) for point in points):
                points += filter(
                    None, [search_hints.ordinary_point(analysis, analysis.facts.assume(side), floor, _TRIPS)]
                )
        return points or [{}] * (not self.task.sizes)

    @cached_property
    def _summed(self) -> frozenset[Term]:
        """The sizes that the reference reduces over."""
        reductions = subterms(self._loss.output.formula, *BINDERS)
        return frozenset(size for r in reductions for size in r.args[0].free if size in self.task.sizes)

    @cached_property
    def _long(self) -> int:
        """Past the first programs, and past what the kernels compare an index with."""
        tiles = (size for op in self._analysis.operations() if op.result for size in op.result.shape)
        marks = (mark for mark in search_hints.compared_integers(self._analysis) if mark < _LONGER)
        return max(_LONG, *(size * 5 // 2 for size in (0, *tiles, *marks)))

    def _grown(self, length: int, summed: bool | None = None) -> Iterator[Point]:
        """Each size in turn is that long, or as long as it can be: first those that are summed over."""
        for size in sorted(self.task.sizes, key=self._summed.__contains__)[::-1]:
            if self._ordinary and summed in (None, size in self._summed):
                base = {other: self._ordinary[0][other] for other in self.task.sizes}
                target = int(min(length, self._analysis.facts.box.bounds(size).hi))
                for value in (target, target // 256 * 256) if target > base[size] else ():
                    if search_hints.holds(self._analysis.facts.condition, point := {**base, size: value}):
                        yield point
                        break
                else:
                    yield from filter(None, [self.task.grown(base, [size], max(target - base[size], 0))])


def _constants(obligation: Obligation, analysis: Analysis, loss: FloatLoss) -> list[float]:
    """Those of the failed quantity, what the kernels compare with, and the largest of the rest."""
    leaves = subterms(loss.quantity, TermOp.CONST, TermOp.LITERAL) if loss.quantity is not None else ()
    own = [float(leaf.number) if leaf.op is TermOp.CONST else leaf.literal.written for leaf in leaves]
    literals = (op for op in analysis.operations() if op.primitive is Primitive.LITERAL and op.out.dtype.is_float)
    large = sorted((float(op.attribute) for op in literals if abs(op.attribute) >= 16), key=abs, reverse=True)
    found = (*obligation.thresholds, *search_hints.thresholds(analysis), *large, *own)
    return [c for c in dict.fromkeys(found) if math.isfinite(c) and c not in _PLAIN_CONSTANTS][: LIMITS.landmarks]
