"""Sums, products and maxima by a combiner. In any order, each step rounds once more."""

from __future__ import annotations

from formalera.domains.floats.loops import repeated
from formalera.domains.floats.recurrences.steps import Update
from formalera.domains.floats.terms import bare
from formalera.domains.induction import ClosedForm
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, TermOp, reals, scans
from formalera.domains.terms.cases import is_integer_only, is_masked
from formalera.domains.terms.core import subterms, unbind

_FOLDS = {TermOp.ADD: reals.total, TermOp.MULTIPLY: scans.product}


def _counted(p: Update, total: Term) -> Term:
    """A count of counts as one count, so that its range shows."""
    variables, where, each = tuple[Term, ...](), TRUE, bare(total)
    while each.op is TermOp.SUM_OVER or (is_masked(each) and each.args[2] is ZERO):
        if each.op is TermOp.SELECT:
            more, inside, body = tuple[Term, ...](), *each.args[:2]
        else:
            more, inside, body = unbind(each, total.free.union(variables))
        variables, where, each = (*variables, *more), where & inside, bare(body)
    if each is not ONE or not is_integer_only(where):
        return total
    count = p.count(p.facts, variables, where)
    return repeated(count, [t.operation for t in subterms(total, TermOp.FLOAT)], 1)


def plain_fold(p: Update) -> ClosedForm | None:
    cell, *others = p.cells
    if others or p.is_loop or cell.state.sort is not Sort.REAL:
        return None
    step = bare(cell.next)
    if step.op in _FOLDS and set(step.args) == {cell.state, cell.right}:
        roundings = p.roundings(cell.next)
        return lambda done: _counted(p, repeated(p.over(_FOLDS[step.op], cell.initial, done), roundings, p.depth))
    for sign in (lambda t: t, reals.negative):
        if sign(cell.next) is reals.maximum(sign(cell.state), sign(cell.right)):
            return lambda done: sign(p.over(reals.max_over, sign(cell.initial), done))
    return None
