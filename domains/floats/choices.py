"""The rules for terms that choose: selects, conditions and maxima."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from formalera.domains.floats import functions, jumps, maxima
from formalera.domains.floats.estimates import Estimate, Scope
from formalera.domains.floats.evaluator import Evaluator, contains
from formalera.domains.floats.hazards import Hazard, Undefined, Unproved
from formalera.domains.floats.jumps import Test
from formalera.domains.floats.ledger import IN_CHOICE
from formalera.domains.floats.maxima import Member
from formalera.domains.floats.ranges import Range
from formalera.domains.floats.terms import POSITION, over_the_reals
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, reals, select
from formalera.domains.terms.cases import is_integer_only, number_of, outline, tensors_read
from formalera.domains.terms.core import BINDERS, unbind
from formalera.domains.terms.logic import conjuncts, exists

_NEEDS_RANGE = frozenset({TermOp.EXP, TermOp.LOG, TermOp.POWER, TermOp.FUNCTION})
_FROM_FLOATS = frozenset({TermOp.COMPARE, TermOp.TRUNCATE, TermOp.UNKNOWN, TermOp.OPAQUE, TermOp.RANKING})


def choice(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    condition, *arms = term.args
    if of.keeps_masks and is_integer_only(condition) and TermOp.UNKNOWN not in term.ops:
        mask = Test(condition, select(condition, ONE, ZERO), select(condition, ZERO, ONE))
        return jumps.choose(mask, *(of(scope, arm) for arm in arms))
    test = decide(of, scope, condition)
    if isinstance(test, bool):
        return of(scope, arms[0 if test else 1])
    defined = []
    for holds, own, arm in zip((condition, ~condition), (test, test.negated()), arms, strict=True):
        location = of.side.location
        with suppress(Undefined), _under(of, scope, IN_CHOICE, outline(own.value if own.yes is ONE else own.yes)):
            defined.append(of(_refined(of, scope, holds, arm), arm))
        of.side.location = location
    if len(defined) < 2:
        if not defined:
            raise Undefined
        return defined[0]
    a, b = defined
    if a.is_infinite or b.is_infinite:
        raise of.side.stop(Hazard.UNMODELLED, "a test of floats chooses an infinity")
    return jumps.choose(test, a, b)


@contextmanager
def _under(of: Evaluator, scope: Scope, *guards: Term) -> Iterator[None]:
    """The reference may discard an overflow with an arm. So what is assumed in one holds only under its guards."""
    ledger, scopes = of.side.ledger, [scope]
    while scopes[-1].parent:
        scopes.append(scopes[-1].parent)
    outer, uses, counts = ledger.guards, ledger.guarded_uses, [len(own.estimates) for own in scopes]
    ledger.guards = inner = outer.union(guards)
    try:
        yield
    finally:
        ledger.guards = outer
        for own, count in zip(scopes, counts, strict=True) if ledger.guarded_uses != uses and inner != outer else ():
            while len(own.estimates) > count:
                own.estimates.popitem()


def _refined(of: Evaluator, scope: Scope, condition: Term, arm: Term) -> Scope:
    """With the range that a comparison with a constant gives its operand."""
    for part in conjuncts(condition) if arm.ops & _NEEDS_RANGE else ():
        test = part.args[0] if part.op is TermOp.NOT else part
        if test.op is TermOp.COMPARE and test.comparison.relation != "==":
            for position, operand in enumerate(test.args):
                if (c := number_of(test.args[1 - position])) is not None and contains(arm, operand):
                    span = Range(-math.inf, c) if (position == 0) == (part is test) else Range(c, math.inf)
                    scope = Scope(scope.facts, scope, known=(operand, span))
    return scope


def decide(of: Evaluator, scope: Scope, condition: Term) -> Test | bool:
    if is_integer_only(condition):
        return of.mask(scope, condition)
    if condition.op is TermOp.NOT:
        inner = decide(of, scope, condition.args[0])
        return not inner if isinstance(inner, bool) else inner.negated()
    if condition.op in (TermOp.AND, TermOp.OR):
        is_and, result = condition.op is TermOp.AND, Test(TRUE, ONE, ZERO)
        for part in sorted(condition.args, key=lambda part: not is_integer_only(part)):
            if (own := decide(of, scope, part if is_and else ~part)) is False:
                return not is_and
            result = result if own is True else result.both(own)
        return is_and if result.value is TRUE else result if is_and else result.negated()
    if condition.op is TermOp.COMPARE:
        (a, b), relation = condition.args, condition.comparison.relation
        if a is b:  # No value is NaN.
            return relation != "<"
        tensors = frozenset(tensors_read(condition))
        with _under(of, scope, IN_CHOICE):
            x, y = of(scope, a), of(scope, b)
        try:
            return jumps.compare(of.side, scope, relation, x, y, tensors)
        except Unproved as stopped:  # The reference has no maximum of a block, but it may rank the same values.
            if stopped.hazard is not Hazard.JUMP or not (x.peak or y.peak):
                raise
        _check_ranked(of, scope, a)
        _check_ranked(of, scope, b)
        return Test(reals.compare(relation, x.value, y.value))
    if (somewhere := _as_exists(condition)) is not None:
        found = [*of.over(scope, somewhere, lambda inner, body: decide(of, inner, body))]
        if all(isinstance(own, bool) for *_, own in found):
            return of.mask(scope, ~all_of(~exists(v, where) for _, v, where, own in found if own))
    check_inside(of, scope, condition)
    return Test(over_the_reals(condition))


def check_inside(of: Evaluator, scope: Scope, term: Term) -> None:
    """The jumps that an integer or a condition depends on."""
    if term.ops.isdisjoint(_FROM_FLOATS):
        return
    if term.sort is Sort.REAL:
        of(scope, term)
    elif term.op is TermOp.COMPARE:
        decide(of, scope, term)
    elif term.op is TermOp.TRUNCATE:
        jumps.check_whole(of.side, scope, "floor", term.args[0], of(scope, term.args[0]))
    elif term.op is TermOp.UNKNOWN:
        raise of.unmodelled(term)
    elif term.op is TermOp.OPAQUE and term.name.startswith(POSITION):
        _check_ranked(of, scope, term.args[0])
        for index in term.args[1:]:
            check_inside(of, scope, index)
    elif term.op is TermOp.SELECT and isinstance(test := decide(of, scope, term.args[0]), bool):
        check_inside(of, scope, term.args[1 if test else 2])
    elif term.op in BINDERS:
        [*of.over(scope, term, partial(check_inside, of))]
    else:
        for arg in term.args:
            check_inside(of, scope, arg)


def _check_ranked(of: Evaluator, scope: Scope, best: Term) -> None:
    for member in _members(of, scope, best.args[0] if best.op is TermOp.NEGATIVE else best):
        jumps.check_ranked(of.side, member.scope, member.estimate)


def _members(of: Evaluator, scope: Scope, term: Term) -> list[Member]:
    if term.op is TermOp.REAL_MAX and not _is_absolute(term):
        with _under(of, scope, IN_CHOICE):
            return [member for arg in term.args for member in _members(of, scope, arg)]
    if term.op is TermOp.SELECT and isinstance(test := decide(of, scope, term.args[0]), bool):
        return _members(of, scope, term.args[1 if test else 2])
    if term.op is not TermOp.MAX_OVER or term.sort is not Sort.REAL:
        return [Member(scope, (), TRUE, of(scope, term))]
    parts = of.over(scope, term, partial(_members, of))
    return [
        m._replace(variables=(*more, *m.variables), where=where & m.where) for _, more, where, own in parts for m in own
    ]


def maximum(of: Evaluator, scope: Scope, term: Term) -> Estimate:
    side = of.side
    if _is_absolute(term):
        return functions.absolute(side, scope, of(scope, next(a for a in term.args if a.op is not TermOp.NEGATIVE)))
    members = _members(of, scope, term)
    result = maxima.maximum(side, scope, members)
    if result.peak and len(members) == 2 and not any(m.variables for m in members):
        (a, b), tensors = (m.estimate for m in members), frozenset(tensors_read(term))
        if side.setting.by_branches and not isinstance(test := _order(of, scope, a, b, tensors), bool):
            return replace(result, bound=jumps.choose(test, b, a).bound)
        if side.is_reference:
            side.ledger.tests.add(tensors)
    return result


def _order(of: Evaluator, scope: Scope, a: Estimate, b: Estimate, tensors: frozenset[str]) -> Test | bool:
    """A maximum is continuous, so its test may go either way."""
    return jumps.compare(of.side, scope, "<", a, b, tensors if of.side.is_reference else frozenset())


def _is_absolute(term: Term) -> bool:
    return term.op is TermOp.REAL_MAX and len(term.args) == 2 and reals.negative(term.args[0]) is term.args[1]


def _as_exists(condition: Term) -> Term | None:
    """An EXISTS, or a count that is compared with 1."""
    if condition.op is TermOp.NONNEGATIVE and (count := condition.args[0] + 1).op in (TermOp.SUM_OVER, TermOp.WRAP):
        variables, where, body = unbind(count := count.args[0] if count.op is TermOp.WRAP else count)
        if count.op is TermOp.SUM_OVER and body.op is TermOp.SELECT and body.args[1:] == (ONE, ZERO):
            condition = exists(variables, where & body.args[0])
    return condition if condition.op is TermOp.EXISTS else None
