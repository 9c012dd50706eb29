"""The libraries that take a rollout's names and functions as data, and the checks on what they are given."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType, FunctionType
from typing import Any

import einops
import torch
from torch.library import Library

from formalera.frontends.standins.base.patching import Patch, patched
from formalera.frontends.standins.base.recording import ACTIVE
from formalera.frontends.standins.tensors.memory import tensors_in
from formalera.gate.messages import FILE, MODULE
from formalera.gate.screen import allowed
from formalera.gate.screen.runtime_checks import RuntimeChecks

_ON_A_GPU = ("", "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")  # The tracer runs these.
_ELSEWHERE = ("CPU", "Meta")

einops.rearrange(torch.zeros(1), "n -> n")  # Its first call loads its support for torch.


def _is_for_the_rollout() -> bool:
    """And not for a library that is being imported."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != FILE and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return bool(frame and frame.f_code.co_filename == FILE)


def _library(checks: RuntimeChecks, real: Any, library: Library, ns: str, kind: str, dispatch_key: str = "") -> None:
    if type(ns) is not str or not allowed.is_free_namespace(ns):
        checks.stop(f"an operator's namespace must be the rollout's own, and not `{str(ns)[:40]}`")
    real(library, ns, kind, dispatch_key)


def _impl(
    checks: RuntimeChecks, real: Any, library: Library, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
) -> None:
    """A GPU must run just what the tracer does."""
    key = dispatch_key or library.dispatch_key

    def kernel(*arguments: Any, **named: Any) -> Any:
        with torch._C.DisableTorchFunction():
            is_placed = any(tensor.is_meta for tensor in tensors_in((arguments, named)))
        if key in _ELSEWHERE or not (is_placed and ACTIVE.get()):
            checks.stop("an operator of its own is modelled only on the GPU's tensors, during a call", "unsupported")
        return fn(*arguments, **named)

    if key in (*_ON_A_GPU, *_ELSEWHERE) and not options.get("with_keyset"):
        real(library, op_name, kernel, dispatch_key, **options)
    elif isinstance(fn, FunctionType) and fn.__globals__["__name__"].startswith("torch._library."):
        real(library, op_name, fn, dispatch_key, **options)  # It only hands the call on.
    else:
        checks.stop(f"an operator's kernel for `{str(key)[:40]}` is not allowed; register it for `CUDA`")


def _enumeration(checks: RuntimeChecks, real: Any, base: type, name: str, members: Any, **options: Any) -> Any:
    """`Enum(name, members)` makes a class, whose special methods the screen would not see."""
    names = members.replace(",", " ").split() if type(members) is str else members
    is_plain = type(names) in (list, tuple) and all(type(each) is str and each[:1] != "_" for each in names)
    if not is_plain or options.get("type") or options.get("module"):
        checks.stop("a call of `Enum` may only list its members' names; use a `class` statement")
    return real(base, name, members, **{**options, "module": MODULE})


def _guard(checks: RuntimeChecks, owner: type, name: str, check: Callable[..., Any]) -> Patch:
    real = getattr(owner, name)
    guarded = partial(check, checks, real)
    return owner, name, lambda *args, **kwargs: (guarded if _is_for_the_rollout() else real)(*args, **kwargs)


def checked(checks: RuntimeChecks) -> AbstractContextManager[None]:
    guards = (Library, "__init__", _library), (Library, "impl", _impl), (enum.EnumType, "_create_", _enumeration)
    # Its cache would hash the sizes, which pins them.
    uncached = einops.einops, "_reconstruct_from_shape", einops.einops._reconstruct_from_shape_uncached
    return patched([*(_guard(checks, *guard) for guard in guards), uncached])
