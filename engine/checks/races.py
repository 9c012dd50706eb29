"""Races: two accesses to one element, one of them a write, in an order that nothing fixes.

Programs run in any order. So do the lanes of one program, between barriers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import combinations_with_replacement

from formalera.domains.interval import Interval
from formalera.domains.polyhedra import Facts
from formalera.domains.primitives import Block, Op
from formalera.domains.terms import FALSE, Term, all_of, any_of, equal, within_box
from formalera.domains.terms.logic import conjuncts
from formalera.engine.checks.suspicion import Doubt, Suspicion, unless_impossible
from formalera.engine.dataflow import fans_out, is_used
from formalera.engine.interpreter.events import (
    COMMUTING,
    OVERWRITING,
    READ,
    STORE,
    Access,
    Site,
    orderings,
    primed,
    same_element,
)
from formalera.engine.memory import Piece
from formalera.engine.witnesses import confirm

EQUAL_STORES = "overlapping stores write equal values"
OWN_RELOAD = "a lane that reloads its own store with no barrier sees it"
ATOMIC_ORDER = "float atomics may be applied in any order"


def _unfenced(first: Access, second: Access, barriers: Sequence[Site]) -> Term:
    """When a twin of `first` runs before `second` in one program, with no barrier sure to lie between."""

    def runs_with(barrier: Site, site: Site) -> bool:
        return set(conjuncts(barrier.path)) <= set(conjuncts(site.path))

    after = [b for b in barriers if b.order > first.site.order and runs_with(b, first.site)]
    before = [b for b in barriers if b.order < second.site.order and runs_with(b, second.site)]
    *earlier_iteration, same_iteration = orderings(first.twin(same_program=True).site, second.site)
    ways = [
        way
        for counter, way in zip(second.site.counters, earlier_iteration, strict=False)
        if not any(counter in barrier.counters for barrier in after + before)
    ]
    fenced = any(first.site.order < barrier.order < second.site.order for barrier in after + before)
    return any_of(ways) | (FALSE if fenced else same_iteration)


def _equal_stores(a: Piece, b: Piece) -> bool:
    if not (a.writers_agree and b.writers_agree):
        return False
    both = a.facts.assume(within_box(a.targets, a.tensor.sizes) & a.where & b.where)
    return a is b or both.simplify(a.value) is both.simplify(b.value)


def _op(access: Access) -> Op:
    assert isinstance(access.site.statement, Op)
    return access.site.statement


def _may_be_a_protocol(program: Block, a: Access, b: Access) -> bool:
    """Atomics that look at what they find, as a lock or a ticket does, may be right in every order."""
    looks = (x.kind == "cas" or is_used(program, _op(x)) for x in (a, b))
    return {a.kind, b.kind}.isdisjoint({READ, STORE}) and any(looks)


def _stays_in_step(other: Access, write: Piece) -> bool:
    """Whether each point of `other` touches the one element that the same point of a one-to-one write does."""
    mine = write.write
    alike = (mine.variables, mine.coordinates) == (other.variables, other.coordinates)
    return alike and set(conjuncts(mine.where)) <= set(conjuncts(other.where)) and write.has_one_writer


@lru_cache(maxsize=1 << 10)
def _spans(facts: Facts, where: Term, coordinates: tuple[Term, ...]) -> tuple[Interval, ...]:
    return tuple(map(facts.assume(where).box.bounds, coordinates))


def _lie_apart(facts: Facts, a: Access, b: Access) -> bool:
    """By the intervals of one coordinate. That settles most pairs of an unrolled loop."""
    first, second = (_spans(facts, access.where, access.coordinates) for access in (a, b))
    return any((x & y).is_empty for x, y in zip(first, second, strict=True))


def _conflicts(
    program: Block, a: Access, b: Access, barriers: Sequence[Site], *, in_step: bool
) -> Iterator[tuple[str, Term]]:
    """Who may conflict, and when. In each condition, one of the two accesses is a twin."""
    elsewhere = any_of(~equal(axis, primed(axis)) for axis in a.programs)
    yield "programs", FALSE if in_step else elsewhere & same_element(a.twin(same_program=False), b)
    for first, second in dict.fromkeys([(a, b), (b, a)]):
        twin = first.twin(same_program=True)
        one_lane = all_of(map(equal, twin.lanes, second.lanes)) if a.shape == b.shape else FALSE
        together = all_of(map(equal, twin.site.counters, second.site.counters)) if a is b else FALSE
        meeting = (_unfenced(first, second, barriers) | together) & same_element(twin, second)
        yield "lanes", FALSE if in_step and a.shape == b.shape else meeting & ~one_lane
        if READ not in (first.kind, second.kind):
            continue
        # One thread stores an element, but every warp that it is broadcast to loads it.
        if one_lane is not FALSE and fans_out(program, _op(a if a.kind == READ else b)):
            yield "warps", meeting & one_lane
        elif second.kind == READ:
            yield "itself", meeting & one_lane


def check_races(
    facts: Facts,
    stage: int,
    program: Block,
    accesses: Sequence[Access],
    pieces: Mapping[Access, Piece],
    barriers: Sequence[Site],
) -> Iterator[Suspicion | str]:
    """Yields the assumptions that it makes too."""
    for a, b in combinations_with_replacement(accesses, 2):
        if a.buffer != b.buffer or a.kind == b.kind == READ or (a is b and pieces[a].has_one_writer):
            continue
        if a.kind == b.kind and a.kind in COMMUTING:
            if a.kind == "sum" and pieces[a].tensor.dtype.is_float:
                yield ATOMIC_ORDER
            continue
        if _lie_apart(facts, a, b):
            continue
        write = b if b.kind != READ else a
        in_step = _stays_in_step(a if write is b else b, pieces[write])
        for who, conflict in _conflicts(program, a, b, barriers, in_step=in_step):
            if conflict is FALSE or facts.assume(conflict).is_empty():
                continue
            if who == "itself":
                yield OWN_RELOAD
            elif a.kind == b.kind and a.kind in OVERWRITING and _equal_stores(pieces[a], pieces[b]):
                yield EQUAL_STORES
            elif _may_be_a_protocol(program, a, b):
                message, at = f"atomics on {write.name} depend on their order", write.site.location
                doubt = Doubt(f"{message}, which is not modelled", at)
                yield Suspicion("RACE", message, at, facts.condition & conflict, lambda scene: None, doubt)
            else:
                witness = partial(confirm.race, stage, a.site, b.site, who == "programs")
                message = f"{who} race on {write.name}"
                yield from unless_impossible(facts, conflict, "RACE", message, write.site.location, witness)
