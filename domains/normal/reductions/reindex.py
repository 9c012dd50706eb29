"""Re-indexes a reduction by what its body reads.

A sum over (block, lane) of f(x[32*block + lane]) becomes a sum over j of f(x[j]). After that, two
reductions are equal if their bodies are the same term and isl finds their sets equal.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts, by_digits, solve
from formalera.domains.polyhedra.floors import in_floors
from formalera.domains.polyhedra.inverses import without_located
from formalera.domains.terms import ONE, TRUE, ZERO, Term, TermOp, all_of, any_of, equal, substitute
from formalera.domains.terms.cases import has_bound_variable
from formalera.domains.terms.core import fresh, is_size, subterms
from formalera.domains.terms.logic import conjuncts, exists
from formalera.domains.terms.polynomials import constant_part, divide, monomials, separate
from formalera.domains.theories.offsets import segments


class Reduction(NamedTuple):
    variables: tuple[Term, ...]
    where: Term
    body: Term

    @property
    def free(self) -> frozenset[Term]:
        return self.where.free | self.body.free | set(self.variables)

    def at(self, values: Mapping[Term, Term]) -> Reduction:
        """With some of its variables replaced by their values."""
        rest = tuple(v for v in self.variables if v not in values)
        return Reduction(rest, substitute(self.where, values), substitute(self.body, values))


def without_pinned(reduction: Reduction) -> Reduction:
    """Substitutes each variable that an equation of the set determines."""
    parts = conjuncts(reduction.where)
    for part in parts:
        is_equation = part.op is TermOp.ZERO or (part.op is TermOp.NONNEGATIVE and (part.args[0] <= 0) in parts)
        for variable in reduction.variables if is_equation else ():
            c = monomials(part.args[0]).get(variable)
            if c in (1, -1) and variable not in (value := variable - part.args[0] * c).free:
                return without_pinned(reduction.at({variable: value}))
    return reduction


def without_segments(facts: Facts, r: Reduction) -> Reduction:
    """Substitutes each variable that numbers the segment of an outer index, or that a distinct element determines."""
    if TermOp.BOUNDED not in r.where.ops:
        return r
    outer = sorted((v for v in r.where.free - set(r.variables) if not is_size(v)), key=lambda v: v.data)
    return Reduction(
        *without_located(facts, *r.at(segments(facts.assume(r.where).proves, r.variables, r.where, outer)))
    )


def _origins(body: Term, moving: frozenset[Term]) -> list[Term]:
    """Where the windows of inner reductions start: i, for the maximum of x[2*i + k] over k."""
    users = subterms(body, TermOp.READ, TermOp.NONNEGATIVE) if body.height else ()
    ranked: dict[Term, list[str]] = {}
    for form in (form for user in users for form in user.args if form.free & moving and has_bound_variable(form)):
        part, rest = separate(form, moving)
        if not has_bound_variable(part) and TermOp.READ not in part.ops:
            weights = [*map(int, monomials(part).values())]
            origin = (part if weights[0] > 0 else -part) // math.gcd(*weights)
            ranked.setdefault(origin, sorted(v.name for v in rest.free if has_bound_variable(v)))
    return sorted(ranked, key=ranked.__getitem__)


def _indices(reduction: Reduction) -> list[Term]:
    """The moving indices of the reads, in an order that does not depend on the tiling."""
    moving = frozenset(reduction.variables)
    ranked = [
        ((read.data, dim, constant_part(index), separate(index, moving)[1].key), index)
        for read in subterms(reduction.body, TermOp.READ)
        for dim, index in enumerate(read.args)
        if index.free & moving and not has_bound_variable(index)
        if not any(inner.free & moving for inner in subterms(index, TermOp.READ))
    ]
    indices = [index for _, index in sorted(ranked, key=lambda pair: pair[0])] or _origins(reduction.body, moving)
    if not indices:  # A count, or a sum of positions: the set says how the variables are fused.
        forms = (separate(c.args[0], moving)[0] for c in conjuncts(reduction.where) if c.op is TermOp.NONNEGATIVE)
        fused = (f for f in forms if f.op is TermOp.POLYNOMIAL and len(f.free & moving) > 1)
        indices = [f if f.data[0] > 0 else f * -1 for f in fused]
    return list({in_floors(separate(index, moving)[0]): index for index in reversed(indices)}.values())[::-1]


def _unrotated(index: Term, indices: Sequence[Term], moving: frozenset[Term]) -> Term:
    """(j + k) % N alone does not say which j it came from, so j stands for it."""
    if index.op is not TermOp.MOD or index.args[1].op is TermOp.CONST:
        return index
    position, shift = separate(index.args[0], moving)
    others = (other for other in indices if other is not index)
    return position if shift is not ZERO and all(other.free.isdisjoint(position.free) for other in others) else index


def _evident_range(facts: Facts, index: Term, target: Term, moving: frozenset[Term]) -> Term:
    """Implied bounds on a new variable, which let its `//` and `%` simplify."""
    if index.op is TermOp.MOD and moving.isdisjoint(index.args[1].free) and facts.proves(index.args[1] > 0):
        return (target >= 0) & (target < index.args[1])
    return target >= 0 if facts.proves(index >= 0) else TRUE


def _without_quotient(facts: Facts, r: Reduction, block: Term) -> Reduction:
    """c * block <= t < c * block + c determines the block: it is t // c."""
    inner = facts.assume(r.where)
    for part in conjuncts(r.where):
        slope, t = divide(part.args[0], block) if part.op is TermOp.NONNEGATIVE else (ZERO, block)
        is_start = block not in slope.free | t.free and not t.free.isdisjoint(r.body.free.intersection(r.variables))
        if is_start and facts.proves(slope < 0) and inner.proves(part.args[0] < -slope):
            variables, where, body = r.at({block: t // -slope})
            return Reduction(variables, facts.simplify(where & (t >= 0 if inner.proves(t >= 0) else TRUE)), body)
    return r


def by_reads(facts: Facts, reduction: Reduction) -> tuple[Reduction, tuple[Term, ...]]:
    """An equal reduction over as few read indices as its body needs; and its other, idle variables."""
    indices, moving = _indices(reduction), frozenset(reduction.variables)
    indices = [_unrotated(index, indices, moving) for index in indices]
    inner = facts.assume(reduction.where)
    for count in range(1, len(indices) + 1):
        targets = fresh(count, facts.free | reduction.free)
        solution = solve(facts, reduction.variables, reduction.where, indices[:count], targets)
        ranges = (_evident_range(inner, i, t, moving) for i, t in zip(indices, targets, strict=False))
        where = by_digits(facts, facts.simplify(solution.where & all_of(ranges)))
        body = facts.assume(where).simplify(solution.apply(reduction.body))
        if body.free.isdisjoint(solution.leftover):
            reduction = Reduction((*targets, *solution.leftover), where, body)
            break
    for idle in [v for v in reduction.variables if v not in reduction.body.free]:
        reduction = _without_quotient(facts, reduction, idle)
    used = tuple(v for v in reduction.variables if v in reduction.body.free)
    return Reduction(used, reduction.where, reduction.body), tuple(v for v in reduction.variables if v not in used)


def short_range(facts: Facts, r: Reduction) -> tuple[Term, list[Term]] | None:
    """A variable that takes only a few values, as the taps of a filter do, and values that include those."""
    bounds = [part.args[0] for part in conjuncts(r.where) if part.op is TermOp.NONNEGATIVE]
    for variable in r.variables:
        for lower, upper in product(*([b for b in bounds if monomials(b).get(variable) == c] for c in (1, -1))):
            least, slack = variable - lower, lower + upper
            limit = LIMITS.short_reduction if all(map(is_size, slack.free)) else LIMITS.short_prefix
            if (least.free | slack.free).isdisjoint(r.variables) and (greatest := facts.box.bounds(slack).hi) < limit:
                return variable, [least + n for n in range(int(max(greatest, -1)) + 1)]
    return None


def interval_length(variable: Term, parts: Sequence[Term]) -> Term | None:
    """hi - lo + 1, if `parts` say just lo <= variable <= hi. It may be 0 or negative."""
    if len(parts) != 2 or any(part.op is not TermOp.NONNEGATIVE for part in parts):
        return None
    length = parts[0].args[0] + parts[1].args[0] + 1
    unit = monomials(parts[0].args[0]).get(variable) in (1, -1)
    apart = variable not in (parts[0].args[0] - variable * monomials(parts[0].args[0]).get(variable, 0)).free
    return length if unit and apart and variable not in length.free else None


def count_idle(facts: Facts, reduction: Reduction, idle: Sequence[Term]) -> tuple[Term, Reduction]:
    """(n, r), where n * sum(r) is the sum over the reduction's variables and the `idle` ones."""
    count, where, kept = ONE, facts.gist(reduction.where), []
    everything = frozenset((*reduction.variables, *idle))
    for variable in idle:
        parts = [part for part in conjuncts(where) if variable in part.free]
        length = interval_length(variable, parts)
        if length is not None and everything.isdisjoint(length.free) and facts.proves(length > 0):
            count, where = count * length, all_of(part for part in conjuncts(where) if part not in parts)
        else:
            kept.append(variable)
    if kept:
        twins = dict(zip(kept, fresh(len(kept), facts.free | reduction.free | everything), strict=True))
        differ = any_of(~equal(v, twin) for v, twin in twins.items())
        if facts.assume(where & substitute(where, twins)).proves(~differ):  # Each point counts once.
            where, kept = exists(kept, where), []
    return count, Reduction((*reduction.variables, *kept), where, reduction.body)


def points_read(r: Reduction, poly: Term) -> Iterator[dict[Term, Term]]:
    """Points at which the body of `r` would read what `poly` reads outside any sum."""
    patterns = [read for read in subterms(r.body, TermOp.READ) if set(r.variables) <= set(read.args)]
    for pattern in patterns[:1]:
        for read in subterms(poly, TermOp.READ):
            if read.data == pattern.data and read.args and read.free <= poly.free:  # An outline has no indices.
                yield {v: read.args[pattern.args.index(v)] for v in r.variables}
