"""A running mean and variance, by Welford's update or by Chan's merge of two groups.

Each step must equal Chan's over the reals, and must be built so that only differences of two points are squared.
Along any tree over n values, the mean is then off by O(n u) * mean|x|, and the sum of squares by
O(n u log n) * sum(|x - mean| * (mean|x| + |x - mean|)) (after Chan, Golub and LeVeque, 1983). So the two-pass formula
stands in for it, with that many roundings.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple

from formalera.domains.core.accuracy import NEAREST, Accuracy
from formalera.domains.floats.loops import linear_step, started
from formalera.domains.floats.recurrences.merges import NEW, OLD, Triple, is_well_built
from formalera.domains.floats.recurrences.steps import Update, addends, coarsest, signed
from formalera.domains.floats.terms import bare, over_the_reals
from formalera.domains.induction import Iterations
from formalera.domains.induction.cells import Cell
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.powers import TooLarge
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, TermOp, equal, reals, select, substitute, var
from formalera.domains.terms import core as terms
from formalera.domains.terms.cases import case_conditions, is_integer_only, is_masked, number_of
from formalera.domains.terms.core import fresh, subterms, unbind
from formalera.domains.terms.logic import exists
from formalera.domains.terms.ops import FloatOperation

_MOST_VALUES = 2**40  # No device holds more.


class Sample(NamedTuple):
    """The values `each`, at the points of a set. An empty group has the mean 0."""

    variables: tuple[Term, ...]
    where: Term
    each: Term
    roundings: tuple[FloatOperation, ...] = ()  # On the longest path to its moments.

    def renamed(self, taken: frozenset[Term]) -> Sample:
        variables = fresh(len(self.variables), taken | self.where.free | self.each.free)
        return self.at(dict(zip(self.variables, variables, strict=True)))._replace(variables=variables)

    def at(self, names: Mapping[Term, Term]) -> Sample:
        return self._replace(where=substitute(self.where, names), each=substitute(self.each, names))

    @property
    def size(self) -> Term:
        return reals.total(self.variables, self.where, ONE)


def moment(p: Update, facts: Facts, group: Sample, *, second: bool) -> Term:
    """The mean, or the sum of the squared distances from it."""
    worst, inside = coarsest(group.roundings), facts.assume(group.where)
    depth = sum(max(operation.repeats, 1) for operation in group.roundings)
    n = min(math.prod(span.hi - span.lo + 1 for span in map(inside.bounds, group.variables)), _MOST_VALUES)
    weight = 2 * max(r.accuracy.relative for r in group.roundings) * n * (math.log2(2 * n) if second else 1)
    once, somewhere = worst._replace(repeats=1, accuracy=NEAREST), exists(group.variables, group.where)
    often = once._replace(repeats=depth, accuracy=Accuracy(max(weight / depth, 1), mode="approx"))
    count = p.count(facts.assume(somewhere), group.variables, group.where)
    total = reals.computed(reals.total(group.variables, group.where, group.each), often)
    mean = reals.computed(reals.divide(total, count), once)
    if not second:
        return select(somewhere, mean, ZERO)
    gap = reals.computed(reals.subtract(group.each, mean), once)
    square = reals.computed(reals.multiply(gap, gap), once)
    return reals.computed(reals.total(group.variables, group.where, square), once._replace(repeats=depth))


def _merged(a: Triple, b: Triple) -> Triple:
    if ZERO in (a.size, b.size):
        return a if b.size is ZERO else b
    count, gap = a.size + b.size, reals.subtract(b.mean, a.mean)
    moved = reals.multiply(gap, reals.divide(b.size, count))
    between = reals.multiply(reals.multiply(gap, moved), a.size)
    return Triple(reals.add(a.mean, moved), reals.add(reals.add(a.spread, b.spread), between), count)


_EMPTY = Triple(ZERO, ZERO, ZERO)
Known = Callable[[Facts, Term, Term | None], Sample | None]  # The group whose mean and spread these unknowns are.


class Moments:
    """The roles of the cells follow from what each depends on: the count on itself, and the mean on that too."""

    def __init__(self, p: Update, known: Known, resolve: Callable[[Term], Term]) -> None:
        self.p, self.known, self.resolve = p, known, resolve
        cells = sorted(p.cells, key=lambda cell: len(p.state_in(cell.next) | {cell.state}))
        has_count = not p.is_loop or (len(cells) > 1 and self._increment(cells[0]) is not None)
        self.count = cells.pop(0) if has_count else None
        self.cells = cells  # The mean, and perhaps the spread.

    def _increment(self, cell: Cell) -> Term | None:
        step = linear_step(cell.next, cell.state, self.p.has_state)
        step = step and started(step, cell.initial, self.p.facts, self.p.system.counter)[0]
        return select(step.active, step.addend, ZERO) if step and step.factor is ONE else None

    def groups(self) -> Callable[[Iterations], Sample] | None:
        p = self.p
        is_real = all(cell.state.sort is Sort.REAL for cell in self.cells)
        if not (is_real and len(self.cells) in (1, 2)) or p.cells[0] is self.count:
            return None
        if p.is_loop and any(cell.initial is not ZERO for cell in p.cells):
            return None
        with suppress(TooLarge):
            for leaf in self._leaves():
                if (group := self._group(p.facts, leaf)) and self._is_merge(leaf, group):
                    hidden = {term: reals.opaque("leaf") for term in leaf[:2] if _is_data(term)}
                    steps = [*(terms.replace(cell.next, hidden) for cell in p.cells), self.resolve(leaf.size)]
                    own = [t.operation for t in {t: None for step in steps for t in subterms(step, TermOp.FLOAT)}]
                    cost = Accuracy(sum(r.accuracy.relative for r in own), mode="approx")
                    worst = coarsest(own)._replace(repeats=2 * p.depth, accuracy=cost)
                    return partial(self._union, group._replace(roundings=(*group.roundings, worst)))
        return None

    def _union(self, group: Sample, done: Iterations) -> Sample:
        counter = self.p.system.counter
        group = group.renamed(done.count.free)
        (j,) = fresh(1, group.where.free | group.each.free | done.count.free | set(group.variables))
        group = group.at({counter: j})
        return group._replace(variables=(j, *group.variables), where=done.contains(j) & group.where)

    def _leaves(self) -> Iterator[Triple]:
        """What a step may merge into the state."""
        p, (mean, *spread) = self.p, self.cells
        if not p.is_loop:
            assert self.count is not None
            yield Triple(mean.initial, spread[0].initial if spread else reals.NAN, self.count.initial)
            return
        count = self._increment(self.count) if self.count else ONE
        assert count is not None
        points, squares = (
            dict.fromkeys(signed(t)[1] for c in cells for t in p.stateless_parts(c.next) if _is_data(t))
            for cells in ([mean], spread)
        )
        for point in points:
            others = [t for t in squares if t is not point]
            yield from (Triple(point, own, count) for own in (others or [ZERO if spread else reals.NAN]))

    def _group(self, facts: Facts, leaf: Triple) -> Sample | None:
        """The values whose moments a leaf has. A spread of NaN is not asked about."""
        mean, spread, count = leaf
        count, mask = facts.simplify(over_the_reals(self.resolve(count))), TRUE
        while is_masked(count) and count.args[2] is ZERO:
            mask, count = mask & count.args[0], count.args[1]
        outside, facts = facts.assume(~mask), facts.assume(mask)
        if not (self.p.is_loop or outside.is_empty()) and not {*map(outside.simplify, leaf[:2])} <= {ZERO, reals.NAN}:
            return None
        mean, spread = facts.simplify(mean), facts.simplify(spread)
        if count is ONE and spread in (ZERO, reals.NAN):
            return Sample((), mask, self.resolve(mean))
        group = self.known(facts, mean, None if spread is reals.NAN else spread)
        group = group or _two_pass(self.p, facts, self.resolve(mean), self.resolve(spread))
        if group and self.p.lemmas.equal(facts, count, group.size):
            return group._replace(where=mask & group.where)
        return None

    def _is_merge(self, leaf: Triple, group: Sample) -> bool:
        p, somewhere = self.p, exists(group.variables, group.where)
        cells = [self.cells[0], self.cells[1] if self.cells[1:] else None, self.count]
        names = {cell.state: atom for cell, atom in zip(cells, OLD, strict=True) if cell}
        if p.is_loop:
            names |= {own: atom for own, atom in zip(leaf, NEW, strict=True) if _is_data(own) or own.height}
        else:
            names |= {cell.right: atom for cell, atom in zip(cells, NEW, strict=True) if cell}
        steps = [terms.replace(cell.next, names) if cell else None for cell in cells]
        counter, is_single = p.system.counter, p.is_loop and not group.variables
        n, m = var("%old") if self.count else counter, ONE if is_single else var("%new")
        m = leaf.size if p.is_loop and leaf.size.op is TermOp.CONST else m
        olds = [(n >= 1, OLD._replace(size=n)), (TRUE if self.count else equal(n, 0), _EMPTY)]
        if p.is_loop:  # The first step has an empty state.
            olds[0] = (olds[0][0] & (counter >= 1), olds[0][1])
        news = [(m >= 1, NEW._replace(size=m, spread=ZERO if is_single else NEW.spread)), (TRUE, _EMPTY)]
        for (first, a), (second, b) in product(olds, news):
            facts = p.facts.assume(somewhere if b is not _EMPTY else ~somewhere) if p.is_loop else Facts.of(TRUE)
            if (facts := facts.assume(first & second)).is_empty():
                continue
            if b is _EMPTY and not self.count:
                return False
            if p.is_loop and b is _EMPTY:
                if all(bare(facts.simplify(cell.next)) is cell.state for cell in p.cells):
                    continue
                if not {facts.simplify(own) for own in leaf[:2]} <= {ZERO, reals.NAN}:
                    return False
            if not self._holds(facts, steps, a, b, is_single):
                return False
        return True

    def _holds(self, facts: Facts, steps: list[Term | None], a: Triple, b: Triple, is_single: bool) -> bool:
        own = [None if step is None else facts.simplify(step) for step in steps]
        masks = (c for step in own if step is not None for c in case_conditions(step) if is_integer_only(c))
        if (split := next((c for c in masks if facts.decide(c) is None), None)) is not None:
            halves = (facts.assume(side) for side in (split, ~split))
            return all(half.is_empty() or self._holds(half, own, a, b, is_single) for half in halves)
        assert own[0] is not None
        values = dict(zip((*OLD, *NEW), (*a, *b), strict=True))
        claims = [(step, wanted) for step, wanted in zip(own, _merged(a, b), strict=True) if step is not None]
        return is_well_built(own[0], own[1], is_single) and all(
            self.p.lemmas.equal(facts, _decided(facts, terms.replace(over_the_reals(step), values)), wanted)
            for step, wanted in claims
        )


def _is_data(term: Term) -> bool:
    reads = subterms(term, TermOp.READ, TermOp.UNKNOWN)
    return term.sort is Sort.REAL and any(read.sort is Sort.REAL for read in reads)


def _decided(facts: Facts, term: Term) -> Term:
    """Counts are whole, so their guards are conditions on integers. Equal means differ by 0."""

    def whole(t: Term) -> Term:
        args = [*map(whole, t.args)] if t.sort is not Sort.INT else list(t.args)
        if t.op is TermOp.SELECT:
            return reals.choose(facts.simplify(args[0]), *args[1:])
        if args and all(arg.sort is Sort.INT for arg in args):
            if t.op is TermOp.ADD:
                return args[0] + args[1]
            if t.op is TermOp.REAL_MAX and (best := [a for a in args if all(facts.proves(a >= b) for b in args)]):
                return best[0]
            if t.op is TermOp.COMPARE:
                return {"<": args[0] < args[1], "<=": args[0] <= args[1], "==": equal(*args)}[t.comparison.relation]
        return terms.rebuild(t, args)

    return whole(term)


def _two_pass(p: Update, facts: Facts, mean: Term, spread: Term) -> Sample | None:
    """The group of a block whose mean is a sum times a weight, and whose spread sums the squared gaps to that mean."""

    def summed(total: Term) -> Sample:
        variables, where, each = unbind(total, facts.free | mean.free | spread.free)
        each = facts.assume(where).simplify(each)
        while is_masked(each) and each.args[2] is ZERO:
            where, each = where & each.args[0], each.args[1]
        return Sample(variables, where, facts.assume(where).simplify(each))

    parts = bare(mean).args if bare(mean).op is TermOp.MULTIPLY else ()
    totals = [part for part in parts if _is_data(part)]
    if len(totals) != 1 or bare(totals[0]).op is not TermOp.SUM_OVER:
        return None
    group, hidden = summed(bare(totals[0])), reals.opaque("hidden")
    shell = [terms.replace(mean, {bare(totals[0]): hidden})]
    if spread is not reals.NAN:
        squares = summed(bare(spread)) if bare(spread).op is TermOp.SUM_OVER else None
        if squares is None or squares[:2] != group[:2] or bare(squares.each).op is not TermOp.MULTIPLY:
            return None
        a, b = bare(squares.each).args
        centre = facts.assume(group.where).simplify(mean)
        if a is not b or addends(a) not in ({(s, group.each), (-s, centre)} for s in (1, -1)):
            return None
        shell += [terms.replace(spread, {bare(spread): hidden}), terms.replace(squares.each, {bare(a): hidden})]
    weight = over_the_reals(next(part for part in parts if part is not totals[0]))
    if number_of(weight) == 0 or not p.lemmas.equal(facts, reals.multiply(weight, group.size), ONE):
        return None
    return group._replace(roundings=tuple(t.operation for own in shell for t in subterms(own, TermOp.FLOAT)))
