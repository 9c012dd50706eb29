"""A reference on torch's own meta tensors, with plain sizes: a second opinion that owes nothing to our rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from formalera.domains.terms import Term
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.signature import Signature, Tensor, Value
from formalera.frontends.standins.memory import TORCH_DTYPES
from formalera.frontends.torch_ops.operations import ANSWERS, on_stand_in


class _AsCuda(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name in ANSWERS and args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            return ANSWERS[name]
        func, args, kwargs = on_stand_in(name, func, args, dict(kwargs or {}))
        return func(*args, **kwargs)


def raises_in_torch(function: Callable[..., Any], signature: Signature, sizes: Mapping[Term, int]) -> bool:
    def argument(p: Tensor | Value) -> Any:
        if isinstance(p, Tensor):
            return torch.empty([evaluate(size, sizes) for size in p.sizes], dtype=TORCH_DTYPES[p.dtype], device="meta")
        return evaluate(p.value, sizes) if isinstance(p.value, Term) else p.value

    arguments = [*map(argument, signature.parameters)]
    try:
        with torch.no_grad(), _AsCuda():
            function(*arguments)
    except Exception as error:
        return not isinstance(error, NotImplementedError)
    return False
