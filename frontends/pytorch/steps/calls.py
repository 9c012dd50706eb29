"""A call of an ATen operator as plain data, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from formalera.domains.core.dtypes import DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import Term
from formalera.engine.ir.plan import HOST_TENSOR, Argument, Foreign, TorchCall, View
from formalera.frontends.pytorch.aten.arrays import fill_of
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC, node_of
from formalera.frontends.standins.tensors.memory import DTYPES, TORCH_DTYPES, DeviceMemory

_PLACEMENT = (torch.device, torch.layout, torch.memory_format)  # The target's view already says all this.


def described(func: Any, given: Mapping[str, Any], result: int | None, memory: DeviceMemory) -> TorchCall:
    def plain(value: Any) -> Argument:
        if isinstance(value, SYMBOLIC):
            return node.term if (node := node_of(value)).term.free else plain(node.hint)
        if isinstance(value, list | tuple):
            return tuple(map(plain, value))
        if isinstance(value, torch.dtype) and value in DTYPES:
            return DTYPES[value]
        if isinstance(value, torch.Tensor) and value.is_meta:
            return memory.view(value)
        if isinstance(value, torch.Tensor) and 0 < value.numel() <= LIMITS.constant_elements:
            return HOST_TENSOR, plain(value.tolist()), plain(value.dtype)
        if isinstance(value, torch.Tensor) and value.numel() and (fill := fill_of(value)) is not None:
            return HOST_TENSOR, fill, plain(value.dtype), tuple(value.shape)
        is_literal = value is None or type(value) in (bool, int, float, str)
        return value if is_literal else Foreign(type(value).__name__)

    arguments = {name: plain(value) for name, value in given.items() if not isinstance(value, _PLACEMENT)}
    return TorchCall(func._overloadname, arguments, result)


def operator_of(name: str, call: TorchCall) -> Any:
    """Raises LookupError unless `name`, such as "aten.mm", is an ATen operator with the call's overload."""
    packet = getattr(torch.ops.aten, name.removeprefix("aten."), None)
    if not isinstance(packet, torch._ops.OpOverloadPacket) or name != f"aten.{packet.__name__}":
        raise LookupError(name)
    if call.overload not in packet.overloads():  # type: ignore[no-untyped-call]
        raise LookupError(f"{name}.{call.overload}")
    return getattr(packet, call.overload)


def revived(call: TorchCall, view: Callable[[View], Any], number: Callable[[Term], Any]) -> dict[str, Any]:
    """The arguments as torch takes them. Raises LookupError for one that the Plan could not hold."""

    def live(value: Any) -> Any:
        match value:
            case View():
                return view(value)
            case Term():
                return number(value)
            case DType():
                return TORCH_DTYPES[value]
            case (kind, values, dtype) if kind == HOST_TENSOR:
                return torch.tensor(live(values), dtype=live(dtype))
            case (kind, fill, dtype, sizes) if kind == HOST_TENSOR:
                return torch.tensor(live(fill), dtype=live(dtype)).expand(live(sizes))
            case tuple():
                return [*map(live, value)]
            case None | bool() | int() | float() | str():
                return value
        raise LookupError(value)

    return {name: live(value) for name, value in call.arguments.items()}
