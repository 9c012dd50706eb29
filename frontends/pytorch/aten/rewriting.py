"""The last touches to a formula, which depend on who reads it."""

from __future__ import annotations

from formalera.domains.terms import ZERO, Sort, Term, TermOp, reals
from formalera.domains.terms.core import node, rewritten
from formalera.domains.terms.rounding import as_computed, expanded
from formalera.domains.terms.stability import without_idle_guard


def shift(value: Term) -> Term:
    """Marks a value that cancels over the reals, and is there to keep floats in range."""
    return node(TermOp.SHIFT, Sort.REAL, (value,))


def cut_off(actual: Term, ideal: Term) -> Term:
    """Marks where torch departs from a function's definition, by less than a float32 can show."""
    return node(TermOp.CUT_OFF, Sort.REAL, (actual, ideal))


def settled(formula: Term, *, ideal: bool = False) -> Term:
    return rewritten(formula, TermOp.CUT_OFF, lambda marked: marked.args[ideal])


def plain(formula: Term) -> Term:
    """As the mathematical definition."""
    return expanded(rewritten(formula, TermOp.SHIFT, lambda marked: ZERO))


def stable(formula: Term, infinite: frozenset[str]) -> Term:
    """As torch computes it, given the inputs that may be `infinite`."""
    return rewritten(_shifted(formula), TermOp.COMPUTED_AS, lambda forms: without_idle_guard(forms.args[0], infinite))


def as_torch(formula: Term) -> Term:
    """As `stable`, where any operand may be infinite."""
    return as_computed(_shifted(formula))


def _shifted(formula: Term) -> Term:
    return rewritten(formula, TermOp.SHIFT, lambda marked: marked.args[0])


def on_machine(formula: Term) -> Term:
    """As a step of the function under test, whose comparisons see rounded operands."""
    return rewritten(
        _shifted(settled(formula)),
        TermOp.COMPARE,
        lambda t: reals.compare(t.comparison.relation, *t.args, on_machine=True),
    )
