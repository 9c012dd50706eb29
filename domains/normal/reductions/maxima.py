"""The normal form of maxima and of `exists`. Both are idempotent: a point may count any number of times."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, permutations

from formalera.domains.normal.reductions.reindex import Reduction, by_reads, points_read
from formalera.domains.normal.reductions.sums import Reductions
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, any_of, equal, reals, substitute
from formalera.domains.terms.cases import is_integer_only
from formalera.domains.terms.core import fresh, node, ordered, unbind
from formalera.domains.terms.logic import conjuncts, disjuncts, exists
from formalera.domains.terms.polynomials import atoms, factors, from_factors, monomials, separate
from formalera.domains.theories.offsets import bounds_in, segment_instances
from formalera.domains.values.signs import is_positive, signs


class Maxima:
    def __init__(self, reductions: Reductions) -> None:
        self.sets, self.normal = reductions, reductions.normal

    def _pieces(self, facts: Facts, reduction: Reduction) -> Iterator[Reduction]:
        """Flat maxima whose greatest is the maximum of `reduction`."""
        nested = reduction.body
        if nested.op is TermOp.REAL_MAX:
            for arg in nested.args:
                yield from self._pieces(facts, Reduction(reduction.variables, reduction.where, arg))
        elif nested.op is TermOp.MAX_OVER:
            more, where, body = unbind(nested, facts.free | reduction.free)
            yield from self._pieces(facts, Reduction(reduction.variables + more, reduction.where & where, body))
        else:
            for inner, r in self.sets.cases(facts, reduction):
                mask = self.sets.mask(inner, r.variables, r.body)
                if r.body.op in (TermOp.REAL_MAX, TermOp.MAX_OVER):
                    yield from self._pieces(facts, r)
                elif mask is None and (lifted := _lifted(inner, r.body)) is not None:
                    yield from self._pieces(facts, Reduction(r.variables, r.where, lifted))
                elif mask is not None:
                    for side in (mask, ~mask):
                        yield from self._pieces(facts, Reduction(r.variables, r.where & side, r.body))
                else:
                    yield self._close_idempotent(facts, r)

    def _close_idempotent(self, facts: Facts, reduction: Reduction) -> Reduction:
        r, idle = by_reads(facts, reduction)
        where = facts.gist(exists(idle, r.where))
        r = self.sets.named(facts, Reduction(r.variables, where, r.body))
        return Reduction(r.variables, r.where, self.normal.normalise(facts.assume(r.where), r.body))

    def greatest(self, facts: Facts, term: Term) -> Term:
        merged: dict[tuple[tuple[Term, ...], Term], Term] = {}
        pieces = [_at_a_segment(facts, r) for r in self._pieces(facts, Reduction((), TRUE, term))]
        taken = facts.free | term.free
        for r in pieces:
            variables = fresh(len(r.variables), taken)
            names = dict(zip(r.variables, variables, strict=True))
            key = (variables, substitute(r.body, names))
            merged[key] = merged.get(key, FALSE) | substitute(r.where, names)
        for (variables, body), where in list(merged.items()):
            for single in [b for vs, b in merged if variables and not vs]:  # An element taken by itself joins the set.
                for point in points_read(Reduction(variables, where, body), single):
                    if ((), single) in merged and self.normal.normalise(facts, substitute(body, point)) is single:
                        merged[variables, body] |= merged.pop(((), single)) & all_of(map(equal, point, point.values()))
        args = set()
        for (variables, body), where in merged.items():
            r = self.sets.named(facts, Reduction(variables, where, body))
            always = not variables and facts.proves(r.where)
            args.add(body if always else reals.max_over(*r))
        for a, b in permutations(ordered(args), 2):
            args -= {b} if a in args and b in args and _dominates(facts, a, b) else set()
        if any(map(_is_padding, args)) and any(_is_absolute(facts, a, b) for a, b in combinations(args, 2)):
            args = {arg for arg in args if not _is_padding(arg)}
        if len(args) > 1:
            return node(TermOp.REAL_MAX, Sort.REAL, ordered(args))
        # A maximum over no points is never used: the term that had it is -inf.
        return _lowered(facts, next(iter(args), ZERO))

    def somewhere(self, facts: Facts, term: Term) -> Term:
        if is_integer_only(term):
            return facts.simplify(term)
        variables, where, _ = unbind(term, facts.free)
        return any_of(self._somewhere(facts, variables, where))

    def _somewhere(self, facts: Facts, variables: tuple[Term, ...], where: Term) -> Iterator[Term]:
        for option in disjuncts(self.normal.normalise_tiled(facts, where)):
            points = all_of(filter(is_integer_only, conjuncts(option)))
            test = all_of(part for part in conjuncts(option) if not is_integer_only(part))
            mask = self.sets.mask(facts.assume(points), variables, test)
            if test.op is TermOp.OR or mask is not None:
                for side in test.args if mask is None else (test & mask, test & ~mask):
                    yield from self._somewhere(facts, variables, points & side)
            elif test.op is TermOp.EXISTS:
                more, inside, _ = unbind(test, facts.free | where.free | set(variables))
                yield from self._somewhere(facts, variables + more, points & inside)
            else:
                r = self._close_idempotent(facts, Reduction(variables, points, test))
                yield exists(r.variables, r.where & r.body)


def _at_a_segment(facts: Facts, r: Reduction) -> Reduction:
    """The greatest offset up to a position starts its segment: a point of the set, which no other is proved to beat."""
    if len(r.variables) == 1 and r.body.sort is Sort.INT and bounds_in(r.body) and is_integer_only(r.where):
        for segment, _ in segment_instances(exists(r.variables, r.where)):
            best = r.at({r.variables[0]: segment})
            if facts.proves(best.where) and facts.assume(r.where).proves(r.body <= best.body):
                return Reduction((), TRUE, best.body)
    return r


def _dominates(facts: Facts, a: Term, b: Term) -> bool:
    """Whether b is a padding, of one number or of none above 0, and a has a point that is no less wherever b counts."""
    (points, where, high), (others, counts, low) = (
        unbind(t, facts.free | a.free | b.free) if t.op is TermOp.MAX_OVER else ((), TRUE, t) for t in (a, b)
    )
    if others or not all(t.sort is Sort.INT or t.op is TermOp.CONST for t in (high, low)):
        if not points or TermOp.READ in low.ops or 1 in signs(facts.assume(counts), low):
            return False
        origin = dict.fromkeys(points, ZERO)
        return -1 not in signs(facts, substitute(high, origin)) and facts.proves(substitute(where, origin))
    facts = facts.assume(counts)
    return -1 not in signs(facts.assume(where), high - low) and facts.proves(exists(points, where))


def _is_padding(piece: Term) -> bool:
    value = piece.args[1] if piece.op is TermOp.MAX_OVER else piece
    return value.op is TermOp.CONST and value.number <= 0


def _is_absolute(facts: Facts, a: Term, b: Term) -> bool:
    """Whether they are the maxima of f and of -f over one set, which has a point. Then one of them is at least 0."""
    if not (a.op is b.op is TermOp.MAX_OVER and a.data == b.data and a.args == (b.args[0], -b.args[1])):
        return False
    return not _is_padding(a) and not _is_padding(b) and facts.proves(exists(*unbind(a, facts.free)[:2]))


def _lifted(facts: Facts, poly: Term) -> Term | None:
    """s * max(f) + c is max(s * f + c), for s > 0."""
    maxima = {a for a in atoms(poly) if a.op in (TermOp.MAX_OVER, TermOp.REAL_MAX) and TermOp.MAX_OVER in a.ops}
    found = [(m, a) for m in monomials(poly) for a in factors(m) if a in maxima]
    if len(found) != 1 or factors(found[0][0])[found[0][1]] != 1:
        return None
    ((monomial, maximum),) = found
    scale = from_factors({**factors(monomial), maximum: 0}) * monomials(poly)[monomial]
    shift = poly - monomial * monomials(poly)[monomial]

    def inside(term: Term) -> Term:
        if term.op is TermOp.REAL_MAX:
            return node(TermOp.REAL_MAX, Sort.REAL, ordered(map(inside, term.args)))
        if term.op is not TermOp.MAX_OVER:
            return powers.times(scale, term) + shift
        variables, where, body = unbind(term, facts.free | poly.free)
        return reals.max_over(variables, where, inside(body))

    return inside(maximum) if is_positive(facts, scale) else None


def _lowered(facts: Facts, maximum: Term) -> Term:
    """max(s * f + c) is s * max(f) + c, for s > 0. This is for a maximum that stands alone."""
    if maximum.op is not TermOp.MAX_OVER or not maximum.data[0]:
        return maximum
    variables, where, body = unbind(maximum, facts.free)
    moving, shift = separate(body, frozenset(variables))
    if moving is ZERO:
        return shift
    c, common, _ = powers.content(facts, moving, positive=True)
    scale = from_factors({atom: e for atom, e in common.items() if atom.free.isdisjoint(variables)}) * c
    if shift is ZERO and scale is ONE:
        return maximum
    unscaled = powers.times(moving, powers.power(facts, scale, -1))
    return powers.times(scale, reals.max_over(variables, where, unscaled)) + shift
