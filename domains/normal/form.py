"""The normal form: a polynomial over reads, reductions and other atoms, given some facts.

A normal form equals its term wherever the facts hold and the term is defined. It is *tiled* while its
sums keep the variables of the tiling, so that an outer sum can still absorb them. `normalise` then
re-indexes and merges them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import TypeVar

from formalera.domains import proof_log
from formalera.domains.core.budget import check_deadline
from formalera.domains.normal.literals import Literals
from formalera.domains.normal.reductions.maxima import Maxima
from formalera.domains.normal.reductions.products import merge_factors, product
from formalera.domains.normal.reductions.reindex import Reduction
from formalera.domains.normal.reductions.sums import Reductions
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.rules.rewriter import Rewriter
from formalera.domains.rules.rule import Phase, Rule
from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, any_of, reals, select
from formalera.domains.terms.cases import is_integer_only, outline
from formalera.domains.terms.core import rebuild, subterms, unbind
from formalera.domains.terms.logic import truth
from formalera.domains.terms.polynomials import atoms, combine, factors
from formalera.domains.values.definedness import extended
from formalera.domains.values.signs import Signs, signs

N = TypeVar("N", bound="Normaliser")
_TRUE_AT = {"<": {1}, "<=": {0, 1}, "==": {0}}  # The signs of b - a at which each relation holds.


class Normaliser:
    """One for each proof: both sides must name equal sets and literals alike."""

    def __init__(
        self, formula: Term, facts: Facts, rewriter: Rewriter | None = None, literals: Literals | None = None
    ) -> None:
        self.formula, self.given = formula, facts
        self.rewriter, self.literals = rewriter or Rewriter(), literals or Literals(formula)
        self.reductions = Reductions(self, merge_factors)
        self.maxima = Maxima(self.reductions)
        self._done: dict[tuple[Facts, Term], Term] = {}
        self._exact_gaps: set[Term] | None = None

    def new(self, kind: type[N]) -> N:
        """A new normaliser with the same rules and literals. It need not name sets as this one does."""
        return kind(self.formula, self.given, self.rewriter, self.literals)

    def signs(self, facts: Facts, term: Term) -> Signs:
        return signs(facts, self.normalise(facts, extended(term).real))

    def equal(self, facts: Facts, a: Term, b: Term) -> bool:
        """By the normal form alone."""
        try:
            return powers.numerator(self.normalise(facts, extended(reals.subtract(a, b)).real)) is ZERO
        except powers.TooLarge:
            return False

    def rewritten(self, rules: Iterable[Rule], facts: Facts, term: Term, skip: frozenset[TermOp] = frozenset()) -> Term:
        return self.rewriter.as_written(rules, self, facts, term, skip)

    def normalise(self, facts: Facts, term: Term) -> Term:
        return self.reductions.close(facts, self.normalise_tiled(facts, term))

    def normalise_tiled(self, facts: Facts, term: Term) -> Term:
        """Also of a condition, which comes back TRUE or FALSE if it is decided."""
        result = self._done.get((facts, term))
        if result is None:
            check_deadline()
            result = self._done[facts, term] = self.normalised(facts, term)
        return result

    def normalised(self, facts: Facts, term: Term) -> Term:
        if term.sort is Sort.INT and is_integer_only(term):
            return facts.simplify(term)
        rewriter = self.rewriter
        for rule in rewriter.table.get((Phase.FINITE, term.op), ()):
            if (result := rewriter.apply(rule, self, facts, term, partial(self.normalise_tiled, facts))) is not None:
                return result
        name, method = _METHODS[term.op]
        form = method(self, facts, term)
        if name:
            proof_log.step(name, facts.conditions, term, form)
        for rule in rewriter.table.get((Phase.NORMAL, term.op), ()):
            form = form if (result := rewriter.apply(rule, self, facts, form)) is None else result
        return form

    def _is_in_formula(self, facts: Facts, difference: Term) -> bool:
        """A kernel may branch on a rounded value only where the formula tests the same difference."""
        if self._exact_gaps is None:
            self._exact_gaps = set()
            for term in subterms(self.formula, TermOp.COMPARE, TermOp.REAL_MAX):
                gap = self.normalise(self.given, outline(reals.subtract(term.args[0], term.args[-1])))
                self._exact_gaps |= {gap, -gap} if gap.op is not TermOp.CONST else set()
        return bool(self._exact_gaps) and self.normalise(facts, outline(difference)) in self._exact_gaps

    def _atom(self, facts: Facts, term: Term) -> Term:
        return rebuild(term, [self.normalise(facts, arg) for arg in term.args])

    def _wrap(self, facts: Facts, term: Term) -> Term:
        """Simplifies it first, since the normal form drops the ranges that show that it fits."""
        plain = facts.simplify(term) if term.args[0].sort is Sort.INT else term
        return self._atom(facts, plain) if plain.op is TermOp.WRAP else self.normalise_tiled(facts, plain)

    def _extreme(self, facts: Facts, term: Term) -> Term:
        """An integer `min` or `max`. Maxima over sets among its operands are merged with it."""
        if TermOp.MAX_OVER not in term.ops:
            return self._atom(facts, term)
        sign = 1 if term.op is TermOp.MAX else -1
        return self.normalise_tiled(facts, reals.maximum(*(arg * sign for arg in term.args))) * sign

    def _multiply(self, facts: Facts, a: Term, b: Term) -> Term:
        if all(any(atom.op is TermOp.SUM_OVER for atom in atoms(side)) for side in (a, b)):
            a, b = self.reductions.close(facts, a), self.reductions.close(facts, b)  # Merge, then expand.
        return powers.times(powers.bracketed(facts, a, b), powers.bracketed(facts, b, a))

    def _product(self, facts: Facts, term: Term) -> Term:
        if term.op is TermOp.MULTIPLY:
            parts = [self.normalise_tiled(facts, arg) for arg in term.args]
        else:
            parts = [
                self.normalise_tiled(facts, atom) if e == 1 else powers.power(facts, self.normalise(facts, atom), e)
                for atom, e in factors(term).items()
            ]
        return reduce(partial(self._multiply, facts), parts, ONE)

    def _linear(self, facts: Facts, term: Term) -> Term:
        sign = -1 if term.op is TermOp.NEGATIVE else 1
        weights = term.data if term.op is TermOp.POLYNOMIAL else [sign] * len(term.args)
        return combine(zip((self.normalise_tiled(facts, arg) for arg in term.args), weights, strict=True))

    def _sum_over(self, facts: Facts, term: Term) -> Term:
        return self.reductions.total(facts, *unbind(term, facts.free))

    def _product_over(self, facts: Facts, term: Term) -> Term:
        return product(self.reductions, facts, Reduction(*unbind(term, facts.free)))

    def _select(self, facts: Facts, term: Term) -> Term:
        condition = self.normalise_tiled(facts, term.args[0])
        if condition in (TRUE, FALSE):
            return self.normalise_tiled(facts, term.args[1 if condition is TRUE else 2])
        a = self.normalise(facts.assume(condition), term.args[1])
        b = self.normalise(facts.assume(~condition), term.args[2])
        return a if a is b else select(condition, a, b)

    def _connective(self, facts: Facts, term: Term) -> Term:
        """Each part matters only where the integer parts before it have not settled the outcome."""
        join, settled = (all_of, FALSE) if term.op is TermOp.AND else (any_of, TRUE)
        parts, inner = [], facts
        for raw in sorted(term.args, key=lambda part: (not is_integer_only(part), len(part.ops))):
            part = self.normalise_tiled(inner, raw)
            if part is settled:
                return settled
            parts.append(part)
            if is_integer_only(part):
                inner = inner.assume(part if term.op is TermOp.AND else ~part)
        return _decided(facts, join(parts))

    def _integer_condition(self, facts: Facts, term: Term) -> Term:
        return _decided(facts, facts.simplify(term) if is_integer_only(term) else self._atom(facts, term))

    def _compare(self, facts: Facts, term: Term) -> Term:
        (relation, on_machine), difference = term.data, reals.subtract(term.args[1], term.args[0])
        if on_machine and not self._is_in_formula(facts, difference):
            return facts.simplify(term)  # Either outcome is possible, whatever the reals say.
        gap = self.normalise(facts, difference)
        possible = signs(facts, gap)
        if possible <= _TRUE_AT[relation] or possible.isdisjoint(_TRUE_AT[relation]):
            return truth(possible <= _TRUE_AT[relation])
        standard = powers.content(facts, gap, positive=True)[2]
        if relation == "==":
            return ~reals.compare("<", ZERO, standard) & ~reals.compare("<", ZERO, -standard)
        return reals.compare("<", ZERO, standard) if relation == "<" else ~reals.compare("<", ZERO, -standard)


def _decided(facts: Facts, condition: Term) -> Term:
    outcome = facts.decide(condition)
    return condition if outcome is None else truth(outcome)


def _unary(function: Callable[[Facts, Term], Term]) -> _Method:
    return lambda self, facts, term: function(facts, self.normalise(facts, term.args[0]))


_Method = Callable[[Normaliser, Facts, Term], Term]
_LAWS, _CONDITION = "laws of powers and functions", "decide a condition"
# The ops, the name of their step in a proof unless they only pass on their operands, and their normal form.
_ROWS: list[tuple[tuple[TermOp, ...], str | None, _Method]] = [
    ((TermOp.ADD, TermOp.NEGATIVE, TermOp.POLYNOMIAL), "collect terms", Normaliser._linear),
    ((TermOp.MULTIPLY, TermOp.MONOMIAL), "expand a product", Normaliser._product),
    ((TermOp.GROUP, TermOp.BOUNDED), None, lambda self, facts, t: self.normalise_tiled(facts, t.args[0])),
    ((TermOp.READ, TermOp.UNKNOWN, TermOp.OPAQUE, TermOp.PLACE), None, lambda self, facts, t: facts.simplify(t)),
    ((TermOp.AND, TermOp.OR), _CONDITION, Normaliser._connective),
    ((TermOp.NONNEGATIVE, TermOp.ZERO), _CONDITION, Normaliser._integer_condition),
    ((TermOp.NOT,), _CONDITION, lambda self, facts, t: ~self.normalise_tiled(facts, t.args[0])),
    ((TermOp.EXISTS,), _CONDITION, lambda self, facts, t: _decided(facts, self.maxima.somewhere(facts, t))),
    ((TermOp.REAL_MAX, TermOp.MAX_OVER), "normalise a maximum", lambda self, facts, t: self.maxima.greatest(facts, t)),
    ((TermOp.MIN, TermOp.MAX), "normalise a maximum", Normaliser._extreme),
    ((TermOp.WRAP,), "wrap", Normaliser._wrap),
    ((TermOp.COMPARE,), "decide by signs", Normaliser._compare),
    ((TermOp.SELECT,), "take an arm", Normaliser._select),
    ((TermOp.LITERAL,), "read a literal", lambda self, facts, t: self.normalise_tiled(facts, self.literals.read(t))),
    ((TermOp.POWER,), _LAWS, lambda self, facts, t: powers.power(facts, self.normalise(facts, t.args[0]), t.data)),
    ((TermOp.EXP,), _LAWS, _unary(powers.exp)),
    ((TermOp.LOG,), _LAWS, _unary(powers.log)),
    ((TermOp.FUNCTION,), _LAWS, Normaliser._atom),
    ((TermOp.SUM_OVER,), "split and flatten a sum", Normaliser._sum_over),
    ((TermOp.PRODUCT_OVER,), "normalise a product", Normaliser._product_over),
]
_METHODS: dict[TermOp, tuple[str | None, _Method]] = {op: (op.name.lower(), Normaliser._atom) for op in TermOp}
_METHODS |= {op: (name, method) for ops, name, method in _ROWS for op in ops}
