"""The ways in which an analysis stops short."""

from __future__ import annotations

from formalera.domains.core.primitives import Location
from formalera.domains.terms import Term


class Unsupported(Exception):
    """A construct that is not modelled. The verdict is UNKNOWN."""

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.location = location


class Invalid(Unsupported):
    """A kernel that Triton would refuse to compile, by our reading of its rules."""


class Split(Exception):
    """The kernel compiles differently on the two sides of a condition on the sizes."""

    def __init__(self, condition: Term, location: Location | None = None) -> None:
        super().__init__(condition)
        self.condition = condition
        self.location = location
