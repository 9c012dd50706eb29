"""The rules for sums and products over sets."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from formalera.domains.floats import arithmetic, products, ranges
from formalera.domains.floats.estimates import NOUGHT, Estimate, Scope
from formalera.domains.floats.evaluator import Evaluator
from formalera.domains.floats.ranges import Range
from formalera.domains.terms import ONE, Term, reals
from formalera.domains.terms.logic import exists


def sum_over(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    parts = [_total(of, scope, *part) for part in of.over(scope, term, of)]
    suspects = list(of.side.suspects)
    total = arithmetic.add(of.side, scope, parts)
    of.side.suspects[:] = suspects
    # One with both signs counts as large as its terms, even as a factor.
    return arithmetic.with_factor(of.side, scope, total) if total.bound.tight else replace(total, as_factor=None)


def _total(
    of: Evaluator, scope: Scope, inner: Scope, variables: tuple[Term, ...], where: Term, e: Estimate
) -> Estimate:
    if e.is_zero or (e.is_infinite and of.mask(scope, exists(variables, where))):
        return e
    if e.is_infinite:
        return NOUGHT
    e = e if e.span.sign else of.side.finite(inner, e)
    count = products.points(inner.facts, variables)
    least = float(bool(e.span.least) and scope.facts.proves(scope.facts.simplify(exists(variables, where))))
    fixed = {part: weight for part, weight in e.bound.drift.items() if part.free.isdisjoint(variables)}
    bound = e.bound.keeping(fixed).mapped(partial(reals.total, variables, where))
    return Estimate(
        reals.total(variables, where, e.value),
        e.span.times(Range(least, count)),
        replace(bound, tight=bound.tight and bool(e.span.sign)),
        e.count,
        ranges.product(e.tiny, count),
        e.typical,
        e.overflow,
        is_whole=e.is_whole,
        terms=count,
        slope=e.slope,
        shifts=tuple(shift for shift in e.shifts if shift.value.free.isdisjoint(variables)),
    )


def product_over(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    parts = (
        products.product(of.side, inner, variables, where, e, products.points(inner.facts, variables))
        for inner, variables, where, e in of.over(scope, term, of)
        if e.value is not ONE or not e.is_exact
    )
    return reduce(partial(arithmetic.multiply, of.side, scope), parts, of(scope, ONE))
