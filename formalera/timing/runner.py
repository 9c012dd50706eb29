"""Runs a verified Plan on real tensors. The rollout's host code is not here, and its kernels see only Plan data."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from math import prod
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from formalera.domains.terms import Sort, Term
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.plan import HOST_FLOAT, HOST_TABLE, Argument, Compute, KernelLaunch, Plan, Variant, View
from formalera.engine.ir.signature import Signature
from formalera.frontends.backend.kernels import Kernels
from formalera.frontends.pytorch.steps import calls
from formalera.frontends.pytorch.steps.dispatch import WRITTEN_UNDECLARED
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES
from formalera.timing.device import Step


def _has_read_float(argument: Argument) -> bool:
    return any(map(_has_read_float, argument)) if isinstance(argument, tuple) else argument == HOST_FLOAT


class Runner:
    """Every buffer is allocated ahead, so a run is the Plan's steps and nothing else."""

    def __init__(
        self, plan: Plan, signature: Signature, sizes: Mapping[str, int], allowed: Collection[str], device: str
    ) -> None:
        """`allowed` names the builtins of Python that a kernel sees."""
        self._plan, self._device = plan, torch.device(device)
        self._point = {size: sizes[size.data] for size in signature.sizes}
        self._kernels = Kernels(plan.kernels, self._data, allowed)
        self.buffers = {
            t.name: torch.zeros(prod(map(self.number, t.extents)), dtype=TORCH_DTYPES[t.dtype], device=device)
            for t in (*signature.tensors, *plan.buffers)
        }

    def number(self, term: Term) -> Any:
        return {Sort.INT: int, Sort.REAL: float, Sort.BOOL: bool}[term.sort](evaluate(term, self._point))

    def view(self, view: View) -> torch.Tensor:
        sizes, strides = [*map(self.number, view.sizes)], [*map(self.number, view.strides)]
        return self.buffers[view.buffer].as_strided(sizes, strides, self.number(view.offset))

    def choices(self) -> list[list[Step]]:
        """For each step, the ways that it may run. All of them are verified."""
        return [
            [self._compute(s)] if isinstance(s, Compute) else [self._launch(s, variant) for variant in s.variants]
            for s in self._plan.steps
        ]

    def _data(self, value: Any) -> Any:
        match value:
            case View():
                return self.view(value)
            case Term():
                return self.number(value)
            case (kind, view) if kind == HOST_FLOAT:
                return self.view(view).item()
            case (kind, table, entries) if kind == HOST_TABLE:
                addresses = [self.view(entry).data_ptr() for entry in entries]
                return self.view(table).new_tensor(addresses)[self.number(table.offset) :]
            case (_, base, *layout, padding):
                return TensorDescriptor(self.view(base), *(list(self._kernels.value(part)) for part in layout), padding)
        return value

    def _launch(self, launch: KernelLaunch, variant: Variant) -> Step:
        grid, arguments = tuple(map(self.number, variant.grid)), self._kernels.value(variant.arguments)
        run = partial(self._kernels.function(launch.kernel)[grid], **variant.options)
        if _has_read_float(variant.arguments):  # Each run waits for the value, as the host code does.
            return lambda: run(*self._kernels.value(variant.arguments))
        return partial(run, *arguments)

    def _compute(self, step: Compute) -> Step:
        """Whatever else the operator would write goes to a copy, so that only the verified target changes."""
        assert step.call is not None
        operator, target, position = calls.operator_of(step.name, step.call), self.view(step.target), step.call.result
        given = calls.revived(step.call, self.view, self.number)
        for formal in operator._schema.arguments:
            is_written = (formal.alias_info and formal.alias_info.is_write) or formal.name in WRITTEN_UNDECLARED
            if is_written and given.get(formal.name) is not None and step.call.arguments[formal.name] != step.target:
                given[formal.name] = given[formal.name].clone()
            if formal.name == "device":
                given["device"] = self._device
        first = [given.pop("self")] if "self" in given and operator._schema.arguments[0].name == "self" else []

        def run() -> None:
            result = operator(*first, **given)
            value = None if position is None else result[position] if isinstance(result, tuple) else result
            if value is not None and value.data_ptr() != target.data_ptr():
                target.copy_(value)

        return run
