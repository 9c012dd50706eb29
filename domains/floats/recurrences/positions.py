"""A value carried with its position. No step rounds, so the result is the best of the candidates as computed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from formalera.domains.floats.recurrences.steps import Update
from formalera.domains.floats.terms import POSITION
from formalera.domains.induction import ClosedForm, Iterations
from formalera.domains.induction.ranking import best_so_far
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, reals, select

_FROM_FLOATS = frozenset({TermOp.COMPARE, TermOp.TRUNCATE, TermOp.UNKNOWN, TermOp.OPAQUE})


def ranked(p: Update) -> ClosedForm | None:
    if len(p.cells) != 2 or any(p.roundings(cell.next) for cell in p.cells):
        return None
    position, value = sorted(p.cells, key=lambda cell: cell.state.sort.value)
    best = best_so_far(p.system, [value, position], p.facts, p.lemmas)
    if best is None or p.cells[0] is value:
        return best
    parts = [part for term in (position.initial, position.next) for part in p.stateless_parts(term)]
    return partial(_position, p, best, [t for t in parts if t.sort is not Sort.REAL and t.ops & _FROM_FLOATS])


def _position(p: Update, best: ClosedForm, offers: Sequence[Term], done: Iterations) -> Term:
    integers = (select(offer, ONE, ZERO) if offer.sort is Sort.BOOL else offer for offer in offers)
    every = (p.over(partial(reals.max_over, sort=Sort.INT), offer, done) for offer in integers)
    place = (*p.system.scope, done.count, *p.cells[0].state.args)
    return reals.opaque(f"{POSITION} {p.cells[0].state.name}", (best(done), *every, *place), Sort.INT)
