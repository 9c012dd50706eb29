"""Inverts an index map: given `index(variables) == target`, which variables does the target determine?

This one change of variables finds the writer of an address, shows that programs do not overlap, and
re-indexes a tiled sum. Each step below is a consequence of the facts and the equations.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf

from formalera.domains.polyhedra.facts import Facts
from formalera.domains.polyhedra.floors import recomposed
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, all_of, const, equal, substitute
from formalera.domains.terms.core import node, replace
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import add_up, divide, factors, from_factors, monomials

_Equation = tuple[Term, Term]  # (over the variables, over the targets)


@dataclass(frozen=True, slots=True)
class Solution:
    """The solutions are in bijection with the points `leftover` that satisfy `where`."""

    values: Mapping[Term, Term]  # Of the determined variables, and of other atoms made from variables.
    leftover: tuple[Term, ...]
    where: Term

    def apply(self, term: Term) -> Term:
        """`term` at a solution, in terms of the targets and the leftover variables."""
        return replace(term, self.values)


class _Elimination:
    def __init__(self, facts: Facts, variables: Sequence[Term]) -> None:
        self.facts = facts
        self.variables = variables
        self.unknown = frozenset(variables)
        self.values: dict[Term, Term] = {}
        self.recomposed: set[Term] = set()

    def resolved(self, term: Term) -> Term:
        return replace(term, self.values)

    def is_known(self, term: Term) -> bool:
        return self.unknown.isdisjoint(self.resolved(term).free)

    def linear_form(self, term: Term) -> tuple[dict[Term, Term], Term] | None:
        """The coefficient of each unknown atom, and the known rest; None if unknowns multiply."""
        coefficients: dict[Term, Term] = {}
        rest = ZERO
        for monomial, c in monomials(term).items():
            exponents = factors(monomial)
            unknown = [atom for atom in exponents if not self.is_known(atom)]
            if not unknown:
                rest += monomial * c
            elif len(unknown) == 1 and exponents.pop(unknown[0]) == 1:
                coefficients[unknown[0]] = coefficients.get(unknown[0], ZERO) + from_factors(exponents) * c
            else:
                return None
        return coefficients, rest

    def step(self, equation: _Equation) -> list[_Equation] | None:
        """Simpler equations that follow from this one, or None if it is stuck for now."""
        left, right = equation
        if left.op is TermOp.DIGITS:  # n % d is known, and waits for n // d.
            n, d = left.args[0].args
            quotient = n // d if self.is_known(n // d) else self.facts.simplify(n // d)
            ready = self.is_known(d) and self.is_known(quotient)
            if ready:
                return [(n, self.resolved(d) * self.resolved(quotient) + right)]
            return self.shifted(n, d, right) if self.is_known(d) else None
        form = self.linear_form(left)
        if form is None:
            return None
        coefficients, rest = form
        right -= self.resolved(rest)
        if not coefficients:
            return []
        if len(coefficients) == 1:
            ((atom, c),) = coefficients.items()
            if c in (ONE, const(-1)):
                return self.learn(atom, right * c)
        return self.split(coefficients, right)

    def shifted(self, n: Term, d: Term, remainder: Term) -> list[_Equation] | None:
        """With n = c * (n // c) + m, where n // c and m // d are known, n % d gives m % d and so m."""
        for atom, quotient in self.values.items():
            if atom.op is TermOp.FLOORDIV and atom.args[1] is d and (m := atom.args[0]).op is TermOp.MOD:
                shift = m.args[1] * (n // m.args[1])
                if m.args[0] is n and self.is_known(shift) and self.facts.proves(d > 0):
                    radix = self.resolved(d)
                    return [(m, radix * quotient + (remainder - self.resolved(shift)) % radix)]
        return None

    def learn(self, atom: Term, value: Term) -> list[_Equation]:
        self.values[atom] = value
        return [(node(TermOp.DIGITS, Sort.INT, (atom,)), value)] if atom.op is TermOp.MOD else []

    def split(self, coefficients: Mapping[Term, Term], right: Term) -> list[_Equation] | None:
        """radix * high + low, with low confined to `radix` consecutive values, has unique digits."""
        for c in dict.fromkeys(coefficients.values()):
            radix = -c if all(k < 0 for k in monomials(c).values()) else c
            if radix is ONE or not self.facts.proves(radix > 0):
                continue
            shares = {atom: divide(k, radix) for atom, k in coefficients.items()}
            high = add_up(atom * q for atom, (q, r) in shares.items() if r is ZERO)
            low = add_up(atom * coefficients[atom] for atom, (_, r) in shares.items() if r is not ZERO)
            if self.facts.proves((low >= 0) & (low < radix)):
                least = 0
            else:
                bound = self.facts.bounds(low).lo
                if bound in (-inf, inf, 0) or not self.facts.proves(low < radix + int(bound)):
                    continue
                least = int(bound)
            base = self.resolved(radix)
            return [(high, (right - least) // base), (low, (right - least) % base + least)]
        return None

    def pivot(self, equation: _Equation) -> bool:
        """The last resort: treats the other variables of an equation as known, so as to solve for one."""
        form = None if equation[0].op is TermOp.DIGITS else self.linear_form(equation[0])
        coefficients = form[0] if form else {}
        for variable in reversed(self.variables):
            others = frozenset().union(*(self.resolved(a).free for a in coefficients if a is not variable))
            if coefficients.get(variable) in (ONE, const(-1)) and variable not in others:
                self.unknown -= others
                return True
        return False

    def run(self, equations: list[_Equation]) -> None:
        while equations:
            for position, equation in enumerate(equations):
                simpler = self.step(equation)
                if simpler is not None:
                    equations[position : position + 1] = simpler
                    break
            else:
                if more := self.from_digits():
                    equations += more
                elif not any(map(self.pivot, equations)):
                    return

    def from_digits(self) -> list[_Equation]:
        """For digits that were taken in different ways, as n % 24 // 4 and n % 4 are."""
        found = (
            _reduced(*row)
            for row in recomposed(
                self.values.items(), self.facts.simplify, lambda atom: all(map(self.is_known, atom.free))
            )
        )
        more = [row for row in found if not self.is_known(row[0]) and row[0] not in self.recomposed]
        self.recomposed.update(left for left, _ in more)
        return more


def _reduced(left: Term, right: Term) -> _Equation:
    common = math.gcd(*map(int, monomials(left).values())) or 1
    return left // common, right // common


def solve(
    facts: Facts, variables: Sequence[Term], where: Term, indices: Sequence[Term], targets: Sequence[Term]
) -> Solution:
    """Solves `indices == targets` for the `variables` that satisfy `where`. No target may contain them."""
    elimination = _Elimination(facts.assume(where), variables)
    parts = [part for part in conjuncts(where) if part.free & set(variables)]
    tight = (p for n, p in enumerate(parts) if p.op is TermOp.NONNEGATIVE and (p.args[0] <= 0) in parts[n:])
    pinned = [(part.args[0], ZERO) for part in (*(p for p in parts if p.op is TermOp.ZERO), *tight)]
    box = elimination.facts.box
    pinned += [(v, const(int(box.bounds(v).lo))) for v in variables if v in elimination.facts.pinned]
    elimination.run([*zip(indices, targets, strict=True), *pinned])
    determined = {v: elimination.values[v] for v in variables if v in elimination.values}
    equations = (equal(index, target) for index, target in zip(indices, targets, strict=True))
    remaining = substitute(where & all_of(equations), determined)
    moving = {index: target for index, target in zip(indices, targets, strict=True) if index.free & set(variables)}
    return Solution(moving | elimination.values, tuple(v for v in variables if v not in determined), remaining)


def within_group(variables: Sequence[Term], where: Term, body: Term) -> tuple[Term, Term]:
    """The points with v // c == t are c * t + v, for 0 <= v < c."""
    for part in (part for part in conjuncts(where) if part.op is TermOp.ZERO):
        for quotient, sign in monomials(part.args[0]).items():
            if quotient.op is TermOp.FLOORDIV and quotient.args[0] in variables and sign in (1, -1):
                (v, c), t = quotient.args, quotient - part.args[0] * sign
                if c.op is TermOp.CONST and c.integer > 0 and t.free.isdisjoint(variables):
                    rest = all_of(other for other in conjuncts(where) if other is not part)
                    return substitute(rest, {v: c * t + v}) & (v >= 0) & (v < c), substitute(body, {v: c * t + v})
    return where, body
