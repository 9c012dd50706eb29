"""Walks a float term, and evaluates each subterm once. Masks move into the sets of reductions, or split the proof."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.floats.estimates import Estimate, Scope, UndecidedMask
from formalera.domains.floats.hazards import Hazard, Undefined, Unproved
from formalera.domains.floats.side import Side
from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, reals, select
from formalera.domains.terms.cases import is_integer_only
from formalera.domains.terms.core import unbind
from formalera.domains.terms.logic import conjuncts, exists

T = TypeVar("T")
_NEUTRAL = {
    TermOp.SUM_OVER: ZERO,
    TermOp.MAX_OVER: reals.MINUS_INFINITY,
    TermOp.PRODUCT_OVER: ONE,
    TermOp.EXISTS: FALSE,
}


class Evaluator:
    def __init__(self, side: Side, rules: Callable[[Term], EstimateRule | None], *, keeps_masks: bool = False) -> None:
        """With `keeps_masks`, both arms of a mask are evaluated, and nothing is split."""
        self.side, self.rules, self.keeps_masks, self.splits = side, rules, keeps_masks, 0

    def __call__(self, scope: Scope, term: Term) -> Estimate:
        while scope.parent and scope.variables.isdisjoint(term.free) and not _is_refined(scope, term):
            scope = scope.parent
        if term not in scope.estimates:
            check_deadline()
            rule = self.rules(term)
            if rule is None:
                raise self.unmodelled(term)
            e = rule(self, scope, term)
            if scope.known and scope.known[0] is term:
                span = e.span.meet(scope.known[1])
                e = replace(e, span=span, overflow=e.overflow if e.overflow and span.largest > e.overflow.at else None)
            scope.estimates[term] = e
        return scope.estimates[term]

    def unmodelled(self, term: Term) -> Unproved:
        if term.op is TermOp.UNKNOWN:
            return Unproved(Hazard.UNMODELLED, f"in floats, {term.cause.reason}", term.cause.location)
        whose = "the reference" if self.side.is_reference else "the kernel"
        return self.side.stop(Hazard.UNMODELLED, f"no rule bounds the rounding of a `{term.op}` in {whose}")

    def mask(self, scope: Scope, condition: Term) -> bool:
        condition = scope.facts.simplify(condition)
        if (outcome := scope.facts.decide(condition)) is not None:
            return outcome
        # A part that moves in the innermost reduction goes first, so that the rest is settled further out.
        parts = [part for part in conjuncts(condition) if scope.facts.decide(part) is None]
        while scope.parent and not any(part.free & scope.variables for part in parts):
            scope = scope.parent
        raise UndecidedMask(
            all_of(part for part in parts if part.free & scope.variables) if scope.parent else condition
        )

    def over(
        self, scope: Scope, reduction: Term, visit: Callable[[Scope, Term], T]
    ) -> Iterator[tuple[Scope, tuple[Term, ...], Term, T]]:
        """Visits the body on each part of the set in which its masks are decided. Tests of floats join the body."""
        variables, where, body = unbind(reduction, scope.facts.free)
        tests = all_of(part for part in conjuncts(where) if not is_integer_only(part))
        neutral = ZERO if reduction.sort is Sort.INT else _NEUTRAL.get(reduction.op, ZERO)  # Only jumps matter in one.
        body = select(tests, body, neutral) if tests is not TRUE else body
        pending = [scope.facts.simplify(all_of(filter(is_integer_only, conjuncts(where))))]
        while pending:
            where = pending.pop()
            if not variables and not self.mask(scope, where):
                continue
            inner = Scope(scope.facts.assume(where), scope, frozenset(variables))
            if where is FALSE or (not self.keeps_masks and inner.facts.is_empty()):
                continue
            location = self.side.location
            try:
                result = visit(inner, body)
            except Undefined:  # If any point gets here, the whole is NaN.
                self.side.location = location
                if scope.facts.proves(scope.facts.simplify(exists(variables, where))):
                    raise
            except UndecidedMask as mask:
                if mask.condition.free.isdisjoint(variables):
                    raise
                self.count_split()
                self.side.location = location
                pending += [where & ~mask.condition, where & mask.condition]
            else:
                yield inner, variables, where, result

    def count_split(self) -> None:
        self.splits += 1
        if self.splits > LIMITS.mask_splits:
            raise self.side.stop(Hazard.UNMODELLED, LIMITS.more_than("mask_splits", "cases of masks"))


EstimateRule = Callable[[Evaluator, Scope, Term], Estimate]


def _is_refined(scope: Scope, term: Term) -> bool:
    return scope.known is not None and contains(term, scope.known[0])


@lru_cache(maxsize=1 << 12)
def contains(term: Term, part: Term) -> bool:
    return term is part or (part.ops <= term.ops and any(contains(arg, part) for arg in term.args))
