"""After a cut, a value is a finite input with one rounding of error. These are the values for which that is untrue."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property

from formalera.domains.core.dtypes import F16
from formalera.domains.floats.setting import HEADROOM
from formalera.domains.terms import Sort, Term, TermOp, reals, var
from formalera.domains.terms.cases import number_of
from formalera.domains.terms.core import rewritten, subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.rounding import expanded
from formalera.domains.values.totality import signs
from formalera.engine.checks.jumps import input_ranges
from formalera.engine.cuts.flow import Held, ValueFlow
from formalera.engine.ir.operators import ERRATIC, OPAQUE, is_layer, plain_name
from formalera.engine.ir.plan import Compute, Plan

_TESTS_FOR_NAN = frozenset({"nan to num", "fmax", "fmin", "nansum", "nanmean"})
_POLES = frozenset({"div", "reciprocal", "rsqrt", "sqrt", "pow", "log", "log2", "log10", "log1p", "xlogy"})


def _tests_values(step: Compute, made: Held) -> bool:
    """Whether a NaN that goes in may leave no trace."""
    if step.formula is None:
        return step.name not in OPAQUE or step.name in ("aten.sort", "aten.topk")
    compares = TermOp.COMPARE in expanded(step.formula).ops and not is_layer(step.name)
    return compares or plain_name(step.name) in _TESTS_FOR_NAN or not made.buffer.dtype.is_float


def _largest(terms: Iterable[Term]) -> float:
    """The greatest magnitude among those that are numbers."""
    return max((abs(number_of(term) or 0) for term in terms if term.sort is not Sort.BOOL), default=0)


def _gain(formula: Term, sources: Mapping[str, float]) -> float:
    """Its order of magnitude, if its sources have these and each index has 1."""

    @cache
    def visit(term: Term) -> float:
        if term.op is TermOp.READ:
            return sources.get(term.name, 1)
        if (value := number_of(term) if term.sort is not Sort.BOOL else 1) is not None:
            return abs(value)
        parts = [*map(visit, term.args)] or [1]
        if term.op is TermOp.POWER:
            return math.exp(min(float(term.number) * math.log(parts[0] or 1), 100))
        return math.prod(parts) if term.op is TermOp.MULTIPLY else max(parts)

    return visit(formula)


def _tests_extremes(step: Compute) -> bool:
    """Whether it looks for values that a cut's range may leave out, as `isinf` or a clamp to float16's range does."""
    if step.formula is None or is_layer(step.name):
        return False
    choices = subterms(expanded(step.formula), TermOp.COMPARE, TermOp.REAL_MAX)
    return _largest(side for choice in choices for side in choice.args) >= F16.largest / 2


def _magnifies(step: Compute) -> bool:
    """Whether an error that is granted to a result may matter here: at a pole, or at a jump to a whole number."""
    if step.formula is None:
        return step.name not in OPAQUE or step.name in ERRATIC
    parts = subterms(step.formula, TermOp.POWER, TermOp.LOG)
    has_pole = any(TermOp.READ in t.ops and (t.op is TermOp.LOG or t.number < 1) for t in parts)
    jumps = TermOp.TRUNCATE in step.formula.ops or any(
        t.name == "floor" for t in subterms(step.formula, TermOp.FUNCTION)
    )
    return jumps or (has_pole and plain_name(step.name) in _POLES)


class Hazards:
    """Of a reference's steps, by their numbers."""

    def __init__(self, plan: Plan, flow: ValueFlow, results: Iterable[Held]) -> None:
        self._steps = [step for step in plan.steps if isinstance(step, Compute)]
        self._flow, self._sizes = flow, {var(name): value for name, value in plan.example.items()}
        self.live = self._before(results)

    def allows_cut(self, number: int) -> bool:
        """After this step."""
        is_tested = number in self._tested and number in self._undefined
        return number in self.live and not (is_tested or number in self._infinite or number in self._limited)

    def needs_exact(self, number: int) -> bool:
        return number in self._magnified

    def _before(self, values: Iterable[Held]) -> set[int]:
        found = {value.step for value in values if value.step is not None}
        for number in reversed(range(len(self._steps))):
            if number in found:
                found.update(value.step for value in self._flow.made[number][0].sources if value.step is not None)
        return found

    def _after(
        self, starts: Callable[[int], bool], ends: Callable[[int, set[int]], bool] = lambda *_: False
    ) -> set[int]:
        found: set[int] = set()
        for number in range(len(self._steps)):
            sources = self._flow.made[number][0].sources
            if not ends(number, found) and (any(value.step in found for value in sources) or starts(number)):
                found.add(number)
        return found

    @cached_property
    def _tested(self) -> set[int]:
        tests = (n for n in self.live if _tests_values(self._steps[n], self._flow.made[n][0]))
        return self._before(value for n in tests for value in self._flow.read[n])

    @cached_property
    def _limited(self) -> set[int]:
        tests = (n for n in self.live if _tests_extremes(self._steps[n]))
        return self._before(value for n in tests for value in self._flow.read[n])

    @cached_property
    def _magnified(self) -> set[int]:
        return self._before(self._flow.made[n][0] for n in self.live if _magnifies(self._steps[n]))

    @cached_property
    def _gains(self) -> list[float]:
        """How large constants alone may have made each result, since the last layer.

        A source counts as at least 1: a step that writes zeros may write only a part of its buffer.
        """
        gains: list[float] = []
        for step, read in zip(self._steps, self._flow.read, strict=True):
            sources = {str(n): max(gains[value.step], 1) for n, value in enumerate(read) if value.step is not None}
            gains.append(1 if step.formula is None or is_layer(step.name) else _gain(expanded(step.formula), sources))
        return gains

    @cached_property
    def _infinite(self) -> set[int]:
        """A mask of -1e30 counts too. A pole does not, since the envelope keeps divisors clear of 0."""

        def starts(number: int) -> bool:
            step, read = self._steps[number], [value.buffer for value in self._flow.read[number]]
            spans = input_ranges(tensor for tensor in read if tensor.contents).values()
            if any(tensor.infinities for tensor in read) or any(span.lo < -HEADROOM for span in spans):
                return True
            if step.formula is None:
                return step.name not in OPAQUE
            return self._gains[number] > HEADROOM

        def ends(number: int, found: set[int]) -> bool:
            """A softmax gives no infinity, and nor does the exponential of finite values that were just masked."""
            name, sources = plain_name(self._steps[number].name), self._flow.read[number]
            if name != "exp" or (mask := sources[0].step) is None or (formula := self._steps[mask].formula) is None:
                return name == "softmax"
            earlier = self._flow.made[mask][0].sources
            is_first = not any(value.step in found or value.buffer.infinities for value in earlier)
            return is_first and math.inf not in signs(expanded(formula), self._sizes)

        return self._after(starts, ends)

    @cached_property
    def _undefined(self) -> set[int]:
        def starts(number: int) -> bool:
            step, read = self._steps[number], self._flow.read[number]
            if any(value.step in self._infinite or value.buffer.infinities for value in read):
                return True
            if step.formula is None or "softmax" in step.name or "pool" in step.name:
                return number in self._infinite
            formula = rewritten(expanded(step.formula), TermOp.READ, lambda t: _with_sign(t, read[int(t.name)]))
            return not signs(formula, self._sizes) <= {-1, 0, 1}

        return self._after(starts)


def _with_sign(read: Term, value: Held) -> Term:
    """A running variance is declared not to be negative."""
    contents = value.buffer.contents if value.step is None and value.buffer.dtype.is_float else None
    return reals.absolute(read) if contents and evaluate(contents.least, {}) >= 0 else read
