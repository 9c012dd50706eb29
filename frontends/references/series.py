"""All that a loop put in a list, as `stack` or `cat` joins it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from formalera.domains.terms import ZERO, Term, substitute, var
from formalera.domains.theories.offsets import bounds_in, segment_of
from formalera.frontends.pytorch.aten import views
from formalera.frontends.pytorch.aten.arrays import Formula, Index, tabulate
from formalera.frontends.references.contents import variable_for
from formalera.frontends.references.merging import common, merged
from formalera.frontends.references.recurrences import NeedsUnrolling
from formalera.frontends.standins.sizes.guards import active_guards
from formalera.frontends.standins.sizes.paths import DataPath


@dataclass(frozen=True, slots=True)
class Series:
    counter: Term
    trips: Term
    entries: Sequence[tuple[DataPath, Formula | None]]  # What a pass adds, on each path.
    resolved: Callable[[Term], Term]  # Puts in what the loop's placeholders stand for.

    def joined(self, dim: int, *, stacking: bool) -> Formula:
        cases = [(path, x) for path, x in self.entries if x is not None]
        if len({(x.rank, x.dtype) for _, x in cases}) != 1 or (stacking and len(cases) < len(self.entries)):
            raise NeedsUnrolling
        if stacking:
            cases = [(path, views.unsqueeze(x, dim).read(x)) for path, x in cases]
        guards, axis = active_guards(), cases[0][1].axis(dim)
        absent = [(path, ZERO) for path, x in self.entries if x is None]
        own = [[(path, x.sizes[d]) for path, x in cases] + absent * (d == axis) for d in range(cases[0][1].rank)]
        found = [common(guards, each, [n for _, n in each if self.counter not in guards.meant(n).free]) for each in own]
        sizes = [var("@ragged") if size is None else size for size in found]  # No path's length bounds the others'.
        if any(size is None for d, size in enumerate(found) if d != axis):
            raise NeedsUnrolling
        present = dict(cases)  # A path that adds nothing may have any element.
        x = merged(guards, [(path, present.get(path, cases[0][1])) for path, _ in self.entries], sizes)
        x = replace(x, element=self.resolved(x.element))
        if found[axis] is None:
            return self._packed(x, axis, own[axis])
        rows = tabulate(
            views.put(sizes, axis, self.trips, sizes[axis]),
            x.dtype,
            lambda at: substitute(x[views.put(at, axis)], {self.counter: at[axis]}),
        )
        return views.flatten(rows, axis, axis + 1).read(rows)

    def _packed(self, x: Formula, axis: int, lengths: Sequence[tuple[DataPath, Term]]) -> Formula:
        """Of pieces whose lengths are offsets[t + 1] - offsets[t], so that they add up to the offsets again."""
        guards, t = active_guards(), self.counter
        starts = [start for _, length in lengths for start in bounds_in(guards.meant(length))]
        starts = [start for start in starts if t not in (start.args[0].args[0] - t).free]
        gaps = {substitute(start, {t: t + 1}) - start: start for start in starts}
        if (gap := common(guards, lengths, [*gaps])) is None:
            raise NeedsUnrolling
        start, shift = gaps[gap], gaps[gap].args[0].args[0] - t
        first, last = (variable_for(substitute(start, {t: end})) for end in (ZERO, self.trips))

        def element(at: Index) -> Term:
            position = at[axis] + guards.meant(first)
            return substitute(x[views.put(at, axis, position - start)], {t: segment_of(start, position) - shift})

        return tabulate(views.put(x.sizes, axis, last - first), x.dtype, element)
