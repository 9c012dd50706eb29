"""The spec language: index notation over the reals. docs/specs.md is its reference."""

from formalera.domains.core.dtypes import BF16, F16, F32, I32, I64
from formalera.specs.notation.arrays import Array, Tensor
from formalera.specs.notation.definition import Definition
from formalera.specs.notation.errors import SpecError
from formalera.specs.notation.expressions import Expr, Index, Operand, Size, equal
from formalera.specs.notation.functions import (
    PI,
    cos,
    erf,
    exp,
    greatest,
    log,
    maximum,
    mean,
    minimum,
    ranked,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    total,
    where,
)
from formalera.specs.notation.model import Model, Node
from formalera.specs.notation.states import State

__all__ = [
    "BF16",
    "F16",
    "F32",
    "I32",
    "I64",
    "PI",
    "Array",
    "Definition",
    "Expr",
    "Index",
    "Model",
    "Node",
    "Operand",
    "Size",
    "SpecError",
    "State",
    "Tensor",
    "cos",
    "equal",
    "erf",
    "exp",
    "greatest",
    "log",
    "maximum",
    "mean",
    "minimum",
    "ranked",
    "rsqrt",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "total",
    "where",
]
