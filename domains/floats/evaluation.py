"""Gives a float term its Estimate: the table of rules, with those for numbers and arithmetic."""

from __future__ import annotations

import math
from dataclasses import replace

from formalera.domains.core.accuracy import Accuracy
from formalera.domains.core.memo import memoised
from formalera.domains.floats import arithmetic, choices, functions, jumps, reductions
from formalera.domains.floats.bounds import ErrorBound, plus
from formalera.domains.floats.estimates import Estimate, Scope, infinity
from formalera.domains.floats.evaluator import EstimateRule, Evaluator
from formalera.domains.floats.hazards import Hazard, Undefined
from formalera.domains.floats.ranges import Range
from formalera.domains.floats.side import Side
from formalera.domains.floats.terms import WHOLE, over_the_reals
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, Sort, Term, TermOp, reals
from formalera.domains.terms.cases import number_of
from formalera.domains.terms.core import ordered, rebuild, subterms
from formalera.domains.terms.ops import FloatOperation
from formalera.domains.terms.polynomials import factors, monomials


def estimate(side: Side, scope: Scope, term: Term, *, keeps_masks: bool = False) -> Estimate:
    return Evaluator(side, _rule_for, keeps_masks=keeps_masks)(scope, term)


def _rule_for(term: Term) -> EstimateRule | None:
    return _RULES.get(term.op) if term.sort is Sort.REAL or term.op in (TermOp.CONST, TermOp.SELECT) else _integer


def _number(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    return arithmetic.constant(of.side, term, number_of(term) or 0.0)


def _nan(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    raise Undefined


def _element(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    for index in term.args:
        choices.check_inside(of, scope, index)
    read = scope.facts.simplify(over_the_reals(term))
    read = of.side.ledger.same_read(scope.facts, rebuild(read, [_plainest(scope.facts, i) for i in read.args]))
    of.side.ledger.reads[read.name][read] = None
    return arithmetic.element(of.side, read, of.side.setting.inputs[term.name])


def _unknown(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    if term.cause.kind in (reals.UNINITIALISED, reals.UNDEFINED):  # It was proved to reach no output.
        raise Undefined
    raise of.unmodelled(term)


def _integer(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    if term.op in (TermOp.POLYNOMIAL, TermOp.MONOMIAL) and TermOp.COMPARE in term.ops and not term.height:
        return _of_sizes(of, scope, term)
    choices.check_inside(of, scope, term)
    facts, names = scope.facts, of.side.names
    value = facts.simplify(over_the_reals(term))
    if of.keeps_masks and not facts.proves(value >= 0):
        raise of.side.stop(Hazard.UNMODELLED, "an integer factor may be negative")
    if value.op is TermOp.CONST:
        return _number(of, scope, value)
    box = facts.box.bounds(value)
    span = Range(float(box.lo), float(box.hi))
    span = span.meet(Range(1, math.inf)) if span.lo < 1 <= span.hi and facts.proves(value >= 1) else span
    if of.keeps_masks:
        return Estimate(value, span, ErrorBound(value), is_whole=True)
    size = names.size(facts, names.named(facts, value, whole=True))
    return Estimate(value, span, ErrorBound(size), is_whole=True)


def _of_sizes(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    """A polynomial, as host code makes of the sizes."""
    side, parts = of.side, []
    for monomial, c in monomials(term.args[0] if term.op is TermOp.GROUP else term).items():
        e = _number(of, scope, ONE * c)
        for atom, k in factors(monomial).items():
            e = arithmetic.multiply(side, scope, e, functions.power(side, scope, of(scope, atom), k))
        parts.append(e)
    return arithmetic.add(side, scope, parts)


def _add(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    return arithmetic.add(of.side, scope, [of(scope, arg) for arg in term.args])


def _multiply(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    return arithmetic.multiply(of.side, scope, *(of(scope, arg) for arg in term.args))


def _float(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    side, operation, (exact,) = of.side, term.operation, term.args
    outer, side.location = side.location, operation.location or side.location
    if operation.accuracy.argument and exact.op in (TermOp.EXP, TermOp.FUNCTION):
        moved = FloatOperation(operation.dtype, Accuracy(operation.accuracy.argument), operation.location)
        e = _function(of, scope, exact, moved)
    else:
        e = of(scope, exact)
    for divisor in (arg.args[0] for arg in exact.args if arg.op is TermOp.POWER and arg.number < 0):
        if of(scope, divisor).span.largest > operation.accuracy.largest_divisor:  # The quotient may then be 0.
            e = replace(e, tiny=e.tiny + max(of(scope, a).span.largest for a in exact.args) * 2.0**-126)
    e = arithmetic.rounded(side, e, operation)
    side.location = outer
    return e


def _function(of: Evaluator, scope: Scope, term: Term, moved: FloatOperation | None = None) -> Estimate:
    side, (argument,) = of.side, term.args
    name = term.name if term.op is TermOp.FUNCTION else str(term.op)
    if name in WHOLE:
        jumps.check_whole(side, scope, name, argument, of(scope, argument))
        return jumps.whole(side, scope, name, of(scope, argument))
    angle, is_reduced = jumps.without_turns(argument) if name in ("sin", "cos") else (argument, False)
    e = of(scope, angle)
    if is_reduced:  # Each rounding of the reduction is of a value no larger than the angle, or than a turn.
        e = replace(e, held=None, is_whole=False)
        for step in set(subterms(argument, TermOp.FLOAT)) - set(subterms(angle, TermOp.FLOAT)):
            e = arithmetic.rounded(side, replace(e, held=None), step.operation._replace(repeats=4))
    if moved:
        e = arithmetic.rounded(side, replace(e, held=None, is_whole=False), moved)
    result = functions.FUNCTIONS[name](side, scope, e)
    return replace(result, bound=replace(result.bound, excess=plus(result.bound.excess, ONE))) if is_reduced else result


@memoised(1 << 10)
def _plainest(facts: Facts, index: Term) -> Term:
    """t - 3 for 16 * (t // 16) - 1, where t % 16 is 2. An output's index may have been taken apart so."""
    if TermOp.FLOORDIV in index.ops and index.op is TermOp.POLYNOMIAL:
        for variable in ordered(v for v in index.free if v.name[0] == "$"):
            if (gap := facts.bounds(index - variable)).lo == gap.hi:
                return variable + int(gap.lo)
    return index


_RULES: dict[TermOp, EstimateRule] = {
    **dict.fromkeys((TermOp.CONST, TermOp.LITERAL, TermOp.PI), _number),
    **dict.fromkeys((TermOp.POLYNOMIAL, TermOp.MONOMIAL, TermOp.GROUP), _of_sizes),
    **dict.fromkeys((TermOp.EXP, TermOp.LOG, TermOp.FUNCTION), _function),
    **dict.fromkeys((TermOp.REAL_MAX, TermOp.MAX_OVER), choices.maximum),
    TermOp.INFINITY: lambda of, scope, term: infinity(term.integer),
    TermOp.UNKNOWN: _unknown,
    TermOp.NAN: _nan,
    TermOp.READ: _element,
    TermOp.ADD: _add,
    TermOp.MULTIPLY: _multiply,
    TermOp.NEGATIVE: lambda of, scope, term: arithmetic.negative(of(scope, term.args[0])),
    TermOp.POWER: lambda of, scope, term: functions.power(of.side, scope, of(scope, term.args[0]), term.number),
    TermOp.FLOAT: _float,
    TermOp.SELECT: choices.choice,
    TermOp.SUM_OVER: reductions.sum_over,
    TermOp.PRODUCT_OVER: reductions.product_over,
}
