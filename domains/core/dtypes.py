"""Machine number formats."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

DIRECTIONS = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}  # Each mode of rounding, and numpy's name.


@dataclass(frozen=True, slots=True)
class DType:
    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    precision: int = 0  # Floats: significant bits, the hidden one included.
    min_exponent: int = 0  # Floats: the smallest normal number is 2**min_exponent.
    largest: float = 0.0  # Floats: the largest finite number.

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or bool format."""
        least = -(1 << (self.bits - 1)) if self.kind == "int" else 0
        return least, least + (1 << self.bits) - 1

    @property
    def roundoff(self) -> float:
        """The greatest relative error of a rounding to nearest, for a normal number."""
        return 2.0**-self.precision

    def holds(self, other: DType) -> bool:
        """Whether every value of the float format `other` is a value of this one."""
        return (
            self.precision >= other.precision
            and self.min_exponent - self.precision <= other.min_exponent - other.precision
            and self.largest >= other.largest
        )

    def round(self, values: ArrayLike, mode: str = "rn") -> NDArray[Any]:
        """The nearest values of this float format, ties to even, as float64; or those in one of the DIRECTIONS."""
        import numpy as np  # Reports name formats without needing numpy.

        exact = np.asarray(values, dtype=np.float64)
        with np.errstate(all="ignore"):
            exponent = np.maximum(np.frexp(exact)[1] - 1, self.min_exponent)
            ulp = np.ldexp(1.0, exponent + 1 - self.precision)
            nearest = getattr(np, DIRECTIONS[mode])(exact / ulp) * ulp
            return np.where(np.abs(nearest) > self.largest, np.copysign(np.inf, exact), nearest)

    def __str__(self) -> str:
        return self.name


BOOL = DType("bool", "bool", 1)
I8, I16, I32, I64 = (DType(f"i{bits}", "int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"u{bits}", "uint", bits) for bits in (8, 16, 32, 64))
F8E4M3 = DType("f8e4m3", "float", 8, 4, -6, 448.0)
F8E5M2 = DType("f8e5m2", "float", 8, 3, -14, 57344.0)
F16 = DType("f16", "float", 16, 11, -14, 65504.0)
BF16 = DType("bf16", "float", 16, 8, -126, (2 - 2.0**-7) * 2.0**127)
F32 = DType("f32", "float", 32, 24, -126, (2 - 2.0**-23) * 2.0**127)
F64 = DType("f64", "float", 64, 53, -1022, (2 - 2.0**-52) * 2.0**1023)
# No tensor has these. A matrix product may round its operands to the first two, and sum fp8 products in the third.
TF32 = DType("tf32", "float", 19, 11, -126, (2 - 2.0**-10) * 2.0**127)
BF16X3 = DType("bf16x3", "float", 24, 16, -126, (2 - 2.0**-15) * 2.0**127)
F22 = DType("f22", "float", 22, 14, -126, (2 - 2.0**-13) * 2.0**127)

DTYPES = {
    dtype.name: dtype for dtype in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64)
}
