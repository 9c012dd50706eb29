"""Proposes sizes and inputs for a suspicion until a replay confirms it, smallest first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from formalera.domains.polyhedra import Facts, smallest_point
from formalera.domains.terms import TRUE, Term, TermOp, all_of, equal
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.engine.checks.suspicion import Suspicion
from formalera.engine.refute.replay import PATTERNS, Inconclusive, Pattern, constant_pattern
from formalera.engine.refute.replay.memory import OPERATIONS
from formalera.engine.refute.replay.patterns import clustered_at
from formalera.engine.refute.witnesses import search_hints
from formalera.engine.refute.witnesses.calls import ConcreteCall, ReplayProgram, SeenFault

Point = Mapping[Term, int]
_FIRST_PATTERNS = 2
_FEW_PATTERNS = 6  # Large replays are slow, and a fault that needs size seldom needs odd values too.
_LONG_REPLAY = 10_000
_FAR = 1 << 14
_NEAR, _FURTHER = (1, 2, 8), (70, 300)  # How far past the least sizes to look, where those hide a wrong value.


@dataclass(frozen=True, slots=True)
class Evidence:
    scene: ConcreteCall
    seen: SeenFault
    hinted: bool  # Whether the inputs have the values that the suspicion hinted at.

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.scene.sizes.values())


@dataclass(slots=True)
class SearchBudget:
    """The operations that replays may still run. Counting work, not time, keeps verdicts the same on every machine."""

    left: int = 100_000
    effort: int = OPERATIONS  # For each replay.
    gave_up: str | None = None  # Why the latest attempt could not finish, if it could not.


@dataclass(frozen=True, slots=True)
class SearchTask:
    """A suspicion, with what it takes to replay it."""

    suspicion: Suspicion
    setting: ReplayProgram
    condition: Term
    label: str  # Of the autotune configs.
    budget: SearchBudget = field(default_factory=SearchBudget)

    @property
    def sizes(self) -> tuple[Term, ...]:
        return self.setting.signature.sizes

    def point(self, further: Term = TRUE) -> Point | None:
        return smallest_point(self.condition & further, self.sizes)

    def attempt(self, point: Point, pattern: Pattern, hinted: bool = False, *, brief: bool = False) -> Evidence | None:
        reads = {
            t.args[0]: value for t, value in point.items() if t.op is TermOp.BOUNDED and t.args[0].op is TermOp.READ
        }
        chosen: Mapping[Term, float] = {**reads, **{t: float(v) for t, v in self.suspicion.hint.items() if hinted}}
        if self.budget.left <= 0:
            return None
        scene, seen, self.budget.gave_up = None, None, None
        try:
            at = {read: [int(evaluate(i, dict.fromkeys(i.free, 0) | {**point})) for i in read.args] for read in chosen}
            overrides = {(read.data, tuple(at[read])): value for read, value in chosen.items()}
            scene = ConcreteCall(self.setting, point, pattern, overrides, brief, self.budget.effort)
            legal = evaluate(self.setting.signature.domain, scene.sizes) and scene.inputs.legal
            seen = self.suspicion.confirm(scene) if legal else None
        except (Inconclusive, NotEvaluable) as reason:  # No evidence either way: the suspicion stands.
            self.budget.gave_up = str(reason)
        self.budget.left -= scene.settle() if scene else 0
        return Evidence(scene, seen, hinted) if scene and seen else None

    def _patterns(self) -> Iterator[tuple[Pattern, bool]]:
        suspicion = self.suspicion
        if suspicion.kind in ("UNSAFE", "RACE") and self.condition.ops.isdisjoint({TermOp.READ, TermOp.UNKNOWN}):
            # No input value matters, except to whether two stores are of equal values.
            yield from ((pattern, False) for pattern in PATTERNS[: 1 if suspicion.kind == "UNSAFE" else 3])
            return
        yield from ((pattern, False) for pattern in suspicion.patterns)
        if suspicion.patterns is not PATTERNS:
            return
        hinted = [float(value) for value in suspicion.hint.values()]
        yield from [(PATTERNS[0], True)] if hinted else []
        tested = search_hints.thresholds(self.setting) if suspicion.about_values else []
        values = (*suspicion.thresholds, *tested, *(1.02 * value for value in tested), *hinted[:4])
        yield from ((constant_pattern(value), False) for value in dict.fromkeys(values))
        yield from ((clustered_at(value), False) for value in tested)

    def at(self, point: Point, patterns: slice = slice(None)) -> Evidence | None:
        for choice in islice(self._patterns(), patterns.start, patterns.stop):
            left = self.budget.left
            if found := self.attempt(point, *choice):
                return found
            if self.budget.gave_up and left - self.budget.left > _LONG_REPLAY:  # Other values would cost as much.
                break
        return None

    def like(self, known: Evidence, point: Point) -> Evidence | None:
        """Tries the inputs that showed the fault elsewhere."""
        return self.attempt(point, known.scene.pattern, known.hinted)

    def grown(self, least: Point, sizes: Sequence[Term], amount: int, given: Term = TRUE) -> Point | None:
        """The least point with each of `sizes` larger by `amount`, as far as the condition and `given` allow."""
        guess = {**least, **{size: least.get(size, 0) + amount for size in sizes}}
        if self.condition.ops.isdisjoint({TermOp.READ, TermOp.UNKNOWN}) and search_hints.holds(
            self.condition & given, guess
        ):
            return guess
        floor = given
        for size in sizes:
            greatest = Facts.of(self.condition & floor).bounds(size).hi
            floor &= size >= int(min(guess[size], greatest)) if greatest >= least.get(size, 0) else TRUE
        return self.point(floor)

    def _further(self, least: Point) -> Iterator[Point | None]:
        """The nearest first."""
        sizes, suspicion = self.sizes, self.suspicion
        yield from (self.grown(least, [size], 1) for size in reversed(sizes))
        yield from (self.grown(least, sizes, amount) for amount in _NEAR)
        if suspicion.about_values:
            aimed = [*search_hints.paths(self.setting, 3), *search_hints.size_branches(self.setting)]
            yield from (self.grown(least, sizes, 1, aim) for aim in aimed)
            yield self.grown(least, suspicion.indices, 1 << 40)  # Where the sizes are fixed, this is all that moves.

    def _furthest(self, least: Point) -> Iterator[Point | None]:
        if self.suspicion.about_values:
            marks = search_hints.landmarks(self.setting, self.suspicion.indices)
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
        return self.at(least) or self._among(self._further(least), slice(_FIRST_PATTERNS), least)

    def anywhere(self, least: Point) -> Evidence | None:
        """What `nearby` leaves out: odd values at small sizes, and large sizes."""
        if TermOp.UNKNOWN in self.condition.ops:  # The condition then says little about where to look.
            self.budget.left //= 10
        small = [*self._further(least)]
        return (
            self._among(small, slice(_FIRST_PATTERNS, _FEW_PATTERNS), least)
            or self._among(self._furthest(least), slice(1), least)
            or self._among(reversed(small), slice(_FEW_PATTERNS, None), least)
            or self._among(self._furthest(least), slice(1, _FEW_PATTERNS), least)
        )

    def shrunk(self, found: Evidence, least: Point) -> Evidence:
        """Bisects each size in turn, with the others held."""
        plain = self.suspicion.patterns[0]
        for size in self.sizes:
            lo = least[size]
            while lo < (hi := found.scene.point[size]):
                middle = min((lo + hi) // 2, 2 * lo)
                held = all_of(equal(s, found.scene.point[s]) for s in self.sizes if s is not size)
                point = self.point(held & (size >= middle) & (size < hi))
                smaller = point and self.like(found, point)
                if point and not smaller and (found.scene.pattern, found.hinted) != (plain, False):
                    smaller = self.attempt(point, plain)
                found, lo = (smaller, lo) if smaller else (found, middle + 1)
        return found
