"""Watches what host code asks about where its inputs lie: their strides, and their offsets in their storage.

An ordinary call only notes that it asked. A probing call gets a new variable for each stride that it reads, if that
may differ from the usual one, so the Plan shows where the stride goes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Term, any_of, equal, var
from formalera.engine.ir.placement import Freedom, when_free
from formalera.engine.ir.plan import View
from formalera.engine.ir.signature import Buffer
from formalera.frontends.standins.base.recording import here, refuse
from formalera.frontends.standins.sizes.guards import PROBED, active_guards
from formalera.frontends.standins.sizes.symbolic import node_of, number_for, pinned
from formalera.frontends.standins.tensors.memory import DeviceMemory, tensors_in

Origins = frozenset[Term]  # The inputs' strides that a stride may be inherited from.
_NONE: Origins = frozenset()
_STRIDES, _OFFSETS = frozenset({"stride", "sym_stride"}), frozenset({"storage_offset", "sym_storage_offset"})
# The position of the argument that is an offset from the start of the storage.
_ABSOLUTE = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}
_UNANSWERED = frozenset({"is_set_to", "dim_order"})
_KEEP_STRIDES = frozenset({"alias", "detach", "slice", "clone", "_to_copy", "empty_like", "zeros_like", "ones_like"})
_ALLOCATE_AFRESH = frozenset(
    {"new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided", "mm", "bmm", "addmm", "baddbmm"}
    | {"sum", "mean", "amax", "amin", "_softmax", "_log_softmax", "embedding", "index_select", "gather"}
)
QUESTIONS = _STRIDES | _OFFSETS | _ABSOLUTE.keys() | _UNANSWERED


def _is_about_offsets(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if name in _ABSOLUTE:
        return [*args[_ABSOLUTE[name] :], kwargs.get("storage_offset")][0] is not None
    return name in _OFFSETS


def _follows_channels(func: Any, operands: Sequence[torch.Tensor]) -> bool:
    """Whether the strides of dimensions of size 1 decide where the others lie in the result."""
    return func is torch.ops.aten.convolution.default and operands[0].dim() > 3


@dataclass
class LayoutQueries:
    """Whether a call has asked for strides or offsets, and on which lines."""

    strides: bool = False
    offsets: bool = False
    lines: set[Location] = field(default_factory=set)

    def answer(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], memory: DeviceMemory) -> Any:
        """None leaves it to torch."""
        if name in _UNANSWERED:
            refuse(f"`{name}` of a tensor is not modelled")
        self.lines.add(here())
        self.strides |= name in _STRIDES
        self.offsets |= _is_about_offsets(name, args, kwargs)
        return None

    def derive(self, func: Any, operands: Sequence[torch.Tensor], result: Any, memory: DeviceMemory) -> None:
        """After each torch operation."""
        self.strides |= _follows_channels(func, operands)


@dataclass
class StrideProbe(LayoutQueries):
    facts: Facts = field(kw_only=True)
    sizes: Mapping[Term, Term] = field(kw_only=True)  # What stands for each.
    inputs: Mapping[str, tuple[torch.Tensor, Buffer]] = field(kw_only=True)  # Each stand-in, and its declaration.
    open: Mapping[Term, Freedom] = field(kw_only=True)  # What has its usual value in this call, and may have another.
    suspects: set[Term] = field(default_factory=set)  # Those that may make a difference.
    when: dict[Term, Term] = field(default_factory=dict)  # For each variable, the sizes at which it is free,
    origins: dict[Term, Origins] = field(default_factory=dict)  # and what makes it so.
    _of_buffers: dict[str, Origins] = field(default_factory=dict)
    _of_views: dict[View, tuple[Origins, ...]] = field(default_factory=dict)

    def _input(self, buffer: str) -> Buffer | None:
        """A module makes its own parameters, which lie as usual."""
        tensor, declared = self.inputs.get(buffer, (None, None))
        return None if hasattr(tensor, "_is_param") else declared

    def _enter(self, buffer: str) -> Origins:
        if buffer not in self._of_buffers and (declared := self._input(buffer)):
            each = tuple(frozenset({declared.free_stride(d)} & self.open.keys()) for d in range(len(declared.sizes)))
            self._of_buffers[buffer] = _NONE.union(*each)
            self._of_views[View(buffer, ZERO, *declared.placement(self.sizes)[:2])] = each
        return self._of_buffers.get(buffer, _NONE)

    def _origins(self, view: View) -> tuple[Origins, ...]:
        anything = self._enter(view.buffer)
        return self._of_views.get(view, (anything,) * len(view.sizes))

    def derive(self, func: Any, operands: Sequence[torch.Tensor], result: Any, memory: DeviceMemory) -> None:
        name = func.overloadpacket.__name__
        sources = [memory.view(tensor) for tensor in operands if tensor.is_meta and name not in _ALLOCATE_AFRESH]
        anything = _NONE.union(*(self._enter(source.buffer) for source in sources))
        for source in sources[:2] if anything and _follows_channels(func, operands) else ():
            for dims in [1], range(2, len(source.sizes)):  # With one channel or one pixel, either order fits.
                if not self.facts.proves(any_of(~equal(source.sizes[d], 1) for d in dims)):
                    self.suspects.update(*(self._origins(source)[d] for d in dims))
        for view in map(memory.view, tensors_in(result)) if anything else ():
            if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
                continue
            each, source = (anything,) * len(view.sizes), sources[0]
            if name in _KEEP_STRIDES and (func.is_view or view.strides == source.strides):
                each = self._origins(source)
            elif name in ("view", "_unsafe_view") and source.sizes and ZERO not in source.sizes:
                each = self._origins(source)[-1:] * len(view.sizes)  # torch counts up from the last stride.
            self._of_buffers.setdefault(view.buffer, anything)
            self._of_views[view] = tuple(map(Origins.union, each, self._of_views.get(view, each)))

    def answer(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], memory: DeviceMemory) -> Any:
        super().answer(name, args, kwargs, memory)
        tensor = next(tensors_in((args, kwargs)))
        view = memory.view(tensor)
        if name in _STRIDES:
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            if dim is not None:
                tensor.stride(dim)  # For torch's own error.
                return self._stride(tensor, view, pinned(dim))
            return tuple(self._stride(tensor, view, d) for d in range(tensor.dim()))
        if _is_about_offsets(name, args, kwargs) and (declared := self._input(view.buffer)):
            self.suspects |= {declared.free_offset} & self.open.keys()
        return None

    def _stride(self, tensor: torch.Tensor, view: View, dim: int) -> Any:
        usual, origins = tensor.stride(dim), self._origins(view)[dim]
        origins = origins.union(*(self.origins.get(read, _NONE) for read in view.strides[dim].free))
        when = self.facts.simplify(when_free(view.sizes, view.sizes[dim])) if origins else None
        if when is None or self.facts.proves(~when):
            return usual
        guards, stride = active_guards(), var(f"{PROBED}stride({len(self.when)})")
        guards.example = {**guards.example, stride: node_of(usual).hint}
        self.when[stride], self.origins[stride] = when, origins
        return number_for(stride)


QUERIES: ContextVar[LayoutQueries | None] = ContextVar("queries", default=None)
