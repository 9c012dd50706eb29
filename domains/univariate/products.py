"""Regroups a product of floats, so that the factors of one value meet, as in `y * (e - 1) / (e + 1)`.

The relative error of a product is the same in any order. So the new one stands for the old if no partial product of
the old overflows, and what they lose by underflow stays under the least normal number.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, reduce

from formalera.domains.core.accuracy import Accuracy
from formalera.domains.core.dtypes import DType
from formalera.domains.terms import Sort, Term, TermOp, reals
from formalera.domains.terms.core import rebuild
from formalera.domains.univariate.ranges import Ranges
from formalera.domains.univariate.shapes import Arguments

_DEPTH = 4
_MARGIN = 2  # The ranges are those over the reals.


def regrouped_floats(root: Term, arguments: Arguments, ranges: Ranges, working: DType) -> Term:
    def is_product(term: Term) -> bool:
        if term.op is not TermOp.FLOAT or term.args[0].op is not TermOp.MULTIPLY or len(arguments(term)) > 2:
            return False
        accuracy = term.operation.accuracy
        is_plain = accuracy == Accuracy(accuracy.relative, mode=accuracy.mode) and accuracy.mode in ("rn", "approx")
        return is_plain and term.operation.dtype == working and term.operation.repeats == 1 and bool(arguments(term))

    def parts(term: Term, gain: float, depth: int) -> Iterator[tuple[Term, float | None]]:
        """Each factor, and each partial product with what it is later multiplied by at most."""
        if depth and is_product(term):
            yield term, gain
            a, b = term.args[0].args
            yield from parts(a, gain * ranges.most(b), depth - 1)
            yield from parts(b, gain * ranges.most(a), depth - 1)
        else:
            yield term, None

    def grouped(term: Term) -> Term | None:
        found = list(parts(term, 1, _DEPTH))
        groups: dict[tuple[Term, ...], list[Term]] = {}
        for factor in (part for part, gain in found if gain is None):
            groups.setdefault(arguments(factor)[-1:], []).append(factor)
        if not any(deepest and len(group) > 1 for deepest, group in groups.items()):
            return None
        steps = [(part, gain) for part, gain in found if gain is not None]
        coarsest = max(part.operation.accuracy.relative for part, _ in steps)
        lost = sum(gain for _, gain in steps) * 2 * coarsest * working.roundoff  # In least normal numbers.
        if not (lost * _MARGIN <= 1 and all(ranges.most(part) * _MARGIN <= working.largest for part, _ in steps)):
            return None
        operation = term.operation._replace(accuracy=Accuracy(coarsest, mode="approx"))

        def times(a: Term, b: Term) -> Term:
            return reals.computed(reals.multiply(a, b), operation)

        product = reduce(times, (reduce(times, map(visit, group)) for group in groups.values()))
        return reals.computed(product.args[0], operation._replace(accuracy=replace(operation.accuracy, flushes=True)))

    @cache
    def visit(term: Term) -> Term:
        if TermOp.MULTIPLY not in term.ops or term.sort is not Sort.REAL:
            return term
        new = grouped(term) if is_product(term) else None
        return rebuild(term, [*map(visit, term.args)]) if new is None else new

    return visit(root)
