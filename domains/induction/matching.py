"""A loop whose step mixes the lanes of its state has no closed form. It is matched to a scan of the spec.

By induction the two agree on the scan's elements, and the loop's other lanes stay finite, if that is
true at first and both steps keep it so. Then both become the same atom.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

from formalera.domains.induction.system import System, Variable
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Term, TermOp, all_of, reals, select, substitute, var
from formalera.domains.terms.core import bound_variables, subterms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.rounding import filled

Equal = Callable[[Facts, Term, Term], bool]
_STEP = var("%step")


def _opened(scan: Term, count: Term, indices: Sequence[Term]) -> tuple[Term, Term, Term]:
    """(where, initial, step), with the state before the step as an atom."""
    names = dict(zip(bound_variables(scan), (count, *indices), strict=True))
    counter, (initial, step) = bound_variables(scan)[0], scan.args[1].args
    where = all_of(part for part in conjuncts(scan.args[0]) if counter not in part.free)
    own = var("%own")
    step = substitute(step, {**names, counter: own})
    step = filled(step, lambda t: atom_of(scan, t.args) if t.args[0] is own else None, TermOp.PREVIOUS)
    return substitute(where, names), substitute(initial, names), substitute(step, {own: count})


def atom_of(scan: Term, place: Sequence[Term]) -> Term:
    return reals.opaque(f"scan{id(scan)}", place)


class Match:
    """The lanes of a variable, in one program, along the dimensions that its step mixes."""

    def __init__(self, system: System, variable: Variable, unknown: Term, facts: Facts, equal: Equal) -> None:
        self.system, self.variable, self.facts, self.equal = system, variable, facts, equal
        lanes, skipped = variable.lanes, len(system.scope) + 2
        uses = [t.args[skipped:] for t in subterms(variable.next, TermOp.UNKNOWN) if t.data == variable.running]
        self.mixed = [d for d, lane in enumerate(lanes) if any(use[d] is not lane for use in uses)]
        given = unknown.args[len(unknown.args) - len(lanes) :]
        self.fixed = dict(zip(system.scope, unknown.args[1:], strict=False))
        self.fixed |= {lane: given[d] for d, lane in enumerate(lanes) if d not in self.mixed and lane is not ZERO}
        if unknown.data == variable.running:
            self.count = unknown.args[skipped - 1]
        else:
            self.count = facts.simplify(substitute(system.everything.count, self.fixed))

    @property
    def key(self) -> tuple[object, ...]:
        return self.variable, self.count, *self.fixed.values()

    def value(self, scan: Term, order: Sequence[int], count: Term, lanes: Sequence[Term]) -> Term:
        indices = [lanes[d] for d in order]
        other = reals.opaque(f"beside{self.variable.running.serial}", (count, *self.fixed.values(), *indices))
        return select(_opened(scan, count, indices)[0], atom_of(scan, (count, *indices)), other)

    def candidates(self, scans: Sequence[Term]) -> Iterator[tuple[Term, tuple[int, ...]]]:
        if not any(v.data.startswith("'") for term in (self.count, *self.fixed.values()) for v in term.free):
            for scan in scans:
                yield from ((scan, order) for order in permutations(self.mixed) if len(order) == scan.data[0] - 1)

    def holds(self, scan: Term, order: Sequence[int], resolve: Callable[[Term], Term]) -> bool:
        variable, skipped = self.variable, len(self.system.scope) + 2
        names = self.fixed | {self.system.counter: _STEP} | {variable.lanes[d]: var(f"%lane{d}") for d in self.mixed}
        lanes = tuple(substitute(lane, names) for lane in variable.lanes)
        where, first, step = _opened(scan, _STEP, [lanes[d] for d in order])

        def before(t: Term) -> Term | None:
            return self.value(scan, order, _STEP, t.args[skipped:]) if t.data == variable.running else None

        initial, own = (resolve(filled(substitute(t, names), before)) for t in (variable.initial, variable.next))
        tile = self.facts.assume(substitute(variable.tile, names))
        running = tile.assume((_STEP >= 0) & (self.count > _STEP))
        claims = [(tile, initial, first), (running, own, step)]
        agree = (self.equal(f.assume(where), f.assume(where).simplify(term), spec) for f, term, spec in claims)
        finite = (self.equal(f, reals.multiply(ZERO, select(where, spec, term)), ZERO) for f, term, spec in claims)
        return all(agree) and all(finite)


def unfolded(scan: Term, place: Sequence[Term]) -> Term:
    """The scan's last step, for a count that is at least 1."""
    return _opened(scan, place[0] - 1, place[1:])[2]
