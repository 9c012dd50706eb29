"""The conditions on the sizes that a trace has relied on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, ZERO, Term, TermOp, all_of, substitute
from formalera.domains.terms.core import ordered, rebuild, rewritten
from formalera.domains.terms.logic import conjuncts, truth
from formalera.frontends.standins.base.recording import here, refuse
from formalera.frontends.standins.sizes.paths import DataPath

PROBED = "?"  # Starts the name of a variable that a probing call makes.
READ_FLOAT = "@float"  # Variables are integers. One that stands for a float is wrapped in an OPAQUE of this name.
NEEDS_A_NUMBER = "code that needs a tensor's element as a plain number is not modelled"


def _unwrapped(term: Term) -> Term:
    return term.args[0] if term.name == READ_FLOAT else term


@dataclass
class Guards:
    domain: Facts  # Terms are simplified under this alone, so that they come out alike in every region.
    example: Mapping[Term, int]
    decided: dict[Term, bool | None]  # What the domain says of each condition, shared between traces.
    conditions: dict[Term, None] = field(default_factory=dict)  # In the order met. All hold at the example.
    pinned: set[Term] = field(default_factory=set)  # Sizes that Python needed as plain numbers.
    lines: dict[Term, Location] = field(default_factory=dict)  # Where it first needed each.
    items: dict[Term, int] = field(default_factory=dict)  # Integers read from tensors, each with an example.
    item_bounds: Term = TRUE  # What is known of those.
    # In a reference, the term that each of those stands for, and the way that the call takes through tests of them.
    meanings: dict[Term, Term] = field(default_factory=dict)
    path: DataPath | None = None
    reads_data: bool = False  # Whether it has read any. The counter of a loop is there too, and stands for itself.

    @property
    def values(self) -> Mapping[Term, int]:
        return {**self.example, **self.items} if self.items else self.example

    @property
    def sizes(self) -> dict[Term, Term]:
        """What stands for each size in a call: itself, or a plain 0, which has a domain of its own."""
        return {size: ZERO if not n and size in self.domain.pinned else size for size, n in self.example.items()}

    @property
    def named(self) -> dict[str, int]:
        """The example, as a Plan has it."""
        return {size.name: value for size, value in self.example.items() if not size.name.startswith(PROBED)}

    def afresh(self) -> Guards:
        """For another call at the same sizes, which has relied on nothing yet."""
        return Guards(self.domain, self.example, self.decided)

    def meant(self, term: Term) -> Term:
        """With the term that each integer from a tensor stands for."""
        items = {v: self.meanings[v] for v in term.free if self.meanings.get(v, v) is not v} if self.meanings else {}
        term = substitute(term, items) if items else term
        return rewritten(term, TermOp.OPAQUE, _unwrapped) if items else term

    def _path_for(self, term: Term) -> DataPath | None:
        return None if not self.meanings or term.free.isdisjoint(self.meanings) else self.path

    def outcome(self, condition: Term, *, at_example: bool) -> bool:
        """Of a test, which is relied on from here on."""
        if path := self._path_for(condition):
            return path.take(self.meant(condition), all_of(self.conditions))
        self.rely_on(condition if at_example else ~condition)
        return at_example

    def is_evident(self, condition: Term, *, at_example: bool) -> bool:
        return (at_example or self._path_for(condition) is not None) and self.decide(condition) is True

    def value(self, term: Term, at_example: int) -> int:
        """Of an integer, which is relied on from here on."""
        if (path := self._path_for(term)) and (span := path.facts.bounds(self.meant(term))).lo == span.hi:
            return int(span.lo)
        self.pin(term, at_example)
        return at_example

    def _check_is_about_sizes(self, term: Term) -> None:
        if not term.free.isdisjoint(self.items):
            refuse(NEEDS_A_NUMBER if self.meanings else "a branch or a size that depends on `.item()` is not modelled")

    def decide(self, condition: Term) -> bool | None:
        if condition is TRUE or condition is FALSE:
            return condition is TRUE
        if path := self._path_for(condition):
            return path.decide(self.meant(condition))
        if condition not in self.decided:
            self.decided[condition] = self.domain.decide(self.domain.simplify(condition))
        return self.decided[condition]

    def rely_on(self, condition: Term) -> None:
        is_about_items = not (self.item_bounds is TRUE or condition.free.isdisjoint(self.items))
        if is_about_items and self.domain.assume(self.item_bounds).proves(condition):
            return
        self._check_is_about_sizes(condition)
        self.conditions.update(dict.fromkeys(conjuncts(self._open_part(self.domain.simplify(condition)))))

    def _open_part(self, condition: Term) -> Term:
        """Without what the domain decides. torch's tests of strides are long, and say little."""
        if condition.op in (TermOp.AND, TermOp.OR):
            condition = rebuild(condition, [self._open_part(part) for part in condition.args])
        outcome = self.decide(condition)
        return condition if outcome is None else truth(outcome)

    def pin(self, term: Term, value: int) -> None:
        self._check_is_about_sizes(term)
        # Two bounds, so that what remains on either side is convex.
        exactly = (term >= value) & (term <= value)
        if self.decide(exactly) is not True:
            self.pinned |= term.free
            self.lines.update({size: here() for size in term.free if size not in self.lines})
            self.rely_on(exactly)

    def pin_sizes(self, term: Term) -> None:
        """The fallback where no condition describes what was relied on."""
        self._check_is_about_sizes(term)
        for size in ordered(term.free):
            self.pin(size, self.example[size])


GUARDS: ContextVar[Guards | None] = ContextVar("guards", default=None)


def active_guards() -> Guards:
    """For code that runs only during a traced call."""
    guards = GUARDS.get()
    assert guards is not None
    return guards


@contextmanager
def undone_on_error() -> Iterator[None]:
    """For an attempt whose failure changes nothing: what it relied on is then relied on no longer."""
    guards = active_guards()
    before = dict(guards.conditions), set(guards.pinned)
    try:
        yield
    except Exception:
        guards.conditions, guards.pinned = before
        raise
