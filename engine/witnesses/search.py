"""Proposes sizes and inputs for a suspicion until a replay confirms it, smallest first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from formalera.domains.polyhedra import Facts, smallest_point
from formalera.domains.terms import TRUE, Term, all_of, equal
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.engine.checks.suspicion import Suspicion
from formalera.engine.replay import PATTERNS, Inconclusive, Pattern, constant_pattern
from formalera.engine.witnesses.scene import Scene, Seen, Setting

Point = Mapping[Term, int]
_FEW_PATTERNS = 6  # Large replays are slow, and a fault that needs size seldom needs odd values too.
_FAR = 1 << 14
_GROWTH = (1, 2, 8, 70, 300)  # How far past the least sizes to look, where those hide a wrong value.


@dataclass(frozen=True, slots=True)
class Evidence:
    scene: Scene
    seen: Seen
    hinted: bool  # Whether the inputs have the values that the suspicion hinted at.

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.scene.sizes.values())


@dataclass(slots=True)
class Budget:
    """The accesses that replays may still make. Counting work, not time, keeps verdicts the same on every machine."""

    left: int = 30_000


@dataclass(frozen=True, slots=True)
class Lead:
    """A suspicion, with what it takes to replay it."""

    suspicion: Suspicion
    setting: Setting
    condition: Term
    label: str  # Of the autotune configs.
    budget: Budget = field(default_factory=Budget)

    @property
    def sizes(self) -> tuple[Term, ...]:
        return self.setting.signature.sizes

    def point(self, further: Term = TRUE) -> Point | None:
        return smallest_point(self.condition & further, self.sizes)

    def attempt(self, point: Point, pattern: Pattern, hinted: bool = False, *, brief: bool = False) -> Evidence | None:
        reads = {t.args[0]: value for t, value in point.items() if t.op == "within" and t.args[0].op == "read"}
        chosen: Mapping[Term, float] = {**reads, **{t: float(v) for t, v in self.suspicion.hint.items() if hinted}}
        if self.budget.left <= 0:
            return None
        scene, seen = None, None
        with suppress(Inconclusive, NotEvaluable):  # No evidence either way: the suspicion stands.
            at = {read: [int(evaluate(i, dict.fromkeys(i.free, 0) | {**point})) for i in read.args] for read in chosen}
            overrides = {(read.data, tuple(at[read])): value for read, value in chosen.items()}
            scene = Scene(self.setting, point, pattern, overrides, brief)
            legal = evaluate(self.setting.signature.domain, scene.sizes) and scene.inputs.legal
            seen = self.suspicion.confirm(scene) if legal else None
        self.budget.left -= scene.settle() if scene else 0
        return Evidence(scene, seen, hinted) if scene and seen else None

    def _patterns(self) -> Iterator[tuple[Pattern, bool]]:
        suspicion = self.suspicion
        if suspicion.kind == "UNSAFE" and self.condition.ops.isdisjoint({"read", "unknown"}):
            yield PATTERNS[0], False  # No input value matters.
            return
        yield from ((pattern, False) for pattern in PATTERNS)
        hinted = [float(value) for value in suspicion.hint.values()]
        yield from [(PATTERNS[0], True)] if hinted else []
        yield from ((constant_pattern(value), False) for value in dict.fromkeys((*suspicion.thresholds, *hinted[:4])))

    def at(self, point: Point, patterns: int | None = None) -> Evidence | None:
        attempts = (self.attempt(point, *choice) for choice in islice(self._patterns(), patterns))
        return next(filter(None, attempts), None)

    def like(self, known: Evidence, point: Point) -> Evidence | None:
        """Tries the inputs that showed the fault elsewhere."""
        return self.attempt(point, known.scene.pattern, known.hinted)

    def grown(self, least: Point, sizes: Sequence[Term], amount: int) -> Point | None:
        """The least point with each of `sizes` larger by `amount`, as far as the condition allows."""
        floor = TRUE
        for size in sizes:
            greatest = Facts.of(self.condition & floor).bounds(size).hi
            floor &= size >= int(min(least[size] + amount, greatest)) if greatest >= least[size] else TRUE
        return self.point(floor)

    def smallest(self, least: Point) -> Evidence | None:
        """`least` is the least point of the condition, which may hold more than the fault."""
        if found := self.at(least):
            return found
        if "unknown" in self.condition.ops:  # The condition then says little about where to look.
            self.budget.left //= 10
        tried = [least]
        plans = [([size], 1) for size in reversed(self.sizes)] + [(list(self.sizes), amount) for amount in _GROWTH]
        plans += [([size], _FAR) for size in reversed(self.sizes)]
        for sizes, amount in plans:
            point = self.grown(least, sizes, amount)
            if point is not None and point not in tried:
                tried.append(point)
                if found := self.at(point, None if amount <= 2 else _FEW_PATTERNS):
                    return self._shrunk(found, least)
        return None

    def _shrunk(self, found: Evidence, least: Point) -> Evidence:
        """Bisects each size in turn, with the others held."""
        for size in self.sizes:
            lo = least[size]
            while lo < (hi := found.scene.point[size]):
                middle = min((lo + hi) // 2, 2 * lo)
                held = all_of(equal(s, found.scene.point[s]) for s in self.sizes if s is not size)
                point = self.point(held & (size >= middle) & (size < hi))
                smaller = point and (self.like(found, point) or self.attempt(point, PATTERNS[0]))
                found, lo = (smaller, lo) if smaller else (found, middle + 1)
        return found
