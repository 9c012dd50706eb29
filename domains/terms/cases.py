"""What a term depends on: nothing, integers alone, or floats. A proof splits into cases on the integer conditions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache

from formalera.domains.terms import Sort, Term, TermOp, reals
from formalera.domains.terms.core import BINDERS, rebuild, subterms
from formalera.domains.terms.evaluate import evaluate

_REDUCTIONS = frozenset({TermOp.SUM_OVER, TermOp.MAX_OVER, TermOp.PRODUCT_OVER})
_FROM_FLOATS = _REDUCTIONS | {TermOp.COMPARE, TermOp.TRUNCATE, TermOp.STATE, TermOp.RANKING}
_FROM_DATA = _REDUCTIONS | {TermOp.READ, TermOp.OPAQUE, TermOp.UNKNOWN, TermOp.STATE, TermOp.RANKING}


def number_of(term: Term) -> float | None:
    value = math.nan if term.free or term.ops & _FROM_DATA else float(evaluate(term, {}))
    return None if math.isnan(value) else value


def is_integer_only(term: Term) -> bool:
    return term.sort is not Sort.REAL and _FROM_FLOATS.isdisjoint(term.ops)


def tensors_read(term: Term) -> set[str]:
    return {read.name for read in subterms(term, TermOp.READ)}


def is_masked(term: Term) -> bool:
    return term.op is TermOp.SELECT and is_integer_only(term.args[0])


@lru_cache(maxsize=1 << 10)
def outline(term: Term) -> Term:
    """A term without its indices, its masks and the extents of its reductions."""
    if term.op is TermOp.READ:
        return reals.read(term.name, (), term.sort)
    if term.op in _REDUCTIONS or is_masked(term):
        return outline(term.args[1])
    return term if term.op in (TermOp.EXISTS, TermOp.UNKNOWN) else rebuild(term, [outline(arg) for arg in term.args])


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
