"""A `while` that bisects a range, as a kernel does to find its request among offsets.

Say that a trip moves `low` up to a point m if P(m), and else moves `high` down to m, where low < m < high; and that the
loop ends once they are neighbours. Then it ends at a b with P(b), unless `low` never moved, and not P(b + 1), unless
`high` never did. If P holds up to some point and not after it, there is just one such b. So b becomes one more
variable of the program, which that condition ties to the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from formalera.domains.core.primitives import Carried, While
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, ZERO, Term, TermOp, equal, substitute, var
from formalera.domains.terms.cases import is_integer_only
from formalera.domains.terms.core import subterms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import constant_part
from formalera.domains.theories.offsets import bounds_in, segments
from formalera.domains.values.symbolic import exact
from formalera.engine.interpret.events import READ, MemoryAccess

if TYPE_CHECKING:
    from formalera.engine.interpret.symbolic import SymbolicRun

_POINT, _LATER = var("?point"), var("?later")


class _Trip(NamedTuple):
    goes_up: Term  # P, over _POINT.
    gap: Term  # What to add to the upper variable to get `high`.


def _machine(run: SymbolicRun, variable: Carried, value: Term) -> Term:
    return run.facts.simplify(exact(run, variable.current, value))


def _trip(run: SymbolicRun, loop: While, pair: Sequence[Carried], first: Term, last: Term) -> _Trip | None:
    """Runs the body on any range within first..last. That has every load of the loop, and perhaps more."""
    low, upper = (var(f"@{end}{run.order[loop]}") for end in ("low", "high"))
    with run.inside((first <= low) & (low <= upper + 1) & (upper <= last)):
        run.found += (low, upper)
        run.values.update(zip((v.current for v in pair), (low, upper), strict=True))
        run.block(loop.test)
        runs = run.facts.simplify(run.values[loop.condition])
        if runs.op is not TermOp.NONNEGATIVE or (gap := runs.args[0] + 2 - upper + low).op is not TermOp.CONST:
            return None
        if gap.integer > 2:  # It would end with a range that is not among those above.
            return None
        run.assume(runs)
        path = run.path
        run.block(loop.body)
        if run.path is not path:
            return None
        facts, (raised, lowered) = run.facts, (_machine(run, v, run.values[v.next]) for v in pair)
    if raised.op is not TermOp.SELECT or low not in raised.args[1:]:
        return None
    test, middle = (raised.args[0], raised.args[1]) if raised.args[2] is low else (~raised.args[0], raised.args[2])
    # With one point between the ends, the test is of that point.
    alone = {low: _POINT - 1, upper: _POINT + 1 - gap}
    goes_up = Facts.of(substitute(facts.condition, alone)).simplify(substitute(test, alone))
    there = facts.simplify(substitute(goes_up, {_POINT: middle}))
    claims = (
        (facts, (low < middle) & (middle < upper + gap)),
        (facts.assume(test), there & equal(lowered, upper)),
        (facts.assume(~test), ~there & equal(lowered + gap, middle)),
    )
    is_plain = is_integer_only(goes_up) and TermOp.UNKNOWN not in (raised.ops | lowered.ops)
    return _Trip(goes_up, gap) if is_plain and all(given.proves(claim) for given, claim in claims) else None


def _end(facts: Facts, goes_up: Term, low: Term, high: Term, found: Term) -> Term | None:
    """The condition on where the search ends, if just one point meets it."""

    def at(point: Term) -> Term:
        return facts.simplify(substitute(goes_up, {_POINT: point}))

    ordered = facts.assume((low < _POINT) & (_POINT < _LATER) & (high > _LATER) & at(_LATER))
    if not (facts.proves(low < high) and ordered.proves(goes_up)):
        return None
    # Each end is a case of its own only where the test may go either way there.
    low += int(facts.proves((low + 1 < high) & at(low + 1)))
    stays_low = FALSE if facts.proves(at(low)) else found <= low
    stays_high = FALSE if facts.proves(~at(high)) else found + 1 >= high
    return (low <= found) & (found < high) & (stays_low | at(found)) & (stays_high | ~at(found + 1))


def _named(run: SymbolicRun, variable: Term, condition: Term) -> dict[Term, Term]:
    """A search for the segment that holds a position has a name already. Any other defines its variable."""
    gaps = (part.args[0] for part in conjuncts(condition) if part.op is TermOp.NONNEGATIVE)
    positions = [t for gap in gaps for start in bounds_in(gap) if variable not in (t := gap + start).free]
    if not (known := segments(run.facts.assume(condition).proves, [variable], condition, positions)):
        run.define(variable, condition)
    return known


def bisects(run: SymbolicRun, loop: While) -> bool:
    """Whether it is such a loop. If so, the run has its events and its results."""
    if len(loop.carried) != 2 or not all(v.current.dtype.is_integer and not v.current.shape for v in loop.carried):
        return False
    start = len(run.events)
    for pair in loop.carried, loop.carried[::-1]:
        first, last = (_machine(run, v, run.values[v.initial]) for v in pair)
        is_known = all(is_integer_only(end) and TermOp.UNKNOWN not in end.ops for end in (first, last))
        trip = _trip(run, loop, pair, first, last) if is_known else None
        if trip and not any(isinstance(e, MemoryAccess) and e.kind != READ for e in run.events[start:]):
            # The variable is the index that the test reads, since theories look for those.
            indices = (i for read in subterms(trip.goes_up, TermOp.READ) for i in read.args if _POINT in i.free)
            variable = var(f"@found{run.order[loop]}")
            found = variable - constant_part(next(indices, ZERO))
            if (condition := _end(run.facts, trip.goes_up, first, last + trip.gap, found)) is not None:
                found = substitute(found, _named(run, variable, run.facts.simplify(condition)))
                run.values.update({pair[0].final: found, pair[1].final: found + 1 - trip.gap})
                return True
        del run.events[start:]
    return False
