"""The position of a maximum, as plain maxima.

For every small enough e > 0, the greatest p among the points at which x is greatest is
(max(x + e*p) - max(x)) / e. So positions are compared, however they were tiled, by the normal form of
maxima, in which e is an atom. Ties that break the other way give -p.
"""

from __future__ import annotations

from formalera.domains.polyhedra import Facts
from formalera.domains.rules.rule import Phase, Prover, Rule
from formalera.domains.terms import FALSE, TRUE, Sort, Term, TermOp, reals, select
from formalera.domains.terms.cases import outline
from formalera.domains.terms.core import ordered, replace, subterms, unbind
from formalera.domains.values.definedness import extended

_SMALL = reals.exp(reals.opaque("small"))
# The rule is for a position that is used as a value. Below these ops it is used as an integer, and stays.
INDEXING = frozenset(
    TermOp[name]
    for name in ("READ", "UNKNOWN", "OPAQUE", "NONNEGATIVE", "ZERO", "FLOORDIV", "MOD", "MIN", "MAX", "WRAP")
)


def key(value: Term, position: Term) -> Term:
    return reals.add(value, reals.multiply(_SMALL, position))


def position_from(best_key: Term, best: Term, otherwise: Term) -> Term:
    """Where all the values are -inf, the position is `otherwise`."""
    return select(extended(best).minus, otherwise, reals.divide(reals.subtract(best_key, best), _SMALL))


def _position(prover: Prover, facts: Facts, maximum: Term) -> Term | None:
    """The greatest p where x equals its own maximum, if what the other points offer is no greater."""
    if maximum.sort is not Sort.INT:
        return None
    variables, where, body = unbind(maximum, facts.free)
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
            if sign(best) is greatest or (alike and prover.equal(facts, sign(best), greatest)):
                anywhere = reals.opaque(f"position{maximum.key}", ordered(maximum.free), Sort.INT)
                return position_from(reals.max_over(variables, points, key(sign(x), position)), sign(best), anywhere)
    return None


POSITIONS = (
    Rule("position of a maximum", TermOp.MAX_OVER, _position, phase=Phase.WRITTEN, needs=frozenset({TermOp.COMPARE})),
)
