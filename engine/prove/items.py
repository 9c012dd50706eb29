"""What is known of an integer that the host reads from a tensor, such as the longest length in a batch.

The trace has a variable for it, which may be anything. Each fact here holds when the variable has the value that was
read, so a proof under these facts still covers every real call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import isfinite

from formalera.domains.terms import TRUE, ZERO, Sort, Term, TermOp, all_of, equal
from formalera.domains.terms.core import BINDERS, ordered, subterms, unbind
from formalera.domains.terms.logic import exists
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import Obligation, Undecided
from formalera.engine.ir.plan import Compute, Observation, Plan


def _is_exact(term: Term) -> bool:
    """Made of integers alone, so that the machine has the same value."""
    is_plain = term.ops.isdisjoint({TermOp.UNKNOWN, TermOp.OPAQUE, *BINDERS})
    return is_plain and all(part.sort is not Sort.REAL for part in subterms(term, *term.ops))


def _about(analysis: Analysis, seen: Observation, item: Term) -> Term:
    facts = analysis.facts
    value = facts.simplify(analysis.memory.read_view(facts, seen.view, [ZERO] * len(seen.view.sizes)))
    if value.sort is not Sort.INT:
        return TRUE
    if value.op is not TermOp.MAX_OVER:
        return equal(item, value) if _is_exact(value) else TRUE
    variables, where, body = unbind(value, facts.free | {item})
    if not (_is_exact(where) and _is_exact(body) and facts.proves(exists(variables, where))):
        return TRUE
    # No element exceeds the maximum. It is one of them, so it has every bound that they all have.
    inside, bounds = facts.assume(where), [ZERO, *ordered(analysis.signature.sizes)]
    span = inside.bounds(body)
    bounds += [ZERO + int(end) for end in (span.lo, span.hi) if isfinite(end)]
    above = all_of(item >= bound for bound in bounds if inside.proves(body >= bound))
    below = all_of(item <= bound for bound in bounds if inside.proves(body <= bound))
    return above & below & ~exists(variables, where & (body > item))


def with_items_known(path: Plan, analyse: Callable[[Plan], Iterator[Analysis]]) -> Plan:
    """For integers that are read before the first launch."""
    for seen in path.observed:
        steps = path.steps[: seen.steps]
        if seen.item is None or not all(isinstance(step, Compute) for step in steps):
            continue
        analysis, *others = analyse(replace(path, steps=steps, outputs=(), observed=(), halt=None))
        if not (others or analysis.stopped or any(isinstance(r, Obligation | Undecided) for r in analysis.results)):
            path = replace(path, region=path.region & _about(analysis, seen, seen.item))
    return path
