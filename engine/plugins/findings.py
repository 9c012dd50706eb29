"""The three things that a check may say."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from formalera.domains.core.primitives import Location
from formalera.domains.terms import TRUE, Sort, Term
from formalera.engine.plugins.subjects import Input, Output


@dataclass(frozen=True, slots=True)
class _Said:
    message: str
    location: Location | None = None

    def __post_init__(self) -> None:
        at = self.location
        is_place = isinstance(at, Location) and (type(at.file), type(at.line), type(at.text)) == (str, int, str)
        if not isinstance(self.message, str) or not (at is None or is_place):
            raise TypeError(f"a {type(self).__name__} takes a message and then a Location, such as `op.location`")


class Note(_Said):
    """It is printed with the result, and changes no verdict."""


class Doubt(_Said):
    """What would have passed is UNKNOWN, for this reason."""


@dataclass(frozen=True, kw_only=True)
class Suspicion(_Said):
    """An element of an output may be wrong. It is FAILED if a replay shows that, and otherwise a doubt."""

    output: Output
    wrong: Callable[[float, float | None], bool]  # Judges a replay, by the element's value and the spec's.
    where: Term = TRUE  # The sizes and indices to try.
    inputs: Mapping[Input, float] = field(default_factory=dict)  # Elements to set. The others are drawn.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.output, Output) or not callable(self.wrong):
            raise TypeError("a Suspicion needs one of `subject.outputs()` as `output`, and a function as `wrong`")
        if not isinstance(self.where, Term) or self.where.sort is not Sort.BOOL:
            raise TypeError(f"`where` must be a condition on the sizes and indices, not {self.where!r}")
        if not all(type(key) is Input and isinstance(value, int | float) for key, value in self.inputs.items()):
            raise TypeError("`inputs` must map some of `subject.inputs` to numbers")
        if any(isinstance(value, int) and abs(value) >> 64 for value in self.inputs.values()):
            raise ValueError("`inputs` has an integer that no tensor can hold")
