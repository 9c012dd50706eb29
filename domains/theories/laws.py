"""A test suite for any theory, by brute force on small tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from formalera.domains.core.dtypes import I32
from formalera.domains.terms import Sort, reals, var
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.theories.axioms import about_one, about_two, element_under, stated
from formalera.domains.theories.drawing import admits, witness_contents
from formalera.domains.theories.theory import DrawRequest, Theory

_SHAPES = [(0,), (1,), (2,), (3,), (4,), (0, 2), (1, 1), (1, 3), (3, 1), (2, 2), (2, 3), (1, 2, 2), (2, 1, 2)]


def check_theory(
    theory: Theory,
    *,
    shapes: Iterable[tuple[int, ...]] = (),
    ranges: Sequence[tuple[int, int]] = ((0, 0), (0, 1), (1, 3), (-1, 2)),
    seed: int = 0,
) -> int:
    """Raises AssertionError if an axiom is false of a tensor that satisfies `holds`, or if none such is drawn.

    Every tensor of each shape and range is tried, so keep them small. Returns how many satisfied `holds`.
    """
    total = 0
    for shape, (least, greatest) in product([*shapes] or [s for s in _SHAPES if theory.rank in (None, len(s))], ranges):
        every = product(range(least, greatest + 1), repeat=math.prod(shape))
        models = [x for flat in every if admits(theory, x := np.array(flat, int).reshape(shape), least, greatest)]
        if models:
            _check_axioms(theory, np.stack(models), least, greatest)
        for pattern in "normal", "least", "greatest", "ends":
            _check_draw(theory, DrawRequest(shape, least, greatest, seed, {}, pattern), exists=bool(models))
        total += len(models)
    if not total:
        raise AssertionError(f"no tensor that was tried satisfies `{theory}`: pass other `shapes` or `ranges`")
    return total


def _check_draw(theory: Theory, request: DrawRequest, *, exists: bool) -> None:
    lazy = witness_contents(theory, request)
    drawn = lazy and lazy(np.arange(request.elements)).astype(np.int64).reshape(request.sizes)
    if exists if drawn is None else not admits(theory, drawn, request.least, request.greatest):
        raise AssertionError(f"`draw` gives no contents that satisfy `holds` and the range, for {request}")


def _check_axioms(theory: Theory, models: NDArray[Any], least: int, greatest: int) -> None:
    """As a proof states them: over variables, and at reads one step out of bounds too."""
    shape, ends = models.shape[1:], (var("least"), var("greatest"))
    sizes, i, j = (tuple(var(f"{letter}{d}") for d in range(len(shape))) for letter in "nij")
    a, b = (element_under(theory, reals.read("x", at, Sort.INT), *ends, *sizes) for at in (i, j))
    model, *indices = np.ix_(range(len(models)), *(range(-1, n + 1) for n in shape * 2))
    values = dict(zip((*ends, *sizes, *i, *j), (least, greatest, *shape, *indices), strict=True))

    def read(name: str, at: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.asarray(models[(model, *(np.clip(k, 0, n - 1) for k, n in zip(at, shape, strict=True)))])

    axioms = {"possible": stated(theory, theory.possible, sizes, *ends, I32)}
    for name, axiom in (axioms | ({"each": about_one(a), "pair": about_two(a, b)} if models.size else {})).items():
        true = np.broadcast_to(evaluate(axiom, values, read), np.broadcast(model, *indices).shape)
        for number, *at in np.argwhere(~true)[:1].tolist():
            first, second = [k - 1 for k in at[: len(shape)]], [k - 1 for k in at[len(shape) :]]
            place = {"possible": "", "each": f" at {first}", "pair": f" at {first} and {second}"}[name]
            raise AssertionError(f"`{name}` is false of {models[number].tolist()} in {least}..{greatest}{place}")
