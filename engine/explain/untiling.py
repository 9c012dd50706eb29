"""A kernel's term as its author thinks of it: one sum for a loop over tiles, and no masks that only pad.

This is for reports alone. Unlike the normal form it expands nothing, and it need not keep what is undefined.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from formalera.domains.core.budget import check_deadline
from formalera.domains.normal.reductions.reindex import Reduction, by_reads, count_idle, without_pinned
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, const, reals, select
from formalera.domains.terms.cases import case_conditions, is_integer_only, is_masked
from formalera.domains.terms.core import BINDERS, rebind, rebuild, replace, subterms, unbind
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import monomials

_NEUTRAL = {TermOp.SUM_OVER: ZERO, TermOp.MAX_OVER: reals.MINUS_INFINITY, TermOp.PRODUCT_OVER: ONE}
_WRAPPERS = (TermOp.SHIFT, TermOp.CUT_OFF, TermOp.COMPUTED_AS, TermOp.GROUP, TermOp.FLOAT)


def operands_of(op: TermOp, term: Term, whole: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """Of a chain of one operation."""
    check_deadline()
    is_link = term.op is op and not whole(term)
    return [leaf for arg in term.args for leaf in operands_of(op, arg, whole)] if is_link else [term]


def _folded(term: Term) -> Term:
    """What a 0 or a -inf among its operands makes of it. A power of `exp` moves inside."""
    if term.op in (TermOp.MULTIPLY, TermOp.ROUNDED) and ZERO in term.args:
        return ZERO
    if term.op is TermOp.POWER and term.args[0] is ZERO and term.number > 0:
        return ZERO
    if term.op in (TermOp.ADD, TermOp.MULTIPLY) and reals.MINUS_INFINITY in term.args:
        return reals.MINUS_INFINITY
    if term.op is TermOp.EXP and term.args[0] is reals.MINUS_INFINITY:
        return ZERO
    if term.op is TermOp.POWER and term.args[0].op is TermOp.EXP and term.number != -1:
        return reals.exp(reals.multiply(const(term.number), term.args[0].args[0]))
    if (term.op, *term.args) in ((TermOp.EXP, ZERO), (TermOp.POWER, ONE)):
        return ONE
    if term.op is TermOp.REAL_MAX and {*term.args} == {ZERO}:
        return ZERO
    return _NEUTRAL[term.op] if term.op in _NEUTRAL and term.args[1] is _NEUTRAL[term.op] else term


def _as_written(polynomial: Term, args: list[Term]) -> Term:
    """A closed form comes in the normal form, whose products would be expanded again."""
    pairs = zip(args, polynomial.numbers, strict=True)
    if polynomial.op is TermOp.MONOMIAL:
        return reduce(reals.multiply, (_folded(reals.power(arg, exponent)) for arg, exponent in pairs))
    return reduce(reals.add, (_folded(reals.multiply(const(weight), arg)) for arg, weight in pairs))


def plain(term: Term, *, casts: bool) -> Term:
    """Without what only the proofs need."""
    done: dict[Term, Term] = {}
    for part in subterms(term):
        args = [done[arg] for arg in part.args]
        if part.op in (TermOp.POLYNOMIAL, TermOp.MONOMIAL) and part.sort is Sort.REAL and TermOp.READ in part.ops:
            done[part] = _as_written(part, args)
            continue
        is_idle = part.op in _WRAPPERS or (part.op is TermOp.ROUNDED and not casts)
        done[part] = args[0] if is_idle else _folded(rebuild(part, args))
    check_deadline(len(done) // 16)
    return done[term]


def _merged(facts: Facts, op: TermOp, r: Reduction) -> tuple[Term, Reduction]:
    """(c, s) where c * s is the reduction, s has the variables of those directly inside it, and its set their masks."""
    scale = ONE
    while True:
        check_deadline()
        factors = operands_of(TermOp.MULTIPLY, r.body) if op is TermOp.SUM_OVER else [r.body]
        moving = [factor for factor in factors if not factor.free.isdisjoint(r.variables)]
        if moving and len(moving) < len(factors):
            scale = reduce(reals.multiply, (factor for factor in factors if factor not in moving), scale)
            r = r._replace(body=reduce(reals.multiply, moving))
        if r.body.op is op:
            more, where, body = unbind(r.body, facts.free | r.free)
            r = Reduction(r.variables + more, r.where & where, body)
            continue
        masks = (side for c in case_conditions(r.body) if not c.free.isdisjoint(r.variables) for side in (c, ~c))
        for mask in masks:
            if plain(replace(r.body, {mask: FALSE, ~mask: TRUE}), casts=True) is _NEUTRAL[op]:
                body = plain(replace(r.body, {mask: TRUE, ~mask: FALSE}), casts=True)
                r = Reduction(r.variables, r.where & mask, body)
                break
        else:
            return scale, r


def needed(facts: Facts, condition: Term) -> Term:
    """Without the parts that the facts and the simpler parts imply."""
    parts = sorted(conjuncts(condition), key=lambda part: sum(1 for _ in subterms(part)))
    for part in parts[::-1]:
        others = [other for other in parts if other is not part]
        parts = others if facts.assume(all_of(others)).proves(part) else parts
    return all_of(parts)


def _without_tiles(r: Reduction) -> Term:
    """Its set, with `k < 64 * n` for `k // 64 < n`."""

    def solved(bound: Term) -> Term:
        for tile, sign in monomials(bound.args[0]).items() if bound.op is TermOp.NONNEGATIVE else ():
            is_tile = tile.op is TermOp.FLOORDIV and tile.args[1].op is TermOp.CONST and tile.args[1].integer > 0
            if is_tile and abs(sign) == 1 and not tile.free.isdisjoint(r.variables):
                (index, size), rest = tile.args, bound.args[0] - tile * sign
                return index >= -rest * size if sign > 0 else index < (rest + 1) * size
        return bound

    return all_of(map(solved, conjuncts(r.where)))


def _reduction(facts: Facts, term: Term) -> Term:
    scale, r = _merged(facts, term.op, Reduction(*unbind(term, facts.free)))
    r = without_pinned(r)
    if facts.assume(r.where).is_empty():
        return _NEUTRAL[term.op]
    r, idle = by_reads(facts, r._replace(body=facts.assume(r.where).simplify(r.body)))
    count, r = count_idle(facts, r, idle)
    body, where = untiled(facts.assume(r.where), r.body), needed(facts, _without_tiles(r))
    total = rebind(term, r.variables, where, body) if r.variables else select(where, body, _NEUTRAL[term.op])
    return reals.multiply(untiled(facts, scale), reals.multiply(count if term.op is TermOp.SUM_OVER else ONE, total))


def untiled(facts: Facts, term: Term) -> Term:
    done: dict[Term, Term] = {}

    def visit(t: Term) -> Term:
        check_deadline()
        if t.op in _NEUTRAL:
            return _reduction(facts, t)
        if is_integer_only(t) or t.op in (TermOp.READ, *BINDERS):
            return facts.simplify(t)
        if is_masked(t) and (holds := facts.decide(t.args[0])) is not None:
            return known(t.args[1 if holds else 2])
        return _folded(rebuild(t, [*map(known, t.args)]))

    def known(t: Term) -> Term:
        return done[t] if t in done else done.setdefault(t, visit(t))

    return known(term)
