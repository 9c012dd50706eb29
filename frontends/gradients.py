"""Runs the backward pass of a call, from arbitrary gradients of its outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.graph import _engine_run_backward

from formalera.domains.primitives import Location
from formalera.domains.terms import var
from formalera.engine.plan import Compute
from formalera.frontends.memory import Memory
from formalera.frontends.recording import Recording, here, refuse

CONTIGUOUS = "the gradients of the outputs are contiguous"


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
            leaves.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))
            _Upstream.apply(leaves[-1].requires_grad_(), [tensor.detach_()])  # type: ignore[no-untyped-call]
    return leaves


def backward(
    outputs: Sequence[torch.Tensor], leaves: Sequence[Any], recording: Recording, memory: Memory, at: Location | None
) -> list[torch.Tensor]:
    """The gradients of the inputs that get one, in order."""
    roots = tuple(output for output in outputs if output.requires_grad)
    if not roots or not leaves:
        refuse("no output requires a gradient, so there is no backward pass to analyse")
    recording.assumptions.add(CONTIGUOUS)
    with memory.naming("grad_output"):
        incoming = tuple(torch.empty(root.shape, dtype=root.dtype, device="cuda") for root in roots)
    with recording.running(host_code=False):
        for view in map(memory.view, incoming):
            indices = tuple(var(f"@{d}") for d in range(len(view.sizes)))
            recording.add(Compute("that gives an output's gradient", view, (), indices, None, at or here()))
    # `torch.autograd.grad` would step outside the mode that presents tensors as CUDA ones.
    found = _engine_run_backward(roots, incoming, False, False, tuple(leaves), True, accumulate_grad=False)
    return [gradient for gradient in found if gradient is not None]
