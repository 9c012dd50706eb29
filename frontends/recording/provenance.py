"""Where each tensor's values come from: a graph of the operators and launches that have run, from the random draws on.

torch makes new Python objects for one tensor at will. So a tensor is known by its storage and its place there, and a
storage by the last step that wrote it.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from types import CellType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from triton.tools.tensor_descriptor import TensorDescriptor

from formalera.domains.core.primitives import Location
from formalera.frontends.pytorch.steps.dispatch import arguments_of, written_by
from formalera.frontends.pytorch.steps.operations import ALLOCATES
from formalera.frontends.recording.draws import ValueSource, drawn, given
from formalera.frontends.recording.storages import SHAPE_ALONE, Storages, covers_storage
from formalera.frontends.standins.base.recording import here
from formalera.frontends.standins.tensors.memory import tensors_in

_NUMBERS = count()


class Geometry(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        return Geometry(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def dense(self) -> Geometry:
        strides = (math.prod(self.sizes[dim + 1 :]) for dim in range(len(self.sizes)))
        return self._replace(strides=tuple(strides), offset=0)


@dataclass(eq=False, slots=True, repr=False)
class Deed:
    """A call, a ValueSource, an allocation (None), or why what happened cannot be repeated (text)."""

    action: Callable[..., Any] | ValueSource | str | None
    args: Any = ()  # With a Made for each tensor.
    kwargs: Any = None
    after: tuple[Deed, ...] = ()
    fresh: tuple[Geometry, ...] = ()  # Of its results, if they own their memory.
    is_launch: bool = False
    location: Location = field(default_factory=here)
    number: int = field(default_factory=lambda: next(_NUMBERS))
    is_read: bool = False  # Whether the host has read a value that depends on it.
    has_kernel: bool = field(init=False)

    def __post_init__(self) -> None:
        self.has_kernel = self.is_launch or any(deed.has_kernel for deed in self.after)


@dataclass(frozen=True, slots=True)
class Made:
    """One of a deed's results."""

    deed: Deed
    position: int = 0


class Moment(NamedTuple):
    """A tensor, as some deed left it."""

    made: Made
    writer: Deed


@dataclass(slots=True)
class _Contents:
    writer: Deed
    views: dict[Geometry, Made]


def leading_to(deeds: Iterable[Deed], is_known: Callable[[Deed], object] = lambda deed: False) -> list[Deed]:
    """These and all that they depend on, in the order in which they ran."""
    found, pending = set[Deed](), [*deeds]
    while pending:
        if (deed := pending.pop()) not in found and not is_known(deed):
            found.add(deed)
            pending += deed.after
    return sorted(found, key=lambda deed: deed.number)


def mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """With `function` applied to each part that is of this kind."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, TensorDescriptor):
        descriptor = copy.copy(value)
        descriptor.base = mapped(value.base, kind, function)
        return descriptor
    if type(value) is dict:
        return {key: mapped(part, kind, function) for key, part in value.items()}
    return type(value)(mapped(part, kind, function) for part in value) if type(value) in (tuple, list) else value


def _frozen(function: FunctionType) -> FunctionType:
    """A grid as it is now, whatever becomes of the variables that it reads."""

    def cell(old: CellType) -> CellType:
        with suppress(ValueError):  # It is empty.
            return CellType(copy.copy(value) if type(value := old.cell_contents) in (list, dict) else value)
        return old

    cells = tuple(map(cell, function.__closure__ or ()))
    frozen = FunctionType(function.__code__, dict(function.__globals__), None, function.__defaults__, cells)
    frozen.__kwdefaults__ = function.__kwdefaults__
    return frozen


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its elements are what its storage holds."""
    is_odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj()
    return torch._C._has_storage(tensor) and not is_odd and not is_traceable_wrapper_subclass(tensor)


def _state(named: Mapping[str, Any]) -> int:
    return hash((named.get("generator") or torch.default_generator).get_state().numpy().tobytes())


def _exchange(a: torch.Generator, b: torch.Generator) -> None:
    first, second = a.get_state(), b.get_state()
    a.set_state(second)
    b.set_state(first)


class Provenance:
    def __init__(self, valueless: Storages) -> None:
        self._valueless = valueless
        self.under_autocast = False  # The GPU's, which leaves the run's CPU tensors as they are.
        self._contents: WeakKeyDictionary[torch.UntypedStorage, _Contents] = WeakKeyDictionary()
        self._draws: dict[object, ValueSource] = {}  # After the same seed, the same call draws the same values.
        self.gpu_generator = torch._C.Generator()  # The GPU has its own, which the CPU's draws do not move.

    def moment(self, tensor: torch.Tensor) -> Moment:
        if not _is_plain(tensor):
            return Moment(Made(lost := Deed("this kind of tensor is not modelled")), lost)
        geometry, storage = Geometry.of(tensor), tensor.untyped_storage()
        if contents := self._contents.get(storage):
            made = contents.views.get(geometry) or Made(Deed("how a tensor was made is not known"))
            return Moment(made, contents.writer)
        origin = "how a kernel's result was made is not known" if tensor in self._valueless else given(tensor)
        deed = Deed(origin, fresh=(geometry._replace(offset=0),))
        if covers_storage(tensor) and storage.resizable():  # Otherwise numpy may write it unseen.
            self._contents[storage] = _Contents(deed, {geometry: Made(deed)})
        return Moment(Made(deed), deed)

    def lose(self, tensor: torch.Tensor, why: str) -> None:
        """From now on its values are not known, whatever is written to it."""
        if torch._C._has_storage(tensor):
            old = self._contents.get(tensor.untyped_storage())
            lost = Deed(why, is_launch=bool(old and old.writer.has_kernel))
            self._contents[tensor.untyped_storage()] = _Contents(lost, {})

    def read(self, tensors: Iterable[torch.Tensor]) -> None:
        """What the code does next may depend on these very values."""
        known = (self._contents.get(t.untyped_storage()) for t in tensors if torch._C._has_storage(t))
        writers, location = [contents.writer for contents in known if contents], here()
        for deed in leading_to(writers, lambda deed: deed.is_read):
            deed.is_read = True
            if isinstance(deed.action, ValueSource):
                deed.action.read_at = location

    def end_test(self) -> None:
        """A launch may hold tensors, through its grid, so the graph would keep them alive."""
        self._draws.clear()
        for contents in [*self._contents.values()]:
            if contents.writer.has_kernel:
                contents.writer, contents.views = Deed("a kernel's result comes from an earlier test"), {}

    def _deed(self, action: Any, args: Any, kwargs: Any, *, reads: bool = True, is_launch: bool = False) -> Deed:
        after = list[Deed]()

        def operand(tensor: torch.Tensor) -> Made:
            made, writer = self.moment(tensor)
            after.extend([made.deed, writer] if reads else [made.deed])
            return made

        args, kwargs = mapped((tuple(args), kwargs), torch.Tensor, operand)
        return Deed(action, args, kwargs, tuple(after), is_launch=is_launch)

    def _write(self, tensors: Iterable[torch.Tensor], deed: Deed) -> None:
        for tensor in tensors:
            if torch._C._has_storage(tensor) and (contents := self._contents.get(tensor.untyped_storage())):
                contents.writer = deed
            else:
                self.lose(tensor, "memory that torch does not own is written")

    def launch(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[torch.Tensor]) -> None:
        kwargs = {**kwargs, "grid": mapped(kwargs.get("grid"), FunctionType, _frozen)}

        def run(*args: Any, **kwargs: Any) -> None:
            kernel.run(*args, **kwargs)

        deed = self._deed(run, args, kwargs, is_launch=True)
        deed.after += tuple(self.moment(tensor).writer for tensor in written)
        self._write(written, deed)

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any], *, on_gpu: bool) -> Any:
        """Calls it."""
        if not (on_gpu and torch.Tag.nondeterministic_seeded in func.tags):
            return self._operator(func, args, kwargs, on_gpu)
        _exchange(self.gpu_generator, torch.default_generator)
        try:
            return self._operator(func, args, kwargs, on_gpu)
        finally:
            _exchange(self.gpu_generator, torch.default_generator)

    def _operator(self, func: Any, args: Any, kwargs: dict[str, Any], on_gpu: bool) -> Any:
        name, named = func.overloadpacket.__name__, arguments_of(func, args, kwargs)
        written, reshapes = written_by(func, named), torch.Tag.inplace_view in func.tags
        twin = getattr(torch.ops.aten, name.removesuffix("_"), None) if reshapes else None
        twin = getattr(twin, func._overloadname, None)
        if func.namespace != "aten" or (reshapes and not (twin and twin.is_view)):
            deed = self._deed(f"`{name}` is not followed", args, kwargs)
        elif self.under_autocast and not func.is_view and name not in ALLOCATES:
            deed = self._deed("torch arithmetic under autocast is not modelled", args, kwargs)
        elif name in ALLOCATES:
            deed = Deed(None)
        elif SHAPE_ALONE.fullmatch(name) and _is_plain(args[0]):
            like = Deed(None, fresh=(Geometry.of(args[0]).dense,))
            deed = self._deed(func, args[1:], kwargs)
            deed.args, deed.after = (Made(like), *deed.args), (like, *deed.after)
        else:
            deed = self._deed(twin or func, args, kwargs, reads=not (func.is_view or reshapes))
        operands = {t.untyped_storage() for t in tensors_in((args, kwargs)) if torch._C._has_storage(t)}
        state = _state(named) if torch.Tag.nondeterministic_seeded in func.tags else 0
        result = func(*args, **kwargs)
        results = [*tensors_in(result)]
        if results and _is_plain(results[0]) and (origin := drawn(name, named, results[0].dtype)):
            geometry = Geometry.of(results[0])
            numbers = [value for value in named.values() if isinstance(value, int | float)]
            origin.state = state, on_gpu
            origin = self._draws.setdefault((origin.state, name, geometry, *numbers), origin)
            source = Deed(origin, fresh=(geometry.dense if written else geometry,))
            copied = (self.moment(results[0]).made, Made(source))
            deed = Deed(torch.ops.aten.copy_.default, copied, {}, (*deed.after, source)) if written else source
        elif state and state != _state(named):
            deed.action = f"the random numbers of `{name}` are not modelled"
        self._write(() if twin and twin.is_view else written, deed)
        self._note(deed, results, operands)
        return result

    def _note(self, deed: Deed, results: Sequence[torch.Tensor], operands: set[torch.UntypedStorage]) -> None:
        if not all(map(_is_plain, results)):
            for tensor in results:
                self.lose(tensor, "this kind of tensor is not modelled")
            return
        for position, tensor in enumerate(results):
            if (storage := tensor.untyped_storage()) not in operands:
                self._contents[storage], deed.fresh = _Contents(deed, {}), tuple(map(Geometry.of, results))
            if contents := self._contents.get(storage):
                contents.views.setdefault(Geometry.of(tensor), Made(deed, position))
