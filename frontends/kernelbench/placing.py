"""Runs code that makes modules and inputs with no GPU, and remembers where each tensor would be."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode

from formalera.frontends.pytorch.steps.dispatch import WRITE_UNSEEN, DispatchMode, kind_of
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.base.recording import is_users
from formalera.frontends.standins.environment.device import DEVICE, stand_in_device
from formalera.frontends.standins.tensors.memory import key_of, tensors_in

_ANOTHER_STREAM = 0x5BD1E995  # Under one seed, a GPU draws other numbers than the CPU.


def _only_one_is_meta(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Then torch refuses `a.data = b`, though it would not on real tensors."""
    return a.is_meta != b.is_meta and (a.shape, a.dtype) == (b.shape, b.dtype)


class _OnOneDevice(TorchFunctionMode):
    """Takes the device out of each call, and tells the Placing."""

    def __init__(self, placing: Placing) -> None:
        self._placing = placing

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, placing = getattr(func, "__name__", ""), dict(kwargs or {}), self._placing
        if name == "__get__":
            return self._attribute(func, args[0], sys._getframe(1))
        if name == "__set__" and func.__self__.__name__ == "data" and _only_one_is_meta(*args):
            args[0].data.copy_(args[1])
            return None
        if name in WRITE_UNSEEN:
            raise RuntimeError(f"`{name}` is not modelled")
        if name == "_parse_to":
            return func(*args, **kwargs)
        if name in ("cuda", "cpu"):
            return placing.moved(args[0], name)
        device = kwargs.pop("device", None)
        if name == "to":
            target, *others = args[1:] or [None]
            if isinstance(target, str | int | torch.device):
                device, args = target, (args[0], *others)
            elif isinstance(target, torch.Tensor):
                device, args = placing.place(target), (args[0], target.dtype)
            args = tuple(arg for arg in args if not isinstance(arg, bool | None))  # Such as `non_blocking`.
        before, placing.wanted = placing.wanted, None if device is None else kind_of(device)
        try:
            result = args[0] if name == "to" and len(args) == 1 and not kwargs else func(*args, **kwargs)
        finally:
            placing.wanted = before
        is_placed = device is not None and isinstance(result, torch.Tensor)
        return placing.moved(result, kind_of(device)) if is_placed else result

    def _attribute(self, getter: Any, tensor: torch.Tensor, caller: Any) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        if name == "is_meta" and caller.f_globals.get("__name__") == "torch.nn.init":
            return self._placing.skips(caller.f_code.co_name, dict(caller.f_locals))
        if name in ("device", "is_cuda", "is_cpu", "is_meta") and is_users(caller.f_globals):
            place = self._placing.place(tensor)
            return name == f"is_{place}" if name != "device" else DEVICE if place == "cuda" else torch.device(place)
        return getter(tensor)


class Placing(DispatchMode):
    """Each kind of device has its own generator. The process's own is left as it was."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device, self._stack = device, ExitStack()
        self._places: dict[int, str] = {}
        self.generators = {"cpu": torch.default_generator, "cuda": torch.Generator(), "meta": torch.Generator()}
        self.wanted: str | None = None  # The kind of device that the running call names.

    def __enter__(self) -> Self:
        self._stack.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        self._stack.enter_context(stand_in_device(self._device))
        self._stack.enter_context(patched((torch.cuda, f"manual_seed{s}", self._seed_gpu) for s in ("", "_all")))
        self._stack.enter_context(_OnOneDevice(self))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._stack.close()

    def _seed_gpu(self, seed: int) -> None:
        self.generators["cuda"].manual_seed(abs(int(seed)) ^ _ANOTHER_STREAM)

    def seed(self, seed: int) -> None:
        """As `torch.manual_seed`."""
        torch.default_generator.manual_seed(seed)
        self._seed_gpu(seed)

    def place(self, tensor: torch.Tensor) -> str:
        return self._places.get(key_of(tensor), "cpu")

    def moved(self, tensor: torch.Tensor, place: str) -> torch.Tensor:
        if self.place(tensor) == place:
            return tensor
        with torch._C._DisableTorchDispatch():
            copy = tensor.clone()
        self._places[key_of(copy)] = place
        return copy

    def skips(self, initialiser: str, given: dict[str, Any]) -> bool:
        """Some of `nn.init` ask whether a tensor is meta, and then leave it alone."""
        return False

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], place: str) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            is_lifted = func is torch.ops.aten.lift_fresh.default
            operands = {} if is_lifted else {key_of(t): self.place(t) for t in tensors_in((args, kwargs))}
            place = self.wanted or next((place for place in operands.values() if place != "cpu"), "cpu")
            result = self.run(func, args, dict(kwargs or {}), place)
            self._places.update((key_of(t), place) for t in tensors_in(result) if key_of(t) not in operands)
            return result
