"""Conditions on integers that a normal form still depends on. Splitting on one simplifies it."""

from __future__ import annotations

from collections.abc import Iterator

from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.core import BINDERS

_FROM_FLOATS = frozenset(
    {TermOp.COMPARE, TermOp.TRUNCATE, TermOp.SUM_OVER, TermOp.MAX_OVER, TermOp.PRODUCT_OVER, TermOp.STATE}
)


def is_integer_only(term: Term) -> bool:
    return term.sort is not Sort.REAL and _FROM_FLOATS.isdisjoint(term.ops)


def has_bound_variable(term: Term) -> bool:
    return any(variable.name.startswith("#") for variable in term.free)


def case_conditions(term: Term) -> Iterator[Term]:
    """Outermost first. The sets that reductions range over are compared by isl, and need no cases."""
    seen: set[Term] = set()
    pending = [term]
    for t in pending:  # Grows as it is read.
        if t in seen:
            continue
        seen.add(t)
        condition = t.args[0] <= t.args[1] if t.op in (TermOp.MIN, TermOp.MAX) else t
        if condition.op in (TermOp.NONNEGATIVE, TermOp.ZERO, TermOp.EXISTS) and is_integer_only(condition):
            if not has_bound_variable(condition):
                yield condition
        elif t.op is not TermOp.UNKNOWN:
            pending.extend(t.args[1:] if t.op in BINDERS and t.binder.arity else t.args)
