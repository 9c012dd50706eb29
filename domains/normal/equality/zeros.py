"""What else is 0 where a divisor is. If a norm is 0, so is each element, and their quotient is NaN and no infinity."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

from formalera.domains.core.limits import LIMITS
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.polyhedra.instances import point_reading
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, equal, reals, substitute
from formalera.domains.terms.cases import has_bound_variable, is_integer_only, is_masked, outline
from formalera.domains.terms.core import subterms, unbind
from formalera.domains.terms.formats import bare, rounds_to
from formalera.domains.terms.logic import exists
from formalera.domains.values.signs import NONNEGATIVE

_ODD = ("erf", "sin", "floor", "rint")  # These, and any rounding, send 0 to 0.


class Zero(NamedTuple):
    """`value` is 0 at each point that satisfies `where`."""

    value: Term
    variables: tuple[Term, ...] = ()
    where: Term = TRUE


Case = tuple[Zero, ...]


def _absolute_of(term: Term) -> Term | None:
    is_absolute = term.op is TermOp.REAL_MAX and len(term.args) == 2 and reals.negative(term.args[0]) is term.args[1]
    return next(arg for arg in term.args if arg.op is not TermOp.NEGATIVE) if is_absolute else None


class Zeros:
    def __init__(self, normal: Normaliser) -> None:
        self._normal = normal

    def _is_nonnegative(self, facts: Facts, term: Term) -> bool:
        term = bare(term)
        if term.op in (TermOp.SUM_OVER, TermOp.MAX_OVER):
            _, where, body = unbind(term, facts.free)
            return self._is_nonnegative(facts.assume(where), body)
        if term.op in (TermOp.ADD, TermOp.MULTIPLY, TermOp.SELECT):
            parts = [arg for arg in term.args if arg.sort is not Sort.BOOL]
            is_square = term.op is TermOp.MULTIPLY and parts[0] is parts[1]
            return is_square or all(self._is_nonnegative(facts, part) for part in parts)
        if term.op is TermOp.POWER:
            return term.number % 2 != 1 or self._is_nonnegative(facts, term.args[0])
        if term.op is TermOp.REAL_MAX:
            return _absolute_of(term) is not None or any(self._is_nonnegative(facts, arg) for arg in term.args)
        return term.op is TermOp.EXP or (not term.height and self._normal.signs(facts, term) <= NONNEGATIVE)

    def cases(self, facts: Facts, term: Term) -> list[Case]:
        """One of them holds wherever the term is 0. So there are none if it never is."""
        term = bare(term)
        found = list(islice(self._reasons(facts, term), LIMITS.zero_cases + 1))
        return [(Zero(term), *case) for case in (found if len(found) <= LIMITS.zero_cases else [()])]

    def _reasons(self, facts: Facts, term: Term) -> Iterator[Case]:
        if (inner := _absolute_of(term)) is not None:
            yield from self.cases(facts, inner)
        elif term.op is TermOp.POWER and term.number < 0:
            yield from [()] * (TermOp.INFINITY in term.ops)
        elif term.op in (TermOp.MULTIPLY, TermOp.NEGATIVE, TermOp.POWER):
            yield from (case for arg in dict.fromkeys(term.args) for case in self.cases(facts, arg))
        elif term.op in (TermOp.ADD, TermOp.REAL_MAX) and all(self._is_nonnegative(facts, arg) for arg in term.args):
            yield from (sum(parts, ()) for parts in product(*(self.cases(facts, arg) for arg in term.args)))
        elif term.op in (TermOp.SUM_OVER, TermOp.MAX_OVER) and self._is_nonnegative(facts, term):
            yield from self._each_term(facts, *unbind(term, facts.free))
        elif 0 in self._normal.signs(facts, term):
            yield ()

    def _each_term(self, facts: Facts, variables: tuple[Term, ...], where: Term, body: Term) -> Iterator[Case]:
        while is_masked(body) and body.args[2] is ZERO:
            where, body = where & body.args[0], body.args[1]
        cases = self.cases(facts.assume(where), body)
        if cases or not facts.proves(exists(variables, where)):
            zeros = cases[0] if len(cases) == 1 else [Zero(body if cases else ONE)]
            yield tuple(Zero(z.value, variables + z.variables, where & z.where) for z in zeros)

    def vanishes(self, facts: Facts, term: Term, case: Case) -> bool:
        """Whether the term is then 0, or NaN."""
        term = bare(term)
        if term is ZERO or any(self._is_instance(facts, term, zero) for zero in case):
            return True
        if is_integer_only(term):
            return facts.assume(_known(case, term)).proves(equal(term, 0))
        if term.op is TermOp.SELECT:
            condition, *arms = term.args
            sides = (facts.assume(side & _known(case, condition)) for side in (condition, ~condition))
            return all(side.is_empty() or self.vanishes(side, arm, case) for side, arm in zip(sides, arms, strict=True))
        if term.op is TermOp.SUM_OVER:
            _, where, body = unbind(term, facts.free.union(*(zero.variables for zero in case)))
            return self.vanishes(facts.assume(where), body, case)
        if term.op is TermOp.MULTIPLY:
            return any(self.vanishes(facts, arg, case) for arg in term.args)
        keeps = term.op in (TermOp.ADD, TermOp.NEGATIVE, TermOp.REAL_MAX)
        keeps |= term.op is TermOp.POWER and term.number > 0
        keeps |= term.op is TermOp.FUNCTION and (term.name in _ODD or rounds_to(term) is not None)
        return keeps and all(self.vanishes(facts, arg, case) for arg in term.args)

    def _is_instance(self, facts: Facts, term: Term, zero: Zero) -> bool:
        found = _instances(zero, term) if outline(zero.value) is outline(term) else ()
        return any(facts.proves(where) and self._normal.equal(facts, value, term) for value, where in found)


def _instances(zero: Zero, term: Term) -> Iterator[tuple[Term, Term]]:
    """Its value and its condition, at the points where it reads what the term does."""
    if not zero.variables:
        yield zero.value, zero.where
    named = [read for read in subterms(term, TermOp.READ) if not has_bound_variable(read)]
    for own in {*subterms(zero.value, TermOp.READ), *subterms(zero.where, TermOp.READ)}:
        if not (has_bound_variable(own) or own.free.isdisjoint(zero.variables)):
            for point in (point_reading(zero.variables, own, read) for read in named if read.name == own.name):
                yield substitute(zero.value, point), substitute(zero.where, point)


def _known(case: Case, term: Term) -> Term:
    """What the case says of the integers that a term reads."""
    whole = (zero for zero in case if is_integer_only(zero.value) and is_integer_only(zero.where))
    return all_of(~where | equal(value, 0) for zero in whole for value, where in _instances(zero, term))
