"""Proves that one sum of products of magnitudes is at most a constant times another, term by term."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import partial, reduce
from itertools import chain, islice, permutations
from typing import NamedTuple

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.floats import ranges
from formalera.domains.floats.bounds import plus
from formalera.domains.floats.estimates import ARGUMENT, SUBNORMAL
from formalera.domains.floats.names import Names, instance
from formalera.domains.floats.ranges import Range, point
from formalera.domains.floats.setting import RATIO, STEEP
from formalera.domains.floats.triangles import by_triangles
from formalera.domains.normal.equality.coefficients import by_coefficients, has_long_weights
from formalera.domains.normal.reductions.reindex import Reduction, points_read
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, const, reals, select, substitute
from formalera.domains.terms.cases import case_conditions, has_bound_variable, number_of
from formalera.domains.terms.core import bound_variables, rebuild, replace, subterms, unbind
from formalera.domains.terms.ops import Number
from formalera.domains.terms.polynomials import add_up, factors, from_factors, monomials

_Atoms = Mapping[Term, Number]


class Excess(NamedTuple):
    """What is not dominated, and the least constant that would do for it. That is infinite if none would."""

    terms: Term
    ratio: float


class Dominance:
    def __init__(self, names: Names) -> None:
        self.names, self.normal = names, names.normal
        # By a symbol's name, a bound on it over its parameters. The first kind is also a lower bound.
        self.definitions: dict[str, Term] = {}
        self.upper_bounds: dict[str, Term] = {}
        self._cases = 0

    def ratio(self, facts: Facts, small: Term, large: Term) -> float | Excess:
        """A constant c <= RATIO with small <= c * large."""
        if small is ZERO or small is large:
            return 1.0
        is_recurrence = any(map(has_long_weights, (small, large, *self.definitions.values())))
        if is_recurrence and (by_weights := self._by_coefficients(facts, small, large)) is not None:
            return by_weights
        return self._by_monomials(facts, small, large)

    def _by_coefficients(self, facts: Facts, small: Term, large: Term) -> float | None:
        worst, wider = 1.0, large
        for _ in range(LIMITS.bound_expansions):
            wider = _expanded(wider, partial(self._definition, self.definitions))
        wider = plus(large, wider)
        for there, a, b in by_coefficients(facts, small, wider):
            if a is small or isinstance(found := 1.0 if a is ZERO else self._by_monomials(there, a, b), Excess):
                return None
            worst = max(worst, found)
        return worst

    def _by_monomials(self, facts: Facts, small: Term, large: Term) -> float | Excess:
        worst, small, large = 1.0, self.normal.normalise(facts, small), self.normal.normalise(facts, large)
        whole = small
        for attempt in range(LIMITS.bound_expansions + 1):
            ratio, left = self._matched(facts, small, large)
            worst = worst + ratio if attempt else max(worst, ratio)
            if left.terms is ZERO:
                return worst
            if (by_cases := self._by_cases(facts, left.terms, large)) is not None:
                return by_cases if isinstance(by_cases, Excess) else worst + by_cases
            opened = self._opened(facts, left.terms, large)
            if opened == (left.terms, large):
                break
            small, large = opened
        sides = (self.normal.normalise(facts, self.names.resolved(facts, side)) for side in (large, whole))
        if (wider := by_triangles(self.names, facts, left.terms, sides)) is not left.terms:
            more, rest = self._matched(facts, wider, large)
            return worst + more if rest.terms is ZERO else left
        return left

    def without_subnormals(self, facts: Facts, bound: Term) -> Term:
        """Without the terms for float16's underflow that no divisor or exponential may magnify."""

        def is_magnified(monomial: Term) -> bool:
            parts = (factors(part) for part in (monomial, *subterms(monomial, TermOp.MONOMIAL)))
            risky = ({a: e for a, e in atoms.items() if e < 0 or a.op is TermOp.EXP} for atoms in parts)
            return any(self._supremum(facts, atoms) > STEEP for atoms in risky)

        parts = monomials(self.normal.normalise(facts, bound))
        return add_up(m * c for m, c in parts.items() if SUBNORMAL not in factors(m) or is_magnified(m))

    def _by_cases(self, facts: Facts, small: Term, large: Term) -> float | Excess | None:
        split = next(
            (c for c in chain(case_conditions(small), case_conditions(large)) if facts.decide(c) is None), None
        )
        if split is None or self._cases >= LIMITS.case_splits:
            return None
        self._cases += 1
        first = self.ratio(facts.assume(split), small, large)
        second = first if isinstance(first, Excess) else self.ratio(facts.assume(~split), small, large)
        return second if isinstance(second, Excess) or isinstance(first, Excess) else max(first, second)

    def _opened(self, facts: Facts, small: Term, large: Term) -> tuple[Term, Term]:
        """Both with a layer of names replaced by what they stand for. The large side keeps the names too."""
        resolved = [_pinned(facts, self.names.resolved(facts, side)) for side in (small, large)]
        if resolved != [small, large]:
            return self.normal.normalise(facts, resolved[0]), self.normal.normalise(facts, resolved[1])
        wider = _expanded(large, lambda s: self._definition(self.definitions, s), keep=True)
        if self._matched(facts, small, wide := self.normal.normalise(facts, wider))[1].terms is ZERO:
            return small, wide
        larger = _expanded(small, lambda s: self._definition(self.definitions | self.upper_bounds, s))
        return self.normal.normalise(facts, larger), wide

    def _definition(self, table: Mapping[str, Term], symbol: Term) -> list[Term]:
        return [instance(table[symbol.name], symbol.args)] if symbol.name in table else []

    def _matched(self, facts: Facts, small: Term, large: Term) -> tuple[float, Excess]:
        """Gives each monomial of `small` to the one of `large` that covers it best."""
        covers, load, left, needed = monomials(large), defaultdict[Term, float](float), list[Term](), 0.0
        for monomial, c in sorted(((m, max(k, -k)) for m, k in monomials(small).items()), key=lambda pair: pair[1]):
            options = [(1 / float(covers[monomial]), monomial)] if monomial in covers else []
            if not options or load[monomial] + float(c) * options[0][0] > RATIO:
                check_deadline(len(covers) // 2)
                options += [(self._quotient(facts, monomial, m) / float(k), m) for m, k in covers.items() if k > 0]
            ratio, cover = min(((load[m] + float(c) * r, m) for r, m in options), default=(math.inf, ONE), key=_first)
            if ratio <= RATIO:
                load[cover] = ratio
            elif pair := _mean_of(monomial, covers):  # a * b <= (a^2 + b^2) / 2
                loads = {m: load[m] + float(c) / 2 / float(covers[m]) for m in pair}
                if max(loads.values()) <= RATIO:
                    load.update(loads)
                else:
                    left, needed = [*left, monomial * c], max(needed, *loads.values())
            else:
                left, needed = [*left, monomial * c], max(needed, ratio)
        return max(load.values(), default=0.0), Excess(add_up(left), needed)

    def _quotient(self, facts: Facts, small: Term, large: Term) -> float:
        """An upper bound on small / large, of two monomials."""
        ours, theirs = factors(small), factors(large)
        ours.pop(SUBNORMAL, None)
        if ARGUMENT in theirs and ARGUMENT not in ours:
            return math.inf
        rest = {a: e for a in {**ours, **theirs} if (e := ours.get(a, 0) - theirs.get(a, 0))}
        rest = {a: e for a, e in rest.items() if a is not ARGUMENT and not (_is_indicator(a) and a in ours)}
        return self._supremum(facts, rest)

    def _supremum(self, facts: Facts, atoms: _Atoms) -> float:
        below = next((a for a, e in atoms.items() if a.op is TermOp.SUM_OVER and e < 0 and e.denominator == 1), None)
        if below is not None:
            return min(self._within_sum(facts, {**atoms, below: atoms[below] + 1}, below), default=math.inf)
        best = self.span(facts, atoms).hi
        if best <= RATIO:
            return best
        # A sum of positive terms is at least each of them: exp(x) / (1 + exp(x)) <= 1.
        for atom, e in atoms.items():
            for part, c in self._positive_terms(atom) if e < 0 else ():
                wanted: list[Number] = [Fraction(atoms.get(a, 0), k) for a, k in factors(part).items()]
                if share := min([-e, *wanted]) if wanted and min(wanted) > 0 else 0:
                    moved = {a: atoms[a] - k * share for a, k in factors(part).items()} | {atom: e + share}
                    best = min(best, self._supremum(facts, _without_units({**atoms, **moved})) / float(c) ** share)
        return best

    def _positive_terms(self, symbol: Term) -> list[tuple[Term, Number]]:
        meaning = self.names.meanings.get(symbol.name.strip("|")) if symbol.op is TermOp.READ else None
        parts = monomials(instance(meaning, symbol.args)) if meaning is not None and not meaning.height else {}
        is_positive = all(c > 0 and all(a.op is TermOp.EXP for a in factors(m)) for m, c in parts.items())
        return list(parts.items()) if is_positive else []

    def _within_sum(self, facts: Facts, atoms: _Atoms, total: Term) -> Iterator[float]:
        """Bounds on product(atoms) / total: a sum over a subset, or a single term, is at most the whole."""
        atoms = _without_units(atoms)
        variables, where, body = unbind(total, facts.free | from_factors(atoms).free)
        for part in (a for a, e in atoms.items() if a.op is TermOp.SUM_OVER and e >= 1):
            rest = {**atoms, part: atoms[part] - 1}
            if part.binder.arity == len(variables):
                for order in _orders(variables):
                    names = dict(zip(bound_variables(part), order, strict=True))
                    inside, own = (substitute(arg, names) for arg in part.args)
                    each = self._quotient(facts.assume(inside), own, body)
                    if each == math.inf and body.height:  # A reduction in it may be empty there.
                        there = self.normal.normalise(facts.assume(inside), body)
                        each = self._quotient(facts.assume(inside), own, there) if _is_monomial(there) else each
                    if each < math.inf and facts.assume(inside).proves(where):
                        yield ranges.product(each, self._supremum(facts, _without_units(rest)))
        outside = from_factors({a: e for a, e in atoms.items() if not a.height})
        for place in points_read(Reduction(variables, where, body), outside):
            single = self.normal.normalise(facts, substitute(body, place))
            if _is_monomial(single) and facts.proves(substitute(where, place)):
                theirs = factors(single)
                rest = {a: atoms.get(a, 0) - theirs.get(a, 0) for a in {**atoms, **theirs}}
                yield self._supremum(facts, _without_units(rest))

    def span(self, facts: Facts, atoms: _Atoms) -> Range:
        """Of a product of magnitudes, by intervals."""
        result = point(1)
        for atom, exponent in atoms.items():
            own = self._span_of(facts, atom)
            result = result.times(own.through(lambda end, e=float(exponent): ranges.raised(end, e)))  # type: ignore[misc]
        return result

    def _span_of(self, facts: Facts, atom: Term) -> Range:
        unbounded = Range(0, math.inf)
        if atom.op is TermOp.READ and atom.sort is Sort.REAL:
            return self.names.spans.get(atom.name, unbounded)
        if (value := number_of(atom)) is not None:
            return point(abs(value))
        whole = atom.args[0] if atom.op is TermOp.GROUP else atom
        if whole.sort is Sort.INT:
            span = facts.box.bounds(whole)
            return Range((own := Range(float(span.lo), float(span.hi))).least, own.largest)
        return unbounded


def _pinned(facts: Facts, form: Term) -> Term:
    """With each remainder that has just one value here as that value."""
    spans = {t: facts.bounds(t) for t in subterms(form, TermOp.MOD) if not has_bound_variable(t)}
    values = {t: const(int(span.lo)) for t, span in spans.items() if span.lo == span.hi}
    return replace(form, values) if values else form


def _is_monomial(form: Term) -> bool:
    return list(monomials(form).values()) == [1]


def _mean_of(monomial: Term, covers: Mapping[Term, Number]) -> tuple[Term, Term] | None:
    """Two monomials whose geometric mean it is."""
    square = {atom: 2 * e for atom, e in factors(monomial).items()}
    for cover in covers:
        own = factors(cover)
        other = from_factors({a: square.get(a, 0) - own.get(a, 0) for a in {**square, **own}})
        if other in covers and other is not cover and min(covers[cover], covers[other]) > 0:
            return cover, other
    return None


def _is_indicator(atom: Term) -> bool:
    """It is 0 or 1, so its powers are all equal."""
    return atom.op is TermOp.READ and atom.name.startswith(("|above", "|below"))


def _first(pair: tuple[float, Term]) -> float:
    return pair[0]


def _without_units(atoms: _Atoms) -> _Atoms:
    return {atom: e for atom, e in atoms.items() if e}


def _orders(variables: tuple[Term, ...]) -> Iterator[tuple[Term, ...]]:
    return islice(permutations(variables), LIMITS.index_orders)


def _expanded(form: Term, bound_on: Callable[[Term], list[Term]], *, keep: bool = False) -> Term:
    """Replaces each symbol that has a whole, positive exponent. A bound only grows if its symbols do."""

    def visit(term: Term) -> Term:
        if term.op is TermOp.POLYNOMIAL:
            return plus(*(reals.multiply(visit(m), const(c)) for m, c in monomials(term).items()))
        if term.op is TermOp.MONOMIAL:
            parts = (reals.power(visit(a) if e > 0 and e.denominator == 1 else a, e) for a, e in factors(term).items())
            return reduce(reals.multiply, parts)
        if term.op is TermOp.SUM_OVER:
            variables, where, body = unbind(term)
            return reals.total(variables, where, visit(body))
        if term.op in (TermOp.ADD, TermOp.MULTIPLY):
            return rebuild(term, [*map(visit, term.args)])
        if term.op is TermOp.SELECT:
            return select(term.args[0], visit(term.args[1]), visit(term.args[2]))
        found = bound_on(term) if term.op is TermOp.READ else []
        return plus(*found, *([term] if keep or not found else []))

    return visit(form)
