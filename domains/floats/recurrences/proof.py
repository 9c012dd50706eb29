"""The proof in floats, for a kernel and a reference that may carry state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from formalera.domains.core.dtypes import F64
from formalera.domains.core.interval import Interval
from formalera.domains.floats.hazards import Hazard, Unproved
from formalera.domains.floats.products import ANY_ORDER
from formalera.domains.floats.proof import Stability, stability
from formalera.domains.floats.ranges import around
from formalera.domains.floats.recurrences.linear import without_linear_scans
from formalera.domains.floats.recurrences.orders import check_integer_keys, stability_of_ranked, with_picks_read
from formalera.domains.floats.recurrences.standins import StandIns
from formalera.domains.floats.recurrences.states import STATE, Demand, by_steps
from formalera.domains.floats.setting import HEADROOM, FloatInput, Setting
from formalera.domains.floats.terms import over_the_reals
from formalera.domains.induction import System
from formalera.domains.normal.clamps import without_idle_limits
from formalera.domains.normal.equality.coefficients import has_long_weights
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.cases import tensors_read


def stability_with_state(
    facts: Facts, kernel: Term, reference: Term, setting: Setting, systems: Sequence[System]
) -> Stability:
    """`systems` define the unknown values of `kernel`."""
    chooses = TermOp.PLACE in reference.ops or {TermOp.COMPARE, TermOp.MAX_OVER} <= kernel.ops
    if not (systems or chooses) and TermOp.STATE not in reference.ops:
        return stability(facts, kernel, reference, setting)
    standins = StandIns(systems, Normaliser(over_the_reals(reference), facts))
    if standins.only_chooses(kernel):
        return Stability()
    try:
        if TermOp.STATE in reference.ops and (claims := by_steps(standins, Demand(facts, kernel, reference))):
            return _step_by_step(facts, claims, setting)
        kernel = standins.resolved(kernel)
        check_integer_keys(facts, kernel, reference)
    except Unproved as stopped:
        return Stability(stopped=stopped, where=facts.condition)
    if TermOp.PLACE in reference.ops:
        result = stability_of_ranked(facts, kernel, without_linear_scans(reference), setting, standins.lemmas)
    else:
        kernel = with_picks_read(facts, kernel, standins.lemmas) if chooses else kernel
        if has_long_weights(solved := without_linear_scans(reference)):  # A chunk may clamp its decays, to be safe.
            declared = {name: Interval(*given.span) for name, given in setting.inputs.items() if given.is_declared}
            kernel = without_idle_limits(standins.lemmas, facts, kernel, declared)
        result = stability(facts, kernel, solved, setting)
    if ANY_ORDER in result.assumptions and TermOp.PRODUCT_OVER not in reference.ops:
        reason = "a product of many factors may overflow, and the reference's recurrence forms none"
        return replace(result, stopped=Unproved(Hazard.OVERFLOW, reason, None), where=facts.condition)
    return result


def _step_by_step(facts: Facts, claims: Sequence[Demand], setting: Setting) -> Stability:
    """A state is an input within the envelope. Its format is taken as wide, so that no cast of it counts as exact."""
    read = {name for claim in claims for name in tensors_read(claim.kernel) | tensors_read(claim.reference)}
    states = {name: FloatInput(F64, around(HEADROOM)) for name in read if name.startswith(STATE)}
    setting, total = replace(setting, inputs={**setting.inputs, **states}), Stability()
    for claim in claims:
        own = setting if claim is claims[-1] else replace(setting, output=setting.working, tolerance=None)
        result = stability(claim.facts, claim.kernel, claim.reference, own)
        total = replace(
            result,
            factor=max(total.factor, result.factor),
            chain=max(total.chain, result.chain),
            lines=result.lines | total.lines,
            assumptions=total.assumptions | result.assumptions,
        )
        if result.stopped:
            return replace(total, where=facts.condition)
    return total
