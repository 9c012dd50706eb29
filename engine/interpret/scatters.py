"""The one point of a store through distinct indices that writes a given element.

`out[slot[i], j]` writes (s, t) just where slot[i] == s and j == t. The first says that i is the place of s in `slot`.
What is left is an ordinary store at (i, j), however its tiles are ordered.
"""

from __future__ import annotations

from collections.abc import Sequence

from formalera.domains.polyhedra import Facts, solve
from formalera.domains.terms import Term, TermOp, all_of, equal, substitute, var, within_box
from formalera.domains.terms.core import moved, replace, subterms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.theories.distinct import element_at, indices_of, is_distinct, is_unique
from formalera.engine.interpret.events import MemoryAccess

_VALUE = var("?slot")


def only_writer(facts: Facts, write: MemoryAccess, targets: Sequence[Term]) -> tuple[Term, Term] | None:
    """Whether the element is written, and with what. None if no one tensor of indices tells its writer."""
    elements = [t for t in subterms(write.offset, TermOp.BOUNDED) if is_distinct(t)]
    if len(elements) != 1 or elements[0].data.in_rows:
        return None
    (element,), variables = elements, frozenset(write.variables)
    pairs = [(replace(c, {element: _VALUE}), t) for c, t in zip(write.coordinates, targets, strict=True)]
    own, others = ([pair for pair in pairs if (_VALUE in pair[0].free) is has] for has in (True, False))
    if not own or not all(index.free.isdisjoint(variables) for index, _ in own):
        return None
    in_range = (element.args[1] <= _VALUE) & (element.args[2] >= _VALUE)
    slot = solve(facts, [_VALUE], in_range, *zip(*own, strict=True))
    if slot.leftover or not facts.assume(write.where).proves(is_unique(element)):
        return None
    value = facts.simplify(slot.apply(_VALUE))
    place, rest = indices_of(element, value), replace(write.where, {element: value})
    there = facts.gist(slot.where) & within_box(place, element.args[3:]) & equal(element_at(element, place), value)
    indices, goals = zip(*zip(element.args[0].args, place, strict=True), *others, strict=True)
    solution = solve(facts, write.variables, rest, indices, goals)
    if solution.leftover:
        return None
    # Digit by digit, the mask is a plain condition on the element. It helps to show that the point writes there.
    point = {v: solution.values[v] for v in write.variables}
    masks = [facts.assume(there).simplify(solution.apply(part)) for part in conjuncts(rest)]
    plain = all_of(mask for mask in masks if TermOp.MONOMIAL not in mask.ops)
    exact = substitute(rest & all_of(map(equal, indices, goals)), point)
    where = there & plain & facts.assume(there & plain).gist(exact)
    return where, moved(replace(write.value, {element: value}), solution.values)
