"""Has TorchInductor write its CUDA code for a program, with symbolic sizes and no GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest import mock

import sympy
import torch
from catalogue import SIZES, Program
from torch._dynamo.source import ConstantSource
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from formalera.frontends.standins.environment.device import stand_in_device

_H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, max_threads_per_block=1024, warp_size=32)
_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i8": "int8", "i32": "int32", "i64": "int64"}
# The joint-graph passes build their patterns from real CUDA tensors.
_SETTINGS = {"compile_threads": 1, "use_joint_graph_passes": False, "fx_graph_cache": False}


class _Generated(BaseException):
    """Carries the source out, before Inductor tries to build it."""


def _stop_at_source(graph: GraphLowering) -> NoReturn:
    raise _Generated(graph.codegen()[0].value)


@contextmanager
def without_a_gpu() -> Iterator[None]:
    replacements = {
        "torch.cuda.get_rng_state": lambda *args: torch.zeros(1),
        "torch.cuda.set_rng_state": lambda *args: None,
        "torch._subclasses.fake_tensor.init_gpu_context": lambda device: None,
        "torch.utils._triton.triton_hash_with_backend": lambda: "none",
        "torch._inductor.runtime.hints.DeviceProperties.create": lambda device: _H100,
        "torch._inductor.graph.GraphLowering.compile_to_module": _stop_at_source,
    }
    with ExitStack() as stack:
        for context in (stand_in_device("h100"), config.patch(_SETTINGS), torch.no_grad()):
            stack.enter_context(context)
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        yield


def _inputs(program: Program, mode: FakeTensorMode) -> tuple[list[torch.Tensor], dict[sympy.Symbol, str]]:
    shapes, sizes, names, tensors = mode.shape_env, dict[str, Any](), {}, []
    for arg in program.args:
        dtype, dimensions = re.search(r"=(\w+)\[(.*?)\]", arg).groups()
        for name in dimensions.split(","):
            if name in SIZES and name not in sizes:
                hint, source = SIZES[name][0], ConstantSource(name)
                symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
                sizes[name], names[symbol] = shapes.create_symintnode(symbol, hint=hint, source=source), name
        shape = [sizes[name] if name in SIZES else int(name) for name in dimensions.split(",")]
        with mode:
            tensors.append(torch.empty(shape, dtype=getattr(torch, _DTYPES.get(dtype, dtype))))
    return tensors, names


def _conditions(shapes: ShapeEnv, names: Mapping[sympy.Symbol, str]) -> Iterator[str]:
    """Our bounds, and the guards under which Inductor claims that its code is right."""
    for symbol, name in names.items():
        span = shapes.var_to_range[symbol]
        yield f"{span.lower} <= {name} <= {min(span.upper, SIZES[name][1])}"
    renamed = {symbol: sympy.Symbol(name, integer=True) for symbol, name in names.items()}
    ranges = {symbol: ValueRanges(shapes.var_to_range[symbol].lower, SIZES[name][1]) for symbol, name in names.items()}
    for guard in shapes.guards:
        if bound_sympy(guard.expr, ranges).lower is not sympy.true:  # Most follow from the bounds.
            yield PythonPrinter().doprint(guard.expr.xreplace(renamed))


def generate(program: Program) -> tuple[str, list[str]]:
    """Inductor's module, and the conditions on the sizes. Call it inside `without_a_gpu`."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    inputs, names = _inputs(program, mode)

    def flat(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = program.function(*tensors)
        return result if isinstance(result, tuple) else (result,)

    # Python's indexing of a CUDA tensor needs a build with CUDA, so the program is traced on the CPU and then moved.
    graph = make_fx(flat, tracing_mode="symbolic")(*inputs)
    for node in graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cuda", 0))
    graph.recompile()
    with mode:
        inputs = [torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda") for tensor in inputs]
    try:
        with torch._guards.tracing(torch._guards.TracingContext(mode)):
            compile_fx(graph, inputs)
    except _Generated as generated:
        return generated.args[0], list(dict.fromkeys(_conditions(mode.shape_env, names)))
    raise RuntimeError("Inductor generated no code")
