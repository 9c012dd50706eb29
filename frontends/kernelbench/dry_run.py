"""Which of its own tensors a module reads and writes. It is called once in each mode, on meta tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from formalera.frontends.kernelbench.building import Building
from formalera.frontends.kernelbench.instances import tensors_of
from formalera.frontends.pytorch.steps.dispatch import arguments_of, written_by
from formalera.frontends.standins.tensors.memory import key_of, tensors_in


@dataclass(frozen=True, slots=True)
class Uses:
    """The names of the tensors that one call reads and writes."""

    read: frozenset[str] = frozenset()  # Other than to update that same tensor.
    written: frozenset[str] = frozenset()
    error: str | None = None  # What cut the call short.


class _Watching(Building):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.read: set[int] = set()
        self.written: set[int] = set()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], place: str) -> Any:
        given = arguments_of(func, args, kwargs)
        written = set(map(key_of, written_by(func, given)))
        self.read |= set(map(key_of, tensors_in(given))) - written
        self.written |= written
        return super().run(func, args, kwargs, place)


def dry_run(make: Callable[[], Any], inputs: Callable[[], Sequence[Any]], device: str) -> tuple[Uses, Uses]:
    """In training mode, and then in evaluation mode."""
    found = []
    with _Watching(device) as watching, torch.no_grad():
        module, arguments = make(), inputs()
        for _ in range(2):
            held, error = [(h, key_of(h.tensor)) for h in tensors_of(module)], None
            watching.read, watching.written = set(), set()
            try:
                module(*arguments)
            except Exception as raised:
                error = f"{type(raised).__name__}: {raised}"[:200]
            replaced = {h.name for h, key in held if not torch.is_tensor(x := h.holder.get(h.key)) or key_of(x) != key}
            written = replaced | {h.name for h, key in held if key in watching.written}
            found.append(Uses(frozenset(h.name for h, key in held if key in watching.read), frozenset(written), error))
            module.eval()
    return found[0], found[1]
