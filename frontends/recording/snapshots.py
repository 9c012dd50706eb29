"""One launch on real tensors, as a signature at its sizes and the trace of a function that repeats it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from formalera.domains.core.primitives import Location, Primitive, ops_in, pointee_of
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, const
from formalera.engine.ir.errors import Split, Unsupported
from formalera.engine.ir.plan import Compute, Halt, KernelLaunch, Plan, Trace
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.lowering import lower
from formalera.frontends.host.tracing import trace
from formalera.frontends.recording.contents import Described, described
from formalera.frontends.recording.storages import covers_storage, in_memory_order
from formalera.frontends.recording.tensors import TensorMarks
from formalera.frontends.standins.tensors.memory import DTYPES, key_of, tensors_in

_NO_SIGNATURE = Signature((), (), TRUE)


@dataclass(frozen=True, slots=True)
class Recorded:
    """What `judge` takes, and a name for the report."""

    name: str
    trace: Trace
    signature: Signature

    def in_doubt(self, reason: str, location: Location) -> Recorded:
        """Its stray accesses and races are still found, but it cannot pass."""
        halted = (replace(plan, halt=plan.halt or Halt("unsupported", reason, location)) for plan in self.trace.plans)
        return replace(self, trace=Trace(tuple(halted)))


def undecided(name: str, reason: str, location: Location | None) -> Recorded:
    """An entry whose verdict is UNKNOWN, for this reason."""
    return Recorded(name, Trace((Plan(TRUE, {}, halt=Halt("unsupported", reason, location)),)), _NO_SIGNATURE)


class Snapshot:
    """Each storage among the arguments is an input, named after the first parameter that points into it."""

    def __init__(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], location: Location) -> None:
        self._kernel, self._args, self._kwargs, self._location = kernel, args, kwargs, location
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}
        for parameter, value in (*zip(kernel.arg_names, args, strict=False), *kwargs.items()):
            for tensor in tensors_in(value):
                if key_of(tensor) not in self._names:
                    names = (parameter if n == 1 else f"{parameter}_{n}" for n in count(1))
                    name = self._names[key_of(tensor)] = next(name for name in names if name not in self.tensors)
                    self.tensors[name] = tensor

    @property
    def name(self) -> str:
        function = self._kernel
        while not hasattr(function, "__code__"):
            function = function.fn
        shapes = ("x".join(map(str, tensor.shape)) or "()" for tensor in self.tensors.values())
        return f"{function.__name__}[{', '.join(dict.fromkeys(shapes))}]"

    def refusal(self) -> str | None:
        for tensor in tensors_in((self._args, self._kwargs)):
            if tensor.dtype not in DTYPES:
                return f"{tensor.dtype} is not modelled"
            if tensor.dtype != self.tensors[self._names[key_of(tensor)]].dtype:
                return "arguments that view one storage with two dtypes are not modelled"
        return None

    def on_host(self, marks: TensorMarks) -> str | None:
        """An argument that is not on the device, unless the code is meant for Triton's interpreter."""
        strays = (name for name, tensor in self.tensors.items() if tensor.numel() and tensor not in marks.on_device)
        return None if triton.knobs.runtime.interpret else next(strays, None)

    def inputs(self, marks: TensorMarks) -> tuple[Described, ...]:
        return tuple(self._input(name, tensor.detach(), marks) for name, tensor in self.tensors.items())

    def _input(self, name: str, tensor: torch.Tensor, marks: TensorMarks) -> Described:
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        sizes = [*in_memory_order(tensor).shape] if covers_storage(tensor) else [elements]
        buffer = Buffer(name, DTYPES[tensor.dtype], tuple(map(const, sizes)))
        if buffer.dtype.is_float or not elements:
            return Described(buffer)
        known = tensor not in marks.valueless and tensor not in marks.blank
        return described(buffer, tensor.as_strided([elements], [1], 0) if known else None, self._location)

    def recorded(self, inputs: Sequence[Described], device: str, assumptions: Sequence[str]) -> Recorded:
        signature = Signature(tuple(entry.tensor for entry in inputs), (), TRUE, frozenset(self.tensors))
        (plan,) = trace(self._repeat, signature, device=device).plans

        def located(location: Location | None) -> Location:
            return location if location and location.line and location.file != __file__ else self._location

        steps: list[KernelLaunch | Compute] = [step for entry in inputs for step in entry.steps]
        plan = replace(
            plan,
            steps=(*steps, *(replace(step, location=located(step.location)) for step in plan.steps)),
            halt=plan.halt and replace(plan.halt, location=located(plan.halt.location)),
            assumptions=(*plan.assumptions, *assumptions, *(text for entry in inputs for text in entry.assumptions)),
        )
        return Recorded(self.name, Trace((plan,)), signature)

    def _repeat(self, *inputs: torch.Tensor) -> None:
        buffers = dict(zip(self.tensors, inputs, strict=True))

        def stand_in(value: Any) -> Any:
            if isinstance(value, TensorDescriptor):
                descriptor = copy.copy(value)
                descriptor.base = stand_in(value.base)
                return descriptor
            if not isinstance(value, torch.Tensor):
                return tuple(map(stand_in, value)) if type(value) is tuple else value
            # From the buffer's own start: with an absolute offset, the launch would depend on where the buffer lies.
            buffer = buffers[self._names[key_of(value)]]
            rest = buffer.as_strided([buffer.numel()], [1])[value.storage_offset() :]
            return rest.as_strided(value.shape, value.stride())

        self._kernel.run(*map(stand_in, self._args), **{key: stand_in(value) for key, value in self._kwargs.items()})


def written(entry: Recorded, prepared: int) -> frozenset[str]:
    """The inputs that the launch may change. The first `prepared` steps only describe them."""
    (plan,), buffers = entry.trace.plans, {tensor.name: tensor for tensor in entry.signature.tensors}
    changed: set[str] = set()
    try:
        for step in plan.steps[prepared:]:
            if isinstance(step, Compute):
                changed.add(step.target.buffer)
                continue
            changed |= step.zeroed
            for variant in step.variants:
                program = lower(plan, step, variant, buffers, Facts.of(TRUE)).program
                changed.update(pointee_of(op).buffer for op in ops_in(program, Primitive.STORE, Primitive.ATOMIC))
    except (Unsupported, Split):
        return frozenset(buffers)
    return frozenset(buffers if plan.halt else changed & buffers.keys())
