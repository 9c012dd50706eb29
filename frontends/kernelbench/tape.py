"""The torch calls that made a module's large constants, such as a causal mask, so that a trace can make them again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from formalera.frontends.kernelbench.building import Building
from formalera.frontends.pytorch.aten import RULES, name_of
from formalera.frontends.pytorch.steps.operations import ALLOCATES
from formalera.frontends.standins.tensors.memory import key_of, tensors_in


@dataclass(frozen=True, slots=True)
class _Window:
    """A large tensor. `nn.Parameter` and `detach` make other objects with the same window."""

    memory: int
    layout: tuple[object, ...]


@dataclass(frozen=True, slots=True)
class _Small:
    values: Any
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class _Call:
    func: Any
    arguments: tuple[Any, dict[str, Any]]

    @property
    def reads(self) -> list[_Window]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, _Window)]


_Entry = tuple[_Call | None, list[_Window]]  # None if what it wrote is not known.


def _window(tensor: torch.Tensor) -> _Window:
    return _Window(key_of(tensor), (tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()))


class Tape:
    def __init__(self, is_small: Callable[[torch.Tensor], bool]) -> None:
        self._is_small = is_small
        self._entries: list[_Entry] = []

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> _Call | None:
        """Before it runs. None if it has no rule, as no random draw does."""

        def described(tensor: torch.Tensor) -> _Small | _Window:
            return _Small(Building.values(tensor), tensor.dtype) if self._is_small(tensor) else _window(tensor)

        is_known = name_of(func) in RULES or func.overloadpacket.__name__ in ALLOCATES
        if not is_known or {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & {*func.tags}:
            return None
        return _Call(func, tree_map_only(torch.Tensor, described, (args, kwargs)))

    def add(self, call: _Call | None, result: Any) -> None:
        self._entries.append((call, [*map(_window, tensors_in(result))]))

    def maker(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor] | None:
        """What makes the tensor as it is now, on the GPU, if every call that bears on it is known."""
        needed, found = {key_of(tensor)}, list[tuple[_Call, list[_Window]]]()
        for call, made in reversed(self._entries):
            if any(window.memory in needed for window in made):
                if call is None:
                    return None
                found.insert(0, (call, made))
                needed.update(window.memory for window in call.reads)
        known, small = set[_Window](), set[int]()
        for call, made in found:
            memories, is_write = {window.memory for window in made}, call.func._schema.is_mutable
            small |= memories - {window.memory for window in call.reads} if is_write or call.func.is_view else set()
            # The tape holds copies of a small tensor, and a write would reach only one of them.
            if not known.issuperset(call.reads) or (is_write and memories & small):
                return None
            known.update(made)
        return partial(_replayed, found, _window(tensor)) if _window(tensor) in known else None


def _replayed(entries: list[tuple[_Call, list[_Window]]], wanted: _Window) -> torch.Tensor:
    held: dict[_Window, torch.Tensor] = {}

    def live(value: _Window | _Small) -> torch.Tensor:
        return (
            held[value] if isinstance(value, _Window) else torch.tensor(value.values, dtype=value.dtype, device="cuda")
        )

    for call, made in entries:
        args, kwargs = tree_map_only((_Window, _Small), live, call.arguments)
        placed = {"device": "cuda"} if any(p.name == "device" for p in call.func._schema.arguments) else {}
        held.update(zip(made, tensors_in(call.func(*args, **{**kwargs, **placed})), strict=True))
    return held[wanted]
