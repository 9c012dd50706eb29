"""The first position of a maximum is never in the padding, so it may index what the tile was loaded from."""

from __future__ import annotations

from contextlib import suppress

from formalera.domains.floats.terms import over_the_reals
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.positions import SIGNS, attaining
from formalera.domains.rules.powers import TooLarge
from formalera.domains.terms import FALSE, TRUE, ZERO, Sort, Term, TermOp, integers, reals, substitute
from formalera.domains.terms.cases import has_bound_variable
from formalera.domains.terms.core import rebuild, replace, subterms
from formalera.domains.values.definedness import extended


def before_padding(sizes: Facts, facts: Facts, value: Term) -> Term:
    """The same value, with a narrower range if it is such a position.

    If x is -inf from lane n on, and no lane is NaN, then its first maximum lies before n, or all are -inf and it is 0.
    """
    if value.op is not TermOp.BOUNDED or (maximum := -value.args[0]).op is not TermOp.MAX_OVER:
        return value
    for found in attaining(facts, maximum) if TermOp.INFINITY in maximum.ops else ():
        j, inside = found.variables[0], facts.assume(found.points)
        signs = [s for s in SIGNS if s(found.best) is reals.max_over(found.variables, found.points, s(found.x))]
        starts_at_0 = inside.proves(j >= 0) and sizes.proves(substitute(found.points, {j: ZERO}))
        if not (signs and found.position is -j and starts_at_0):
            continue
        x = extended(over_the_reals(_without_positions(signs[0](found.x))))
        for last in (j - 1 - test.args[0] for test in subterms(x.minus, TermOp.NONNEGATIVE) if j in test.free):
            is_size = last.free <= sizes.free and last.ops.isdisjoint({TermOp.READ, TermOp.UNKNOWN})
            is_end = is_size and sizes.proves(last >= 0) and _holds(inside.assume(j > last), x.minus)
            if is_end and _holds(inside, ~x.undefined):
                return integers.within(value.args[0], ZERO, sizes.simplify(integers.minimum(last, value.args[2])))
    return value


def _without_positions(x: Term) -> Term:
    """With any integers in their ranges for those of earlier rounds."""
    found = (t for t in subterms(x, TermOp.BOUNDED) if TermOp.COMPARE in t.ops and not has_bound_variable(t))
    names = {t: rebuild(t, [reals.opaque(f"round {n}", (), Sort.INT), *t.args[1:]]) for n, t in enumerate(found)}
    return replace(x, names)


def _holds(facts: Facts, condition: Term) -> bool:
    with suppress(TooLarge):
        return condition is not FALSE and Normaliser(ZERO, facts).normalise_tiled(facts, condition) is TRUE
    return False
