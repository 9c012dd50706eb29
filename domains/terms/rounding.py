"""Which comparisons of floats mean what they do over the reals."""

from __future__ import annotations

from collections.abc import Callable

from formalera.domains.terms import reals
from formalera.domains.terms.core import BINDERS, Sort, Term, rebind, rebuild, unbind

_EXACT_COUNT = 128  # Every format that adds holds the integers up to twice this.


def _is_unrounded(value: Term) -> bool:
    """Whether floats hold this value exactly. An unknown one is asked about again if it is `filled` in."""
    if value.op in ("negative", "greatest", "most", "select"):
        return all(_is_unrounded(arg) for arg in value.args if arg.sort is not Sort.BOOL)
    return value.op in ("const", "literal", "infinity", "nan", "read", "unknown")


def _is_count(value: Term) -> bool:
    """A sum of whole numbers, none negative. It is exact while it is small, and never falls back."""
    if value.op in ("add", "sum", "select"):
        return all(_is_count(arg) for arg in value.args if arg.sort is not Sort.BOOL)
    if value.op == "max":
        return any(map(_is_count, value.args))
    return value.op == "const" and value.sort is Sort.INT and value.data >= 0


def float_comparison(relation: str, a: Term, b: Term) -> Term:
    counted = any(_is_count(x) and y.op == "const" and abs(y.data) <= _EXACT_COUNT for x, y in ((a, b), (b, a)))
    return reals.compare(relation, a, b, on_machine=not (counted or (_is_unrounded(a) and _is_unrounded(b))))


def filled(term: Term, value_of: Callable[[Term], Term | None], op: str = "unknown") -> Term:
    """`term` with the values that are given for its nodes of one `op`. They may have been rounded."""

    def walk(root: Term, taken: frozenset[Term]) -> Term:
        done: dict[Term, Term] = {}

        def visit(t: Term) -> Term:
            if op in t.ops and t not in done:
                done[t] = replaced(t)
            return done.get(t, t)

        def replaced(t: Term) -> Term:
            if t.op in BINDERS:
                variables, *parts = unbind(t, taken)
                return rebind(t, variables, *(walk(part, taken.union(variables)) for part in parts))
            if t.op == op:
                value = value_of(t)
                return t if value is None else value
            args = tuple(map(visit, t.args))
            if t.op == "compare" and not t.data[1] and args != t.args:
                return float_comparison(t.data[0], *args)
            return rebuild(t, args)

        return visit(root)

    return walk(term, term.free)
