"""Drops a clamp that never bites, as that of a quantiser: x / max |x| lies in -1..1, whatever x is."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, reduce

from formalera.domains.core.interval import EVERYTHING, Interval
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.polyhedra.instances import point_reading
from formalera.domains.rules.powers import TooLarge
from formalera.domains.terms import FALSE, ZERO, Sort, Term, TermOp, substitute
from formalera.domains.terms.cases import has_bound_variable, number_of
from formalera.domains.terms.core import rebuild, subterms, unbind
from formalera.domains.terms.polynomials import factors, from_factors, monomials
from formalera.domains.values.definedness import extended
from formalera.domains.values.signs import NONNEGATIVE, signs

# In float32 a quotient of products may pass its exact range by some roundings. This leaves room for 2^13.
_MARGIN = 1 + 2.0**-11
_WHOLE = {"floor": math.floor, "rint": round}


def _limit(term: Term) -> tuple[float, Term] | None:
    """(c, y), for max(c, y)."""
    for a, b in (term.args, term.args[::-1]) if term.op is TermOp.REAL_MAX and len(term.args) == 2 else ():
        if (c := number_of(a)) is not None and math.isfinite(c):
            return c, b
    return None


def may_have_idle_clamps(formula: Term) -> bool:
    """Not if what it clamps has passed through 16 bits: then 127 may come out as 127.5."""
    if not {TermOp.POWER, TermOp.REAL_MAX, TermOp.FUNCTION} <= formula.ops:
        return False
    under = (t for whole in subterms(formula, TermOp.FUNCTION) if whole.name in _WHOLE for t in subterms(whole))
    return {t.op is TermOp.ROUNDED and t.rounding.bits <= 16 for t in under} == {False}


def without_idle_limits(normal: Normaliser, facts: Facts, term: Term) -> Term:
    @cache
    def visit(t: Term, slack: float = 0) -> Term:
        """Under `rint`, a whole limit that is passed by less than 1/2 does nothing either."""
        if TermOp.REAL_MAX not in t.ops or TermOp.POWER not in t.ops or has_bound_variable(t):
            return t
        if t.op is TermOp.NEGATIVE:
            return rebuild(t, [visit(t.args[0], slack)])
        if (limit := _limit(t)) is None:
            is_rint = t.op is TermOp.FUNCTION and t.name == "rint"
            return rebuild(t, [visit(arg, 0.499 * is_rint) for arg in t.args])
        c, slack = limit[0], slack * limit[0].is_integer()
        if (value := extended(own := visit(limit[1], slack))).infinite is FALSE:
            with suppress(TooLarge):
                if _span(normal, facts, normal.normalise(facts, value.real)).lo >= c - slack:
                    return own
        return rebuild(t, [own if arg is limit[1] else arg for arg in t.args])

    return visit(term)


def _span(normal: Normaliser, facts: Facts, form: Term) -> Interval:
    parts = (_of_monomial(normal, facts, m) * Interval(float(c), float(c)) for m, c in monomials(form).items())
    return reduce(Interval.__add__, parts, Interval(0, 0))


def _of_monomial(normal: Normaliser, facts: Facts, monomial: Term) -> Interval:
    if (value := number_of(monomial)) is not None:
        return Interval(value, value)
    if monomial.op is TermOp.FUNCTION and monomial.name in _WHOLE:
        inner, whole = _span(normal, facts, monomial.args[0]), _WHOLE[monomial.name]
        return Interval(whole(inner.lo), whole(inner.hi)) if math.isfinite(inner.hi - inner.lo) else EVERYTHING
    atoms = factors(monomial)
    for divisor in (atom for atom, e in atoms.items() if e == -1 and TermOp.REAL_MAX in atom.ops):
        rest = from_factors({**atoms, divisor: 0})
        if k := min(max(_multiples(normal, facts, divisor, side), default=0) for side in (rest, -rest)):
            return Interval(-_MARGIN / k, _MARGIN / k)
    return EVERYTHING


def _multiples(normal: Normaliser, facts: Facts, form: Term, monomial: Term) -> Iterator[float]:
    """Numbers k > 0 with form >= k * monomial."""
    parts = monomials(form)
    if form.op in (TermOp.GROUP, TermOp.REAL_MAX):
        yield from (k for arg in form.args for k in _multiples(normal, facts, arg, monomial))
    elif form.op is TermOp.MAX_OVER and form.sort is Sort.REAL:
        variables, where, body = unbind(form, facts.free | monomial.free)
        moving = (r for r in subterms(body, TermOp.READ) if not (r.free.isdisjoint(variables) or has_bound_variable(r)))
        for read in moving:
            for other in (
                r for r in subterms(monomial, TermOp.READ) if r.name == read.name and not has_bound_variable(r)
            ):
                point = point_reading(variables, read, other)
                if facts.proves(substitute(where, point)):
                    yield from _multiples(normal, facts, normal.normalise(facts, substitute(body, point)), monomial)
    else:
        ((own, sign),) = monomials(monomial).items()
        for part, c in parts.items():
            if form - part * c is ZERO or signs(facts, form - part * c) <= NONNEGATIVE:
                if part is own and c * sign > 0:
                    yield float(c / sign)
                elif c > 0 and part.op in (TermOp.REAL_MAX, TermOp.MAX_OVER):
                    yield from (k * float(c) for k in _multiples(normal, facts, part, monomial))
