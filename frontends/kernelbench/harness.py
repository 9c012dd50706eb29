"""What a harness does to a module before it calls it, and where a module's own code can tell one way from another."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import nn

from formalera.frontends.standins.base.recording import is_users
from formalera.frontends.standins.environment.device import DEVICE
from formalera.frontends.standins.environment.objects import Fingerprint, fingerprint

_LOADERS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")


def _overrides(module: nn.Module, names: Sequence[str]) -> bool:
    def is_torchs(method: Any, name: str) -> bool:
        return (getattr(method, "__module__", None) or "").startswith("torch.nn.") and method.__name__ == name

    return not all(is_torchs(getattr(part, name), name) for part in module.modules() for name in names)


def has_plain_mode(module: nn.Module, training: bool) -> bool:
    """Whether every way that a harness may ask for the mode leaves the module as it is."""
    return all(part.training is training for part in module.modules()) and not _overrides(module, ("train", "eval"))


def moves(module: nn.Module) -> dict[str, Callable[[nn.Module], nn.Module]]:
    """The ways in which a harness may put it on the GPU. Torch's own methods make no difference between them."""
    if not _overrides(module, ("cuda", "to", "_apply")):
        return {"": lambda module: module}
    dtypes = {held.dtype for held in (*module.parameters(), *module.buffers()) if held.is_floating_point()}
    own = {"dtype": next(iter(dtypes), torch.float32)} if len(dtypes) <= 1 else {}
    ways: dict[str, tuple[str, tuple[Any, ...], dict[str, Any]]] = {
        "cuda()": ("cuda", (), {}),
        "cuda(device=...)": ("cuda", (), {"device": DEVICE}),
        "to('cuda')": ("to", ("cuda",), {}),
        "to(device=..., dtype=...)": ("to", (), {"device": DEVICE, **own}),
    }

    def is_accepted(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            inspect.signature(getattr(module, name)).bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    ways = {text: way for text, way in ways.items() if is_accepted(*way)} or ways
    return {text: methodcaller(name, *args, **kwargs) for text, (name, args, kwargs) in ways.items()}


def loads_plainly(module: nn.Module) -> bool:
    """Whether `load_state_dict` runs only torch's own code."""
    tables = (t for m in module.modules() for t in (m._load_state_dict_pre_hooks, m._load_state_dict_post_hooks))
    homes = (getattr(getattr(hook, "hook", hook), "__module__", "") for table in tables for hook in table.values())
    return not _overrides(module, _LOADERS) and all(str(home).startswith("torch.nn.") for home in homes)


def surroundings(kind: Callable[..., Any]) -> Fingerprint:
    """Of the class and of its methods' globals, where one instance could leave something for the next."""
    kind = inspect.unwrap(kind)
    members = (member for base in getattr(kind, "__mro__", ()) for member in vars(base).values())
    spaces = {id(m.__globals__): m.__globals__ for m in members if inspect.isfunction(m) and is_users(m.__globals__)}
    named = [item for space in spaces.values() for item in space.items() if not item[0].startswith("__")]
    return fingerprint((kind, named))
