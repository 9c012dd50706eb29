"""Solves `slot[t] == i` for t, where the elements of `slot` are distinct."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap

from formalera.domains.polyhedra.facts import Facts
from formalera.domains.polyhedra.solve import solve
from formalera.domains.terms import Term, TermOp, all_of, equal, var
from formalera.domains.terms.cases import has_bound_variable
from formalera.domains.terms.core import replace, subterms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.theories.distinct import element_at, indices_of, is_distinct, is_unique

_VALUE = var("?element")


def _value_of(inside: Facts, element: Term, variables: Sequence[Term], where: Term) -> Term | None:
    """What the equations of `where` make the element, whatever the variables are."""
    gaps = (inside.simplify(part.args[0]) for part in conjuncts(where) if part.op is TermOp.ZERO)
    equations = all_of(equal(replace(gap, {inside.simplify(element): _VALUE}), 0) for gap in gaps)
    if _VALUE not in equations.free:
        return None
    ranged = inside.assume((element.args[1] <= _VALUE) & (element.args[2] >= _VALUE))
    value = solve(ranged, [_VALUE, *variables], equations, [], []).values.get(_VALUE)
    return value if value is not None and value.free.isdisjoint([_VALUE, *variables]) else None


def without_located(
    facts: Facts, variables: Sequence[Term], where: Term, body: Term
) -> tuple[tuple[Term, ...], Term, Term]:
    """The same points and their values, without the variables that the value of a distinct element determines."""
    for element in subterms(where, TermOp.BOUNDED):
        if not is_distinct(element) or has_bound_variable(element) or element.args[0].free.isdisjoint(variables):
            continue
        inside, own = facts.assume(where), element.args[0].args
        value = _value_of(inside, element, variables, where)
        if value is None or not inside.proves(equal(element, value) & is_unique(element)):
            continue
        found = indices_of(element, value)
        pairs = [(i, target) for i, target in zip(own, found, strict=True) if i is not target]
        if not all(target.free.isdisjoint(variables) for _, target in pairs):  # The row is not known yet.
            continue
        rest = replace(where, {element: value})
        solution = solve(facts, variables, rest, [i for i, _ in pairs], [target for _, target in pairs])
        is_there, body_there = equal(element_at(element, found), value), replace(body, {element: value})
        if len(solution.leftover) < len(variables):
            return without_located(facts, solution.leftover, solution.where & is_there, solution.apply(body_there))
        if any(is_distinct(i) for i, _ in pairs):  # As in a[b[t]]. Where `a` has the value is a value of `b`.
            inner = without_located(facts, variables, rest & is_there & all_of(starmap(equal, pairs)), body_there)
            if len(inner[0]) < len(variables):
                return inner
    return tuple(variables), where, body
