"""Intercepts the launches of running code, and keeps each distinct one."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import torch
import triton.language as tl
import triton.testing
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

from formalera.frontends.recording.comparisons import pairs_in
from formalera.frontends.recording.snapshots import Recorded, Snapshot, undecided, written
from formalera.frontends.recording.tensors import MarkingMode, NeedsGpu, OnCpu, Stop, TensorMarks, unwatched
from formalera.frontends.standins.base.patching import Patch, patched
from formalera.frontends.standins.base.profiles import DEFAULT_DEVICE, current_gpu
from formalera.frontends.standins.base.recording import ACTIVE, here, package_of, users_frames
from formalera.frontends.standins.environment.device import ASKED_AT_IMPORT, stand_in_device
from formalera.frontends.standins.tensors.memory import DTYPES, key_of, tensors_in

_SPOILT = 37.0
_PLAIN = (bool, int, float, str, type(None), tl.dtype, torch.dtype)


class _KernelNeedingGpu:
    """What a launch returns."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise NeedsGpu("this uses a compiled kernel (its registers, its code, a direct launch)")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __getitem__ = _refuse


class _GeneratorType(type(torch.Generator)):  # type: ignore[misc]
    def __call__(cls, device: Any = None) -> torch.Generator:
        return torch._C.Generator()

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_GeneratorType):
    """Whichever device it is asked for, it makes a generator on the CPU."""


def _summary(value: Any, storages: dict[int, int], depth: int = 4) -> Hashable:
    """Equal only for values that make the same launch. What it cannot see into equals nothing."""

    def each(values: Any) -> Hashable:
        return tuple(_summary(item, storages, depth - 1) for item in values) if depth else object()

    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, torch.Tensor):
        storage = storages.setdefault(key_of(value), len(storages))
        return storage, value.dtype, value.shape, value.stride(), value.storage_offset()
    if type(value) in (tuple, list, torch.Size):
        return type(value).__name__, each(value)
    if isinstance(value, FunctionType):  # A grid, a heuristic or a hook.
        named = (value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__)
        nested = any(hasattr(constant, "co_names") for constant in value.__code__.co_consts)
        held = [*(value.__defaults__ or ()), *(cell.cell_contents for cell in value.__closure__ or ()), *named]
        return object() if nested or value.__kwdefaults__ else (value.__code__, each(held))
    is_library = isinstance(value, ModuleType) and value.__name__ in ("math", "torch", "triton")
    return value if is_library or value is triton.cdiv else object()


def _settings(kernel: Any) -> Iterator[Any]:
    """What decides a launch besides its arguments. A function among these may read anything."""
    if isinstance(kernel, Heuristics):
        yield from kernel.values.values()
    elif isinstance(kernel, Autotuner):
        yield from (kernel.early_config_prune, kernel.perf_model)
        yield from ((config.pre_hook, *config.all_kwargs().values()) for config in kernel.configs)
    yield from getattr(kernel, "pre_run_hooks", ())
    yield from _settings(kernel.fn) if isinstance(getattr(kernel, "fn", None), KernelInterface) else ()


def _spoil(tensor: torch.Tensor, is_blank: bool) -> None:
    """So that a comparison which holds all the same is seen not to depend on the kernel. Indices stay valid."""
    if (tensor.is_floating_point() or is_blank) and tensor.dtype in DTYPES and tensor.untyped_storage().resizable():
        whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())  # Autograd does not see this one.
        whole.fill_(_SPOILT if tensor.is_floating_point() else 0)


class Recorder:
    def __init__(self, device: str = DEFAULT_DEVICE) -> None:
        self._device, self.marks = device, TensorMarks()
        self.stops: list[Stop] = []  # Wherever the code needed a GPU, even if it caught that and went on.
        self._distinct: dict[str, Recorded] = {}
        self._seen: dict[Hashable, tuple[Any, frozenset[str]]] = {}  # Holds the kernel, whose id is in the key.

    @property
    def launches(self) -> list[Recorded]:
        """In the order first made, each with a name of its own."""
        named: dict[str, Recorded] = {}
        for entry in self._distinct.values():
            name, copies = entry.name, 1
            while name in named:
                copies += 1
                name = f"{entry.name} #{copies}"
            named[name] = replace(entry, name=name)
        return list(named.values())

    @contextmanager
    def installed(self) -> Iterator[None]:
        default = torch.utils._device.CURRENT_DEVICE
        device = stand_in_device(self._device, recorded=True)
        with device, patched(self._patches()), MarkingMode(self.marks), OnCpu(self.marks):
            try:
                yield
            finally:
                if default is None and torch.utils._device.CURRENT_DEVICE is not None:
                    torch.set_default_device(None)

    def _patches(self) -> Iterator[Patch]:
        def intercepted(real: Callable[..., Any]) -> Callable[..., Any]:
            return lambda kernel, /, *args, **kwargs: (
                real(kernel, *args, **kwargs) if ACTIVE.get() else self._launch(kernel, args, kwargs)
            )

        def assert_close(actual: Any, expected: Any, **options: Any) -> None:
            __tracebackhide__ = True
            self.marks.on_comparison(actual, expected, options)
            parts = pairs_in(actual, expected) if self.marks.lacks_values((actual, expected)) else [(actual, expected)]
            for pair in (pair for pair in parts if not self.marks.lacks_values(pair)):
                with self.marks.looking():
                    compare(*pair, **options)

        def save(obj: Any, *args: Any, **options: Any) -> None:
            if self.marks.provenance and self.marks.lacks_values(obj):
                raise NeedsGpu("`torch.save` reads a kernel's result")
            real_save(obj, *args, **options)

        def seed_gpu(seed: int) -> None:
            if self.marks.provenance and not ACTIVE.get():
                self.marks.provenance.gpu_generator.manual_seed(int(seed))

        def do_bench(function: Callable[[], Any], *args: Any, quantiles: Any = None, **options: Any) -> Any:
            function()
            return [math.nan] * len(quantiles) if quantiles and len(quantiles) > 1 else math.nan

        def needs_gpu(*args: Any, **kwargs: Any) -> NoReturn:
            raise NeedsGpu("this use of torch.cuda needs the device itself")

        # A subclass's own `run` is reached only through the brackets.
        run = intercepted(lambda kernel, /, *args, **kwargs: kernel.run(*args, **kwargs))
        real_save = torch.save
        compare, on_gpu = torch.testing.assert_close, (torch.cuda.Stream, torch.cuda.Event, torch.cuda.CUDAGraph)
        yield KernelInterface, "__getitem__", lambda k, grid: lambda *a, **kw: run(k, *a, grid=grid, warmup=False, **kw)
        yield from ((kind, "run", intercepted(kind.run)) for kind in (JITFunction, Autotuner, Heuristics))
        yield NeedsGpu, "made", self.stops
        yield torch, "save", save
        yield torch, "Generator", _Generator
        yield torch, "compile", lambda model=None, **options: (lambda model: model) if model is None else model
        yield torch.testing, "assert_close", assert_close
        yield from ((triton.testing, name, do_bench) for name in ("do_bench", "do_bench_cudagraph"))
        yield from ((torch.cuda, name, seed_gpu) for name in ("manual_seed", "manual_seed_all"))
        yield torch.cuda, "_lazy_init", needs_gpu
        yield from ((kind, "__new__", needs_gpu) for kind in on_gpu)

    def _launch(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _KernelNeedingGpu:
        if kwargs.get("warmup"):
            return _KernelNeedingGpu()
        with unwatched():
            snapshot = Snapshot(kernel, args, kwargs, here())
            changed = self._record(snapshot, kernel, args, kwargs)
            # `triton.reinterpret` and the like wrap a tensor in an object that is not modelled.
            wrapped = [getattr(v, "base", None) for v in (*args, *kwargs.values()) if not [*tensors_in(v)]]
            targets = [*(snapshot.tensors[name] for name in changed), *tensors_in(wrapped)]
            if self.marks.provenance:
                self.marks.provenance.launch(kernel, args, kwargs, targets)
                for tensor in targets if (stray := snapshot.on_host(self.marks)) else ():
                    self.marks.provenance.lose(tensor, f"{stray} is a CPU tensor, which Triton refuses on a GPU")
                for tensor in targets:
                    _spoil(tensor, tensor in self.marks.blank)
            for tensor in targets:
                self.marks.valueless.mark(tensor)
        return _KernelNeedingGpu()

    def _record(self, snapshot: Snapshot, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> frozenset[str]:
        """Returns the names of the tensors that the launch may write."""
        if reason := snapshot.refusal():
            self._keep(undecided(snapshot.name, reason, here()))
            return frozenset(snapshot.tensors)
        inputs = snapshot.inputs(self.marks)
        on_host = snapshot.on_host(self.marks)
        settings = tuple(_summary(setting, {}) for setting in _settings(kernel))
        key = id(kernel), here(), inputs, on_host, settings, tuple(kwargs), _summary((*args, *kwargs.values()), {})
        if key not in self._seen:
            asked = any(package_of(frame.f_globals) in ASKED_AT_IMPORT for frame in users_frames())
            entry = snapshot.recorded(inputs, self._device, [current_gpu().assumption] if asked else [])
            reason = f"{on_host} is a CPU tensor, which Triton refuses on a GPU unless it is pinned"
            self._keep(entry.in_doubt(reason, here()) if on_host else entry)
            self._seen[key] = kernel, written(entry, sum(len(described.steps) for described in inputs))
        return self._seen[key][1]

    def _keep(self, entry: Recorded) -> None:
        # By its text, in which 1 differs from 1.0 and from True.
        self._distinct.setdefault(repr(entry), entry)
