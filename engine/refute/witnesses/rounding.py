"""Looks for a loss of precision in a replay that rounds every operation to its dtype.

The yardstick is the spec run in its own dtypes: a kernel is blamed only where that does far better.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from formalera.domains.core.dtypes import F32, F64, DType
from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.core import subterms
from formalera.engine.refute.replay import Arithmetic, Inconclusive
from formalera.engine.refute.replay.arithmetic import held_in, rounding
from formalera.engine.refute.replay.tiles import Array
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import Element, Mesh, first_of

TOLERANCE = 2e-2  # Of the output's largest magnitude, or of 1.
UNDEFINED = "the spec is undefined on the inputs that were drawn"
_FAR_BETTER = 8
_HEADROOM = 16  # Nearer the top of the output's format, any order of operations may overflow.
_UNRESOLVED = 5e4  # Float32 has too few digits left for exp or sin of what is mostly larger.
_SHAKES = 2
_RECURRENCES, _REDRAWS = 2, 4  # A loss must show again on other draws: an unlucky cancellation or a near tie does not.


@dataclass(frozen=True, slots=True)
class ErrorBaseline:
    element: Element
    formula: Term
    dtype: DType  # Of the output.
    spared: frozenset[Hashable]  # The operations whose rounding is a listed assumption.

    def exact(self, scene: ConcreteCall, mesh: Mesh, headroom: float = _HEADROOM) -> tuple[Array, Array]:
        """The spec over the reals, and the elements at which floats can be asked to come close."""
        resolved = True

        def watch(term: Term, value: Any) -> Any:
            nonlocal resolved
            if term in arguments:
                sizes = np.abs(value)[np.isfinite(value) & (value != 0)]
                resolved &= 4 * np.count_nonzero(sizes > _UNRESOLVED) <= 3 * sizes.size
            return value

        arguments = {call.args[0] for call in subterms(self.formula, TermOp.EXP, TermOp.FUNCTION) if call.data != "erf"}
        values = self.element.expected(self.formula, scene, mesh, np.float64, watch).astype(np.float64)
        return values, (np.abs(values) < (self.dtype.largest / headroom if self.dtype.is_float else np.inf)) & resolved

    def own_error(self, scene: ConcreteCall, mesh: Mesh, exact: Array, shakes: int = 0) -> Array:
        """Of the spec in its own dtypes: the worst of a plain run and some `shakes`.

        A shake moves every input, and every rounding but the last, by a few units in the last place. So a spec that
        escaped an ill-conditioned step by luck sets no standard.
        """
        real = np.float64 if self.dtype == F64 else np.float32

        def run(shake: int) -> Array:
            def read(name: str, indices: Sequence[Array]) -> Array:
                values = scene.inputs.read(name, indices)
                return _shaken(values, F64 if self.dtype == F64 else F32, shake) if values.dtype.kind == "f" else values

            def tap(term: Term, value: Any) -> Any:
                is_inner = term.op is TermOp.ROUNDED and term is not self.formula and term.args[0].sort is Sort.REAL
                return rounding(term, _shaken(value, term.data, shake) if is_inner else value)

            values = self.element.expected(self.formula, scene, mesh, real, tap, read)
            return held_in(self.dtype, values.astype(real)) if self.dtype.is_float else values

        return np.asarray(np.max([_error(run(shake), exact) for shake in range(1 + shakes)], axis=0))

    def machine(self, scene: ConcreteCall, mesh: Mesh, spared: frozenset[Hashable] = frozenset()) -> Array:
        replay = scene.replay(Arithmetic(machine=True, spared=self.spared | spared))
        cells = replay.read(self.element.view, mesh)
        if position := first_of(np.atleast_1d(cells.unmodelled)):
            origin = cells.origin(position[: cells.values.ndim])
            raise Inconclusive(f"{origin.cause if origin else 'a value'} is not modelled")
        return cells.values.astype(np.float64)

    def seen(self, mesh: Mesh, position: tuple[int, ...], ours: Array, exact: Array) -> SeenFault:
        digits = 9 if abs(ours[position] - exact[position]) < 1e-4 * abs(exact[position]) else 6
        text = f"kernel {ours[position]:.{digits}g}, spec {exact[position]:.{digits}g}"
        return SeenFault(f"{self.element.label(mesh, position)}: {text}", element=self.element.at(mesh, position))


def _shaken(values: Any, dtype: DType, shake: int) -> Any:
    """Equal values stay equal."""
    if not shake:
        return values
    direction = np.nan_to_num(np.sin(1e5 * shake * np.asarray(values, np.float64)))
    return np.asarray(values * (1 + direction * 2.0 ** (2 - dtype.precision)), np.asarray(values).dtype)


def _error(values: Array, exact: Array) -> Array:
    return np.asarray(np.nan_to_num(np.abs(values - exact), nan=np.inf, posinf=np.inf))


def _loss(yardstick: ErrorBaseline, scene: ConcreteCall, mesh: Mesh) -> tuple[SeenFault, float, float] | None:
    """The worst element, its error and the spec's worst, if the kernel is outside the tolerance."""
    with np.errstate(all="ignore"):
        exact, fair = yardstick.exact(scene, mesh)
        if np.isnan(exact).all() and scene.pattern.scale == 1:
            raise Inconclusive(UNDEFINED)
        if not fair.any():
            return None
        ours, scale = yardstick.machine(scene, mesh), max(1.0, np.abs(exact[fair]).max())
        error = np.where(fair, _error(ours, exact), 0) / scale
        if error.max() <= TOLERANCE:
            return None
        theirs = yardstick.own_error(scene, mesh, exact, _SHAKES)[fair].max() / scale
    return yardstick.seen(mesh, first_of(error == error.max()) or (), ours, exact), error.max(), theirs


def unstable(yardstick: ErrorBaseline, scene: ConcreteCall) -> SeenFault | None:
    """An output that is not finite, or is off by more than the tolerance, on these inputs and on others like them."""
    mesh, pattern = yardstick.element.sample(scene), scene.pattern
    if (first := _loss(yardstick, scene, mesh)) is None or not first[1] > _FAR_BETTER * first[2]:
        return None
    others = (
        _loss(yardstick, scene.redrawn(replace(pattern, seed=pattern.seed + 1 + n)), mesh) for n in range(_REDRAWS)
    )
    losses = [first, *islice(filter(None, others), _RECURRENCES)]
    is_typical = len(losses) > _RECURRENCES
    is_own = min(ours for _, ours, _ in losses) > _FAR_BETTER * max(theirs for _, _, theirs in losses)
    return first[0] if is_typical and is_own else None


def too_narrow(
    yardstick: ErrorBaseline, sites: frozenset[Hashable], factor: float, scene: ConcreteCall
) -> SeenFault | None:
    """An element that the roundings at `sites` make `factor` times worse than any other rounding explains."""
    mesh, dtype = yardstick.element.sample(scene), yardstick.dtype
    with np.errstate(all="ignore"):
        exact, fair = yardstick.exact(scene, mesh, headroom=1)
        if not fair.any():
            return None
        ours = yardstick.machine(scene, mesh)
        binade = np.maximum(np.frexp(exact)[1] - 1, dtype.min_exponent)
        half_ulp = np.ldexp(1.0, binade - dtype.precision) if dtype.is_float else 0
        error = _error(ours, exact)
        worse = fair & (error > factor * half_ulp)
        if worse.any():
            worse &= error > factor * yardstick.own_error(scene, mesh, exact)
        if worse.any() and dtype != F64:  # A rounding that is left out still keeps only float32.
            worse &= error > factor * _error(yardstick.machine(scene, mesh, sites), exact)
    position = first_of(worse & (error == np.max(error, where=worse, initial=0)))
    return None if position is None else yardstick.seen(mesh, position, ours, exact)
