"""What an ATen operator's schema says of a call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from formalera.frontends.standins.tensors.memory import tensors_in

WRITTEN_UNDECLARED = frozenset({"running_mean", "running_var"})  # Batch norm's schema hides these.


def arguments_of(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By the names of the operator's schema, with its defaults."""
    formals = func._schema.arguments
    return {p.name: args[n] if n < len(args) else kwargs.get(p.name, p.default_value) for n, p in enumerate(formals)}


def written_by(func: Any, given: Mapping[str, Any]) -> list[torch.Tensor]:
    changed = {p.name for p in func._schema.arguments if p.alias_info and p.alias_info.is_write}
    frozen = given.get("training") is False or func.overloadpacket.__name__.endswith(("_no_training", "_no_update"))
    changed = changed - WRITTEN_UNDECLARED if frozen else changed | WRITTEN_UNDECLARED
    return [*tensors_in([value for name, value in given.items() if name in changed])]
