"""The functions, choices and reductions of the spec language."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, const, integers, logic, reals, select, substitute
from formalera.domains.terms.core import fresh, ordered
from formalera.domains.terms.polynomials import multiply_out
from formalera.specs.notation.errors import SpecError
from formalera.specs.notation.expressions import (
    ATOM,
    Expr,
    Index,
    Operand,
    combine,
    condition,
    distinct_indices,
    integer,
    number,
)


def _function(name: str, build: Callable[[Term], Term]) -> Callable[[Operand], Expr]:
    def apply(value: Operand) -> Expr:
        argument = number(value)
        return combine(build(argument.term), f"{name}({argument})", ATOM, argument)

    apply.__name__ = apply.__qualname__ = name  # For Python's own complaints about a call.
    return apply


PI = Expr(reals.PI, "pi")
exp, log, sqrt, rsqrt, erf, tanh, sin, cos = (
    _function(name, partial(reals.library, name))
    for name in ("exp", "log", "sqrt", "rsqrt", "erf", "tanh", "sin", "cos")
)
sigmoid = _function("sigmoid", lambda a: reals.power(reals.add(const(1), reals.exp(reals.negative(a))), -1))


def maximum(left: Operand, right: Operand) -> Expr:
    a, b = number(left), number(right)
    build = integers.maximum if a.term.sort is b.term.sort is Sort.INT else reals.maximum
    return combine(build(a.term, b.term), f"max({a}, {b})", ATOM, a, b)


def minimum(left: Operand, right: Operand) -> Expr:
    a, b = number(left), number(right)
    build = integers.minimum if a.term.sort is b.term.sort is Sort.INT else reals.minimum
    return combine(build(a.term, b.term), f"min({a}, {b})", ATOM, a, b)


def _guarded(value: Expr, guard: Term) -> Expr:
    """`value`, evaluated only where `guard` holds. A guard on the data keeps no read in range."""
    known = logic.all_of(part for part in logic.conjuncts(guard) if TermOp.READ not in part.ops)
    reads = tuple(replace(read, outside=read.outside & known) for read in value.reads)
    return Expr(value.term, value.text, value.binding, value.symbols, reads)


def where(test: Expr, then: Operand, otherwise: Operand) -> Expr:
    """A true choice: the arm that is not chosen may be undefined, or read out of range."""
    guard = condition(test).term
    a, b = _guarded(number(then), guard), _guarded(number(otherwise), ~guard)
    return combine(select(guard, a.term, b.term), f"where({test}, {a}, {b})", ATOM, test, a, b)


def _reduce(
    name: str, build: Callable[[list[Term], Term, Term], Term], over: object, value: Operand, only: Expr | None
) -> Expr:
    indices, body = distinct_indices(over), number(value)
    filters = () if only is None else (condition(only),)
    inside = logic.all_of([*(i.bounds for i in indices), *(f.term for f in filters)])
    in_range = logic.all_of(i.bounds for i in indices)
    ranges = ", ".join([*(f"{i} < {i.extent}" for i in indices), *map(str, filters)])
    whole = combine(
        build([i.term for i in indices], inside, body.term),
        f"{name}({ranges}: {body})",
        ATOM,
        *indices,
        *(_guarded(f, in_range) for f in filters),
        _guarded(body, inside),
    )
    # The same name may be free further out, where it is another variable.
    bound = {i.term for i in indices}
    reads = tuple(replace(read, outside=_hide(read.outside, bound)) for read in whole.reads)
    return replace(whole, symbols=tuple(s for s in whole.symbols if s.term not in bound), reads=reads)


def _hide(term: Term, variables: set[Term]) -> Term:
    return substitute(term, dict(zip(ordered(variables), fresh(len(variables), term.free), strict=True)))


def total(over: Index | tuple[Index, ...], value: Operand, *, only: Expr | None = None) -> Expr:
    """The sum over the indices' ranges, or over the part of them where `only` holds."""
    return _reduce("sum", reals.total, over, value, only)


def greatest(over: Index | tuple[Index, ...], value: Operand, *, only: Expr | None = None) -> Expr:
    """The maximum, which is -inf where `only` leaves nothing."""
    return _reduce("max", reals.max_over, over, value, only)


def mean(over: Index | tuple[Index, ...], value: Operand) -> Expr:
    summed = _reduce("mean", reals.total, over, value, None)
    count = multiply_out(i.extent.term for i in distinct_indices(over))
    return replace(summed, term=reals.divide(summed.term, count))


def ranked(over: Index, value: Operand, place: Expr | int) -> Expr:
    """The index at which `value` is greatest (`place` 0), next greatest (1), and so on. A tie goes to the lower index.

    It is 0 for a place that no index has.
    """
    (index,), body, wanted = distinct_indices((over,)), number(value), integer(place)
    if index.term in wanted.term.free:
        raise SpecError(f"the place `{wanted}` depends on {index}, which is being ranked")

    def position(variables: list[Term], inside: Term, own: Term) -> Term:
        (rival,) = fresh(1, inside.free | own.free | wanted.term.free)
        competes, theirs = (substitute(part, {index.term: rival}) for part in (inside, own))
        is_ahead = reals.compare("<", own, theirs) | (reals.compare("==", own, theirs) & (rival < index.term))
        ahead = reals.total([rival], competes, select(is_ahead, ONE, ZERO), Sort.INT)
        found = reals.max_over(variables, inside, select(logic.equal(ahead, wanted.term), index.term, ZERO), Sort.INT)
        return integers.within(found, 0, index.extent.term - 1)

    whole = _reduce("ranked", position, index, body, None)
    return combine(whole.term, f"{whole}[{wanted}]", ATOM, whole, wanted)
