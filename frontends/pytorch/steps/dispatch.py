"""What every mode that watches torch needs to know of a call: its name, its arguments and what it writes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from formalera.frontends.standins.tensors.memory import tensors_in

WRITTEN_UNDECLARED = frozenset({"running_mean", "running_var"})  # Batch norm's schema hides these.
WRITE_UNSEEN = frozenset({"apply_", "map_", "map2_"})  # They reach no operator, and leave a meta tensor alone.


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.


def function_name(func: Any) -> str:
    """As a TorchFunctionMode is given it. A property goes by its own name."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def kind_of(device: Any) -> str:
    return "cuda" if isinstance(device, int) else torch.device(device).type


def is_composite(func: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd")


def passed_to(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By the names of the operator's schema, without its defaults."""
    return {**dict(zip((p.name for p in func._schema.arguments), args, strict=False)), **kwargs}


def arguments_of(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By the names of the operator's schema, with its defaults."""
    formals = func._schema.arguments
    return {p.name: args[n] if n < len(args) else kwargs.get(p.name, p.default_value) for n, p in enumerate(formals)}


def written_by(func: Any, given: Mapping[str, Any]) -> list[torch.Tensor]:
    changed = {p.name for p in func._schema.arguments if p.alias_info and p.alias_info.is_write}
    frozen = given.get("training") is False or func.overloadpacket.__name__.endswith(("_no_training", "_no_update"))
    changed = changed - WRITTEN_UNDECLARED if frozen else changed | WRITTEN_UNDECLARED
    return [*tensors_in([value for name, value in given.items() if name in changed])]
