"""The reference's bound at concrete inputs: its exact value, and how far its roundings may take it from there.

This is ball arithmetic. Each input and each operation adds one rounding to the radius, and a sum of n terms adds
log2(n) + 1. A value of NaN asks nothing of a kernel: the reference is undefined there, or leaves the envelope on the
way. Nor does an infinite radius, except that an infinite value asks for an infinity.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from formalera.domains.core.dtypes import DType
from formalera.domains.floats.balls import rules as _rules  # noqa: F401  # It fills the table.
from formalera.domains.floats.balls.evaluation import Ball, BallEvaluation, BallRules, Jumps
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.evaluate import Reader

__all__ = ["Ball", "BallRules", "Jumps", "reference_ball"]


def reference_ball(
    formula: Term,
    values: Mapping[Term, Any],
    read: Reader | None,
    rules: BallRules = BallRules(),  # noqa: B008
    output: DType | None = None,
) -> Ball:
    """As `evaluate`, in arrays of floats. A rounding to `output` counts on each addend of the formula's last sum."""
    with np.errstate(all="ignore"):
        balls = BallEvaluation(values, read, rules)
        while formula.op is TermOp.ROUNDED and formula.rounding == output:
            (formula,) = formula.args
        value, radius = balls.ball(formula)
        value = balls.floats(value)
        if output and output.is_float:
            addends = np.maximum(balls.addends(formula), abs(value))
            radius = radius + rules.unit(output) * addends + rules.tiny(output)
            value = np.where(np.isinf(value) | (abs(value) <= output.largest), value, np.nan)
        return Ball(*np.broadcast_arrays(value, np.where(np.isnan(radius + value), np.inf, radius)))
