"""Where floats and the reals read a term differently: comparisons, and functions that a library computes whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from formalera.domains.core.dtypes import F64
from formalera.domains.terms import reals
from formalera.domains.terms.core import BINDERS, Term, node, rebind, rebuild, rewritten, subterms, unbind
from formalera.domains.terms.logic import exists, select, truth
from formalera.domains.terms.ops import Sort, TermOp
from formalera.domains.terms.polynomials import ZERO

_NORMAL = 2.0**-14  # No format rounds or flushes a larger literal to 0.
_NOT_MASKS = frozenset({TermOp.UNKNOWN, TermOp.COMPARE, TermOp.TRUNCATE, TermOp.TRUNCDIV, TermOp.TRUNCMOD})


def _is_unrounded(value: Term) -> bool:
    """Whether floats hold this value exactly. An unknown one is asked about again if it is `filled` in."""
    if value.op in (TermOp.NEGATIVE, TermOp.REAL_MAX, TermOp.MAX_OVER, TermOp.SELECT):
        return all(_is_unrounded(arg) for arg in value.args if arg.sort is not Sort.BOOL)
    return value.op in (TermOp.CONST, TermOp.LITERAL, TermOp.INFINITY, TermOp.NAN, TermOp.READ, TermOp.UNKNOWN)


def _counts_any(value: Term) -> Term | None:
    """If it only adds up masks, the condition that it is not 0. It is then at least 1, however it is rounded."""
    if value.op is TermOp.CONST:
        return truth(value is not ZERO) if value is ZERO or value.number >= 1 else None
    if value.op in (TermOp.FLOAT, TermOp.ROUNDED):
        return _counts_any(value.args[0])
    if value.op is TermOp.SUM_OVER:
        variables, where, body = unbind(value)
        return None if (inner := _counts_any(body)) is None else exists(variables, where & inner)
    if value.op not in (TermOp.SELECT, TermOp.ADD):
        return None
    a, b = map(_counts_any, value.args[-2:])
    return None if a is None or b is None else a | b if value.op is TermOp.ADD else select(value.args[0], a, b)


def float_comparison(relation: str, a: Term, b: Term) -> Term:
    if a.op is b.op is TermOp.CONST:
        return truth({"<": a.number < b.number, "<=": a.number <= b.number, "==": a is b}[relation])
    other = b if a is ZERO else a if b is ZERO else ZERO
    if other.op is TermOp.LITERAL and abs(other.literal.written) > _NORMAL:
        return truth(relation != "==" and (other.literal.written > 0) == (a is ZERO))
    if other.height and other.ops.isdisjoint(_NOT_MASKS) and (some := _counts_any(other)) is not None:
        return {"<": some & truth(a is ZERO), "<=": ~some | truth(a is ZERO), "==": ~some}[relation]
    return reals.compare(relation, a, b, on_machine=not (_is_unrounded(a) and _is_unrounded(b)))


def inexact(value: Term) -> Term:
    """A value that equals what the kernel computes over the reals only, however plain it looks."""
    return node(TermOp.ROUNDED, Sort.REAL, (value,), F64)


def computed_as(actual: Term, defined: Term) -> Term:
    """One value in two forms, for `as_computed` and for `expanded`."""
    return defined if actual is defined else node(TermOp.COMPUTED_AS, Sort.REAL, (actual, defined))


def as_computed(term: Term) -> Term:
    return rewritten(term, TermOp.COMPUTED_AS, lambda forms: forms.args[0])


def expanded(term: Term) -> Term:
    """As the proof over the reals reads it: with definitions, and the formula of each `reals.library` function."""
    term = rewritten(term, TermOp.COMPUTED_AS, lambda forms: forms.args[1])

    def formula(call: Term) -> Term:
        return reals.FUNCTIONS[call.name](*call.args)

    has_any = any(call.name in reals.COMPOSITE for call in subterms(term, TermOp.FUNCTION))
    return rewritten(term, TermOp.FUNCTION, formula) if has_any else term


def filled(
    term: Term, value_of: Callable[[Term], Term | None], op: TermOp = TermOp.UNKNOWN, free: Iterable[Term] = ()
) -> Term:
    """`term` with the values that are given for its nodes of one `op`. They may have been rounded.

    `free` has the variables of those values that the nodes do not show.
    """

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
            if t.op is TermOp.COMPARE and not t.comparison.on_machine and args != t.args:
                return float_comparison(t.comparison.relation, *args)
            return rebuild(t, args)

        return visit(root)

    return walk(term, term.free.union(free))
