"""h = a * h + b, as a sum of products: each b, times the factors of the steps after it."""

from __future__ import annotations

from functools import partial

from formalera.domains.core.dtypes import F32
from formalera.domains.floats.hazards import Hazard, Unproved
from formalera.domains.floats.loops import LinearStep, linear_step, repeated
from formalera.domains.floats.recurrences.steps import Update
from formalera.domains.floats.setting import RATIO
from formalera.domains.floats.terms import bare
from formalera.domains.induction import ClosedForm, Iterations
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, reals, scans, substitute, var
from formalera.domains.terms.core import bound_variables, fresh, subterms
from formalera.domains.terms.rounding import filled


def _unrolled(step: LinearStep, initial: Term, counter: Term, done: Iterations) -> Term:
    j, i = fresh(2, step.factor.free | step.addend.free | step.active.free | done.count.free)
    active, factor = (substitute(term, {counter: i}) for term in (step.active, step.factor))

    def faded(value: Term, steps: Term) -> Term:
        if value is ZERO or factor is ONE:
            return value
        return reals.multiply(value, scans.product([i], done.contains(i) & active & steps, factor))

    each = faded(substitute(step.addend, {counter: j}), i > j)
    total = ZERO if each is ZERO else reals.total([j], done.contains(j) & substitute(step.active, {counter: j}), each)
    return reals.add(faded(initial, i >= 0), total)


def _rounded(p: Update, step: LinearStep, initial: Term, done: Iterations) -> Term:
    for narrow in (r for r in step.roundings if r.dtype.precision < F32.precision and p.depth > RATIO):
        raise Unproved(Hazard.FORMAT, f"a state is rounded to {narrow.dtype} at each step", narrow.location)
    return repeated(_unrolled(step, initial, p.system.counter, done), step.roundings, p.depth)


def linear_loop(p: Update) -> ClosedForm | None:
    cell, *others = p.cells
    is_alone = p.is_loop and not others and cell.state.sort is Sort.REAL
    step = linear_step(cell.next, cell.state, p.has_state) if is_alone else None
    return None if step is None else partial(_rounded, p, step, cell.initial)


def linear_scan(p: Update) -> ClosedForm | None:
    """(a, b) then (a', b') is (a * a', b * a' + b')."""
    if p.system.kind != "in order" or len(p.cells) != 2:
        return None
    h, scale = p.cells
    step = linear_step(h.next, h.state, lambda term: h.state in p.state_in(term))
    product = bare(scale.next)
    is_product = product.op is TermOp.MULTIPLY and set(product.args) == {scale.state, scale.right}
    if not is_product or step != LinearStep(scale.right, h.right, step.roundings if step else ()):
        return None
    roundings = (*p.roundings(h.next), *p.roundings(scale.next))
    return partial(_rounded, p, LinearStep(scale.initial, h.initial, roundings), ZERO)


def without_linear_scans(reference: Term) -> Term:
    """Each linear scan of one scalar as its sum of products. That has the same terms as the scan's bound."""

    def closed(state: Term) -> Term | None:
        scan, count, *indices = state.args
        if indices:
            return None
        counter, atom = var(f"%scan{scan.height}"), reals.opaque(f"state{scan.height}")
        initial, following = substitute(scan.args[1], {bound_variables(scan)[0]: counter}).args
        following = filled(following, lambda t: atom if t.args[0] is counter else None, TermOp.PREVIOUS)
        step = linear_step(without_linear_scans(following), atom, lambda t: atom in subterms(t, TermOp.OPAQUE))
        return step and _unrolled(step, without_linear_scans(initial), counter, Iterations.first(count))

    return filled(reference, closed, TermOp.STATE)
