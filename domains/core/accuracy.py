"""How far a machine operation's result may be from the exact one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from formalera.domains.core.primitives import Op


@dataclass(frozen=True, slots=True)
class Accuracy:
    """With u the unit roundoff of the result's format, the computed f(x) is f(y) * (1 + a) + b, where

    |a| <= u * relative, |b| <= u * absolute, and |y - x| <= u * argument * |x|. Underflow comes on top.
    """

    relative: float = 1
    absolute: float = 0
    argument: float = 0
    # A correctly rounded operation has a mode: to nearest, toward zero, down or up. Any other is "approx".
    mode: Literal["rn", "rz", "rd", "ru", "approx"] = "rn"
    flushes: bool = False  # Whether a subnormal operand or result may become 0.
    saturates: bool = False  # Whether a result that is too large becomes the largest finite number.


NEAREST = Accuracy()


def accuracy_of(op: Op) -> Accuracy:
    """Of an operation with a float result. For a sum or a matrix product, that of each addition."""
    return NEAREST
