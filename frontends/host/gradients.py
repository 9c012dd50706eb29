"""Runs the backward pass of a call, from arbitrary gradients of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch.autograd.graph import _engine_run_backward

from formalera.domains.core.primitives import Location
from formalera.engine.ir.verdict import Code
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.base.recording import active_recording, refuse
from formalera.frontends.standins.tensors.memory import DeviceMemory, tensors_in

CONTIGUOUS = "the gradients of the outputs are contiguous"
FORKED = "autograd's threading in combination with fork"  # From torch's error, which is no fault of the target's.
CANNOT_FORK = (
    "torch runs no backward pass in a fork of a process that has run one with a GPU present; use the command line, "
    "or pass the function itself with no `timeout` or `jobs`"
)
_NO_BACKWARD = "no output requires a gradient, so there is no backward pass to analyse"


class _Upstream(torch.autograd.Function):
    """Stands for the layer that made an input. A leaf would not do: it may not be changed in place."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        context.set_materialize_grads(False)
        return hidden[0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return gradients[0], None


@contextmanager
def enabled() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def attach(arguments: Sequence[Any]) -> list[torch.Tensor]:
    """Makes each float tensor require a gradient, and gives the leaves at which those arrive."""
    leaves = []
    for tensor in arguments:
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            with torch._C._DisableTorchDispatch():
                leaves.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))
            _Upstream.apply(leaves[-1].requires_grad_(), [tensor.detach_()])  # type: ignore[no-untyped-call]
    return leaves


def require(inputs: Mapping[str, torch.Tensor], are_leaves: Mapping[str, bool]) -> None:
    """Makes these inputs require a gradient."""
    with enabled():
        attach([inputs[name] for name, is_leaf in are_leaves.items() if not is_leaf])
        for name in (name for name, is_leaf in are_leaves.items() if is_leaf):
            inputs[name].requires_grad_()


def through(function: Callable[..., Any], count: int) -> Callable[..., list[torch.Tensor]]:
    """A function of `count` arguments and then a gradient for each float result. It returns the results, and then
    a gradient for each float argument, which is zero if the backward pass gives none.
    """

    @wraps(function)
    def call(*values: Any) -> list[torch.Tensor]:
        recording = active_recording()
        recording.assumptions.add(CONTIGUOUS)
        recording.differentiates = True
        with enabled():
            with recording.running(host_code=False):
                leaves = attach(values[:count])
            results = [*tensors_in(function(*values[:count]))]
            pairs = zip((result for result in results if result.is_floating_point()), values[count:], strict=False)
            roots = [(root, given) for root, given in pairs if root.requires_grad]
            if not roots or not leaves:
                refuse(_NO_BACKWARD)
            if any(root.shape != given.shape or root.dtype != given.dtype for root, given in roots):
                refuse("returns a tensor of the wrong shape or dtype", Code.WRONG_OUTPUT_TYPE)
            results = [result.detach().clone() for result in results]  # The backward pass may overwrite them.
            found = _engine_run_backward(
                *zip(*roots, strict=True), False, False, tuple(leaves), True, accumulate_grad=False
            )
        for leaf, gradient in zip(leaves, found, strict=True):
            results.append(torch.zeros(leaf.shape, dtype=leaf.dtype, device="cuda") if gradient is None else gradient)
        return results

    return call


def backward(
    outputs: Sequence[torch.Tensor], leaves: Sequence[Any], memory: DeviceMemory, at: Location | None
) -> list[torch.Tensor]:
    """The gradients of the inputs that get one, in order."""
    recording, roots = active_recording(), tuple(output for output in outputs if output.requires_grad)
    if not roots or not leaves:
        refuse(_NO_BACKWARD)
    recording.assumptions.add(CONTIGUOUS)
    with patched([(memory, "stem", "grad_output")]):
        incoming = tuple(torch.empty(root.shape, dtype=root.dtype, device="cuda") for root in roots)
    with recording.running(host_code=False):
        recording.given.update(memory.view(gradient).buffer for gradient in incoming)
        for position, output in enumerate(outputs):  # The backward pass may overwrite them.
            recording.observe(f"forward{position}", memory.view(output))
    # `torch.autograd.grad` would step outside the mode that presents tensors as CUDA ones.
    found = _engine_run_backward(roots, incoming, False, False, tuple(leaves), True, accumulate_grad=False)
    # torch's own derivatives run under no line of the user's.
    recording.steps[:] = [s if s.location.line or not at else replace(s, location=at) for s in recording.steps]
    return [gradient for gradient in found if gradient is not None]
