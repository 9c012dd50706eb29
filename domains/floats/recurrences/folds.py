"""Sums, products and maxima by a combiner. In any order, each step rounds once more."""

from __future__ import annotations

from formalera.domains.floats.loops import repeated
from formalera.domains.floats.recurrences.steps import Problem
from formalera.domains.floats.terms import bare
from formalera.domains.induction import ClosedForm
from formalera.domains.terms import Sort, TermOp, reals, scans

_FOLDS = {TermOp.ADD: reals.total, TermOp.MULTIPLY: scans.product}


def plain_fold(p: Problem) -> ClosedForm | None:
    cell, *others = p.cells
    if others or p.is_loop or cell.state.sort is not Sort.REAL:
        return None
    step = bare(cell.next)
    if step.op in _FOLDS and set(step.args) == {cell.state, cell.right}:
        return lambda done: repeated(p.over(_FOLDS[step.op], cell.initial, done), p.roundings(cell.next), p.depth)
    for sign in (lambda t: t, reals.negative):
        if sign(cell.next) is reals.maximum(sign(cell.state), sign(cell.right)):
            return lambda done: sign(p.over(reals.max_over, sign(cell.initial), done))
    return None
