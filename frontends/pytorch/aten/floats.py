"""Where torch's floats part from an operator's definition: its own form, what it stores narrow, and tf32."""

from __future__ import annotations

from typing import Literal

import torch

from formalera.domains.core.dtypes import F32, TF32, DType
from formalera.domains.terms import TermOp, reals
from formalera.domains.terms.rounding import computed_as
from formalera.domains.terms.stability import unless_infinite
from formalera.frontends.pytorch.aten.arrays import Formula, elementwise, floating, working

# The setting itself. While a function is traced, torch's getter counts as a question that the function asks.
_PRECISION_OF = torch._C._get_fp32_precision_getter


def in_floats(actual: Formula, defined: Formula) -> Formula:
    """torch computes `actual`, and the proof over the reals reads `defined`."""
    return elementwise(computed_as, floating(defined), actual, defined)


def or_infinite(top: Formula, value: Formula) -> Formula:
    """`value`, which subtracts the maximum `top`; or `top`, where that is infinite."""
    return elementwise(unless_infinite, floating(value), top, value)


def stored(x: Formula, dtype: DType) -> Formula:
    """A composite operator keeps this intermediate in a tensor of `dtype`."""
    return x if dtype in (x.dtype, working(dtype)) else in_floats(x.to(dtype), x)


def operand(x: Formula, of: Literal["conv", "matmul"]) -> Formula:
    """As cuDNN or cuBLAS reads it. By default the first rounds float32 to tf32, and the second does not."""
    if x.dtype != F32 or x.element.op in (TermOp.CONST, TermOp.LITERAL) or _PRECISION_OF("cuda", of) != "tf32":
        return x
    return in_floats(x.map(lambda a: reals.rounded(a, TF32)), x)
