"""Proves a kernel's output as stable as its reference's, given that the two are equal over the reals."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import NamedTuple

from formalera.domains.core.accuracy import NEAREST
from formalera.domains.core.dtypes import F16, DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.floats.arithmetic import IN_RANGE
from formalera.domains.floats.bounds import plus
from formalera.domains.floats.dominance import Dominance, Excess
from formalera.domains.floats.estimates import SUBNORMAL, Estimate, Scope, UndecidedMask
from formalera.domains.floats.evaluation import estimate
from formalera.domains.floats.hazards import Hazard, Undefined, Unproved
from formalera.domains.floats.ledger import Ledger
from formalera.domains.floats.names import Names
from formalera.domains.floats.setting import DEGREE, NEGLIGIBLE, RATIO, UNDERFLOW_RATIO, Setting
from formalera.domains.floats.side import Line, Side
from formalera.domains.floats.terms import annotated, bare, over_the_reals
from formalera.domains.normal.equality.coefficients import has_long_weights
from formalera.domains.normal.equality.unrolling import Unrolled, interleaves
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.powers import TooLarge
from formalera.domains.terms import FALSE, ONE, ZERO, Sort, Term, TermOp, all_of, equal, reals
from formalera.domains.terms.core import is_size, ordered, rebuild, subterms
from formalera.domains.terms.ops import FloatOperation
from formalera.domains.univariate import Substitution, as_the_spec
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


class _Way(NamedTuple):
    """One attempt at a case. Most proofs need only the first."""

    setting: Setting
    normal: Normaliser
    kernel: Term
    # If both sides are polynomials, their equality holds at the inputs' magnitudes too, so they have the same size.
    is_polynomial: bool = False
    near: Substitution | None = None  # What made the kernel's term, if some functions in it are now the reference's.


def stability(facts: Facts, kernel: Term, reference: Term, setting: Setting) -> Stability:
    """`kernel` has FLOAT nodes, and `reference` is a spec's formula as torch evaluates it."""
    return _Proof(facts, kernel, reference, setting).run()


class _Proof:
    def __init__(self, facts: Facts, kernel: Term, reference: Term, setting: Setting) -> None:
        self.facts, self.reference, self.setting = facts, reference, setting
        self.kernel = _before_output(kernel, setting.output) if setting.output.bits == 16 else kernel
        self.rounded, self.result = annotated(reference, setting.working), Stability()
        if setting.output.is_float and setting.output.precision < setting.working.precision:
            self.rounded = reals.computed(self.rounded, FloatOperation(setting.output, NEAREST, None))
        self.normal = Normaliser(over_the_reals(self.rounded), facts)
        self.latest: _Way | None = None  # That which proved the last case.

    def run(self) -> Stability:
        pending, splits = [] if self.facts.is_empty() else [self.facts], 0
        while pending and not self.result.stopped:
            case = pending.pop()
            try:
                self._case(case)
            except UndecidedMask as mask:
                halves = (case.assume(condition) for condition in (~mask.condition, mask.condition))
                pending += [_pinned(half, mask.condition) for half in halves if not half.is_empty()]
                if (splits := splits + 1) > LIMITS.mask_splits:
                    reason = LIMITS.more_than("mask_splits", "cases of masks")
                    self.result.stopped = Unproved(Hazard.UNMODELLED, reason, None)
            self.result.where = case.condition
        return self.result

    def _case(self, facts: Facts) -> None:
        """If no way proves it, the plain one says why."""
        failures: dict[_Way, tuple[Side, Unproved]] = {}
        plain = _Way(self.setting, self.normal, self.kernel)
        for way in chain([self.latest] if self.latest else [], self._ways(failures)):
            if way in failures:
                continue
            ledger = Ledger(names := Names(way.normal), Dominance(names))
            reference, kernel = (Side(way.setting, ledger, is_reference) for is_reference in (True, False))
            try:
                self._compare(facts, way, reference, kernel)
            except (Unproved, Undefined, TooLarge) as error:
                failures[way] = kernel, _explained(kernel, error)
                continue
            self.latest = way
            if way.near:
                self.result.by_tolerance |= way.near.by_tolerance
                self.result.factor = max(self.result.factor, way.near.factor)
            break
        else:
            kernel, self.result.stopped = failures[plain]
        for location, line in kernel.lines.items():
            self.result.lines[location] = max(line, self.result.lines.get(location, line), key=lambda x: x.roundings)
        self.result.assumptions |= kernel.assumptions

    def _ways(self, failures: Mapping[_Way, tuple[Side, Unproved]]) -> Iterator[_Way]:
        """Each is asked for once the one before it is among the `failures`."""
        plain = _Way(self.setting, self.normal, self.kernel)
        if is_polynomial := _is_polynomial(self.kernel) and _is_polynomial(self.rounded):
            yield plain._replace(is_polynomial=True)
        taps = _reads(self.kernel) - _reads(self.rounded) if TermOp.SUM_OVER in self.rounded.ops else 0
        if taps >= LIMITS.unrolled_taps or (taps > 0 and interleaves(self.kernel)):
            yield plain._replace(normal=self._unrolling)  # The plain way is slow to fail on a window of taps.
        yield plain
        yield from self._readings(plain, failures[plain][1].hazard)
        # A function of one value may be right for reasons that only its values show.
        if not is_polynomial and failures[plain][1].hazard is not Hazard.DEPTH and (near := self._near) is not None:
            self.result.thresholds = tuple(miss.at for miss in near.misses)
            if near.pieces:
                yield (replaced := plain._replace(kernel=near.term, near=near))
                yield from self._readings(replaced, failures[replaced][1].hazard)

    def _readings(self, way: _Way, hazard: Hazard) -> Iterator[_Way]:
        """Those that may get past a hazard."""
        kernel, ops = way.kernel, way.kernel.ops | self.rounded.ops
        is_short = self.normal.reductions.has_short_range and not has_long_weights(self.rounded)
        if is_short and _reads(kernel) != _reads(self.rounded):
            yield way._replace(normal=self._unrolling)
        divides = any(t.number < 0 for t in subterms(kernel, TermOp.POWER))
        lenient = replace(self.setting, distributes=divides and TermOp.NEGATIVE in ops)
        if hazard not in (Hazard.CANCELLATION, Hazard.FORMAT, Hazard.JUMP):
            return
        yield way._replace(setting=lenient)
        yield way._replace(setting=replace(lenient, by_branches=TermOp.REAL_MAX in ops))
        yield way._replace(setting=replace(lenient, names_sums=divides))
        yield way._replace(setting=replace(lenient, small_terms={TermOp.EXP, TermOp.LOG} <= kernel.ops))

    @cached_property
    def _unrolling(self) -> Normaliser:
        return self.normal.new(Unrolled)

    @cached_property
    def _near(self) -> Substitution | None:
        s, range_of = self.setting, partial(_range_of, self.setting)
        return as_the_spec(self.kernel, self.reference, range_of, s.working, s.output, s.tolerance, self.facts)

    def _compare(self, facts: Facts, way: _Way, reference: Side, kernel: Side) -> None:
        try:
            theirs = estimate(reference, Scope(facts), self.rounded, keeps_masks=way.is_polynomial)
        except Undefined:
            return
        ours = estimate(kernel, scope := Scope(facts), way.kernel, keeps_masks=way.is_polynomial)
        output, last = self.setting.output, next(reversed(kernel.lines), None)
        # A result that is past the output's range is so in the reference too.
        if ours.overflow and not (output.is_float and ours.overflow.at >= output.largest * (1 - 2.0**-10)):
            reference.finite(scope, theirs)
            ours = kernel.finite(scope, ours)
        ratio = _ratio(facts, kernel, ours, theirs, way.is_polynomial)
        if ours.count.chain * kernel.roundoff > self.setting.stall and ours.count.chain > 4 * theirs.count.chain:
            longest = next((at for at, line in kernel.lines.items() if line.roundings * 2 >= ours.count.chain), last)
            reason = f"a value may pass through {ours.count.chain:.0f} roundings, so that a sum may be over 2% off"
            raise Unproved(Hazard.DEPTH, reason, longest)
        if ours.count.degree > DEGREE * theirs.count.degree:
            raise Unproved(Hazard.DEPTH, f"a rounding error may be raised to the power {ours.count.degree:.0f}", last)
        usual = max(theirs.tiny, 2.0**self.setting.working.min_exponent)
        if ours.tiny > max(theirs.typical * NEGLIGIBLE, UNDERFLOW_RATIO * usual) or ours.tiny == math.inf:
            raise Unproved(Hazard.UNDERFLOW, "what underflows may be magnified until it matters", last)
        self.result.factor = max(self.result.factor, max(ours.count.factor, 1) * ratio)
        self.result.chain = max(self.result.chain, ours.count.chain)


def _reads(term: Term) -> int:
    return sum(1 for _ in subterms(term, TermOp.READ))


def _before_output(term: Term, dtype: DType) -> Term:
    """Without a last rounding to nearest in the output's format, which the reference makes too."""
    if term.op is TermOp.FLOAT:
        last = term.operation
        is_last = last.dtype == dtype and last.repeats == 1 and last.accuracy == NEAREST
        return term.args[0] if is_last else term
    is_choice = term.op in (TermOp.SELECT, TermOp.NEGATIVE) and term.sort is Sort.REAL
    return rebuild(term, [_before_output(arg, dtype) for arg in term.args]) if is_choice else term


def _pinned(facts: Facts, condition: Term) -> Facts:
    """With the value of each variable that a new condition leaves only one, so that terms simplify alike."""
    spans = {v: facts.bounds(v) for v in ordered(condition.free - facts.pinned)}
    return facts.assume(all_of(equal(v, int(span.lo)) for v, span in spans.items() if span.lo == span.hi))


def _explained(kernel: Side, error: Exception) -> Unproved:
    if isinstance(error, Unproved):
        return error
    is_large = isinstance(error, TooLarge)
    return kernel.stop(
        Hazard.UNMODELLED, f"a bound is too large {LIMITS.cite('monomials')}" if is_large else "it may be NaN"
    )


def _ratio(facts: Facts, kernel: Side, ours: Estimate, theirs: Estimate, is_polynomial: bool) -> float:
    if ours.is_exact or ours.is_infinite:
        return 1.0
    a, b = ours.bound, theirs.bound
    if is_polynomial:
        quick = (1 + a.drift.get(ONE, 0)) / (1 + b.drift.get(ONE, 0))
        if quick > RATIO or a.excess is not ZERO:
            raise kernel.stop(Hazard.UNMODELLED, "the bounds need a comparison")
        return max(quick, 1.0)
    dominance, allowed = kernel.ledger.dominance, plus(b.error, b.slack)
    ratio = dominance.ratio(facts, a.error, allowed)
    if isinstance(ratio, Excess) and kernel.setting.output == F16 and SUBNORMAL in subterms(a.error, TermOp.READ):
        ratio = dominance.ratio(facts, dominance.without_subnormals(facts, a.error), allowed)
        kernel.assumptions[IN_RANGE] = None
    if isinstance(ratio, Excess):
        raise kernel.blame(ratio)
    return max(ratio, 1.0)


def _range_of(setting: Setting, term: Term) -> tuple[float, float]:
    if term.op is TermOp.READ and term.name in setting.inputs:
        return setting.inputs[term.name].span
    largest, value = setting.working.largest, extended(over_the_reals(term))
    return -largest if value.minus is FALSE else -math.inf, largest if value.plus is FALSE else math.inf


_NOT_POLYNOMIAL = frozenset(
    TermOp[name]
    for name in "NEGATIVE EXP LOG FUNCTION REAL_MAX MAX_OVER COMPARE TRUNCATE INFINITY NAN STATE PRODUCT_OVER".split()  # noqa: SIM905
)


def _is_polynomial(term: Term) -> bool:
    """Whether it only adds and multiplies float inputs and positive numbers."""

    @cache
    def is_plain(t: Term) -> bool:
        if t.op is TermOp.READ and t.sort is Sort.REAL:
            return True
        if t.op in (TermOp.FLOAT, TermOp.ADD, TermOp.MULTIPLY, TermOp.SELECT, TermOp.SUM_OVER) and t.sort is Sort.REAL:
            return all(map(is_plain, t.args[t.op in (TermOp.SELECT, TermOp.SUM_OVER) :]))
        number = t.literal.written if t.op is TermOp.LITERAL else t.number if t.op is TermOp.CONST else -1
        is_mean = t.op is TermOp.POWER and t.number == -1 and is_size(bare(t.args[0]))
        is_index = t.sort is Sort.INT and t.op is not TermOp.CONST  # Its sign is checked where it is evaluated.
        return number >= 0 or is_mean or is_index or t.op is TermOp.UNKNOWN

    return term.ops.isdisjoint(_NOT_POLYNOMIAL) and is_plain(term)
