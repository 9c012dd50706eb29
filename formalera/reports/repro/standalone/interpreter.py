"""Runs Triton's interpreter with a check on each access."""

import functools
import math
import os
import sys
import traceback
from typing import Any

import numpy as np
import torch

from formalera.reports.repro.standalone.case import CANNOT_TELL, CASE, SHOWN, finish, tensors_in

WHOLE_GRID = 1024  # The interpreter is slow: of a larger grid, a checked run takes only the witness's programs.
GRID_LIMITS = (2**31 - 1, 65535, 65535)


def mend_interpreter() -> None:
    """It has no libdevice, and in Triton 3.6 a loop bound fails with a recent numpy."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def patch(tensor: Any, *rest: Any, original: Any = interpreter._patch_lang_tensor) -> None:
        original(tensor, *rest)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch
    libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    for name in ("rsqrt", "sqrt", "exp", "exp2", "log", "log2", "erf", "sin", "cos", "floor", "ceil"):
        setattr(libdevice, name, lambda x, name=name: getattr(tl, name)(x))


class AccessChecker:
    """Checks each access of Triton's interpreter before it is made."""

    def __init__(self, inputs: list[torch.Tensor]) -> None:
        from triton.runtime import interpreter

        self.builder = interpreter.interpreter_builder
        self.inputs = {t.untyped_storage().data_ptr(): t for t in inputs}
        self.memory: list[tuple[int, int, int, int]] = []  # Start, length, and the bytes of a row and between rows.
        self.touched: dict[int, list[tuple[Any, str, Any]]] = {}  # By address: the program, the verb and the value.
        self.stored: dict[int, tuple[Any, ...]] = {}  # By address: the program and lane, since the last barrier.
        self.loaded: dict[int, set[Any]] = {}  # Likewise, each that has read it.
        self.elsewhere = ""  # The first stray access on another line than the finding's.
        launch, executor = interpreter.GridExecutor._init_args_hst, interpreter.GridExecutor
        executor._init_args_hst = lambda *given: self.launching(launch(*given), *given)
        self.wrap("create_masked_load", self.load)
        self.wrap("create_masked_store", self.store)
        self.wrap("create_atomic_rmw", self.atomic)
        self.wrap("create_barrier", self.barrier)

    def wrap(self, name: str, checked: Any) -> None:
        setattr(self.builder, name, functools.partial(checked, getattr(self.builder, name)))

    def launching(self, copies: Any, executor: Any, *originals: Any) -> Any:
        self.memory, self.touched, self.stored, self.loaded = [], {}, {}, {}
        for original, copy in zip(tensors_in(originals), tensors_in(copies), strict=True):
            storage, given = copy.untyped_storage(), self.inputs.get(original.untyped_storage().data_ptr())
            start, width, pitch = 0 if given is None else int(given.storage_offset()) * given.itemsize, 1, 1
            if given is not None and given.dim() > 1 and given.stride(-1) == 1 and not given.is_contiguous():
                width, pitch = (n * given.itemsize for n in (given.shape[-1], given.stride(-2)))
            self.memory.append((storage.data_ptr() + start, storage.nbytes() - start, width, pitch))
        kernel = executor.fn

        @functools.wraps(kernel)
        def program(**arguments: Any) -> None:
            grid = self.builder.grid_dim
            if any(n > limit for n, limit in zip(grid, GRID_LIMITS, strict=True)) or math.prod(grid) > GRID_LIMITS[0]:
                finish(SHOWN if CASE["check"] == "grid" else CANNOT_TELL, f"the grid {grid} is past a GPU's limit")
            if CASE["check"] == "undefined" or math.prod(grid) <= WHOLE_GRID or self.program in CASE["programs"]:
                kernel(**arguments)

        # The interpreter reads the kernel's signature and globals before it sets the first program.
        def first(*index: int) -> None:
            executor.fn = program
            del self.builder.set_grid_idx
            self.builder.set_grid_idx(*index)

        self.builder.set_grid_idx = first
        return copies

    @property
    def program(self) -> tuple[int, ...]:
        return tuple(self.builder.grid_idx)

    def barrier(self, do: Any) -> None:
        self.stored, self.loaded = {}, {}

    def load(self, do: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        mask = self.check("reads", pointers, mask)
        loaded = do(pointers, mask, other, *rest)
        if other is None and CASE["check"] == "undefined" and pointers.get_element_ty().is_floating():
            # The interpreter gives 0 where a GPU gives anything. All ones is a NaN in every format.
            off = ~np.broadcast_to(mask.data, loaded.data.shape).astype(bool)
            loaded.data.view(f"i{loaded.data.itemsize}")[off] = -1
        return loaded

    def store(self, do: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        return do(pointers, value, self.check("writes", pointers, mask, value), *rest)

    def atomic(self, do: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        return do(operation, pointers, value, self.check("updates", pointers, mask), *rest)

    def check(self, verb: str, pointers: Any, mask: Any, value: Any = None) -> Any:
        """The mask, without the lanes that stray on the way to the finding's line."""
        active = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data.astype(np.int64)
        inside = np.zeros_like(active)
        for start, length, width, pitch in self.memory:
            inside |= (addresses >= start) & (addresses < start + length) & ((addresses - start) % pitch < width)
        if (stray := active & ~inside).any():
            lane = np.argwhere(stray)[0].tolist()
            text = f"{line()}: program {self.program} {verb} outside every tensor, first in lane {lane}"
            if CASE["check"] != "access" or line().endswith(f":{CASE['line']}"):
                finish(SHOWN if CASE["check"] == "access" else CANNOT_TELL, text)
            self.elsewhere = self.elsewhere or text
            return type(mask)(active & inside, mask.dtype)
        if CASE["check"] == "race":
            values = np.broadcast_to(0 if value is None else value.data, active.shape)[active]
            self.race(verb, addresses[active].tolist(), values.tolist())
            self.unfenced(verb, addresses[active].tolist(), np.argwhere(active).tolist(), values.tolist(), active.shape)
        return mask

    def unfenced(self, verb: str, addresses: list[int], lanes: list[Any], values: list[Any], shape: Any) -> None:
        """A store and another lane's access, with no barrier between. The interpreter runs them in order."""
        for address, lane, value in zip(addresses, lanes, values, strict=True):
            program, place, old = self.stored.get(address, (None, None, None))
            if program == self.program and place != (shape, lane) and (verb != "writes" or differ(old, value)):
                text = f"a lane of program {program} {verb} an element that another stored, with no barrier between"
                finish(SHOWN, f"{line()}: {text}")
            if verb == "reads":
                self.loaded.setdefault(address, set()).add((self.program, shape, tuple(lane)))
            others = self.loaded.get(address, set()) - {(self.program, shape, tuple(lane))} if verb == "writes" else ()
            if any(reader == self.program for reader, *_ in others) and line().endswith(f":{CASE['line']}"):
                text = f"a lane of program {self.program} writes an element that another read, with no barrier between"
                finish(SHOWN, f"{line()}: {text}")
            if verb == "writes":
                self.stored[address] = self.program, (shape, lane), value

    def race(self, verb: str, addresses: list[int], values: list[Any]) -> None:
        together: dict[int, Any] = {}
        for address, value in zip(addresses, values, strict=True):
            if verb == "writes" and differ(together.setdefault(address, value), value):
                finish(SHOWN, f"{line()}: two lanes of program {self.program} write different values to one element")
            earlier = self.touched.setdefault(address, [])
            for program, did, old in earlier:
                if program != self.program and (did != verb or differ(old, value)):
                    finish(SHOWN, f"{line()}: program {self.program} {verb} an element that program {program} {did}")
            if sum(did == verb for _, did, _ in earlier) < 2 and (self.program, verb, value) not in earlier:
                earlier.append((self.program, verb, value))


def differ(a: Any, b: Any) -> bool:
    return bool(a != b) and not (math.isnan(a) and math.isnan(b))


def line() -> str:
    """Of the kernel that is running."""
    ours = (__file__, os.path.dirname(sys.modules["triton"].__file__ or "") + os.sep)
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(ours))
    return f"{frame.filename}:{frame.lineno}"
