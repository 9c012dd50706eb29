"""The position of a maximum, as plain maxima.

For every small enough e > 0, the greatest p among the points at which x is greatest is
(max(x + e*p) - max(x)) / e. So positions are compared, however they were tiled, by the normal form of
maxima, in which e is an atom. Ties that break the other way give -p.
"""

from __future__ import annotations

from collections.abc import Callable

from formalera.domains.normal.form import outline
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, Sort, Term, TermOp, reals, select
from formalera.domains.terms.core import BINDERS, ordered, rebind, rebuild, replace, subterms, unbind
from formalera.domains.values.definedness import extended

_SMALL = reals.exp(reals.opaque("small"))
_STEERS = frozenset({"read", "unknown", "opaque", "nonnegative", "zero", "floordiv", "mod", "min", "max", "wrap"})
Equal = Callable[[Facts, Term, Term], bool]


def key(value: Term, position: Term) -> Term:
    return reals.add(value, reals.multiply(_SMALL, position))


def position_from(best_key: Term, best: Term, otherwise: Term) -> Term:
    """Where all the values are -inf, the position is `otherwise`."""
    return select(extended(best).minus, otherwise, reals.divide(reals.subtract(best_key, best), _SMALL))


def with_keys(facts: Facts, term: Term, equal: Equal) -> Term:
    """Rewrites each position of a maximum that is used as a value. One that is used as an index stays."""
    done: dict[Term, Term] = {}

    def visit(t: Term) -> Term:
        if t not in done:
            done[t] = rewritten(t) if {TermOp.MAX_OVER, TermOp.COMPARE} <= t.ops and t.op not in _STEERS else t
        return done[t]

    def rewritten(t: Term) -> Term:
        if t.op not in BINDERS:
            return rebuild(t, [visit(arg) for arg in t.args])
        variables, where, body = unbind(t, facts.free)
        found = _position(facts, t, equal) if t.op is TermOp.MAX_OVER and t.sort is Sort.INT else None
        return rebind(t, variables, where, with_keys(facts.assume(where), body, equal)) if found is None else found

    return visit(term)


def _position(facts: Facts, most: Term, equal: Equal) -> Term | None:
    """The most of p where x equals its own maximum, if what the other points offer is no greater."""
    variables, where, body = unbind(most, facts.free)
    tests = (t for part in (where, body) for t in subterms(part, TermOp.COMPARE) if t.data[0] == "==")
    for test in tests:
        x, best = sorted(test.args, key=lambda side: side.free.isdisjoint(variables))
        (points, position), (others, filler) = ([replace(t, {test: v}) for t in (where, body)] for v in (TRUE, FALSE))
        if not best.free.isdisjoint(variables) or TermOp.COMPARE in points.ops:
            continue
        if others is not FALSE and not (filler.op is TermOp.CONST and facts.assume(points).proves(position >= filler)):
            continue
        for sign in (lambda t: t, reals.negative):
            greatest = reals.max_over(variables, points, sign(x))
            # Rounded values are equal in floats only if they are computed alike.
            alike = not test.data[1] or outline(sign(best)) is outline(greatest)
            if sign(best) is greatest or (alike and equal(facts, sign(best), greatest)):
                anywhere = reals.opaque(f"position{most.key}", ordered(most.free), Sort.INT)
                return position_from(reals.max_over(variables, points, key(sign(x), position)), sign(best), anywhere)
    return None
