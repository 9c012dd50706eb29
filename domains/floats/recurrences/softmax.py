"""Sums of exponentials that are rescaled by a combiner, or carried as a logarithm.

Each stands as the plain sum, shifted by the maximum of what the steps shift by. Whether that shift is as large as each
score, and is attained, is then checked as for any softmax.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from formalera.domains.floats.loops import Companion, LinearStep, linear_step, repeated, telescoping
from formalera.domains.floats.recurrences.steps import Update, addends
from formalera.domains.floats.terms import bare
from formalera.domains.induction import ClosedForm, Iterations
from formalera.domains.induction.cells import Cell
from formalera.domains.terms import TRUE, ZERO, Term, TermOp, reals, select
from formalera.domains.terms.core import replace, rewritten
from formalera.domains.terms.rounding import filled

_OLD, _NEW = reals.opaque("old shift"), reals.opaque("new shift")
_INVERSES = {("log", "exp"), ("log2", "exp2")}


def _at(term: Term, values: dict[Term, Term]) -> Term:
    return filled(term, values.get, TermOp.OPAQUE, (v for value in values.values() for v in value.free))


def _linear(p: Update, step: Term, atom: Term) -> LinearStep | None:
    return linear_step(step, atom, lambda term: atom in p.state_in(term))


def _faded_sum(p: Update, each: Term, shift: Term, factor: Term, top: Term, done: Iterations) -> Term:
    """Each step's term, times the `factor` from its own shift to the last."""
    total = p.over(reals.total, reals.multiply(each, _at(factor, {_OLD: shift})), done)
    return _at(total, {_NEW: top})


def rescaled_fold(p: Update) -> ClosedForm | None:
    """(m, s) and (m', s') give (top, s * g(m, top) + s' * g(m', top)), where g telescopes."""
    if p.is_loop or len(p.cells) != 2:
        return None
    total, shift = p.cells
    left = _linear(p, total.next, total.state)
    right = left and _linear(p, left.addend, total.right)
    if not (left and right) or right.addend is not ZERO or shift.next is not reals.maximum(shift.state, shift.right):
        return None
    sides = (left, shift.state), (right, shift.right)
    factor, other = (replace(step.factor, {shift.next: _NEW, own: _OLD}) for step, own in sides)
    moving = telescoping(left, [Companion((), shift.initial, shift.state, shift.next)], (), p.system.counter)
    if not moving or left.active is not TRUE or right.active is not TRUE:
        return None
    if p.has_state(reals.add(factor, other)) or _unplaced(factor) is not _unplaced(other):
        return None
    roundings = p.roundings(total.next)

    def form(done: Iterations) -> Term:
        top = p.over(reals.max_over, shift.initial, done)
        return repeated(_faded_sum(p, total.initial, shift.initial, factor, top, done), roundings, p.depth)

    return form


def _unplaced(term: Term) -> Term:
    """Without the lines of its operations."""
    return rewritten(term, TermOp.FLOAT, lambda t: reals.computed(t.args[0], t.operation._replace(location=None)))


class _Logarithm(NamedTuple):
    """lse = top + log(exp(lse - top) + each), where top = max(lse, score)."""

    top: Term
    score: Term
    each: Term  # Over _OLD, for top.
    factor: Term  # exp(_OLD - _NEW)
    whole: Callable[[Term, Term], Term]  # From a shift and a sum.


def _called(term: Term) -> str:
    return bare(term).name if bare(term).op is TermOp.FUNCTION else str(bare(term).op)


def _logarithm(p: Update, cell: Cell) -> _Logarithm | None:
    parts = {part for sign, part in addends(cell.next) if sign > 0}
    top = next((t for t in parts if t.op is TermOp.REAL_MAX and cell.state in t.args), None)
    if top is None or len(parts) != 2 or cell.initial is not reals.MINUS_INFINITY:
        return None
    (log,), score = parts - {top}, reals.maximum(*(arg for arg in top.args if arg is not cell.state))
    terms = {part for sign, part in addends(bare(log).args[0]) if sign > 0} if bare(log).args else set()
    for old in terms if len(terms) == 2 and not p.has_state(score) else ():
        each = replace(next(iter(terms - {old})), {top: _OLD})
        is_power = (_called(log), _called(old)) in _INVERSES
        if is_power and not p.has_state(each) and addends(bare(old).args[0]) == {(1, cell.state), (-1, top)}:
            whole = replace(cell.next, {bare(log).args[0]: _OLD, top: _NEW})
            factor = replace(old, {cell.state: _OLD, top: _NEW})
            return _Logarithm(top, score, each, factor, lambda m, s: _at(whole, {_NEW: m, _OLD: s}))  # noqa: B023
    return None


def carried_logarithm(p: Update) -> ClosedForm | None:
    """The logarithm, the last `top`, or a sum that is rescaled from one `top` to the next.

    `top` lies within log(n) of the greatest score so far, which stands in for it. It has no closed form, so the proof
    over the reals holds whatever its value is.
    """
    cell, lse = next(((c, own) for c in p.cells if p.is_loop and (own := _logarithm(p, c))), (None, None))
    if cell is None or lse is None:
        return None
    target, shifts = p.cells[0], [c for c in p.cells if c.next is lse.top and c.initial is reals.MINUS_INFINITY]
    so_far = reals.maximum(p.over(reals.max_over, lse.score, p.system.so_far), lse.score)

    def greatest(done: Iterations) -> Term:
        return p.over(reals.max_over, lse.score, done)

    def total(each: Term, factor: Term, done: Iterations) -> Term:
        faded = _faded_sum(p, _at(each, {_OLD: so_far}), so_far, factor, greatest(done), done)
        return repeated(faded, [r for r in p.roundings(target.next) if r.repeats == 1], p.depth)

    def logarithm(done: Iterations) -> Term:
        value = lse.whole(greatest(done), total(lse.each, lse.factor, done))
        rounded = repeated(value, [t.operation for t in _wrappers(cell.next)], p.depth)
        return select(done.count > 0, rounded, cell.initial)

    if target is cell or target in shifts:
        return logarithm if target is cell else greatest
    step = _linear(p, target.next, target.state)
    if len(shifts) != 1 or step is None or step.active is not TRUE or target.initial is not ZERO:
        return None
    factor, each = replace(step.factor, {shifts[0].state: _OLD, lse.top: _NEW}), replace(step.addend, {lse.top: _OLD})
    is_alike = _unplaced(factor) is _unplaced(lse.factor) and not p.has_state(each)
    return (lambda done: total(each, factor, done)) if is_alike else None


def _wrappers(term: Term) -> list[Term]:
    return [term, *_wrappers(term.args[0])] if term.op is TermOp.FLOAT else []
