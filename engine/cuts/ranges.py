"""The range of the input that a cut makes: by intervals, or else the HEADROOM that the envelope gives any value."""

from __future__ import annotations

import math
from collections.abc import Sequence

from formalera.domains.core.interval import Interval
from formalera.domains.floats.setting import ENVELOPE, HEADROOM
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import const, within_box
from formalera.domains.terms.rounding import expanded
from formalera.domains.values.extents import extents
from formalera.engine.checks.jumps import input_ranges
from formalera.engine.cuts.flow import Held, ValueFlow
from formalera.engine.ir.operators import elements, plain_name
from formalera.engine.ir.plan import Compute
from formalera.engine.ir.signature import Contents

_STANDARDISING = ("layer norm", "group norm", "batch norm")
_ANY = Interval(-HEADROOM, HEADROOM)


class CutRanges:
    def __init__(self, facts: Facts, steps: Sequence[Compute], flow: ValueFlow) -> None:
        self._facts, self._steps, self._flow = facts, steps, flow
        self._spans: list[Interval] = []  # Of what the first few steps leave in their buffers.

    def of(self, value: Held) -> Contents:
        """Its ends are 0, or powers of 2 from ENVELOPE up: a narrow range would count as one that a user declared."""
        assert value.step is not None
        while len(self._spans) <= value.step:
            self._spans.append(self._after(len(self._spans)))
        span = self._spans[value.step]
        reach = 2 ** math.ceil(math.log2(max(-span.lo, span.hi, ENVELOPE)))
        reach = int(min(reach, HEADROOM, value.buffer.dtype.largest))
        return Contents(const(-reach if span.lo < 0 else 0), const(reach))

    def _span(self, value: Held) -> Interval:
        if value.step is not None:
            return self._spans[value.step]
        return input_ranges([value.buffer]).get(value.buffer.name, _ANY) if value.inputs else Interval(0, 0)

    def _normalised(self, step: Compute, sources: Sequence[Interval]) -> Interval | None:
        """Intervals lose sight of a dependence here. No one of n values is over sqrt(n) deviations from their mean."""
        name, is_first = plain_name(step.name), step.call and step.call.result == 0
        if name == "softmax":
            return Interval(0, 1)
        if not (name in _STANDARDISING and is_first and step.formula is not None and step.formula.height):
            return None
        affine = max([1, *(max(-span.lo, span.hi) for span in sources[1:])])
        reach = 2 * (math.sqrt(self._facts.box.bounds(elements(step.target.sizes)).hi) + 1) * affine
        return Interval(-reach, reach)

    def _after(self, number: int) -> Interval:
        step, (made,) = self._steps[number], self._flow.made[number]
        if step.formula is None or not made.buffer.dtype.is_float:
            return _ANY
        sources = {str(n): self._span(value) for n, value in enumerate(self._flow.read[number])}
        inside = self._facts.assume(within_box(step.indices, step.target.sizes))
        span = self._normalised(step, [*sources.values()]) or extents(inside, sources)(expanded(step.formula))
        old = made.sources[-1]  # The step may write only a part of the buffer.
        span = span | self._span(old) if old.step is not None or old.inputs else span
        return span & _ANY if span.lo <= HEADROOM and span.hi >= -HEADROOM and not span.is_empty else _ANY
