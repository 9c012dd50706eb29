"""A huge number in place of an infinity, as the start or the padding of a maximum or a minimum.

max(-1e30, x) is x for every x that the inputs' ranges allow. Where no other operand is left, the result is called
undefined, so the proof has to show that this never matters.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from math import inf

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term, TermOp, reals, select
from formalera.domains.terms.cases import number_of
from formalera.domains.terms.core import BINDERS, rebind, rebuild, subterms, unbind
from formalera.domains.values.definedness import extended
from formalera.domains.values.magnitudes import MAGNITUDES
from formalera.domains.values.term_values import TermValues

_EXTREMES = frozenset({TermOp.REAL_MAX, TermOp.MAX_OVER})
_HUGE = 1e4


def sentinels_in(term: Term) -> frozenset[float]:
    numbers = map(number_of, subterms(term, TermOp.CONST, TermOp.LITERAL)) if term.ops & _EXTREMES else ()
    return frozenset(abs(n) for n in numbers if n is not None and _HUGE <= abs(n) < inf)


def without_sentinels(facts: Facts, term: Term, ranges: Mapping[str, float]) -> Term:
    """Equal to `term` wherever it is itself defined. `ranges` bounds the magnitudes of the inputs."""

    @cache
    def visit(facts: Facts, t: Term) -> Term:
        if _EXTREMES.isdisjoint(t.ops):
            return t
        if t.op in _EXTREMES and t.sort is Sort.REAL:
            numbers: list[float] = []
            others: list[float] = []
            plain = operands(facts, t, 1, numbers, others)
            if numbers and max(others, default=0) < min(numbers):
                return select(extended(plain).minus, reals.NAN, plain)
        if t.op not in BINDERS:
            return rebuild(t, [visit(facts, arg) for arg in t.args])
        if t.op is TermOp.SCAN:
            return t
        variables, where, body = unbind(t, facts.free)
        return rebind(t, variables, where, visit(facts.assume(where), body))

    def operands(facts: Facts, t: Term, sign: int, numbers: list[float], others: list[float]) -> Term:
        """`sign * t` is among what a maximum chooses from. Notes the magnitudes of its sentinels, and of the rest."""
        if (number := number_of(t)) is not None and -inf < sign * number <= -_HUGE:
            numbers.append(abs(number))
            return reals.MINUS_INFINITY if sign > 0 else reals.negative(reals.MINUS_INFINITY)
        if t.op is TermOp.NEGATIVE:
            return reals.negative(operands(facts, t.args[0], -sign, numbers, others))
        if t.op is TermOp.SELECT:
            return select(t.args[0], *(operands(facts, arm, sign, numbers, others) for arm in t.args[1:]))
        if t.op is TermOp.REAL_MAX and sign > 0:
            return rebuild(t, [operands(facts, arg, sign, numbers, others) for arg in t.args])
        if t.op is TermOp.MAX_OVER and sign > 0 and t.sort is Sort.REAL:
            variables, where, body = unbind(t, facts.free)
            return rebind(t, variables, where, operands(facts.assume(where), body, sign, numbers, others))
        if number is None or sign * number > -inf:
            others.append(TermValues(MAGNITUDES, facts, ranges)(t))
        return visit(facts, t)

    return visit(facts, term)
