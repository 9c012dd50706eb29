"""Conditions, in negation normal form: `not` stands only on an atom."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from formalera.domains.terms import polynomials
from formalera.domains.terms.core import Term, bind, node, ordered, unbind
from formalera.domains.terms.ops import Sort, TermOp

TRUE, FALSE = node(TermOp.TRUE, Sort.BOOL), node(TermOp.FALSE, Sort.BOOL)
_CONNECTIVES = frozenset({TermOp.AND, TermOp.OR})


def truth(value: bool) -> Term:
    return TRUE if value else FALSE


@lru_cache(maxsize=1 << 14)
def nonnegative(term: Term) -> Term:
    """term >= 0 over the integers, with common factors divided out."""
    if term.op is TermOp.CONST:
        return truth(term.number >= 0)
    parts = polynomials.monomials(term)
    common = math.gcd(*(int(c) for m, c in parts.items() if m.op is not TermOp.CONST))
    if common > 1:
        term = polynomials.from_monomials({m: c // common for m, c in parts.items()})
    return node(TermOp.NONNEGATIVE, Sort.BOOL, (term,))


@lru_cache(maxsize=1 << 12, typed=True)
def equal(a: Term, b: Term | int) -> Term:
    """a == b over the integers."""
    gap = a - b
    if gap.op is TermOp.CONST:
        return truth(gap.number == 0)
    parts = polynomials.monomials(gap)
    moving = [int(c) for m, c in parts.items() if m.op is not TermOp.CONST]
    common = math.gcd(*moving) * (1 if moving[0] > 0 else -1)
    if polynomials.constant_part(gap) % common:
        return FALSE
    return node(TermOp.ZERO, Sort.BOOL, (polynomials.from_monomials({m: c // common for m, c in parts.items()}),))


@lru_cache(maxsize=1 << 14)
def negate(condition: Term) -> Term:
    match condition.op:
        case TermOp.TRUE | TermOp.FALSE:
            return truth(condition is FALSE)
        case TermOp.NONNEGATIVE:
            return nonnegative(-1 - condition.args[0])
        case TermOp.NOT:
            return condition.args[0]
        case TermOp.AND:
            return any_of(map(negate, condition.args))
        case TermOp.OR:
            return all_of(map(negate, condition.args))
    return node(TermOp.NOT, Sort.BOOL, (condition,))


def _connect(op: TermOp, neutral: Term, absorbing: Term, conditions: Iterable[Term]) -> Term:
    parts: set[Term] = set()
    for condition in conditions:
        if condition is absorbing:
            return absorbing
        if condition.op is op:
            parts.update(condition.args)
        elif condition is not neutral:
            parts.add(condition)
    if len(parts) < 2:
        return parts.pop() if parts else neutral
    return _connected(op, absorbing, frozenset(parts))


@lru_cache(maxsize=1 << 12)
def _connected(op: TermOp, absorbing: Term, parts: frozenset[Term]) -> Term:
    if any(negate(part) in parts for part in parts if _CONNECTIVES.isdisjoint(part.ops)):
        return absorbing
    return node(op, Sort.BOOL, ordered(parts))


def all_of(conditions: Iterable[Term]) -> Term:
    return _connect(TermOp.AND, TRUE, FALSE, conditions)


def any_of(conditions: Iterable[Term]) -> Term:
    return _connect(TermOp.OR, FALSE, TRUE, conditions)


def conjuncts(condition: Term) -> tuple[Term, ...]:
    return condition.args if condition.op is TermOp.AND else () if condition is TRUE else (condition,)


def disjuncts(condition: Term) -> tuple[Term, ...]:
    return condition.args if condition.op is TermOp.OR else () if condition is FALSE else (condition,)


def within_box(indices: Sequence[Term], sizes: Sequence[Term | int]) -> Term:
    """0 <= index < size in every dimension."""
    return all_of(c for i, n in zip(indices, sizes, strict=True) for c in (i >= 0, i < n))


def select(condition: Term, then: Term, otherwise: Term) -> Term:
    """A true choice: the arm that is not chosen has no effect, even if it is undefined."""
    if condition is TRUE or condition is FALSE:
        return then if condition is TRUE else otherwise
    # Equal arms hide the condition only if it cannot itself be undefined.
    if then is otherwise and not condition.ops & {TermOp.COMPARE, TermOp.UNKNOWN}:
        return then
    if then.sort is Sort.BOOL:
        return (condition & then) | (~condition & otherwise)
    sort = Sort.INT if then.sort is otherwise.sort is Sort.INT else Sort.REAL
    return node(TermOp.SELECT, sort, (condition, then, otherwise))


def exists(variables: Sequence[Term], where: Term) -> Term:
    """Whether some integer point satisfies `where`."""
    used = [v for v in variables if v in where.free]
    if not used:
        return where
    for part in conjuncts(where):
        if part.op is TermOp.EXISTS and not part.free.isdisjoint(used):
            more, inner, _ = unbind(part, where.free)
            return exists([*used, *more], all_of(other for other in conjuncts(where) if other is not part) & inner)
    inside = [part for part in conjuncts(where) if not part.free.isdisjoint(used)]
    outside = [part for part in conjuncts(where) if part.free.isdisjoint(used)]
    return all_of([*outside, bind(TermOp.EXISTS, Sort.BOOL, used, all_of(inside), TRUE)])
