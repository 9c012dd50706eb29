"""What equality over the reals cannot see: each output is proved as stable in floats as its reference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from formalera.domains.core.dtypes import F32, F64, DType
from formalera.domains.floats.hazards import Hazard
from formalera.domains.floats.proof import Stability
from formalera.domains.floats.ranges import Range, around
from formalera.domains.floats.recurrences.proof import stability_with_state
from formalera.domains.floats.setting import ENVELOPE, HEADROOM, FloatInput, Setting
from formalera.domains.rules.casts import without_idle_clamps
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, select, substitute, var, within_box
from formalera.domains.terms.cases import tensors_read
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.checks.approximations import WITHIN_TOLERANCE
from formalera.engine.checks.symptoms import FloatLoss
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.floats import float_memory
from formalera.engine.ir.obligations import Obligation, Undecided
from formalera.engine.ir.plan import View
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.engine.ir.verdict import Code, ErrorStep, FloatBound

_MESSAGES = {
    Hazard.OVERFLOW: "overflows in floats where the reference does not",
    Hazard.UNDERFLOW: "underflows in floats where the reference does not",
    Hazard.FORMAT: "passes through a format that is narrower than the reference allows",
    Hazard.DEPTH: "is a sum so long that it drifts or stalls in floats",
    Hazard.JUMP: "is rounded to the other side of a jump than in the reference",
}
_TF32 = 'pass `input_precision="ieee"` to `tl.dot`, or accept tf32 with --allow-tf32 (the key `allow_tf32`)'


def input_of(tensor: Buffer) -> FloatInput:
    span = around(min(ENVELOPE, tensor.dtype.largest))
    if contents := tensor.contents:
        ends = (float(evaluate(end, {})) for end in (contents.least, contents.greatest))
        lo, hi = (end if math.isfinite(end) else math.copysign(span.hi, end) for end in ends)
        span = Range(min(lo, hi), max(lo, hi)).meet(around(tensor.dtype.largest))
    return FloatInput(tensor.dtype, span)


def envelope(signature: Signature, spec: Spec | None) -> str | None:
    """The values that a pass covers."""
    floats = [t for t in signature.tensors if t.dtype.is_float]
    free = [t for t in floats if not t.contents or t.infinities]
    ranged = "inputs in their declared ranges" if any(t.contents for t in floats) else ""
    others = f"{'others' if ranged else 'inputs'} up to {ENVELOPE:.0e} in magnitude".replace("e+0", "e") if free else ""
    reference = f"the reference's values under {HEADROOM:.0e} and its divisors clear of 0".replace("e+", "e")
    if spec and any(TermOp.EXP in output.formula.ops for output in (*spec.outputs, *spec.updates)):
        reference = reference.replace(" and ", f", its exponents under {ENVELOPE:.0e} and ".replace("e+0", "e"))
    return f"{', '.join(filter(None, (ranged, others)))} that keep {reference}" if floats else None


def _setting(analysis: Analysis, output: SpecOutput, dtype: DType) -> Setting:
    assert analysis.spec is not None
    claim = analysis.spec.claim
    inputs = {t.name: input_of(t) for t in analysis.signature.tensors if t.dtype.is_float}
    read = {inputs[name].dtype for name in tensors_read(output.formula) if name in inputs}
    return Setting(inputs, F64 if dtype == F64 or read == {F64} else F32, dtype, claim.allow_tf32, claim.tolerance)


def check_floats(analysis: Analysis) -> Iterator[Obligation | FloatBound | str]:
    """Of an analysis whose outputs are equal to the spec's over the reals."""
    if not (analysis.spec and analysis.outputs_valid) or analysis.plan.circumstances.may_narrow:
        return
    memory = float_memory(analysis)
    for view, output in analysis.spec.results(analysis.plan):
        indices = tuple(var(f"${output.name}.{dim}") for dim in range(len(view.sizes)))
        facts = analysis.facts.assume(within_box(indices, view.sizes))
        value = memory.read_view(facts, view, indices)
        kernel = select(value, ONE, ZERO) if value.sort is Sort.BOOL else value
        reference = substitute(output.evaluated, dict(zip(output.indices, indices, strict=True)))
        if any(dtype.bits == 8 for dtype in analysis.memory.meant):
            kernel, reference = without_idle_clamps(kernel), without_idle_clamps(reference)
        setting = _setting(analysis, output, output.dtype)
        result = stability_with_state(facts, kernel, reference, setting, memory.systems)
        is_near = result.by_tolerance or WITHIN_TOLERANCE in analysis.results
        yield replace(_bound(output.name, result), tolerance=setting.tolerance if is_near else None)
        if result.stopped:
            yield _obligation(analysis, view, output, indices, result)
        else:
            yield from result.assumptions


def _bound(name: str, result: Stability) -> FloatBound:
    stopped = result.stopped
    steps = [ErrorStep(location, line.roundings, line.dtype.name) for location, line in result.lines.items()]
    if stopped and stopped.location:
        if stopped.location not in result.lines:
            steps.append(ErrorStep(stopped.location, steps[-1].roundings if steps else 1.0, F32.name))
        steps = [replace(step, note=stopped.reason) if step.location == stopped.location else step for step in steps]
    return FloatBound(name, math.inf if stopped else result.factor, math.ceil(min(result.chain, 2.0**62)), tuple(steps))


def _obligation(
    analysis: Analysis, view: View, output: SpecOutput, indices: tuple[Term, ...], result: Stability
) -> Obligation:
    stopped, name = result.stopped, output.name
    assert stopped is not None and result.where is not None
    location = stopped.location or analysis.last_write(view.buffer)
    message = f"{name} {_MESSAGES.get(stopped.hazard, 'is far less accurate in floats than the spec')}"
    advice = [_TF32] if "tf32" in stopped.reason else []
    why = f"{name} equals the spec over the reals, but is not proved in floats: {'; '.join([stopped.reason, *advice])}"
    return Obligation(
        Code.NARROW_FORMAT if stopped.hazard is Hazard.FORMAT else Code.UNSTABLE,
        message,
        location,
        result.where,
        FloatLoss(view, output, stopped.hazard, stopped.quantity),
        Undecided(why, location),
        about_values=True,
        thresholds=result.thresholds,
        indices=indices,
        notes=(stopped.reason, *advice),
        subject=name,
    )
