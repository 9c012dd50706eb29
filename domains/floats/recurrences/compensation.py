"""Compensated sums. The correction is 0 over the reals, and in floats it is no more than the sum's own error."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import permutations

from formalera.domains.floats.loops import linear_step, repeated, where_active
from formalera.domains.floats.recurrences.steps import Update, addends, coarsest, signed
from formalera.domains.floats.terms import bare
from formalera.domains.induction import ClosedForm, Iterations
from formalera.domains.induction.cells import Cell
from formalera.domains.terms import TRUE, ZERO, Term, TermOp, reals


def _lost(total: Term, a: tuple[int, Term], b: tuple[int, Term], step: Term) -> int:
    """s, if `step` is s * ((a - total) + b): what was lost in rounding a + b to `total`. Otherwise 0."""
    for sign in (1, -1):
        rest = addends(step) - {(sign * b[0], b[1])}
        for own, gap in rest if len(rest) == 1 < len(addends(step)) else ():
            if {(sign * own * s, part) for s, part in addends(gap)} == {a, (-1, total)}:
                return sign
    return 0


def _active(p: Update, cell: Cell) -> Term:
    active, step = TRUE, cell.next
    while step.op is TermOp.SELECT and cell.state in step.args[1:] and not p.has_state(test := step.args[0]):
        active, step = (active & test, step.args[1]) if step.args[2] is cell.state else (active & ~test, step.args[2])
    return active


def _nothing(total: Term) -> Term:
    """0, with the error of `total`."""
    return reals.subtract(total, bare(total))


def kahan(p: Update) -> ClosedForm | None:
    """y = x + c; t = s + y; c = (s - t) + y. Each term is off by 2u + O(n u^2) (Higham, 4.3)."""
    for total, lost in permutations(p.cells) if p.is_loop and len(p.cells) == 2 else ():
        active = _active(p, total)
        t, c = (where_active(cell.next, active) for cell in (total, lost))
        rest = addends(t) - {(1, total.state)}
        if len(rest) != 1 or lost.initial is not ZERO or _active(p, lost) is not active:
            continue
        (y,) = rest
        sign = _lost(t, (1, total.state), y, c)
        inputs = {(y[0] * own, part) for own, part in addends(y[1])} - {(sign, lost.state)}
        if len(inputs) == 1 and not p.has_state((x := inputs.pop())[1]):
            each, worst = x[1] if x[0] > 0 else reals.negative(x[1]), coarsest(p.roundings(c))
            is_nearest = {(r.dtype, r.accuracy.mode) for r in p.roundings(c)} == {(worst.dtype, "rn")}
            times = 3 + math.ceil(16 * p.depth * worst.dtype.roundoff) if is_nearest else 4 * p.depth

            def form(done: Iterations) -> Term:
                value = repeated(reals.add(total.initial, p.over(reals.total, each, done, active)), [worst], times)  # noqa: B023
                return value if p.cells[0] is total else _nothing(value)  # noqa: B023

            return form
    return None


def _arms(term: Term) -> Iterator[Term]:
    yield from (leaf for arm in term.args[1:] for leaf in _arms(arm)) if term.op is TermOp.SELECT else (term,)


def is_loss(term: Term, total: Term) -> bool:
    """Whether it is what rounding lost of the sum `total`, up to its sign."""
    orders = [*permutations(addends(total), 2)]
    return all(any(_lost(total, a, b, arm) for a, b in orders) for arm in _arms(signed(term)[1]))


def gathered_losses(p: Update) -> ClosedForm | None:
    """t = s + x; c += (s - t) + x, or with s and x swapped, as in Neumaier's sum. The sum itself is a plain one."""
    if not p.is_loop or len(p.cells) != 2 or p.cells[0].initial is not ZERO:
        return None
    lost, total = p.cells
    step = linear_step(total.next, total.state, p.has_state)
    t = where_active(total.next, active := _active(p, total))
    if step is None or (1, total.state) not in addends(t) or len(addends(t)) != 2 or _active(p, lost) is not active:
        return None

    for arm in _arms(where_active(lost.next, active)):
        rest = addends(arm) - {(1, lost.state)}
        if len(rest) != 1 or len(addends(arm)) != 2 or not is_loss(rest.pop()[1], t):
            return None
    worst = [coarsest(p.roundings(lost.next))]
    return lambda done: _nothing(
        repeated(reals.add(total.initial, p.over(reals.total, step.addend, done, active)), worst, p.depth)
    )
