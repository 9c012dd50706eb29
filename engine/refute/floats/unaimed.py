"""Looks for a loss in floats where the proof of values is slow or has failed, so that none in floats can aim it.

A kernel that gives NaN for large inputs is wrong whatever its formula is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from formalera.domains.core.limits import LIMITS
from formalera.domains.floats.hazards import Hazard
from formalera.domains.terms import TermOp, var
from formalera.engine.checks.symptoms import FloatLoss
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import Obligation
from formalera.engine.ir.verdict import Code
from formalera.engine.refute.floats.search import LossSearch
from formalera.engine.refute.witnesses.search import Evidence, SearchTask


def suspected_losses(analysis: Analysis, hazards: Sequence[Hazard] = ()) -> Iterator[tuple[Obligation, FloatLoss]]:
    """With no `hazards` given: a root is mostly of a variance, which may cancel, and exponentials overflow."""
    spec, plan = analysis.spec, analysis.plan
    if not (spec and analysis.reachable) or spec.claim.reals or plan.halt or plan.circumstances.may_narrow:
        return
    for view, output in () if analysis.stopped or len(plan.outputs) != len(spec.outputs) else spec.results(plan):
        if not (output.dtype.is_float and view.sizes == output.sizes):
            continue
        has_root = TermOp.POWER in output.formula.ops and TermOp.SUM_OVER in output.formula.ops
        indices = tuple(var(f"${output.name}.{dim}") for dim in range(len(view.sizes)))
        message, place = f"{output.name} is far less accurate in floats than the spec", analysis.last_write(view.buffer)
        for hazard in hazards or [Hazard.CANCELLATION] * has_root + [Hazard.OVERFLOW] * analysis.exponentiates():
            loss = FloatLoss(view, output, hazard)
            obligation = Obligation(Code.UNSTABLE, message, place, analysis.facts.condition, loss, subject=output.name)
            yield replace(obligation, about_values=True, indices=indices), loss


def evident_loss(analysis: Analysis) -> tuple[SearchTask, Evidence] | None:
    """On the likeliest inputs for each hazard."""
    searches = (LossSearch(o, analysis, loss, LIMITS.glance_work).glance() for o, loss in suspected_losses(analysis))
    return next(filter(None, searches), None)
