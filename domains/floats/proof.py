"""Proves a kernel's output as stable as its reference's, given that the two are equal over the reals."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial

from formalera.domains.core.accuracy import NEAREST
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.floats.bounds import plus
from formalera.domains.floats.dominance import Dominance, Excess
from formalera.domains.floats.estimates import Estimate, Scope, UndecidedMask
from formalera.domains.floats.evaluation import Evaluator
from formalera.domains.floats.hazards import Hazard, Undefined, Unproved
from formalera.domains.floats.ledger import Ledger
from formalera.domains.floats.names import Names
from formalera.domains.floats.setting import NEGLIGIBLE, RATIO, STALL, UNDERFLOW_RATIO, Setting
from formalera.domains.floats.side import Line, Side
from formalera.domains.floats.terms import annotated, bare, over_the_reals
from formalera.domains.normal.equality.unrolling import Unrolled
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.powers import TooLarge
from formalera.domains.terms import FALSE, ONE, ZERO, Sort, Term, TermOp, reals
from formalera.domains.terms.core import is_size, subterms
from formalera.domains.terms.ops import FloatOperation
from formalera.domains.univariate import as_the_spec
from formalera.domains.values.definedness import extended


@dataclass
class Stability:
    """The kernel's error is at most `factor` times the reference's bound, unless the proof stopped."""

    factor: float = 1.0
    chain: float = 0.0
    lines: dict[Location, Line] = field(default_factory=dict)
    assumptions: dict[str, None] = field(default_factory=dict)
    stopped: Unproved | None = None
    where: Term | None = None  # The integer points at which it stopped.
    thresholds: tuple[float, ...] = ()  # Values of an input at which a function is furthest from the reference's.
    by_tolerance: bool = False


def stability(facts: Facts, kernel: Term, reference: Term, setting: Setting) -> Stability:
    """`kernel` has FLOAT nodes, and `reference` is a spec's formula as torch evaluates it."""
    rounded = annotated(reference, setting.working)
    if setting.output.is_float and setting.output.precision < setting.working.precision:
        rounded = reals.computed(rounded, FloatOperation(setting.output, NEAREST, None))
    normal = Normaliser(over_the_reals(rounded), facts)
    is_polynomial = _is_polynomial(kernel) and _is_polynomial(rounded)
    if is_polynomial and not (quick := _Proof(setting, normal, kernel, rounded, True).run(facts)).stopped:
        return quick

    def attempts(term: Term) -> Stability:
        first = _Proof(setting, normal, term, rounded).run(facts)
        if not first.stopped:
            return first
        normals = (normal.new(Unrolled), normal) if normal.reductions.has_short_range else (normal,)
        ways = [(s, n) for s in (setting, *_other_settings(setting, term, rounded)) for n in normals]
        others = (_Proof(s, n, term, rounded).run(facts) for s, n in ways if (s, n) != (setting, normal))
        return next((again for again in others if not again.stopped), first)

    if not (result := attempts(kernel)).stopped or is_polynomial:
        return result
    # A function of one value may be right for reasons that only its values show.
    range_of = partial(_range_of, setting)
    near = as_the_spec(kernel, reference, range_of, setting.working, setting.output, setting.tolerance, facts)
    if near and near.pieces and not (again := attempts(near.term)).stopped:
        return replace(again, factor=max(again.factor, near.factor), by_tolerance=near.by_tolerance)
    return replace(result, thresholds=tuple(miss.at for miss in near.misses) if near else ())


def _range_of(setting: Setting, term: Term) -> tuple[float, float]:
    if term.op is TermOp.READ and term.name in setting.inputs:
        return setting.inputs[term.name].span
    largest, value = setting.working.largest, extended(over_the_reals(term))
    return -largest if value.minus is FALSE else -math.inf, largest if value.plus is FALSE else math.inf


def _other_settings(setting: Setting, kernel: Term, reference: Term) -> Iterator[Setting]:
    has_half = any(t.operation.dtype.min_exponent > -126 for t in subterms(kernel, TermOp.FLOAT))
    has_maximum = TermOp.REAL_MAX in kernel.ops | reference.ops
    for halves in (False, True) if has_half and setting.output.min_exponent > -126 else (False,):
        for branches in (False, True) if has_maximum else (False,):
            if halves or branches:
                yield replace(setting, by_branches=branches, normal_halves=halves)


_NOT_POLYNOMIAL = frozenset(
    TermOp[name]
    for name in "NEGATIVE EXP LOG FUNCTION REAL_MAX MAX_OVER COMPARE TRUNCATE INFINITY NAN STATE PRODUCT_OVER".split()  # noqa: SIM905
)


def _is_polynomial(term: Term) -> bool:
    """Whether it only adds and multiplies float inputs and positive constants."""

    @cache
    def is_plain(t: Term) -> bool:
        if t.op is TermOp.READ and t.sort is Sort.REAL:
            return True
        if t.op in (TermOp.FLOAT, TermOp.ADD, TermOp.MULTIPLY, TermOp.SELECT, TermOp.SUM_OVER) and t.sort is Sort.REAL:
            return all(map(is_plain, t.args[t.op in (TermOp.SELECT, TermOp.SUM_OVER) :]))
        number = t.literal.written if t.op is TermOp.LITERAL else t.number if t.op is TermOp.CONST else -1
        is_mean = t.op is TermOp.POWER and t.number == -1 and is_size(bare(t.args[0]))
        return number >= 0 or is_mean or t.op is TermOp.UNKNOWN

    return term.ops.isdisjoint(_NOT_POLYNOMIAL) and is_plain(term)


@dataclass
class _Proof:
    setting: Setting
    normal: Normaliser
    kernel: Term
    reference: Term
    # Then equality holds at the inputs' magnitudes too, so the two sides have the same size.
    is_polynomial: bool = False
    result: Stability = field(default_factory=Stability)

    def run(self, facts: Facts) -> Stability:
        pending, splits = [facts], 0
        while pending:
            case = pending.pop()
            ledger = Ledger(names := Names(self.normal), Dominance(names))
            sides = Side(self.setting, ledger, is_reference=True), Side(self.setting, ledger, is_reference=False)
            try:
                self._case(case, *sides)
            except UndecidedMask as mask:
                splits += 1
                if splits <= LIMITS.mask_splits:
                    halves = (case.assume(condition) for condition in (~mask.condition, mask.condition))
                    pending += [half for half in halves if not half.is_empty()]
                    continue
                self.result.stopped = sides[1].stop(
                    Hazard.UNMODELLED, LIMITS.more_than("mask_splits", "cases of masks")
                )
            except Undefined:
                self.result.stopped = sides[1].stop(Hazard.UNMODELLED, "the kernel may give NaN")
            except TooLarge:
                self.result.stopped = sides[1].stop(
                    Hazard.UNMODELLED, f"a bound is too large {LIMITS.cite('monomials')}"
                )
            except Unproved as stopped:
                self.result.stopped = stopped
            for location, line in sides[1].lines.items():
                self.result.lines[location] = max(
                    line, self.result.lines.get(location, line), key=lambda x: x.roundings
                )
            self.result.assumptions |= sides[1].assumptions
            if self.result.stopped:
                self.result.where = case.condition
                break
        return self.result

    def _case(self, facts: Facts, reference: Side, kernel: Side) -> None:
        try:
            theirs = Evaluator(reference, keeps_masks=self.is_polynomial)(Scope(facts), self.reference)
        except Undefined:
            return
        ours = Evaluator(kernel, keeps_masks=self.is_polynomial)(scope := Scope(facts), self.kernel)
        if (ours.overflow and ours.overflow.at < self.setting.output.largest / 2) or (
            ours.overflow and not self.setting.output.is_float
        ):
            reference.finite(scope, theirs)
            ours = kernel.finite(scope, ours)
        ratio = self._ratio(facts, kernel, ours, theirs)
        last = next(reversed(kernel.lines), None)
        if ours.count.chain * kernel.roundoff > STALL and ours.count.chain > 4 * theirs.count.chain:
            longest = next(
                location for location, line in kernel.lines.items() if line.roundings * 2 >= ours.count.chain
            )
            reason = f"a value may pass through {ours.count.chain:.0f} roundings, so that a sum stalls"
            raise Unproved(Hazard.DEPTH, reason, longest)
        usual = max(theirs.tiny, 2.0**self.setting.working.min_exponent)
        if ours.tiny > max(theirs.typical * NEGLIGIBLE, UNDERFLOW_RATIO * usual) or ours.tiny == math.inf:
            raise Unproved(Hazard.UNDERFLOW, "what underflows may be magnified until it matters", last)
        self.result.factor = max(self.result.factor, max(ours.count.factor, 1) * ratio)
        self.result.chain = max(self.result.chain, ours.count.chain)

    def _ratio(self, facts: Facts, kernel: Side, ours: Estimate, theirs: Estimate) -> float:
        if ours.is_exact or ours.is_infinite:
            return 1.0
        a, b = ours.bound, theirs.bound
        if self.is_polynomial:
            ratio: float | Excess = (1 + a.drift.get(ONE, 0)) / (1 + b.drift.get(ONE, 0))
            if not (a.excess is ZERO or a.excess.op is b.excess.op is TermOp.CONST) or ratio > RATIO:
                raise kernel.stop(Hazard.UNMODELLED, "the bounds need a comparison")
        else:
            ratio = kernel.ledger.dominance.ratio(facts, a.error, plus(b.error, b.slack))
        if isinstance(ratio, Excess):
            raise kernel.blame(ratio)
        return max(ratio, 1.0)
