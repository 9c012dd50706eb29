"""The normal form of sums, however they were tiled, looped or split."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import combinations
from typing import Protocol

from formalera.domains import proof_log
from formalera.domains.normal.reductions import reindex
from formalera.domains.normal.reductions.reindex import Reduction
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, equal, reals, select, substitute
from formalera.domains.terms.cases import case_conditions, is_integer_only
from formalera.domains.terms.core import bind, bound_variables, fresh, unbind
from formalera.domains.terms.logic import exists
from formalera.domains.terms.polynomials import add_up, atoms, factors, from_factors, monomials
from formalera.domains.values.signs import is_positive

_PRODUCTS = frozenset({TermOp.EXP, TermOp.PRODUCT_OVER})


class NormalForms(Protocol):
    def normalise(self, facts: Facts, term: Term) -> Term: ...

    def normalise_tiled(self, facts: Facts, term: Term) -> Term: ...


def _opened(binder: Term, variables: Sequence[Term]) -> tuple[Term, Term]:
    names = dict(zip(bound_variables(binder), variables, strict=True))
    return substitute(binder.args[0], names), substitute(binder.args[1], names)


def alike(facts: Facts, a: Term, b: Term) -> tuple[Reduction, Term] | None:
    """If two reductions have one body: the first, opened, and the set of the second."""
    if a.op != b.op or a.data[0] != b.data[0]:
        return None
    variables = fresh(a.data[0], facts.free | a.free | b.free)
    (first, body), (second, other) = _opened(a, variables), _opened(b, variables)
    return (Reduction(variables, first, body), second) if body is other else None


class Reductions:
    def __init__(self, normal: NormalForms, merge_factors: Callable[[Reductions, Facts, Term], Term | None]) -> None:
        self.normal, self._merge_factors = normal, cache(partial(merge_factors, self))
        self._sets: dict[Term, None] = {}  # One name for each set met so far, as an `exists` binder.
        self._closed: dict[tuple[Facts, Term], Term] = {}
        self.has_short_range = False

    def cases(self, facts: Facts, reduction: Reduction) -> Iterator[tuple[Facts, Reduction]]:
        """The nonempty reduction with a tiled body, or nothing; with the facts inside it."""
        reduction = reindex.without_segments(facts, reindex.without_pinned(reduction))
        where = self.normal.normalise_tiled(facts, reduction.where)
        inner = facts.assume(where)
        if not inner.is_empty():
            yield inner, Reduction(reduction.variables, where, self.normal.normalise_tiled(inner, reduction.body))

    def mask(self, inner: Facts, variables: Sequence[Term], body: Term) -> Term | None:
        """A condition in the body that belongs in the set."""
        moving = (c for c in case_conditions(body) if not c.free.isdisjoint(variables))
        return next((c for c in moving if inner.decide(c) is None), None)

    def total(self, facts: Facts, variables: tuple[Term, ...], where: Term, body: Term) -> Term:
        """Splits by linearity, pulls out what does not move, moves masks into the set, and flattens."""
        while body.op is TermOp.SELECT and body.args[2] is ZERO and is_integer_only(body.args[0]) and variables:
            where, body = where & body.args[0], body.args[1]
        parts = []
        for inner, r in self.cases(facts, Reduction(variables, where, body)):
            for monomial, c in monomials(r.body).items():
                exponents = factors(monomial)
                fixed = {atom: e for atom, e in exponents.items() if atom.free.isdisjoint(r.variables)}
                moving = from_factors({atom: e for atom, e in exponents.items() if atom not in fixed})
                part = powers.times(from_factors(fixed) * c, self._total_of_monomial(facts, inner, r, moving))
                # Over no points, a factor such as 1/n was never evaluated: it must not cancel anything.
                if any((e < 0 or e.denominator != 1) and not is_positive(facts, a) for a, e in fixed.items()):
                    nonempty = exists(r.variables, r.where)
                    part = part if facts.proves(nonempty) else select(nonempty, part, ZERO)
                parts.append(part)
        return add_up(parts)

    def _total_of_monomial(self, facts: Facts, inner: Facts, r: Reduction, moving: Term) -> Term:
        mask = self.mask(inner, r.variables, moving)
        if mask is not None:
            return add_up(self.total(facts, r.variables, r.where & side, moving) for side in (mask, ~mask))
        nested = [(atom, e) for atom, e in factors(moving).items() if atom.op is TermOp.SUM_OVER]
        if len(nested) == 1 and nested[0][1] == 1:
            more, where, body = unbind(nested[0][0], inner.free | r.free)
            rest = from_factors({**factors(moving), nested[0][0]: 0})
            return self.total(facts, r.variables + more, r.where & where, reals.multiply(rest, body))
        return reals.total(r.variables, r.where, moving)

    def close(self, facts: Facts, poly: Term) -> Term:
        """Re-indexes each sum of a tiled form, and merges sums of one body."""
        if TermOp.SUM_OVER not in poly.ops and TermOp.PRODUCT_OVER not in poly.ops:
            return poly
        parts = []
        for monomial, c in monomials(poly).items():
            product = ONE * c
            for atom, e in factors(monomial).items():
                closed = self._close_sum(facts, atom) if atom.op is TermOp.SUM_OVER else atom
                factor = from_factors({atom: e}) if closed is atom else powers.power(facts, closed, e)
                product = powers.times(product, factor)
            parts.append(product)
        result = add_up(parts)
        for monomial, c in monomials(result).items():
            may_merge = monomial.op is TermOp.MONOMIAL and not monomial.ops.isdisjoint(_PRODUCTS)
            if may_merge and (shorter := self._merge_factors(facts, monomial)) is not None:
                return self.close(facts, result + (shorter - monomial) * c)
        while (merged := self.merge_once(facts, result)) is not None:
            result = proof_log.step("merge sums", facts.conditions, result, merged)
        return result

    def _close_sum(self, facts: Facts, atom: Term) -> Term:
        if (facts, atom) not in self._closed:
            count, r = reindex.count_idle(facts, *reindex.by_reads(facts, Reduction(*unbind(atom, facts.free))))
            r = self.named(facts, r)
            body = self.normal.normalise(facts.assume(r.where), r.body)
            if not r.variables:
                result = self.normal.normalise(facts, select(r.where, body, ZERO))
            elif body is not r.body and (
                body.op in (TermOp.POLYNOMIAL, TermOp.CONST) or any(a.free.isdisjoint(r.variables) for a in atoms(body))
            ):  # The new indices let it simplify, so linearity applies again.
                self._closed[facts, atom] = atom  # That may lead back here.
                result = self.close(facts, self.total(facts, r.variables, r.where, body))
            else:
                result = reals.total(r.variables, r.where, body)
                self._closed[facts, result] = result
            self._closed[facts, atom] = proof_log.step("reindex sum", facts.conditions, atom, count * result)
        return self._closed[facts, atom]

    def named(self, facts: Facts, r: Reduction) -> Reduction:
        """`r` over standard variables, its set replaced by the first equal one that this proof met."""
        self.has_short_range = self.has_short_range or bool(reindex.short_range(facts, r))
        variables = fresh(len(r.variables), facts.free | (r.free - set(r.variables)))
        names = dict(zip(r.variables, variables, strict=True))
        where, body = substitute(r.where, names), substitute(r.body, names)
        for known in self._sets:
            # It may bring in sizes, but not the variable of an enclosing reduction.
            foreign = any(v.data.startswith("'") or v not in facts.free for v in known.free - where.free)
            if known.data[0] == len(variables) and not foreign and known.free.isdisjoint(variables):
                other = _opened(known, variables)[0]
                if other is where or (facts.assume(where).proves(other) and facts.assume(other).proves(where)):
                    return Reduction(variables, other, body)
        if (name := bind(TermOp.EXISTS, Sort.BOOL, variables, where, TRUE)).op is TermOp.EXISTS:
            self._sets[name] = None
        return Reduction(variables, where, body)

    def merge_once(self, facts: Facts, poly: Term) -> Term | None:
        """Replaces two monomials that differ only in the set of one sum by one, if it can."""
        parts = monomials(poly)
        by_cofactor: dict[Term, list[tuple[Term, Term]]] = {}
        for monomial in parts:
            for atom, e in factors(monomial).items():
                if atom.op is TermOp.SUM_OVER and e == 1:
                    by_cofactor.setdefault(from_factors({**factors(monomial), atom: 0}), []).append((monomial, atom))
        for cofactor, sums in by_cofactor.items():
            for (m, a), (n, b) in combinations(sums, 2):
                if (pair := alike(facts, a, b)) and abs(parts[m]) == abs(parts[n]):
                    r, other = pair
                    joint = self._joint(facts, r, other, same_sign=parts[m] == parts[n])
                    if joint is not None:
                        return poly - m * parts[m] - n * parts[n] + cofactor * joint * parts[m]
        for cofactor, sums in by_cofactor.items():
            for m, atom in sums:
                r = Reduction(*unbind(atom, facts.free | poly.free))
                for point in reindex.points_read(r, poly):
                    single = powers.times(cofactor, self.normal.normalise(facts, substitute(r.body, point)))
                    if abs(parts.get(single, 0)) == abs(parts[m]):
                        where = all_of(equal(v, value) for v, value in point.items())
                        joint = self._joint(facts, r, where, same_sign=parts[single] == parts[m])
                        if joint is not None:
                            return poly - m * parts[m] - single * parts[single] + cofactor * joint * parts[m]
        return None

    def _joint(self, facts: Facts, r: Reduction, other: Term, *, same_sign: bool) -> Term | None:
        """sum(r) + or - the same sum over `other`, as one sum: for disjoint or for nested sets."""

        def over(where: Term) -> Term:
            is_empty = facts.assume(where).is_empty()
            return ZERO if is_empty else reals.total(*self.named(facts, Reduction(r.variables, where, r.body)))

        if same_sign:
            return over(r.where | other) if facts.assume(r.where).proves(~other) else None
        if facts.assume(other).proves(r.where):
            return over(r.where & ~other)
        return -over(other & ~r.where) if facts.assume(r.where).proves(other) else None
