"""A loop that is a scan of the reference is compared with it one step at a time, from any state.

The two steps are the same function over the reals, so an error that is already in the state is carried on alike by
both. It remains to bound what each step adds. If the kernel's step adds at most F times the bound of the reference's,
then after n steps it is off by at most F times the reference's bound over those n steps. F does not compound.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import permutations, product
from typing import NamedTuple

from formalera.domains.floats.recurrences.standins import StandIns
from formalera.domains.floats.terms import WHOLE, over_the_reals
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, reals, select, substitute, var
from formalera.domains.terms.cases import is_integer_only
from formalera.domains.terms.core import BINDERS, bound_variables, rebind, rebuild, subterms, unbind
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.rounding import filled

STATE = "state of scan "  # The start of the name of a tensor that holds a scan's states.


class Demand(NamedTuple):
    """The kernel's term equals the reference's over the reals, whatever the states hold. It must be as stable."""

    facts: Facts
    kernel: Term
    reference: Term


class Scan(NamedTuple):
    """A scan of the reference. The variables of the reductions around it count as indices of its state."""

    term: Term
    outer: tuple[Term, ...]
    where: Term  # Of those variables.

    @property
    def rank(self) -> int:
        return len(self.outer) + self.term.binder.arity - 1

    def element(self, count: Term, indices: Sequence[Term]) -> Term:
        return reals.read(f"{STATE}{self.term.key}", (count, *indices))

    def opened(self, count: Term, indices: Sequence[Term]) -> tuple[Term, Term, Term]:
        """(where, initial, step), with the state before the step as an input."""
        (counter, *own), mark = bound_variables(self.term), var("%previous")
        where = all_of(part for part in conjuncts(self.term.args[0]) if counter not in part.free) & self.where
        initial, step = self.term.args[1].args

        def previous(t: Term) -> Term | None:
            return self.element(mark, (*self.outer, *t.args[1:])) if t.args[0] is mark else None

        names = dict(zip((*self.outer, *own), indices, strict=True))
        step = filled(substitute(step, {counter: mark}), previous, TermOp.PREVIOUS, self.outer)
        return substitute(where, names), substitute(initial, names), substitute(step, {**names, mark: count})


def _scans(facts: Facts, term: Term, where: Term = TRUE, bound: tuple[Term, ...] = ()) -> Iterator[tuple[Term, Scan]]:
    """Each STATE, with its scan."""
    if term.op is TermOp.STATE:
        outer = tuple(v for v in bound if v in term.args[0].free)
        inner = frozenset(bound) - set(outer)
        box = all_of(c for c in conjuncts(where) if is_integer_only(c) and c.free.isdisjoint(inner))
        yield term, Scan(term.args[0], outer, box)
    elif term.op in BINDERS and TermOp.STATE in term.ops:
        variables, inside, body = unbind(term, facts.free.union(bound))
        yield from _scans(facts, body, where & inside, (*bound, *variables))
    elif TermOp.STATE in term.ops:
        yield from (found for arg in dict.fromkeys(term.args) for found in _scans(facts, arg, where, bound))


class _Pairing:
    def __init__(self, standins: StandIns, facts: Facts, reference: Term) -> None:
        self.standins, self.facts = standins, facts
        self.scans = dict(_scans(facts, reference))
        self.claims: list[Demand] = []
        self.counts: set[tuple[Scan, Term]] = set()
        self._found: dict[object, tuple[Scan, tuple[int, ...]] | None] = {}

    def loop(self, unknown: Term) -> Term | None:
        """The element of a scan that this value of a loop is proved to be. Lanes beside the scan stay 0."""
        system, variable = self.standins.named.get(unknown.cause, (None, None))
        if system is None or variable is None or system.kind != "loop" or unknown.sort is not Sort.REAL:
            return None
        skipped, given = len(system.scope) + 2, unknown.args[len(unknown.args) - len(variable.lanes) :]
        uses = [t.args[skipped:] for t in subterms(variable.next, TermOp.UNKNOWN) if t.cause == variable.running]
        moves = [
            d
            for d, lane in enumerate(variable.lanes)
            if any(use[d] is not lane for use in uses) or not given[d].free <= self.facts.free
        ]
        fixed = dict(zip(system.scope, unknown.args[1:], strict=False))
        fixed |= {lane: given[d] for d, lane in enumerate(variable.lanes) if d not in moves and lane is not ZERO}
        total = substitute(system.everything.count, fixed)
        count = self.facts.simplify(unknown.args[skipped - 1] if unknown.cause == variable.running else total)
        if not all(index.free <= self.facts.free for index in fixed.values()):
            return None
        steps = count if count.free <= self.facts.free else total
        key = variable, steps, *fixed.values()
        if key not in self._found:
            fitting = (scan for scan in dict.fromkeys(self.scans.values()) if self._fits(scan, moves, count))
            pairs = product(fitting, permutations(moves))
            self._found[key] = next((pair for pair in pairs if self._holds(unknown, fixed, steps, *pair)), None)
        if (pair := self._found[key]) is None:
            return None
        self.counts.add((pair[0], count))
        return _held(*pair, count, given)

    def _fits(self, scan: Scan, lanes: Sequence[int], count: Term) -> bool:
        """Whether the reference reads this scan after as many steps, or one more. It spares most failing proofs."""
        counts = (self.facts.simplify(state.args[1]) for state, own in self.scans.items() if own == scan)
        gaps = (own - count for own in counts)
        return len(lanes) == scan.rank and any(gap in (ZERO, ONE) or not gap.free <= self.facts.free for gap in gaps)

    def _holds(self, unknown: Term, fixed: dict[Term, Term], steps: Term, scan: Scan, order: Sequence[int]) -> bool:
        system, variable = self.standins.named[unknown.cause]
        step, skipped = var(f"%step{scan.term.height}"), len(system.scope) + 2
        own = [var(f"%lane{scan.term.height}.{d}") for d in order]
        names = fixed | {system.counter: step} | {variable.lanes[d]: lane for d, lane in zip(order, own, strict=True)}
        where, first, later = scan.opened(step, own)
        has_origin, _, at_origin = scan.opened(step, [ZERO] * len(own))

        def before(t: Term) -> Term | None:
            return _held(scan, order, step, t.args[skipped:]) if t.cause == variable.running else None

        initial, following = (substitute(term, names) for term in (variable.initial, variable.next))
        following, tile = filled(following, before), self.facts.assume(substitute(variable.tile, names))
        running = tile.assume((step >= 0) & (step < steps))
        wanted = [Demand(tile.assume(where), initial, first), Demand(running.assume(where), following, later)]
        if not tile.proves(where):  # 0 times a value of the reference's step is 0, since that value is finite.
            beside = reals.multiply(ZERO, select(has_origin, at_origin, ZERO))
            wanted += [Demand(tile.assume(~where), initial, ZERO), Demand(running.assume(~where), following, beside)]
        claims = []
        for claim in (claim for claim in wanted if not claim.facts.is_empty()):
            if (found := by_steps(self.standins, claim)) is None:
                return False
            claims += found
        self.claims += claims
        return True

    def reference(self, term: Term, bound: tuple[Term, ...] = ()) -> Term:
        """With each state as an input. One that is a step ahead of the kernel's is that step of the state before."""
        if TermOp.STATE not in term.ops:
            return term
        if term.op in BINDERS:
            variables, where, body = unbind(term, self.facts.free.union(bound))
            return rebind(term, variables, where, self.reference(body, (*bound, *variables)))
        if term.op is not TermOp.STATE:
            return rebuild(term, [self.reference(arg, bound) for arg in term.args])
        scan, count = self.scans[term], self.facts.simplify(term.args[1])
        indices, counts = (*scan.outer, *term.args[2:]), {own for other, own in self.counts if other == scan}
        is_ahead = count not in counts and (count - 1 in counts or not count.free <= self.facts.free)
        if is_ahead:
            _, initial, step = scan.opened(count - 1, indices)
            return select(count >= 1, step, initial)
        return scan.element(count, indices) if counts else term


def _held(scan: Scan, order: Sequence[int], count: Term, lanes: Sequence[Term]) -> Term:
    indices = [lanes[d] for d in order]
    return select(scan.opened(count, indices)[0], scan.element(count, indices), ZERO)


def _jumps_at_a_state(term: Term) -> bool:
    """A state is not exact, though it is read as an input."""
    calls = subterms(term, TermOp.FUNCTION, TermOp.TRUNCATE)
    jumps = (t for t in calls if t.op is TermOp.TRUNCATE or t.name in WHOLE)
    return any(read.name.startswith(STATE) for jump in jumps for read in subterms(jump, TermOp.READ))


def by_steps(standins: StandIns, claim: Demand) -> list[Demand] | None:
    """Claims with no scan in them that imply this one, whose own form comes last. None if the two are not paired."""
    facts, kernel, reference = claim.facts, claim.facts.simplify(claim.kernel), claim.reference
    claims = list[Demand]()
    while TermOp.STATE in reference.ops:
        pairing = _Pairing(standins, facts, reference)
        kernel = filled(kernel, pairing.loop)
        if not pairing.counts:
            return None
        reference = pairing.reference(reference)
        claims += pairing.claims
    kernel = facts.simplify(standins.resolved(kernel))
    is_equal = not _jumps_at_a_state(kernel) and standins.lemmas.equal(facts, *map(over_the_reals, (kernel, reference)))
    return [*claims, Demand(facts, kernel, reference)] if is_equal else None
