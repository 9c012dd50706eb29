"""What an operator makes of its dtypes and scalars, which meta tensors do not check. It runs once, on tiny CPU tensors.

The CPU stands for a GPU but where the tables here say otherwise. They come from an H100 with torch 2.11.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from formalera.domains.core.limits import LIMITS
from formalera.frontends.pytorch.aten import name_of
from formalera.frontends.pytorch.steps.dispatch import DispatchMode, arguments_of, is_composite
from formalera.frontends.standins.base.recording import one_line
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC, node_of
from formalera.frontends.standins.tensors.memory import tensors_in

_SIZE = 2  # Of every dimension. torch takes shortcuts for one element, which skip its checks.
# What an argument of this name becomes, so that the shapes still fit.
_GEOMETRY = {
    **dict.fromkeys(("size", "normalized_shape", "output_size", "N", "C"), _SIZE),
    **dict.fromkeys(("kernel_size", "stride", "dilation", "groups", "group", "num_groups", "k", "pad", "repeats"), 1),
    **dict.fromkeys(("padding", "output_padding"), 0),
}
_LEFT_OUT = frozenset({"pin_memory", "generator", "memory_format"})
_HALVES = (torch.float16, torch.bfloat16)
_USUAL = (*_HALVES, torch.float32, torch.float64)
_ABOUT_TYPES = re.compile(
    r"dtype|\btype\b|overflow|not implemented for|floating.point|integ(er|ral)|\bbool(ean)?\b", re.IGNORECASE
)
_NO_KERNEL = re.compile(r"not implemented for '(\w+)'")
# These convert a scalar to the tensor's dtype, and check that it fits.
FILLS = frozenset(
    {"full", "full_like", "new_full", "fill", "masked_fill", "index_fill", "scatter", "scalar_tensor"}
    | {"constant_pad_nd", "pad"}
)
# On a GPU, these widen a scalar first.
_WIDENING = frozenset({"clamp", "clamp_min", "clamp_max", "hardtanh", "add", "sub", "rsub", "addcmul", "addcdiv"})
# Which operators have the rare dtypes differs by device and by release.
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_GPU_HAS = frozenset({"gather", "scatter", "index_select", "eye", "abs"})
_GPU_MAY_LACK = {
    **dict.fromkeys(("all", "any", "roll"), (*_FLOAT8, *_UNSIGNED)),
    **dict.fromkeys(("mul", "sort", "index"), _UNSIGNED),
    "abs": _FLOAT8,
}
# The CPU runs these on integers or on float8, and a GPU does not.
_FLOATS_ONLY = frozenset(
    {"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot", "convolution"}
    | {"max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d"}
)
# The CPU lets these have float32 parameters beside a half input, and a GPU does not.
_ONE_DTYPE = frozenset({"native_layer_norm", "native_group_norm"})


class Complaint(NamedTuple):
    text: str
    certain: bool = True  # Otherwise only the CPU is known to raise it.


class _Raised(Exception):
    """Carries a Complaint."""


class _Miniature(NamedTuple):
    dtype: torch.dtype
    rank: int


def _reduced(name: str, value: Any, rank: int) -> Any:
    """An argument as a key: all that is kept of it. Its type counts, since 1 == 1.0 == True."""
    if isinstance(value, torch.Tensor):
        return _Miniature, _Miniature(value.dtype, value.dim())
    if isinstance(value, list | tuple):
        return list, tuple(_reduced(name, part, rank) for part in value)
    if isinstance(value, SYMBOLIC):
        node = node_of(value)
        value = node.pytype(1) if node.term.free else node.hint
    if name == "device":
        value = "cpu"
    elif type(value) is int:
        value = _SIZE ** max(rank - 2, 0) if name == "HxW" else _GEOMETRY.get(name, value)
    return type(value), value


def _revived(kind: type, value: Any) -> Any:
    if kind is _Miniature:
        return torch.ones([_SIZE] * value.rank).to(value.dtype)
    return [_revived(*part) for part in value] if kind is list else value


def _is_usual(name: str, func: Any, given: Mapping[str, Any]) -> bool:
    """A product, a window or a reduction in one float dtype, which runs everywhere, and would wake BLAS here."""
    dtypes = {tensor.dtype for tensor in tensors_in(given)} | {x for x in given.values() if isinstance(x, torch.dtype)}
    is_picky = name in FILLS or torch.Tag.pointwise in func.tags or not given.keys().isdisjoint({"index", "indices"})
    return len(dtypes) == 1 and dtypes.pop() in _USUAL and not is_picky


class _AsOnGpu(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        name, given = name_of(func), arguments_of(func, args, kwargs)
        dtypes = [tensor.dtype for tensor in tensors_in(given)]
        if name in _FLOATS_ONLY and dtypes[0] not in _USUAL:
            raise _Raised(Complaint(f"{name} of {dtypes[0]} is not implemented on CUDA"))
        if dtypes and dtypes[0] in _GPU_MAY_LACK.get(name, ()):
            raise _Raised(Complaint(f"{name} of {dtypes[0]} may not be implemented on CUDA", certain=False))
        if name == "scalar_tensor":  # On the CPU, it does not check its value.
            func, args = torch.ops.aten.full.default, ([_SIZE], *args)
        if name in _ONE_DTYPE and (other := next((dtype for dtype in dtypes if dtype != dtypes[0]), None)):
            raise _Raised(Complaint(f"{name} expects parameters of its input's dtype, {dtypes[0]}, and not {other}"))
        try:
            return func(*args, **kwargs)
        except Exception as error:
            raise _Raised(_on_gpu(name, given, dtypes, one_line(error, None))) from None


def _on_gpu(name: str, given: Mapping[str, Any], dtypes: list[torch.dtype], text: str) -> Complaint | None:
    """What is left of the CPU's complaint."""
    if not _ABOUT_TYPES.search(text) or "'CPU' backend" in text or given.get("half_to_float"):
        return None
    if missing := _NO_KERNEL.search(text):
        if missing[1] in ("Half", "BFloat16") or name in _GPU_HAS:
            return None
        return Complaint(text, certain=not missing[1].startswith(("Float8", "UInt")))
    if "overflow" in text and name not in FILLS:
        return None if name in _WIDENING else Complaint(text, certain=not any(dtype in _HALVES for dtype in dtypes))
    if "batch_norm" in name and (given.get("weight") is None or given["weight"].dtype == given["input"].dtype):
        return None if given.get("training") else Complaint(text, certain=False)  # A GPU converts the statistics.
    return Complaint(text)


@lru_cache(maxsize=4096)
def _complaint(func: Any, arguments: tuple[tuple[str, Any], ...]) -> Complaint | None:
    state = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
    given = {name: _revived(*value) for name, value in arguments}
    positional = [given.pop(p.name) for p in func._schema.arguments if not p.kwarg_only and p.name in given]
    try:
        with warnings.catch_warnings(action="ignore"):
            _AsOnGpu().__torch_dispatch__(func, (), positional, given)
    except _Raised as raised:
        found: Complaint | None = raised.args[0]
        return found
    except Exception as error:  # A composite operator's own check.
        return _on_gpu(name_of(func), given, [], one_line(error, None))
    finally:
        if state is not None:
            torch.set_rng_state(state)
    return None


def complaint(func: Any, given: Mapping[str, Any]) -> Complaint | None:
    """Why a GPU would refuse the dtypes or scalars of this call. `given` has all its arguments."""
    ranks = [tensor.dim() for tensor in tensors_in(given)]
    if _is_usual(name_of(func), func, given) or max([*ranks, len(given.get("size") or ())]) > LIMITS.checked_rank:
        return None
    kept = {name: None if name in _LEFT_OUT else value for name, value in given.items()}
    arguments = tuple((name, _reduced(name, value, ranks[0] if ranks else 0)) for name, value in kept.items())
    with torch._C._DisablePythonDispatcher():
        return _complaint(func, arguments)
