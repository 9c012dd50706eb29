"""The one point of a store through distinct indices that writes a given element.

`out[slot[i], j]` writes (s, t) just where slot[i] == s and j == t. The first says that i is the place of s in `slot`.
What is left is an ordinary store at (i, j), however its tiles are ordered.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

from formalera.domains.polyhedra import Facts, solve
from formalera.domains.terms import Term, TermOp, all_of, equal, substitute, var, within_box
from formalera.domains.terms.core import moved, replace, subterms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import constant_part
from formalera.domains.theories.distinct import element_at, indices_of, is_distinct, is_unique
from formalera.engine.interpret.events import MemoryAccess

_VALUE = var("?slot")


def _without_data(condition: Term) -> list[Term]:
    """Some of what it implies: the parts that read no tensor, and a <= b for a <= x[i] and x[i] <= b."""
    parts = conjuncts(condition)
    bounds = [part.args[0] for part in parts if part.op is TermOp.NONNEGATIVE and TermOp.READ in part.ops]
    chained = (a + b >= 0 for a, b in combinations(bounds, 2))
    return [part for part in (*parts, *chained) if TermOp.READ not in part.ops]


def _is_of_tiles(condition: Term, variables: frozenset[Term]) -> bool:
    return TermOp.READ not in condition.ops and not condition.free.isdisjoint(variables)


def _is_ceiling(condition: Term) -> bool:
    """As `N <= 8192`. An order of tiles is right at any size, and such numbers only grow in its proof."""
    return condition.op is TermOp.NONNEGATIVE and len(condition.free) == 1 and constant_part(condition.args[0]) > 0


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
    names = {var(f"$place{d}"): index for d, index in enumerate(place)}
    indices, goals = zip(*zip(element.args[0].args, names, strict=True), *others, strict=True)
    solution = solve(facts, write.variables, rest, indices, goals)
    if solution.leftover:
        return None
    # Digit by digit, a mask is a plain condition on the element. The order of the tiles is then undone with no data
    # in sight, since each further unknown makes products far slower to reason about.
    placed = facts.assume(within_box([*names], element.args[3:]))
    masks = {part: placed.simplify(solution.apply(part)) for part in conjuncts(rest)}
    masks = {part: mask for part, mask in masks.items() if TermOp.MONOMIAL not in mask.ops}
    plain = all_of(masks.values())
    others_left = all_of(part for part in conjuncts(rest) if part not in masks or _is_of_tiles(part, variables))
    point = {v: solution.values[v] for v in write.variables}
    tiling = substitute(others_left & all_of(map(equal, indices, goals)), point)
    known = _without_data(placed.condition & plain)
    slim = Facts.of(all_of(part for part in known if part.free <= tiling.free and not _is_ceiling(part)))
    where = there & substitute(placed.gist(plain) & slim.gist(tiling), names)
    return where, substitute(moved(replace(write.value, {element: value}), solution.values), names)
