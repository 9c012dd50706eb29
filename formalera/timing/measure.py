"""How long a verified Plan takes on the GPU."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from triton.runtime.errors import OutOfResources

from formalera.domains.terms import ZERO, const
from formalera.domains.theories.drawing import drawn_whole
from formalera.domains.theories.theory import DrawRequest
from formalera.engine.ir.plan import View
from formalera.engine.ir.registry import built_in
from formalera.engine.ir.signature import Buffer, Signature
from formalera.timing.device import Step
from formalera.timing.runner import Runner

_TRIALS = 5
_FLUSH = 256 << 20  # Bytes: several times any L2 cache.


def _drawn(runner: Runner, tensor: Buffer, shape: torch.Size) -> torch.Tensor:
    """Values that keep the task's promises, since the proof of safety rests on those."""
    contents = tensor.contents
    if contents is None:
        return torch.randn(shape) if tensor.dtype.is_float else torch.randint(0, 2, shape)
    least, greatest = runner.number(contents.least), runner.number(contents.greatest)
    if tensor.dtype.is_float:
        return torch.randn(shape).clamp(least, greatest)
    if contents.theory:
        longest = None if contents.longest is None else const(runner.number(contents.longest))
        theory = built_in(replace(contents, longest=longest))
        if theory is None or (drawn := drawn_whole(theory, DrawRequest(tuple(shape), least, greatest, 0, {}))) is None:
            raise ValueError(f"the timer cannot draw contents for {tensor.name} that satisfy `{contents.theory}`")
        return torch.as_tensor(drawn)
    return torch.randint(least, greatest + 1, shape)


def inputs(runner: Runner, signature: Signature, seed: int = 0) -> list[torch.Tensor]:
    """Fills the inputs, and returns them."""
    if signature.predicates:
        raise ValueError(f"the timer cannot draw inputs that satisfy {signature.promised}")
    torch.manual_seed(seed)
    views = [runner.view(View(t.name, ZERO, t.sizes, t.strides)) for t in signature.tensors]
    for tensor, view in zip(signature.tensors, views, strict=True):
        with view.device:
            view.copy_(_drawn(runner, tensor, view.shape))
    return views


def seconds(steps: Sequence[Step], runs: int, reset: Step) -> float:
    """The median, by the GPU's own clock, from a cold cache."""
    flush, times = torch.empty(_FLUSH, dtype=torch.uint8, device="cuda"), []
    for _ in range(runs + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        reset()
        flush.zero_()
        start.record()
        for step in steps:
            step()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return float(statistics.median(times[1:]))


def tuned(runner: Runner, signature: Signature, clock: Callable[[list[Step], int, Step], float]) -> list[Step]:
    """The Plan's steps, each in its fastest config."""
    chosen: list[Step] = []

    def replay() -> None:
        """Each step runs on just what the proof supposed it to find."""
        inputs(runner, signature)
        for step in chosen:
            step()

    for choices in runner.choices():
        times: dict[int, float] = {}
        for number, choice in enumerate(choices if len(choices) > 1 else ()):
            with suppress(OutOfResources):  # As Triton's tuner does.
                times[number] = clock([choice], _TRIALS, replay)
        chosen.append(choices[min(times, key=times.__getitem__, default=0)])
    return chosen
