"""The position of a maximum, as plain maxima.

For every small enough e > 0, the greatest p among the points at which x is greatest is
(max(x + e*p) - max(x)) / e. So positions are compared, however they were tiled, by the normal form of
maxima, in which e is an atom. Ties that break the other way give -p.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from formalera.domains.polyhedra import Facts
from formalera.domains.rules.rule import Phase, Prover, Rule
from formalera.domains.terms import FALSE, TRUE, ZERO, Sort, Term, TermOp, equal, reals, select, substitute
from formalera.domains.terms.cases import has_bound_variable, is_integer_only, outline
from formalera.domains.terms.core import fresh, ordered, rebuild, replace, subterms, unbind
from formalera.domains.values.definedness import extended

_SMALL = reals.exp(reals.opaque("small"))
_NEEDS = frozenset({TermOp.COMPARE, TermOp.MAX_OVER})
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


class Attaining(NamedTuple):
    """The greatest `position` among the `points` at which `x` equals `best`, which is the same at all of them."""

    variables: tuple[Term, ...]
    points: Term
    position: Term
    test: Term
    x: Term
    best: Term


def attaining(facts: Facts, maximum: Term) -> Iterator[Attaining]:
    """The ways to read an integer maximum so, given that some point attains it. The other points offer no more."""
    variables, where, body = unbind(maximum, facts.free)
    tests = (t for part in (where, body) for t in _tests(part, variables)) if maximum.sort is Sort.INT else ()
    for test in tests:
        x, best = sorted(test.args, key=lambda side: side.free.isdisjoint(variables))
        (points, position), (others, filler) = ([replace(t, {test: v}) for t in (where, body)] for v in (TRUE, FALSE))
        if not best.free.isdisjoint(variables) or TermOp.COMPARE in points.ops:
            continue
        if others is FALSE or (filler.op is TermOp.CONST and facts.assume(points).proves(position >= filler)):
            yield Attaining(variables, points, position, test, x, best)


def _tests(term: Term, variables: tuple[Term, ...]) -> Iterator[Term]:
    """The outermost equations of floats that depend on the variables."""
    if term.op is TermOp.COMPARE:
        yield from [term] * (term.comparison.relation == "==" and not term.free.isdisjoint(variables))
    elif TermOp.COMPARE in term.ops and not term.free.isdisjoint(variables) and term.op is not TermOp.MAX_OVER:
        for arg in term.args:
            yield from _tests(arg, variables)


SIGNS: tuple[Callable[[Term], Term], ...] = (lambda t: t, reals.negative)


def _extremes(prover: Prover, facts: Facts, maximum: Term) -> Iterator[tuple[Attaining, Callable[[Term], Term]]]:
    """Those in which `best` is the maximum of `x`, each with the sign that makes it so."""
    for found in attaining(facts, maximum):
        for sign in SIGNS:
            best, greatest = sign(found.best), reals.max_over(found.variables, found.points, sign(found.x))
            # Rounded values are equal in floats only if they are computed alike.
            alike = not found.test.comparison.on_machine or outline(best) is outline(greatest)
            if best is greatest or (alike and prover.equal(facts, best, greatest)):
                yield found, sign


def _position(prover: Prover, facts: Facts, maximum: Term) -> Term | None:
    for found, sign in _extremes(prover, facts, maximum):
        otherwise = reals.opaque(f"position{maximum.key}", ordered(maximum.free), Sort.INT)
        keys = reals.max_over(found.variables, found.points, key(sign(found.x), found.position))
        return position_from(keys, sign(found.best), otherwise)
    return None


def indexing(term: Term) -> list[Term]:
    """The positions at which it reads."""
    reads = (read for read in subterms(term, TermOp.READ) if read.ops >= _NEEDS) if term.ops >= _NEEDS else ()
    found = (t for read in reads for t in subterms(read, TermOp.BOUNDED) if t.ops >= _NEEDS and t.data is None)
    return [t for t in dict.fromkeys(found) if not has_bound_variable(t)]


def anywhere(term: Term) -> Term:
    """With any integer in its range for each of those. To expand them is slow, and helps only if the spec has some."""
    names = {t: reals.opaque(f"position{t.key}", ordered(t.free), Sort.INT) for t in indexing(term)}
    return replace(term, {t: rebuild(t, [name, *t.args[1:]]) for t, name in names.items()}) if names else term


def _through_position(prover: Prover, facts: Facts, term: Term) -> Term | None:
    """f(the first p at which x is greatest) is the least f(p) among those p, if f never falls. Likewise for the last.

    So the best of the blocks' own positions is a position of a maximum too.
    """
    for chosen in indexing(term) if term.sort is Sort.INT else ():
        value, least, greatest = chosen.args[:3]
        way = 1 if value.op is TermOp.MAX_OVER else -1
        for own, _ in _extremes(prover, facts, value * way) if (value * way).op is TermOp.MAX_OVER else ():
            p, q = fresh(2, facts.free | term.free | set(own.variables))
            if len(own.variables) > 1 or own.position is not own.variables[0] * way:
                continue
            points, test = (substitute(part, {own.variables[0]: p}) for part in (own.points, own.test))
            points &= (least <= p) & (p <= greatest)
            f = facts.assume(points).simplify(replace(term, {chosen: p}))
            later = facts.assume(points & substitute(points, {p: q}) & (p < q))
            if later.proves(f <= substitute(f, {p: q})):
                return reals.max_over([p], points & test, f * way, Sort.INT) * way
    return None


def one_lane(prover: Prover, facts: Facts, total: Term) -> Term | None:
    """A sum of what is 0 but at one position is its value there."""
    variables, where, body = unbind(total, facts.free)
    if len(variables) > 1 or body.op is not TermOp.SELECT or body.args[2] is not ZERO or not is_integer_only(where):
        return None
    test, (j,) = body.args[0], variables
    for at in (j - test.args[0], j + test.args[0]) if test.op is TermOp.ZERO else ():
        if j not in at.free and test is equal(j, at) and facts.proves(substitute(where, {j: at})):
            return facts.simplify(substitute(body.args[1], {j: at}))
    return None


PICKING = (
    Rule("a sum of one lane", TermOp.SUM_OVER, one_lane, phase=Phase.WRITTEN, needs=_NEEDS),
    Rule("a rising function of a position", TermOp.POLYNOMIAL, _through_position, phase=Phase.WRITTEN, needs=_NEEDS),
)
POSITIONS = (
    *PICKING,
    Rule("position of a maximum", TermOp.MAX_OVER, _position, phase=Phase.WRITTEN, needs=_NEEDS),
)
