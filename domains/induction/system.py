"""State that is built step by step, by a loop or by a combiner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term
from formalera.domains.terms.ops import Cause


@dataclass(frozen=True, slots=True)
class Iterations:
    """The first `count` iterations of a loop."""

    count: Term
    contains: Callable[[Term], Term]  # The same as 0 <= j < count, but perhaps plainer.

    @staticmethod
    def first(count: Term) -> Iterations:
        return Iterations(count, lambda j: (j >= 0) & (j < count))


ClosedForm = Callable[[Iterations], Term]  # A variable after those iterations.


@dataclass(frozen=True, slots=True, eq=False)
class Variable:
    """One tile of the state, as terms over its `lanes`."""

    sort: Sort
    lanes: tuple[Term, ...]
    tile: Term  # The range of the lanes.
    running: Cause  # Names its value before an iteration, at (*scope, counter, *lanes).
    final: Cause  # Names its value at the end, at (*scope, *lanes).
    initial: Term  # For a combiner: the element at position `counter`.
    next: Term
    known: ClosedForm | None = None
    right: Cause | None = None  # Names a combiner's second operand, as `running` does its first.


@dataclass(frozen=True, slots=True, eq=False)
class System:
    """A "loop" takes its iterations in turn. A combiner is applied along some tree over them, whose leaves are
    "in order" or in "any order".
    """

    kind: Literal["loop", "in order", "any order"]
    facts: Facts  # On entry.
    scope: tuple[Term, ...]  # The program ids, and the counters of the loops around it.
    counter: Term
    everything: Iterations
    variables: tuple[Variable, ...]

    @property
    def so_far(self) -> Iterations:
        return Iterations.first(self.counter)
