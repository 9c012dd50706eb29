"""The tensors in what a host function returns."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch

from formalera.frontends.standins.base.recording import is_users


def _attributes(value: Any) -> Iterator[Any]:
    """Without running any property or `__getattr__`."""
    with suppress(AttributeError):
        yield from object.__getattribute__(value, "__dict__").values()
    for slot in (member for kind in type(value).__mro__ for member in vars(kind).values()):
        with suppress(AttributeError):  # It was never set.
            yield from [slot.__get__(value)] if isinstance(slot, MemberDescriptorType) else []


def _parts(value: Any) -> Iterable[Any]:
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple | deque | Mapping):
        return value.values() if isinstance(value, Mapping) else value
    is_plain = isinstance(value, SimpleNamespace) or is_users({"__name__": type(value).__module__})
    return _attributes(value) if is_plain and not isinstance(value, type | torch.nn.Module) else ()


def returned(result: Any, holders: tuple[int, ...] = ()) -> Iterator[torch.Tensor]:
    """In order, through containers and the user's own objects. `holders` are those that it lies within."""
    if isinstance(result, torch.Tensor):
        yield result
    elif id(result) not in holders:
        for part in _parts(result):
            yield from returned(part, (*holders, id(result)))
