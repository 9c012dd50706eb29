"""Proposes sizes and inputs for an obligation until a replay confirms it, smallest first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from formalera.domains.core.budget import OutOfTime
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts, smallest_point
from formalera.domains.polyhedra.instances import without_denials
from formalera.domains.terms import TRUE, Term, TermOp, all_of, equal
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.engine.checks.symptoms import ChangedByTrials, FloatLoss, RejectedValue, UndefinedOutput, WrongValue
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.inference import COMPUTED
from formalera.engine.ir.obligations import Obligation
from formalera.engine.refute.replay import PATTERNS, Inconclusive, Pattern, constant_pattern
from formalera.engine.refute.replay.inputs import without_flags
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.patterns import MASKED_PATTERNS, cheaper, clustered_at, raised
from formalera.engine.refute.replay.records import TooCostly
from formalera.engine.refute.witnesses import search_hints
from formalera.engine.refute.witnesses.calibration import balanced, centred
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.confirm import confirm
from formalera.engine.refute.witnesses.search_hints import Point, ignores_data

_FIRST_PATTERNS, _PLUGIN_PATTERNS = 2, 9
_FEW_PATTERNS = 6  # Large replays are slow, and a fault that needs size seldom needs odd values too.
_LONG_REPLAY, _HASTY = 10_000, 20_000
_FAR = 1 << 14
_CLEAR_GAP = 0.05  # Of the value.
_NEAR, _FURTHER = (1, 2, 8), (70, 300)  # How far past the least sizes to look, where those hide a wrong value.


@dataclass(frozen=True, slots=True)
class Evidence:
    call: ConcreteCall
    seen: SeenFault
    hinted: bool  # Whether the inputs have the values that the obligation hinted at.
    work: int  # Of the longest replay that it took.

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.call.sizes.values())


@dataclass(slots=True)
class SearchBudget:
    """The operations that replays may still run. Counting work, not time, keeps verdicts the same on every machine."""

    left: int = 100_000
    effort: int = LIMITS.replay_work  # For each replay.
    costs: dict[tuple[int, ...], int] = field(default_factory=dict)  # Of the cheapest attempt, by its sizes.
    gave_up: str | None = None  # Why the latest attempt could not finish, if it could not.
    hopeless: dict[tuple[tuple[int, ...], bool], str] = field(default_factory=dict)  # By sizes, and if rows repeat.
    wasted: int = 0  # On slow attempts that showed nothing.
    put_off: int | None = None  # The first kind of input that `nearby` left untried, since each was slow.

    def affords(self, sizes: tuple[int, ...]) -> bool:
        """A slow attempt is not begun again without the work to finish it."""
        cost = 0 if (sizes, False) in self.hopeless else self.costs.get(sizes, 0)
        return self.left > (cost if cost > LIMITS.slow_attempt else 0)


@dataclass(frozen=True)
class SearchTask:
    """The search for a witness to one obligation."""

    obligation: Obligation
    analysis: Analysis
    budget: SearchBudget = field(default_factory=SearchBudget)
    patterns: Sequence[Pattern] = PATTERNS  # The kinds of input to try.

    @cached_property
    def condition(self) -> Term:
        return self.obligation.condition & self.analysis.facts.condition

    @property
    def label(self) -> str:
        return self.analysis.label

    @property
    def sizes(self) -> tuple[Term, ...]:
        return self.analysis.signature.sizes

    def point(self, further: Term = TRUE) -> Point | None:
        condition = self.condition & further
        return smallest_point(
            without_denials(condition) if self.analysis.signature.predicates else condition, self.sizes
        )

    def attempt(self, point: Point, pattern: Pattern, hinted: bool = False, *, brief: bool = False) -> Evidence | None:
        loaded = (t for t in point if t.op is TermOp.BOUNDED and t.args[0].op is TermOp.READ)
        chosen: dict[tuple[str, tuple[Term, ...]], float] = {(t.args[0].data, t.args[0].args): point[t] for t in loaded}
        if pattern is not PATTERNS[0] and any(name.startswith(COMPUTED) for name, _ in chosen):
            chosen = {}  # No element of an input gives a computed one its value, so these may only be in the way.
        chosen |= {(read.data, read.args): float(value) for read, value in self.obligation.hint.items() if hinted}
        planted = symptom.inputs if isinstance(symptom := self.obligation.symptom, RejectedValue) else {}
        sizes, repeats = self._at(point), any(recipe and recipe.period for recipe in pattern.recipes)
        call, seen, self.budget.gave_up = None, None, self.budget.hopeless.get((sizes, repeats))
        if self.budget.gave_up or not self.budget.affords(sizes):
            return None
        try:
            overrides = {
                (name, tuple(int(evaluate(i, dict.fromkeys(i.free, 0) | {**point})) for i in indices)): value
                for (name, indices), value in {**chosen, **planted}.items()
            }
            overrides = without_flags(self.analysis.signature, overrides)
            call = ConcreteCall(self.analysis, point, pattern, overrides, brief, self.budget.effort)
            seen = confirm(self.obligation, call) if call.is_legal else None
        except (Inconclusive, NotEvaluable) as reason:  # No evidence either way: the obligation stands.
            self.budget.gave_up = str(reason)
            if isinstance(reason, TooCostly) and isinstance(symptom, WrongValue | FloatLoss):
                self.budget.hopeless[sizes, repeats] = str(reason)
        found = Evidence(call, seen, hinted or bool(planted), call.longest) if call and seen else None
        if call:
            self.budget.left -= (cost := call.settle())
            self.budget.wasted += cost if cost > LIMITS.slow_attempt and not found else 0
            self.budget.costs[sizes] = min(cost, self.budget.costs.get(sizes, cost))
        return found

    def _at(self, point: Point) -> tuple[int, ...]:
        return tuple(point[size] for size in self.sizes)

    def _patterns(self) -> Iterator[tuple[Pattern, bool]]:
        obligation = self.obligation
        if obligation.code.kind in ("UNSAFE", "RACE") and ignores_data(self.condition):
            # No input value matters, except to whether two stores are of equal values.
            yield from ((pattern, False) for pattern in PATTERNS[: 1 if obligation.code.kind == "UNSAFE" else 3])
            return
        patterns = PATTERNS[:_PLUGIN_PATTERNS] if isinstance(obligation.symptom, RejectedValue) else self.patterns
        is_plain = patterns is PATTERNS and isinstance(obligation.symptom, WrongValue)
        aimed = search_hints.past_masks(self.analysis) if is_plain else ()
        masked = MASKED_PATTERNS if any(tensor.infinities for tensor in self.analysis.signature.tensors) else ()
        yield from ((pattern, False) for pattern in dict.fromkeys((*patterns[:1], *masked, *aimed, *patterns[1:])))
        if patterns is not PATTERNS:
            return
        hinted = [float(value) for value in obligation.hint.values()]
        yield from [(PATTERNS[0], True)] if hinted else []
        tested = search_hints.thresholds(self.analysis) if obligation.about_values else []
        values = (*obligation.thresholds, *tested, *(1.02 * value for value in tested), *hinted[:4])
        yield from ((constant_pattern(value), False) for value in dict.fromkeys(values))
        yield from ((clustered_at(value), False) for value in tested)

    def at(self, point: Point, patterns: slice = slice(None), *, hasty: bool = False) -> Evidence | None:
        """If `hasty`, it leaves slow attempts at a wrong value for `anywhere`, after the first few."""
        wasted, is_value = self.budget.wasted, isinstance(self.obligation.symptom, WrongValue)
        for number, choice in islice(enumerate(self._patterns()), patterns.start, patterns.stop):
            if hasty and is_value and self.budget.wasted - wasted > _HASTY:
                self.budget.put_off = number
                break
            left = self.budget.left
            if found := self.attempt(point, *choice):
                return found
            cost, gave_up = left - self.budget.left, self.budget.gave_up
            if gave_up and not number and (found := self._cheaply(point)):
                return found
            if cost > _LONG_REPLAY and (gave_up or cost > 2 * self.budget.left):  # Other values would cost as much.
                break
        return None

    def _cheaply(self, point: Point) -> Evidence | None:
        return next(filter(None, (self.attempt(point, pattern) for pattern in self._cheaper(point))), None)

    def _cheaper(self, point: Point) -> Iterator[Pattern]:
        signature, symptom = self.analysis.signature, self.obligation.symptom
        shapes, sizes = [numbers(t.sizes, point) for t in signature.tensors], {size: point[size] for size in self.sizes}
        if isinstance(symptom, WrongValue) and (scaled := balanced(symptom.formula, signature, sizes)):
            for pattern in cheaper(signature.tensors, shapes, scaled):
                yield centred(symptom.element, symptom.formula, ConcreteCall(self.analysis, point, pattern))
        elif isinstance(symptom, WrongValue | ChangedByTrials | UndefinedOutput):
            yield from cheaper(signature.tensors, shapes)

    def like(self, known: Evidence, point: Point) -> Evidence | None:
        """Tries the inputs that showed the fault elsewhere."""
        return self.attempt(point, known.call.pattern, known.hinted)

    def grown(self, least: Point, sizes: Sequence[Term], amount: int, given: Term = TRUE) -> Point | None:
        """The least point with each of `sizes` larger by `amount`, as far as the condition and `given` allow."""
        guess = {**least, **{size: least.get(size, 0) + amount for size in sizes}}
        if ignores_data(self.condition) and search_hints.holds(self.condition & given, guess):
            return guess
        floor = given
        for size in sizes:
            greatest = Facts.of(self.condition & floor).bounds(size).hi
            floor &= size >= int(min(guess[size], greatest)) if greatest >= least.get(size, 0) else TRUE
        return self.point(floor)

    def _further(self, least: Point) -> Iterator[Point | None]:
        """The nearest first."""
        sizes, obligation = self.sizes, self.obligation
        yield from (self.grown(least, [size], 1) for size in reversed(sizes))
        yield from (self.grown(least, sizes, amount) for amount in _NEAR)
        if obligation.about_values:
            aimed = [*search_hints.paths(self.analysis, 3), *search_hints.size_branches(self.analysis)]
            yield from (self.grown(least, sizes, 1, aim) for aim in aimed)
            yield self.grown(least, obligation.indices, 1 << 40)  # Where the sizes are fixed, this is all that moves.

    def _furthest(self, least: Point) -> Iterator[Point | None]:
        if self.obligation.about_values:
            marks = search_hints.landmarks(self.analysis, self.obligation.indices)
            yield from (self.grown(least, self.sizes, 1, mark) for mark in marks)
        yield from (self.grown(least, self.sizes, amount) for amount in _FURTHER)
        yield from (self.grown(least, [size], _FAR) for size in reversed(self.sizes))

    def _among(self, points: Iterable[Point | None], patterns: slice, least: Point) -> Evidence | None:
        tried = [least]
        for point in points:
            if self.budget.left <= 0:
                break
            if point is not None and point not in tried:
                tried.append(point)
                if found := self.at(point, patterns):
                    return self.shrunk(found, least)
        return None

    def nearby(self, least: Point) -> Evidence | None:
        """`least` is the least point of the condition, which may hold more than the fault."""
        if (found := self.at(least, hasty=True)) or self.budget.put_off:
            return found
        return self._among(self._further(least), slice(_FIRST_PATTERNS), least)

    def magnified(self, point: Point) -> Evidence | None:
        """A few wrong terms of a long sum are lost in the output's rounding, unless they are its largest.

        So this raises a part of the inputs, and halves that part towards where the gap over the reals is greater.
        """
        if not isinstance(self.obligation.symptom, WrongValue):
            return None
        tensors, span, found = self.analysis.signature.tensors, (0.0, 1.0), None
        length = max((size for tensor in tensors for size in numbers(tensor.sizes, point)), default=1)
        for _ in range((length - 1).bit_length()):
            middle = sum(span) / 2
            halves = {half: raised(tensors, half, length) for half in ((span[0], middle), (middle, span[1]))}
            if 2 * self.budget.costs.get(self._at(point), 0) >= self.budget.left:  # None would be left to confirm it.
                break
            seen = {half: self.attempt(point, pattern, brief=True) for half, pattern in halves.items()}
            if not (gaps := {half: faint.seen.gap for half, faint in seen.items() if faint}):
                break
            span = max(gaps, key=gaps.__getitem__)
            found = self.attempt(point, halves[span]) or found
            if found and found.seen.gap > _CLEAR_GAP:
                break
        return found

    def anywhere(self, least: Point) -> Evidence | None:
        """What `nearby` leaves out: odd values at small sizes, and large sizes."""
        if TermOp.UNKNOWN in self.condition.ops:  # The condition then says little about where to look.
            self.budget.left //= 10
        small = [*self._further(least)]
        put_off = self.budget.put_off
        return (
            (self.at(least, slice(put_off, _FIRST_PATTERNS + 1)) if put_off else None)
            or (self._among(small, slice(_FIRST_PATTERNS), least) if put_off else None)
            or self.magnified(least)
            or (self.at(least, slice(max(put_off, _FIRST_PATTERNS + 1), None)) if put_off else None)
            or self._among(small, slice(_FIRST_PATTERNS, _FEW_PATTERNS), least)
            or self._among(self._furthest(least), slice(1), least)
            or self._among(reversed(small), slice(_FEW_PATTERNS, None), least)
            or self._among(self._furthest(least), slice(1, _FEW_PATTERNS), least)
        )

    def shrunk(self, found: Evidence, least: Point) -> Evidence:
        """Bisects each size in turn, with the others held. If the work runs out, the least so far stands."""
        with suppress(OutOfTime):
            for smaller in self._smaller(found, least):
                found = smaller
        return found

    def _smaller(self, found: Evidence, least: Point) -> Iterator[Evidence]:
        plain = self.patterns[0]
        for size in self.sizes:
            lo = least[size]
            while lo < (hi := found.call.point[size]):
                middle = min((lo + hi) // 2, 2 * lo)
                held = all_of(equal(s, found.call.point[s]) for s in self.sizes if s is not size)
                point = self.point(held & (size >= middle) & (size < hi))
                smaller = point and self.like(found, point)
                if point and not smaller and (found.call.pattern, found.hinted) != (plain, False):
                    smaller = self.attempt(point, plain)
                found, lo = (smaller, lo) if smaller else (found, middle + 1)
                yield found
