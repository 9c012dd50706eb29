"""What a conjunction of conditions implies: by intervals, then isl, then scaling."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from typing import Self, TypeVar

from formalera.domains import proof_log
from formalera.domains.core.interval import NOTHING, Interval
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.memo import lazy, memoised
from formalera.domains.polyhedra import branching, scaling
from formalera.domains.polyhedra.box import Box
from formalera.domains.polyhedra.equations import defined_sizes, with_equal_factors_merged
from formalera.domains.polyhedra.groups import Group, regrouped, related_to, scope
from formalera.domains.polyhedra.instances import denies_an_element, instantiated
from formalera.domains.polyhedra.products import with_products_named
from formalera.domains.polyhedra.relaxation import UNIVERSE, Relaxation, extremes
from formalera.domains.polyhedra.samples import Samples
from formalera.domains.terms import FALSE, TRUE, Term, TermOp, all_of, equal, var
from formalera.domains.terms.core import is_size, ordered, replace, subterms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.theories.computed import has_axioms
from formalera.domains.theories.offsets import Offsets, bounds_in

C = TypeVar("C", bound="Conjunction")


class Conjunction:
    """Immutable. Its answers are sound but incomplete: what is not proved may still be true."""

    def __init__(self, parent: Conjunction | None, added: Term) -> None:
        self._parent, self._added = parent, added
        self.conditions: frozenset[Term] = frozenset(conjuncts(added)).union(parent.conditions if parent else ())
        self.free: frozenset[Term] = added.free | parent.free if parent else added.free

    @classmethod
    def of(cls, condition: Term) -> Self:
        return _extend(cls, None, condition)

    def assume(self, condition: Term) -> Self:
        new = [part for part in conjuncts(condition) if part not in self.conditions]
        return _extend(type(self), self, all_of(new)) if new else self

    @property
    def condition(self) -> Term:
        return all_of(self.conditions)

    def around(self, term: Term) -> Conjunction:
        """Without the latest conditions, as long as they are about indices that the term does not have."""
        foreign = (any(not is_size(v) for v in part.free - term.free) for part in conjuncts(self._added))
        return self._parent.around(term) if self._parent and all(foreign) else self

    @lazy
    def box(self) -> Box:
        before = self._parent.box if self._parent else Box({})
        box = before.narrowed(conjuncts(self._added))
        # With M == 1, an earlier row < M says more.
        fixed = (v for v in self._added.free if is_size(v) and (span := box.bounds(v)).lo == span.hi)
        return box.narrowed(ordered(self.conditions)) if any(box.bounds(v) != before.bounds(v) for v in fixed) else box

    @lazy
    def pinned(self) -> frozenset[Term]:
        """The variables that evidently have one value."""
        return frozenset(v for v in self.free if (span := self.box.bounds(v)).lo == span.hi)

    @lazy
    def defined(self) -> Mapping[Term, Term]:
        """The sizes that are formulas of other sizes."""
        return defined_sizes(self._parent.defined if self._parent else {}, conjuncts(self._added))

    @lazy
    def denies_elements(self) -> bool:
        inherited = self._parent is not None and self._parent.denies_elements
        return inherited or any(map(denies_an_element, conjuncts(self._added)))

    @lazy
    def has_offsets(self) -> bool:
        inherited = self._parent is not None and self._parent.has_offsets
        return inherited or any(isinstance(t.data, Offsets) for t in subterms(self._added, TermOp.BOUNDED))

    @lazy
    def relaxation(self) -> Relaxation:
        return (self._parent.relaxation if self._parent else UNIVERSE).restricted(self._added)

    @lazy
    def samples(self) -> Samples:
        return (self._parent.samples if self._parent else Samples()).restricted(self._added, self.box)

    @lazy
    def groups(self) -> tuple[Group, ...]:
        """The conditions, in sets that have no unknown in common."""
        return regrouped(self._parent.groups if self._parent else (), conjuncts(self._added))

    def is_empty(self) -> bool:
        return self.proves(FALSE)

    def is_evidently_empty(self) -> bool:
        """By intervals and linear reasoning alone."""
        return any(self.box.decide(part) is False for part in self.conditions) or not self.relaxation.pieces

    def proves(self, condition: Term) -> bool:
        parts = conjuncts(condition)
        # A part that is true and hard must not be tried before one that a sample refutes.
        may_be_hard = len(parts) > 1 and TermOp.MONOMIAL in condition.ops
        if may_be_hard and self.samples.restricted(~condition, self.box).has_point:
            return False
        return all(_proves(self, part) for part in parts)

    def decide(self, condition: Term) -> bool | None:
        quick = self.box.decide(condition)
        if quick is not None:
            return quick
        return True if self.proves(condition) else False if self.proves(~condition) else None

    def bounds(self, term: Term) -> Interval:
        """A range for an integer term: the exact one where the facts are linear."""
        quick = self.box.bounds(term)
        if quick.lo == quick.hi:
            return quick
        variable, hull = var("?value"), NOTHING
        for piece in self.relaxation.restricted(equal(variable, term)).pieces:
            hull |= extremes(piece, variable)
        span = hull & quick
        if span.hi == inf and TermOp.MONOMIAL in self.condition.ops and self.proves(term <= 2**32):
            # A product hides its factor from the relaxation, as in k * S < G * S. A proof multiplies the facts out.
            return span & Interval(-inf, 2 ** bisect_left(range(32), True, key=lambda n: self.proves(term <= 2**n)))
        return span


@memoised(1 << 11)
def _extend(kind: type[C], parent: C | None, added: Term) -> C:
    return kind(parent, added)


def has_large_constant(condition: Term) -> bool:
    return any(abs(c) > 1 << 16 for poly in subterms(condition, TermOp.POLYNOMIAL) for c in poly.data)


@memoised(1 << 14)
def _proves(facts: Conjunction, condition: Term) -> bool:
    if condition in facts.conditions or facts.box.decide(condition):
        return True
    # The other groups matter only if one has no point. So regions and configs that differ there share the answer.
    related, others = related_to(facts.groups, condition)
    holds = _follows(related, condition) or any(_follows(other, FALSE) for other in others)
    if holds:
        proof_log.step("", facts.conditions, condition, TRUE, "isl")
    return holds


@memoised(1 << 11)
def _slice(conditions: frozenset[Term]) -> Conjunction:
    """Built from the outer scopes inward, so that slices which differ only within have one parent."""
    inmost = max(map(scope, conditions), default=0)
    outer = frozenset([part for part in conditions if scope(part) < inmost])
    return _extend(Conjunction, _slice(outer) if outer else None, all_of(conditions - outer))


@memoised(1 << 14)
def _follows(conditions: frozenset[Term], condition: Term) -> bool:
    if named := with_products_named(conditions, condition):
        return _proves(_slice(named[0]), named[1])
    facts = _slice(conditions)
    if has_axioms(negation := facts.condition & ~condition):
        if branching.refutes(negation):
            return True
        if negation.ops.isdisjoint({TermOp.MONOMIAL, TermOp.EXISTS}):
            return False
    return _by_isl(facts, condition) or _by_instances(facts, condition)


def _by_isl(facts: Conjunction, condition: Term) -> bool:
    if facts.has_offsets and facts.samples.restricted(~condition, facts.box).has_point:
        return False  # Their cases are slow to build.
    relaxation = facts.relaxation.restricted(~condition)
    if not relaxation.pieces or all(d.op is not TermOp.MONOMIAL for d in relaxation.dimensions):
        return not relaxation.pieces
    if facts.samples.restricted(~condition, facts.box).has_point:
        return False
    negation = facts.condition & ~condition
    if any(map(facts.box.refutes_after_shifting, conjuncts(negation))):
        return True
    huge = all_of(filter(has_large_constant, facts.conditions if condition is FALSE else [condition]))
    large = huge is not TRUE
    if large and facts.is_evidently_empty():
        return True
    if large and Samples().restricted(negation, facts.box, high=huge.free).has_point:  # Try the largest sizes.
        return False
    values = (equal(v, int(facts.box.bounds(v).lo)) for v in facts.pinned)
    merged = with_equal_factors_merged(negation & all_of(values))
    if merged is not negation and _by_scaling(facts.of(merged).relaxation, facts.box, large=large):
        return True
    return _by_scaling(relaxation, facts.box, partial(_by_cases, facts, negation, relaxation), large=large)


def _by_instances(facts: Conjunction, condition: Term) -> bool:
    if not (facts.denies_elements or (TermOp.READ in condition.ops and TermOp.EXISTS in condition.ops)):
        return False
    if (weaker := instantiated(facts.condition & ~condition)) is None:
        return False
    new = all_of(part for part in conjuncts(weaker) if part not in facts.conditions)
    return not facts.samples.restricted(new, facts.box).has_point and _by_isl(facts.of(weaker), FALSE)


def _by_scaling(
    relaxation: Relaxation, box: Box, otherwise: Callable[[], bool] = lambda: False, *, large: bool
) -> bool:
    """A quotient is defined by a product, so its sign, which scaling needs, has to come from the intervals."""
    quotients = (d for d in relaxation.dimensions if d.op is TermOp.FLOORDIV and d.args[1].op is not TermOp.CONST)
    signs = all_of(q >= 0 for q in quotients if box.bounds(q).lo >= 0 or _divides_a_length(relaxation, box, q))
    return scaling.refutes(relaxation if signs is TRUE else relaxation.restricted(signs), otherwise, large=large)


def _divides_a_length(relaxation: Relaxation, box: Box, quotient: Term) -> bool:
    """The intervals do not see that the difference of two offsets is not negative."""
    n, d = quotient.args
    return bool(bounds_in(n)) and box.bounds(d).lo > 0 and not relaxation.restricted(n < 0).pieces


def _by_cases(facts: Conjunction, condition: Term, relaxation: Relaxation) -> bool:
    """Refutes a condition that multiplies by a minimum or a maximum, which is a polynomial in each case."""
    products = (d for d in relaxation.dimensions if d.op is TermOp.MONOMIAL)
    factors = (atom for product in products for atom in product.args if atom.free <= condition.free)
    extreme = next((atom for atom in factors if atom.op in (TermOp.MIN, TermOp.MAX)), None)
    if extreme is None or sum(d.op in (TermOp.MIN, TermOp.MAX) for d in relaxation.dimensions) > LIMITS.split_extremes:
        return False
    cases = [(a, a <= b if extreme.op is TermOp.MIN else a >= b) for a, b in (extreme.args, extreme.args[::-1])]
    return all(facts.of(replace(condition, {extreme: value}) & side).is_empty() for value, side in cases)
