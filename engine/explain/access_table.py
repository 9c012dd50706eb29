"""A row for each load, store and atomic: the elements that it touches, and what became of it."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from formalera.domains.core.budget import OutOfTime
from formalera.domains.core.errors import PluginError
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Term
from formalera.domains.terms.integers import unwrapped
from formalera.domains.terms.polynomials import divide
from formalera.domains.terms.printing import show
from formalera.engine.checks.symptoms import sites_of
from formalera.engine.explain.ranges import DOWN, UP, Use, bound
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.events import READ, STORE, MemoryAccess
from formalera.engine.interpret.memory import coordinates
from formalera.engine.ir.obligations import Obligation
from formalera.engine.ir.signature import Buffer
from formalera.engine.ir.verdict import AccessRow

Operation = Literal["load", "store", "atomic"]
_OPERATIONS: dict[str, Operation] = {READ: "load", STORE: "store"}


@dataclass
class _Entry:
    """One access, in every region and config."""

    tensor: Buffer
    uses: dict[tuple[Facts, Term, Term], MemoryAccess] = field(default_factory=dict)
    obligations: set[Hashable] = field(default_factory=set)  # Their keys.
    undermined: bool = False  # Its proof leans on something that was not proved.


def _concerns(obligation: Obligation, access: MemoryAccess) -> bool:
    if sites := sites_of(obligation.symptom):
        return any(site.statement is access.site.statement for site in sites)
    # A wrong or missing output is the store's, not that of a load on its line.
    return obligation.location == access.site.location and not (
        obligation.code.kind == "COUNTEREXAMPLE" and access.kind == READ
    )


def _entries(analyses: Iterable[Analysis]) -> dict[tuple[Location, Operation, str, tuple[Term, ...]], _Entry]:
    entries: dict[tuple[Location, Operation, str, tuple[Term, ...]], _Entry] = {}
    for analysis in (analysis for analysis in analyses if analysis.spec is None):
        stages = (*analysis.accesses, analysis.merged_accesses)
        accesses = [access for stage in stages for access in stage if access.site.statement]
        obligations = analysis.obligations
        # A false promise or a loop counter that overflows is a premise of the accesses around it.
        unsafe = (o for o in obligations if o.code.kind == "UNSAFE" and sites_of(o.symptom))
        undermined = any(not any(_concerns(o, access) for access in accesses) for o in unsafe)
        for access in accesses:
            tensor = analysis.memory.buffers[access.buffer]
            key = access.site.location, _OPERATIONS.get(access.kind, "atomic"), access.name, tensor.sizes
            entry = entries.setdefault(key, _Entry(tensor))
            entry.uses.setdefault((analysis.facts, access.where, access.offset), access)
            entry.obligations.update(o.key for o in obligations if _concerns(o, access))
            entry.undermined |= undermined
    return entries


def access_rows(
    usual: Iterable[Analysis], unusual: Iterable[Analysis], domain: Term, faults: Mapping[Hashable, int], complete: bool
) -> tuple[AccessRow, ...]:
    """Only without a spec. The ranges are those of the `usual` strides.

    `faults` gives each confirmed obligation's fault, by its key. `complete`: every size and step was analysed.
    """
    rows, others = [], _entries(unusual)
    for key, entry in _entries(usual).items():
        (location, operation, name, sizes), other = key, others.get(key, entry)
        entry.obligations |= other.obligations
        found = tuple(sorted({faults[one] for one in entry.obligations if one in faults}))
        safe = complete and not (entry.obligations or entry.undermined or other.undermined)
        indices = tuple(map(_expression, next(iter(entry.uses.values())).coordinates))
        with suppress(OutOfTime, PluginError):  # The verdict stands without the ranges.
            indices = _ranges(Facts.of(domain), entry)
        rows.append(AccessRow(location, operation, name, indices, tuple(map(_formula, sizes)), safe, found))
    return tuple(rows)


def _ranges(domain: Facts, entry: _Entry) -> tuple[str, ...]:
    inside, tensor = not entry.obligations, entry.tensor
    if inside and len(entry.uses) > LIMITS.tabled_uses:
        return tuple(_span(ZERO, size - 1) for size in tensor.sizes)
    uses = []
    for (facts, where, offset), access in entry.uses.items():
        where = where if inside else unwrapped(where, unsigned=True)
        if not (there := facts.assume(where)).is_empty():
            indices = access.coordinates if inside else _as_written(there, tensor, unwrapped(offset, unsigned=True))
            uses.append([Use(there, where, index) for index in indices])
    if not uses:
        return ("none",)
    ranges = []
    for size, dimension in zip(tensor.sizes, zip(*uses, strict=True), strict=True):
        ends = [(DOWN, ZERO), (UP, size - 1)]
        least, greatest = (
            bound(domain, dimension, side, end if inside or _stays(dimension, side, end) else None)
            for side, end in ends
        )
        ranges.append(_expression(dimension[0].index) if least is None or greatest is None else _span(least, greatest))
    return tuple(ranges)


def _stays(uses: Sequence[Use], side: int, end: Term) -> bool:
    return all(use.facts.proves((end - use.index) * side >= 0) for use in uses)


def _as_written(facts: Facts, tensor: Buffer, offset: Term) -> tuple[Term, ...]:
    """`row * N + column` is (row, column) even where the column runs past N, which is what the reader must see."""
    indices, rest = {}, offset
    for dim in reversed(tensor.order[1:]):
        rest, indices[dim] = divide(rest, tensor.extents[dim])
        if not rest.free:
            return coordinates(facts, tensor, offset)
    return tuple(indices.get(dim, rest) for dim in range(len(tensor.sizes)))


def _formula(term: Term) -> str:
    return re.sub(r" ([-+%]|//) ", r"\1", show(term))


def _span(least: Term, greatest: Term) -> str:
    return _formula(least) if least is greatest else f"{_formula(least)}..{_formula(greatest)}"


def _expression(index: Term) -> str:
    return re.sub(r"@(\d+):\d+", r"lane\1", re.sub(r"@([xyz])\b", r"pid_\1", _formula(index)))
