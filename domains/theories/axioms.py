"""A theory's axioms, instantiated at the elements that a condition reads.

The BOUNDED term of an element carries its theory. So a proof without that theory has other terms, and no cache can
hand it a result that rests on the axioms. The term stands for what the caller passed: a store replaces it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from formalera.domains.core.errors import blaming
from formalera.domains.terms import FALSE, TRUE, Sort, Term, TermOp, all_of, equal, within_box
from formalera.domains.terms.core import node
from formalera.domains.terms.logic import conjuncts, disjuncts
from formalera.domains.theories.theory import TensorElement, Theory


def element_under(theory: Theory, read: Term, least: Term, greatest: Term, *sizes: Term) -> Term:
    return node(TermOp.BOUNDED, Sort.INT, (read, least, greatest, *sizes), theory)


def stated(theory: Theory, axiom: Callable[..., Term], *args: Any) -> Term:
    """`axiom(*args)`, which may be a user's code."""
    with blaming(theory.name):
        condition = axiom(*args)
        if not (isinstance(condition, Term) and condition.sort is Sort.BOOL):
            raise TypeError(f"`{axiom.__name__}` returned {condition!r}, not a condition; for == write equal(a, b)")
        return condition


def _is_read(term: Term) -> bool:
    return term.op is TermOp.BOUNDED and term.args[0].op is TermOp.READ


def _view(declared: Term, value: Term) -> TensorElement:
    _, least, greatest, *sizes = declared.args
    return TensorElement(value, value.args[0].args, least, greatest, tuple(sizes))


def _exempt(theory: Theory, *elements: TensorElement) -> Term:
    """A read out of bounds is no element, so an axiom about it could hide that very fault."""
    return FALSE if theory.extends else ~all_of(within_box(a.indices, a.sizes) for a in elements)


def about_one(term: Term) -> Term:
    if not (_is_read(term) and (theory := term.data)):
        return TRUE
    a = _view(term, term)
    return TRUE if (axiom := stated(theory, theory.each, a)) is TRUE else axiom | _exempt(theory, a)


def about_two(first: Term, second: Term) -> Term:
    if not (_is_read(first) and _is_read(second) and first.data and first.args[0].data == second.args[0].data):
        return TRUE
    theory, a, b = first.data, _view(first, first), _view(first, second)
    same, exempt = all_of(map(equal, a.indices, b.indices)), _exempt(theory, a, b)
    axioms = stated(theory, theory.pair, a, b), stated(theory, theory.pair, b, a)
    if len(a.indices) != 1:  # To add that equal indices give equal values would cost isl too many cases.
        return all_of(same | axiom | exempt for axiom in axioms)
    return all_of((same & equal(first, second)) | _apart(axiom | exempt, *a.indices, *b.indices) for axiom in axioms)


def _apart(axiom: Term, i: Term, j: Term) -> Term:
    """`axiom` and i != j, which is left out if each case of the axiom says so already."""
    is_implied = all(not {i < j, i > j}.isdisjoint(conjuncts(case)) for case in disjuncts(axiom))
    return axiom if is_implied else axiom & ~equal(i, j)
