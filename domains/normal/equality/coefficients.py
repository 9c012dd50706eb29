"""Compares two terms that are linear in a tensor by their coefficients.

f(v) = f(0) + sum(p; c[p] * v[p]), so it is enough to compare f(0), and c at one arbitrary place p. Each sum that ranges
over v then has a single term left. A recurrence is linear in its keys and values, so however it is cut into chunks, it
comes down to the weight with which token p reaches token t.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from itertools import count, islice, product
from typing import NamedTuple

from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts, solve
from formalera.domains.terms import (
    ONE,
    TRUE,
    ZERO,
    Sort,
    Term,
    TermOp,
    all_of,
    const,
    equal,
    reals,
    select,
    substitute,
    var,
)
from formalera.domains.terms.cases import is_integer_only, tensors_read
from formalera.domains.terms.core import is_size, subterms, unbind
from formalera.domains.terms.polynomials import factors, from_factors, monomials


class _Part(NamedTuple):
    """sum(variables: where; weight * read)"""

    read: Term
    weight: Term = ONE
    variables: tuple[Term, ...] = ()
    where: Term = TRUE


def _has(term: Term, name: str) -> bool:
    return name in tensors_read(term)


def _operands(term: Term, name: str) -> list[tuple[Term, Term]] | None:
    """(weight, operand) for each term of a linear combination, with weights that are free of the tensor."""
    match term.op:
        case TermOp.ADD | TermOp.ROUNDED | TermOp.GROUP:
            return [(ONE, arg) for arg in term.args]
        case TermOp.NEGATIVE:
            return [(-ONE, term.args[0])]
        case TermOp.POLYNOMIAL:
            return [(const(c), monomial) for monomial, c in monomials(term).items()]
        case TermOp.MULTIPLY:
            a, b = term.args
            return [(a, b)] if not _has(a, name) else [(b, a)] if not _has(b, name) else None
        case TermOp.MONOMIAL:
            own = [(atom, e) for atom, e in factors(term).items() if _has(atom, name)]
            is_linear = len(own) == 1 and own[0][1] == 1
            return [(from_factors({**factors(term), own[0][0]: 0}), own[0][0])] if is_linear else None
    return None


@lru_cache(maxsize=1 << 10)
def _at_zero(term: Term, name: str) -> Term | None:
    """Its value where the tensor is 0. None unless it is linear in that."""
    if not _has(term, name):
        return term
    if term.op is TermOp.READ:
        return None if any(_has(index, name) for index in term.args) else ZERO
    if term.sort is not Sort.REAL or (term.op in (TermOp.SELECT, TermOp.SUM_OVER) and _has(term.args[0], name)):
        return None
    if term.op is TermOp.SELECT:
        a, b = (_at_zero(arm, name) for arm in term.args[1:])
        return None if a is None or b is None else select(term.args[0], a, b)
    if term.op is TermOp.SUM_OVER:
        variables, where, body = unbind(term)
        each = _at_zero(body, name)
        return each if each is None or each is ZERO else reals.total(variables, where, each)
    total = ZERO
    for weight, operand in (operands := _operands(term, name)) or ():
        if (own := _at_zero(operand, name)) is None:
            return None
        total = total if own is ZERO else reals.add(total, reals.multiply(weight, own))
    return total if operands else None


def _parts(term: Term, name: str, taken: frozenset[Term]) -> Iterator[_Part]:
    """Of a term that is linear in the tensor. `taken` has each variable in scope."""
    if not _has(term, name):
        return
    if term.op is TermOp.READ:
        yield _Part(term)
    elif term.op is TermOp.SELECT:
        for test, arm in zip((term.args[0], ~term.args[0]), term.args[1:], strict=True):
            yield from (_within(test, part) for part in _parts(arm, name, taken))
    elif term.op is TermOp.SUM_OVER:
        variables, where, body = unbind(term, taken)
        for part in _parts(body, name, taken.union(variables)):
            yield _within(where, part)._replace(variables=variables + part.variables)
    else:
        for weight, operand in _operands(term, name) or ():
            yield from (p._replace(weight=reals.multiply(weight, p.weight)) for p in _parts(operand, name, taken))


def _within(test: Term, part: _Part) -> _Part:
    return part._replace(where=part.where & test)


def _coefficient(facts: Facts, parts: Sequence[_Part], place: Sequence[Term]) -> Term:
    def at_place(part: _Part) -> Term:
        found = solve(facts, part.variables, part.where, part.read.args, place)
        values = {v: found.values[v] for v in part.variables if v not in found.leftover}
        where = facts.simplify(found.where)
        weight = facts.assume(where).simplify(substitute(part.weight, values))
        return reals.total(found.leftover, where, weight) if found.leftover else select(where, weight, ZERO)

    return reduce(reals.add, map(at_place, parts), ZERO)


def _places(name: str, parts: Sequence[_Part], taken: frozenset[Term]) -> Iterator[tuple[tuple[Term, ...], Term]]:
    """Places that cover every read, each with what tells it from the others. An index that no sum moves is one."""

    def along(dim: int) -> Iterator[tuple[Term, Term]]:
        indices = [(part.read.args[dim], part.read.args[dim].free.isdisjoint(part.variables)) for part in parts]
        fixed = dict.fromkeys(index for index, is_fixed in indices if is_fixed)
        yield from ((index, TRUE) for index in fixed)
        if not all(is_fixed for _, is_fixed in indices):
            other = next(v for n in count() if (v := var(f"%{name}.{dim}.{n}")) not in taken)
            yield other, all_of(~equal(other, index) for index in fixed)

    for choice in product(*map(along, range(len(parts[0].read.args)))):
        yield tuple(index for index, _ in choice), all_of(condition for _, condition in choice)


def by_coefficients(facts: Facts, a: Term, b: Term) -> Iterator[tuple[Facts, Term, Term]]:
    """Pairs whose equality, wherever their facts hold, gives a = b. For magnitudes, a <= b follows alike."""
    summed = {
        read.name
        for term in (a, b)
        for total in subterms(term, TermOp.SUM_OVER)
        for read in subterms(total, TermOp.READ)
        if read.sort is Sort.REAL and read.args
    }
    for name in sorted(summed):
        if (first := _at_zero(a, name)) is None or (second := _at_zero(b, name)) is None:
            continue
        taken = facts.free | a.free | b.free
        ours, theirs = ([*islice(_parts(term, name, taken), LIMITS.linear_parts + 1)] for term in (a, b))
        parts = ours + theirs
        if 0 < len(parts) <= LIMITS.linear_parts and all(is_integer_only(part.where) for part in parts):
            for place, apart in _places(name, parts, taken):
                there = facts.assume(apart)
                pair = (_coefficient(there, own, place) for own in (ours, theirs))
                yield from by_coefficients(there, *pair)
            yield from by_coefficients(facts, first, second) if first is not second else ()
            return
    yield facts, a, b


def has_long_weights(term: Term) -> bool:
    """Whether it has a product over a set that moves, as a recurrence has once it is solved."""
    products = subterms(term, TermOp.PRODUCT_OVER)
    return any(not is_size(v) for product in products for v in product.args[0].free & product.free)
