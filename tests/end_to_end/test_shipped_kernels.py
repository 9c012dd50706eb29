"""A proof stops at Triton's front end. This takes the shipped kernels on to H100 machine code, which needs no GPU."""

import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, MockTensor, create_function_from_signature

from formalera import specs
from formalera.domains.terms.evaluate import evaluate
from formalera.frontends import DEVICES
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES
from formalera.targets.folders import marking_files
from formalera.targets.marks import marks_of

H100 = GPUTarget("cuda", 90, 32)


def built(kernel, args, keywords):
    backend, args = make_backend(H100), [MockTensor(a.dtype) if isinstance(a, torch.Tensor) else a for a in args]
    keywords = {"enable_fp_fusion": True, **keywords}
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **keywords)
    options, *specialisation = kernel._pack_args(backend, keywords, *bound)
    return triton.compile(ASTSource(kernel, *specialisation), H100, vars(options))


@pytest.mark.sweep(keep=lambda file: file.stem not in ("attention", "deltanet"))  # These take longest to compile.
@pytest.mark.parametrize("file", marking_files(Path(__file__).parents[2] / "kernels/qwen3_8"), ids=lambda f: f.stem)
def test_it_builds_and_fits_in_shared_memory(file):
    needs = []

    def run(kernel, *args, grid, warmup, **keywords):
        needs.append(built(kernel, args, keywords).metadata.shared)

    for function in runpy.run_path(str(file)).values():
        for signature in (specs.load(mark.spec).signature for mark in marks_of(function)[:3]):
            for size in 1, 16, 16384:
                point = dict.fromkeys(signature.sizes, size)
                shapes = [([evaluate(n, point) for n in t.sizes], TORCH_DTYPES[t.dtype]) for t in signature.tensors]
                with mock.patch.object(JITFunction, "run", run):
                    function(*(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes))
    assert needs and max(needs) <= DEVICES["h100"].shared_memory
