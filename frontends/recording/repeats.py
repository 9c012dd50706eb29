"""Two compared tensors as two functions of the run's random draws, which repeat what led to each."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch._ops import OpOverload

from formalera.domains.core.primitives import Location
from formalera.domains.terms import TRUE, const
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.signature import Buffer, Signature
from formalera.frontends.recording.draws import ValueSource
from formalera.frontends.recording.provenance import Deed, Geometry, Made, Moment, leading_to, mapped
from formalera.frontends.standins.base.recording import one_line, refuse
from formalera.frontends.standins.tensors.memory import DTYPES, tensors_in

NO_KERNEL = "no kernel takes part in it"
_ASSIGNED = re.compile(r"([A-Za-z_]\w*)\s*=[^=]", re.ASCII)
_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


@dataclass(frozen=True, slots=True)
class Repeated:
    signature: Signature
    with_kernels: Callable[..., Any]
    without: Callable[..., Any]
    widened: tuple[str, ...]  # The inputs that are not random, and stand for more values than the run's.


def repeated(first: Moment, second: Moment, shape: Sequence[int], dtype: torch.dtype) -> Repeated:
    """Each side is brought to this shape and dtype. Raises Unsupported."""
    if first == second:
        raise Unsupported("it compares a value with itself")
    sides = sorted((first, second), key=lambda side: not side.writer.has_kernel)
    if sides[1].writer.has_kernel:
        raise Unsupported("both of its sides come from kernels, so neither is a reference")
    deeds = leading_to(deed for side in sides for deed in (side.made.deed, side.writer))
    inputs: dict[ValueSource, Buffer] = {}
    widened = []
    for deed in deeds:
        if isinstance(deed.action, str):
            raise Unsupported(deed.action, deed.location)
        if isinstance(origin := deed.action, ValueSource) and origin.elements is None and origin not in inputs:
            is_free = origin.is_random and all(other.state != origin.state for other in inputs)
            inputs[origin] = _input(deed, origin, {tensor.name for tensor in inputs.values()})
            widened += [] if is_free else [inputs[origin].name]
            if origin.read_at:
                raise Unsupported(
                    "the code reads an input's values, so other values may take another path", origin.read_at
                )
    if not sides[0].writer.has_kernel:
        raise Unsupported(NO_KERNEL)
    with_kernels, without = (_function(side, [*inputs], shape, dtype) for side in sides)
    return Repeated(Signature(tuple(inputs.values()), (), TRUE), with_kernels, without, tuple(widened))


def _input(deed: Deed, origin: ValueSource, taken: set[str]) -> Buffer:
    """It is named after the variable that its line sets."""
    (geometry,) = deed.fresh
    if geometry.dtype not in DTYPES:
        raise Unsupported(f"{geometry.dtype} is not modelled", deed.location)
    stem = match[1] if (match := _ASSIGNED.match(deed.location.text)) else "input"
    name = next(name for name in (stem if n == 1 else f"{stem}_{n}" for n in count(1)) if name not in taken)
    return Buffer(name, DTYPES[geometry.dtype], tuple(map(const, geometry.sizes)), contents=origin.contents)


def _at(location: Location) -> Callable[..., Any]:
    """Makes a call from a frame at that line, which the tracer then names."""
    code = _CALL.replace(co_filename=location.file, co_firstlineno=location.line)
    return FunctionType(code, {"__name__": "recorded"})


def _allocated(geometry: Geometry) -> torch.Tensor:
    """With its dimensions in the same order in memory."""
    order = sorted(range(len(geometry.sizes)), key=lambda dim: -geometry.strides[dim])
    tensor = torch.empty([geometry.sizes[dim] for dim in order], dtype=geometry.dtype, device="cuda")
    return tensor.permute([*map(order.index, range(len(order)))]) if order != sorted(order) else tensor


def _laid_out(tensor: torch.Tensor, geometry: Geometry, *, is_blank: bool) -> torch.Tensor:
    """Kernels were given the run's strides as numbers, so the tensor must have them."""
    if all(size <= 1 or tensor.stride(dim) == geometry.strides[dim] for dim, size in enumerate(geometry.sizes)):
        return tensor
    placed = torch.empty_strided(geometry.sizes, geometry.strides, dtype=geometry.dtype, device="cuda")
    return placed if is_blank else placed.copy_(tensor)


def _started(origin: ValueSource, geometry: Geometry, given: torch.Tensor | None) -> torch.Tensor:
    """A copy, since the run may overwrite it, and since an input of a trace may have any offset."""
    if given is None and not isinstance(origin.elements, list):
        return _allocated(geometry).fill_(origin.elements)
    values = torch.tensor(origin.elements, dtype=geometry.dtype, device="cuda") if given is None else given
    return _allocated(geometry).copy_(values)


def _again(deed: Deed, results: dict[Deed, list[torch.Tensor]], given: torch.Tensor | None) -> list[torch.Tensor]:
    if deed.action is None:
        return [*map(_allocated, deed.fresh)]
    if isinstance(deed.action, ValueSource):
        return [_started(deed.action, deed.fresh[0], given)]
    assert callable(deed.action)
    args, kwargs = mapped((deed.args, deed.kwargs), Made, lambda made: results[made.deed][made.position])
    if isinstance(deed.action, OpOverload) and any(p.name == "device" for p in deed.action._schema.arguments):
        kwargs |= {"device": torch.device("cuda")}
    return [*tensors_in(deed.action(*args, **kwargs))]


def _function(
    side: Moment, inputs: Sequence[ValueSource], shape: Sequence[int], dtype: torch.dtype
) -> Callable[..., Any]:
    """Without kernels it is read as a reference is, where nothing may depend on strides."""
    deeds, has_strides = leading_to((side.made.deed, side.writer)), side.writer.has_kernel

    def repeat(*values: torch.Tensor) -> torch.Tensor:
        given, results = dict(zip(inputs, values, strict=True)), dict[Deed, list[torch.Tensor]]()

        def step(deed: Deed) -> None:
            if not has_strides and "as_strided" in getattr(deed.action, "__name__", ""):
                refuse("as_strided is not modelled")
            try:
                found = results[deed] = _again(
                    deed, results, given.get(deed.action) if isinstance(deed.action, ValueSource) else None
                )
                for position, geometry in enumerate(deed.fresh):
                    if (found[position].dtype, tuple(found[position].shape), 0) != (*geometry[:2], geometry.offset):
                        refuse("this operation gives another kind of tensor on a GPU than it gave on the CPU")
                    if has_strides:
                        found[position] = _laid_out(found[position], geometry, is_blank=deed.action is None)
            except Exception as error:  # It did not raise in the run.
                refuse(f"this could not be repeated ({type(error).__name__}: {one_line(error)})")

        for deed in deeds:
            _at(deed.location)(step, (deed,), {})
        return results[side.made.deed][side.made.position].to(dtype).expand(shape)

    return repeat
