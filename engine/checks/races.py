"""Races: two accesses to one element, one of them a write, in an order that nothing fixes.

Programs run in any order. So do the lanes of one program, between barriers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from formalera.domains.core.primitives import Block, Loop, Op, Primitive, While, pointee_of, statements
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, Term, all_of, any_of, equal, within_box
from formalera.domains.terms.logic import conjuncts
from formalera.engine.checks.compiled.ordinary import DEFAULTS, may_pipeline
from formalera.engine.checks.compiled.threads import Pair, check_prefetch, check_same_lane, op_of
from formalera.engine.checks.symptoms import Collision
from formalera.engine.interpret.events import (
    COMMUTING,
    OVERWRITING,
    READ,
    STORE,
    MemoryAccess,
    Site,
    orderings,
    precedes,
    primed,
    same_element,
    shared_loops,
)
from formalera.engine.interpret.marks import keeps_load
from formalera.engine.interpret.memory import KnownWrite
from formalera.engine.interpret.overlaps import meetings
from formalera.engine.ir.compiler import Unit
from formalera.engine.ir.dataflow import fans_out, is_used, may_change_layout, reaches, waits_for
from formalera.engine.ir.obligations import Obligation, Undecided, unless_impossible
from formalera.engine.ir.verdict import Code
from formalera.engine.lowering import Lowered

EQUAL_STORES = "overlapping stores write equal values"
ATOMIC_ORDER = "float atomics may be applied in any order"
_EXCHANGING = frozenset({Primitive.FOLD, Primitive.SCAN, Primitive.COMBINE, Primitive.DOT})


def _unfenced(first: MemoryAccess, second: MemoryAccess, barriers: Sequence[Site]) -> Term:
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


def _equal_stores(a: KnownWrite, b: KnownWrite) -> bool:
    if not (a.writers_agree and b.writers_agree):
        return False
    both = a.facts.assume(within_box(a.targets, a.tensor.sizes) & a.where & b.where)
    return a is b or both.simplify(a.value) is both.simplify(b.value)


def _may_be_a_protocol(program: Block, a: MemoryAccess, b: MemoryAccess) -> bool:
    """Atomics that look at what they find, as a lock or a ticket does, may be right in every order."""
    looks = (x.kind == "cas" or is_used(program, op_of(x)) for x in (a, b))
    return {a.kind, b.kind}.isdisjoint({READ, STORE}) and any(looks)


def _stays_in_step(other: MemoryAccess, write: KnownWrite) -> bool:
    """Whether each point of `other` touches the one element that the same point of a one-to-one write does."""
    mine = write.write
    alike = (mine.variables, mine.coordinates) == (other.variables, other.coordinates)
    return alike and set(conjuncts(mine.where)) <= set(conjuncts(other.where)) and write.has_one_writer


def _is_tma(access: MemoryAccess) -> bool:
    return pointee_of(op_of(access)).tma


def _may_wait(program: Block, a: MemoryAccess, b: MemoryAccess, units: Sequence[Unit]) -> bool:
    """Whether the write may come after the read with no barrier: it needs the value, or the warps exchange others."""
    if READ not in (a.kind, b.kind) or all(unit.variant.options.get("num_warps") == 1 for unit in units):
        return True
    read, write = (a, b) if a.kind == READ else (b, a)
    between = [*statements(program)][read.site.order : write.site.order if write.site.order > read.site.order else None]
    exchanges = any(isinstance(op, Op) and op.primitive in _EXCHANGING for op in between)
    return exchanges or reaches(program, op_of(read), op_of(write))


def _follows_its_read(facts: Facts, program: Block, read: MemoryAccess, write: MemoryAccess, meeting: Term) -> bool:
    """Whether the text computes the write of a lane from its read, in the same iteration."""
    if read.site.order > write.site.order or not waits_for(program, op_of(write), op_of(read)):
        return False
    loops = write.site.counters[: shared_loops(read.site, write.site)]
    return not loops or facts.assume(meeting & ~all_of(equal(primed(trip), trip) for trip in loops)).is_empty()


@dataclass(frozen=True, slots=True)
class Races:
    """The accesses of one launch."""

    facts: Facts
    stage: int
    lowered: Lowered
    units: Sequence[Unit]  # The configs that run it.
    writes: Mapping[MemoryAccess, KnownWrite]
    barriers: Sequence[Site]

    def among(self, accesses: Sequence[MemoryAccess]) -> Iterator[Obligation | str]:
        """Yields the assumptions that it makes too."""
        writes = self.writes
        for a, b in meetings(self.facts, accesses):
            if a is b and writes[a].has_one_writer:
                continue
            if a.kind == b.kind and a.kind in COMMUTING:
                if a.kind == "sum" and writes[a].tensor.dtype.is_float:
                    yield ATOMIC_ORDER
            else:
                yield from self._between(a, b)

    def _is_possible(self, conflict: Term) -> bool:
        return conflict is not FALSE and not self.facts.assume(conflict).is_empty()

    def _between(self, a: MemoryAccess, b: MemoryAccess) -> Iterator[Obligation | str]:
        """In each conflict, one of the two accesses is a twin."""
        write = b if b.kind != READ else a
        in_step = _stays_in_step(a if write is b else b, self.writes[write])
        elsewhere = any_of(~equal(axis, primed(axis)) for axis in a.programs)
        if not in_step:
            yield from self._race("programs", a, b, elsewhere & same_element(a.twin(same_program=False), b))
        for first, second in dict.fromkeys([(a, b), (b, a)]):
            twin = first.twin(same_program=True)
            one_lane = all_of(map(equal, twin.lanes, second.lanes)) if a.shape == b.shape else FALSE
            together = all_of(map(equal, twin.site.counters, second.site.counters)) if a is b else FALSE
            meeting = (_unfenced(first, second, self.barriers) | together) & same_element(twin, second)
            results = [*self._race("lanes", a, b, FALSE if in_step and a.shape == b.shape else meeting & ~one_lane)]
            yield from results
            if not any(isinstance(result, Obligation) for result in results):
                early = [*self._despite_barriers(first, second)]
                yield from early or self._in_one_lane(first, second, meeting & one_lane)

    def _race(self, who: str, a: MemoryAccess, b: MemoryAccess, conflict: Term) -> Iterator[Obligation | str]:
        if not self._is_possible(conflict):
            return
        write, program = b if b.kind != READ else a, self.lowered.program
        code = Code.RACE_BETWEEN_PROGRAMS if who == "programs" else Code.RACE_BETWEEN_LANES
        if self._are_equal_stores(a, b):
            yield EQUAL_STORES
        elif _may_be_a_protocol(program, a, b):
            message = f"atomics on {write.name} depend on their order"
            yield self._unreplayable(code, write, message, conflict, "which is not modelled")
        else:
            symptom = Collision(self.stage, a.site, b.site, who == "programs", _may_wait(program, a, b, self.units))
            message = f"{who} race on {write.name}"
            yield from unless_impossible(self.facts, conflict, code, message, write.site.location, symptom, write.name)

    def _are_equal_stores(self, a: MemoryAccess, b: MemoryAccess) -> bool:
        return a.kind == b.kind and a.kind in OVERWRITING and _equal_stores(self.writes[a], self.writes[b])

    def _unreplayable(self, code: Code, write: MemoryAccess, message: str, conflict: Term, why: str) -> Obligation:
        """For a race that no replay can show."""
        at = write.site.location
        doubt = Undecided(f"{message}, {why}", at)
        return Obligation(code, message, at, self.facts.condition & conflict, None, doubt)

    def _despite_barriers(self, first: MemoryAccess, second: MemoryAccess) -> Iterator[Obligation]:
        """A write, and a later access that the copy engine or the pipeliner may take ahead of it."""
        if first.kind == READ:
            return
        by_tma = _is_tma(first) or (_is_tma(second) and second.kind == READ)
        if not (by_tma or (second.kind == READ and self._is_pipelined(first, second))):
            return
        twin = first.twin(same_program=True)
        later = precedes(twin.site, second.site) & same_element(twin, second)
        if not self._is_possible(later):
            return
        if not by_tma and self._is_possible(later := self._in_a_run(first, second, later)):
            yield from check_prefetch(self.facts, Pair(self.stage, first, second, later, self.units))
        elif by_tma and not self._are_equal_stores(first, second):
            message = f"a descriptor's access to {first.name} races with another of its program"
            why = "as no barrier orders the copy engine: use two launches"
            yield self._unreplayable(Code.RACE_WITH_PREFETCH, first, message, later, why)

    def _loops_around(self, a: MemoryAccess, b: MemoryAccess) -> list[Loop | While]:
        loops = (s for s in statements(self.lowered.program) if isinstance(s, Loop | While))
        return [loop for loop in loops if {op_of(a), op_of(b)} <= {*statements((loop,))}]

    def _is_pipelined(self, write: MemoryAccess, read: MemoryAccess) -> bool:
        loops = self._loops_around(write, read) if shared_loops(write.site, read.site) else ()
        return any(isinstance(loop, Loop) and may_pipeline(loop, self.lowered) for loop in loops)

    def _in_a_run(self, write: MemoryAccess, read: MemoryAccess, later: Term) -> Term:
        """A load is moved only within one run of its innermost loop, unless the loops are fused."""
        if "flatten" in self.lowered.features:
            return later
        if shared_loops(write.site, read.site) < len(read.site.counters):
            return FALSE
        return later & all_of(equal(primed(trip), trip) for trip in read.site.counters[:-1])

    def _needs_what_it_read(self, read: MemoryAccess, write: MemoryAccess, meeting: Term) -> bool:
        program, unit = self.lowered.program, self.units[0]
        if not _follows_its_read(self.facts, program, read, write, meeting):
            return False
        buffers = tuple(unit.buffers.values())
        return keeps_load(program, unit.variant.grid, self.facts, buffers, op_of(read), op_of(write))

    def _in_one_lane(self, first: MemoryAccess, second: MemoryAccess, meeting: Term) -> Iterator[Obligation | str]:
        """One statement has one layout, and so do all scalars."""
        program = self.lowered.program
        read = next((access for access in (first, second) if access.kind == READ), None)
        if first is second or meeting is FALSE or (read and not is_used(program, op_of(read))):
            return
        if first is read and _is_tma(first) and not self._is_pipelined(first, first):
            return  # Every thread waits for the copy where it stands.
        # One thread stores an element, but every warp that it is broadcast to loads it.
        threads = 32 * max(unit.variant.options.get("num_warps", DEFAULTS["num_warps"]) for unit in self.units)
        spreads = read is not None and fans_out(program, op_of(read), threads)
        if not spreads and max(first.shape, default=1) == 1:
            return
        moves = read is not None and may_change_layout(
            program, op_of(read), op_of(second if read is first else first), threads
        )
        if not (spreads or moves) and first is read and self._needs_what_it_read(first, second, meeting):
            return
        if not self._is_possible(meeting):
            return
        if self._are_equal_stores(first, second):
            yield EQUAL_STORES
        else:
            is_matrix = read is not None and sum(n > 1 for n in first.shape) > 1
            pair = Pair(self.stage, first, second, meeting, self.units)
            yield from check_same_lane(self.facts, pair, spreads=spreads, moves=moves or is_matrix)
