"""The checks that torch makes of real tensors, and not of meta ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from formalera.domains.terms import Term, all_of, any_of, equal
from formalera.domains.terms.polynomials import multiply_out
from formalera.frontends.pytorch.aten import name_of
from formalera.frontends.pytorch.steps import miniatures
from formalera.frontends.standins.base.recording import refuse
from formalera.frontends.standins.sizes import layouts
from formalera.frontends.standins.sizes.symbolic import holds, term_of
from formalera.frontends.standins.tensors.memory import DTYPES, tensors_in

_CONVERSIONS = frozenset({"copy", "_to_copy", "clone"})  # Between any two dtypes.


class Footprint(NamedTuple):
    """Where a tensor lies in its memory."""

    offset: Term
    sizes: Sequence[Term]
    strides: Sequence[Term]


def reject(message: str) -> NoReturn:
    """Raises what torch would, marked as owing nothing to the stand-ins."""
    error = RuntimeError(message)
    vars(error)["on_gpu_too"] = True
    raise error


def is_rejection(error: BaseException) -> bool:
    return "on_gpu_too" in vars(error)


def check_call(func: Any, given: Mapping[str, Any]) -> None:
    """Checks the dtypes and scalars of a call. `given` has all its arguments."""
    name = name_of(func)
    shapes = (*(tensor.shape for tensor in tensors_in(given)), given.get("size") or ())
    # On empty tensors, most operators return before they look.
    if name in _CONVERSIONS or any(term_of(size) is term_of(0) for shape in shapes for size in shape):
        return
    if (found := miniatures.complaint(func, given)) and found.certain:
        reject(found.text)
    if found:
        refuse(f"`{name}` is not modelled here, since a GPU may refuse it ({found.text[:120]})")
    for value in (given.get(key) for key in ("fill_value", "value", "s") if name in miniatures.FILLS):
        if isinstance(value, torch.SymInt):
            _check_range(term_of(value), given.get("dtype") or next((x.dtype for x in tensors_in(given)), torch.int64))


def _check_range(value: Term, dtype: torch.dtype) -> None:
    """Checks that a size which a tensor is filled with fits its dtype."""
    ours = DTYPES.get(dtype)
    if ours is None or dtype == torch.bool or ours.bits == 64 or (ours.is_float and ours.largest > 2.0**63):
        return
    least, greatest = (-int(ours.largest), int(ours.largest)) if ours.is_float else ours.limits
    if not holds((value >= (least or -greatest)) & (value <= greatest)):  # An unsigned type lets negatives wrap.
        reject(f"value cannot be converted to type {dtype} without overflow")


def minds_overlap(func: Any) -> bool:
    return (
        bool(func._schema.is_mutable)
        and (torch.Tag.pointwise in func.tags or name_of(func) == "copy")
        and name_of(func) not in miniatures.FILLS
    )


def check_overlap(target: Footprint, sources: Sequence[Footprint]) -> None:
    """Checks an elementwise write against its sources in the same memory, as far as torch does."""
    pairs = list(zip(target.sizes, target.strides, strict=True))
    count = multiply_out(target.sizes)
    if holds((count >= 1) & any_of(equal(stride, 0) & (size >= 2) for size, stride in pairs)):
        reject("more than one element of the written-to tensor refers to a single memory location")
    for source in (source for source in sources if source != target):
        own = multiply_out(source.sizes)
        meet = (
            (source.offset < target.offset + count) & (target.offset < source.offset + own) & (own >= 1) & (count >= 1)
        )
        same = equal(source.offset, target.offset) & equal(own, count)
        if len(source.sizes) == len(target.sizes):
            same &= all_of(map(equal, source.strides, target.strides))
        dense = layouts.dense(target.sizes, target.strides) & layouts.dense(source.sizes, source.strides)
        if holds(meet & ~same & dense):
            reject("some elements of the input tensor and the written-to tensor refer to a single memory location")
