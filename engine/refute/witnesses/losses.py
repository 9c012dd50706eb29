"""Looks for a loss of precision, in a replay that computes as the device does.

The standard is the reference's own bound at these inputs, widened so far that no honest order of operations reaches it.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from formalera.domains.floats.balls import Ball, BallRules, Jumps
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.core import subterms
from formalera.engine.checks.symptoms import FloatLoss
from formalera.engine.ir.verdict import Band
from formalera.engine.refute.replay import Arithmetic, Cells, Inconclusive
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.tiles import Array
from formalera.engine.refute.witnesses import excuses
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import (
    Mesh,
    affordable,
    as_run,
    ask_for_values,
    bounded,
    indices_at,
    label,
    working_dtype,
)

OUTSIDE = "the reference is undefined on these inputs, or outside the envelope"
_MARGIN, _NARROW_MARGIN = 32, 16  # Times the reference's bound.
_DEFINED_MARGIN = 4  # For a kernel that gives no number at all, the reference need only be sure to give one.
_BLOWN_UP = 8  # The most by which the margins of a norm are taken back.
_OWN_MARGIN = 8  # Times the reference's actual error.
_HEADROOM = 4  # Nearer the top of the output's format, a rounding decides whether it overflows.
_GLARING_EXCESS, _GLARING_ERROR = 2, 1e-2  # Times what is allowed, and of the value.
_LAST_ROWS, _FEW, _MANY = 2, 16, 128  # Elements along one axis.
_CHEAP = 1 << 13  # Elements that are read for those.
_BANDS = 16


def float_loss(loss: FloatLoss, call: ConcreteCall) -> SeenFault | None:
    element, output = loss.element, loss.output
    mesh = affordable(element, output.evaluated, call, _mesh(loss, call), keep=-1)
    (cells, serial, plain), recipes = _replayed(loss, call, mesh), [*filter(None, call.pattern.recipes)]
    ours, known = cells.values.astype(np.float64), ~(cells.undefined | cells.unmodelled)
    ask_for_values(call, cells)
    jumps: Jumps = "landed" if recipes and all(recipe.whole for recipe in recipes) else "both"
    rules = BallRules(working_dtype(element, output.evaluated, call), _MARGIN, _NARROW_MARGIN, serial, jumps)
    if plain < serial:
        rules = replace(rules, apart=excuses.beside_products(call.analysis), serial_apart=plain)
    with np.errstate(all="ignore"):
        ball = bounded(element, output.evaluated, call, mesh, rules, output.dtype)
        if np.isnan(ball.value).all():
            raise Inconclusive(OUTSIDE)
        if not np.isfinite(ours).all():
            near = replace(rules, margin=_DEFINED_MARGIN, narrow_margin=_DEFINED_MARGIN)
            sure = bounded(element, output.evaluated, call, mesh, near, output.dtype)
            ball = Ball(ball.value, np.where(np.isfinite(ours) | (ball.radius < np.inf), ball.radius, sure.radius))
        if _is_norm(output.evaluated) and np.any(abs(ours - ball.value) > ball.radius / _BLOWN_UP):
            once = replace(rules, margin=1, narrow_margin=1)
            linear = _MARGIN * bounded(element, output.evaluated, call, mesh, once, output.dtype).radius
            ball = Ball(ball.value, np.clip(linear, ball.radius / _BLOWN_UP, ball.radius))
        allowed = _allowed(call, ball)
        if (outside := known & _is_outside(loss, ours, ball.value, allowed)).any():
            theirs = as_run(element, output.evaluated, call, mesh)
            own = np.where(theirs == ball.value, 0, np.nan_to_num(abs(theirs - ball.value), nan=np.inf, posinf=np.inf))
            allowed = np.maximum(allowed, _OWN_MARGIN * own)
            outside &= _is_outside(loss, ours, ball.value, allowed) & (own < np.inf)
        return _seen(loss, mesh, ours, Ball(ball.value, allowed), outside) if outside.any() else None


def _is_norm(formula: Term) -> bool:
    """Whether it divides by the root of a sum, and has no jump.

    The margins are there at each step, so they may take that sum to 0, and the bound far past the margin times itself.
    """
    has_jump = not formula.ops.isdisjoint((TermOp.COMPARE, TermOp.TRUNCATE))
    has_jump |= any(call.name in ("floor", "rint") for call in subterms(formula, TermOp.FUNCTION))
    return not has_jump and any(t.height and t.number.denominator > 1 for t in subterms(formula, TermOp.POWER))


def _replayed(loss: FloatLoss, call: ConcreteCall, mesh: Mesh) -> tuple[Cells, int, int]:
    """The kernel's elements, without the roundings that are excused, and how many additions it makes in a row.

    Those are counted with its matrix products, and without.
    """
    spared = excuses.spared(call.analysis, loss.output)
    replay = call.replay(Arithmetic(machine=True, spared=spared))
    cells, serial = replay.read(loss.view, mesh), excuses.serial_depth(call.analysis, replay)
    if short := excuses.short_sums(call.analysis, serial):
        cells = call.replay(Arithmetic(machine=True, spared=spared | short)).read(loss.view, mesh)
    return cells, serial, excuses.serial_depth(call.analysis, replay, dots=False)


def _allowed(call: ConcreteCall, ball: Ball) -> Array:
    tolerated = (call.claim.tolerance or 0) * (1 + abs(ball.value))
    return np.where(np.isinf(ball.value), 0, ball.radius + tolerated)


def _is_outside(loss: FloatLoss, ours: Array, value: Array, allowed: Array) -> Array:
    dtype = loss.output.dtype
    overflows = ~np.isfinite(ours) & (abs(value) + allowed >= (dtype.largest / _HEADROOM if dtype.is_float else np.inf))
    differs = np.isfinite(value) & (allowed < np.inf) & ~(abs(ours - value) <= allowed) & ~overflows
    return np.asarray(differs | (np.isinf(value) & ~np.isinf(ours)))


def _seen(loss: FloatLoss, mesh: Mesh, ours: Array, ball: Ball, outside: Array) -> SeenFault | None:
    value, allowed = (np.asarray(part, np.float64) for part in ball)
    error = np.nan_to_num(abs(ours - value), nan=np.inf, posinf=np.inf)
    excess, relative = (np.nan_to_num(error / scale, nan=np.inf, posinf=np.inf) for scale in (allowed, abs(value)))
    glaring = outside & (excess >= _GLARING_EXCESS) & (relative >= _GLARING_ERROR)
    chosen = glaring if loss.glaring else outside
    if np.count_nonzero(chosen) < loss.count:
        return None
    positions = [tuple(map(int, position)) for position in np.argwhere(np.atleast_1d(chosen))[:, : chosen.ndim]]
    positions.sort(key=lambda at: (glaring[at], np.isinf(error[at]), min(relative[at], 1), error[at]), reverse=True)
    ends = ((at, float(value[at]), float(allowed[at])) for at in positions[:_BANDS])
    bands = tuple(Band(indices_at(mesh, at), middle - reach, middle + reach) for at, middle, reach in ends)
    at = positions[0]
    digits = 6 if relative[at] > 1e-4 else 9 if relative[at] > 1e-7 else 17
    text = f"{label(loss.element, mesh, at)}: kernel {ours[at]:.{digits}g}, spec {value[at]:.{digits}g}"
    return SeenFault(text, None, bands[0].element, float(relative[at]), bands, bool(glaring[at]))


def _mesh(loss: FloatLoss, call: ConcreteCall) -> Mesh:
    """The first and above all the last elements, as many as cost few programs."""
    shape = numbers(loss.view.sizes, call.sizes)
    if not math.prod(shape):
        raise Inconclusive("the output has no elements")
    inputs = [source.dimensions for source in call.inputs.tensors.values()]
    each = max([1, *(math.prod(sizes) // math.prod(shape) for sizes in inputs)])
    longest = max((size for sizes in inputs for size in sizes), default=1)
    widest, axes = max(((size, axis) for axis, size in enumerate(shape)), default=(0, 0))[1], []
    for axis, size in enumerate(shape):
        if axis == len(shape) - 1:
            count = min(_MANY if axis == widest else _FEW, max(_CHEAP // each, 1))
        else:
            row = max([each, *(sizes[-1] for sizes in inputs if sizes)])
            count = max(1, min(_MANY // 2, _CHEAP // row) if axis == widest else min(2, _CHEAP // longest))
        if loss.last_only:
            count = min(count, _FEW) if axis == len(shape) - 1 else min(count, _LAST_ROWS)
        if axis == len(shape) - 2:  # As many rows as take turns.
            count = max([count, *(recipe.rows for recipe in call.pattern.recipes if recipe)])
        head = 0 if loss.last_only else count // 2 if count < _FEW else count // 4
        axes.append([*dict.fromkeys([*range(min(head, size)), *range(max(size - count + head, 0), size)])])
    return np.ix_(*axes)
