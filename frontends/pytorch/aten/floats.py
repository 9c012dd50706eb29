"""Where torch's floats part from an operator's definition: its own form, what it stores narrow, and tf32."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch

from formalera.domains.core.dtypes import F32, TF32, DType
from formalera.domains.terms import TermOp, reals
from formalera.domains.terms.rounding import computed_as
from formalera.domains.terms.stability import unless_infinite
from formalera.frontends.pytorch.aten.arrays import Formula, elementwise, floating, working

# The setting itself. While a function is traced, torch's getter counts as a question that the function asks.
_PRECISION_OF = torch._C._get_fp32_precision_getter


class Tf32(NamedTuple):
    """Where torch may round to tf32. These settings are the whole process's, and a user's file may change them."""

    conv: bool
    matmul: bool

    @staticmethod
    def now() -> Tf32:
        return Tf32(*(_PRECISION_OF("cuda", kind) == "tf32" for kind in Tf32._fields))

    def apply(self) -> None:
        if self.conv != Tf32.now().conv:
            torch._C._set_cudnn_allow_tf32(self.conv)
        if self.matmul != Tf32.now().matmul:
            torch._C._set_float32_matmul_precision("high" if self.matmul else "highest")

    @contextmanager
    def held(self) -> Iterator[None]:
        """They start as these, and end as they were."""
        before = Tf32.now()
        self.apply()
        try:
            yield
        finally:
            before.apply()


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
    allowed = Tf32.now().conv if of == "conv" and torch._C._get_cudnn_enabled() else Tf32.now().matmul
    if x.dtype != F32 or x.element.op in (TermOp.CONST, TermOp.LITERAL) or not allowed:
        return x
    return in_floats(x.map(lambda a: reals.rounded(a, TF32)), x)
