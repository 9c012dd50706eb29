"""Terms that are built step by step: products, positions of maxima, and recurrences with an indexed state."""

from __future__ import annotations

from collections.abc import Sequence

from formalera.domains.terms import reals
from formalera.domains.terms.core import Term, bind, fresh, node, substitute
from formalera.domains.terms.logic import select, within_box
from formalera.domains.terms.ops import Sort, TermOp
from formalera.domains.terms.polynomials import ONE


def product(variables: Sequence[Term], where: Term, body: Term) -> Term:
    """The product of `body` over the finitely many integer points that satisfy `where`."""
    return bind(TermOp.PRODUCT_OVER, Sort.REAL, variables, where, body) if variables else select(where, body, ONE)


def first_greatest(variable: Term, where: Term, body: Term) -> Term:
    """The least `variable` in `where`, which is not empty, at which `body` is greatest."""
    (other,) = fresh(1, where.free | body.free | {variable})
    greatest = reals.max_over([other], substitute(where, {variable: other}), substitute(body, {variable: other}))
    return -reals.max_over([variable], where & reals.compare("==", body, greatest), -variable, Sort.INT)


def previous(counter: Term, indices: Sequence[Term]) -> Term:
    """Inside a step of the scan that `counter` counts: an element of the state before that step."""
    return node(TermOp.PREVIOUS, Sort.REAL, (counter, *indices))


def scan(counter: Term, indices: Sequence[Term], sizes: Sequence[Term], initial: Term, step: Term) -> Term:
    """s(0)[indices] = initial, and s(counter + 1)[indices] = step, for 0 <= indices < sizes.

    An index along which elements do not mix is better left free: then each element has a scan of its own.
    Several variables that are carried together are told apart by one more index.
    """
    where = (counter >= 0) & within_box(indices, sizes)
    return bind(TermOp.SCAN, Sort.REAL, (counter, *indices), where, node(TermOp.RECURRENCE, Sort.REAL, (initial, step)))


def state(scanned: Term, count: Term, indices: Sequence[Term]) -> Term:
    """s(count)[indices] of a `scan`, for count >= 0."""
    return node(TermOp.STATE, Sort.REAL, (scanned, count, *indices))
