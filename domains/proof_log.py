"""Records the steps of a proof, for `--proof`. No proof reads them.

The provers memoise, so a step is recorded where it is first needed. One on a route that was then given up is
recorded too: it is true all the same.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

from formalera.domains.terms import TRUE, Term

if TYPE_CHECKING:
    from formalera.domains.polyhedra import Facts

T = TypeVar("T")
Method = Literal["rule", "isl", "z3"]


class ProofStep(NamedTuple):
    """Wherever `given` holds, `before` equals `after`."""

    goal: str
    method: Method
    rule: str
    given: Facts
    before: Term
    after: Term


_steps: dict[ProofStep, None] | None = None  # While a proof is recorded,
_goal: str | None = None  # and while it works toward a goal, as opposed to looking for a witness.


def step(rule: str, given: Facts, before: Term, after: Term, method: Method = "rule") -> Term:
    """Gives `after`."""
    if _goal is not None and _steps is not None and before is not after:
        _steps[ProofStep(_goal, method, rule, given, before, after)] = None
    return after


def by_isl(proves: Callable[[Facts, Term], bool]) -> Callable[[Facts, Term], bool]:
    """Leaves out what is given outright, or what intervals show."""

    @wraps(proves)
    def recorded(facts: Facts, condition: Term) -> bool:
        holds = proves(facts, condition)
        if _goal is not None and holds and condition not in facts.conditions and not facts.box.decide(condition):
            step("", facts, condition, TRUE, "isl")
        return holds

    return recorded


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
def recording(wanted: bool) -> Iterator[Iterable[ProofStep]]:
    global _steps
    if wanted:
        _forget()
    _steps = {} if wanted else None
    try:
        yield () if _steps is None else _steps
    finally:
        _steps = None


def _forget() -> None:
    """What an earlier proof left in a cache would not be proved again."""
    for module in [module for name, module in sys.modules.items() if name.startswith(f"{__package__}.")]:
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()
