"""Conditions, in negation normal form: `not` stands only on an atom."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from formalera.domains.terms import polynomials
from formalera.domains.terms.core import Sort, Term, bind, node, ordered, rebuilds, unbind

TRUE, FALSE = node("true", Sort.BOOL), node("false", Sort.BOOL)


def truth(value: bool) -> Term:
    return TRUE if value else FALSE


@lru_cache(maxsize=1 << 14)
def nonnegative(term: Term) -> Term:
    """term >= 0 over the integers, with common factors divided out."""
    if term.op == "const":
        return truth(term.data >= 0)
    parts = polynomials.monomials(term)
    common = math.gcd(*(int(c) for m, c in parts.items() if m.op != "const"))
    if common > 1:
        term = polynomials.from_monomials({m: c // common for m, c in parts.items()})
    return node("nonnegative", Sort.BOOL, (term,))


def equal(a: Term, b: Term | int) -> Term:
    """a == b over the integers."""
    gap = a - b
    if gap.op == "const":
        return truth(gap.data == 0)
    parts = polynomials.monomials(gap)
    moving = [int(c) for m, c in parts.items() if m.op != "const"]
    common = math.gcd(*moving) * (1 if moving[0] > 0 else -1)
    if polynomials.constant_part(gap) % common:
        return FALSE
    return node("zero", Sort.BOOL, (polynomials.from_monomials({m: c // common for m, c in parts.items()}),))


@lru_cache(maxsize=1 << 14)
def negate(condition: Term) -> Term:
    match condition.op:
        case "true" | "false":
            return truth(condition is FALSE)
        case "nonnegative":
            return nonnegative(-1 - condition.args[0])
        case "not":
            return condition.args[0]
        case "and":
            return any_of(map(negate, condition.args))
        case "or":
            return all_of(map(negate, condition.args))
    return node("not", Sort.BOOL, (condition,))


def _connect(op: str, neutral: Term, absorbing: Term, conditions: Iterable[Term]) -> Term:
    parts: set[Term] = set()
    for condition in conditions:
        if condition is absorbing:
            return absorbing
        parts.update(condition.args if condition.op == op else (condition,))
    parts.discard(neutral)
    if len(parts) < 2:
        return parts.pop() if parts else neutral
    if any(negate(part) in parts for part in parts if not part.ops & {"and", "or"}):
        return absorbing
    return node(op, Sort.BOOL, ordered(parts))


def all_of(conditions: Iterable[Term]) -> Term:
    return _connect("and", TRUE, FALSE, conditions)


def any_of(conditions: Iterable[Term]) -> Term:
    return _connect("or", FALSE, TRUE, conditions)


def conjuncts(condition: Term) -> tuple[Term, ...]:
    return condition.args if condition.op == "and" else () if condition is TRUE else (condition,)


def disjuncts(condition: Term) -> tuple[Term, ...]:
    return condition.args if condition.op == "or" else () if condition is FALSE else (condition,)


def within_box(indices: Sequence[Term], sizes: Sequence[Term | int]) -> Term:
    """0 <= index < size in every dimension."""
    return all_of(c for i, n in zip(indices, sizes, strict=True) for c in (i >= 0, i < n))


def select(condition: Term, then: Term, otherwise: Term) -> Term:
    """A true choice: the arm that is not chosen has no effect, even if it is undefined."""
    if condition is TRUE or condition is FALSE:
        return then if condition is TRUE else otherwise
    # Equal arms hide the condition only if it cannot itself be undefined.
    if then is otherwise and not condition.ops & {"compare", "unknown"}:
        return then
    if then.sort is Sort.BOOL:
        return (condition & then) | (~condition & otherwise)
    sort = Sort.INT if then.sort is otherwise.sort is Sort.INT else Sort.REAL
    return node("select", sort, (condition, then, otherwise))


def exists(variables: Sequence[Term], where: Term) -> Term:
    """Whether some integer point satisfies `where`."""
    used = [v for v in variables if v in where.free]
    if not used:
        return where
    for part in conjuncts(where):
        if part.op == "exists" and not part.free.isdisjoint(used):
            more, inner, _ = unbind(part, where.free)
            return exists([*used, *more], all_of(other for other in conjuncts(where) if other is not part) & inner)
    inside = [part for part in conjuncts(where) if not part.free.isdisjoint(used)]
    outside = [part for part in conjuncts(where) if part.free.isdisjoint(used)]
    return all_of([*outside, bind("exists", Sort.BOOL, used, all_of(inside), TRUE)])


@rebuilds("exists")
def _rebuild_exists(old: Term, where: Term, body: Term) -> Term:
    return where if where in (TRUE, FALSE) else node("exists", Sort.BOOL, (where, body), old.data)


rebuilds("nonnegative")(lambda old, term: nonnegative(term))
rebuilds("zero")(lambda old, term: equal(term, 0))
rebuilds("not")(lambda old, condition: negate(condition))
rebuilds("and")(lambda old, *parts: all_of(parts))
rebuilds("or")(lambda old, *parts: any_of(parts))
rebuilds("select")(lambda old, *parts: select(*parts))
