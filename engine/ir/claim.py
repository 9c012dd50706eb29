"""What a pass against a spec is to claim."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Claim:
    """By default: equal over the reals, and in floats as stable as the reference."""

    reals: bool = False  # Equality over the reals alone.
    tolerance: float | None = None  # A kernel that is proved within tolerance * (1 + |spec|) passes too.
    allow_tf32: bool = False  # Whether a float32 matrix product may round its operands to tf32.
