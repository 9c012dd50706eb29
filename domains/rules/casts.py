"""The casts that a spec means. The others only say how coarse a value may be, and are the identity over the reals.

A cast is *essential* if it is to eight bits, if it is cancelled against its own operand or compared with it, or if it
decides a floor. Such a cast becomes a function on both sides, so the kernel has to round the same quantity alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from formalera.domains.core.dtypes import F8E4M3, F32, DType
from formalera.domains.terms import ZERO, Sort, Term, TermOp, const, reals, select
from formalera.domains.terms.cases import number_of, outline
from formalera.domains.terms.core import rebuild, rewritten, subterms
from formalera.domains.terms.formats import bare, rounding, rounds_to, undirected
from formalera.domains.terms.polynomials import combine
from formalera.domains.values.definedness import extended

_Key = tuple[DType, Term]  # A format, and the outline of what is rounded to it.
_CHOOSING = frozenset({TermOp.NEGATIVE, TermOp.REAL_MAX, TermOp.MAX_OVER, TermOp.SELECT})
_ARITHMETIC = frozenset({TermOp.ADD, TermOp.MULTIPLY, TermOp.POWER, TermOp.ROUNDED}) | _CHOOSING - {TermOp.MAX_OVER}
_HALVES = (const(Fraction(1, 2)), const(Fraction(-1, 2)))


@lru_cache(maxsize=1 << 10)
def _erased(term: Term) -> Term:
    uncast = rewritten(term, TermOp.ROUNDED, lambda cast: cast.args[0])
    return rewritten(uncast, TermOp.FUNCTION, lambda call: call.args[0] if rounds_to(call) else call)


def _key(cast: Term) -> _Key:
    return undirected(cast.rounding), outline(_erased(cast.args[0]))


@lru_cache(maxsize=1 << 12)
def _linear(term: Term) -> Term:
    """Without its casts, as a sum of multiples of its other parts."""
    term = bare(term)
    if term.op in (TermOp.ADD, TermOp.NEGATIVE):
        return combine((_linear(arg), 1 if term.op is TermOp.ADD else -1) for arg in term.args)
    for factor, rest in (term.args, term.args[::-1]) if term.op is TermOp.MULTIPLY else ():
        if factor.op is TermOp.CONST:
            return _linear(rest) * factor.number
    return _erased(term)


def _cancelled(term: Term) -> Iterator[Term]:
    """The casts without which a sum is 0, or the two sides of a comparison are the same."""
    for pair in subterms(term, TermOp.ADD, TermOp.COMPARE):
        a, b = pair.args
        may_cancel = TermOp.ROUNDED in pair.ops and a.free == b.free and TermOp.READ in a.ops & b.ops
        if may_cancel and _linear(a) + _linear(b) * (1 if pair.op is TermOp.ADD else -1) is ZERO:
            yield from {*subterms(a, TermOp.ROUNDED)} ^ {*subterms(b, TermOp.ROUNDED)}


def _is_tie(operand: Term) -> bool:
    """floor(x + 1/2) is a rounding to nearest, whose ties may go either way."""
    operand = bare(operand)
    if operand.op is TermOp.NEGATIVE:
        return _is_tie(operand.args[0])
    return operand.op is TermOp.ADD and any(arg in _HALVES for arg in operand.args)


def _floored(term: Term) -> Iterator[Term]:
    """The casts to 16 bits whose results reach a floor, or a cast to an integer, through arithmetic alone."""
    jumps = [*subterms(term, TermOp.TRUNCATE), *(t for t in subterms(term, TermOp.FUNCTION) if t.name == "floor")]
    pending = [jump.args[0] for jump in jumps if not _is_tie(jump.args[0])]
    seen = set(pending)
    for t in pending:  # Grows as it is read.
        if t.op is TermOp.ROUNDED and t.rounding.bits == 16:
            yield t
        new = [arg for arg in t.args if t.op in _ARITHMETIC and arg.sort is Sort.REAL and arg not in seen]
        seen.update(new)
        pending += new


@lru_cache(maxsize=1 << 8)
def _essential(term: Term) -> frozenset[_Key]:
    if TermOp.ROUNDED not in term.ops:
        return frozenset()
    quantised = (cast for cast in subterms(term, TermOp.ROUNDED) if cast.rounding.bits == 8)
    others = (cast for cast in (*_cancelled(term), *_floored(term)) if cast.args[0].sort is Sort.REAL)
    return frozenset(_key(cast) for cast in (*quantised, *others) if F32.holds(cast.rounding))


def essential_formats(formula: Term) -> frozenset[DType]:
    return frozenset(dtype for dtype, _ in _essential(formula))


@dataclass(frozen=True)
class EssentialCasts:
    """Reads the essential casts of a formula as functions, in it and in a kernel's term."""

    formula: Term
    inputs: Mapping[str, DType]

    def in_formula(self, formula: Term) -> Term:
        return self._read(formula, is_torch=True)

    def in_kernel(self, term: Term) -> Term:
        return self._read(term, is_torch=False)

    def _read(self, term: Term, *, is_torch: bool) -> Term:
        if not (formats := essential_formats(self.formula)):
            return term
        keys = _essential(self.formula) | _essential(term)

        def read(cast: Term) -> Term:
            (value,), dtype = cast.args, cast.rounding
            if undirected(dtype) not in formats or _key(cast) not in keys or self._is_held(value, dtype):
                return cast
            return _saturated(value, dtype, is_torch=is_torch) if dtype.bits == 8 else rounding(value, dtype)

        return rewritten(term, TermOp.ROUNDED, read)

    def _is_held(self, value: Term, dtype: DType) -> bool:
        """Whether the cast evidently changes nothing."""
        if value.op in _CHOOSING or (value.op is TermOp.FUNCTION and value.name in ("floor", "rint")):
            return all(self._is_held(arg, dtype) for arg in value.args if arg.sort is not Sort.BOOL)
        if value.op is TermOp.ROUNDED:  # It is not essential, or else it changes nothing either.
            return self._is_held(value.args[0], dtype)
        if value.op is TermOp.MULTIPLY and dtype.bits > 8:
            return any(_is_binade(c, dtype) and self._is_held(x, dtype) for c, x in (value.args, value.args[::-1]))
        if value.op in (TermOp.CONST, TermOp.INFINITY):
            return (number := number_of(value) or 0.0) == dtype.round(number) and (
                dtype.bits > 8 or value.op is TermOp.CONST
            )
        source = self.inputs.get(value.name) if value.op is TermOp.READ else rounds_to(value)
        return source is not None and source.is_float and dtype.holds(source)


def _is_binade(factor: Term, dtype: DType) -> bool:
    """Whether it is a power of two that loses no digits. Only float16 underflows at ordinary magnitudes."""
    size = max(factor.number, -factor.number) if factor.op is TermOp.CONST else 0
    return math.frexp(size)[0] == 0.5 and (size >= 1 or dtype.min_exponent <= F32.min_exponent)


def _unclamped(value: Term, largest: float) -> Term:
    """Without the clamps that saturating at `largest` makes idle."""
    if value.op in (TermOp.NEGATIVE, TermOp.ROUNDED, TermOp.FLOAT):
        return rebuild(value, [_unclamped(value.args[0], largest)])
    if value.op is not TermOp.REAL_MAX:
        return value
    kept = [arg for arg in value.args if (number := number_of(arg)) is None or number > -largest]
    return reals.maximum(*(_unclamped(arg, largest) for arg in kept)) if kept else value


def without_idle_clamps(term: Term) -> Term:
    """A cast to eight bits saturates, so a clamp before it makes no difference. The term may have FLOAT nodes."""

    def unclamped(cast: Term) -> Term:
        dtype = cast.rounding if cast.op is TermOp.ROUNDED else cast.data.dtype
        return rebuild(cast, [_unclamped(cast.args[0], dtype.largest)]) if dtype.bits == 8 else cast

    if TermOp.REAL_MAX not in term.ops:
        return term
    return rewritten(rewritten(term, TermOp.ROUNDED, unclamped), TermOp.FLOAT, unclamped)


def _saturated(value: Term, dtype: DType, *, is_torch: bool) -> Term:
    """Triton saturates. Where torch overflows instead, nothing is claimed, unless the operand is itself infinite."""
    inner, largest = _unclamped(value, dtype.largest), const(int(dtype.largest))
    result, before, after = rounding(inner, dtype), extended(value), extended(inner)
    for stays, was, end, infinity in (
        (before.minus, after.minus, -largest, reals.MINUS_INFINITY),
        (before.plus, after.plus, largest, reals.INFINITY),
    ):
        overflowed = reals.NAN if dtype == F8E4M3 else infinity
        result = select(was, select(stays, overflowed, end) if is_torch else end, result)
    return result
