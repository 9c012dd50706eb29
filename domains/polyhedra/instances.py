"""What holds at no element of a tensor does not hold at those that a query names.

isl cannot negate `exists(j: mask[j] >= 1)`, since `mask` is no affine function. So points are picked by their reads.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import ZERO, Term, TermOp, all_of, equal, substitute
from formalera.domains.terms.cases import has_bound_variable
from formalera.domains.terms.core import ordered, replace, subterms, unbind
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import monomials, separate
from formalera.domains.theories.offsets import in_its_segment


def denies_an_element(part: Term) -> bool:
    is_denial = part.op is TermOp.NOT and part.args[0].op is TermOp.EXISTS
    return is_denial and any(map(has_bound_variable, subterms(part, TermOp.READ)))


def instantiated(condition: Term) -> Term | None:
    """A condition that has a point if this one has, with instances in place of its denials. None if there are none."""
    taken, kept = condition.free, list[Term]()
    for part in (part for part in conjuncts(condition) if not denies_an_element(part)):
        variables, where, _ = unbind(part, taken) if part.op is TermOp.EXISTS else ((), part, part)
        taken, kept = taken.union(variables), [*kept, where]
    ends = (in_its_segment(t) for t in subterms(all_of(kept), TermOp.SEGMENT) if not has_bound_variable(t))
    named = [read for read in subterms(all_of([*kept, *ends]), TermOp.READ) if not has_bound_variable(read)]
    denied = (part.args[0] for part in conjuncts(condition) if denies_an_element(part))
    found = (~p for somewhere in denied for p in _apt([*_points(*unbind(somewhere, taken)[:2], named)], named))
    instances = list(islice(found, LIMITS.denied_instances))
    return all_of(kept + instances) if instances else None


def _apt(points: Sequence[Term], named: Sequence[Term]) -> Iterable[Term]:
    """Those that read only named elements, if any do. The others would bring in neighbours, each with its cases."""
    return dict.fromkeys([p for p in points if {*subterms(p, TermOp.READ)} <= {*named}] or points)


def without_denials(condition: Term) -> Term:
    """For a search, which chooses only the elements that are named. The others are left to the draw of the inputs."""
    found = instantiated(condition)
    return all_of(part for part in conjuncts(condition) if not denies_an_element(part)) if found is None else found


def _points(variables: Sequence[Term], where: Term, named: Sequence[Term]) -> Iterator[Term]:
    """`where` at a point at which it reads each of the named elements."""
    for read in subterms(where, TermOp.READ):
        if not (has_bound_variable(read) or read.free.isdisjoint(variables)):
            for other in (other for other in named if other.name == read.name):
                same = all_of(map(equal, read.args, other.args))
                yield substitute(replace(where, {read: other}) & same, point_reading(variables, read, other))


def point_reading(variables: Sequence[Term], read: Term, other: Term) -> dict[Term, Term]:
    """A guess at where `read` is `other`, which takes each index as digits in a mixed radix."""
    point = dict.fromkeys(variables, ZERO)
    for index, wanted in zip(read.args, other.args, strict=True):
        moving, fixed = separate(index, frozenset(variables))
        weights, rest = monomials(moving), wanted - fixed
        for variable in sorted(ordered(point.keys() & weights.keys()), key=lambda v: -abs(int(weights[v]))):
            weight = int(weights[variable])
            point[variable] = rest // abs(weight) * (1 if weight > 0 else -1)
            rest %= abs(weight)
    return point
