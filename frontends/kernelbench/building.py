"""Makes modules and inputs of any size. Only small constants get memory; the rest are meta tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map

from formalera.domains.core.limits import LIMITS
from formalera.frontends.kernelbench.placing import Placing
from formalera.frontends.pytorch.steps.operations import ALLOCATES
from formalera.frontends.standins.tensors.memory import key_of, tensors_in

_CPU, _META = torch.device("cpu"), torch.device("meta")


class Building(Placing):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._made: dict[int, tuple[int, torch.UntypedStorage]] = {}  # Ages. A storage keeps its key from reuse.
        self._arbitrary: set[int] = set()  # Small memory that was overwritten with what is not known.
        self._ranges: dict[int, tuple[int, int]] = {}

    def is_constant(self, tensor: torch.Tensor) -> bool:
        is_known = not tensor.is_meta and key_of(tensor) not in self._arbitrary
        return is_known and tensor.numel() <= LIMITS.constant_elements

    def forget(self, tensor: torch.Tensor) -> None:
        """Its values, and those of its views, are arbitrary from here on."""
        self._arbitrary.add(key_of(tensor))
        self._ranges.pop(key_of(tensor), None)

    def age(self, tensor: torch.Tensor) -> int:
        """Its place in the order of creation."""
        return self._made.setdefault(key_of(tensor), (len(self._made), tensor.untyped_storage()))[0]

    def range_of(self, value: Any) -> tuple[int, int] | None:
        """The least and greatest values of a tensor that `randint` made."""
        return self._ranges.get(key_of(value)) if isinstance(value, torch.Tensor) else None

    @staticmethod
    def values(tensor: torch.Tensor) -> Any:
        """The elements of a constant, read without a running trace seeing it."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return tensor.tolist()

    @staticmethod
    def is_contiguous(tensor: torch.Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            return tensor.is_contiguous()

    def moved(self, tensor: torch.Tensor, place: str) -> torch.Tensor:
        if (copy := super().moved(tensor, place)) is not tensor:
            self._made[key_of(copy)] = self.age(tensor), copy.untyped_storage()
            self._arbitrary.update([key_of(copy)] if key_of(tensor) in self._arbitrary else [])
            self._ranges.update({key_of(copy): ends} if (ends := self.range_of(tensor)) else {})
        return copy

    def skips(self, initialiser: str, given: dict[str, Any]) -> bool:
        self.forget(given["tensor"])
        return True

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], place: str) -> Any:
        name = func.overloadpacket.__name__
        drawn = torch.Tag.nondeterministic_seeded in func.tags or name in ALLOCATES
        known = not drawn and all(map(self.is_constant, tensors_in((args, kwargs))))
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs, known)
        if name == "_local_scalar_dense" and not known:
            raise RuntimeError("the value of a random tensor is not modelled")
        if func.is_view or (known and not any(str(r.type) == "Tensor" for r in func._schema.returns)):
            result = func(*args, **kwargs)
        else:
            result = _on(_META, func, args, kwargs)
            if known and all(tensor.numel() <= LIMITS.constant_elements for tensor in tensors_in(result)):
                result = _on(_CPU, func, args, kwargs)
        for tensor in tensors_in(result):
            self.age(tensor)
        if name == "randint":
            self._ranges[key_of(result)] = (0, args[0] - 1) if isinstance(args[1], list) else (args[0], args[1] - 1)
        elif name in ("_to_copy", "clone") and not result.is_floating_point() and self.range_of(args[0]):
            self._ranges[key_of(result)] = self._ranges[key_of(args[0])]
        return result

    def _in_place(self, func: Any, args: Any, kwargs: dict[str, Any], known: bool) -> Any:
        target = kwargs.get("out", args[0])
        if known or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        self.forget(target)
        return target


def _on(device: torch.device, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    placed = {"device": device} if any(p.name == "device" for p in func._schema.arguments) else {}
    args, kwargs = tree_map(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, (args, kwargs))
    return func(*args, **{**kwargs, **placed})
