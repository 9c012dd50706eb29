"""Runs code along each path through its tests of data, and joins the results into one formula."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count

from formalera.domains.core.dtypes import I64
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.polyhedra.instances import point_reading
from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Term, TermOp, all_of, equal, select, substitute, within_box
from formalera.domains.terms.cases import has_bound_variable
from formalera.domains.terms.core import replace, subterms, unbind
from formalera.domains.terms.logic import exists
from formalera.engine.ir.errors import Unsupported
from formalera.frontends.pytorch.aten.arrays import Formula, indices_for
from formalera.frontends.standins.sizes.guards import Guards
from formalera.frontends.standins.sizes.paths import DataPath

Cases = Sequence[tuple[DataPath, Formula]]


def every_path(guards: Guards, facts: Facts) -> Iterator[DataPath]:
    """Makes each the current one in turn. The caller runs the code in between."""
    pending: list[tuple[Term, ...]] = [()]
    for number in count():
        if not pending:
            return
        if number == LIMITS.value_paths:
            reason = LIMITS.more_than("value_paths", "paths through tests of values are not modelled")
            raise Unsupported(f"in the reference, {reason}", guards.path.line if guards.path else None)
        guards.path = path = DataPath(facts, pending.pop())
        yield path
        pending += path.others()


def common(guards: Guards, cases: Sequence[tuple[DataPath, Term]], candidates: Sequence[Term]) -> Term | None:
    """The first candidate that equals the term on every path."""

    def fits(size: Term) -> bool:
        return all(own is size or path.decide(guards.meant(equal(own, size))) for path, own in cases)

    return next(filter(fits, dict.fromkeys(candidates)), None)


def merged(guards: Guards, cases: Cases, sizes: Sequence[Term]) -> Formula:
    """With what each integer that was read stands for. The paths are in the order of `every_path`."""
    inside = guards.meant(within_box(indices_for(len(sizes)), sizes))
    known = Facts.of(all_of(frozenset.intersection(*(path.facts.conditions for path, _ in cases))) & inside)

    def joined(leaves: Sequence[tuple[Sequence[Term], Term]]) -> Term:
        if len(leaves) == 1:
            return leaves[0][1]
        test = leaves[0][0][0]
        sides = ([(tests[1:], value) for tests, value in leaves if (tests[0] is test) == side] for side in (1, 0))
        then, otherwise = map(joined, sides)
        for general, special, there in (then, otherwise, ~test), (otherwise, then, test):
            if general is special or _where_none(known, there, general) is special:
                return general
        return select(test, then, otherwise)

    element = joined([(path.tests, guards.meant(x.element)) for path, x in cases])
    return Formula(tuple(sizes), cases[0][1].dtype, element)


def _where_none(facts: Facts, test: Term, value: Term) -> Term:
    """`value` where `test` holds, if that is `not mask.any()`: then no element of the mask is true."""
    total = next(reversed([*subterms(test, TermOp.SUM_OVER)]), None)
    if total is None or has_bound_variable(total):
        return value
    counts = (t for t in subterms(test, TermOp.BOUNDED, TermOp.WRAP) if t.args[0] is total)
    count = next((t for t in counts if t.op is TermOp.BOUNDED or t.limits == I64.limits), total)
    if test not in (count <= 0, equal(count, 0)):
        return value
    variables, where, body = unbind(total, facts.free | value.free)
    if body.op is not TermOp.SELECT or body.args[1:] != (ONE, ZERO):
        return value
    reads = [read for read in subterms(value, TermOp.READ) if not has_bound_variable(read)]
    pairs = ((own, read) for own in subterms(body, TermOp.READ) for read in reads if own.name == read.name)
    points = (point_reading(variables, *pair) for pair in pairs)
    elements = {substitute(body.args[0], point) for point in points if facts.proves(substitute(where, point))}
    elements -= {TRUE, FALSE}
    value = replace(value, {**dict.fromkeys(elements, FALSE), **{~element: TRUE for element in elements}})
    there = facts.assume(facts.simplify(test))
    sums = (t for t in subterms(value, TermOp.SUM_OVER) if not has_bound_variable(t))
    return replace(value, {t: ZERO for t in sums if there.proves(~exists(*unbind(t, there.free)[:2]))})
