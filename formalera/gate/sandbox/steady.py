"""Whether code that has a value in hand could change what it does, by the means that the screen leaves a test."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from enum import Enum, EnumType
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from torch._library.custom_ops import CustomOpDef
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITCallable

from formalera.gate.messages import MODULE

_FIXED = (bool, int, float, complex, str, bytes, range, type(None), torch.dtype, torch.device, torch.Size)
_OF_LIBRARIES = (ModuleType, tl.dtype, logging.Logger, JITCallable, EnumType)


def _parts(value: Any) -> Iterable[Any] | None:
    """None if the value itself can change."""
    match value:
        case _ if type(value) in _FIXED or type(value) is type(torch.__version__):
            return ()
        case _ if type(value) in (tuple, frozenset):
            return value  # type: ignore[no-any-return]
        case EnumType():
            return value.__members__.values()
        case _ if isinstance(value, _OF_LIBRARIES):
            return ()
        case tl.constexpr() | Enum():
            return [value.value]
        case type():
            members = (m for name, m in vars(value).items() if callable(m) or not name.startswith("__"))
            return [*members, *value.__bases__] if value.__module__ == MODULE else ()
        case FunctionType():
            cells = (cell.cell_contents for cell in value.__closure__ or ())
            return *cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values()
        case BuiltinFunctionType():
            return [value.__self__]
        case MethodType():
            return value.__func__, value.__self__
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return value.fget, value.fset, value.fdel
        case torch.no_grad() | torch.inference_mode():
            return ()
        case triton.Config():
            return [value.pre_hook]
        case Heuristics():
            return value.fn, *value.values.values()
        # A tuner remembers its choice, which is harmless if any config may be chosen at any size.
        case Autotuner(early_config_prune=None, perf_model=None, user_defined_pre_hook=False):
            return None if value.user_defined_post_hook else (value.fn, *value.configs)
        case CustomOpDef():
            return [value._init_fn]
    return None


def is_steady(root: Any, *, is_looked_into: bool) -> bool:
    """A table that `is_looked_into` and no more is as steady as its entries."""
    is_table = is_looked_into and type(root) in (list, set, dict)
    pending, seen = [*(root.items() if type(root) is dict else root)] if is_table else [root], {}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            if (parts := _parts(value)) is None:
                return False
            pending += parts
    return True
