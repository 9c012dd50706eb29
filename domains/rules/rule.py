"""What the normal form needs of a rewrite rule."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    name: str
