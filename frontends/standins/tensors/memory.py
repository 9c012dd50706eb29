"""Device memory. Its tensors are torch's meta tensors, and each storage is a buffer of the Plan."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NoReturn

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from formalera.domains.core import dtypes
from formalera.domains.terms import ONE, ZERO, Term, any_of, equal, substitute
from formalera.domains.terms.polynomials import add_up, multiply_out
from formalera.engine.ir.placement import ALIGNMENT
from formalera.engine.ir.plan import HOST_TABLE, Argument, View
from formalera.engine.ir.signature import Buffer, Scalar
from formalera.frontends.standins.base.questions import Sealed
from formalera.frontends.standins.base.recording import Recording, here, refuse
from formalera.frontends.standins.sizes import layouts
from formalera.frontends.standins.sizes.symbolic import holds, number_for, term_of

DTYPES = {
    torch.bool: dtypes.BOOL,
    **{getattr(torch, f"int{bits}"): dtypes.DTYPES[f"i{bits}"] for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): dtypes.DTYPES[f"u{bits}"] for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): dtypes.DTYPES[f"f{bits}"] for bits in (16, 32, 64)},
    torch.bfloat16: dtypes.BF16,
    torch.float8_e4m3fn: dtypes.F8E4M3,
    torch.float8_e5m2: dtypes.F8E5M2,
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
FOREIGN = "a tensor that is neither an argument nor allocated in this call is not modelled"
_ASSIGNED = re.compile(r"([A-Za-z_]\w*)\s*=[^=]")
_SERIALS = count()


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, TensorDescriptor):
        yield from tensors_in(value.base)
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def key_of(tensor: torch.Tensor) -> int:
    """Identifies its storage, for as long as that lives."""
    return int(tensor.untyped_storage()._cdata)


def layout_of(tensor: torch.Tensor) -> tuple[list[Term], list[Term]]:
    """Its sizes and its strides."""
    return [*map(term_of, tensor.shape)], [*map(term_of, tensor.stride())]


def strided(sizes: Sequence[Term], strides: Sequence[Term], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided([*map(number_for, sizes)], [*map(number_for, strides)], dtype=dtype, device="meta")


def stand_in(tensor: Buffer, sizes: Mapping[Term, Term]) -> torch.Tensor:
    """For an input. `sizes` says what stands for each size."""
    shape, strides, offset = tensor.placement(sizes)
    if offset is ZERO:
        return strided(shape, strides, TORCH_DTYPES[tensor.dtype])
    reach = add_up((size - 1) * stride for size, stride in zip(shape, strides, strict=True) if size is not ZERO)
    storage = strided([offset + reach + 1], [ONE], TORCH_DTYPES[tensor.dtype])
    return storage.as_strided([*map(number_for, shape)], [*map(number_for, strides)], number_for(offset)).detach()


def scalar_for(scalar: Scalar, sizes: Mapping[Term, Term]) -> Any:
    return scalar.passed(lambda term: number_for(substitute(term, sizes)), TORCH_DTYPES.__getitem__)


@dataclass(frozen=True)
class Storage:
    buffer: Buffer
    owner: torch.UntypedStorage  # Keeps its identity from being reused.
    serial: int
    start: Term = ZERO  # Where in the storage the buffer begins.


class DeviceMemory:
    def __init__(self, recording: Recording, inputs: Sequence[Storage]) -> None:
        self._recording = recording
        self._inputs = len(inputs)
        self.stem = "temporary"  # Of the names of buffers that no line of the user's assigns.
        self._storages = {storage.owner._cdata: storage for storage in inputs}
        self._tables: dict[int, tuple[DataPointer, ...]] = {}  # Of pointers, by their storages.
        self._names, self._numbers = {storage.buffer.name for storage in inputs}, dict[str, Iterator[int]]()

    @property
    def allocated(self) -> tuple[Buffer, ...]:
        return tuple(storage.buffer for storage in self._storages.values())[self._inputs :]

    def owns(self, tensor: torch.Tensor) -> bool:
        return key_of(tensor) in self._storages

    def allocate(self, tensor: torch.Tensor) -> None:
        if tensor.dtype not in DTYPES:
            refuse(f"{tensor.dtype} is not modelled")
        sizes, strides = layout_of(tensor)
        order = layouts.memory_order(sizes, strides)
        if order is not None:
            extents = tuple(sizes[d] for d in order)
        elif holds(layouts.contiguous(sizes, strides)):
            extents = tuple(sizes)
        else:
            extents = (add_up((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) + 1,)
        storage = storage_of(tensor, Buffer(self._new_name(), DTYPES[tensor.dtype], extents))
        self._storages[storage.owner._cdata] = storage

    def _new_name(self) -> str:
        """Reports read best with the name of the variable that the line assigns."""
        assigned = _ASSIGNED.match(here().text)
        stem = assigned[1] if assigned else self.stem
        names = (stem if n == 1 else f"{stem}_{n}" for n in self._numbers.setdefault(stem, count(1)))
        self._names.add(name := next(name for name in names if name not in self._names))
        return name

    def _storage(self, tensor: torch.Tensor) -> Storage:
        storage = self._storages.get(key_of(tensor))
        if storage is None:
            refuse(FOREIGN)
        if DTYPES.get(tensor.dtype) != storage.buffer.dtype or tensor.is_neg():
            refuse(f"a view that reinterprets {storage.buffer.dtype} memory as {tensor.dtype} is not modelled")
        return storage

    def buffer(self, tensor: torch.Tensor) -> Buffer:
        return self._storage(tensor).buffer

    def view(self, tensor: torch.Tensor) -> View:
        if key_of(tensor) in self._tables:
            refuse("a table of pointers is modelled only as an argument of a kernel")
        return self._view(tensor)

    def fill_table(self, tensor: torch.Tensor, pointers: Sequence[DataPointer]) -> None:
        if any(pointer._recording is not self._recording for pointer in pointers):
            refuse(FOREIGN)
        self._tables[key_of(tensor)] = tuple(pointers)

    def argument(self, tensor: torch.Tensor) -> Argument:
        """As a kernel gets it."""
        if (pointers := self._tables.get(key_of(tensor))) is None:
            return self._view(tensor)
        # An address keeps no tensor alive. The one use that is then left of its storage is this object's.
        if any(torch._C._storage_Use_Count(pointer._storage.owner._cdata) < 2 for pointer in pointers):
            refuse("a table of pointers points to a tensor that has been freed, which is not modelled")
        self._recording.assumptions.add(f"inputs are aligned to {ALIGNMENT} bytes")
        return HOST_TABLE, self._view(tensor), tuple(pointer._view for pointer in pointers)

    def _view(self, tensor: torch.Tensor) -> View:
        storage = self._storage(tensor)
        sizes, strides = map(tuple, layout_of(tensor))
        return View(storage.buffer.name, term_of(tensor.storage_offset()) - storage.start, sizes, strides)

    def is_whole(self, view: View) -> bool:
        """Whether the view has every element of its buffer."""
        buffer = next(s.buffer for s in self._storages.values() if s.buffer.name == view.buffer)
        if (view.offset, view.sizes, view.strides) == (ZERO, buffer.sizes, buffer.strides):
            return True
        full = equal(multiply_out(view.sizes), multiply_out(buffer.extents))
        return holds(equal(view.offset, 0) & full & layouts.dense(view.sizes, view.strides))

    def address(self, tensor: torch.Tensor) -> DataPointer | int:
        if holds(any_of(equal(term_of(size), 0) for size in tensor.shape)):
            return 0
        offset = number_for((view := self.view(tensor)).offset * tensor.element_size())
        return DataPointer(self._recording, self._storage(tensor), view, offset)


def storage_of(tensor: torch.Tensor, buffer: Buffer) -> Storage:
    return Storage(buffer, tensor.untyped_storage(), next(_SERIALS), term_of(tensor.storage_offset()))


class DataPointer(Sealed):
    """What `data_ptr()` returns. It compares, hashes and shows its alignment, but is never a number."""

    def __init__(self, recording: Recording, storage: Storage, view: View, offset: Any) -> None:
        self._recording, self._serial, self._offset = recording, storage.serial, offset
        self._storage, self._view = storage, View(view.buffer, view.offset, (), ())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DataPointer):
            return self._serial == other._serial and bool(self._offset == other._offset)
        return False if other is None or other == 0 else self._as_number()

    def __hash__(self) -> int:
        return self._serial

    def __mod__(self, divisor: int) -> Any:
        if ALIGNMENT % divisor:
            self._as_number()
        self._recording.assumptions.add(f"inputs are aligned to {ALIGNMENT} bytes")
        return self._offset % divisor

    def __and__(self, mask: int) -> Any:
        return self % (mask + 1) if mask >= 0 else self._as_number()

    def _as_number(self, *others: Any) -> NoReturn:
        refuse("the numeric value of data_ptr() is not modelled")

    __index__ = __int__ = __repr__ = __add__ = __radd__ = __sub__ = __lt__ = __le__ = __gt__ = __ge__ = _as_number
