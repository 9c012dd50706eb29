"""The kinds of value that a term may take on any finite inputs: its signs, the infinities, and no value at all."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cache, reduce

from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.core import BINDERS, bound_variables
from formalera.domains.terms.evaluate import evaluate

# -1, 0 and 1 stand for the finite numbers of their sign. None is a value that `definedness` calls undefined.
Signs = frozenset[float | None]
UNDEFINED: Signs = frozenset({None})
_FINITE: Signs = frozenset({-1, 0, 1})
_OF_DATA = BINDERS | {TermOp.READ}
_PARTIAL = frozenset({TermOp.TRUNCATE, TermOp.TRUNCDIV, TermOp.TRUNCMOD})


def _of(number: float) -> Signs:
    sign = number if math.isinf(number) or not number else math.copysign(1, number)
    return UNDEFINED if math.isnan(number) else frozenset({sign})


def _each(rule: Callable[[float], Signs], a: Signs) -> Signs:
    return frozenset().union(*(UNDEFINED if x is None else rule(x) for x in a))


def _pairs(rule: Callable[[float, float], Signs]) -> Callable[[Signs, Signs], Signs]:
    return lambda a, b: _each(lambda x: _each(lambda y: rule(x, y), b), a)


def _power(x: float, exponent: float) -> Signs:
    if (x < 0 and exponent % 1) or (x == 0 and exponent < 0):
        return UNDEFINED
    return _of(x ** float(exponent))


def _log(x: float) -> Signs:
    return UNDEFINED if x < 0 else _FINITE if x == 1 else _of(x or -math.inf)


_add = _pairs(lambda x, y: _FINITE if x * y == -1 else _of(x + y))
_multiply = _pairs(lambda x, y: _of(x * y))
_greater = _pairs(lambda x, y: _of(max(x, y)))
_FOLDS = {TermOp.SUM_OVER: (_add, 0), TermOp.MAX_OVER: (_greater, -math.inf), TermOp.PRODUCT_OVER: (_multiply, 1)}


def signs(root: Term, sizes: Mapping[Term, int]) -> Signs:
    """At these sizes, for every element."""

    def has_points(reduction: Term) -> bool:
        where, first = reduction.args[0], {**sizes, **dict.fromkeys(bound_variables(reduction), 0)}
        return where.free <= first.keys() and where.ops.isdisjoint(_OF_DATA) and bool(evaluate(where, first))

    @cache
    def visit(term: Term) -> Signs:
        if not term.args or (term.op in (TermOp.POLYNOMIAL, TermOp.MONOMIAL) and term.ops.isdisjoint(_OF_DATA)):
            is_known = term.op is not TermOp.READ and term.free <= sizes.keys()
            return _of(float(evaluate(term, sizes))) if is_known else _FINITE
        if term.op is TermOp.STATE:  # The proof takes it to be finite.
            return _FINITE
        parts = [*map(visit, term.args)]
        match term.op:
            case TermOp.ADD:
                return _add(*parts)
            case TermOp.MULTIPLY if term.args[0] is term.args[1]:
                return _each(lambda x: _of(x * x), parts[0])
            case TermOp.MULTIPLY:
                return _multiply(*parts)
            case TermOp.NEGATIVE:
                return _each(lambda x: _of(-x), parts[0])
            case TermOp.POWER:
                return _each(lambda x: _power(x, float(term.number)), parts[0])
            case TermOp.EXP:
                return _each(lambda x: _of(math.exp(x)), parts[0])
            case TermOp.LOG:
                return _each(_log, parts[0])
            case TermOp.RANKING:
                return _FINITE | (parts[1] & UNDEFINED)
            case TermOp.ROUNDED:
                return parts[0]
            case TermOp.REAL_MAX:
                is_absolute = any(a.op is TermOp.NEGATIVE and a.args[0] in term.args for a in term.args)
                return reduce(_greater, parts) - ({-1, -math.inf} if is_absolute else set())
            case TermOp.SELECT:
                return parts[1] | parts[2] | (parts[0] & UNDEFINED)
            case op if op in _FOLDS and term.sort is Sort.REAL:
                combine, neutral = _FOLDS[op]
                folded = parts[1] | combine(parts[1], parts[1]) | (parts[0] & UNDEFINED)
                return folded if has_points(term) else folded | _of(neutral)
        taken = frozenset().union(*parts)
        is_proper = None not in taken if term.op is TermOp.COMPARE else taken <= _FINITE and term.op not in _PARTIAL
        return _FINITE if is_proper else _FINITE | UNDEFINED

    return visit(root)
