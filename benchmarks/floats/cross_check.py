"""Checks the oracle's parts: the twin against Triton's interpreter, and the reference's ball against torch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from floats.expressions import in_order
from floats.oracle import FORMATS
from floats.programs import TILE, Program
from floats.real import loaded, on_arrays
from floats.search import Search, twin_of

_MARGIN = 16  # Times the reference's bound.


def _by_numpy(function: np.ufunc) -> object:
    return lambda *args: tl.tensor(
        interpreter.TensorHandle(function(*(arg.handle.data for arg in args)), tl.float32), args[0].type
    )


_LIBDEVICE = SimpleNamespace(**{name: _by_numpy(getattr(np, name)) for name in ("tanh", "expm1", "log1p")})


@contextlib.contextmanager
def _interpreted(path: Path) -> Iterator[object]:
    with mock.patch.dict("os.environ", TRITON_INTERPRET="1"), contextlib.ExitStack() as stack:
        for module, name in (tl, "sigmoid"), (tl, "sum"), (tl, "max"), (tl, "cumsum"):
            function = interpreter.InterpretedFunction(getattr(module, name).fn)
            stack.enter_context(mock.patch.object(module, name, function))
        module = loaded(path)
        module.libdevice = _LIBDEVICE
        yield module


def _can_be_interpreted(program: Program) -> bool:
    """The interpreter has no fast functions or tf32, and does not round to bfloat16 as a GPU does."""
    nodes = in_order(program.kernel)
    is_special = any(at.op.startswith(("fast", "narrow")) or at.option in ("tf32", "bfloat16") for at in nodes)
    return not is_special and program.output != "bfloat16"


def disagreements(program: Program, path: Path, *, interpret: bool) -> dict[str, bool]:
    """For each check that was made on standard normal inputs, whether it failed."""
    search, module, found = Search(program, twin_of(program)), loaded(path), {}
    population = search.ordinary(2, TILE if program.layout == "tile" else 37)[1]
    with np.errstate(all="ignore"):
        (_, twin, exact, bound), inputs = search.judged(population), search.named(population)
        found["torch"] = bool(
            (abs(on_arrays(module.reference, program, "cpu")(inputs) - exact) > _MARGIN * bound).any()
        )
        if interpret and _can_be_interpreted(program):
            with _interpreted(path) as module:
                got = on_arrays(module.run, program, "cpu")(inputs)
            # A kernel that loses more than its reference may lose it differently in each.
            own = np.nan_to_num(abs(twin - exact), nan=np.inf).max() + FORMATS[program.output].error(abs(exact))
            found["interpreter"] = bool((abs(got - twin) > _MARGIN * (bound + own)).any())
    return found
