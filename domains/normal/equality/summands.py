"""Compares two reductions term by term, where expanding their terms would split into many cases.

The spec reduces f(k) over a set. Wherever a reduction of the kernel is proved to take the value f(k) at some
position k of that set, both sides get a read of one new tensor in its place. What is left to compare is the tiling.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from math import inf
from typing import NamedTuple

from formalera.domains import proof_log
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Sort, Term, TermOp, integers, reals, substitute, var
from formalera.domains.terms.cases import is_integer_only, tensors_read
from formalera.domains.terms.core import BINDERS, bound_variables, rebind, rebuild, subterms, unbind
from formalera.domains.terms.logic import FALSE, TRUE, all_of, conjuncts, select
from formalera.domains.terms.polynomials import monomials
from formalera.domains.values.definedness import extended

Lemma = Callable[[Facts, Term, Term], bool]  # Whether a term is defined and equals a formula, where that is defined.
_Change = Callable[[Term, Term, frozenset[Term], Term], Term]
_POSITION = var("'position")
_DIVISIONS = frozenset({TermOp.MOD, TermOp.FLOORDIV, TermOp.TRUNCDIV, TermOp.TRUNCMOD})
_PIECEWISE = _DIVISIONS | {TermOp.SELECT, TermOp.MIN, TermOp.MAX, TermOp.WRAP, TermOp.BITWISE, TermOp.SHIFTED}
_FOLDS = frozenset({TermOp.SUM_OVER, TermOp.MAX_OVER})
_SAME_ROLE = 8


class _Summand(NamedTuple):
    """Each part is over _POSITION."""

    where: Term
    body: Term
    name: Term


def _is_irregular(reduction: Term) -> bool:
    """Whether its terms are more than a smooth function of reads at affine indices."""
    body = reduction.args[1]
    if reduction.data[0] != 1 or not BINDERS.isdisjoint(body.ops):
        return False
    (position,) = bound_variables(reduction)

    def is_value(term: Term) -> bool:
        """Whether the position is used other than in an index."""
        args = term.args if term.op is not TermOp.READ and position in term.free else ()
        return term is position or any(map(is_value, args))

    if position not in body.free:
        return False
    return body.sort is Sort.INT or any(position in t.free for t in subterms(body, *_PIECEWISE)) or is_value(body)


def _slots(term: Term, moving: frozenset[Term]) -> Iterator[tuple[object, Term]]:
    """The polynomials in the moving variables that a term uses, each with the role that it has there."""
    for user in subterms(term):
        for place, arg in enumerate(user.args if user.op not in (TermOp.POLYNOMIAL, TermOp.MONOMIAL) else ()):
            if arg.sort is Sort.INT and not moving.isdisjoint(monomials(arg)):
                yield (user.op, (user.data, place) if user.op is TermOp.READ else None), arg


def _positions(summand: _Summand, body: Term, moving: frozenset[Term]) -> list[Term]:
    """Guesses of the position that `body` computes: those that make the most of its indices agree with the spec's."""
    votes, theirs = Counter[Term](), list(_slots(body, moving))
    for role, ours in (slot for part in (summand.body, summand.where) for slot in _slots(part, frozenset({_POSITION}))):
        if (sign := monomials(ours)[_POSITION]) in (1, -1) and _POSITION not in (rest := ours - _POSITION * sign).free:
            for other, index in theirs:  # Roles may differ, as where the kernel's facts have settled a minimum.
                votes[(index - rest) * sign] += _SAME_ROLE if other == role else 1
    return [position for position, _ in votes.most_common() if body.free & moving <= position.free][
        : LIMITS.summand_positions
    ]


def _plain_part(condition: Term) -> Term:
    return all_of(part for part in conjuncts(condition) if is_integer_only(part) and TermOp.UNKNOWN not in part.ops)


def _with_summands(root: Term, path: Term, moving: frozenset[Term], taken: frozenset[Term], change: _Change) -> Term:
    """Changes the body of each innermost reduction, given when it counts and the variables that it is under."""

    @cache
    def visit(term: Term) -> Term:
        if term.ops.isdisjoint(_FOLDS) or term.op in BINDERS - _FOLDS or term.op is TermOp.UNKNOWN:
            return term
        if term.op in _FOLDS:
            variables, where, body = unbind(term, taken | moving)
            inside = path & _plain_part(where), moving.union(variables)
            if BINDERS.isdisjoint(body.ops):
                return rebind(term, variables, where, change(term, *inside, body))
            return rebind(term, variables, where, _with_summands(body, *inside, taken, change))
        if term.op is TermOp.SELECT and _plain_part(test := term.args[0]) is test:
            arms = zip(term.args[1:], (test, ~test), strict=True)
            return select(test, *(_with_summands(arm, path & side, moving, taken, change) for arm, side in arms))
        return rebuild(term, [*map(visit, term.args)])

    return visit(root)


class _Pairing:
    def __init__(self, facts: Facts, lemma: Lemma) -> None:
        self.facts, self.lemma = facts, lemma
        self.summands: dict[tuple[Term, Term], _Summand] = {}  # By the reduction, and the points that count.
        self.paired: set[_Summand] = set()

    def record(self, reduction: Term, where: Term, moving: frozenset[Term], body: Term) -> Term:
        """Records a summand of the spec if it is finite, as the read that replaces it will be."""
        if len(moving) == 1 and _is_irregular(reduction) and _plain_part(reduction.args[0]) is reduction.args[0]:
            points, term = (substitute(part, dict.fromkeys(moving, _POSITION)) for part in (where, body))
            inside, value = self.facts.assume(points), extended(term)
            if (value.undefined | value.infinite) is FALSE or self.lemma(inside, reals.multiply(ZERO, term), ZERO):
                name = reals.read(f"~term{len(self.summands)}", [_POSITION], term.sort)
                if term.sort is Sort.INT and (span := inside.box.bounds(term)).hi - span.lo < inf:
                    name = integers.within(name, int(span.lo), int(span.hi))
                self.summands.setdefault((reduction, where), _Summand(points, term, name))
        return body

    def in_kernel(self, reduction: Term, where: Term, moving: frozenset[Term], body: Term) -> Term:
        for summand in self.summands.values():
            fits = body.sort is Sort.REAL or reduction.sort is Sort.REAL or summand.name.sort is Sort.INT
            fits = fits and tensors_read(summand.body) <= tensors_read(body)
            for position in _positions(summand, body, moving) if fits else ():
                counts, term, name = (substitute(part, {_POSITION: position}) for part in summand)
                inside = self.facts.assume(where & counts)
                if not inside.is_empty() and self.lemma(inside, inside.simplify(body), inside.simplify(term)):
                    self.paired.add(summand)
                    named = self.facts.assume(where).simplify(select(counts, name, body))
                    body = proof_log.step("term by term", inside.conditions, body, named)
                    break
        return body

    def in_formula(self, reduction: Term, where: Term, moving: frozenset[Term], body: Term) -> Term:
        summand = self.summands.get((reduction, where))
        return substitute(summand.name, {_POSITION: next(iter(moving))}) if summand in self.paired else body


def named_alike(facts: Facts, term: Term, formula: Term, lemma: Lemma) -> tuple[Term, Term] | None:
    """A term and a formula that are equal only if these are. None if no reduction was paired."""
    if not any(map(_is_irregular, subterms(formula, *_FOLDS))):
        return None
    pairing, taken = _Pairing(facts, lemma), facts.free | term.free | formula.free
    term, formula = facts.simplify(term), facts.simplify(formula)
    _with_summands(formula, TRUE, frozenset(), taken, pairing.record)
    term = _with_summands(term, TRUE, frozenset(), taken, pairing.in_kernel)
    return (term, _with_summands(formula, TRUE, frozenset(), taken, pairing.in_formula)) if pairing.paired else None
