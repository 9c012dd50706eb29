"""Triton's stages as far as PTX. They run a kernel's Python and may crash, so this is for a process of its own."""

from __future__ import annotations

import builtins
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import make_backend
from triton.runtime.jit import MockTensor
from triton.tools.tensor_descriptor import TensorDescriptor

from formalera.engine.ir.compiler import Address, Build, BuildRequest
from formalera.frontends.backend import ttgir
from formalera.frontends.backend.kernels import Kernels
from formalera.frontends.launches import compiling
from formalera.frontends.standins.base.recording import one_line
from formalera.frontends.standins.environment import interpreted
from formalera.frontends.standins.environment.device import stand_in_device
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES

_TENSOR_COLUMNS, _THREADS = 512, 1024


@dataclass(frozen=True, slots=True)
class Compiled:
    build: Build
    ptx: str = ""  # If it is still to be assembled.
    threads: int = 0
    failure: str | None = None  # Why nothing can be said.


class _MockPointer(MockTensor):  # type: ignore[misc]
    def __init__(self, address: Address) -> None:
        super().__init__(TORCH_DTYPES[address.dtype])
        self._number = 0 if address.aligned else 8

    def data_ptr(self) -> int:
        return self._number


def _data(value: Any) -> Any:
    match value:
        case Address():
            return _MockPointer(value)
        case (_, base, block, padding):
            descriptor = TensorDescriptor.__new__(TensorDescriptor)  # Only its type is compiled in.
            vars(descriptor).update(base=_MockPointer(base), block_shape=list(block), padding=padding)
            vars(descriptor).update(shape=list(block), strides=[1] * len(block))
            return descriptor
    return value


@cache
def ptx_version(capability: int) -> int:
    """Asking starts ptxas, which a sandbox cannot do."""
    options = make_backend(GPUTarget("cuda", capability, 32)).parse_options({"enable_fp_fusion": True})
    return int(get_ptx_version_from_options(options, capability))


def _allocate(module: Any, capability: int) -> None:
    """The first passes of the next stage. The rest of it takes ten times as long, and allocates nothing more."""
    manager = ir.pass_manager(module.context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, ptx_version(capability))
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate")


def _shortage(module: Any, threads: int, request: BuildRequest) -> str | None:
    needs = {
        "bytes of shared memory": (module.get_int_attr("ttg.shared"), request.target.shared_memory),
        "columns of tensor memory": (module.get_int_attr("ttg.tensor_memory_size") or 0, _TENSOR_COLUMNS),
        "threads": (threads, _THREADS),
    }
    lacks = (f"it needs {n} {what}, and a program can have {most}" for what, (n, most) in needs.items() if n > most)
    return next(lacks, None)


def compiled(request: BuildRequest, python: Collection[str] = vars(builtins)) -> Compiled:
    """`python` names the builtins that a kernel sees."""
    capability, kernels = request.target.capability, Kernels(request.kernels, _data, python)
    with stand_in_device(request.target.name), interpreted.as_compiled():
        try:
            options = {**request.options, "ptx_version": ptx_version(capability)}
            unit = compiling.specialised(kernels.function(request.kernel), kernels.value(request.arguments), options)
            module = unit.module()
        except Exception as error:  # The tracer has run the front end on the real function, so this may be our slip.
            return Compiled(Build(), failure=one_line(f"{type(error).__name__}: {error}"))
    stages: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    unit.backend.add_stages(stages, unit.options, unit.source.language)
    try:
        module = stages["ttgir"](stages["ttir"](module, metadata), metadata)
        build, ptx = Build(code=tuple(ttgir.instructions(str(module), kernels.lines))), ""
        if request.assemble:
            ptx = stages["ptx"](stages["llir"](module, metadata), metadata)
        else:
            _allocate(module, capability)
    except RuntimeError as error:
        return Compiled(Build(f"Triton's back end refuses it: {one_line(f'{type(error).__name__}: {error}')}"))
    threads = 32 * (module.get_int_attr("ttg.total-num-warps") or unit.options.num_warps)
    if shortage := _shortage(module, threads, request):
        return Compiled(Build(shortage, skipped=True))
    scratch, shared = bool(metadata.get("global_scratch_size")), module.get_int_attr("ttg.shared")
    return Compiled(replace(build, needs_allocator=scratch, shared_memory=shared), ptx, threads)
