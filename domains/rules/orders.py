"""Gives a spec's ranking and a kernel's one name: `order(k)`, the point with the k-th greatest key.

The rest of the proof takes that for any integer in its range. A kernel may get it from torch, or round by round:

    the greatest key, without the points order(0) .. order(r - 1), is key(order(r)),

and the first point that has it is order(r), if ties go to the first in every round. Likewise for the last. Where the
spec leaves ties open, its order is taken to be the kernel's. That has to be one and the same for all outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import permutations
from typing import Literal, NamedTuple

from formalera.domains import proof_log
from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.monotone import cores
from formalera.domains.rules.positions import SIGNS, attaining, one_lane
from formalera.domains.rules.powers import TooLarge
from formalera.domains.rules.rule import Prover
from formalera.domains.terms import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Cause,
    Sort,
    Term,
    TermOp,
    all_of,
    const,
    equal,
    reals,
    select,
)
from formalera.domains.terms.cases import is_integer_only, number_of, outline, tensors_read
from formalera.domains.terms.core import BINDERS, fresh, ordered, rebind, rebuild, replace, substitute, subterms, unbind
from formalera.domains.terms.integers import within
from formalera.domains.terms.logic import conjuncts, within_box
from formalera.domains.values.definedness import extended
from formalera.domains.values.magnitudes import MAGNITUDES
from formalera.domains.values.term_values import TermValues

ORDER = "order "  # Starts the name of an OPAQUE integer.
Choices = dict[object, object]  # How the kernel has settled what the spec's calls leave open.
# What becomes of the greatest key of all: it stays a maximum, is key(order(0)), or is the maximum of those taken.
Top = Literal["kept", "first", "of those taken"]
_OF_INTEREST = frozenset({TermOp.PLACE, TermOp.MAX_OVER, TermOp.OPAQUE})
_NO_ROUND = Cause(reals.UNMODELLED, "a maximum is not proved to be a round of the spec's top-k")
_TIES = {-1: "first", 1: "last"}


class Keys(NamedTuple):
    """A kernel's key, and the equal one of the spec."""

    facts: Facts
    kernel: Term
    spec: Term


@dataclass(eq=False)
class _Order:
    name: str
    point: Term
    length: Term
    key: Term
    outer: tuple[Term, ...]  # The bound variables that it depends on.
    calls: set[tuple[str, Term]] = field(default_factory=set)  # The spec's, each with its ties and its count.


class _Bound(NamedTuple):
    """An order, at some values of its outer variables."""

    order: _Order
    values: tuple[Term, ...]

    def of(self, term: Term, point: Term = ZERO) -> Term:
        return substitute(term, dict(zip((self.order.point, *self.order.outer), (point, *self.values), strict=True)))

    def at(self, k: Term) -> Term:
        return within(reals.opaque(self.order.name, (*self.values, k), Sort.INT), 0, self.of(self.order.length) - 1)


class _Round(NamedTuple):
    bound: _Bound
    rank: int
    key: Term  # The kernel's own.
    pad_may_tie: bool


@dataclass(eq=False)
class _Scope:
    facts: Facts
    variables: tuple[Term, ...] = ()
    parent: _Scope | None = None
    done: dict[Term, Term] = field(default_factory=dict)

    def inside(self, variables: tuple[Term, ...], where: Term) -> _Scope:
        return _Scope(self.facts.assume(all_of(filter(is_integer_only, conjuncts(where)))), variables, self)

    @property
    def bound(self) -> frozenset[Term]:
        return self.parent.bound.union(self.variables) if self.parent else frozenset()

    @property
    def taken(self) -> frozenset[Term]:
        return self.facts.free | self.bound


class Orders:
    """For one element of one output. The spec goes first."""

    def __init__(
        self,
        facts: Facts,
        prover: Prover,
        choices: Choices,
        ranges: Mapping[str, float],
        plain: Callable[[Term], Term] = lambda term: term,
    ) -> None:
        """`ranges` bounds the inputs' magnitudes, and `plain` reads a term over the reals."""
        self._facts, self._prover, self._choices, self._ranges, self._plain = facts, prover, choices, ranges, plain
        self._orders: list[_Order] = []
        self._own: Choices = {}  # By the order.
        self._is_spec = self._spec_compares = False
        self._top: Top = "kept"
        self.keys: dict[Keys, None] = {}
        self._equal = cache(self._is_equal)

    def of_spec(self, formula: Term) -> Term:
        self._is_spec = True
        self._spec_compares = any(TermOp.COMPARE in t.ops for t in subterms(formula, TermOp.MAX_OVER))
        named = self._visit(_Scope(self._facts), formula)
        self._is_spec = False
        return named

    def of_kernel(self, term: Term, top: Top = "kept") -> Term:
        """With another `top`, it takes what this or `of_spec` has given."""
        self._top = top
        named = self._visit(_Scope(self._facts), term)
        named = reals.unknown(_NO_ROUND, Sort.REAL, ()) if _is_lost(named) else named
        return proof_log.step("the k-th greatest", self._facts.conditions, term, named)

    def _visit(self, scope: _Scope, term: Term) -> Term:
        if _OF_INTEREST.isdisjoint(term.ops) or term.op is TermOp.UNKNOWN:
            return term
        while scope.parent and term.free.isdisjoint(scope.variables):
            scope = scope.parent
        if term not in scope.done:
            check_deadline()
            scope.done[term] = self._rewritten(scope, term)
        return scope.done[term]

    def _rewritten(self, scope: _Scope, term: Term) -> Term:
        if term.op is TermOp.PLACE and (found := self._place(scope, term)) is not None:
            return found
        is_maximum = term.op is TermOp.MAX_OVER and term.binder.arity == 1 and not self._is_spec
        if is_maximum and (found := self._position(scope, term)) is not None:
            return found
        if term.op not in BINDERS:
            rebuilt = rebuild(term, [self._visit(scope, arg) for arg in term.args])
            if rebuilt.op is TermOp.BOUNDED and rebuilt.data is None and _is_order(rebuilt.args[0]):
                return rebuilt.args[0]
            return _by_rank(scope.facts, rebuilt) if rebuilt.op is TermOp.SELECT else rebuilt
        if term.op is TermOp.SCAN:
            return term
        variables, where, body = self._opened(scope, term)
        found_in = self._round(scope, variables[0], where, body) if is_maximum and term.sort is Sort.REAL else None
        if found_in and (found := self._value(scope, variables[0], found_in)) is not None:
            return found
        if is_maximum and TermOp.COMPARE in body.ops and not self._spec_compares:  # It would be slow to fail.
            return reals.unknown(_NO_ROUND, term.sort, (const(term.key), *ordered(term.free)))
        rebuilt = rebind(term, variables, where, body)
        is_sum = rebuilt.op is TermOp.SUM_OVER and TermOp.OPAQUE in body.ops
        return found if is_sum and (found := one_lane(self._prover, scope.facts, rebuilt)) is not None else rebuilt

    def _opened(self, scope: _Scope, binder: Term) -> tuple[tuple[Term, ...], Term, Term]:
        variables, where, body = unbind(binder, scope.taken)
        where = self._visit(scope.inside(variables, TRUE), where)
        return variables, where, self._visit(scope.inside(variables, where), body)

    def _place(self, scope: _Scope, place: Term) -> Term | None:
        (point,), where, key = self._opened(scope, place.args[0])
        k, count = (scope.facts.simplify(self._visit(scope, arg)) for arg in place.args[1:])
        ends = (part.args[0] + point + 1 for part in conjuncts(where) if part.op is TermOp.NONNEGATIVE)
        length = next((end for end in ends if where is within_box([point], [end])), None)
        if length is None:
            return None
        inside = scope.facts.assume(where)
        for bound in self._candidates(scope, key, length):
            if scope.facts.proves(equal(bound.of(bound.order.length), length)):
                own, theirs = inside.simplify(key), inside.simplify(bound.of(bound.order.key, point))
                if own is theirs or (not self._is_spec and self._ranks_alike(inside, point, own, theirs)):
                    break
        else:
            if not self._is_spec:
                return None
            outer = ordered((key.free | length.free) & scope.bound)
            self._orders.append(_Order(f"{ORDER}{len(self._orders)}", point, length, key, outer))
            bound = _Bound(self._orders[-1], outer)
        if self._is_spec:
            bound.order.calls.add((place.data, count))
        return bound.at(k) if self._is_spec or self._settles(bound.order, place.data, count) else None

    def _candidates(self, scope: _Scope, key: Term, extent: Term) -> Iterator[_Bound]:
        outer, read = ordered((key.free | extent.free) & scope.bound), tensors_read(key)
        for order in self._orders:
            if read & tensors_read(order.key) or not tensors_read(order.key):
                yield from (_Bound(order, values) for values in permutations(outer, len(order.outer)))

    def _settles(self, order: _Order, ties: str, count: Term | None = None) -> bool:
        """Whether the order may be one whose ties go so. If it may, it is from now on."""
        way, is_sorted = (ties, count if ties in ("free", "unsorted") else None), ties != "unsorted"
        own: Choices = {(order, "sorted"): is_sorted} | ({} if ties == "unseen" else {order: way})
        shared: Choices = {}
        for wanted, taken in order.calls:
            if (wanted == "first" and ties not in ("first", "unseen")) or not (is_sorted or way == (wanted, taken)):
                return False
            call = taken if taken.op is TermOp.CONST else None  # Calls that may be the same one have one choice.
            shared |= {(call, "sorted"): is_sorted} if wanted == "unsorted" else {}
            shared |= {call: way} if wanted in ("free", "unsorted") and ties != "unseen" else {}
        pairs = (self._own, own), (self._choices, shared)
        if any(known.get(key, value) != value for known, new in pairs for key, value in new.items()):
            return False
        for known, new in pairs:
            known.update(new)
        return True

    def _round(self, scope: _Scope, point: Term, points: Term, x: Term) -> _Round | None:
        """If `x` is the key of an order, but lower than any key at its first few points and in the padding."""
        facts, tests = scope.facts, set(subterms(x, TermOp.ZERO))
        for bound in self._candidates(scope, x, points) if is_integer_only(points) and not _is_lost(x) else ():
            gone: list[Term] = []
            while (test := equal(point, bound.at(const(len(gone))))) in tests:
                gone.append(test)
            length = bound.of(bound.order.length)
            inside, rest = facts.assume(where := within_box([point], [length])), dict.fromkeys(gone, FALSE)
            if not (facts.proves(length > len(gone)) and inside.proves(points)):
                continue
            key, outside = inside.simplify(replace(x, rest)), facts.assume(points & ~where)
            if not self._ranks_alike(inside, point, key, inside.simplify(bound.of(bound.order.key, point))):
                continue
            if all(self._is_below(inside, replace(x, rest | {test: TRUE}), inside, key) for test in gone):
                if outside.is_empty() or self._is_below(outside, replace(x, rest), inside, key):
                    return _Round(bound, len(gone), key, False)
                if self._sign(inside, key) > 0 and self._equal(outside, replace(x, rest), ZERO):
                    return _Round(bound, len(gone), key, True)  # In floats, a positive key may be 0 too.
        return None

    def _value(self, scope: _Scope, point: Term, found: _Round) -> Term | None:
        bound, rank, key, _ = found
        if (not rank and self._top == "kept") or not self._settles(bound.order, "unseen"):
            return None
        counts = [count for _, count in bound.order.calls if count.op is TermOp.CONST and count.number >= 1]
        if not rank and self._top == "of those taken" and counts:
            (k,) = fresh(1, scope.taken | {point})
            if scope.facts.proves(counts[0] <= bound.of(bound.order.length)):
                return reals.max_over([k], within_box([k], counts[:1]), substitute(key, {point: bound.at(k)}))
        return substitute(key, {point: bound.at(const(rank))})

    def _position(self, scope: _Scope, maximum: Term) -> Term | None:
        for own in attaining(scope.facts, maximum):
            (point,), inner = own.variables, scope.inside(own.variables, own.points)
            way = next((way for way in (1, -1) if own.position is point * way), 0)
            for sign in SIGNS if way and point not in scope.bound else ():
                best = sign(own.best)
                if best.op is not TermOp.MAX_OVER or best.sort is not Sort.REAL or best.binder.arity != 1:
                    continue
                found = self._round(scope, point, own.points, self._visit(inner, sign(own.x)))
                (other,), where, body = self._opened(scope, best)
                alike = found and self._round(scope, other, where, body)
                # Rounded values are equal only if they are computed alike.
                if not (found and alike and found[:2] == alike[:2] and outline(found.key) is outline(alike.key)):
                    continue
                if (way < 0 or not found.pad_may_tie) and self._settles(found.bound.order, _TIES[way]):
                    return found.bound.at(const(found.rank)) * way
        return None

    def _ranks_alike(self, facts: Facts, point: Term, own: Term, theirs: Term) -> bool:
        """Both are finite, and the spec's key is a rising function of the kernel's."""
        for core in cores(theirs, point, lambda term: self._sign(facts, term)):
            is_equal = tensors_read(core) == tensors_read(own) and self._equal(facts, own, core)
            if is_equal and self._is_finite(facts, core):
                self.keys[Keys(facts, own, core)] = None
                return core is theirs or self._is_finite(facts, theirs)
        return False

    def _is_finite(self, facts: Facts, key: Term) -> bool:
        value = extended(self._plain(key))
        return self._holds(facts, ~value.undefined & ~value.infinite)

    def _is_below(self, there: Facts, low: Term, inside: Facts, key: Term) -> bool:
        low = there.simplify(self._plain(low))
        if self._holds(there, extended(low).minus & ~extended(low).undefined):
            return True
        if (number := number_of(low)) is None or number >= 0:
            return False
        largest = TermValues(MAGNITUDES, inside, self._ranges)(self._plain(key))
        return 2 * largest < -number or self._sign(inside, key) > 0

    def _sign(self, facts: Facts, term: Term) -> int:
        with suppress(TooLarge):
            signs = self._prover.signs(facts, self._plain(term))
            return next(iter(signs)) if len(signs) == 1 else 0
        return 0

    def _holds(self, facts: Facts, condition: Term) -> bool:
        return condition is TRUE or (condition is not FALSE and self._equal(facts, select(condition, ZERO, ONE), ZERO))

    def _is_equal(self, facts: Facts, a: Term, b: Term) -> bool:
        return a is b or self._prover.equal(facts, self._plain(a), self._plain(b))


def _is_lost(term: Term) -> bool:
    return any(unknown.cause is _NO_ROUND for unknown in subterms(term, TermOp.UNKNOWN))


def _is_order(term: Term) -> bool:
    return term.op is TermOp.BOUNDED and term.args[0].op is TermOp.OPAQUE and term.args[0].name.startswith(ORDER)


def _by_rank(facts: Facts, choice: Term) -> Term:
    """select(k == 0, f(order(0)), select(k == 1, f(order(1)), ...)) is f(order(k))."""
    condition = choice.args[0]
    if TermOp.OPAQUE not in choice.ops or TermOp.OPAQUE in condition.ops or len(condition.free) != 1:
        return choice
    (k,) = condition.free
    if not is_integer_only(condition) or not 0 <= (span := facts.box.bounds(k)).lo < span.hi < LIMITS.ranked_rounds:
        return choice
    ranks = [*map(const, range(int(span.lo), int(span.hi) + 1))]
    last = substitute(choice, {k: ranks[-1]})
    places = (t.args[0] for t in subterms(last, TermOp.BOUNDED) if _is_order(t) and t.args[0].args[-1] is ranks[-1])
    general = replace(last, {place: rebuild(place, [*place.args[:-1], k]) for place in places})
    return general if all(substitute(general, {k: r}) is substitute(choice, {k: r}) for r in ranks) else choice
