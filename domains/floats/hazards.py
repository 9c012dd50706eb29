"""The ways in which the proof in floats can stop."""

from __future__ import annotations

from enum import StrEnum

from formalera.domains.core.primitives import Location
from formalera.domains.terms import Term


class Hazard(StrEnum):
    OVERFLOW = "overflow"  # A value may be too large for its format.
    UNDERFLOW = "underflow"  # What is lost near 0 may matter, as in a divisor.
    CANCELLATION = "cancellation"  # A sum may be far smaller than its terms, and the reference's is not.
    FORMAT = "format"  # A rounding or a function is coarser than any that the reference has there.
    DEPTH = "depth"  # So many roundings follow one another that a sum may stall.
    JUMP = "jump"  # A rounded value decides a floor or a branch, and the reference's is rounded otherwise.
    UNMODELLED = "unmodelled"  # No rule bounds this value's error.


class Undefined(Exception):
    """A value is NaN. The proof over the reals has shown that a kernel's is so only where nothing is asked."""


class Unproved(Exception):
    """Where the proof stopped, and why."""

    def __init__(self, hazard: Hazard, reason: str, location: Location | None, quantity: Term | None = None) -> None:
        super().__init__(reason)
        self.hazard, self.reason, self.location, self.quantity = hazard, reason, location, quantity
