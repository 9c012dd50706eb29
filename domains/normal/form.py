"""The normal form: a polynomial over reads, reductions and other atoms, given some facts.

A normal form equals its term wherever the facts hold and the term is defined. It is *loose* while its
sums keep the variables of the tiling, so that an outer sum can still absorb them, and *closed* once
they are re-indexed and merged.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, reduce

from formalera.domains import proof_log
from formalera.domains.core.budget import check_deadline
from formalera.domains.normal.literals import Literals
from formalera.domains.normal.reductions.maxima import Maxima
from formalera.domains.normal.reductions.products import product
from formalera.domains.normal.reductions.reindex import Reduction
from formalera.domains.normal.reductions.sums import Reductions
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, any_of, reals, select
from formalera.domains.terms.cases import is_integer_only
from formalera.domains.terms.core import rebuild, subterms, unbind
from formalera.domains.terms.logic import truth
from formalera.domains.terms.polynomials import atoms, combine, factors, monomials
from formalera.domains.values.signs import signs

_PARITY = {"erf": -1, "sin": -1, "cos": 1}
_TRUE_AT = {"<": {1}, "<=": {0, 1}, "==": {0}}  # The signs of b - a at which each relation holds.


class Normaliser:
    """One for each proof: both sides must name equal sets and literals alike."""

    def __init__(self, literals: Literals, facts: Facts | None = None, formula: Term = ZERO) -> None:
        self.literals = literals
        self.given, self.formula = facts or Facts.of(TRUE), formula
        self.reductions = Reductions(self)
        self.maxima = Maxima(self.reductions)
        self._done: dict[tuple[Facts, Term], Term] = {}
        self._exact_gaps: set[Term] | None = None

    def afresh(self) -> Normaliser:
        """One for a lemma, whose sets need not be named like this proof's."""
        return Normaliser(self.literals, self.given, self.formula)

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
        return proof_log.step(term.op, facts.conditions, term, _RULES.get(term.op, Normaliser._atom)(self, facts, term))

    def _is_trusted(self, facts: Facts, difference: Term) -> bool:
        """A kernel may branch on a rounded value only where the formula draws the same line."""
        if self._exact_gaps is None:
            self._exact_gaps = set()
            for term in subterms(self.formula, TermOp.COMPARE, TermOp.REAL_MAX):
                gap = self.normalise(self.given, outline(reals.subtract(term.args[0], term.args[-1])))
                self._exact_gaps |= {gap, -gap} if gap.op is not TermOp.CONST else set()
        return bool(self._exact_gaps) and self.normalise(facts, outline(difference)) in self._exact_gaps

    def _function(self, facts: Facts, term: Term) -> Term:
        """f(-x) is f(x) or -f(x) for an even or an odd function, so the argument gets a standard sign."""
        argument = self.normalise(facts, term.args[0])
        if term.data in ("sin", "cos"):
            argument = _unreduced(argument)
        if term.data in _PARITY and next(iter(monomials(argument).values()), 0) < 0:
            return rebuild(term, [-argument]) * _PARITY[term.data]
        return rebuild(term, [argument])

    def _atom(self, facts: Facts, term: Term) -> Term:
        return rebuild(term, [self.normalise(facts, arg) for arg in term.args])

    def _wrap(self, facts: Facts, term: Term) -> Term:
        """Before the ranges of its parts are dropped."""
        plain = facts.simplify(term) if term.args[0].sort is Sort.INT else term
        return self._atom(facts, plain) if plain.op is TermOp.WRAP else self.normalise_tiled(facts, plain)

    def _extreme(self, facts: Facts, term: Term) -> Term:
        """Of integers. It joins the maxima over sets among its operands."""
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
        return reduce(lambda a, b: self._multiply(facts, a, b), parts, ONE)

    def _linear(self, facts: Facts, term: Term) -> Term:
        weights = (
            term.data if term.op is TermOp.POLYNOMIAL else [-1 if term.op is TermOp.NEGATIVE else 1] * len(term.args)
        )
        return combine(zip((self.normalise_tiled(facts, arg) for arg in term.args), weights, strict=True))

    def _select(self, facts: Facts, term: Term) -> Term:
        condition = self.normalise_tiled(facts, term.args[0])
        if condition in (TRUE, FALSE):
            return self.normalise_tiled(facts, term.args[1 if condition is TRUE else 2])
        a, b = (
            self.normalise(facts.assume(condition), term.args[1]),
            self.normalise(facts.assume(~condition), term.args[2]),
        )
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
        if on_machine and not self._is_trusted(facts, difference):
            return facts.simplify(term)  # Either outcome is possible, whatever the reals say.
        gap = self.normalise(facts, difference)
        possible = signs(facts, gap)
        if possible <= _TRUE_AT[relation] or possible.isdisjoint(_TRUE_AT[relation]):
            return truth(possible <= _TRUE_AT[relation])
        standard = powers.content(facts, gap, positive=True)[2]
        if relation == "==":
            return ~reals.compare("<", ZERO, standard) & ~reals.compare("<", ZERO, -standard)
        return reals.compare("<", ZERO, standard) if relation == "<" else ~reals.compare("<", ZERO, -standard)


def _unreduced(angle: Term) -> Term:
    """y, if the angle is y - p * floor(y / p) and p is whole turns.

    Any other multiple of p would magnify the error of the literal that was read as pi.
    """
    for monomial, c in monomials(angle).items():
        for count in (a for a in factors(monomial) if a.op is TermOp.FUNCTION and a.data in ("floor", "rint")):
            if c % 2 == 0 and monomial is count * reals.PI:
                rest = angle - monomial * c
                if set(monomials(rest + powers.times(count.args[0], reals.PI * c))) <= {reals.PI}:
                    return rest
    return angle


def _decided(facts: Facts, condition: Term) -> Term:
    outcome = facts.decide(condition)
    return condition if outcome is None else truth(outcome)


@lru_cache(maxsize=1 << 10)
def outline(term: Term) -> Term:
    """A term without its indices, its masks and the extents of its reductions."""
    if term.op is TermOp.READ:
        return reals.read(term.data, (), term.sort)
    if term.op in (TermOp.SUM_OVER, TermOp.MAX_OVER, TermOp.PRODUCT_OVER) or (
        term.op is TermOp.SELECT and is_integer_only(term.args[0])
    ):
        return outline(term.args[1])
    return term if term.op in (TermOp.EXISTS, TermOp.UNKNOWN) else rebuild(term, [outline(arg) for arg in term.args])


def _unary(function: Callable[[Facts, Term], Term]) -> _Rule:
    return lambda self, facts, term: function(facts, self.normalise(facts, term.args[0]))


_Rule = Callable[[Normaliser, Facts, Term], Term]
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("add", "negative", "poly"), Normaliser._linear),
    **dict.fromkeys(("multiply", "product"), Normaliser._product),
    **dict.fromkeys(
        ("rounded", "group", "within"), lambda self, facts, term: self.normalise_tiled(facts, term.args[0])
    ),
    **dict.fromkeys(("read", "unknown", "opaque"), lambda self, facts, term: facts.simplify(term)),
    **dict.fromkeys(("and", "or"), Normaliser._connective),
    **dict.fromkeys(("nonnegative", "zero"), Normaliser._integer_condition),
    **dict.fromkeys(("greatest", "most"), lambda self, facts, term: self.maxima.greatest(facts, term)),
    "not": lambda self, facts, term: ~self.normalise_tiled(facts, term.args[0]),
    **dict.fromkeys(("min", "max"), Normaliser._extreme),
    "wrap": Normaliser._wrap,
    "compare": Normaliser._compare,
    "select": Normaliser._select,
    "function": Normaliser._function,
    "literal": lambda self, facts, term: self.normalise_tiled(facts, self.literals.read(term)),
    "power": lambda self, facts, term: powers.power(facts, self.normalise(facts, term.args[0]), term.data),
    "exp": _unary(powers.exp),
    "log": _unary(powers.log),
    "sum": lambda self, facts, term: self.reductions.total(facts, *unbind(term, facts.free)),
    "prod": lambda self, facts, term: product(self.reductions, facts, Reduction(*unbind(term, facts.free))),
    "exists": lambda self, facts, term: _decided(facts, self.maxima.somewhere(facts, term)),
}
