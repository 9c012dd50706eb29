"""`bincount`, whose size depends on data unless `minlength` is known to cover it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from formalera.domains.terms import Term
from formalera.frontends.standins.base.recording import refuse
from formalera.frontends.standins.sizes.symbolic import term_of

_COUNTABLE = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def counted(x: torch.Tensor, weights: Any = None, minlength: Any = 0, *, fits: Callable[[Term], bool]) -> torch.Tensor:
    """`fits(n)` says that each element lies in 0..n-1."""
    if x.dim() != 1 or x.dtype not in _COUNTABLE or weights is not None or not fits(term_of(minlength)):
        refuse("`bincount` is modelled only with no weights, for a vector that is declared to lie in 0..minlength-1")
    places = x.long()
    return places.new_zeros(minlength).scatter_add_(0, places, torch.ones_like(places))
