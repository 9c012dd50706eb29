"""The abstract value of the proof in floats, and the context in which a term gets one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from formalera.domains.core.dtypes import F8E5M2, DType
from formalera.domains.core.primitives import Location
from formalera.domains.floats.bounds import NO_ERROR, Drift, ErrorBound
from formalera.domains.floats.ranges import Range, point
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Term, TermOp, reals
from formalera.domains.terms.core import is_size

# It multiplies each error that comes in through a function's argument, and is 1. A saturated function has none of that
# error, so such a term of the reference's bound must not excuse any other kind of error in the kernel.
ARGUMENT = reals.read("|argument|", ())


# It multiplies what float16's underflow costs a value of ordinary size, and is 1.
SUBNORMAL = reals.read("|subnormal|", ())


class Slope(IntEnum):
    """Whether a value may be huge where the inputs are moderate."""

    GENTLE = 0
    SHIFTED = 1  # The exponential of a difference, which its author takes to be no greater than 0.
    SOARING = 2  # Any other exponential.
    POLE = 3  # A quotient by what may be tiny.


class Count(NamedTuple):
    """The k of an ErrorBound."""

    factor: float = 0
    chain: float = 0  # The most roundings on one path.
    excused: float = 0  # The part of the factor that comes of a matrix product's narrow operands.
    degree: float = 1  # The power to which one rounding's error may be raised.
    is_coarse: bool = False  # Whether it has passed through a narrow format.

    def join(self, other: Count) -> Count:
        return Count._make(map(max, self, other))

    def times(self, other: Count) -> Count:
        degree = max(sum(own.degree for own in (self, other) if own.factor), 1)
        return self.join(other)._replace(
            factor=self.factor + other.factor, excused=self.excused + other.excused, degree=degree
        )


class Overflow(NamedTuple):
    """The computed value may be infinite, but only where the exact one is at least `at` in magnitude."""

    at: float
    dtype: DType
    location: Location | None


class Peak(NamedTuple):
    """A maximum, times a constant."""

    members: tuple[Term, ...]  # Each is a MAX_OVER, perhaps with no variable. Their union is not empty.
    errors: Drift  # Their sum bounds the absolute error of each member.
    scale: Term
    sign: int  # Of the scale.
    floors: tuple[Term, ...] = ()  # Further maxima, which it is at least.


@dataclass(frozen=True, slots=True, eq=False)
class Estimate:
    value: Term  # The exact one, over the inputs and names.
    span: Range  # It holds the exact value and the computed one.
    bound: ErrorBound  # A sum is as large as its terms here.
    count: Count = field(default_factory=Count)
    tiny: float = 0.0  # What underflow adds to the error.
    typical: float = 1.0  # Its magnitude where the inputs are near 1. Only allowances depend on this.
    overflow: Overflow | None = None
    as_factor: Callable[[], ErrorBound] | None = None  # A sum's bound by its own magnitude, made when first needed.
    held: DType | None = None  # A format that holds the computed value.
    is_whole: bool = False
    terms: float = 1  # Of the sum that it ends in.
    # Its sign is `sign` times those of the `odd` estimates, by id or by exact value. So no square is negative.
    sign: int = 1
    odd: frozenset[Term | int] | None = None
    least: float = 0.0  # A lower bound on its magnitude, for one whose range has both signs.
    slope: Slope = Slope.GENTLE
    grid: DType | None = None  # For a sum of floats of one format, which has no error where it is subnormal.
    peak: Peak | None = None
    addends: tuple[Estimate, ...] = ()  # Of a sum in which some are peaks.
    shifts: tuple[Estimate, ...] = ()  # The negated peaks that its exponentials have in their arguments.

    @property
    def is_exact(self) -> bool:
        return not (self.count.factor or self.bound.drift or self.tiny) and self.bound.excess is ZERO

    @property
    def is_zero(self) -> bool:
        return self.value is ZERO and self.bound.error is ZERO and not self.tiny

    @property
    def is_infinite(self) -> bool:
        return self.value.op is TermOp.INFINITY

    @property
    def is_scalar(self) -> bool:
        """Whether it depends on nothing but the sizes."""
        return TermOp.READ not in self.value.ops and all(map(is_size, self.value.free)) and not self.is_infinite

    @property
    def is_relative(self) -> bool:
        """Whether its error is a small part of itself. Its sign is then right."""
        return self.bound.tight and self.bound.excess is ZERO

    @property
    def factor(self) -> ErrorBound:
        return self.as_factor() if self.as_factor else self.bound

    @property
    def parts(self) -> tuple[Estimate, ...]:
        return self.addends or (self,)


NOUGHT = Estimate(ZERO, point(0), NO_ERROR, typical=0, held=F8E5M2, is_whole=True)


def infinity(sign: int) -> Estimate:
    return Estimate(reals.INFINITY if sign > 0 else reals.MINUS_INFINITY, point(sign * math.inf), NO_ERROR)


@dataclass(frozen=True, slots=True, eq=False)
class Scope:
    """The points of a reduction, or one arm of a choice, within those of `parent`."""

    facts: Facts
    parent: Scope | None = None
    variables: frozenset[Term] = frozenset()
    known: tuple[Term, Range] | None = None  # In an arm: what its test says of a value.
    estimates: dict[Term, Estimate] = field(default_factory=dict)


class UndecidedMask(Exception):
    """A condition on integers. It splits the innermost reduction whose variables it has, or else the proof."""

    def __init__(self, condition: Term) -> None:
        super().__init__()
        self.condition = condition
