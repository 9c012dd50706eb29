"""Composite operators that a GPU runs as one call, and that torch would take apart for the stand-ins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from formalera.engine.ir.operators import RECURRENT
from formalera.frontends.standins.sizes import layouts
from formalera.frontends.standins.tensors.memory import layout_of, strided, tensors_in

_DROPOUT, _TRAIN, _BATCH_FIRST = 5, 6, 8  # Places among a recurrent operator's arguments.


def is_recurrent(name: str, args: Sequence[Any]) -> bool:
    """On a padded batch, with no dropout and no gradient."""
    if name not in RECURRENT or len(args) != _BATCH_FIRST + 1 or not isinstance(args[2], list | tuple):
        return False
    is_plain = all(x.is_meta and not (x.requires_grad and torch.is_grad_enabled()) for x in tensors_in(args))
    return is_plain and isinstance(args[3], bool) and not (args[_DROPOUT] and args[_TRAIN])


def undivided(name: str, *args: Any) -> Any:
    """It is autograd that takes a composite operator apart."""
    with torch._C._AutoDispatchBelowAutograd(), torch._C._DisablePythonDispatcher():
        return getattr(torch.ops.aten, name).input(*args)


def recurrent_results(func: Any, x: torch.Tensor, *others: Any) -> tuple[torch.Tensor, ...]:
    """One step checks the operands and gives the shapes. cuDNN puts time outermost, whatever `batch_first` says."""
    time = int(others[_BATCH_FIRST - 1])
    with torch._C._EnablePythonDispatcher():
        step, *states = func.decompose(x.narrow(time, 0, 1), *others)
    sizes = [layout_of(x)[0][time], layout_of(x)[0][1 - time], layout_of(step)[0][2]]
    strides = layouts.row_major(sizes)
    order = time, 1 - time, 2
    output = strided([sizes[d] for d in order], [strides[d] for d in order], x.dtype)
    return output, *(strided(own := layout_of(state)[0], layouts.row_major(own), x.dtype) for state in states)
