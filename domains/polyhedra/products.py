"""Sizes that a query only uses as one product, such as a tensor's `numel()`, are one unknown to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from math import inf

from formalera.domains.polyhedra.box import Box
from formalera.domains.terms import ONE, Term, TermOp, all_of, substitute, var
from formalera.domains.terms.core import is_size, ordered, subterms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.ops import Number
from formalera.domains.terms.polynomials import factors, from_factors

_BOUND = frozenset({TermOp.NONNEGATIVE, TermOp.POLYNOMIAL, TermOp.VAR, TermOp.CONST})
_FEW = 2  # Scaling is quick with so many factors.


def _is_bound(condition: Term) -> bool:
    return len(condition.free) == 1 and condition.ops <= _BOUND


@lru_cache(maxsize=1 << 12)
def _uses(condition: Term) -> frozenset[tuple[Term, Term, Number]]:
    """Each size, with a product that it is a factor of and its exponent there. Any other use has the size itself."""
    return frozenset(
        (arg, term, factors(term)[arg]) if term.op is TermOp.MONOMIAL else (arg, arg, 1)
        for term in subterms(condition)
        for arg in term.args
        if arg.op is TermOp.VAR and is_size(arg)
    )


def _inseparable(conditions: Iterable[Term]) -> list[list[Term]]:
    uses, groups = defaultdict[Term, set[tuple[Term, Number]]](set), defaultdict[frozenset[object], list[Term]](list)
    for size, product, exponent in (use for condition in conditions for use in _uses(condition)):
        uses[size].add((product, exponent))
    for size in ordered(uses):
        groups[frozenset(uses[size])].append(size)
    return [group for group in groups.values() if len(group) > _FEW]


def with_products_named(conditions: frozenset[Term], claim: Term) -> tuple[frozenset[Term], Term] | None:
    """Weaker facts and the claim, with a variable for each such product. None if there is none."""
    if not any(TermOp.MONOMIAL in part.ops for part in (claim, *conditions)):
        return None
    bounds = [*filter(_is_bound, conditions)]
    if not (groups := _inseparable([claim, *conditions.difference(bounds)])):
        return None
    box, names, facts = Box({}).narrowed(bounds), dict[Term, Term](), list[Term]()
    for first, *others in groups:
        product, span = var(f"{first.name}..."), box.bounds(from_factors(dict.fromkeys((first, *others), 1)))
        names |= {first: product, **dict.fromkeys(others, ONE)}
        facts += [product >= int(span.lo)] if span.lo > -inf else []
        facts += [product <= int(span.hi)] if span.hi < inf else []
    kept = (part for part in conditions if not (_is_bound(part) and part.free <= names.keys()))
    return frozenset(conjuncts(all_of([*facts, substitute(all_of(kept), names)]))), substitute(claim, names)
