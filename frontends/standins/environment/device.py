"""A stand-in GPU, which answers for torch.cuda and Triton's driver whether or not there is a GPU."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from formalera.domains.core.context import scoped
from formalera.engine.ir.plan import Halt
from formalera.frontends.standins.base.patching import Patch, patched
from formalera.frontends.standins.base.profiles import DEFAULT_DEVICE, STANDING_IN, Profile, current_gpu, profile_of
from formalera.frontends.standins.base.questions import ask, is_users_question
from formalera.frontends.standins.base.recording import (
    ACTIVE,
    Recording,
    active_recording,
    package_of,
    refuse,
    users_frames,
)
from formalera.frontends.standins.environment import outside, settings

DEVICE = torch.device("cuda", 0)
ASKED_AT_IMPORT: dict[str, set[Profile]] = {}  # Packages whose globals may hold an answer, and whose it is.


class _Partial(SimpleNamespace):
    """An object of which only some attributes are modelled."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or ACTIVE.get() is None:
            raise AttributeError(f"the stand-in device has no `{name}`")
        refuse(f"`{name}` of the device, its driver or a stream is not modelled")


def _properties(gpu: Profile) -> _Partial:
    return _Partial(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        multi_processor_count=gpu.multiprocessors,
        total_memory=gpu.memory,
        L2_cache_size=gpu.cache,
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=gpu.threads,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=gpu.shared_memory,
        shared_memory_per_multiprocessor=gpu.shared_memory + 1024,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def _driver_properties(gpu: Profile) -> dict[str, int]:
    return {
        "max_shared_mem": gpu.shared_memory,
        "max_num_regs": 65536,
        "multiprocessor_count": gpu.multiprocessors,
        "warpSize": 32,
        "sm_clock_rate": gpu.clocks[0],
        "mem_clock_rate": gpu.clocks[1],
        "mem_bus_width": gpu.bus_width,
    }


def target_of(gpu: Profile) -> GPUTarget:
    return GPUTarget("cuda", 10 * gpu.capability[0] + gpu.capability[1], 32)


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _query(answer: Callable[[Profile], Any]) -> Callable[..., Any]:
    """An answer that another GPU would give differently."""

    def answering(*args: Any, **kwargs: Any) -> Any:
        if (recording := ACTIVE.get()) is not None:
            recording.assumptions.add(current_gpu().assumption)
        else:
            for frame in users_frames():
                ASKED_AT_IMPORT.setdefault(package_of(frame.f_globals), set()).add(current_gpu())
        return answer(current_gpu())

    return answering


def check_imports(recording: Recording) -> None:
    """The packages whose code has run may hold what they were told of the device as they were imported."""
    for package in sorted(recording.packages & ASKED_AT_IMPORT.keys()):
        recording.assumptions.add(current_gpu().assumption)
        if ASKED_AT_IMPORT[package] != {current_gpu()}:
            reason = "the code asked about another device when it was imported; use a process for each device"
            recording.halt = Halt("unsupported", reason, None)


def _unmodelled(what: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: refuse(f"{what} is not modelled")


def check_device(device: Any) -> None:
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index > settings.gpu_index():
        refuse("a second GPU is not modelled")


class _Stream(_Partial):
    @property
    def cuda_stream(self) -> Any:
        return ask(settings.STREAM) if is_users_question(sys._getframe(1), "cuda_stream") else 0


_STREAM = _Stream(device=DEVICE, device_index=0, synchronize=_always(None))
_DRIVER = _Partial(
    get_current_target=_query(target_of),
    get_device_capability=_query(lambda gpu: gpu.capability),
    get_current_device=_always(0),
    get_current_stream=_always(0),
    get_active_torch_device=_always(DEVICE),
    get_device_interface=_always(torch.cuda),
    get_benchmarker=_always(_unmodelled("timing a kernel")),
    utils=_Partial(get_device_properties=_query(_driver_properties)),
)
_CUDA: dict[str, Any] = {
    "is_available": _always(True),
    "is_bf16_supported": _always(True),
    "is_current_stream_capturing": _always(False),
    "device_count": _always(1),
    "current_device": _always(0),
    "set_device": check_device,
    "synchronize": _always(None),
    "empty_cache": _always(None),
    "current_stream": _always(_STREAM),
    "default_stream": _always(_STREAM),
    "get_device_properties": _query(_properties),
    "get_device_capability": _query(lambda gpu: gpu.capability),
    "get_device_name": _query(lambda gpu: gpu.name),
}


_ACCELERATOR: dict[str, Any] = {
    **{name: _CUDA[name] for name in ("is_available", "device_count", "synchronize", "current_stream")},
    "current_accelerator": _always(torch.device("cuda")),
    "current_device_index": _always(0),
}
_DEVICE_CONTEXT: dict[str, Any] = {
    "__init__": lambda context, device: check_device(device),
    "__enter__": _always(None),
    "__exit__": _always(False),
}


def _answering(owner: Any, answers: Mapping[str, Any]) -> Iterator[Patch]:
    """A module that keeps one of these functions past its import gets the real device back afterwards."""

    def either(answer: Any, real: Any) -> Any:
        return wraps(real)(lambda *args, **kwargs: (answer if STANDING_IN.get() else real)(*args, **kwargs))

    return ((owner, name, either(answer, getattr(owner, name))) for name, answer in answers.items())


DEVICE_PATCHES: list[Patch] = [
    *_answering(torch.cuda, _CUDA),
    *_answering(torch.cuda.device, _DEVICE_CONTEXT),
    *_answering(torch.cuda._DeviceGuard, _DEVICE_CONTEXT),
    *_answering(torch.cuda.nvtx, dict.fromkeys(("range_push", "range_pop", "mark"), _always(0))),
    (driver, "_active", _DRIVER),
    (driver, "_default", _DRIVER),
]
with patched(DEVICE_PATCHES):
    ANSWERING_PATCHES: list[Patch] = [*settings.patches(), outside.ENVIRONMENT_PATCH]
# Only while a function runs: at import these would send libraries looking for the real CUDA.
CALL_PATCHES: list[Patch] = [
    *_answering(torch.accelerator, _ACCELERATOR),
    *_answering(torch.cuda, dict.fromkeys(("stream", "set_stream"), _unmodelled("another stream"))),
    *_answering(torch.cuda, {"_lazy_init": _unmodelled("this use of torch.cuda")}),
    (torch.cuda.Stream, "__new__", _unmodelled("another stream")),
    (torch.cuda.Event, "__new__", _unmodelled("a CUDA event")),
    (torch.cuda.CUDAGraph, "__new__", _unmodelled("a CUDA graph")),
    # Every function that seeds the GPU's generator, or sets its state, goes through this one.
    (torch.cuda.random, "_lazy_call", lambda *args, **kwargs: setattr(active_recording(), "reseeds", True)),
    *outside.CALL_PATCHES,
    (threading.Thread, "start", _unmodelled("another thread")),
]


@contextmanager
def stand_in_device(device: str = DEFAULT_DEVICE, *, recorded: bool = False) -> Iterator[None]:
    """`recorded` is for code that is run once, as it stands, and not traced."""
    patches = [*DEVICE_PATCHES, *ANSWERING_PATCHES, *settings.VERSION_PATCHES]
    with scoped(STANDING_IN, profile_of(device)), scoped(settings.RECORDED, recorded), patched(patches):
        yield
