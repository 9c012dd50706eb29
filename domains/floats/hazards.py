"""The ways in which the proof in floats can stop."""

from __future__ import annotations

from enum import StrEnum


class Hazard(StrEnum):
    OVERFLOW = "overflow"  # A value may be too large for its format.
    UNDERFLOW = "underflow"  # What is lost near 0 may matter, as in a divisor.
    CANCELLATION = "cancellation"  # A sum may be far smaller than its terms, and the reference's is not.
    FORMAT = "format"  # A rounding or a function is coarser than any that the reference has there.
    DEPTH = "depth"  # So many roundings follow one another that a sum may stall.
    JUMP = "jump"  # A rounded value decides a floor or a branch, and the reference's is rounded otherwise.
    UNMODELLED = "unmodelled"  # No rule bounds this value's error.
