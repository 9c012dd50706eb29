"""Compares two calls of one host function."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from formalera.domains.terms import Term
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.plan import KernelLaunch, Plan, View


def repeats(first: Plan, second: Plan) -> bool:
    # Steps go by their text, in which NaN equals itself and 1 differs from 1.0.
    a, b = ((repr(plan.steps), plan.buffers, plan.outputs, plan.halt) for plan in (first, second))
    return a == b


def agree_at(sizes: Mapping[Term, int], symbolic: Plan, plain: Plan) -> bool:
    """Whether a call with plain sizes did what the symbolic one says. If not, the code told them apart."""

    def flatten(value: Any) -> list[Any]:
        if isinstance(value, View):
            # The stride of a dimension with one element moves nothing.
            moving = [
                stride for size, stride in zip(value.sizes, value.strides, strict=True) if evaluate(size, sizes) > 1
            ]
            return flatten((value.buffer, value.offset, value.sizes, moving))
        if isinstance(value, tuple | list):
            return [leaf for item in value for leaf in flatten(item)]
        return [evaluate(value, sizes) if isinstance(value, Term) else value]

    def summary(plan: Plan) -> list[Any]:
        steps = [
            (step.kernel, [(v.grid, v.arguments) for v in step.variants])
            if isinstance(step, KernelLaunch)
            else step.target
            for step in plan.steps
        ]
        return flatten((steps, plan.outputs, plan.halt))

    def same(a: Any, b: Any) -> bool:
        if isinstance(b, float) and isinstance(a, int | float):
            return math.isclose(a, b, rel_tol=1e-9) or (math.isnan(a) and math.isnan(b))
        return bool(a == b)

    ours, theirs = summary(symbolic), summary(plain)
    return len(ours) == len(theirs) and all(map(same, ours, theirs))
