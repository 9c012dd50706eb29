"""Gives each subterm of a float term its Estimate. Masks move into the sets of reductions, or split the proof."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import TypeVar

from formalera.domains.core.accuracy import Accuracy
from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.memo import memoised
from formalera.domains.floats import arithmetic, functions, jumps, maxima, products, ranges
from formalera.domains.floats.bounds import Bound, plus
from formalera.domains.floats.estimates import NOUGHT, Estimate, Scope, UndecidedMask, infinity
from formalera.domains.floats.hazards import Hazard, Undefined, Unproved
from formalera.domains.floats.jumps import Test
from formalera.domains.floats.maxima import Member
from formalera.domains.floats.ranges import Range
from formalera.domains.floats.recurrences.positions import POSITION
from formalera.domains.floats.side import Side
from formalera.domains.floats.terms import WHOLE, over_the_reals
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, reals, select
from formalera.domains.terms.cases import is_integer_only, number_of, outline, tensors_read
from formalera.domains.terms.core import BINDERS, ordered, rebuild, subterms, unbind
from formalera.domains.terms.logic import conjuncts, exists
from formalera.domains.terms.ops import FloatOperation
from formalera.domains.terms.polynomials import factors, monomials

T = TypeVar("T")
_NEEDS_RANGE = frozenset({TermOp.EXP, TermOp.LOG, TermOp.POWER, TermOp.FUNCTION})


class Evaluator:
    def __init__(self, side: Side, *, keeps_masks: bool = False) -> None:
        """With `keeps_masks`, both arms of a mask are evaluated, and nothing is split."""
        self.side, self.keeps_masks, self.splits = side, keeps_masks, 0

    def __call__(self, scope: Scope, term: Term) -> Estimate:
        while scope.parent and scope.variables.isdisjoint(term.free) and not _is_refined(scope, term):
            scope = scope.parent
        if term not in scope.estimates:
            check_deadline()
            rule = _RULES.get(term.op) if term.sort is Sort.REAL or term.op in _FOR_INTEGERS else Evaluator._integer
            if rule is None:
                raise self._unmodelled(term)
            e = rule(self, scope, term)
            if scope.known and scope.known[0] is term:
                span = e.span.meet(scope.known[1])
                e = replace(e, span=span, overflow=e.overflow if e.overflow and span.largest > e.overflow.at else None)
            scope.estimates[term] = e
        return scope.estimates[term]

    def _unmodelled(self, term: Term) -> Unproved:
        if term.op is TermOp.UNKNOWN:
            return Unproved(Hazard.UNMODELLED, f"in floats, {term.cause.reason}", term.cause.location)
        whose = "the reference" if self.side.is_reference else "the kernel"
        return self.side.stop(Hazard.UNMODELLED, f"no rule bounds the rounding of a `{term.op}` in {whose}")

    def _number(self, scope: Scope, term: Term) -> Estimate:
        return arithmetic.constant(self.side, term, number_of(term) or 0.0)

    def _nan(self, scope: Scope, term: Term) -> Estimate:
        raise Undefined

    def _element(self, scope: Scope, term: Term) -> Estimate:
        for index in term.args:
            self.check_inside(scope, index)
        read = scope.facts.simplify(over_the_reals(term))
        read = self.side.ledger.same_read(scope.facts, rebuild(read, [_plainest(scope.facts, i) for i in read.args]))
        self.side.ledger.reads[read.name][read] = None
        return arithmetic.element(self.side, read, self.side.setting.inputs[term.name])

    def _unknown(self, scope: Scope, term: Term) -> Estimate:
        if term.cause.kind in (reals.UNINITIALISED, reals.UNDEFINED):  # It was proved to reach no output.
            raise Undefined
        raise self._unmodelled(term)

    def _integer(self, scope: Scope, term: Term) -> Estimate:
        if term.op in (TermOp.POLYNOMIAL, TermOp.MONOMIAL) and TermOp.COMPARE in term.ops and not term.height:
            return self._of_sizes(scope, term)
        self.check_inside(scope, term)
        facts, names = scope.facts, self.side.names
        value = facts.simplify(over_the_reals(term))
        if value.op is TermOp.CONST:
            return self._number(scope, value)
        box = facts.box.bounds(value)
        span = Range(float(box.lo), float(box.hi))
        span = span.meet(Range(1, math.inf)) if span.lo < 1 <= span.hi and facts.proves(value >= 1) else span
        if self.keeps_masks:
            return Estimate(value, span, Bound(value), is_whole=True)
        size = names.size(facts, names.named(facts, value, whole=True))
        return Estimate(value, span, Bound(size), is_whole=True)

    def _of_sizes(self, scope: Scope, term: Term) -> Estimate:
        """A polynomial, as host code makes of the sizes."""
        side, parts = self.side, []
        for monomial, c in monomials(term.args[0] if term.op is TermOp.GROUP else term).items():
            e = self._number(scope, ONE * c)
            for atom, k in factors(monomial).items():
                e = arithmetic.multiply(side, scope, e, functions.power(side, scope, self(scope, atom), k))
            parts.append(e)
        return arithmetic.add(side, scope, parts)

    def _add(self, scope: Scope, term: Term) -> Estimate:
        for score, shift in (term.args, term.args[::-1]):  # A maximum of one score is that very float.
            is_shift = shift.op is TermOp.NEGATIVE and shift.args[0].op is TermOp.REAL_MAX
            if (
                is_shift
                and (e := self(scope, score)) is self(scope, shift.args[0])
                and not (e.is_infinite or e.overflow)
            ):
                return NOUGHT
        return arithmetic.add(self.side, scope, [self(scope, arg) for arg in term.args])

    def _multiply(self, scope: Scope, term: Term) -> Estimate:
        return arithmetic.multiply(self.side, scope, *(self(scope, arg) for arg in term.args))

    def _float(self, scope: Scope, term: Term) -> Estimate:
        side, operation, (exact,) = self.side, term.operation, term.args
        outer, side.location = side.location, operation.location or side.location
        if operation.accuracy.argument and exact.op in (TermOp.EXP, TermOp.FUNCTION):
            moved = FloatOperation(operation.dtype, Accuracy(operation.accuracy.argument), operation.location)
            e = self._function(scope, exact, moved)
        else:
            e = self(scope, exact)
        for divisor in (arg.args[0] for arg in exact.args if arg.op is TermOp.POWER and arg.number < 0):
            if self(scope, divisor).span.largest > operation.accuracy.largest_divisor:  # The quotient may then be 0.
                e = replace(e, tiny=e.tiny + max(self(scope, a).span.largest for a in exact.args) * 2.0**-126)
        e = arithmetic.rounded(side, e, operation)
        side.location = outer
        return e

    def _function(self, scope: Scope, term: Term, moved: FloatOperation | None = None) -> Estimate:
        side, (argument,) = self.side, term.args
        name = term.name if term.op is TermOp.FUNCTION else str(term.op)
        if name in WHOLE:
            jumps.check_whole(side, scope, name, argument, self(scope, argument))
            return jumps.whole(side, scope, name, self(scope, argument))
        angle, is_reduced = jumps.without_turns(argument) if name in ("sin", "cos") else (argument, False)
        e = self(scope, angle)
        if is_reduced:  # Each rounding of the reduction is of a value no larger than the angle, or than a turn.
            e = replace(e, held=None, is_whole=False)
            for step in set(subterms(argument, TermOp.FLOAT)) - set(subterms(angle, TermOp.FLOAT)):
                e = arithmetic.rounded(side, replace(e, held=None), step.operation._replace(repeats=4))
        if moved:
            e = arithmetic.rounded(side, replace(e, held=None, is_whole=False), moved)
        result = functions.FUNCTIONS[name](side, scope, e)
        return (
            replace(result, bound=replace(result.bound, excess=plus(result.bound.excess, ONE)))
            if is_reduced
            else result
        )

    # Choices.

    def _select(self, scope: Scope, term: Term) -> Estimate:
        condition, *arms = term.args
        if self.keeps_masks and is_integer_only(condition) and TermOp.UNKNOWN not in term.ops:
            test = Test(condition, select(condition, ONE, ZERO), select(condition, ZERO, ONE))
            return jumps.choose(test, *(self(scope, arm) for arm in arms))
        test = self.test(scope, condition)
        if isinstance(test, bool):
            return self(scope, arms[0 if test else 1])
        defined = []
        for holds, own, arm in zip((condition, ~condition), (test, test.negated()), arms, strict=True):
            location = self.side.location
            with suppress(Undefined), self._under(scope, own):
                defined.append(self(self._refined(scope, holds, arm), arm))
            self.side.location = location
        if len(defined) < 2:
            if not defined:
                raise Undefined
            return defined[0]
        a, b = defined
        if a.is_infinite or b.is_infinite:
            raise self.side.stop(Hazard.UNMODELLED, "a test of floats chooses an infinity")
        return jumps.choose(test, a, b)

    @contextmanager
    def _under(self, scope: Scope, test: Test) -> Iterator[None]:
        """The reference may discard an overflow with an arm. So what is assumed in one holds only under its test."""
        ledger, scopes = self.side.ledger, [scope]
        while scopes[-1].parent:
            scopes.append(scopes[-1].parent)
        uses, counts = ledger.guarded_uses, [len(own.estimates) for own in scopes]
        ledger.guards.append(outline(test.value if test.yes is ONE else test.yes))
        try:
            yield
        finally:
            ledger.guards.pop()
            for own, count in zip(scopes, counts, strict=True) if ledger.guarded_uses != uses else ():
                while len(own.estimates) > count:
                    own.estimates.popitem()

    def _refined(self, scope: Scope, condition: Term, arm: Term) -> Scope:
        """With the range that a comparison with a constant gives its operand."""
        for part in conjuncts(condition) if arm.ops & _NEEDS_RANGE else ():
            test = part.args[0] if part.op is TermOp.NOT else part
            if test.op is TermOp.COMPARE and test.comparison.relation != "==":
                for position, operand in enumerate(test.args):
                    if (c := number_of(test.args[1 - position])) is not None and _contains(arm, operand):
                        span = Range(-math.inf, c) if (position == 0) == (part is test) else Range(c, math.inf)
                        scope = Scope(scope.facts, scope, known=(operand, span))
        return scope

    def test(self, scope: Scope, condition: Term) -> Test | bool:
        if is_integer_only(condition):
            return self._mask(scope, condition)
        if condition.op is TermOp.NOT:
            inner = self.test(scope, condition.args[0])
            return not inner if isinstance(inner, bool) else inner.negated()
        if condition.op in (TermOp.AND, TermOp.OR):
            is_and, result = condition.op is TermOp.AND, Test(TRUE, ONE, ZERO)
            for part in sorted(condition.args, key=lambda part: not is_integer_only(part)):
                if (own := self.test(scope, part if is_and else ~part)) is False:
                    return not is_and
                result = result if own is True else result.both(own)
            return is_and if result.value is TRUE else result if is_and else result.negated()
        if condition.op is TermOp.COMPARE:
            (a, b), relation = condition.args, condition.comparison.relation
            if a is b:  # No value is NaN.
                return relation != "<"
            tensors = frozenset(tensors_read(condition))
            x, y = self(scope, a), self(scope, b)
            try:
                return jumps.compare(self.side, scope, relation, x, y, tensors)
            except Unproved as stopped:  # The reference has no maximum of a block, but it may rank the same values.
                if stopped.hazard is not Hazard.JUMP or not (x.peak or y.peak):
                    raise
            self._check_ranked(scope, a)
            self._check_ranked(scope, b)
            return Test(reals.compare(relation, x.value, y.value))
        if (somewhere := _as_exists(condition)) is not None:
            found = [*self.over(scope, somewhere, lambda inner, body: self.test(inner, body))]
            if all(isinstance(own, bool) for *_, own in found):
                return self._mask(scope, ~all_of(~exists(v, where) for _, v, where, own in found if own))
        self.check_inside(scope, condition)
        return Test(over_the_reals(condition))

    def _mask(self, scope: Scope, condition: Term) -> bool:
        condition = scope.facts.simplify(condition)
        if (outcome := scope.facts.decide(condition)) is not None:
            return outcome
        # A part that moves in the innermost reduction goes first, so that the rest is settled further out.
        parts = [part for part in conjuncts(condition) if scope.facts.decide(part) is None]
        while scope.parent and not any(part.free & scope.variables for part in parts):
            scope = scope.parent
        raise UndecidedMask(
            all_of(part for part in parts if part.free & scope.variables) if scope.parent else condition
        )

    def check_inside(self, scope: Scope, term: Term) -> None:
        """The jumps that an integer or a condition depends on."""
        if term.ops.isdisjoint(_FROM_FLOATS):
            return
        if term.sort is Sort.REAL:
            self(scope, term)
        elif term.op is TermOp.COMPARE:
            self.test(scope, term)
        elif term.op is TermOp.TRUNCATE:
            jumps.check_whole(self.side, scope, "floor", term.args[0], self(scope, term.args[0]))
        elif term.op is TermOp.UNKNOWN:
            raise self._unmodelled(term)
        elif term.op is TermOp.OPAQUE and term.name.startswith(POSITION):
            self._check_ranked(scope, term.args[0])
            for index in term.args[1:]:
                self.check_inside(scope, index)
        elif term.op is TermOp.SELECT and isinstance(test := self.test(scope, term.args[0]), bool):
            self.check_inside(scope, term.args[1 if test else 2])
        elif term.op in BINDERS:
            [*self.over(scope, term, self.check_inside)]
        else:
            for arg in term.args:
                self.check_inside(scope, arg)

    def _check_ranked(self, scope: Scope, best: Term) -> None:
        for member in self._members(scope, best.args[0] if best.op is TermOp.NEGATIVE else best):
            jumps.check_ranked(self.side, member.scope, member.estimate)

    # Reductions.

    def over(
        self, scope: Scope, reduction: Term, visit: Callable[[Scope, Term], T]
    ) -> Iterator[tuple[Scope, tuple[Term, ...], Term, T]]:
        """Visits the body on each part of the set in which its masks are decided. Tests of floats join the body."""
        variables, where, body = unbind(reduction, scope.facts.free)
        tests = all_of(part for part in conjuncts(where) if not is_integer_only(part))
        neutral = ZERO if reduction.sort is Sort.INT else _NEUTRAL.get(reduction.op, ZERO)  # Only jumps matter in one.
        body = select(tests, body, neutral) if tests is not TRUE else body
        pending = [scope.facts.simplify(all_of(filter(is_integer_only, conjuncts(where))))]
        while pending:
            where = pending.pop()
            if not variables and not self._mask(scope, where):
                continue
            inner = Scope(scope.facts.assume(where), scope, frozenset(variables))
            if where is FALSE or (not self.keeps_masks and inner.facts.is_empty()):
                continue
            location = self.side.location
            try:
                result = visit(inner, body)
            except Undefined:  # If any point gets here, the whole is NaN.
                self.side.location = location
                if scope.facts.proves(scope.facts.simplify(exists(variables, where))):
                    raise
            except UndecidedMask as mask:
                if mask.condition.free.isdisjoint(variables):
                    raise
                self.count_split()
                self.side.location = location
                pending += [where & ~mask.condition, where & mask.condition]
            else:
                yield inner, variables, where, result

    def count_split(self) -> None:
        self.splits += 1
        if self.splits > LIMITS.mask_splits:
            raise self.side.stop(Hazard.UNMODELLED, LIMITS.more_than("mask_splits", "cases of masks"))

    def _sum_over(self, scope: Scope, term: Term) -> Estimate:
        parts = [self._total(scope, *part) for part in self.over(scope, term, self)]
        suspects = list(self.side.suspects)
        total = arithmetic.add(self.side, scope, parts)
        self.side.suspects[:] = suspects
        # One with both signs counts as large as its terms, even as a factor.
        return arithmetic.with_factor(self.side, scope, total) if total.bound.tight else replace(total, as_factor=None)

    def _total(self, scope: Scope, inner: Scope, variables: tuple[Term, ...], where: Term, e: Estimate) -> Estimate:
        if e.is_zero or (e.is_infinite and self._mask(scope, exists(variables, where))):
            return e
        if e.is_infinite:
            return NOUGHT
        e = e if e.span.sign else self.side.finite(inner, e)
        count = products.points(inner.facts, variables)
        least = float(bool(e.span.least) and scope.facts.proves(scope.facts.simplify(exists(variables, where))))
        fixed = {part: weight for part, weight in e.bound.drift.items() if part.free.isdisjoint(variables)}
        bound = e.bound.keeping(fixed).mapped(partial(reals.total, variables, where))
        return Estimate(
            reals.total(variables, where, e.value),
            e.span.times(Range(least, count)),
            replace(bound, tight=bound.tight and bool(e.span.sign)),
            e.count,
            ranges.product(e.tiny, count),
            e.typical,
            e.overflow,
            is_whole=e.is_whole,
            terms=count,
            slope=e.slope,
            shifts=tuple(shift for shift in e.shifts if shift.value.free.isdisjoint(variables)),
        )

    def _product_over(self, scope: Scope, term: Term) -> Estimate:
        parts = (
            products.product(self.side, inner, variables, where, e, products.points(inner.facts, variables))
            for inner, variables, where, e in self.over(scope, term, self)
            if e.value is not ONE or not e.is_exact
        )
        return reduce(partial(arithmetic.multiply, self.side, scope), parts, self._number(scope, ONE))

    def _members(self, scope: Scope, term: Term) -> list[Member]:
        if term.op is TermOp.REAL_MAX and not _is_absolute(term):
            return [member for arg in term.args for member in self._members(scope, arg)]
        if term.op is TermOp.SELECT and isinstance(test := self.test(scope, term.args[0]), bool):
            return self._members(scope, term.args[1 if test else 2])
        if term.op is not TermOp.MAX_OVER or term.sort is not Sort.REAL:
            return [Member(scope, (), TRUE, self(scope, term))]
        parts = self.over(scope, term, self._members)
        return [
            m._replace(variables=(*more, *m.variables), where=where & m.where)
            for _, more, where, own in parts
            for m in own
        ]

    def _maximum(self, scope: Scope, term: Term) -> Estimate:
        side = self.side
        if _is_absolute(term):
            return functions.absolute(
                side, scope, self(scope, next(a for a in term.args if a.op is not TermOp.NEGATIVE))
            )
        members = self._members(scope, term)
        result = maxima.maximum(side, scope, members)
        if result.peak and len(members) == 2 and not any(m.variables for m in members):
            (a, b), tensors = (m.estimate for m in members), frozenset(tensors_read(term))
            if side.setting.by_branches and not isinstance(test := self._order(scope, a, b, tensors), bool):
                return replace(result, bound=jumps.choose(test, b, a).bound)
            if side.is_reference:
                side.ledger.tests.add(tensors)
        return result

    def _order(self, scope: Scope, a: Estimate, b: Estimate, tensors: frozenset[str]) -> Test | bool:
        """A maximum is continuous, so its test may go either way."""
        return jumps.compare(self.side, scope, "<", a, b, tensors if self.side.is_reference else frozenset())


@memoised(1 << 10)
def _plainest(facts: Facts, index: Term) -> Term:
    """t - 3 for 16 * (t // 16) - 1, where t % 16 is 2. An output's index may have been taken apart so."""
    if TermOp.FLOORDIV in index.ops and index.op is TermOp.POLYNOMIAL:
        for variable in ordered(v for v in index.free if v.name[0] == "$"):
            if (gap := facts.bounds(index - variable)).lo == gap.hi:
                return variable + int(gap.lo)
    return index


def _is_absolute(term: Term) -> bool:
    return term.op is TermOp.REAL_MAX and len(term.args) == 2 and reals.negative(term.args[0]) is term.args[1]


def _as_exists(condition: Term) -> Term | None:
    """An EXISTS, or a count that is compared with 1."""
    if condition.op is TermOp.NONNEGATIVE and (count := condition.args[0] + 1).op in (TermOp.SUM_OVER, TermOp.WRAP):
        variables, where, body = unbind(count := count.args[0] if count.op is TermOp.WRAP else count)
        if count.op is TermOp.SUM_OVER and body.op is TermOp.SELECT and body.args[1:] == (ONE, ZERO):
            condition = exists(variables, where & body.args[0])
    return condition if condition.op is TermOp.EXISTS else None


def _is_refined(scope: Scope, term: Term) -> bool:
    return scope.known is not None and _contains(term, scope.known[0])


@lru_cache(maxsize=1 << 12)
def _contains(term: Term, part: Term) -> bool:
    return term is part or (part.ops <= term.ops and any(_contains(arg, part) for arg in term.args))


_FROM_FLOATS = frozenset({TermOp.COMPARE, TermOp.TRUNCATE, TermOp.UNKNOWN, TermOp.OPAQUE})
_NEUTRAL = {
    TermOp.SUM_OVER: ZERO,
    TermOp.MAX_OVER: reals.MINUS_INFINITY,
    TermOp.PRODUCT_OVER: ONE,
    TermOp.EXISTS: FALSE,
}
_FOR_INTEGERS = frozenset({TermOp.CONST, TermOp.SELECT})
_Rule = Callable[[Evaluator, Scope, Term], Estimate]
_RULES: dict[TermOp, _Rule] = {
    **dict.fromkeys((TermOp.CONST, TermOp.LITERAL, TermOp.PI), Evaluator._number),
    **dict.fromkeys((TermOp.POLYNOMIAL, TermOp.MONOMIAL, TermOp.GROUP), Evaluator._of_sizes),
    **dict.fromkeys((TermOp.EXP, TermOp.LOG, TermOp.FUNCTION), Evaluator._function),
    **dict.fromkeys((TermOp.REAL_MAX, TermOp.MAX_OVER), Evaluator._maximum),
    TermOp.INFINITY: lambda self, scope, term: infinity(term.integer),
    TermOp.UNKNOWN: Evaluator._unknown,
    TermOp.NAN: Evaluator._nan,
    TermOp.READ: Evaluator._element,
    TermOp.ADD: Evaluator._add,
    TermOp.MULTIPLY: Evaluator._multiply,
    TermOp.NEGATIVE: lambda self, scope, term: arithmetic.negative(self(scope, term.args[0])),
    TermOp.POWER: lambda self, scope, term: functions.power(self.side, scope, self(scope, term.args[0]), term.number),
    TermOp.FLOAT: Evaluator._float,
    TermOp.SELECT: Evaluator._select,
    TermOp.SUM_OVER: Evaluator._sum_over,
    TermOp.PRODUCT_OVER: Evaluator._product_over,
}
