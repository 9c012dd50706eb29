"""What an inexact float literal stands for.

No float is 1e-6 or log2(e). A literal that is a known constant, correctly rounded to float32 or to
six or more digits, is read as that constant, and the report says so. Any other stands for exactly
the float that the operation sees.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, reduce
from itertools import combinations_with_replacement

import numpy as np

from formalera.domains.core.dtypes import F32, DType
from formalera.domains.terms import Term, TermOp, const, reals
from formalera.domains.terms.core import subterms
from formalera.domains.terms.evaluate import evaluate

_HALF = Fraction(1, 2)
_MAX_DENOMINATOR = 1 << 20  # Of 1/N and 1/sqrt(N). Far beyond it, every float32 is near one of them.
_NOT_CONSTANT = frozenset({TermOp.READ, TermOp.OPAQUE, TermOp.UNKNOWN, TermOp.INFINITY, TermOp.NAN})
_Constant = tuple[float, Term]
_NAMED = (reals.LN2, reals.PI, reals.power(reals.PI, _HALF), reals.power(const(2), _HALF), const(2))


def _written_in(formula: Term) -> Iterator[Term]:
    """The constants of a formula, with those that it computes from others."""
    for term in subterms(formula):
        is_number = term.op in (TermOp.CONST, TermOp.LITERAL, TermOp.POWER, TermOp.MULTIPLY, TermOp.LOG, TermOp.EXP)
        if is_number and not term.free and term.ops.isdisjoint(_NOT_CONSTANT):
            yield const(Fraction(repr(term.data[0]))) if term.op is TermOp.LITERAL else term


def _rounds_to(value: float, written: float, dtype: DType) -> bool:
    if not math.isclose(value, written, rel_tol=1e-5):
        return False
    digits = len(Decimal(repr(written)).normalize().as_tuple().digits)
    exact = dtype if dtype.holds(F32) else F32
    to_its_digits = digits >= 6 and float(f"{value:.{digits - 1}e}") == written
    return to_its_digits or bool(exact.round(value) == exact.round(written))


class Literals:
    """Reads the literals of a kernel, given the formula that it should compute."""

    def __init__(self, formula: Term) -> None:
        self._formula = formula
        self.readings: dict[float, Term] = {}  # For the report.
        self._taken: dict[Term, float] = {}

    @cached_property
    def _shared(self) -> set[tuple[float, DType]]:
        """The formula's own literals. Each means the same on both sides, so no reading of it is reported."""
        return {(abs(literal.data[0]), literal.data[1]) for literal in subterms(self._formula, TermOp.LITERAL)}

    @cached_property
    def _constants(self) -> list[_Constant]:
        pairs = ((float(evaluate(term, {})), term) for term in dict.fromkeys((*_written_in(self._formula), *_NAMED)))
        finite = [(value, term) for value, term in pairs if math.isfinite(value) and value]
        return [(abs(value), term if value > 0 else reals.negative(term)) for value, term in finite]

    def _candidates(self, size: float) -> Iterator[_Constant]:
        """Likelier constants come first."""
        single = self._constants + [(1 / value, reals.power(term, -1)) for value, term in self._constants]
        yield from single
        for exponent in (Fraction(-1), -_HALF, _HALF) if 1e-7 < size < 1e7 else ():
            n = round(size ** float(1 / exponent))
            if 1 < n <= _MAX_DENOMINATOR >> (4 if exponent.denominator == 2 else 0):
                yield n ** float(exponent), reals.power(const(n), exponent)
        # Products of up to four, as when the host folds 2 * log2(e) * sqrt(2 / pi) * 0.044715.
        ones: list[tuple[float, tuple[Term, ...]]] = [(a, (s,)) for a, s in single]
        pairs = [(a * b, s + t) for (a, s), (b, t) in combinations_with_replacement(ones, 2)]
        for left, right in ((ones, ones), (ones, pairs), (pairs, pairs)):
            products = np.outer([a for a, _ in left], [b for b, _ in right])
            for i, j in np.argwhere(np.abs(products / size - 1) < 1e-5)[:64]:
                yield float(products[i, j]), reduce(reals.multiply, (*left[i][1], *right[j][1]))

    def read(self, literal: Term) -> Term:
        written, dtype = literal.data
        held, size = float(dtype.round(written)), abs(written)
        if size and math.isclose(held, written, rel_tol=2.0**-dtype.precision):  # It did not underflow.
            for value, constant in self._candidates(size):
                # Never an integer, and never one constant for two floats: 1.0000001 - 1 is not 0.
                if _rounds_to(value, size, dtype) and not math.isclose(value, round(value), rel_tol=1e-12):
                    if self._taken.setdefault(constant, float(F32.round(size))) != F32.round(size):
                        break
                    if (size, dtype) not in self._shared:
                        self.readings[size] = constant
                    return constant if written > 0 else reals.negative(constant)
        return const(Fraction(held))
