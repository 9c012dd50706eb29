"""Whether a solution starts with the problem's weights when each is built under the same seed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from formalera.domains.core.limits import LIMITS
from formalera.engine.ir.plan import Start
from formalera.frontends.kernelbench.instances import Instance, Weight, tensors_of
from formalera.frontends.kernelbench.placing import Placing
from formalera.frontends.kernelbench.recipes import TOLERANCE, UNINITIALISED
from formalera.frontends.pytorch.steps.operations import ALLOCATES
from formalera.frontends.standins.tensors.memory import tensors_in

_SEEDS = (0, 42)  # A constructor that seeds torch itself agrees under one of them at most.
_MARGIN = 100  # Times the tolerance, for a difference that is not rounding.
_NEARLY_ALL = 0.99  # Two draws agree in a few elements by chance.
_CHUNK = 1 << 20  # Elements that are compared at a time.
_Pair = tuple[Weight, Weight]  # The solution's, and the problem's.
_Tensors = dict[str, torch.Tensor]


class _Drawing(Placing):
    """Builds for real, on the CPU. Memory that nothing has written holds NaN."""

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], place: str) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and place != "cpu":
            kept = torch.get_rng_state()
            torch.set_rng_state(self.generators[place].get_state())
            result = func(*args, **kwargs)
            self.generators[place].set_state(torch.get_rng_state())
            torch.set_rng_state(kept)
            return result
        result = func(*args, **kwargs)
        for tensor in tensors_in(result) if func.overloadpacket.__name__ in ALLOCATES else ():
            tensor.fill_(math.nan if tensor.is_floating_point() else 1)
        return result


def _built(instance: Instance, seed: int) -> _Tensors:
    with _Drawing(instance.device) as drawing:
        module = instance.make(lambda: drawing.seed(seed))
    return {held.name: held.tensor.detach() for held in tensors_of(module)}


def _first_gap(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[int | None, bool, bool]:
    """The first element that plainly differs, whether nearly all do, and whether all agree."""
    first, count, agree, is_float = None, 0, True, ours.is_floating_point()
    tolerance = max(TOLERANCE, torch.finfo(ours.dtype).eps / 16) if is_float else 0.0
    for number, (a, b) in enumerate(zip(*(torch.split(x.reshape(-1), _CHUNK) for x in (ours, theirs)), strict=True)):
        a, b = (x.to(ours.dtype).to(torch.float64 if is_float else ours.dtype) for x in (a, b))
        scale = float(b.nan_to_num(0, 0, 0).abs().max()) if is_float and len(b) else 0.0
        wrong = ~(b.isnan() | a.isclose(b, 0, min(_MARGIN * tolerance, 0.05) * scale))
        if first is None and wrong.any():
            first, agree = number * _CHUNK + int(wrong.byte().argmax()), False
        count += int(wrong.sum())
        agree = agree and bool((b.isnan() | a.isclose(b, TOLERANCE if is_float else 0, 0)).all())
    return first, count >= _NEARLY_ALL * ours.numel(), agree


def _shown(pair: _Pair, seed: int, position: int, ours: float, theirs: float, *, everywhere: bool) -> Start:
    def said(weight: Weight, value: float) -> str:
        if math.isnan(value):
            return "is never initialised"
        return "comes from the GPU's generator" if "cuda" in weight.recipe.draws else f"is {value:.6g}"

    own, wanted = pair
    element = tuple(map(int, np.unravel_index(position, tuple(wanted.tensor.shape))))
    at, element = ", ".join(map(str, element)), element[:: -1 if wanted.is_transposed else 1]
    text = f"{wanted.name}{'.T' * wanted.is_transposed}[{at}] {said(own, ours)}, and in Model it {said(wanted, theirs)}"
    return Start(
        wanted.name, own.location, f"built after torch.manual_seed({seed}), {text}", None if everywhere else element
    )


def _replayed(pairs: Sequence[_Pair], build: Callable[[int], tuple[_Tensors, _Tensors]]) -> Iterator[Start]:
    """A pair that the builds show to differ has a witness. One that agrees is settled only if nothing is drawn."""
    left = list(pairs)
    # A constructor that raises, or runs out of memory, shows nothing.
    with suppress(Exception):
        for seed in _SEEDS:
            ours, theirs = build(seed) if left else ({}, {})
            for pair in list(left):
                a, b = ours[pair[0].name], theirs[pair[1].name]
                b = b.t() if pair[1].is_transposed else b
                position, everywhere, agree = _first_gap(a, b)
                # The stand-in for the GPU's generator shows only that it is not the CPU's.
                if position is not None and not all("cuda" in weight.recipe.draws for weight in pair):
                    values = (x.reshape(-1)[position].item() for x in (a, b))
                    yield _shown(pair, seed, position, next(values), next(values), everywhere=everywhere)
                    left.remove(pair)
                elif agree and not any(weight.recipe.draws for weight in pair):
                    left.remove(pair)
    yield from (Start(wanted.name, own.location, None) for own, wanted in left)


def starts_alike(own: Weight, wanted: Weight) -> bool:
    """Nothing is asked where the problem leaves a weight uninitialised."""
    expected = wanted.recipe.cast(wanted.tensor.dtype, own.tensor.dtype)
    return wanted.recipe.source == UNINITIALISED.source or own.recipe.equals(expected)


def differences(solution: Instance, model: Instance, pairs: Sequence[_Pair], is_repeatable: bool) -> tuple[Start, ...]:
    """The weights that are not proved to start alike. Only a repeatable solution is built again."""
    doubted = [pair for pair in pairs if not starts_alike(*pair)]
    if is_repeatable and max(solution.bytes, model.bytes) <= LIMITS.module_bytes:
        return tuple(_replayed(doubted, lambda seed: (_built(solution, seed), _built(model, seed))))

    def unbuilt(own: Weight, wanted: Weight) -> Start:
        a, b = (math.nan if w.recipe == UNINITIALISED else w.recipe.shift for w in (own, wanted))
        are_known = (own.recipe.source is None or own.recipe == UNINITIALISED) and wanted.recipe.source is None
        if are_known and not math.isclose(a, b, rel_tol=0.05):
            return _shown((own, wanted), _SEEDS[0], 0, a, b, everywhere=True)
        return Start(wanted.name, own.location, None)

    return tuple(unbuilt(*pair) for pair in doubted)
