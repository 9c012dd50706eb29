"""Traces a function that chains kernels. It takes its weights and its cache as dictionaries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch

from formalera.domains.core.context import scoped
from formalera.engine.ir.plan import Compute, KernelLaunch, Trace
from formalera.engine.ir.signature import Signature
from formalera.frontends.host.results import returned
from formalera.frontends.host.tracing import trace
from formalera.frontends.standins.base.recording import active_recording, line_at, refuse, users_frames
from formalera.frontends.standins.environment.state import WATCHING
from formalera.frontends.standins.tensors.placement import QUERIES

USUAL_LAYOUT = "each tensor of the call starts its own storage, and has torch's usual strides"
# The tracer would take a list in the closure for the function's own state.
_KEPT_STATE: ContextVar[list[bool]] = ContextVar("kept state")


class ChainCall(NamedTuple):
    """The signature has the inputs, the cache, the weights, and then the number of tokens seen."""

    inputs: Sequence[str]
    cache: Sequence[str]  # The keys before the call.
    weights: Sequence[str]
    kept: Sequence[str]  # The keys of the cache after it.
    constants: Mapping[str, Any]
    takes: frozenset[str]  # The function's parameters. It gets only those.


def trace_chain(
    load: Callable[[], Callable[..., Any]],
    afresh: Callable[[Callable[[], Callable[..., Any]]], Callable[..., Any]],
    call: ChainCall,
    signature: Signature,
    device: str,
    is_kernel: Callable[[object], bool],
) -> tuple[Trace, bool]:
    """Its Plans, and whether any call changed Python's state, which another function might read.

    A Plan's outputs end with the cache and the weights. A step has the chain's line, not that in a kernel's wrapper.
    """

    def loaded() -> Callable[..., Any]:
        return _positional(load(), call, is_kernel)

    with scoped(_KEPT_STATE, kept := list[bool]()):
        return trace(loaded(), signature, device=device, reload=lambda: afresh(loaded)), any(kept)


def _positional(
    function: Callable[..., Any], call: ChainCall, is_kernel: Callable[[object], bool]
) -> Callable[..., Any]:
    def is_wrapper(frame: FrameType) -> bool:
        return is_kernel(frame.f_globals.get(frame.f_code.co_name))

    def located(step: KernelLaunch | Compute) -> KernelLaunch | Compute:
        frames = [*users_frames()]
        outside = frames[max((n + 1 for n, frame in enumerate(frames) if is_wrapper(frame)), default=0) :]
        return replace(step, location=line_at(outside[0].f_code.co_filename, outside[0].f_lineno)) if outside else step

    @functools.wraps(function)
    def run(*values: Any) -> list[torch.Tensor]:
        recording, rest, state = active_recording(), iter(values), WATCHING.get()
        inputs, cache, weights = (dict(zip(keys, islice(rest, len(keys)), strict=True)) for keys in call[:3])
        given = {**inputs, **call.constants, "weights": weights, "cache": cache, "seen": next(rest)}
        _KEPT_STATE.get().append(bool(state and state.snapshot()))
        recording.assumptions.add(USUAL_LAYOUT)
        add = recording.add
        vars(recording)["add"] = lambda step: add(located(step))
        attributes = {id(tensor): dict(vars(tensor)) for tensor in values[:-1]}
        with scoped(QUERIES, None):
            results = [*returned(function(**{name: given[name] for name in given if name in call.takes}))]
        for name, found, keys in ("cache", cache, call.kept), ("weights", weights, call.weights):
            for key in sorted({*keys} ^ {*found}, key=str):
                refuse(f"`{name}` is left {'with' if key in found else 'without'} the key {key!r}")
        _KEPT_STATE.get().append(bool(call.cache) and [*cache] != [*call.cache])  # The next call can see their order.
        left = [*(cache[key] for key in call.kept), *(weights[key] for key in call.weights)]
        for tensor in (*left, *inputs.values()):  # Nothing else may pass from one call to the next.
            if not isinstance(tensor, torch.Tensor) or vars(tensor).keys() != attributes.get(id(tensor), {}).keys():
                refuse("a cache or a weight that is left as anything but a plain tensor is not modelled")
        return results + left

    return run
