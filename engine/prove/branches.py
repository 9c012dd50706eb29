"""A test of a tensor's value that always goes one way, as `if count > 0` may, leaves the host one path."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from formalera.domains.core.budget import OutOfWork, deep_recursion
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, ZERO, Sort, Term, TermOp, equal, reals, select
from formalera.domains.terms.cases import number_of
from formalera.domains.terms.core import rewritten, unbind
from formalera.domains.terms.logic import exists, truth
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.compiler import Compiler
from formalera.engine.ir.obligations import Obligation, Undecided
from formalera.engine.ir.placement import widened
from formalera.engine.ir.plan import Observation, Plan, Trace
from formalera.engine.ir.signature import Signature
from formalera.engine.prove.driver import analyses


class _NoCount(Exception):
    pass


def _is_positive(facts: Facts, term: Term) -> Term:
    """Of a count: a sum of numbers that are 0 or at least 1. Nothing cancels or underflows, so floats agree."""
    match term.op:
        case TermOp.CONST | TermOp.LITERAL if (value := number_of(term)) is not None and (value == 0 or value >= 1):
            return truth(value > 0)
        case TermOp.ROUNDED if 16 <= term.rounding.bits < 64:  # A cast to float64 marks any inexact value.
            return _is_positive(facts, term.args[0])
        case TermOp.ADD:
            return _is_positive(facts, term.args[0]) | _is_positive(facts, term.args[1])
        case TermOp.SELECT:
            return select(term.args[0], *(_is_positive(facts, arm) for arm in term.args[1:]))
        case TermOp.SUM_OVER:
            variables, where, body = unbind(term, facts.free)
            return exists(variables, where & _is_positive(facts.assume(where), body))
    if term.sort is Sort.INT and facts.proves(term >= 0):
        return term >= 1
    raise _NoCount


def _of_integers(facts: Facts, test: Term) -> Term:
    (a, b), relation = test.args, test.comparison.relation
    if 0 not in (number_of(a), number_of(b)):
        raise _NoCount
    left, right = _is_positive(facts, a), _is_positive(facts, b)
    return {"<": right, "<=": ~left, "==": ~(left | right)}[relation]


def _goes_as_traced(analysis: Analysis, seen: Observation) -> bool:
    facts, memory = analysis.facts, analysis.memory.before(seen.steps)
    value = facts.simplify(memory.read_view(facts, seen.view, [ZERO] * len(seen.view.sizes)))
    if value.sort is not Sort.BOOL:
        value = ~(reals.compare("==", value, ZERO, on_machine=True) if _is_float(analysis, seen) else equal(value, 0))
    try:
        holds = rewritten(value, TermOp.COMPARE, lambda test: _of_integers(facts, test))
    except _NoCount:
        return False
    return TermOp.UNKNOWN not in holds.ops and facts.proves(facts.simplify(holds if seen.answer else ~holds))


def _is_float(analysis: Analysis, seen: Observation) -> bool:
    return analysis.memory.buffers[seen.view.buffer].dtype.is_float


def _is_taken(path: Plan, signature: Signature, compiler: Compiler) -> bool:
    if not path.observed or any(seen.answer is None for seen in path.observed):
        return False
    start = replace(path, steps=path.steps[: max(seen.steps for seen in path.observed)], outputs=(), halt=None)
    # With no Spec, configs may be joined with any floats in what they wrote.
    for analysis in analyses(start, widened(signature, path.example), None, compiler, apart=True):
        if analysis.stopped or any(isinstance(result, Obligation | Undecided) for result in analysis.results):
            return False
        if not all(_goes_as_traced(analysis, seen) for seen in path.observed):
            return False
    return True


def with_tests_decided(trace: Trace, signature: Signature, compiler: Compiler) -> Trace:
    """Each Plan that is proved to take one of its paths, on every input, becomes that path."""

    def decided(plan: Plan) -> Plan:
        paths = (
            replace(p, region=plan.region, circumstances=plan.circumstances) for p in plan.paths if p.region is TRUE
        )
        return next((path for path in paths if _is_taken(path, signature, compiler)), plan)

    with suppress(OutOfWork, RecursionError), deep_recursion():
        return replace(trace, plans=tuple(map(decided, trace.plans)))
    return trace
