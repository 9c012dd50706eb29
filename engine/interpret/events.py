"""What a launch does, each event once for all programs, iterations and lanes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from formalera.domains.core.primitives import Location, Statement
from formalera.domains.induction import System
from formalera.domains.terms import FALSE, TRUE, Term, TermOp, all_of, any_of, equal, substitute, var
from formalera.domains.terms.core import moved
from formalera.domains.values.symbolic import PROGRAMS, Shape

READ, STORE = "read", "store"  # Any other kind of access is an atomic, named by how it combines.
EXCHANGE = "exchange"
OVERWRITING = frozenset({STORE, EXCHANGE})
UNCHECKED = frozenset({TermOp.READ, TermOp.UNKNOWN, TermOp.COMPARE, TermOp.TRUNCATE})  # A Control's check stops here.
COMMUTING = frozenset({"sum", "max", "min", "and", "or", "xor"})  # Atomics of one such kind apply in any order.


@dataclass(frozen=True, slots=True)
class Site:
    """A place in a kernel, and when it runs."""

    statement: Statement | None  # None for a torch operation.
    location: Location
    order: int = 0  # In the text of the kernel, with calls inlined.
    path: Term = TRUE  # The grid, the enclosing loops and the branches taken.
    counters: tuple[Term, ...] = ()  # Of the enclosing loops, outermost first. Each counts 0, 1, ...


@dataclass(frozen=True, slots=True)
class MemoryAccess:
    site: Site
    kind: str
    buffer: str
    name: str  # What the kernel calls the buffer.
    shape: Shape
    lanes: tuple[Term, ...]
    variables: tuple[Term, ...]  # The program ids, counters and lanes. One point is one element touched.
    where: Term  # The path, the tile and the mask.
    offset: Term
    coordinates: tuple[Term, ...]  # The offset as indices of the buffer.
    value: Term  # What is read or written.
    lemma: Term = TRUE  # What trusted domains imply, wherever `where` holds.

    @property
    def programs(self) -> tuple[Term, ...]:
        return tuple(v for v in self.variables if v in PROGRAMS)

    def twin(self, *, same_program: bool) -> MemoryAccess:
        """The same access at a second point, whose variables are primed."""
        names = {v: primed(v) for v in self.variables if not (same_program and v in PROGRAMS)}

        def each(terms: tuple[Term, ...]) -> tuple[Term, ...]:
            return tuple(substitute(term, names) for term in terms)

        (where, offset, lemma), value = each((self.where, self.offset, self.lemma)), moved(self.value, names)
        site = replace(self.site, counters=each(self.site.counters))
        points = each(self.lanes), tuple(names.values()), where
        element = offset, each(self.coordinates)
        return MemoryAccess(site, self.kind, self.buffer, self.name, self.shape, *points, *element, value, lemma)


@dataclass(frozen=True, slots=True)
class Control:
    """An integer or a condition that steers the kernel: an address, a mask, a branch or a loop bound."""

    site: Site
    role: str  # Also the subject of a fault in it.
    where: Term
    term: Term


@dataclass(frozen=True, slots=True)
class Promise:
    """A condition that compiled code relies on."""

    site: Site
    violation: str  # The replay's name for its failure.
    message: str
    where: Term
    claim: Term
    subject: str = ""  # The hint.


@dataclass(frozen=True, slots=True)
class Barrier:
    site: Site


Event = MemoryAccess | Control | Promise | Barrier | System


def primed(variable: Term) -> Term:
    return var(f"{variable.data}'")


def program_at(point: Mapping[Term, int], *, twin: bool = False) -> tuple[int, int, int]:
    x, y, z = (point.get(primed(v) if twin else v, 0) for v in PROGRAMS)
    return x, y, z


def shared_loops(a: Site, b: Site) -> int:
    """How many loops enclose both sites. Either may be a twin."""
    pairs = zip(a.counters, b.counters, strict=False)
    return sum(x.data.rstrip("'") == y.data.rstrip("'") for x, y in pairs)


def orderings(first: Site, second: Site) -> list[Term]:
    """The ways in which one program runs `first` before `second`.

    Entry j: in an earlier iteration of the j-th loop that they share. The last: earlier in the text.
    """
    pairs = list(zip(first.counters, second.counters, strict=False))[: shared_loops(first, second)]
    same = [equal(a, b) for a, b in pairs]
    in_text = all_of(same) if first.order < second.order else FALSE
    return [*(all_of(same[:j]) & (a < b) for j, (a, b) in enumerate(pairs)), in_text]


def precedes(first: Site, second: Site) -> Term:
    return any_of(orderings(first, second))


def same_element(a: MemoryAccess, b: MemoryAccess) -> Term:
    same_place = all_of((equal(a.offset, b.offset), *map(equal, a.coordinates, b.coordinates)))
    return all_of((a.where, b.where, a.lemma, b.lemma, same_place))
