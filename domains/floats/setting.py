"""The terms of the claim in floats: which inputs it covers, and how much worse than its reference a kernel may be."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from formalera.domains.core.dtypes import BF16X3, F22, TF32, DType
from formalera.domains.floats.ranges import Range
from formalera.domains.terms.ops import FloatOperation

# The envelope. An input with no declared range is at most ENVELOPE in magnitude. Where intervals cannot bound a value
# of the reference, the claim is for inputs that keep it under HEADROOM, and keep a divisor above FOOTROOM.
# The terms of an exponent stay under ENVELOPE too, so that two roundings of one score are near each other.
ENVELOPE, HEADROOM, FOOTROOM = 2.0**20, 2.0**64, 2.0**-90

RATIO = 16  # At each stage, a term of the kernel's bound may be this many times the reference's.
DEGREE = 64  # A rounding's error may be raised to a power this many times the reference's, as by squaring.
STEEP = 2.0**12  # A factor past this magnifies an absolute error too much for that to be granted.
STALL = 1 / 50  # A chain of k roundings may be off by k * u of its terms, which must stay under this.
STALL_ROUNDINGS = 20  # Or under this many roundings of a 16-bit output, which is 8% in bfloat16.
OPERAND_ROUNDINGS = 16  # Of a matrix product's operands to a narrow format, on one path.
# Underflow may cost a share of what the output is when the inputs are near 1, or a multiple of the most that it may
# cost the reference.
NEGLIGIBLE, UNDERFLOW_RATIO = 2.0**-40, 2.0**16


class FloatInput(NamedTuple):
    dtype: DType
    span: Range  # Of its finite elements.

    @property
    def is_declared(self) -> bool:
        return self.span.largest < min(ENVELOPE, self.dtype.largest)


@dataclass(frozen=True, slots=True)
class Setting:
    inputs: Mapping[str, FloatInput] = field(hash=False)  # The float tensors.
    working: DType  # The format of the reference's own arithmetic.
    output: DType
    allow_tf32: bool = False
    tolerance: float | None = None
    # Other readings, for a second attempt.
    by_branches: bool = False  # A maximum of two values is a choice between them.
    names_sums: bool = False  # A sum of positive terms is one factor, which may cancel against a divisor.
    small_terms: bool = False  # A kernel's term beside a constant keeps its own size for its further errors.
    distributes: bool = False  # In the reference's bound, the error of a factor counts on each term of a sum.

    @property
    def stall(self) -> float:
        is_half = self.output.is_float and self.output.bits == 16
        return max(STALL, STALL_ROUNDINGS * self.output.roundoff) if is_half else STALL

    def excuses(self, operation: FloatOperation, sources: Set[str]) -> bool:
        """Whether a matrix product may round so: it is asked for, or is no coarser than a tensor that goes into it.

        `sources` are the tensors that the operand itself comes of. To narrow them all for a wider output is a loss.
        """
        dtype = operation.dtype
        given, own = (
            [self.inputs[n].dtype for n in names if n in self.inputs] for names in (operation.operand_of, sources)
        )
        if dtype == F22 or (self.allow_tf32 and dtype in (TF32, BF16X3)):
            return dtype != F22 or any(other.dtype.bits == 8 for other in self.inputs.values())

        def is_as_wide(other: DType) -> bool:
            return other == dtype or (dtype.bits > 16 and TF32.holds(other))

        if dtype.bits == 8 or (own and not any(map(is_as_wide, own)) and self.output.precision > dtype.precision):
            return False
        return any(map(is_as_wide, given))
