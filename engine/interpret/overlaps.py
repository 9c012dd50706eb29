"""Which accesses may touch one element. Intervals and residues part the n stores of an unrolled loop with no query."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import combinations

from formalera.domains.core.interval import End, Interval
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, Term, TermOp, var
from formalera.domains.terms.core import is_size, ordered
from formalera.domains.terms.polynomials import add_up, divide, monomials
from formalera.engine.interpret.events import READ, MemoryAccess

# The range of some functions of the element, such as `$1 % 1024`, over all the points of an access.
Footprint = Mapping[Term, Interval]
OFFSET = var("$offset")


def _residues(facts: Facts, index: Term) -> Iterator[tuple[int, Interval]]:
    """(m, the range of index % m). In 1024 * program + lane + 256, that is 256..511 for m = 1024."""
    parts = sorted(((int(c), m) for m, c in monomials(index).items() if m is not ONE), key=lambda part: -abs(part[0]))
    for count in range(1, len(parts) + 1):
        modulus = math.gcd(*(c for c, _ in parts[:count]))
        low = facts.box.bounds(index - add_up(m * c for c, m in parts[:count]))
        if modulus > 1 and math.isfinite(low.hi - low.lo) and low.lo // modulus == low.hi // modulus:
            yield modulus, Interval(low.lo % modulus, low.hi % modulus)


def _quotients(facts: Facts, index: Term) -> Iterator[tuple[Term, Term]]:
    """(d, index // d), for 1 and for each size that divides it into evident digits."""
    yield ONE, index
    for size in ordered(filter(is_size, index.free)) if index.op is TermOp.POLYNOMIAL else ():
        high, low = divide(index, size)
        if size not in low.free and facts.proves((low >= 0) & (low < size)):
            yield size, high


@lru_cache(maxsize=1 << 12)
def _footprint(sizes: Facts, where: Term, offset: Term, coordinates: tuple[Term, ...]) -> Footprint:
    facts, spans = sizes.assume(where), dict[Term, Interval]()
    spans.update((OFFSET % modulus, span) for modulus, span in _residues(facts, offset))
    for dim, index in enumerate(coordinates):
        for divisor, quotient in _quotients(facts, index):
            spans[key := var(f"${dim}") // divisor] = facts.box.bounds(quotient)
            spans.update((key % modulus, span) for modulus, span in _residues(facts, quotient))
    return spans


def footprint(facts: Facts, access: MemoryAccess) -> Footprint:
    return _footprint(facts, access.where, access.offset, access.coordinates)


def _disjoint(a: Footprint, b: Footprint) -> bool:
    return any(span.hi < b[key].lo or b[key].hi < span.lo for key, span in a.items() if key in b)


def lie_apart(facts: Facts, a: MemoryAccess, b: MemoryAccess) -> bool:
    """Whether no point of one touches an element that any point of the other does. False if that is not evident."""
    return a.buffer != b.buffer or _disjoint(footprint(facts, a), footprint(facts, b))


def best_key(prints: Sequence[Footprint]) -> Term | None:
    """Of those that all have, the one that tells most of them apart."""
    shared = [key for key in prints[0] if all(key in other for other in prints)]
    return max(shared, key=lambda key: len({spans[key].lo for spans in prints}), default=None)


def _swept(prints: Mapping[int, Footprint]) -> Iterator[tuple[int, int]]:
    """The pairs whose intervals meet at the best key."""
    if (key := best_key([*prints.values()])) is None:
        yield from combinations(prints, 2)
        return
    reaching: list[int] = []
    for n in sorted(prints, key=lambda n: prints[n][key].lo):
        reaching = [m for m in reaching if prints[m][key].hi >= prints[n][key].lo]
        yield from ((min(m, n), max(m, n)) for m in reaching)
        reaching.append(n)


def meetings(facts: Facts, accesses: Sequence[MemoryAccess]) -> list[tuple[MemoryAccess, MemoryAccess]]:
    """The pairs that may touch one element, and are not both reads, in the order given. A write meets itself."""
    pairs = [(n, n) for n, access in enumerate(accesses) if access.kind != READ]
    groups: dict[str, list[int]] = {accesses[n].buffer: [] for n, _ in pairs}
    for n, access in enumerate(accesses):
        groups.get(access.buffer, []).append(n)
    for group in (group for group in groups.values() if len(group) > 1):
        prints = {n: footprint(facts, accesses[n]) for n in group}
        conflicting = ((m, n) for m, n in _swept(prints) if not accesses[m].kind == accesses[n].kind == READ)
        pairs += [(m, n) for m, n in conflicting if not _disjoint(prints[m], prints[n])]
    return [(accesses[m], accesses[n]) for m, n in sorted(pairs)]


def clusters(prints: Sequence[Footprint], key: Term) -> list[tuple[End, list[int]]]:
    """Sets of positions whose intervals lie apart, rising, each with its least value."""
    found: list[tuple[End, list[int]]] = []
    reach: End = -math.inf
    for n in sorted(range(len(prints)), key=lambda n: prints[n][key].lo):
        span = prints[n][key]
        if not found or span.lo > reach:
            found.append((span.lo, []))
        found[-1][1].append(n)
        reach = max(reach, span.hi)
    return [(least, sorted(positions)) for least, positions in found]


def in_loops(facts: Facts, accesses: Sequence[MemoryAccess]) -> list[tuple[MemoryAccess, MemoryAccess]]:
    """The meetings of two accesses that a loop may run out of the order of the text."""
    return [(a, b) for a, b in meetings(facts, [access for access in accesses if access.site.counters]) if a is not b]
