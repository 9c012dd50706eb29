"""Looks for a missing, changed or wrong element of a tensor in a replay."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Primitive
from formalera.domains.floats.balls import BallRules
from formalera.domains.terms import ZERO, Term, TermOp
from formalera.domains.terms.cases import tensors_read
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.engine.checks.symptoms import (
    ChangedBySecondCall,
    ChangedByTrials,
    ChangedInput,
    Element,
    HostRaises,
    IgnoredInput,
    RejectedValue,
    StartMatters,
    UndefinedOutput,
    WrongValue,
)
from formalera.engine.ir.plan import KernelLaunch, Start, View
from formalera.engine.refute.replay import Arithmetic, Inconclusive
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.patterns import cheaper
from formalera.engine.refute.replay.tiles import Array
from formalera.engine.refute.witnesses import search_hints
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import (
    Mesh,
    affordable,
    as_run,
    ask_for_values,
    bounded,
    dtype_of,
    expected,
    first_of,
    indices_at,
    label,
    sample,
    working_dtype,
)
from formalera.engine.refute.witnesses.jumps import lost_infinity, wrong_rounding

_NOISE = 1e-11  # For inputs of size 1.
_MARGIN = 16  # A gap must be this many times the spread between readings.
_GROSS = 2.0**-10
_NUDGED = Arithmetic(literals="nudged")
_OTHER_READINGS = (Arithmetic(literals="rounded"), _NUDGED)


def changed_input(symptom: ChangedInput, call: ConcreteCall) -> SeenFault | None:
    tensor = call.analysis.memory.buffers[symptom.write.buffer]
    element = [
        np.array([evaluate(c, dict.fromkeys(c.free, 0) | {**call.point}, call.inputs.read)])
        for c in symptom.write.coordinates
    ]
    view = View(tensor.name, ZERO, tensor.sizes, tensor.strides)
    cells, before = call.replay().read(view, element), call.inputs.read(tensor.name, element)
    if np.any(cells.undefined | cells.unmodelled) or np.allclose(cells.values, before, rtol=1e-6, atol=0):
        return None
    at = ", ".join(str(index[0]) for index in element)
    return SeenFault(f"{tensor.name}[{at}] was {np.ravel(before)[0]:.6g} and is now {cells.values.flat[0]:.6g}")


def undefined_output(symptom: UndefinedOutput, call: ConcreteCall) -> SeenFault | None:
    element, unwritten, mesh = symptom.element, symptom.unwritten, sample(symptom.element, call)
    cells = call.read(element.view, mesh)
    position = first_of(cells.unwritten if unwritten else cells.undefined & ~cells.unwritten)
    if position is None:
        return None
    if unwritten:
        return SeenFault(f"{label(element, mesh, position)} is never written")
    origin = cells.origin(position)
    return SeenFault(f"{label(element, mesh, position)} comes from {origin.cause}", origin.location) if origin else None


def _changed_by(order: Sequence[int], element: Element, text: str, call: ConcreteCall) -> SeenFault | None:
    """Compares running each stage once with running them in this order. `text` has a place for each value."""
    mesh = sample(element, call)
    a, b = (one.replay().read(element.view, mesh) for one in (call, call.running(order)))
    proper = ~(a.undefined | a.unmodelled | b.undefined | b.unmodelled)
    at = first_of(proper & ~np.isclose(a.values, b.values, rtol=1e-6, atol=0, equal_nan=True))
    return None if at is None else SeenFault(f"{label(element, mesh, at)}: {text.format(a.values[at], b.values[at])}")


def changed_by_trials(symptom: ChangedByTrials, call: ConcreteCall) -> SeenFault | None:
    """One trial is the least that the tuner does."""
    stages, launch = call.analysis.stages, call.analysis.stages[symptom.stage].step
    if not isinstance(launch, KernelLaunch) or launch.zeroed or launch.restored:
        return None
    order = sorted([*range(len(stages)), symptom.stage])
    return _changed_by(order, symptom.element, "{:.6g} after one run, {:.6g} after a trial and a run", call)


def changed_by_second_call(symptom: ChangedBySecondCall, call: ConcreteCall) -> SeenFault | None:
    first, text = range(len(call.analysis.stages)), "{:.6g} from one call, {:.6g} from the next"
    order = [*first, *(stage for stage in first if stage not in symptom.fills)]
    return next(filter(None, (_changed_by(order, element, text, call) for element in symptom.elements)), None)


def start_matters(symptom: StartMatters, call: ConcreteCall) -> SeenFault | None:
    """Where rows repeat, no one element can change alone."""
    start, spec, tensors = symptom.start, call.analysis.spec, call.analysis.signature.tensors
    short = cheaper(tensors, [numbers(t.sizes, call.sizes) for t in tensors]) if start.element is None else []
    results = [
        pair
        for pair in (spec.results(call.analysis.plan) if spec else ())
        if start.name in tensors_read(pair[1].formula)
    ]
    for view, output in results:
        for one in [*map(call.redrawn, short)] or [call]:
            with suppress(Inconclusive, NotEvaluable):
                if place := _changes_with(start, Element(output.name, view, output.indices), output.evaluated, one):
                    return SeenFault(f"{start.shows}; {place} depends on it")
    return None


def ignored_input(symptom: IgnoredInput, call: ConcreteCall) -> SeenFault | None:
    """The two values are too far apart for any one result to be near both, over the reals and in the spec's dtypes."""
    element, formula, name = symptom.element, symptom.formula, symptom.name
    mesh = affordable(element, formula, call, sample(element, call))
    with np.errstate(all="ignore"):
        a, b = _with_and_without(name, (), element, formula, call, mesh)
        size, own = np.maximum(np.abs(a), np.abs(b)), np.abs(as_run(element, formula, call, mesh) - a)
        allowed = _MARGIN * own + size / _MARGIN + _GROSS + 2 * (call.claim.tolerance or 0) * (1 + size)
        if (at := first_of(np.abs(a - b) > allowed)) is None:
            return None
    values = f"{label(element, mesh, at)} should be {a[at]:.6g}, and {b[at]:.6g} if it has other values"
    return SeenFault(f"{name} is never read; {values}", element=indices_at(mesh, at))


def _with_and_without(
    changed: str, where: Sequence[int], element: Element, formula: Term, call: ConcreteCall, mesh: Mesh
) -> tuple[Array, Array]:
    """The spec on the call's inputs, and with one of them drawn again: at one element, or else all over."""
    other = call.redrawn(replace(call.pattern, seed=call.pattern.seed + 1)).inputs

    def read(name: str, indices: Sequence[Array]) -> Any:
        if name != changed:
            return call.inputs.read(name, indices)
        is_there = math.prod(map(np.equal, indices, where))
        return np.where(is_there, other.read(name, indices), call.inputs.read(name, indices))

    a, b = (expected(element, formula, call, mesh, read=reader).astype(np.float64) for reader in (None, read))
    return a, b


def _changes_with(start: Start, element: Element, formula: Term, call: ConcreteCall) -> str | None:
    mesh = affordable(element, formula, call, sample(element, call))
    with np.errstate(all="ignore"):
        a, b = _with_and_without(start.name, start.element or (), element, formula, call, mesh)
        at = first_of(np.isfinite(a) & np.isfinite(b) & ~np.isclose(a, b, rtol=1e-7, atol=1e-9))
    return None if at is None else label(element, mesh, at)


def host_raises(symptom: HostRaises, call: ConcreteCall) -> SeenFault | None:
    """Over the reals and on the device alike, so that no order of operations decides it."""
    for arithmetic in (Arithmetic(), Arithmetic(machine=True)):
        cells = call.read(symptom.operand, (), arithmetic)
        value = float(cells.values.item())
        if np.any(cells.undefined | cells.unmodelled) or not symptom.fatal.lo <= value <= symptom.fatal.hi:
            return None
    with np.errstate(all="ignore"):
        wanted = (as_run(element, formula, call, sample(element, call)) for element, formula in symptom.results)
        return SeenFault(f"the float is {value:.6g}") if all(np.isfinite(y).all() for y in wanted) else None


def wrong_value(symptom: WrongValue, call: ConcreteCall) -> SeenFault | None:
    if symptom.rounded:
        with suppress(NotEvaluable):
            return wrong_rounding(symptom, symptom.rounded, call)
    mesh = affordable(symptom.element, symptom.formula, call, sample(symptom.element, call))
    seen = _differs(symptom.element, symptom.formula, call, mesh)
    return seen or (lost_infinity(symptom, call, mesh) if symptom.infinities and _is_moderate(call) else None)


def _differs(element: Element, formula: Term, call: ConcreteCall, mesh: Mesh) -> SeenFault | None:
    cells = call.read(element.view, mesh)
    ask_for_values(call, cells)
    spec = partial(expected, element, formula, call, mesh)
    with np.errstate(all="ignore"):
        ours, theirs = cells.values.astype(np.float64), spec(np.float64)
        comparable = ~(cells.undefined | cells.unmodelled) & np.isfinite(theirs)
        gap = np.abs(ours - theirs)
        wrong = comparable & ~(gap <= 1e-9 * np.maximum(np.abs(ours), np.abs(theirs))) | (comparable & np.isinf(ours))
        # Below this, a cancellation may have lost the value in every precision alike.
        wrong &= ~(gap < _NOISE * max(1.0, abs(call.pattern.scale) * max(map(abs, call.pattern.factors))))
        if tolerance := call.claim.tolerance:
            wrong &= ~(gap <= tolerance * (1 + np.abs(theirs)))
        if (position := first_of(wrong)) is None:
            return None
        # One element is cheaper to run again, and most often is enough.
        alone = np.ix_(*([i] for i in indices_at(mesh, position)))
        if math.prod(wrong.shape[:-1] or wrong.shape) > 1 and (seen := _differs(element, formula, call, alone)):
            return seen
        # What changes with the reading of a literal or with the precision of the replay is not evidence.
        evident = call.brief and bool(np.all(gap > 1e-5 * np.abs(theirs)))
        if not evident and call.longest > LIMITS.slow_attempt and not (call.brief or call.claim.reals):
            evident = _is_steady(element, formula, call, mesh, ours, theirs)
            if not evident and 2 * call.longest > LIMITS.search_work:  # Other inputs are a better use of the work.
                return None
        spread = 0 if evident else np.abs(spec(np.longdouble) - theirs)
        if not evident and TermOp.LITERAL in formula.ops:
            spread = spread + np.abs(expected(element, _NUDGED.with_literals(formula), call, mesh) - theirs)
        literals = _OTHER_READINGS if not evident and search_hints.has_inexact_literals(call.analysis) else ()
        for arithmetic in () if evident else (*literals, Arithmetic(extended=True)):
            again = call.read(element.view, mesh, arithmetic).values
            wrong &= np.isfinite(again) == np.isfinite(ours)
            spread = spread + np.abs(again - ours)
        wrong &= np.where(np.isfinite(ours), gap > _MARGIN * spread, _is_moderate(call))
        if wrong.any() and not (call.brief or call.claim.reals):
            wrong &= _shows_in_floats(element, formula, call, mesh, wrong, ours, theirs)
    if (position := first_of(wrong)) is None:
        return None
    digits = 6 if not gap[position] < 1e-4 * abs(theirs[position]) else 12
    text = f"kernel {ours[position]:.{digits}g}, spec {theirs[position]:.{digits}g}"
    relative = float(gap[position]) / (abs(float(theirs[position])) or 1.0)
    return SeenFault(
        f"{label(element, mesh, position)}: {text}", cells.writer(position), indices_at(mesh, position), relative
    )


def _is_steady(element: Element, formula: Term, call: ConcreteCall, mesh: Mesh, ours: Array, theirs: Array) -> bool:
    """Whether even the device's roundings move each side by far less than the gap. That spares three slow replays."""
    machine = call.read(element.view, mesh, Arithmetic(machine=True)).values
    moves = np.abs(machine - ours) + np.abs(as_run(element, formula, call, mesh) - theirs)
    return bool(np.all(np.abs(ours - theirs) > _MARGIN * moves + _GROSS * np.abs(theirs)))


def _shows_in_floats(
    element: Element, formula: Term, call: ConcreteCall, mesh: Mesh, wrong: Array, ours: Array, theirs: Array
) -> Array:
    """Where the gap is beyond the output's rounding and the reference's bound, over the reals and on the device.

    The bound of a long formula in a narrow dtype is far above its error, so a gross gap need only be far above that.
    """
    cells, dtype = call.read(element.view, mesh, Arithmetic(machine=True)), dtype_of(element, call)
    machine, run = cells.values.astype(np.float64), as_run(element, formula, call, mesh)
    gaps = [np.where(a == b, 0, np.abs(a - b)) for a, b in ((ours, theirs), (machine, theirs), (machine, run))]
    gap = np.where(cells.unmodelled, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).min(axis=0))
    size = np.where(np.isfinite(theirs), np.abs(theirs), 0)
    rounding = dtype.roundoff * np.maximum(size, 2.0**dtype.min_exponent) if dtype.is_float else 0
    allowed = rounding + (call.claim.tolerance or 0) * (1 + size)
    own = np.where(run == theirs, 0, np.abs(run - theirs))
    is_gross = gap > allowed + np.fmax(_MARGIN * own, size / _MARGIN + _GROSS)
    if np.any(wrong & is_gross) or not np.any(wrong & (gap > allowed)):
        return np.asarray(is_gross)
    rules = BallRules(working_dtype(element, formula, call), margin=2, jumps="exact")
    radius = bounded(element, formula, call, mesh, rules).radius
    return np.asarray(gap > allowed + np.where(radius < np.inf, radius, _MARGIN * own))


def _is_moderate(call: ConcreteCall) -> bool:
    """Whether an infinity or a NaN in a replay is the kernel's own, and not `exp` leaving the range of floats."""
    pattern = call.pattern
    small = pattern.shape != "heavy-tailed" and all(abs(pattern.scale * factor) <= 10 for factor in pattern.factors)
    return small or not call.analysis.exponentiates()


def _expected_with_nan(element: Element, formula: Term, call: ConcreteCall, mesh: Mesh) -> float:
    """A formula does not keep which way torch's comparisons go on a NaN, so that must make no difference."""

    def on_nan(answer: bool) -> float:
        seen: dict[Term, Any] = {}

        def tap(term: Term, value: Any) -> Any:
            seen[term] = value
            for operand in term.args if term.op is TermOp.COMPARE else ():
                value = np.where(np.isnan(np.asarray(seen.get(operand, 0), float)), answer, value)
            return value

        return float(expected(element, formula, call, mesh, tap=tap).item())

    value = on_nan(False)
    if TermOp.COMPARE in formula.ops and not np.array_equal(value, on_nan(True), equal_nan=True):
        raise Inconclusive("the spec compares a NaN")
    return value


def rejected_value(symptom: RejectedValue, call: ConcreteCall) -> SeenFault | None:
    if not all(map(math.isfinite, call.overrides.values())):
        atomics = (op for op in call.analysis.operations() if op.primitive is Primitive.ATOMIC)
        if any(op.attribute.kind in ("max", "min") and op.operands[2].dtype.is_float for op in atomics):
            raise Inconclusive("what an atomic maximum makes of a NaN is not modelled")
    element, formula = symptom.element, symptom.formula
    mesh, first = np.ix_(*([call.point.get(index, 0)] for index in element.indices)), (0,) * len(element.indices)
    cells = call.replay().read(element.view, mesh)
    if cells.undefined[first] or cells.unmodelled[first]:
        return None
    value = float(cells.values[first])
    spec = None if formula is None else _expected_with_nan(element, formula, call, mesh)
    if not symptom.is_wrong(value, spec):
        return None
    text = f"{label(element, mesh, first)}: kernel {value:.6g}" + ("" if spec is None else f", spec {spec:.6g}")
    return SeenFault(text, element=indices_at(mesh, first))
