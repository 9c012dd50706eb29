"""Forms of a term that keep floats in range. Each equals the plain one over the reals."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

from formalera.domains.terms import reals
from formalera.domains.terms.core import Term, rebind, rebuild, rewritten, subterms, unbind
from formalera.domains.terms.logic import select
from formalera.domains.terms.ops import Sort, TermOp
from formalera.domains.terms.polynomials import ONE, ZERO


def log_add_exp(a: Term, b: Term) -> Term:
    """log(exp(a) + exp(b)), where one of them is finite."""
    tail = reals.exp(reals.negative(reals.absolute(reals.subtract(a, b))))
    return reals.add(reals.maximum(a, b), reals.library("log1p", tail))


def unless_infinite(top: Term, value: Term) -> Term:
    """`value` subtracts the maximum `top`, and so is NaN where that is infinite. The result is `top` there."""
    return select(_is_infinite(top), top, value)


def _is_infinite(value: Term) -> Term:
    return reals.compare("==", reals.absolute(value), reals.INFINITY)


def without_idle_guard(term: Term, infinite: frozenset[str] = frozenset()) -> Term:
    """Undoes an `unless_infinite` whose maximum is finite, given the inputs that may be `infinite`."""
    if term.op is not TermOp.SELECT or term.args[0] is not _is_infinite(top := term.args[1]):
        return term
    is_finite = top.ops.isdisjoint((TermOp.INFINITY, TermOp.LOG)) and infinite.isdisjoint(_inputs(top))
    return term.args[2] if is_finite else term


def stabilised(term: Term) -> Term:
    """Subtracts the greatest exponent wherever a sum of exponentials divides an exponential, or has its log taken."""
    if TermOp.EXP not in term.ops:
        return term
    return rewritten(rewritten(term, TermOp.MULTIPLY, _quotient), TermOp.LOG, _logarithm)


def _inputs(term: Term) -> frozenset[str]:
    return frozenset(read.name for read in subterms(term, TermOp.READ) if read.sort is Sort.REAL)


def _parts(term: Term, op: TermOp) -> Iterator[Term]:
    if term.op is not op:
        yield term
    for arg in term.args if term.op is op else ():
        yield from _parts(arg, op)


def _is_constant(term: Term) -> bool:
    return term.ops.isdisjoint((TermOp.READ, TermOp.PREVIOUS))


def _is_shifted(exponent: Term) -> bool:
    subtracted = (part.args[0] for part in _parts(exponent, TermOp.ADD) if part.op is TermOp.NEGATIVE)
    return any(part.op in (TermOp.MAX_OVER, TermOp.REAL_MAX) for part in subtracted)


def _greatest_exponent(total: Term) -> Term | None:
    """Of a sum of exponentials and constants, which count as exp(0). None if it is another term, or is shifted."""
    if _is_constant(total):
        return reals.MINUS_INFINITY if total is ZERO else ZERO
    match total.op, total.args:
        case TermOp.EXP, (exponent,):
            return None if _is_shifted(exponent) else exponent
        case TermOp.ADD, (a, b):
            p, q = _greatest_exponent(a), _greatest_exponent(b)
            return None if p is None or q is None else reals.maximum(p, q)
        case TermOp.SELECT, (condition, a, b):
            p, q = _greatest_exponent(a), _greatest_exponent(b)
            return None if p is None or q is None else select(condition, p, q)
        case TermOp.MULTIPLY, (a, b) if _is_constant(a) or _is_constant(b):
            return _greatest_exponent(b if _is_constant(a) else a)
        case TermOp.SUM_OVER, _:
            variables, where, body = unbind(total)
            top = _greatest_exponent(body)
            return None if top is None else reals.max_over(variables, where, top)
    return None


def _lowered(term: Term, top: Term, fits: Callable[[Term], bool] = lambda _: True) -> Term:
    """term * exp(-top), with `top` subtracted inside each exponential that `fits`."""

    @cache
    def takes(t: Term) -> bool:
        if t.op is TermOp.EXP:
            return not _is_constant(t) and fits(t.args[0])
        below = t.args[1:] if t.op in (TermOp.SELECT, TermOp.SUM_OVER) else t.args
        return t.op in _LINEAR and any(map(takes, below))

    def visit(t: Term) -> Term:
        if not takes(t):
            return t if t is ZERO else reals.multiply(t, reals.exp(reals.negative(top)))
        match t.op, t.args:
            case TermOp.EXP, (exponent,):
                return reals.exp(reals.subtract(exponent, top))
            case TermOp.MULTIPLY, (a, b):
                return reals.multiply(visit(a), b) if takes(a) else reals.multiply(a, visit(b))
            case TermOp.SELECT, (condition, a, b):
                return select(condition, visit(a), visit(b))
            case TermOp.SUM_OVER, _:
                variables, where, body = unbind(t, top.free)
                return rebind(t, variables, where, visit(body))
        return rebuild(t, [*map(visit, t.args)])

    return visit(term) if takes(term) else term


_LINEAR = frozenset({TermOp.ADD, TermOp.NEGATIVE, TermOp.MULTIPLY, TermOp.SELECT, TermOp.SUM_OVER})


def _quotient(product: Term) -> Term:
    for numerator, rest in (product.args, product.args[::-1]):
        for factor in _parts(rest, TermOp.MULTIPLY):
            is_divisor = factor.op is TermOp.POWER and factor.number == -1 and factor.args[0].op is not TermOp.EXP
            top = _greatest_exponent(factor.args[0]) if is_divisor else None
            if top is None or _is_constant(top):
                continue
            # Of several exponentials, the divisor's own reads the same inputs.
            shifted = _lowered(numerator, top, lambda exponent, top=top: _inputs(exponent) <= _inputs(top))  # type: ignore[misc]
            if shifted is not numerator:
                return reals.multiply(shifted, _swapped(rest, factor, reals.power(_lowered(factor.args[0], top), -1)))
    return product


def _swapped(product: Term, old: Term, new: Term) -> Term:
    """With `new` for one occurrence of the factor `old`."""
    if product is old:
        return new
    a, b = product.args if old in _parts(product.args[0], TermOp.MULTIPLY) else product.args[::-1]
    return reals.multiply(_swapped(a, old, new), b)


def _logarithm(log: Term) -> Term:
    (total,) = log.args
    if total.op is TermOp.ADD and all(part is ONE or part.op is TermOp.EXP for part in total.args):
        a, b = (ZERO if part is ONE else part.args[0] for part in total.args)
        if ONE in total.args and _is_shifted(reals.add(a, b)):
            return reals.library("log1p", reals.exp(reals.add(a, b)))
        if not (_is_shifted(a) or _is_shifted(b)):
            return without_idle_guard(unless_infinite(reals.maximum(a, b), log_add_exp(a, b)))
    top = _greatest_exponent(total)
    if top is None or _is_constant(top):
        return log
    return without_idle_guard(unless_infinite(top, reals.add(reals.log(_lowered(total, top)), top)))
