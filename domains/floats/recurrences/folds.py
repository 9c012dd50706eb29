"""Sums, products and maxima by a combiner. In any order, each step rounds once more."""

from __future__ import annotations

from formalera.domains.floats.loops import repeated
from formalera.domains.floats.recurrences.steps import Problem
from formalera.domains.floats.terms import bare, over_the_reals
from formalera.domains.induction import ClosedForm
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, reals, scans
from formalera.domains.terms.cases import is_integer_only
from formalera.domains.terms.core import subterms

_FOLDS = {TermOp.ADD: reals.total, TermOp.MULTIPLY: scans.product}


def _counts(term: Term) -> bool:
    """Whether it only adds up whole numbers that are not negative."""
    if term.op in (TermOp.SELECT, TermOp.SUM_OVER):
        return is_integer_only(term.args[0]) and all(map(_counts, term.args[1:]))
    return term in (ZERO, ONE) or (term.op in (TermOp.FLOAT, TermOp.ADD) and all(map(_counts, term.args)))


def _counted(p: Problem, total: Term) -> Term:
    """A count as a formula of the sizes, if it has one. That shows its range."""
    count = p.lemmas.normalise(p.facts, over_the_reals(total)) if _counts(total) else total
    if count.sort is not Sort.INT or TermOp.SUM_OVER in count.ops:
        return total
    return repeated(count, [t.operation for t in subterms(total, TermOp.FLOAT)], 1)


def plain_fold(p: Problem) -> ClosedForm | None:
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
