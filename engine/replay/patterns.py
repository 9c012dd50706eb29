"""The kinds of input that the witness search tries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Shape = Literal["normal", "positive", "negative", "heavy-tailed", "constant", "least", "greatest", "ends"]


@dataclass(frozen=True, slots=True)
class Pattern:
    """Elements are `scale` times a draw from `shape`, then made to fit their dtype and declared contents.

    The last three shapes are the ends of the declared range; for integers with none, of the dtype.
    Floats with none are standard normal.
    """

    description: str
    shape: Shape = "normal"
    scale: float = 1.0
    factors: tuple[float, ...] = (1.0,)  # A further scale for each tensor in turn, repeating.
    seed: int = 0


def constant_pattern(value: float) -> Pattern:
    name = "zeros" if value == 0 else "ones" if value == 1 else repr(value)
    return Pattern(f"all {name}", "constant", value)


def _normal(exponent: int) -> Pattern:
    return Pattern(f"normal * 1e{exponent}", scale=10.0**exponent)


PATTERNS: tuple[Pattern, ...] = (
    Pattern("standard normal"),
    _normal(-3),
    _normal(2),
    Pattern("positive, |normal|", "positive"),
    Pattern("negative, -|normal|", "negative"),
    Pattern("small normals with a few huge elements", "heavy-tailed"),
    constant_pattern(0),
    constant_pattern(1),
    constant_pattern(-1),
    Pattern("both ends of each range", "ends"),
    _normal(4),
    _normal(-4),
    _normal(1),
    _normal(-1),
    Pattern("normal * 1e-3 and normal * 1e2, tensor by tensor", factors=(1e-3, 1e2)),
    Pattern("normal * 1e2 and normal * 1e-3, tensor by tensor", factors=(1e2, 1e-3)),
    Pattern("positive and negative, tensor by tensor", "positive", factors=(1.0, -1.0)),
    Pattern("negative and positive, tensor by tensor", "positive", factors=(-1.0, 1.0)),
    Pattern("negative, -|normal| * 1e4", "negative", 1e4),
    Pattern("the top of each range", "greatest"),
    Pattern("the bottom of each range", "least"),
    _normal(3),
    _normal(-2),
)
