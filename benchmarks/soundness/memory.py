"""The oracle's memory. Each access is checked before it is made."""

from typing import Any

import numpy as np
import torch

NOBODY, SEVERAL = -1, -2
_SPACING = 48  # Buffers lie 2^48 bytes apart, so a stray address cannot land in another.


class Wrong(BaseException):
    """The kernel has shown a fault. No `except Exception` in a wrapper may swallow that."""


class GaveUp(BaseException):
    """This run can show nothing."""


def rounded(values: Any, dtype: torch.dtype) -> Any:
    return torch.from_numpy(np.array(values)).to(dtype).to(torch.float64).numpy() if dtype.is_floating_point else values


def _differ(a: Any, b: Any) -> Any:
    return ~np.isclose(a, b, rtol=1e-9, atol=0, equal_nan=True)


class Extent:
    """A tensor's storage with no contents, at sizes that are too large to hold. Only bounds are checked."""

    def __init__(self, tensor: torch.Tensor, number: int) -> None:
        self.storage, self.dtype = tensor.untyped_storage(), tensor.dtype
        self.base, self.length = number << _SPACING, self.storage.nbytes() // tensor.itemsize
        self.width = self.pitch = 1  # The gap between the rows of a strided input belongs to someone else.
        self.filling = 1  # What every load gives.

    def locate(self, verb: str, addresses: Any) -> Any:
        index = (addresses - self.base) // self.dtype.itemsize
        if (stray := (index < 0) | (index >= self.length) | (index % self.pitch >= self.width)).any():
            raise Wrong(f"out of bounds: {verb} element {index[stray][0]} of {self.length}")
        return index

    def fence(self, *, launch: bool) -> None:
        pass

    def load(self, index: Any, program: int, lanes: Any) -> Any:
        return np.full(index.shape, self.filling)

    def store(self, index: Any, values: Any, program: int, lanes: Any) -> None:
        pass

    def update(self, index: Any, values: Any, program: int, combine: np.ufunc) -> Any:
        return self.load(index, program, None)

    def flush(self) -> None:
        pass


class Buffer(Extent):
    """Floats are kept unrounded beside the tensor, for as long as the host leaves them alone."""

    def __init__(self, tensor: torch.Tensor, number: int) -> None:
        super().__init__(tensor, number)
        self.flat = tensor.detach().as_strided((self.length,), (1,), 0)
        self.values = self._held()
        self.stored = np.zeros(self.length, bool)  # Whether the value is a kernel's.

    def _held(self) -> Any:
        return (self.flat.double() if self.dtype.is_floating_point else self.flat).numpy().copy()

    def refresh(self) -> None:
        held = self._held()
        changed = rounded(self.values, self.dtype) != held
        self.values[changed], self.stored[changed] = held[changed], False

    def flush(self) -> None:
        self.flat.copy_(torch.from_numpy(self.values))

    def fence(self, *, launch: bool) -> None:
        if launch:
            self.refresh()
            self.reader, self.writer, self.updater = np.full((3, self.length), NOBODY, np.int32)
            self.lane = np.full(self.length, NOBODY)  # That stored each element, since the last barrier.
        else:
            self.lane.fill(NOBODY)

    def load(self, index: Any, program: int, lanes: Any) -> Any:
        self._refuse("reads", index, program, self.writer, self.updater)
        if ((self.lane[index] != NOBODY) & (self.lane[index] != lanes)).any():
            raise Wrong("race: a lane reads what another stored, with no barrier between")
        self._mark(self.reader, index, program)
        return self.values[index]

    def store(self, index: Any, values: Any, program: int, lanes: Any) -> None:
        self._refuse("writes", index[_differ(self.values[index], values)], program, self.reader, self.writer)
        self._refuse("writes", index, program, self.updater)
        self.values[index], self.stored[index], self.lane[index] = values, True, lanes
        if _differ(self.values[index], values).any():
            raise Wrong("race: two lanes write different values to one element")
        self._mark(self.writer, index, program)

    def update(self, index: Any, values: Any, program: int, combine: np.ufunc) -> Any:
        self._refuse("updates", index, program, self.reader, self.writer)
        old = self.values[index]
        combine.at(self.values, index, values)
        self.stored[index] = True
        self._mark(self.updater, index, program)
        return old

    @staticmethod
    def _refuse(verb: str, index: Any, program: int, *records: Any) -> None:
        if any(((record[index] != NOBODY) & (record[index] != program)).any() for record in records):
            raise Wrong(f"race: a program {verb} an element that another uses")

    @staticmethod
    def _mark(record: Any, index: Any, program: int) -> None:
        record[index] = np.where((record[index] == NOBODY) | (record[index] == program), program, SEVERAL)


class Memory:
    def __init__(self) -> None:
        self.buffers: list[Any] = []

    def of(self, tensor: torch.Tensor) -> Any:
        for buffer in self.buffers:
            if buffer.storage is tensor.untyped_storage():
                if buffer.dtype != tensor.dtype:
                    raise GaveUp("one storage has two dtypes")
                return buffer
        self.buffers.append((Extent if tensor.is_meta else Buffer)(tensor, len(self.buffers) + 1))
        return self.buffers[-1]

    def address(self, tensor: torch.Tensor) -> int:
        return int(self.of(tensor).base + tensor.storage_offset() * tensor.itemsize)

    def locate(self, verb: str, addresses: Any) -> tuple[Any, Any]:
        """The buffer that the first address is nearest to, and the elements."""
        number = (int(addresses[0]) + (1 << _SPACING - 1)) >> _SPACING
        if not 1 <= number <= len(self.buffers):
            raise Wrong(f"out of bounds: {verb} far from every tensor")
        return self.buffers[number - 1], self.buffers[number - 1].locate(verb, addresses)

    def unrounded(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The elements in float64, and which of them a kernel stored."""
        buffer = self.of(tensor)
        buffer.refresh()
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        values, stored = (torch.from_numpy(flat).as_strided(*view) for flat in (buffer.values, buffer.stored))
        return values.double(), stored
