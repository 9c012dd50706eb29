"""The kinds of input that the witness search tries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

from formalera.engine.ir.signature import Buffer
from formalera.engine.ir.verdict import Draw, Recipe

Shape = Literal[
    "normal", "positive", "negative", "heavy-tailed", "sparse", "tied", "clustered", "shifted", "constant",
    "least", "greatest", "ends", "masked", "masked rows", "masked start", "masked end",
]  # fmt: skip
_HUGE, _PERIOD, _ROWS = 1 << 21, 1 << 12, 3  # Elements, and rows. No tile is a multiple of three rows.
_ORDINARY = ("normal", "positive", "negative")


@dataclass(frozen=True, slots=True)
class Pattern:
    """Elements are `scale` times a draw from `shape`, then made to fit their dtype and declared contents.

    "least", "greatest" and "ends" are the ends of the declared range; for integers with none, of the dtype.
    Floats with none are standard normal. So are the masked shapes, but for the infinities that a range admits.
    """

    description: str
    shape: Shape = "normal"
    scale: float = 1.0
    factors: tuple[float, ...] = (1.0,)  # A further scale for each tensor in turn, repeating.
    seed: int = 0
    distinct: bool = False  # Floats are moved a little, off their dtype, so that a value tells its element.
    recipes: tuple[Recipe | None, ...] = ()  # For each tensor in turn, in place of the shape and the scales.

    @staticmethod
    def of(draw: Draw) -> Pattern:
        return Pattern("", cast(Shape, draw.shape), draw.scale, draw.factors, draw.seed, recipes=draw.recipes)

    @property
    def is_random(self) -> bool:
        """Whether no one value is likely."""
        return self.shape in ("normal", "positive", "negative", "heavy-tailed")

    @property
    def is_ordinary(self) -> bool:
        """Whether a test that draws random inputs might have drawn these."""
        moderate = all(0.1 <= abs(self.scale * factor) <= 10 for factor in self.factors)
        return moderate and self.shape in _ORDINARY and all(map(_is_ordinary, filter(None, self.recipes)))


def _is_ordinary(recipe: Recipe) -> bool:
    plain = Recipe(recipe.shape, recipe.scale, period=recipe.period, rows=recipe.rows)
    return recipe == plain and recipe.shape in _ORDINARY and 2**-12 <= abs(recipe.scale) <= 10  # A weight is small.


def constant_pattern(value: float) -> Pattern:
    name = "zeros" if value == 0 else "ones" if value == 1 else repr(value)
    return Pattern(f"all {name}", "constant", value)


def raised(tensors: Sequence[Buffer], span: tuple[float, float], length: int) -> Pattern:
    """Far above the rest between these shares of each float tensor's longest dimension, which is at most `length`."""
    text = f"normal * 0.001, plus 1 from {int(span[0] * length)} up to {int(span[1] * length)} in the longest dimension"
    recipe = Recipe(scale=0.001, height=1, span=span)
    return Pattern(text, recipes=tuple(recipe if tensor.dtype.is_float else None for tensor in tensors))


def repeating(pattern: Pattern, shapes: Sequence[Sequence[int]], rows: int = 1) -> Pattern:
    """A tensor too large to list repeats a few rows, so that a replay reads little of it and a script can hold it."""
    huge = [math.prod(shape) > _HUGE for shape in shapes]
    if not (pattern.recipes and any(huge)):
        return pattern
    pairs = zip(pattern.recipes, huge, strict=True)
    recipes = tuple(replace(r, period=_PERIOD, rows=max(r.rows, rows)) if r and is_huge else r for r, is_huge in pairs)
    text = "one row" if all(r.rows == 1 for r in recipes if r and r.period) else "a few rows"
    return replace(pattern, description=f"{pattern.description}, with {text} repeated", recipes=recipes)


def cheaper(tensors: Sequence[Buffer], shapes: Sequence[Sequence[int]], plain: Pattern | None = None) -> list[Pattern]:
    """Stand-ins for `plain` inputs, if a tensor is huge. One row is the cheapest, but a norm may cancel it."""
    small = tuple(Recipe(scale=1 / 8) if t.dtype.is_float else None for t in tensors)
    plain = plain or Pattern("normal / 8", recipes=small)
    found = (repeating(plain, shapes, rows) for rows in (1, _ROWS))
    return [pattern for pattern in found if pattern.recipes != plain.recipes]


def clustered_at(value: float) -> Pattern:
    """For a fault at one value that a constant row hides."""
    return Pattern(f"half of them {value!r}, the rest near it", "clustered", value)


def normal(exponent: int) -> Pattern:
    return Pattern(f"normal * 1e{exponent}" if exponent else "standard normal", scale=10.0**exponent)


MASKED_PATTERNS = (
    Pattern("standard normal, half of them infinite where the range allows", "masked"),
    Pattern("standard normal, but infinite before the last of each row where the range allows", "masked start"),
    Pattern("standard normal, but infinite in every other row where the range allows", "masked rows"),
    Pattern("standard normal, but infinite after the first of each row where the range allows", "masked end"),
)
PATTERNS: tuple[Pattern, ...] = (
    normal(0),
    normal(-3),
    normal(2),
    Pattern("positive, |normal|", "positive"),
    Pattern("negative, -|normal|", "negative"),
    Pattern("small normals with a few huge elements", "heavy-tailed"),
    constant_pattern(0),
    constant_pattern(1),
    constant_pattern(-1),
    Pattern("standard normal, half of them zero", "sparse"),
    Pattern("small whole numbers, with many ties", "tied"),
    Pattern("both ends of each range", "ends"),
    normal(4),
    normal(-4),
    normal(1),
    normal(-1),
    Pattern("normal * 1e-3 and normal * 1e2, tensor by tensor", factors=(1e-3, 1e2)),
    Pattern("normal * 1e2 and normal * 1e-3, tensor by tensor", factors=(1e2, 1e-3)),
    Pattern("positive and negative, tensor by tensor", "positive", factors=(1.0, -1.0)),
    Pattern("negative and positive, tensor by tensor", "positive", factors=(-1.0, 1.0)),
    Pattern("negative, -|normal| * 1e4", "negative", 1e4),
    Pattern("positive and negative * 1e2, tensor by tensor", "positive", 1e2, (1.0, -1.0)),
    Pattern("the top of each range", "greatest"),
    Pattern("the bottom of each range", "least"),
    normal(3),
    normal(-2),
    normal(-7),
    normal(-13),
)
