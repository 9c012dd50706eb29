"""Watches torch. One mode presents meta tensors as CUDA ones; the other records every write below it."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from formalera.domains.terms import Term
from formalera.engine.ir.operators import RECURRENT
from formalera.engine.ir.plan import Compute, Halt
from formalera.engine.ir.verdict import Code
from formalera.frontends.pytorch.steps import dispatch, formulas, legality, shapes, tables, whole
from formalera.frontends.pytorch.steps.counts import counted
from formalera.frontends.pytorch.steps.legality import Footprint
from formalera.frontends.standins.base.questions import is_users_question
from formalera.frontends.standins.base.recording import Recording, describing, here, refuse
from formalera.frontends.standins.environment import autograd
from formalera.frontends.standins.environment.device import check_device
from formalera.frontends.standins.environment.settings import gpu_index, is_callers_autocast
from formalera.frontends.standins.python import real_type
from formalera.frontends.standins.sizes.symbolic import holds, pinned
from formalera.frontends.standins.tensors import floats
from formalera.frontends.standins.tensors.floats import ReadFloat
from formalera.frontends.standins.tensors.memory import FOREIGN, DeviceMemory, key_of, tensors_in
from formalera.frontends.standins.tensors.placement import QUERIES, QUESTIONS
from formalera.frontends.standins.tensors.readings import UNREAD, Readings, declared_of

_META = torch.device("meta")
ON_CUDA: dict[str, Callable[[], Any]] = {
    "device": lambda: torch.device("cuda", gpu_index()),
    "get_device": gpu_index,
    "is_cuda": lambda: True,
    "is_meta": lambda: False,
}
READS_VALUES = frozenset(
    {"item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero", "_local_scalar_dense", "nonzero"}
    | {"__bool__", "__int__", "__float__", "__index__", "__array__", "__repr__", "__format__", "__contains__"}
)
ESCAPES = frozenset(
    {"untyped_storage", "storage", "_typed_storage", "__dlpack__", "__cuda_array_interface__", "const_data_ptr"}
    | {"__deepcopy__", "__reduce_ex__", "backward"}
)
_MOVES_STORAGE = frozenset({"resize_", "resize_as_", "set_", "_resize_output_"})
ALLOCATES = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
_ABOUT_THE_STAND_IN = re.compile(
    r"\bmeta\b|symbolic|SymInt|data-dependent|CUDA|not implemented|ZeroDivision|overflow", re.IGNORECASE
)
_TAKES_HOST_OPERANDS = frozenset({"_to_copy", "copy_", "index", "index_put", "index_put_"})
_BODY_KEYS = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "")


def _placed(device: Any) -> Any:
    """The device that stands for the one that host code names."""
    if device is None:
        return None
    if (kind := dispatch.kind_of(device)) == "cuda":
        check_device(device)
    elif kind != "cpu":
        refuse(f"the device `{device}` is not modelled")
    return _META if kind == "cuda" else device


def _at_example(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_meta:
        sizes, strides = [*map(pinned, value.shape)], [*map(pinned, value.stride())]
        with torch._C._DisableTorchDispatch():
            alias = torch.empty(0, dtype=value.dtype, device=_META)
            return alias.set_(value.untyped_storage(), pinned(value.storage_offset()), sizes, strides)
    return [*map(pinned, value)] if isinstance(value, torch.Size) else pinned(value)


def attributes_of(weight: torch.Tensor) -> dict[str, Any]:
    flags = {"_is_param": True, "_seems_trained": weight.requires_grad}
    return {**vars(weight), **(flags if isinstance(weight, torch.nn.Parameter) else {})}


def set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    """Host code gets a parameter's answers from `type` and `requires_grad`, though autograd records nothing."""
    vars(tensor).update(attributes)
    if attributes.get("_is_param"):
        tensor.__class__ = torch.nn.Parameter


def _flag_given(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool | None:
    """What the call makes `requires_grad` of its first argument, if it sets that."""
    if name == "requires_grad_" or (name == "__set__" and func.__self__.__name__ == "requires_grad"):
        return bool([*args[1:], *kwargs.values(), True][0])
    return False if name == "detach_" else None


class AsCuda(TorchFunctionMode):
    def __init__(self, recording: Recording, memory: DeviceMemory, readings: Readings | None) -> None:
        self._recording, self._memory, self._readings = recording, memory, readings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if not self._recording.in_host_code:
            return func(*args, **kwargs)
        name = dispatch.function_name(func)
        if isinstance(func, OpOverload | OpOverloadPacket) and (body := python_body(func, args, kwargs)):
            with self:
                return body(*args, **kwargs)
        is_asked = name in autograd.QUESTIONS and is_users_question(sys._getframe(1), name)
        with self._recording.running(host_code=False):
            if name in ("tensor", "as_tensor") and len(args) == 1 and type(args[0]) is ReadFloat:
                return floats.as_tensor(args[0], **on_stand_in("", func, args, kwargs)[2])
            if ReadFloat in types:
                args, kwargs = floats.as_operands(name, args, kwargs)
            if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
                if name in dispatch.WRITE_UNSEEN:
                    refuse(f"`{name}` works only on a tensor on the CPU", Code.RAISES)
                if name in ON_CUDA:
                    return ON_CUDA[name]()
                if name == "requires_grad" and any(hasattr(t, "_seems_trained") for t in (args[0], args[0]._base)):
                    own = vars(args[0]).get("_seems_trained")
                    return refuse("`requires_grad` of a view of a parameter is not modelled") if own is None else own
                flag = _flag_given(func, name, args, kwargs)
                if flag is not None and "_seems_trained" in vars(args[0]):
                    vars(args[0])["_seems_trained"] = flag
                    return None if name == "__set__" else args[0]
                if is_asked:
                    return autograd.answer(name, args[0], lambda: func(*args, **kwargs), self._recording)
                if name == "data_ptr":
                    return self._memory.address(args[0])
                if name == "item" and args[0].is_floating_point() and args[0].numel() == 1:
                    return ReadFloat(args[0].detach().reshape(()).clone())
                if name in READS_VALUES:
                    read = self._readings.answer(name, args, self._recording, self._memory) if self._readings else None
                    return refuse(f"{UNREAD} (`{name}`) is not modelled") if read is None else read
                if name in ESCAPES or (name == "type" and len(args) == 1 and not kwargs):
                    refuse(f"`{name}` of a tensor is not modelled")
                if not kwargs and (answer := shapes.shortcut(name, *args)) is not None:
                    return answer
            if (asked := name.partition(".")[0]) in QUESTIONS and (queries := QUERIES.get()):
                is_ours = any(t.is_meta and self._memory.owns(t) for t in islice(tensors_in((args, kwargs)), 1))
                if is_ours and (answer := queries.answer(asked, args, kwargs, self._memory)) is not None:
                    return answer
            if name in ("tensor", "as_tensor") and len(args) == 1 and _placed(kwargs.get("device")) == _META:

                def make(items: Sequence[int]) -> Any:
                    return self._call(name, *on_stand_in(name, func, (items,), dict(kwargs)))

                if (table := tables.table(args[0], kwargs, make, self._recording, self._memory)) is not None:
                    return table
            steps = len(self._recording.steps)
            func = partial(whole.undivided, name) if whole.is_recurrent(name, args) else func
            result = self._call(name, *on_stand_in(name, func, args, kwargs))
            # The caller's own autocast changes the reference too.
            is_own = torch.is_autocast_enabled("cuda") and not is_callers_autocast()
            if is_own and any(isinstance(step, Compute) and step.arithmetic for step in self._recording.steps[steps:]):
                refuse("torch arithmetic under autocast is not modelled")
            return result

    def _call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        steps = len(self._recording.steps)
        try:
            with torch._C._EnablePythonDispatcher():
                return func(*args, **kwargs)
        except Exception:
            # Either the call is wrong, or torch has no rule for it with symbolic sizes. Plain sizes tell which.
            del self._recording.steps[steps:]
        try:
            plain_args, plain_kwargs = tree_map(_at_example, (args, kwargs))
            result = func(*plain_args, **plain_kwargs)
        except Exception as error:
            is_ours = isinstance(error, NotImplementedError) or _ABOUT_THE_STAND_IN.search(str(error))
            if is_ours and not legality.is_rejection(error):
                said = str(error).partition("\n")[0][:120]
                if "register_meta function for torch.nonzero" in said:
                    refuse("a result whose size depends on the data, as in `x[mask]`, is not modelled")
                refuse(f"`{name}` is not modelled" + ("" if "aten::" in said else f" here ({said})"))
            if name != "view":  # Whose errors depend on the layout alone, and are often caught on purpose.
                reason = f"catching an error from `{name}` is not modelled: a GPU might not raise it"
                self._recording.doubt = Halt("unsupported", reason, here())
            raise
        if name.endswith("_") and not name.endswith("__") and len(self._recording.steps) == steps:
            refuse(f"`{name}` is not modelled with symbolic sizes")  # It changed an alias of its argument.
        return result


def on_stand_in(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The same call, with the stand-in wherever it names the GPU."""
    if "device" in kwargs:
        kwargs["device"] = _placed(kwargs["device"])
    if "dtype" in kwargs:
        kwargs["dtype"] = real_type(kwargs["dtype"])
    if name == "to" and len(args) > 1:
        first = _placed(args[1]) if isinstance(args[1], str | int | torch.device) else real_type(args[1])
        return func, (args[0], first, *args[2:]), kwargs
    if name == "cuda":
        check_device(args[1] if len(args) > 1 else None)
        return torch.Tensor.to, (args[0], _META), {k: v for k, v in kwargs.items() if k == "memory_format"}
    if name in ("tensor", "as_tensor") and kwargs.get("device") == _META and not isinstance(args[0], torch.Tensor):
        # torch would drop the data unseen.
        return lambda *a, **k: func(*tree_map(pinned, a), **k).to(_META), args, {**kwargs, "device": "cpu"}
    return func, args, kwargs


def python_body(func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """What a `torch.library` operator runs on a GPU. torch would run its shape rule in place of that."""
    packet = func.overloadpacket if isinstance(func, OpOverload) else func
    namespace, _, name = packet._qualified_op_name.partition("::")
    if namespace in ("aten", "prims"):
        return None
    if func is packet:
        if len(packet.overloads()) != 1:
            refuse(f"the overloaded operator {packet} is not modelled")
        func = getattr(packet, packet.overloads()[0])
    name = func.name().partition("::")[2]
    if not any(f"{namespace}/{name}/{key}" in torch.library._impls for key in _BODY_KEYS):
        return None
    on_gpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
        on_gpu = on_gpu | torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradCUDA)
    return lambda *a, **k: func.redispatch(on_gpu, *a, **k)


class Writes(dispatch.DispatchMode):
    def __init__(self, recording: Recording, memory: DeviceMemory) -> None:
        super().__init__()
        self._recording, self._memory = recording, memory
        self._on_host: dict[int, torch.UntypedStorage] = {}  # CPU tensors that this call made.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self._recording.running(host_code=False), torch._C.DisableTorchFunction():
            if dispatch.is_composite(func) and not whole.is_recurrent(func.overloadpacket.__name__, args):
                with self:  # Inference mode hands these over whole.
                    return func.decompose(*args, **kwargs)
            name, operands = func.overloadpacket.__name__, [*tensors_in((args, kwargs))]
            for tensor in operands:
                if not tensor.is_meta and name != "lift_fresh" and key_of(tensor) not in self._on_host:
                    refuse(FOREIGN)
            if name == "bincount" and operands[0].is_meta:
                with self:
                    return counted(*args, **kwargs, fits=partial(self._lies_below, operands[0]))
            if kwargs.get("device") == _META or any(tensor.is_meta for tensor in operands):
                if name not in _TAKES_HOST_OPERANDS and any(t.dim() and not t.is_meta for t in operands):
                    refuse(f"{func} on tensors of two devices is not modelled")
                result = self._on_device(func, name, args, kwargs)
                autograd.derive(name, operands, result, self._recording)
                if queries := QUERIES.get():
                    queries.derive(func, operands, result, self._memory)
                return result
            if torch.Tag.nondeterministic_seeded in func.tags:
                refuse("random numbers on the host are not modelled")
            result = func(*tree_map(pinned, args), **tree_map(pinned, kwargs))
            if name not in ALLOCATES:  # Whatever those hold is no constant.
                self._on_host.update((key_of(t), t.untyped_storage()) for t in tensors_in(result))
            return result

    def _lies_below(self, tensor: torch.Tensor, end: Term) -> bool:
        declared = declared_of(tensor, self._recording, self._memory)
        return declared is not None and holds((declared.least >= 0) & (declared.greatest < end))

    def _on_device(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in READS_VALUES or name in _MOVES_STORAGE or func.namespace not in ("aten", "prims"):
            refuse(f"{func} is not modelled")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            result = shapes.run(func, args, kwargs)
            if not all(map(self._memory.owns, tensors_in(result))):
                refuse(FOREIGN)
            return result
        if name == "_to_copy" and kwargs.get("device") not in (None, _META):
            refuse("a copy from the device to the host is not modelled")
        given = dispatch.passed_to(func, args, kwargs)
        written = dispatch.written_by(func, given)
        before = [self._memory.view(tensor) for tensor in written]
        if name not in ALLOCATES and name not in RECURRENT:
            legality.check_call(func, dispatch.arguments_of(func, args, kwargs))
        for target in before if legality.minds_overlap(func) else ():
            views = (self._memory.view(tensor) for tensor in tensors_in(given) if tensor.is_meta)
            sources = [Footprint(v.offset, v.sizes, v.strides) for v in views if v.buffer == target.buffer]
            legality.check_overlap(Footprint(target.offset, target.sizes, target.strides), sources)
        result = whole.recurrent_results(func, *args) if name in RECURRENT else shapes.run(func, args, kwargs)
        if before != [self._memory.view(tensor) for tensor in written]:
            refuse(f"{func} resizes its output, which is not modelled")
        results = [*tensors_in(result)]
        if not all(tensor.is_meta for tensor in results):
            refuse("a copy from the device to the host is not modelled")
        fresh = [tensor for tensor in results if not self._memory.owns(tensor)]
        for tensor in fresh:
            if not self._memory.owns(tensor):
                self._memory.allocate(tensor)
        if name not in ALLOCATES:
            with describing(func):
                steps = formulas.steps(func, given, result, [*written, *fresh], self._memory, here())
            for step in steps:
                self._recording.add(step)
        return result
