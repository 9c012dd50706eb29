"""A reference on torch's own meta tensors, with plain sizes: a second opinion that owes nothing to our rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from formalera.domains.terms import Term
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.plan import Plan
from formalera.engine.ir.signature import Buffer, Scalar, Signature
from formalera.frontends.host.regions import cover
from formalera.frontends.host.tracing import ONE_AT_A_TIME
from formalera.frontends.pytorch.steps.dispatch import DispatchMode, arguments_of, function_name, written_by
from formalera.frontends.pytorch.steps.operations import ON_CUDA, on_stand_in
from formalera.frontends.standins.environment.device import stand_in_device
from formalera.frontends.standins.sizes.guards import Guards
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES


class _PlainAsCuda(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func)
        if name in ON_CUDA and args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            return ON_CUDA[name]()
        func, args, kwargs = on_stand_in(name, func, args, dict(kwargs or {}))
        return func(*args, **kwargs)


class _Writing(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.written: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.written += [x.untyped_storage() for x in written_by(func, arguments_of(func, args, kwargs or {}))]
        return func(*args, **(kwargs or {}))


def _arguments(signature: Signature, sizes: Mapping[Term, int]) -> dict[str, Any]:
    def argument(p: Buffer | Scalar) -> Any:
        if isinstance(p, Buffer) and p.is_number:
            return p.span[1]
        if isinstance(p, Buffer):
            return torch.empty([evaluate(size, sizes) for size in p.sizes], dtype=TORCH_DTYPES[p.dtype], device="meta")
        return p.passed(lambda term: evaluate(term, sizes), TORCH_DTYPES.__getitem__)

    return {p.name: argument(p) for p in signature.parameters}


def raises_in_torch(function: Callable[..., Any], signature: Signature, sizes: Mapping[Term, int]) -> bool:
    arguments = _arguments(signature, sizes).values()
    try:
        with torch.no_grad(), _PlainAsCuda():
            function(*arguments)
    except Exception as error:
        return not isinstance(error, NotImplementedError)
    return False


def with_writes_of(function: Callable[..., Any], signature: Signature, device: str) -> Signature:
    """For a reference that is not modelled: what it writes may change, or everything if it cannot even be run."""
    names, written = [tensor.name for tensor in signature.tensors if not tensor.is_number], set[str]()

    def attempt(guards: Guards, most_steps: int) -> Plan:
        arguments = _arguments(signature, guards.example)
        try:
            with torch.no_grad(), _Writing() as writing, _PlainAsCuda():
                function(*arguments.values())
            written.update(n for n in names if any(arguments[n].untyped_storage() is x for x in writing.written))
        except Exception:
            written.update(names)
        return Plan(signature.domain, guards.named)

    with ONE_AT_A_TIME, stand_in_device(device):
        cover(signature, attempt)
    return replace(signature, mutable=signature.mutable | written)
