"""Looks for a loss of precision in a replay that rounds every operation to its dtype.

The baseline is the spec run in its own dtypes: a kernel is blamed only where that does far better.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from formalera.domains.core.dtypes import F32, F64, DType
from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.core import subterms
from formalera.engine.checks.symptoms import NarrowLoss, RoundingLoss
from formalera.engine.refute.replay import Arithmetic, Inconclusive
from formalera.engine.refute.replay.arithmetic import held_in, rounding
from formalera.engine.refute.replay.tiles import Array
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import Mesh, expected, first_of, indices_at, label, sample

TOLERANCE = 2e-2  # Of the output's largest magnitude, or of 1.
UNDEFINED = "the spec is undefined on the inputs that were drawn"
_FAR_BETTER = 8
_HEADROOM = 16  # Nearer the top of the output's format, any order of operations may overflow.
_UNRESOLVED = 5e4  # Float32 has too few digits left for exp or sin of what is mostly larger.
_TAME = ("erf", "log1p", "log2")
_SHAKES = 2
_RECURRENCES, _REDRAWS = 2, 4  # A loss must show again on other draws: an unlucky cancellation or a near tie does not.


def _exact(loss: RoundingLoss, call: ConcreteCall, mesh: Mesh, headroom: float = _HEADROOM) -> tuple[Array, Array]:
    """The spec over the reals, and the elements at which floats can be asked to come close."""
    resolved, formula, dtype = True, loss.output.evaluated, loss.output.dtype

    def watch(term: Term, value: Any) -> Any:
        nonlocal resolved
        if term in arguments:
            sizes = np.abs(value)[np.isfinite(value) & (value != 0)]
            resolved &= 4 * np.count_nonzero(sizes > _UNRESOLVED) <= 3 * sizes.size
        return value

    arguments = {t.args[0] for t in subterms(formula, TermOp.EXP, TermOp.FUNCTION) if t.data not in _TAME}
    values = expected(loss.element, formula, call, mesh, np.float64, watch).astype(np.float64)
    return values, (np.abs(values) < (dtype.largest / headroom if dtype.is_float else np.inf)) & resolved


def _own_error(loss: RoundingLoss, call: ConcreteCall, mesh: Mesh, exact: Array, shakes: int = 0) -> Array:
    """Of the spec in its own dtypes: the worst of a plain run and some `shakes`.

    A shake moves every input, and every rounding but the last, by a few units in the last place. So a spec that
    escaped an ill-conditioned step by luck sets no standard.
    """
    formula, dtype = loss.output.evaluated, loss.output.dtype
    real = np.float64 if dtype == F64 else np.float32

    def run(shake: int) -> Array:
        def read(name: str, indices: Sequence[Array]) -> Array:
            values = call.inputs.read(name, indices)
            return _shaken(values, F64 if dtype == F64 else F32, shake) if values.dtype.kind == "f" else values

        def tap(term: Term, value: Any) -> Any:
            is_inner = term.op is TermOp.ROUNDED and term is not formula and term.args[0].sort is Sort.REAL
            return rounding(term, _shaken(value, term.data, shake) if is_inner else value)

        values = expected(loss.element, formula, call, mesh, real, tap, read)
        return held_in(dtype, values.astype(real)) if dtype.is_float else values

    return np.asarray(np.max([_error(run(shake), exact) for shake in range(1 + shakes)], axis=0))


def _machine(loss: RoundingLoss, call: ConcreteCall, mesh: Mesh, spared: frozenset[Hashable] = frozenset()) -> Array:
    replay = call.replay(Arithmetic(machine=True, spared=loss.spared | spared))
    cells = replay.read(loss.element.view, mesh)
    if position := first_of(np.atleast_1d(cells.unmodelled)):
        origin = cells.origin(position[: cells.values.ndim])
        raise Inconclusive(f"{origin.cause if origin else 'a value'} is not modelled")
    return cells.values.astype(np.float64)


def _seen(loss: RoundingLoss, mesh: Mesh, position: tuple[int, ...], ours: Array, exact: Array) -> SeenFault:
    digits = 9 if abs(ours[position] - exact[position]) < 1e-4 * abs(exact[position]) else 6
    text = f"kernel {ours[position]:.{digits}g}, spec {exact[position]:.{digits}g}"
    return SeenFault(f"{label(loss.element, mesh, position)}: {text}", element=indices_at(mesh, position))


def _shaken(values: Any, dtype: DType, shake: int) -> Any:
    """Equal values stay equal."""
    if not shake:
        return values
    direction = np.nan_to_num(np.sin(1e5 * shake * np.asarray(values, np.float64)))
    return np.asarray(values * (1 + direction * 2.0 ** (2 - dtype.precision)), np.asarray(values).dtype)


def _error(values: Array, exact: Array) -> Array:
    return np.asarray(np.nan_to_num(np.abs(values - exact), nan=np.inf, posinf=np.inf))


def _worst(loss: RoundingLoss, call: ConcreteCall, mesh: Mesh) -> tuple[SeenFault, float, float] | None:
    """The worst element, its error and the spec's worst, if the kernel is outside the tolerance."""
    with np.errstate(all="ignore"):
        exact, fair = _exact(loss, call, mesh)
        if np.isnan(exact).all() and call.pattern.scale == 1:
            raise Inconclusive(UNDEFINED)
        if not fair.any():
            return None
        ours, scale = _machine(loss, call, mesh), max(1.0, np.abs(exact[fair]).max())
        error = np.where(fair, _error(ours, exact), 0) / scale
        if error.max() <= TOLERANCE:
            return None
        theirs = _own_error(loss, call, mesh, exact, _SHAKES)[fair].max() / scale
    return _seen(loss, mesh, first_of(error == error.max()) or (), ours, exact), error.max(), theirs


def unstable(loss: RoundingLoss, call: ConcreteCall) -> SeenFault | None:
    """An output that is not finite, or is off by more than the tolerance, on these inputs and on others like them."""
    mesh, pattern = sample(loss.element, call), call.pattern
    if (first := _worst(loss, call, mesh)) is None or not first[1] > _FAR_BETTER * first[2]:
        return None
    others = (_worst(loss, call.redrawn(replace(pattern, seed=pattern.seed + 1 + n)), mesh) for n in range(_REDRAWS))
    losses = [first, *islice(filter(None, others), _RECURRENCES)]
    is_typical = len(losses) > _RECURRENCES
    is_own = min(ours for _, ours, _ in losses) > _FAR_BETTER * max(theirs for _, _, theirs in losses)
    return first[0] if is_typical and is_own else None


def too_narrow(loss: NarrowLoss, call: ConcreteCall) -> SeenFault | None:
    mesh, dtype = sample(loss.element, call), loss.output.dtype
    with np.errstate(all="ignore"):
        exact, fair = _exact(loss, call, mesh, headroom=1)
        if not fair.any():
            return None
        ours = _machine(loss, call, mesh)
        binade = np.maximum(np.frexp(exact)[1] - 1, dtype.min_exponent)
        half_ulp = np.ldexp(1.0, binade - dtype.precision) if dtype.is_float else 0
        error = _error(ours, exact)
        worse = fair & (error > loss.margin * half_ulp)
        if worse.any():
            worse &= error > loss.margin * _own_error(loss, call, mesh, exact)
        if worse.any() and dtype != F64:  # A rounding that is left out still keeps only float32.
            worse &= error > loss.margin * _error(_machine(loss, call, mesh, loss.sites), exact)
    position = first_of(worse & (error == np.max(error, where=worse, initial=0)))
    return None if position is None else _seen(loss, mesh, position, ours, exact)
