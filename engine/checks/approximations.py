"""An output that is not its spec over the reals, and may be provably close to it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

from formalera.domains.core.dtypes import F32, F64, DType
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.cases import number_of
from formalera.domains.terms.core import subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.univariate import Ranges, Substitution, substituted
from formalera.domains.univariate.ranges import ANY, Range
from formalera.engine.ir.claim import Claim
from formalera.engine.ir.obligations import Obligation
from formalera.engine.ir.signature import Buffer

WITHIN_ROUNDING = "a function or a constant differs from the spec's, by a gap that is proved to be a few roundings"
WITHIN_TOLERANCE = "a function differs from the spec's, by a gap that is proved to be within the tolerance"
_MISSES = 4
_TAILS = (7, 1000)


def approximated(
    value: Term, formula: Term, facts: Facts, buffers: Mapping[str, Buffer], dtype: DType, claim: Claim
) -> Substitution | None:
    """`value` with the formula's own functions in place of those that are close enough to them."""

    def declared(read: Term) -> Range:
        buffer = buffers.get(read.name)
        if buffer is None or buffer.contents is None:
            return (-buffer.dtype.largest, buffer.dtype.largest) if buffer else ANY
        # An end such as 0.1 is no float, so the floats on both sides of it count.
        ends = [float(evaluate(end, {})) for end in (buffer.contents.least, buffer.contents.greatest)]
        lo, hi = (max(-buffer.dtype.largest, min(end, buffer.dtype.largest)) for end in ends)
        return min(lo, float(buffer.dtype.round(lo))), max(hi, float(buffer.dtype.round(hi)))

    widest = F64 if any(buffer.dtype == F64 for buffer in buffers.values()) else F32
    ranges = Ranges(facts, declared)
    return substituted(value, formula, ranges, dtype, claim.tolerance, widest) if dtype.is_float else None


def _edges(term: Term) -> set[float]:
    """The sizes of the numbers at which it may cut off the tail of a function."""
    sides = (side for choice in subterms(term, TermOp.COMPARE, TermOp.REAL_MAX) for side in choice.args)
    sizes = (abs(number) for side in sides if (number := number_of(side)))
    return {size for size in sizes if _TAILS[0] <= size <= _TAILS[1]}


def has_cut_tail(value: Term, formula: Term) -> bool:
    """Where only one side cuts a tail off, they are hardly ever equal, and the solver is slow to give up."""
    is_transcendental = not value.ops.isdisjoint((TermOp.EXP, TermOp.FUNCTION))
    return is_transcendental and _edges(value) != _edges(formula)


def assumption_of(found: Substitution) -> str:
    return WITHIN_TOLERANCE if found.by_tolerance else WITHIN_ROUNDING


def aimed(obligation: Obligation, found: Substitution | None) -> Obligation:
    """Has the search try the values at which a function is too far from the spec's."""
    misses = [miss for miss in found.misses if math.isfinite(miss.at)][:_MISSES] if found else []
    reads = (miss for miss in reversed(misses) if miss.argument.op is TermOp.READ)
    hint = {miss.argument: Fraction(miss.at) for miss in reads if miss.argument.free <= obligation.condition.free}
    thresholds = (*dict.fromkeys(miss.at for miss in misses if miss.at), *obligation.thresholds)
    return replace(obligation, thresholds=thresholds, hint=hint or obligation.hint)
