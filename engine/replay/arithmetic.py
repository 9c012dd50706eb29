"""How machine numbers are held, and how float literals are read."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from formalera.domains.dtypes import DType
from formalera.domains.terms import Term, const, reals
from formalera.domains.terms.core import replace, subterms

NUDGE = 1e-6


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """A gap that changes with these choices comes from rounding, not from the kernel."""

    extended: bool = False  # Floats are np.longdouble, not float64.
    literals: Literal["written", "rounded", "nudged"] = "written"

    @property
    def real(self) -> type[np.floating[Any]]:
        return np.longdouble if self.extended else np.float64

    def storage(self, dtype: DType) -> np.dtype[Any]:
        return np.dtype(self.real) if dtype.is_float else machine_type(dtype)

    def literal(self, written: float, dtype: DType) -> float:
        return _read_literal(written, dtype, self.literals) if written else written

    def with_literals(self, term: Term) -> Term:
        """`term` with each inexact literal read in this way."""
        read = {t: const(Fraction(self.literal(*t.data))) for t in subterms(term, "literal")}
        return replace(term, read) if read and self.literals != "written" else term


def machine_type(dtype: DType) -> np.dtype[Any]:
    """The numpy type of a bool or an integer."""
    return np.dtype(bool if dtype.kind == "bool" else f"{dtype.kind[0]}{dtype.bits // 8}")


@lru_cache(maxsize=1024)
def _read_literal(written: float, dtype: DType, mode: str) -> float:
    held = float(dtype.round(written))
    survives = abs(held - written) <= abs(written) * 2.0 ** (1 - dtype.precision)
    if mode == "rounded" or not survives:
        return held
    if mode == "nudged" and reals.literal(written, dtype).op == "literal":
        # The direction depends on the magnitude alone, so that c - c stays 0.
        upward = zlib.crc32(abs(written).hex().encode()) & 1
        return written * (1 + NUDGE if upward else 1 - NUDGE)
    return written
