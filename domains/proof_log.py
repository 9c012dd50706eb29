"""Records the steps of a proof, for `--proof`. No proof reads them.

The provers memoise, so a step is recorded where it is first needed. One on a route that was then given up is
recorded too: it is true all the same.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypeVar

from formalera.domains.core.memo import clear_memos
from formalera.domains.terms import Term

T = TypeVar("T")
Method = Literal["rule", "isl", "z3"]


class ProofStep(NamedTuple):
    """Wherever all the `given` conditions hold, `before` equals `after`."""

    goal: str
    method: Method
    rule: str
    given: frozenset[Term]
    before: Term
    after: Term


_steps: dict[ProofStep, None] | None = None  # While a proof is recorded,
_goal: str | None = None  # and while it works toward a goal, as opposed to looking for a witness.


def step(rule: str, given: frozenset[Term], before: Term, after: Term, method: Method = "rule") -> Term:
    """Gives `after`."""
    if _goal is not None and _steps is not None and before is not after:
        _steps[ProofStep(_goal, method, rule, given, before, after)] = None
    return after


def toward(goal: str, work: Iterable[T]) -> Iterable[T]:
    """The steps that it takes to produce each item count toward the goal."""
    return work if _steps is None else _toward(goal, iter(work))


def _toward(goal: str, work: Iterator[T]) -> Iterator[T]:
    global _goal
    while True:
        outer, _goal = _goal, goal
        try:
            item = next(work)
        except StopIteration:
            return
        finally:
            _goal = outer
        yield item


@contextmanager
def paused() -> Iterator[None]:
    """For work in the middle of a proof that is no part of it."""
    global _goal
    outer, _goal = _goal, None
    try:
        yield
    finally:
        _goal = outer


@contextmanager
def recording(wanted: bool) -> Iterator[Iterable[ProofStep]]:
    global _steps
    if wanted:
        clear_memos()  # What an earlier proof left there would not be proved again.
    _steps = {} if wanted else None
    try:
        yield () if _steps is None else _steps
    finally:
        _steps = None
