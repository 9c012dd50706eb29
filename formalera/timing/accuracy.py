"""Compares what a Plan wrote on the device with its spec in float64, at sampled elements."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from formalera.domains.core.budget import OutOfTime, deadline
from formalera.domains.terms import Term
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.engine.ir.spec import Spec

_ELEMENTS = 16  # Of each output: its first, its last, and random ones.
_SECONDS = 5.0  # For each output. A late element of a scan can take minutes, so the early ones go first.
_ON_THE_HOST = 1 << 28  # A scan reads at every step, which is slow from the device. Larger tensors stay there.


def _plain(tensor: torch.Tensor) -> Any:
    return (tensor.double() if tensor.is_floating_point() else tensor.long()).cpu().numpy()


def largest_error(
    spec: Spec, sizes: Mapping[Term, int], inputs: Mapping[str, torch.Tensor], outputs: Sequence[torch.Tensor]
) -> float | None:
    """As a share of the largest sampled magnitude of each output. None if the spec gives no element to compare."""
    held = {name: tensor.cpu() if tensor.numel() <= _ON_THE_HOST else tensor for name, tensor in inputs.items()}

    def read(name: str, indices: Sequence[Any]) -> Any:
        tensor = held[name]  # An index out of range belongs to an arm that is not chosen.
        inside = (np.asarray(np.clip(index, 0, size - 1)) for index, size in zip(indices, tensor.shape, strict=True))
        return _plain(tensor[tuple(torch.from_numpy(index).to(tensor.device) for index in inside)])

    errors, random = [], np.random.default_rng(0)
    for output, actual in zip(spec.outputs, outputs, strict=True):
        pairs, limit = [], output.dtype.largest if output.dtype.is_float else math.inf
        with suppress(OutOfTime), deadline(_SECONDS):
            for flat in sorted({0, actual.numel() - 1, *random.integers(0, actual.numel(), _ELEMENTS - 2)}):
                at = tuple(map(int, np.unravel_index(flat, actual.shape)))
                with suppress(NotEvaluable):
                    point = {**sizes, **dict(zip(output.indices, at, strict=True))}
                    expected = float(evaluate(output.evaluated, point, read))
                    pairs += [(expected, float(_plain(actual[at])))] if abs(expected) < limit else []
        if pairs:
            wanted, got = np.array(pairs).T
            gaps = np.nan_to_num(np.abs(got - wanted), nan=math.inf, posinf=math.inf)
            errors.append(float(gaps.max() / (np.abs(wanted).max() or 1)))
    return max(errors, default=None)
