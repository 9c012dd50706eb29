"""State that passes straight through a loop inside a loop is carried by one loop over both counters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import inf

from formalera.domains.induction.system import Iterations, System, Variable
from formalera.domains.terms import Sort, Term, reals, select, substitute
from formalera.domains.terms.rounding import filled


def fused(outer: System, inner: System, passes: Mapping[Variable, Variable]) -> System | None:
    """`passes` gives the inner variable that starts from an outer one and ends as its next value.

    With at most n inner iterations, step c is iteration c % n of iteration c // n, and idles if there is none.
    """
    greatest = inner.facts.bounds(inner.everything.count).hi
    if not passes or any(v.sort is Sort.BOOL for v in passes) or not 0 < greatest < inf:
        return None
    counter, n = outer.counter, int(greatest)
    digits = {counter: counter // n, inner.counter: counter % n}
    # Values within the nest keep their names, which count the iterations differently.
    names = {v.running: replace(v.running, serial=(*v.running.serial, n)) for v in passes.values()}

    def renamed(t: Term) -> Term | None:
        place = (*outer.scope, counter, *t.args[len(inner.scope) + 2 :])
        return reals.unknown(names[t.data], t.sort, place) if t.data in names else None

    def variable(around: Variable, within: Variable) -> Variable:
        step = filled(substitute(within.next, digits), renamed)
        runs = substitute(inner.everything.contains(inner.counter), digits)
        idle = reals.unknown(names[within.running], within.sort, (*outer.scope, counter, *within.lanes))
        return replace(around, running=names[within.running], next=select(runs, step, idle), known=None)

    everything = Iterations.first(outer.everything.count * n)
    return replace(outer, everything=everything, variables=tuple(variable(*pair) for pair in passes.items()))
