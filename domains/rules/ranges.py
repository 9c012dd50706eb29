"""What the ranges of the inputs say of two choices: a test for overflow, and whether a magic number rounds."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import Sort, Term, TermOp, const, reals, select
from formalera.domains.terms.cases import outline
from formalera.domains.terms.core import rebuild, rewritten, subterms
from formalera.domains.terms.formats import bare, undirected
from formalera.domains.terms.logic import conjuncts
from formalera.domains.values.extents import Extents

_GIVEN = frozenset({TermOp.READ, TermOp.CONST, TermOp.LITERAL, TermOp.INFINITY, TermOp.NAN, TermOp.UNKNOWN})
_CHOOSING = frozenset({TermOp.NEGATIVE, TermOp.REAL_MAX, TermOp.SELECT})
_STRICT = frozenset({TermOp.ADD, TermOp.MULTIPLY, TermOp.ROUNDED})


def _always(of: Extents, condition: Term) -> bool:
    test = condition.args[0] if condition.op is TermOp.NOT else condition
    if test.op is not TermOp.COMPARE or test.comparison.relation != ("<=" if test is condition else "<"):
        return False
    low, high = test.args if test is condition else test.args[::-1]
    return of(low).hi <= of(high).lo


def is_magic(choice: Term) -> bool:
    """Whether a SELECT is the one that stands for a rounding by a magic number."""
    then, otherwise = map(bare, choice.args[1:])
    return then.op is TermOp.FUNCTION and then.name == "rint" and otherwise.op is TermOp.ADD


def with_magic_settled(term: Term, of: Extents) -> Term:
    """`rint(x)` for each rounding by a magic number whose x is small enough. The term may have FLOAT nodes."""

    def settled(choice: Term) -> Term:
        holds = is_magic(choice) and all(_always(of, part) for part in conjuncts(choice.args[0]))
        return choice.args[1] if holds else choice

    has_any = any(call.name == "rint" for call in subterms(term, TermOp.FUNCTION))
    return rewritten(term, TermOp.SELECT, settled) if has_any else term


def _tested(term: Term) -> set[Term]:
    """What is compared with +inf. A test for -inf alone looks for a mask, and not for an overflow."""
    tests = (test.args for test in subterms(term, TermOp.COMPARE) if reals.INFINITY in test.args)
    return {side for sides in tests for side in sides if side is not reals.INFINITY}


def tested_formats(formula: Term) -> frozenset[DType]:
    """Those whose overflow the formula may test for."""
    return frozenset(cast.rounding for side in _tested(formula) for cast in subterms(side, TermOp.ROUNDED))


def _overflowing(of: Extents, seen: Term, exact: Term, dtype: DType) -> Term:
    """`seen`, or an infinity where `exact` is halfway from the format's largest number to the next power of two."""
    edge = Fraction(dtype.largest) + Fraction(2) ** (math.frexp(dtype.largest)[1] - dtype.precision - 1)
    if of(exact).hi >= edge:
        seen = select(reals.compare("<=", const(edge), exact), reals.INFINITY, seen)
    if of(exact).lo <= -edge:
        seen = select(reals.compare("<=", exact, const(-edge)), reals.MINUS_INFINITY, seen)
    return seen


def with_overflows(term: Term, of: Extents, working: DType) -> Term:
    """A test of finiteness sees an infinity where its operand is too large for its format, if the ranges let it be."""
    if TermOp.INFINITY not in term.ops or not _tested(term):
        return term
    tested = {outline(side) for side in _tested(term)}

    @cache
    def seen(value: Term, *, outermost: bool) -> Term:
        if value.sort is not Sort.REAL or value.op in _GIVEN:
            return value
        if value.op in _CHOOSING:
            return rebuild(value, [seen(arg, outermost=outermost) for arg in value.args])
        inner = rebuild(value, [seen(arg, outermost=False) for arg in value.args]) if value.op in _STRICT else value
        if value.op is TermOp.ROUNDED and value.rounding == undirected(value.rounding):
            return _overflowing(of, inner, value.args[0], value.rounding)
        return _overflowing(of, inner, value, working) if outermost else inner

    def test(compare: Term) -> Term:
        if all(side.op is not TermOp.INFINITY for side in compare.args):
            return compare
        return rebuild(compare, [seen(s, outermost=True) if outline(s) in tested else s for s in compare.args])

    return rewritten(term, TermOp.COMPARE, test)
