"""What a call of `assert_close` or `allclose` asks of each pair of tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._comparison import get_tolerances

from formalera.engine.ir.errors import Unsupported
from formalera.frontends.recording.provenance import Provenance
from formalera.frontends.recording.repeats import Repeated, repeated


@dataclass(frozen=True, slots=True)
class Asserted:
    """abs(actual - expected) <= atol + rtol * abs(expected), everywhere."""

    sides: Repeated
    rtol: float
    atol: float
    is_exact: bool  # Whether that leaves floats no room for one rounding.
    ignores_kernels: bool  # Whether it holds although no kernel has run.


def pairs_in(actual: Any, expected: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(actual, Mapping) and isinstance(expected, Mapping) and actual.keys() == expected.keys():
        parts = [(actual[key], expected[key]) for key in actual]
    elif all(isinstance(side, list | tuple) for side in (actual, expected)) and len(actual) == len(expected):
        parts = [*zip(actual, expected, strict=True)]
    else:
        yield from [] if actual is None and expected is None else [(actual, expected)]
        return
    for pair in parts:
        yield from pairs_in(*pair)


def _shape(actual: torch.Tensor, expected: torch.Tensor, options: Mapping[str, Any]) -> Sequence[int]:
    """Raises AssertionError for what no values could mend."""
    if options.get("check_dtype", True) and actual.dtype != expected.dtype:
        raise AssertionError(f"the dtypes differ: {actual.dtype} and {expected.dtype}")
    if options.get("check_stride") and actual.stride() != expected.stride():
        raise AssertionError(f"the strides differ: {actual.stride()} and {expected.stride()}")
    if options.get("broadcasts"):
        return tuple(torch.broadcast_tensors(actual, expected)[0].shape)  # type: ignore[no-untyped-call]
    if actual.shape != expected.shape:
        raise AssertionError(f"the shapes differ: {tuple(actual.shape)} and {tuple(expected.shape)}")
    return tuple(actual.shape)


def asserted(actual: Any, expected: Any, options: Mapping[str, Any], provenance: Provenance) -> Asserted:
    """Raises Unsupported."""
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        raise Unsupported("it does not compare two tensors")
    shape = _shape(actual, expected, options)
    dtype = actual.dtype if actual.dtype == expected.dtype else torch.promote_types(actual.dtype, expected.dtype)
    rtol, atol = get_tolerances(actual, expected, rtol=options.get("rtol"), atol=options.get("atol"))
    sides = repeated(provenance.moment(actual), provenance.moment(expected), shape, dtype)
    is_exact = dtype.is_floating_point and max(rtol, atol) < torch.finfo(dtype).eps / 2
    wide = (side.detach() if side.dtype == torch.float64 else side.detach().float() for side in (actual, expected))
    first, second = wide
    if (second if provenance.moment(actual).writer.has_kernel else first).isnan().any():
        raise Unsupported("the side with no kernel has a NaN, and nothing is proved where it does")
    ignores_kernels = torch.allclose(first, second.to(first.dtype), rtol, atol, equal_nan=True)
    return Asserted(sides, float(rtol), float(atol), is_exact, ignores_kernels)
