"""Sets of storages, and how a tensor lies in its own."""

from __future__ import annotations

import re
from weakref import WeakSet

import torch

SHAPE_ALONE = re.compile(r".*_like|new_.*")  # The operators that read no element of their first operand.


class Storages:
    """A set of storages that keeps none of them alive."""

    def __init__(self) -> None:
        self._members: WeakSet[torch.UntypedStorage] = WeakSet()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return torch._C._has_storage(tensor) and tensor.untyped_storage() in self._members

    def mark(self, tensor: torch.Tensor, member: bool = True) -> None:
        if torch._C._has_storage(tensor):
            (self._members.add if member else self._members.discard)(tensor.untyped_storage())


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))


def covers_storage(tensor: torch.Tensor) -> bool:
    return in_memory_order(tensor).is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
