"""What must hold of addresses and memory for a sum under a spin lock to be the atomic additions that stand for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, ZERO, Term, all_of, const, equal
from formalera.engine.checks.compiled.threads import op_of
from formalera.engine.interpret.events import MemoryAccess, same_element
from formalera.engine.interpret.memory import Memory
from formalera.engine.ir.errors import Unsupported
from formalera.engine.lowering.locks import LockedSection


def _share(a: MemoryAccess | None, b: MemoryAccess | None) -> Term:
    """Whether a twin of `a` has the address of `b`."""
    if not (a and b) or a.buffer != b.buffer:
        return TRUE if a is b else FALSE
    return equal(a.twin(same_program=False).offset, b.offset)


def _conditions(
    facts: Facts, memory: Memory, sections: Sequence[LockedSection], accesses: Sequence[MemoryAccess]
) -> Iterator[tuple[bool, MemoryAccess, str]]:
    def never(condition: Term) -> bool:
        return facts.assume(condition).is_empty()

    def starts_at(access: MemoryAccess, value: Term) -> bool:
        return facts.assume(access.where).simplify(memory.read(access.buffer, access.coordinates)) is value

    of = {op_of(access): access for access in accesses}
    sections = [section for section in sections if section.acquire in of]  # Some may never run.
    locks = {of[section.acquire]: section for section in sections}
    guard = {of[op]: lock for lock, s in locks.items() for op in (*s.additions, *s.flags.values())}
    flag_of = {of[op]: of[flag] for section in sections for op, flag in section.flags.items()}
    flags = set(flag_of.values())
    for lock, section in locks.items():
        yield starts_at(lock, const(section.free)), lock, f"the lock in {lock.name} may not start free"
    for access in (*flag_of, *flag_of.values()):
        yield starts_at(access, ZERO), access, f"{access.name} may not start at 0, as a flag and its sum must"
    for a, b in product([*locks, *guard], accesses):
        if a.buffer != b.buffer or never(meeting := same_element(a.twin(same_program=False), b)):
            continue
        if a in locks:
            yield b in locks, b, f"another access may touch the lock in {a.name}"
            continue
        alike = b in guard and (a in flags) == (b in flags)
        exclusive = alike and never(meeting & ~(_share(guard[a], guard[b]) & _share(flag_of.get(a), flag_of.get(b))))
        yield exclusive, b, f"an element of {a.name} may be touched without its lock"
        if guard[a] is guard[b]:  # The lock does not order the lanes of its holder.
            twin = a.twin(same_program=True)
            apart = ~all_of(map(equal, twin.lanes, b.lanes)) if a is b else TRUE
            together = all_of(map(equal, twin.site.counters, b.site.counters)) & same_element(twin, b)
            yield never(together & apart), b, f"two lanes may add to one element of {a.name}"


def require_locks_hold(
    facts: Facts, memory: Memory, sections: Sequence[LockedSection], accesses: Sequence[MemoryAccess]
) -> None:
    """Raises Unsupported, since the program that was run is otherwise not the kernel's."""
    for holds, access, doubt in _conditions(facts, memory, sections, accesses):
        if not holds:
            raise Unsupported(f"this use of a spin lock is not modelled: {doubt}", access.site.location)
