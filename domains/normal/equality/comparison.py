"""Proves that a term is defined and equals a formula wherever the formula is defined."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from itertools import chain, combinations, count, islice

from formalera.domains.core.limits import LIMITS
from formalera.domains.normal.equality import gaps
from formalera.domains.normal.equality.coefficients import by_coefficients, has_long_weights
from formalera.domains.normal.equality.poles import Ranges, may_miss_a_pole
from formalera.domains.normal.equality.stages import Staged
from formalera.domains.normal.equality.summands import named_alike
from formalera.domains.normal.equality.unrolling import Taps, Unrolled, interleaves, is_dilated
from formalera.domains.normal.form import Normaliser
from formalera.domains.normal.reductions.sums import alike
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.rules.algebra import ALGEBRA
from formalera.domains.rules.guards import GUARDS
from formalera.domains.rules.positions import INDEXING, POSITIONS
from formalera.domains.rules.rewriter import Rewriter
from formalera.domains.rules.underflow import Underflow
from formalera.domains.terms import FALSE, TRUE, ZERO, Sort, Term, TermOp, reals, select
from formalera.domains.terms.cases import case_conditions, has_bound_variable, tensors_read
from formalera.domains.terms.core import BINDERS, rewritten, subterms, unbind
from formalera.domains.terms.integers import with_unsigned_alike
from formalera.domains.terms.logic import exists, truth
from formalera.domains.terms.printing import show
from formalera.domains.values.definedness import absorbed, extended
from formalera.domains.values.extents import extents

_NONLINEAR = frozenset({TermOp.EXP, TermOp.LOG, TermOp.REAL_MAX, TermOp.COMPARE, TermOp.POWER, TermOp.FUNCTION})


@dataclass(frozen=True, slots=True)
class OpenCase:
    """Integer points at which equality was not proved. It may still hold there."""

    condition: Term
    reason: str
    hint: Mapping[Term, Fraction] = field(default_factory=dict)  # Values of reads worth trying.


class Comparison:
    def __init__(
        self, facts: Facts, term: Term, formula: Term, normal: Normaliser | None = None, *, lemma: bool = False
    ) -> None:
        """The lemmas of a proof share its normaliser's rules and its reading of literals."""
        term, formula = with_unsigned_alike(term), with_unsigned_alike(formula)
        self._facts, self._written, self._is_lemma = facts, (term, formula), lemma
        self._normal = normal or Normaliser(formula, facts)
        self._guarded = self._normal.rewritten(GUARDS, facts, term)
        self._term, self._formula = extended(self._guarded), extended(formula)
        # A spec may have a value where it is undefined here. The term must then at least be undefined too.
        unmatched = absorbed(formula, tested=False) & ~self._term.undefined
        self._unknown = FALSE if lemma else _by_signs(facts, unmatched | absorbed(formula, tested=True))

    def note_nonnegative(self, tensors: Set[str]) -> None:
        """Inputs that are declared so, as a variance is, keep a divisor from 0."""

        def floored(read: Term) -> Term:
            return reals.maximum(read, ZERO) if read.name in tensors and read.sort is Sort.REAL else read

        def decided(test: Term) -> Term:
            if test.height or tensors.isdisjoint(tensors_read(test)):
                return test
            outcome = self._normal.normalise_tiled(self._facts, rewritten(test, TermOp.READ, floored))
            return outcome if outcome in (TRUE, FALSE) else test

        if tensors:
            self._unknown = rewritten(self._unknown, TermOp.COMPARE, decided)
            self._term = replace(self._term, undefined=rewritten(self._term.undefined, TermOp.COMPARE, decided))

    def holds_if_positive(self, tensors: Set[str]) -> bool:
        """A positive number is the exponential of some other, and the normal form knows the sign of that."""

        def raised(read: Term) -> Term:
            return reals.exp(read) if read.name in tensors and read.sort is Sort.REAL else read

        if tensors.isdisjoint(tensors_read(self._written[1])):
            return False
        term, formula = (rewritten(side, TermOp.READ, raised) for side in self._written)
        other = Comparison(self._facts, term, formula, self._normal.new(Normaliser), lemma=self._is_lemma)
        return other._holds(other._normal, solver=False)

    def of(self, term: Term) -> Comparison:
        """Of another term with the same formula. What it assumes counts for this one."""
        return Comparison(self._facts, term, self._written[1], self._normal, lemma=self._is_lemma)

    def open_cases(self) -> list[OpenCase]:
        """An empty list is a proof."""
        if self._is_written_alike() or self._holds_by_coefficients():
            return []
        taps = self._tap_by_tap()
        attempts = (self._holds(normal, solver=solver) for normal, solver in self._attempts())
        if taps is None and (self._holds_term_by_term() or any(attempts)):
            return []
        try:
            found = self._compare(taps or self._normal, self._facts, count(), solver=True)
            cases = list(islice(found, LIMITS.open_cases + 1))
        except powers.TooLarge:
            return [OpenCase(self._facts.condition, f"the expanded formula is too large {LIMITS.cite('monomials')}")]
        return cases[: LIMITS.open_cases] + [
            OpenCase(self._facts.condition, case.reason) for case in cases[LIMITS.open_cases :]
        ]

    def open_poles(self, ranges: Ranges) -> list[OpenCase]:
        """`open_cases` asks nothing where the formula divides by 0. This asks for an infinity where that gives one."""
        with suppress(powers.TooLarge):
            if not may_miss_a_pole(self._normal, self._facts, self._guarded, self._written[1], ranges):
                return []
        return [OpenCase(self._facts.condition, "it may differ where the spec divides by 0 and is infinite")]

    def holds_after_underflow(self, ranges: Mapping[str, float]) -> bool:
        """Whether the two are equal but for weights that floats cannot hold, given the magnitudes of the inputs."""
        plain, underflow = self._normal, Underflow(ranges)
        rewriter = Rewriter(plain.rewriter.loaded, ALGEBRA + underflow.rules)
        normal = Normaliser(plain.formula, plain.given, rewriter, plain.literals)
        holds = TermOp.EXP in self._term.real.ops and self._holds(normal, solver=False) and underflow.is_justified
        plain.rewriter.used |= rewriter.used if holds else {}
        return holds

    def assumptions(self) -> Iterator[str]:
        """What the proof so far rests on: those of the rules that fired, and the literals read as constants."""
        yield from dict.fromkeys(rule.assumption for rule in self._normal.rewriter.used if rule.assumption)
        for written, constant in self._normal.literals.readings.items():
            yield f"the literal {written!r} is read as exactly {show(constant)}"

    def _is_written_alike(self) -> bool:
        """A long chain is often the spec's own, once its masks are gone."""
        term, formula = self._written
        is_long = _depth(formula) > LIMITS.expanded_depth
        return is_long and self._unknown is FALSE and self._facts.simplify(term) is self._facts.simplify(formula)

    def _holds_by_coefficients(self) -> bool:
        if not has_long_weights(self._formula.real):
            return False
        for facts, a, b in by_coefficients(self._facts, self._term.real, self._formula.real):
            part = copy(self)
            part._facts, part._term, part._formula = facts, replace(self._term, real=a), replace(self._formula, real=b)
            if b is self._formula.real or not part._holds(self._normal.new(Normaliser), solver=True):
                return False
        return True

    def _tap_by_tap(self) -> Normaliser | None:
        """For a kernel that has unrolled a padded window, if most of its taps cancel. Only the others need cases."""
        term, formula = self._term.real, self._formula.real
        if TermOp.SUM_OVER not in formula.ops or _reads(term) < _reads(formula) + LIMITS.unrolled_taps:
            return None
        with suppress(powers.TooLarge):
            gap = self._gap(taps := self._normal.new(Taps), self._facts)
            is_short = 2 * _reads(gap) < _reads(term) and TermOp.SUM_OVER not in gap.ops
            return taps if is_short or powers.numerator(gap) is ZERO else None
        return None

    def _holds_term_by_term(self) -> bool:
        def equal(facts: Facts, term: Term, formula: Term, *, lemma: bool = True) -> bool:
            other = Comparison(facts, term, formula, self._normal.new(Normaliser), lemma=lemma)
            return other._holds(other._normal, solver=True)

        named = named_alike(self._facts, *self._written, equal)
        return named is not None and equal(self._facts, *named, lemma=self._is_lemma)

    def _attempts(self) -> Iterator[tuple[Normaliser, bool]]:
        """What to try before the full expansion with Z3, which is slow to fail; and whether each may use Z3."""
        plain, depth = self._normal, _depth(self._formula.real)
        staged = Staged(plain)
        has_taps = _reads(self._term.real) > _reads(self._formula.real)
        skips = has_taps and interleaves(self._term.real)
        if depth > LIMITS.expanded_depth:
            yield staged, True
        if skips:
            yield plain.new(Unrolled), True
        if TermOp.READ in self._formula.real.ops:
            yield plain, depth < 2
        is_short = plain.reductions.has_short_range or any(map(is_dilated, subterms(self._formula.real, *BINDERS)))
        if is_short and has_taps and not skips and not has_long_weights(self._formula.real):
            yield plain.new(Unrolled), True
        if 1 < depth <= LIMITS.expanded_depth:
            yield staged, True

    def _holds(self, normal: Normaliser, *, solver: bool) -> bool:
        with suppress(powers.TooLarge):
            return next(self._compare(normal, self._facts, count(), solver=solver), None) is None
        return False

    def _gap(self, normal: Normaliser, facts: Facts) -> Term:
        """The formula goes first, so that equal sets are written as it writes them."""
        expected = normal.normalise(facts, self._formula.real)
        return normal.reductions.close(facts, normal.normalise(facts, self._term.real) - expected)

    def _compare(self, normal: Normaliser, facts: Facts, cases: Iterator[int], *, solver: bool) -> Iterator[OpenCase]:
        term, formula, gap = self._term, self._formula, self._gap(normal, facts)
        finite = normal.normalise_tiled(facts, ~formula.infinite)
        wrong_infinity = select(formula.minus, ~term.minus, select(formula.plus, ~term.plus, term.infinite))
        fault = normal.normalise_tiled(facts, term.undefined | wrong_infinity)
        unknown = normal.normalise_tiled(facts, self._unknown)
        if unknown is not FALSE and not gaps.is_impossible(normal, facts, unknown):
            yield OpenCase(facts.condition, "the spec goes on after a division by 0 or a NaN, which is not modelled")
            return
        if gap is ZERO and fault is FALSE:
            return
        defined = normal.normalise_tiled(facts, ~formula.undefined)
        if (gap is ZERO or finite is FALSE) and facts.assume(defined).proves(~fault):
            return
        splits = chain(case_conditions(gap), case_conditions(fault), _set_differences(facts, gap))
        split = next((c for c in splits if facts.decide(c) is None), None)
        if split is not None and next(cases) < LIMITS.case_splits:
            yield from self._compare(normal, facts.assume(split), cases, solver=solver)
            yield from self._compare(normal, facts.assume(~split), cases, solver=solver)
            return
        tried = solver or powers.numerator(gap) is ZERO
        proved, hint = gaps.prove_zero(normal, facts, gap, defined & fault, defined & finite) if tried else (False, {})
        if not proved:
            reason = "it may be undefined where the spec is not" if gap is ZERO else "its formula is not the spec's"
            yield OpenCase(facts.condition, reason, hint)


class LemmaProver(Normaliser):
    """A prover whose `equal` is a whole comparison: `a` is defined and equals `b`, wherever `b` is defined."""

    def equal(self, facts: Facts, a: Term, b: Term) -> bool:
        return not Comparison(facts, a, b, self, lemma=True).open_cases()

    def with_keys(self, facts: Facts, term: Term) -> Term:
        """Rewrites each position of a maximum that is used as a value."""
        return self.rewritten(POSITIONS, facts, term, INDEXING)


def _by_signs(facts: Facts, condition: Term) -> Term:
    """A variance plus an epsilon is positive as it is written. Its normal form no longer shows that."""

    def decided(test: Term) -> Term:
        (left, right), relation = test.args, test.comparison.relation
        other = right if left is ZERO else left if right is ZERO else ZERO
        if test.comparison.on_machine or not other.height or not extents(facts, {})(other).lo > 0:
            return test
        return truth(left is ZERO and relation != "==")

    return rewritten(condition, TermOp.COMPARE, decided)


@lru_cache(maxsize=1 << 12)
def _depth(term: Term) -> int:
    """How deeply nonlinear functions of the inputs nest. A sum between two counts as well."""
    below = max(map(_depth, term.args), default=0)
    is_nonlinear = term.op in _NONLINEAR and TermOp.READ in term.ops
    return below + (is_nonlinear or (term.op is TermOp.SUM_OVER and below > 0))


def _reads(term: Term) -> int:
    return sum(1 for _ in subterms(term, TermOp.READ))


def _set_differences(facts: Facts, gap: Term) -> Iterator[Term]:
    """Conditions under which a reduction has points, or two of one body have different ones."""
    found = subterms(gap, TermOp.SUM_OVER, TermOp.MAX_OVER, TermOp.PRODUCT_OVER)
    reductions = [t for t in found if not has_bound_variable(t)]
    for a, b in combinations(reductions, 2):
        if pair := alike(facts, a, b):
            r, other = pair
            yield exists(r.variables, r.where & ~other) | exists(r.variables, other & ~r.where)
    for reduction in reductions:
        yield exists(*unbind(reduction, facts.free)[:2])
