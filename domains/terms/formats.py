"""Roundings that a program means, and that so are no identity: a cast as a function, and a magic number."""

from __future__ import annotations

from dataclasses import replace

from formalera.domains.core.dtypes import DIRECTIONS, DTYPES, F32, DType
from formalera.domains.terms import reals
from formalera.domains.terms.core import Term, const, node
from formalera.domains.terms.logic import select
from formalera.domains.terms.ops import Sort, TermOp


def directed(dtype: DType, mode: str) -> DType:
    """The format, as a ROUNDED node names it when the rounding is not to nearest."""
    return replace(dtype, name=f"{dtype} {mode}") if mode in DIRECTIONS and mode != "rn" else dtype


def undirected(dtype: DType) -> DType:
    return DTYPES.get(dtype.name.partition(" ")[0], dtype)


def rounding(value: Term, dtype: DType) -> Term:
    """The value in a format, which may be `directed`. Eight bits saturate. The prover knows little else of it."""
    return node(TermOp.FUNCTION, Sort.REAL, (value,), dtype.name)


def rounds_to(term: Term) -> DType | None:
    """The format, if the term is a `rounding`."""
    return DTYPES.get(term.name.partition(" ")[0]) if term.op is TermOp.FUNCTION else None


def bare(term: Term) -> Term:
    """Without the casts around it."""
    return bare(term.args[0]) if term.op in (TermOp.ROUNDED, TermOp.FLOAT) else term


def magic_range(constant: float, dtype: DType) -> tuple[int, int] | None:
    """The x for which (x + constant) - constant is rint(x): those that put the sum where the floats are 1 apart."""
    least, greatest = 1 << (dtype.precision - 1), 1 << dtype.precision
    if not (least <= abs(constant) <= greatest and constant % 2 == 0):  # An odd one would send ties to odd.
        return None
    low, high = least - int(abs(constant)), greatest - int(abs(constant))
    return (low, high) if constant > 0 else (-high, -low)


def with_magic_rounding(total: Term, dtype: DType) -> Term:
    """A sum in `dtype`, as `rint(x)` where it is `(x + c) - c` and that is so."""

    def shifted(term: Term) -> tuple[Term, Term] | None:
        is_cast = term.op is TermOp.ROUNDED and term.rounding == dtype
        exact = term.args[0] if is_cast else term
        pairs = (exact.args, exact.args[::-1]) if exact.op is TermOp.ADD and is_cast != dtype.holds(F32) else ()
        return next(((x, c) for x, c in pairs if c.op is TermOp.CONST), None)

    outer = shifted(total)
    inner = outer and shifted(outer[0])
    if not (outer and inner and inner[1] is -outer[1] and (ends := magic_range(float(inner[1].number), dtype))):
        return total
    x = inner[0]
    within = reals.compare("<=", const(ends[0]), x) & reals.compare("<=", x, const(ends[1]))
    return select(within, reals.FUNCTIONS["rint"](x), total)
