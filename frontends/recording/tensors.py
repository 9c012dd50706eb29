"""CPU tensors that pass for CUDA ones, and which of them hold what only a kernel could have computed."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device
from torch.utils._python_dispatch import _disable_current_modes

from formalera.domains.core.primitives import Location
from formalera.frontends.pytorch.steps.dispatch import (
    WRITE_UNSEEN,
    DispatchMode,
    function_name,
    is_composite,
    kind_of,
    passed_to,
)
from formalera.frontends.pytorch.steps.operations import ALLOCATES, python_body
from formalera.frontends.recording.provenance import Provenance
from formalera.frontends.recording.storages import SHAPE_ALONE, Storages, covers_storage
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.base.recording import here, users_frames
from formalera.frontends.standins.base.source import file_of
from formalera.frontends.standins.environment.device import DEVICE
from formalera.frontends.standins.tensors.memory import key_of, tensors_in

_ANSWERS = {"device": DEVICE, "is_cuda": True, "is_cpu": False, "get_device": 0}
_COMPARES = frozenset({"equal", "allclose"})
_ASSERTS_EQUAL = re.compile(r"assert\s+torch\.(equal|allclose)\(")
_READS_UNDISPATCHED = frozenset({"tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__"})
_SHARES_MEMORY = WRITE_UNSEEN | {"numpy", "__array__", "__dlpack__"}
_FROM_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_OVERWRITES = frozenset({"zero_", "fill_", "copy_", "normal_", "uniform_", "random_"})
_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_ACROSS_DEVICES = frozenset({"_to_copy", "copy_", "_has_compatible_shallow_copy_type", "is_same_size", "set_"})
_HOST_INDICES = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})
NO_VALUE = "<a kernel's result, which needs a GPU>"


class Stop(NamedTuple):
    what: str
    location: Location


class NeedsGpu(BaseException):
    """Ends the code that is being recorded. It is not an Exception, so that the code does not catch it."""

    made: ClassVar[list[Stop] | None] = None  # The recorder's list, since a bare `except` catches it all the same.

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.location = here()
        self.stop = Stop(what, self.location)
        if self.made is not None:
            self.made.append(self.stop)


class TensorMarks:
    def __init__(self) -> None:
        self.on_device = Storages()
        self.valueless = Storages()  # Written by a kernel, or computed from what one wrote.
        self.blank = Storages()  # Allocated, and not yet filled as a whole.
        self.provenance: Provenance | None = None  # Only where comparisons are proved.
        self.on_comparison: Callable[[Any, Any, dict[str, Any]], None] = lambda actual, expected, options: None
        self.asks_for_gpu: bool | None = None  # Of the running call, if it names a device.
        self.passed: list[torch.Tensor] = []  # To the running call. torch's own temporaries have no mark.
        self._is_looking = False

    def strays(self, operands: Any) -> list[torch.Tensor]:
        """Those that are on the CPU while another is on the GPU."""
        tensors = [*tensors_in(operands)]
        on_host = [tensor for tensor in tensors if tensor not in self.on_device]
        return on_host if len(on_host) < len(tensors) else []

    def lacks_values(self, operands: Any) -> bool:
        return any(tensor in self.valueless for tensor in tensors_in(operands))

    def note_read(self, operands: Any) -> None:
        if self.provenance and not self._is_looking:
            with unwatched():
                self.provenance.read(tensors_in(operands))

    @contextmanager
    def looking(self) -> Iterator[None]:
        """For reads that steer nothing."""
        before, self._is_looking = self._is_looking, True
        try:
            yield
        finally:
            self._is_looking = before


class _Unread(float):
    """What `.item()` gives of a kernel's result, where it can only be printed."""

    def __format__(self, spec: str = "") -> str:
        return NO_VALUE

    __repr__ = __str__ = __format__


def _is_printed() -> bool:
    """Whether the call that the user's code is making is `print` or an argument of it, as it is or in an f-string."""
    frame = next(users_frames(), None)
    with suppress(LookupError, SyntaxError, ValueError):
        if frame and "print" not in frame.f_locals and "print" not in frame.f_globals:
            file = file_of(frame.f_code)
            node = file.running(frame)[0]  # An f-string has the place of each of its parts.
            outer = file.parents[node]
            while isinstance(outer, ast.FormattedValue | ast.JoinedStr | ast.BinOp):
                outer = file.parents[outer]
            return any(isinstance(n, ast.Call) and getattr(n.func, "id", None) == "print" for n in (node, outer))
    return False


class OnCpu(TorchFunctionMode):
    def __init__(self, marks: TensorMarks) -> None:
        self._marks = marks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs, marks = dict(kwargs or {}), self._marks
        name = function_name(func)
        if marks.provenance:
            marks.provenance.under_autocast = torch.is_autocast_enabled("cuda")
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if name in _ANSWERS and first is not None and first in marks.on_device:
            return _ANSWERS[name]
        if isinstance(func, OpOverload | OpOverloadPacket):
            on_device = any(tensor in marks.on_device for tensor in tensors_in((args, kwargs)))
            if on_device and (body := python_body(func, args, kwargs)):
                with self:
                    return body(*args, **kwargs)
        if func in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return self._backward(func, args, kwargs)
        if name in _COMPARES and _ASSERTS_EQUAL.match(here().text):
            return self._asserted(name, func, args, kwargs)
        if name in ("__repr__", "__format__") or (name == "item" and _is_printed()):
            if marks.lacks_values(first):
                if marks.provenance and name != "item" and not _is_printed():
                    raise NeedsGpu("a kernel's result is read as text")
                return _Unread("nan") if name == "item" else NO_VALUE
            with marks.looking():
                return func(*args, **kwargs)
        if first is not None and name in _READS_UNDISPATCHED:
            if marks.lacks_values(first):
                raise NeedsGpu(f"`{name}` reads a kernel's result")
            marks.note_read(first)
        if name in _FROM_LISTS and (listed := [*tensors_in([v for v in args if isinstance(v, list | tuple)])]):
            if marks.lacks_values(listed):
                raise NeedsGpu(f"`{name}` reads a kernel's result")
            marks.note_read(listed)
        if first is not None and name in _SHARES_MEMORY and marks.provenance:
            with unwatched():
                marks.provenance.lose(first, f"`{name}` lets a tensor be written unseen")
        if name == "pin_memory" and first is not None:
            return first
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        with patched([(marks, "passed", [*tensors_in((args, kwargs))])]):
            return self._placed(name, func, args, kwargs)

    def _asserted(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        named = {**dict(zip(("input", "other", "rtol", "atol"), args, strict=False)), **kwargs}
        rtol, atol = (named.get("rtol", 1e-5), named.get("atol", 1e-8)) if name == "allclose" else (0, 0)
        options = {"rtol": rtol, "atol": atol, "broadcasts": name == "allclose", "check_dtype": name == "allclose"}
        self._marks.on_comparison(*(sides := (named.get("input"), named.get("other"))), options)
        with self._marks.looking():
            return self._marks.lacks_values(sides) or func(*args, **kwargs)

    def _backward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch has left this mode to call it, yet a backward pass is host code like any other."""
        engine = torch.autograd.Variable._execution_engine

        class Engine:
            def __getattr__(_, name: str) -> Any:
                return getattr(engine, name)

            def run_backward(_, *args: Any, **kwargs: Any) -> Any:
                with self:
                    return engine.run_backward(*args, **kwargs)

        with patched([(torch.autograd.Variable, "_execution_engine", Engine())]):
            return func(*args, **kwargs)

    def _placed(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes the call on the CPU, and notes the device that it named."""
        on_device, named = self._marks.on_device, kwargs.get("device")
        if name in ("cuda", "cpu"):
            named, func, args = name, torch.Tensor.to, args[:1]
            kwargs = {key: value for key, value in kwargs.items() if key == "memory_format"}
        elif name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], torch.Tensor):
            named = DEVICE if args[1] in on_device else args[1].device
        elif name == "new_tensor" and named is None and args[0] in on_device:
            named = DEVICE
        elif name == "to" and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            named, args = args[1], (args[0], "cpu" if kind_of(args[1]) == "cuda" else args[1], *args[2:])
        elif named is None and _device.CURRENT_DEVICE is not None and func in _device._device_constructors():
            named = kwargs["device"] = _device.CURRENT_DEVICE
        if named is None or name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        is_gpu = kind_of(named) == "cuda"
        if kwargs.get("device") is not None and is_gpu:
            kwargs["device"] = "cpu"
        with patched([(self._marks, "asks_for_gpu", is_gpu)]):
            result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            if args and result is args[0] and (result in on_device) != is_gpu:
                result = result.clone()
            on_device.mark(result, is_gpu)
        return result


class MarkingMode(DispatchMode):
    """A result is on the device, or has no value, if that is so of an operand."""

    def __init__(self, marks: TensorMarks) -> None:
        super().__init__()
        self._marks = marks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _check_devices(self, name: str, operands: list[torch.Tensor]) -> None:
        """A CPU tensor may meet a GPU's as an index, or if it has no dimensions."""
        given = {key_of(tensor) for tensor in self._marks.passed if torch._C._has_storage(tensor)}
        for tensor in self._marks.strays(operands):
            is_index = name in _HOST_INDICES and tensor is not operands[0] and not tensor.is_floating_point()
            if tensor.dim() and not is_index and torch._C._has_storage(tensor) and key_of(tensor) in given:
                raise NeedsGpu(f"`{name}` has tensors on two devices, which torch refuses")

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        marks, name = self._marks, func.overloadpacket.__name__
        if is_composite(func):
            with self:  # Inference mode hands these over whole.
                return func.decompose(*args, **kwargs)
        operands = [*tensors_in((args, kwargs))]
        replaces = name in _OVERWRITES and covers_storage(args[0])
        read = [] if SHAPE_ALONE.fullmatch(name) else operands[replaces:]
        valueless = marks.lacks_values(read)
        shaping = [t for t in read[1:] if t.dtype in (torch.bool, torch.uint8)] if name == "index" else read
        if any(tag in func.tags for tag in _READS):
            if marks.lacks_values(shaping):
                raise NeedsGpu("this reads a kernel's result")
            marks.note_read(shaping)
        if marks.provenance and name not in _ACROSS_DEVICES:
            self._check_devices(name, operands)
        follows_gpu, provenance = any(operand in marks.on_device for operand in operands), marks.provenance
        on_gpu = follows_gpu if marks.asks_for_gpu is None else marks.asks_for_gpu
        try:
            result = provenance.operator(func, args, kwargs, on_gpu=on_gpu) if provenance else func(*args, **kwargs)
        except (RuntimeError, IndexError):
            if valueless:
                raise NeedsGpu(f"`{name}` fails without a kernel's result") from None
            raise
        parameters, given = func._schema.arguments, passed_to(func, args, kwargs)
        written = [*tensors_in([given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write])]
        for tensor in written:
            marks.valueless.mark(tensor, valueless or (tensor in marks.valueless and not replaces))
            if tensor in marks.blank and covers_storage(tensor):
                marks.blank.mark(tensor, False)
        for tensor in () if func.is_view or written else tensors_in(result):
            marks.on_device.mark(tensor, follows_gpu)
            marks.valueless.mark(tensor, valueless)
            marks.blank.mark(tensor, name in ALLOCATES)
        return result


@contextmanager
def unwatched() -> Iterator[None]:
    """Leaves every mode, ours and the user's."""
    modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    for _ in modes:
        torch._C._pop_torch_function_stack()
    try:
        with _disable_current_modes(), torch.inference_mode(False):
            yield
    finally:
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)
