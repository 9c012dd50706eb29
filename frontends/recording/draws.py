"""The values that a tensor may start with: all that a random draw can give, or those that it was given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.terms import const
from formalera.engine.ir.signature import Contents


@dataclass(eq=False, slots=True)
class ValueSource:
    """One input of a proof."""

    contents: Contents | None = None
    is_random: bool = True  # Otherwise `contents` admits values that the run could not have had.
    elements: Any = None  # If they are few, or all alike: nested lists, or one number.
    state: object = None  # Of the generator that drew it. Draws from one state are related.
    read_at: Location | None = None  # Where the host read a value that depends on it.


def _between(least: float, greatest: float, dtype: torch.dtype, *, distinct: bool = False) -> ValueSource:
    low, high = (const(Fraction(end) if dtype.is_floating_point else int(end)) for end in (least, greatest))
    return ValueSource(Contents(low, high, distinct=distinct))


def drawn(name: str, named: Mapping[str, Any], dtype: torch.dtype) -> ValueSource | None:
    """Of an ATen operator with these arguments. None unless it draws from a range that no tensor decides."""
    if any(isinstance(value, torch.Tensor) for key, value in named.items() if key != "self") or dtype.is_complex:
        return None
    match name:
        case "randn" | "randn_like":
            return ValueSource()
        case "normal" | "normal_" if named["std"] > 0:
            return ValueSource()
        case "rand" | "rand_like":
            return _between(0, 1 - torch.finfo(dtype).eps / 2, dtype)
        case "uniform_":
            least, greatest = torch.tensor([named["from"], named["to"]], dtype=dtype).tolist()
            return _between(least, greatest, dtype)
        case "randint" | "randint_like" | "random_" if (end := named.get("high", named.get("to"))) is not None:
            origin = _between(named.get("low", named.get("from", 0)), end - 1, dtype)
            return ValueSource(origin.contents, is_random=not dtype.is_floating_point)  # Its floats are whole.
        case "randperm" if not dtype.is_floating_point and named["n"]:
            return _between(0, named["n"] - 1, dtype, distinct=True)
    return None


def given(tensor: torch.Tensor) -> ValueSource | str:
    """Of a tensor that no operator made, as from a list, a file or numpy. Text says why it cannot be described."""
    try:
        if tensor.numel() <= LIMITS.recorded_elements:
            return ValueSource(elements=tensor.tolist() if tensor.numel() else 0)
        least, greatest = tensor.min().item(), tensor.max().item()
    except RuntimeError:
        return f"a constant of {tensor.dtype} is not modelled"
    if least == greatest:
        return ValueSource(elements=least)
    if not tensor.isfinite().all():
        return "a large constant that is not finite is not modelled"
    return ValueSource(_between(least, greatest, tensor.dtype).contents, is_random=False)
