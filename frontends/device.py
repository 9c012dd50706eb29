"""A stand-in H100, which answers for torch.cuda and Triton's driver whether or not there is a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import wraps
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from formalera.frontends.patching import Patch, patched
from formalera.frontends.recording import ACTIVE, package_of, refuse, users_frames

DEVICE = torch.device("cuda", 0)
TARGET = GPUTarget("cuda", 90, 32)
ASSUMPTION = "device queries answer as an H100 (compute capability 9.0, 132 SMs)"
ASKED_AT_IMPORT: set[str] = set()  # Packages whose globals may hold an answer.
_STANDING_IN = ContextVar("standing_in", default=False)


class _Partial(SimpleNamespace):
    """An object of which only some attributes are modelled."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or ACTIVE.get() is None:
            raise AttributeError(f"the stand-in device has no `{name}`")
        refuse(f"`{name}` of the device, its driver or a stream is not modelled")


_PROPERTIES = _Partial(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=85_017_493_504,
    L2_cache_size=50 << 20,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    is_integrated=0,
    is_multi_gpu_board=0,
)
_DRIVER_PROPERTIES = {
    "max_shared_mem": 232448,
    "max_num_regs": 65536,
    "multiprocessor_count": 132,
    "warpSize": 32,
    "sm_clock_rate": 1_980_000,
    "mem_clock_rate": 2_619_000,
    "mem_bus_width": 5120,
}


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _query(answer: Any) -> Callable[..., Any]:
    """An answer that another GPU would give differently."""

    def ask(*args: Any, **kwargs: Any) -> Any:
        if (recording := ACTIVE.get()) is not None:
            recording.assumptions.add(ASSUMPTION)
        else:
            ASKED_AT_IMPORT.update(package_of(frame.f_globals) for frame in users_frames())
        return answer

    return ask


def _unmodelled(what: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: refuse(f"{what} is not modelled")


def check_device(device: Any) -> None:
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index > 0:
        refuse("a second GPU is not modelled")


class _DeviceContext(AbstractContextManager[None]):
    def __init__(self, device: Any) -> None:
        check_device(device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


_STREAM = _Partial(cuda_stream=0, device=DEVICE, device_index=0, synchronize=_always(None))
_DRIVER = _Partial(
    get_current_target=_query(TARGET),
    get_device_capability=_query((9, 0)),
    get_current_device=_always(0),
    get_current_stream=_always(0),
    get_active_torch_device=_always(DEVICE),
    get_device_interface=_always(torch.cuda),
    get_benchmarker=_always(_unmodelled("timing a kernel")),
    utils=_Partial(get_device_properties=_query(_DRIVER_PROPERTIES)),
)
_CUDA: dict[str, Any] = {
    "is_available": _always(True),
    "is_bf16_supported": _always(True),
    "is_current_stream_capturing": _always(False),
    "device_count": _always(1),
    "current_device": _always(0),
    "set_device": check_device,
    "device": _DeviceContext,
    "device_of": lambda tensor: _DeviceContext(None),
    "synchronize": _always(None),
    "empty_cache": _always(None),
    "current_stream": _always(_STREAM),
    "default_stream": _always(_STREAM),
    "get_device_properties": _query(_PROPERTIES),
    "get_device_capability": _query((9, 0)),
    "get_device_name": _query(_PROPERTIES.name),
}


def _while_standing_in(answer: Any, real: Any) -> Any:
    """A module that keeps one of these past its import gets the real device back afterwards."""

    @wraps(real, updated=())
    def either(*args: Any, **kwargs: Any) -> Any:
        return (answer if _STANDING_IN.get() else real)(*args, **kwargs)

    return answer if isinstance(answer, type) else either


DEVICE_PATCHES: list[Patch] = [
    *((torch.cuda, name, _while_standing_in(answer, getattr(torch.cuda, name))) for name, answer in _CUDA.items()),
    (driver, "_active", _DRIVER),
    (driver, "_default", _DRIVER),
]
# These stay as they are during an import, where annotations name them.
CALL_PATCHES: list[Patch] = [
    *((torch.cuda, name, _unmodelled("another stream")) for name in ("Stream", "stream", "set_stream")),
    *((torch.cuda, name, _unmodelled("a CUDA graph")) for name in ("CUDAGraph", "graph")),
    *((torch.cuda, name, _unmodelled(f"torch.cuda.{name}")) for name in ("Event", "mem_get_info", "_lazy_init")),
]


@contextmanager
def stand_in_device() -> Iterator[None]:
    token = _STANDING_IN.set(True)
    try:
        with patched(DEVICE_PATCHES):
            yield
    finally:
        _STANDING_IN.reset(token)
