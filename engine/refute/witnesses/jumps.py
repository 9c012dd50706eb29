"""Wrong values that a replay over the reals does not show: an infinity that is lost, or a rounding that is meant."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from formalera.domains.core.dtypes import F64
from formalera.domains.terms import Term, TermOp, reals
from formalera.domains.terms.core import rebuild, rewritten
from formalera.domains.terms.formats import rounds_to
from formalera.engine.checks.symptoms import WrongValue
from formalera.engine.refute.replay import Arithmetic, Cells
from formalera.engine.refute.replay.arithmetic import rounding
from formalera.engine.refute.replay.tiles import Array
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import Mesh, expected, first_of, indices_at, label, sample

_NUDGE = 2.0**-16  # Far more than float32's errors, and far less than a narrow format's step.


def _nudged(term: Term, direction: int) -> Term:
    """With each operand of a rounding a little nearer to 0, or further from it."""
    scale = reals.literal(1 + direction * _NUDGE, F64)

    def moved(call: Term) -> Term:
        return rebuild(call, [reals.multiply(call.args[0], scale)]) if rounds_to(call) else call

    return rewritten(term, TermOp.FUNCTION, moved)


def _apart(ours: Array, theirs: Array, tolerance: float) -> Any:
    return ~np.isnan(theirs) & ~np.isclose(ours, theirs, rtol=tolerance, atol=1e-11)


def _seen(symptom: WrongValue, mesh: Mesh, cells: Cells, theirs: Array, wrong: Array) -> SeenFault | None:
    if (at := first_of(wrong & ~(cells.undefined | cells.unmodelled))) is None:
        return None
    kernel, spec = float(cells.values[at]), float(theirs[at])
    text = f"{label(symptom.element, mesh, at)}: kernel {kernel:.6g}, spec {spec:.6g}"
    gap = abs(kernel - spec) / (abs(spec) or 1.0) if math.isfinite(spec) else math.inf
    return SeenFault(text, cells.writer(at), indices_at(mesh, at), gap)


def lost_infinity(symptom: WrongValue, call: ConcreteCall, mesh: Mesh) -> SeenFault | None:
    """The spec is infinite in any precision, and the kernel is not that infinity, over the reals or on the device."""
    formula = symptom.formula
    if formula.ops.isdisjoint({TermOp.INFINITY, TermOp.POWER, TermOp.LOG}):
        return None
    theirs = expected(symptom.element, formula, call, mesh)
    if not np.any(wrong := np.isinf(theirs)):
        return None
    wrong &= expected(symptom.element, formula, call, mesh, np.longdouble) == theirs
    for arithmetic in Arithmetic(), Arithmetic(machine=True):
        cells = call.replay(arithmetic).read(symptom.element.view, mesh)
        # The sign of a quotient by 0 is that of the 0, which a formula does not keep.
        wrong &= ~np.isinf(cells.values) if TermOp.POWER in formula.ops else cells.values != theirs
    return _seen(symptom, mesh, cells, theirs, wrong)


def wrong_rounding(symptom: WrongValue, terms: tuple[Term, Term], call: ConcreteCall) -> SeenFault | None:
    """The device has to differ from torch. That alone may come from a tie, or from a rounding that neither means.

    So the kernel's term and the spec's, as the proof compared them, must differ as well, however their ties go.
    """
    element, mesh = symptom.element, sample(symptom.element, call)
    value = partial(expected, element, call=call, mesh=mesh)
    dtype = call.analysis.memory.buffers[element.view.buffer].dtype
    with np.errstate(all="ignore"):
        ours, theirs = (np.asarray(value(term), np.float64) for term in terms)
        wrong = _apart(ours, theirs, _NUDGE)
        if np.any(wrong):
            sides = zip(terms, (ours, theirs), strict=True)
            moves = (value(_nudged(term, way)) - plain for term, plain in sides for way in (1, -1))
            wrong &= ~(np.abs(ours - theirs) <= 2 * sum(map(np.abs, moves)))
        if not np.any(wrong):
            return None
        cells = call.replay(Arithmetic(machine=True)).read(element.view, mesh)
        torch = np.asarray(value(symptom.formula, real=np.float64 if dtype == F64 else np.float32, tap=rounding), float)
        device = cells.values.astype(np.float64)
        # An overflow that the spec does not mean is outside the claim.
        wrong &= np.isfinite(torch) | (torch == theirs)
        step = 2 * dtype.roundoff if dtype.is_float and dtype.bits > 8 else 0
        return _seen(symptom, mesh, cells, torch, wrong & _apart(device, torch, step))
