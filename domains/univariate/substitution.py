"""Puts the spec's function in place of each function of one value in the kernel that is proved close to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress, takewhile

import numpy as np

from formalera.domains.core.accuracy import Accuracy
from formalera.domains.core.dtypes import F32, F64, DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, Sort, Term, TermOp, core, reals
from formalera.domains.terms.cases import is_masked
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.ops import FloatOperation
from formalera.domains.univariate.constants import spec_constants
from formalera.domains.univariate.guesses import ROUGH, Guesses, Likeness
from formalera.domains.univariate.products import regrouped_floats
from formalera.domains.univariate.ranges import ANY, Range, Ranges, hull_of
from formalera.domains.univariate.shapes import (
    Arguments,
    T,
    applied,
    as_torch_rounds,
    ideal,
    is_pointwise,
    with_rounded_tests,
)
from formalera.domains.univariate.slack import Slack, passed_down
from formalera.domains.values.definedness import extended

_NEAR_MISS = 0.05  # A function this close to the spec's is meant as it, so its worst point is worth a replay.
_USUAL = 16  # How much greater a function may get than it is where the inputs are near 1.
_GROWTH = 16  # More than all the roundings that the proof in floats admits on one path can add to a magnitude.
REAL_FACTOR, FLOAT_FACTOR = 4, 256  # Roundings that a gap may amount to, without and with the kernel's own.


@dataclass(frozen=True, slots=True)
class Piece:
    """A part of the kernel, within `factor` roundings of what took its place. `gaps` states the claim."""

    factor: float
    by_allowance: bool = False  # Whether that takes the absolute error of the spec's tanh, erf, expm1 or log.
    by_slack: bool = False  # Whether it takes a share of the tolerance too, or else of a narrow output's rounding.
    location: Location | None = None


@dataclass(frozen=True, slots=True)
class Miss:
    """A part that looks like the spec's, and is too far from it where `argument` is `at`."""

    argument: Term
    at: float
    location: Location | None = None


@dataclass(frozen=True, slots=True)
class Substitution:
    term: Term  # The kernel as it was, if there are no pieces.
    pieces: tuple[Piece, ...]
    misses: tuple[Miss, ...]
    by_tolerance: bool

    @property
    def factor(self) -> float:
        return max((piece.factor for piece in self.pieces), default=0)


def substituted(
    kernel: Term, spec: Term, ranges: Ranges, output: DType, tolerance: float | None = None, widest: DType = F32
) -> Substitution | None:
    """Over the reals. If the new term equals the spec, the old one is within rounding of it, or within the tolerance.

    No value that is finite exceeds the format `widest`. None if nothing looks like a function of the spec.
    """

    def range_of(t: Term) -> Range:
        # Floats may take a computed value out of its range over the reals, and a branch would see that.
        lo, hi = ranges(t) if t.op is TermOp.READ else ANY
        lo, hi, value = max(lo, -widest.largest), min(hi, widest.largest), extended(t)
        return lo if value.minus is FALSE else -math.inf, hi if value.plus is FALSE else math.inf

    arguments = Arguments(working := F64 if output == F64 else F32, rounds=False)
    search = _Search(arguments.regrouped(spec), arguments, range_of, ranges, working, output, tolerance)
    return search.run(kernel)


def as_the_spec(
    kernel: Term,
    spec: Term,
    range_of: Callable[[Term], Range],
    working: DType,
    output: DType,
    tolerance: float | None = None,
    facts: Facts | None = None,
) -> Substitution | None:
    """In floats: `kernel` has FLOAT nodes, and `spec` is as torch evaluates it.

    A proved piece becomes the spec's own formula for it, of the kernel's t, rounded as torch rounds it. So it has
    the reference's bound. Its last operation has the proved factor as its `relative` accuracy, and that covers every
    rounding, underflow and overflow between t and the result. A gap that the tolerance or a last rounding to `output`
    covers is left out. Nothing is claimed where the formula is undefined, is too large for `working` or has a divisor
    under 2^-64.

    `range_of` bounds the machine's value of a term, which may have bound variables; an infinite end is a value that it
    may take. `facts` are about the sizes, and let a tolerance reach into a sum.
    """
    ranges = Ranges(facts or Facts.of(TRUE), range_of)

    def narrowed(t: Term) -> Range:
        if is_masked(t) and t.args[1].op is TermOp.READ:
            return hull_of(map(narrowed, ranges.arms(t)))
        (lo, hi), most = range_of(t), _GROWTH * ranges.magnitude(t) + 1
        return lo if math.isinf(lo) else max(lo, -most), hi if math.isinf(hi) else min(hi, most)

    return _Search(spec, Arguments(working, rounds=True), narrowed, ranges, working, output, tolerance).run(kernel)


@lru_cache(maxsize=1 << 10)
def _are_equal(kernel: Term, spec: Term) -> bool:
    facts = Facts.of(TRUE)
    return kernel is spec or Normaliser(spec, facts).equal(facts, kernel, spec)


def _operands(term: Term) -> Iterator[bool]:
    """For each, whether a piece may lie in it. None may where a small change can make the result jump."""
    is_smooth = is_pointwise(term) or term.op in (TermOp.FLOAT, TermOp.SUM_OVER, TermOp.MAX_OVER, TermOp.PRODUCT_OVER)
    return (is_smooth and arg.sort is Sort.REAL for arg in term.args)


def _near_one(lo: float, hi: float) -> Range:
    return min(max(lo, -1), hi), max(min(hi, 1), lo)


def _location(term: Term) -> Location | None:
    return next((t.operation.location for t in reversed([*core.subterms(term, TermOp.FLOAT)])), None)


class _Search:
    def __init__(
        self,
        spec: Term,
        arguments: Arguments,
        range_of: Callable[[Term], Range],
        ranges: Ranges,
        working: DType,
        output: DType,
        tolerance: float | None,
    ) -> None:
        self.spec, self.arguments, self.range_of, self.ranges = spec, arguments, range_of, ranges
        self.working, self.tolerance = working, tolerance
        narrow = 0 if output.holds(working) else output.roundoff
        rounding = Slack(narrow, narrow * 2.0**output.min_exponent)
        # The ranges are those of the kernel's values, which are off by this much themselves.
        self.slack = Slack(share := tolerance / (1 + tolerance), share) if tolerance else rounding
        far = max(_NEAR_MISS, tolerance) if tolerance else narrow
        self.guesses = Guesses(spec, arguments, range_of, far, lines=bool(tolerance))
        self.pieces: list[Piece] = []
        self.misses: list[Miss] = []
        self._usual = Ranges(ranges.facts, lambda read: _near_one(*ranges(read)))
        self._proofs = LIMITS.gap_proofs
        self._settled: set[Term] = set()
        self._needs: dict[Term, int] = {}
        self._done: dict[tuple[Term, Slack], Term] = {}

    def run(self, kernel: Term) -> Substitution | None:
        term = self._with_constants(kernel)
        if self.arguments.rounds:
            term = regrouped_floats(term, self.arguments, self.ranges, self.working)
        else:
            term = self.arguments.regrouped(term)
        term = self._visit(term, self.slack)
        if not (self.pieces or self.misses):
            return None
        by_tolerance = bool(self.tolerance) and any(piece.by_slack for piece in self.pieces)
        misses = tuple(dict.fromkeys(self.misses))
        return Substitution(term if self.pieces else kernel, tuple(self.pieces), misses, by_tolerance)

    def _with_constants(self, kernel: Term) -> Term:
        found = {}
        for term, (constant, gap) in spec_constants(kernel, self.spec, self.arguments).items():
            factor = gap / self.working.roundoff + sum(5 for _ in core.subterms(term, TermOp.FLOAT))
            found[term] = self._in_place(constant, Piece(factor, location=_location(term)))
        return core.replace(kernel, found)

    def _in_place(self, shape: Term, piece: Piece) -> Term:
        self.pieces.append(piece)
        if not self.arguments.rounds:
            return shape
        last = FloatOperation(self.working, Accuracy(max(math.ceil(piece.factor), 1), mode="approx"), piece.location)
        rounded = as_torch_rounds(shape, last)
        return rounded if TermOp.FLOAT in rounded.ops else reals.computed(shape, last)

    def _is_the_spec(self, guess: Likeness) -> bool:
        """Whether there is nothing to gain by a proof."""
        if self.arguments.rounds:
            is_single = sum(1 for _ in core.subterms(guess.kernel, TermOp.FLOAT)) < 2
            return is_single and ideal(guess.kernel) is ideal(guess.spec)
        return not guess.is_rough and _are_equal(guess.kernel, guess.spec)

    def _settle(self, term: Term, argument: Term) -> None:
        """Nothing from `term` down to `argument` is to change."""
        if term is not argument and term not in self._settled:
            self._settled.add(term)
            for arg in term.args:
                self._settle(arg, argument)

    def _guesses(self, term: Term) -> list[Likeness]:
        """Those that are worth a proof."""
        found = [] if term in self._settled else self.guesses(term)
        if found and self._is_the_spec(found[0]):
            self._settle(term, found[0].argument)
        return list(takewhile(lambda guess: not self._is_the_spec(guess), found))

    def _need(self, term: Term) -> int:
        """2 if there is an approximation in it, 1 if there may be a piece, and else 0."""
        if term not in self._needs:
            guesses = self._guesses(term)
            below = (guesses[0].argument,) if guesses else compress(term.args, _operands(term))
            self._needs[term] = max([*map(self._need, below), 1 + guesses[0].is_rough if guesses else 0])
        return self._needs[term]

    def _visit(self, term: Term, slack: Slack) -> Term:
        if self._need(term) and (term, slack) not in self._done:
            self._done[term, slack] = self._replaced(term, slack)
        return self._done.get((term, slack), term)

    def _replaced(self, term: Term, slack: Slack) -> Term:
        for guess in self._guesses(term):
            if piece := self._proved(term, guess, slack):
                self._settle(new := applied(self._in_place(guess.spec, piece), guess.argument), guess.argument)
                return self._below(new, slack.of() if piece.by_slack else slack)
        return self._below(term, slack)

    def _below(self, term: Term, slack: Slack) -> Term:
        needs = [self._need(arg) if open_ else 0 for arg, open_ in zip(term.args, _operands(term), strict=True)]
        if not any(needs):
            return term
        shares = passed_down(term, slack, [need == max(needs) for need in needs], self.ranges)
        parts = zip(term.args, needs, shares, strict=True)
        return core.rebuild(term, [self._visit(arg, share) if need else arg for arg, need, share in parts])

    def _allowance(self, guess: Likeness) -> float:
        """Less than 1 if the spec's functions are small where the inputs are no greater than 1."""
        lo, hi = self._usual(guess.argument)
        points = np.linspace(lo, hi, 5) if math.isfinite(hi - lo) else np.array([-1.0, 1.0])
        calls = core.subterms(ideal(guess.spec), TermOp.FUNCTION)
        sizes = (np.nan_to_num(np.abs(evaluate(call, {T: points})), nan=1).max() for call in calls)
        return min([1.0, *(_USUAL * float(size) for size in sizes)])

    def _proved(self, term: Term, guess: Likeness, slack: Slack) -> Piece | None:
        from formalera.domains.univariate.gaps import GapGoal, gap

        rounds, worst = self.arguments.rounds, guess.at if guess.is_rough else None
        if self._proofs > 0 and guess.distance <= max(slack.relative, slack.absolute) + ROUGH:
            self._proofs -= 1
            kernel = guess.kernel if rounds else with_rounded_tests(guess.kernel)
            factor = FLOAT_FACTOR if rounds else REAL_FACTOR
            # The claims that say most come first. Over the reals, it does not matter whether the allowance is used.
            goal = GapGoal(*self.range_of(guess.argument), self.working, factor, enveloped=rounds)
            goals = [goal] * rounds + [goal := replace(goal, allowance=slack.allowance and self._allowance(guess))]
            goals = [] if guess.is_rough else goals
            for each in dict.fromkeys([*goals, replace(goal, relative=slack.relative, absolute=slack.absolute)]):
                if (found := gap(kernel, ideal(guess.spec), each)).is_proved:
                    by_slack = bool(each.relative or each.absolute)
                    return Piece(found.factor, bool(each.allowance), by_slack, _location(term))
                worst = found.worst
        self.misses += [] if worst is None else [Miss(guess.argument, worst, _location(term))]
        return None
