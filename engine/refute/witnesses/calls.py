"""One concrete call: sizes, inputs and the point at which a fault is expected."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import product

from formalera.domains.core.budget import spend
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts, smallest_point
from formalera.domains.terms import Term, const, equal, substitute
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.values.symbolic import PROGRAMS
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.events import READ
from formalera.engine.ir.claim import Claim
from formalera.engine.ir.plan import View
from formalera.engine.ir.registry import BUILT_IN_ONLY, Registry
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.verdict import Band
from formalera.engine.refute.replay import Arithmetic, Cells, Inputs, Pattern, Pid, Replay
from formalera.engine.refute.replay.program import Watch
from formalera.engine.refute.replay.records import Budget
from formalera.engine.refute.replay.tiles import Array

Overrides = Mapping[tuple[str, tuple[int, ...]], float | int]
_SETTING_UP, _QUERY = 20, 100  # What a replay and a search for writers cost, in operations.
_OPERATIONS_PER_STEP = 4  # Of the budget.


@dataclass(frozen=True, slots=True)
class SeenFault:
    """What a replay showed."""

    text: str
    suspect: Location | None = None  # If it is not the obligation's.
    element: tuple[int, ...] | None = None  # Of an output that has a wrong value,
    gap: float = 0.0  # and its relative error.
    bands: tuple[Band, ...] = ()  # For a loss in floats: what the worst elements should have lain in,
    glaring: bool = False  # and whether no other order of operations could hide it.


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
    finite = {key: value for key, value in overrides.items() if key not in odd}
    inputs = Inputs(signature, sizes, pattern, finite, registry)
    for (name, index), value in odd.items():
        inputs.tensors[name].fixed[index] = value
    return inputs


@lru_cache(maxsize=256)
def _some_point(condition: Term) -> Mapping[Term, int] | None:
    return smallest_point(condition, PROGRAMS)


@dataclass(frozen=True)
class ConcreteCall:
    analysis: Analysis
    point: Mapping[Term, int]  # The sizes, and the program or element to look at.
    pattern: Pattern
    overrides: Overrides = field(default_factory=dict)
    brief: bool = False  # The fault is already confirmed: this call only asks whether it shows here too.
    effort: int = LIMITS.replay_work  # That one replay may spend.
    _budgets: list[Budget] = field(default_factory=list, repr=False)  # Of its replays.
    _spent: list[int] = field(default_factory=list, repr=False)
    _writers: dict[tuple[int, str, int, int], list[Pid] | None] = field(default_factory=dict, repr=False)
    _shared: dict[Arithmetic, Replay] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def sizes(self) -> dict[Term, int]:
        return {size: self.point[size] for size in self.analysis.signature.sizes}

    @cached_property
    def inputs(self) -> Inputs:
        return planted_inputs(self.analysis.signature, self.sizes, self.pattern, self.overrides, self.analysis.registry)

    @property
    def is_legal(self) -> bool:
        return bool(evaluate(self.analysis.signature.domain, self.sizes) and self.inputs.legal)

    @property
    def claim(self) -> Claim:
        return self.analysis.spec.claim if self.analysis.spec else Claim()

    def redrawn(self, pattern: Pattern) -> ConcreteCall:
        """With other inputs. Its replays count as this call's."""
        return replace(self, pattern=pattern)

    def running(self, order: Sequence[int]) -> ConcreteCall:
        """With these stages in this order. Its replays count as this call's."""
        stages = tuple(self.analysis.stages[n] for n in order)
        analysis = replace(self.analysis, stages=stages, accesses=tuple(self.analysis.accesses[n] for n in order))
        keeps_numbers = all(new == old for new, old in enumerate(order))
        return replace(self, analysis=analysis, _writers=self._writers if keeps_numbers else {})

    def replay(self, arithmetic: Arithmetic | None = None, watch: Watch | None = None) -> Replay:
        buffers, stages = self.analysis.memory.buffers, self.analysis.stages[: len(self.analysis.accesses)]
        arithmetic = arithmetic or Arithmetic()
        replay = Replay(buffers, stages, self.inputs, self.writers, arithmetic, self.effort, watch, self.writer)
        self._budgets.append(replay.budget)
        return replay

    def read(self, view: View, indices: Sequence[Array], arithmetic: Arithmetic = Arithmetic()) -> Cells:  # noqa: B008
        """From one replay in each arithmetic, so that no program runs twice."""
        if arithmetic not in self._shared:
            self._shared[arithmetic] = self.replay(arithmetic)
        return self._shared[arithmetic].read(view, indices)

    def spend(self, operations: int) -> None:
        self._spent.append(operations)

    @property
    def longest(self) -> int:
        """The operations of the longest replay that is not yet settled."""
        return max((budget.spent for budget in self._budgets), default=0)

    def settle(self) -> int:
        """Lets go of the replays so far, and says what the call has cost, in operations on a small tile."""
        cost = sum(_SETTING_UP + budget.spent for budget in self._budgets) + _QUERY * len(self._writers)
        self._budgets.clear()
        self._shared.clear()
        cost += sum(self._spent)
        spend(cost // _OPERATIONS_PER_STEP, cached=False)
        return cost

    def writers(self, stage: int, buffer: str, lo: int, hi: int) -> Iterable[Pid] | None:
        """A box of programs around those that may write these offsets. It only picks what to run."""
        if (key := (stage, buffer, lo, hi)) not in self._writers:
            self._writers[key] = self._find_writers(*key)
        return self._writers[key]

    def writer(self, stage: int, buffer: str, offset: int) -> Iterator[Pid]:
        """For each store, a program that seems to write this offset."""
        sizes = {size: const(value) for size, value in self.sizes.items()}
        for write in self.analysis.accesses[stage]:
            if write.buffer == buffer and write.kind != READ:
                self.spend(_QUERY)
                if point := _some_point(substitute(write.where & equal(write.offset, offset), sizes)):
                    x, y, z = (point[p] for p in PROGRAMS)
                    yield x, y, z

    def _find_writers(self, stage: int, buffer: str, lo: int, hi: int) -> list[Pid] | None:
        sizes = {size: const(value) for size, value in self.sizes.items()}
        found: list[Pid] = []
        for write in self.analysis.accesses[stage]:
            if write.buffer == buffer and write.kind != READ:
                facts = Facts.of(substitute(write.where & (write.offset >= lo) & (write.offset <= hi), sizes))
                spans = [facts.bounds(p if p in write.programs else const(0)) for p in PROGRAMS]
                if facts.is_empty() or any(span.is_empty for span in spans):
                    continue
                if math.prod(span.hi - span.lo + 1 for span in spans) > LIMITS.writers:
                    return None
                found += [(x, y, z) for x, y, z in product(*(range(int(s.lo), int(s.hi) + 1) for s in spans))]
        return found
