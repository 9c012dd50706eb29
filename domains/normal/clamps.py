"""Drops a clamp that never bites: that of a quantiser, or one that the inputs' declared ranges make idle.

If y >= c over the reals, max(c, y) is y. In floats it is no further from that than the computed y is.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from formalera.domains.core.dtypes import BF16
from formalera.domains.core.interval import EVERYTHING, Interval
from formalera.domains.normal.form import Normaliser
from formalera.domains.normal.spans import WHOLE, Spans
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.powers import TooLarge
from formalera.domains.terms import FALSE, Sort, Term, TermOp, reals
from formalera.domains.terms.cases import number_of
from formalera.domains.terms.core import BINDERS, rebind, rebuild, rewritten, subterms, unbind
from formalera.domains.terms.polynomials import monomials
from formalera.domains.values.definedness import extended

_MARGIN = 2.0**-11  # A cast to an integer may follow. This leaves room for 2^13 roundings of float32.


def _limit(term: Term) -> tuple[float, Term] | None:
    """(c, y), for max(c, y)."""
    for a, b in (term.args, term.args[::-1]) if term.op is TermOp.REAL_MAX and len(term.args) == 2 else ():
        if (c := number_of(a)) is not None and c < math.inf:
            return c, b
    return None


def leaves_room(formula: Term) -> bool:
    """Not if what it makes an integer of has passed through 16 bits: then 127 may come out as 127.5.

    Nor if anything passes through 8, which is no mere error: 109 comes out as 112.
    """
    is_wide = all(cast.rounding.bits > 8 for cast in subterms(formula, TermOp.ROUNDED))
    return is_wide and all(cast.rounding.bits > 16 for t in _wholes(formula) for cast in subterms(t, TermOp.ROUNDED))


def _wholes(term: Term) -> list[Term]:
    return [t for t in subterms(term, TermOp.FUNCTION, TermOp.TRUNCATE) if t.op is TermOp.TRUNCATE or t.name in WHOLE]


def without_idle_limits(normal: Normaliser, facts: Facts, term: Term, declared: Mapping[str, Interval]) -> Term:
    if TermOp.REAL_MAX not in term.ops or not (declared or {TermOp.POWER, TermOp.FUNCTION} <= term.ops):
        return term
    spans = Spans(normal, lambda facts, read: declared.get(read.name, EVERYTHING), _MARGIN)
    rounded = (TermOp.ROUNDED, TermOp.ADD) if _wholes(term) else (TermOp.ROUNDED,)

    def form(facts: Facts, y: Term) -> Term:
        return normal.normalise(facts, extended(rewritten(y, TermOp.FLOAT, lambda rounding: rounding.args[0])).real)

    def may_stray(facts: Facts, part: Term) -> bool:
        """The normal form shows neither an overflow, nor the roundings of terms that cancel, which a jump magnifies."""
        if part.op is TermOp.ROUNDED:
            span = Interval(0, 0) if part.rounding.holds(BF16) else spans(facts, form(facts, part))
            return max(-span.lo, span.hi) > part.rounding.largest
        own, *each = (len(monomials(form(facts, t))) for t in (part, *part.args))
        return own < sum(each)

    def least(facts: Facts, y: Term) -> float:
        is_ranged = all(read.name in declared for read in subterms(y, TermOp.READ) if read.sort is Sort.REAL)
        is_scaled = any(t.number == -1 and TermOp.REAL_MAX in t.ops for t in subterms(y, TermOp.POWER))
        if (is_ranged or is_scaled) and TermOp.UNKNOWN not in y.ops and extended(y).infinite is FALSE:
            with suppress(TooLarge):
                if not any(may_stray(facts, part) for part in subterms(y, *rounded)):
                    return spans(facts, form(facts, y)).lo
        return -math.inf

    @cache
    def visit(facts: Facts, t: Term, slack: float = 0) -> Term:
        """Under `rint`, a whole limit that is passed by less than 1/2 does nothing either."""
        if TermOp.REAL_MAX not in t.ops or t.op is TermOp.SCAN:
            return t
        if t.op in BINDERS:
            variables, where, body = unbind(t, facts.free | t.free)
            own = visit(facts.assume(where), body)
            return t if own is body else rebind(t, variables, where, own)
        if t.op is TermOp.SELECT:
            test, a, b = t.args
            return rebuild(t, [test, visit(facts.assume(test), a), visit(facts.assume(~test), b)])
        if t.op is TermOp.NEGATIVE:
            return reals.negative(visit(facts, t.args[0], slack))
        if (limit := _limit(t)) is None:
            is_rint = t.op is TermOp.FUNCTION and t.name == "rint"
            return rebuild(t, [visit(facts, arg, 0.499 * is_rint) for arg in t.args])
        c, slack = limit[0], slack * limit[0].is_integer()
        own = visit(facts, limit[1], slack)
        return own if least(facts, own) >= c - slack else rebuild(t, [own if a is limit[1] else a for a in t.args])

    return visit(facts, term)
