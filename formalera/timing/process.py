"""The process that holds the GPU. It runs verified Plans, and never a target's host code."""

from __future__ import annotations

import builtins
import linecache
import socket
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
import triton

from formalera.engine.ir import serial
from formalera.engine.ir.signature import Buffer
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES
from formalera.runtime import wire
from formalera.runtime.errors import describe
from formalera.runtime.pool import Last, serve
from formalera.specs.catalogue import library
from formalera.timing import accuracy, baselines, measure
from formalera.timing.device import OPERATIONS_PER_CYCLE, DeviceLimits, Step, TimingDevice
from formalera.timing.runner import Runner

_RUNS = 25
_HEAD_START = 2_000_000  # Cycles: about a millisecond.


def _brief(error: Exception) -> str:
    return " ".join(describe(error).split())[:300]


def _time(gpu: TimingDevice, message: str) -> float:
    plan, signature, sizes, allowed = serial.loads(message, tuple)
    runner = Runner(plan, signature, sizes, allowed, gpu.device)
    steps, reset = measure.tuned(runner, signature, measure.seconds), partial(measure.inputs, runner, signature)
    reset()
    return measure.seconds(steps, _RUNS, reset if signature.mutable else lambda: None)


def _compare(gpu: TimingDevice, message: str) -> dict[str, Any]:
    plan, signature, spec, sizes, reference = serial.loads(message, tuple)
    runner, seeds = Runner(plan, signature, sizes, vars(builtins), gpu.device), count()
    steps = measure.tuned(runner, signature, gpu.seconds)

    def refill() -> list[torch.Tensor]:
        return measure.inputs(runner, signature, next(seeds))

    found: dict[str, Any] = {"seconds": gpu.seconds(steps, _RUNS, refill), "notes": []}
    tensors = dict(zip((tensor.name for tensor in signature.tensors), refill(), strict=True))
    before = {name: tensor.clone() if name in signature.mutable else tensor for name, tensor in tensors.items()}
    for step in steps:
        step()
    outputs = [runner.view(view) for view in plan.outputs]
    if [tuple(y.shape) for y in outputs] == [tuple(map(runner.number, y.sizes)) for y in spec.outputs]:
        point = {size: sizes[size.data] for size in signature.sizes}
        found["error"] = accuracy.largest_error(spec, point, before, outputs)

    def value(parameter: Any) -> Any:
        if isinstance(parameter, Buffer):
            return tensors[parameter.name].item() if parameter.is_number else tensors[parameter.name]
        return parameter.passed(runner.number, TORCH_DTYPES.__getitem__)

    def baseline() -> Callable[[], object] | None:
        if reference:
            return baselines.of_reference(reference, signature, [*map(value, signature.parameters)], gpu.device)
        function = baselines.of_spec(spec.id)
        return function and partial(function, *(tensors[t.name] for t in library.load(spec.id).signature.tensors))

    for name, prepare in ("eager", lambda call: call), ("compiled", gpu.compile):
        try:
            with torch.no_grad():
                found[name] = (call := baseline()) and gpu.seconds([prepare(call)], _RUNS, refill)
        except Exception as error:
            found["notes"].append(f"the {name} baseline did not run: {_brief(error)}")
    return found


def _compiled(call: Callable[..., object]) -> Callable[..., object]:
    torch.compiler.reset()  # Past a few shapes, it would fall back to eager without a word.
    assert isinstance(call, partial)
    return partial(torch.compile(call.func, dynamic=False), *call.args, **call.keywords)


def _seconds(steps: list[Step], runs: int, reset: Step) -> float:
    """The GPU spins while the host queues the steps, so that it never waits for the host between the events."""

    def reset_and_spin() -> None:
        reset()
        torch.cuda._sleep(_HEAD_START)  # type: ignore[no-untyped-call]

    return measure.seconds(steps, runs, reset_and_spin)


def _gpu() -> TimingDevice | None:
    if not torch.cuda.is_available() or torch.version.hip:
        return None
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    chip = torch.cuda.get_device_properties(0)
    clocks = triton.runtime.driver.active.utils.get_device_properties(0)  # In kHz.
    per_cycle = OPERATIONS_PER_CYCLE.get((chip.major, chip.minor))
    throughput = per_cycle and per_cycle * chip.multi_processor_count * clocks["sm_clock_rate"] * 1e3
    bandwidth = 2 * clocks["mem_clock_rate"] * 1e3 * clocks["mem_bus_width"] / 8
    return TimingDevice("cuda", DeviceLimits(chip.name, bandwidth, throughput, chip.L2_cache_size), _seconds, _compiled)


def answer(gpu: TimingDevice, message: str, compare: bool, safe: bool) -> object:
    """The seconds, or with `compare` a row for `bench`, or else why it did not run.

    A CUDA error spoils the process, and so may a kernel that is not proved `safe`.
    """
    try:
        found = _compare(gpu, message) if compare else _time(gpu, message)
    except Exception as error:
        return Last(_brief(error))
    linecache.clearcache()
    return found if safe and not (isinstance(found, dict) and found["notes"]) else Last(found)


def run(channel: socket.socket, gpu: TimingDevice | None) -> None:
    wire.dump(channel, gpu and gpu.limits)
    if gpu:
        serve(channel, partial(answer, gpu))


def main(channel: socket.socket) -> None:
    run(channel, _gpu())
