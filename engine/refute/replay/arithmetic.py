"""How machine numbers are held and rounded, and how float literals are read."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from formalera.domains.core.dtypes import DTYPES, F8E5M2, F32, F64, DType
from formalera.domains.terms import Term, TermOp, const, reals
from formalera.domains.terms.core import replace, subterms
from formalera.engine.refute.replay.tiles import Array

NUDGE = 1e-6
_MACHINE_TYPES = {
    name: np.dtype(bool if dtype.kind == "bool" else f"{dtype.kind[0]}{dtype.bits // 8}")
    for name, dtype in DTYPES.items()
    if not dtype.is_float
}


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """A gap that changes with these choices comes from rounding, not from the kernel."""

    extended: bool = False  # Floats are np.longdouble, not float64.
    literals: Literal["written", "rounded", "nudged"] = "written"
    machine: bool = False  # Floats do not stand for the reals: every operation is computed as on the device,
    spared: frozenset[Hashable] = frozenset()  # except that these keep float32, and are accurate.

    @property
    def real(self) -> type[np.floating[Any]]:
        return np.longdouble if self.extended else np.float64

    def storage(self, dtype: DType) -> np.dtype[Any]:
        if not dtype.is_float:
            return machine_type(dtype)
        return np.dtype(np.float32 if self.machine and dtype.bits < 64 else self.real)

    def rounds(self, dtype: DType, site: Hashable) -> bool:
        """Whether this operation is computed as on the device."""
        return self.machine and dtype.is_float and site not in self.spared

    def literal(self, written: float, dtype: DType) -> float:
        return _read_literal(written, dtype, "rounded" if self.machine else self.literals) if written else written

    def with_literals(self, term: Term) -> Term:
        """`term` with each inexact literal read in this way."""
        read = {t: const(Fraction(self.literal(*t.literal))) for t in subterms(term, TermOp.LITERAL)}
        return replace(term, read) if read and self.literals != "written" else term


def held_in(dtype: DType, values: Array, *, saturating: bool = True) -> Array:
    """Rounded to `dtype`, in the same storage. Triton's conversions to eight bits saturate."""
    values = np.asarray(values)
    if dtype.holds(F32):
        return values if dtype == F64 else values.astype(np.float32).astype(values.dtype, copy=False)
    bounded = np.clip(values, -dtype.largest, dtype.largest) if saturating and dtype.bits == 8 else values
    return dtype.round(bounded).astype(values.dtype if values.dtype.kind == "f" else np.float32)


def rounding(term: Term, value: Any) -> Any:
    """The tap with which `evaluate` rounds where a formula does. As in torch, e5m2 overflows to infinity."""
    return held_in(term.rounding, value, saturating=term.rounding != F8E5M2) if term.op is TermOp.ROUNDED else value


def machine_type(dtype: DType) -> np.dtype[Any]:
    """The numpy type of a bool or an integer."""
    return _MACHINE_TYPES[dtype.name]


@lru_cache(maxsize=1024)
def _read_literal(written: float, dtype: DType, mode: str) -> float:
    held = float(dtype.round(written))
    survives = abs(held - written) <= abs(written) * 2.0 ** (1 - dtype.precision)
    if mode == "rounded" or not survives:
        return held
    if mode == "nudged" and reals.literal(written, dtype).op is TermOp.LITERAL:
        # The direction depends on the magnitude alone, so that c - c stays 0.
        upward = zlib.crc32(abs(written).hex().encode()) & 1
        return written * (1 + NUDGE if upward else 1 - NUDGE)
    return written
