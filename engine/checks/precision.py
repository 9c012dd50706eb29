"""What equality over the reals cannot see. The format domain proves that no narrow format lies on a path.

Overflow and absorption are only searched for, in `refute`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from formalera.domains.core.dtypes import F32, F64, DType
from formalera.domains.core.primitives import Op, Primitive
from formalera.domains.values.formats import Format, Rounding
from formalera.engine.checks.formats import Allowance, buffer_formats
from formalera.engine.checks.symptoms import NarrowLoss, RoundingLoss
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import Obligation, Undecided
from formalera.engine.ir.plan import View
from formalera.engine.ir.spec import SpecOutput
from formalera.engine.ir.verdict import Code


@dataclass(frozen=True)
class OutputPrecision:
    """One output of one analysis."""

    analysis: Analysis
    view: View
    output: SpecOutput
    format: Format
    allowance: Allowance

    @cached_property
    def loss(self) -> RoundingLoss:
        found, allowance = self.format.roundings, self.allowance
        spared = {r.site for r in found if allowance.excuses(r) or (r.role == "accumulator" and allowance.permits(r))}
        spared -= {r.site for r in found if not allowance.permits(r)}
        return RoundingLoss(self.view, self.output, frozenset(spared))

    @cached_property
    def stand_ins(self) -> list[float]:
        """Finite numbers that a maximum under an exponential may start at, or be padded with, in place of -inf."""
        if not (self.analysis.maximises() and self.analysis.exponentiates()):
            return []
        ops = (op for op in self.analysis.operations() if op.primitive is Primitive.LITERAL and is_float(op))
        return sorted({op.attribute for op in ops if -math.inf < op.attribute <= -64})

    def warnings(self) -> Iterator[str]:
        for floor in self.stand_ins:
            yield f"{floor:g} stands in for -inf, so each row needs a value above it"
        for r in _in_order(self.format.roundings):
            if self.allowance.excuses(r):
                yield f"an operand of `tl.dot` is rounded to {r.dtype}, the dtype of an input"
        for location in sorted(self.format.cancels, key=str):
            yield f"`{location.text}` looks like a one-pass variance, which cancels where the mean is large"

    def omissions(self) -> Iterator[Undecided]:
        """A spec rounds to eight bits in order to quantise. Over the reals, leaving that out changes nothing."""
        done = {r.dtype for r in self.format.roundings} | {self.output.dtype}
        for dtype in sorted((dtype for dtype in self.allowance.values - done if dtype.bits == 8), key=str):
            reason = f"the spec rounds to {dtype} on the way to {self.output.name}, and the kernel does not"
            yield Undecided(reason, self.analysis.stages[-1].step.location if self.analysis.stages else None)

    def narrow(self) -> Iterator[Obligation]:
        """One for each format that the spec does not allow, as an accumulator or else as a value."""
        forbidden = _in_order(r for r in self.format.roundings if not self.allowance.permits(r))
        first: dict[tuple[DType, bool], Rounding] = {}
        for r in forbidden:
            first.setdefault((r.dtype, r.role == "accumulator"), r)
        for (dtype, accumulates), r in first.items():
            if accumulates or (dtype, True) not in first:
                what = "is accumulated in" if accumulates else "passes through"
                message = f"{self.output.name} {what} {dtype}, which is narrower than the spec allows"
                why = Undecided(f"{message}; no input was found on which that matters. Use a wider format", r.location)
                symptom = NarrowLoss(self.view, self.output, self.loss.spared, frozenset(r.site for r in forbidden))
                where, subject = self.analysis.facts.condition, f"{self.output.name} {dtype}"
                yield Obligation(
                    Code.NARROW_FORMAT, message, r.location, where, symptom, why, about_values=True, subject=subject
                )


def is_float(op: Op) -> bool:
    return op.result is not None and op.result.dtype.is_float


def _in_order(roundings: Iterable[Rounding]) -> list[Rounding]:
    """The narrowest first, then as in the text."""
    return sorted(
        roundings, key=lambda r: (r.dtype.precision, r.location.line if r.location else 0, str(r.location), r.role)
    )


def float_outputs(analysis: Analysis) -> Iterator[OutputPrecision]:
    """Each output of the spec that floats have a part in."""
    if not (analysis.spec and analysis.outputs_valid) or analysis.plan.circumstances.may_narrow:
        return
    results = analysis.spec.results(analysis.plan)
    working = F64 if any(output.dtype == F64 for _, output in results) else F32
    held, inputs = buffer_formats(analysis, working), {t.name: t.dtype for t in analysis.signature.tensors}
    for view, output in results:
        found = OutputPrecision(analysis, view, output, held[view.buffer], Allowance.of(output, inputs, working))
        if found.format.computed or any(found.omissions()):
            yield found
