"""The set "further": 20 calls that were chosen and written with no run of Formalera. Here are Triton's and Unsloth's.

Each library's files with a `@triton.jit` kernel and a top-level function or class that launches it were sorted by path,
less those of the set "main", and shuffled by `random.Random(0)`. They were taken in that order: 7 of vLLM's 32, 6 of
SGLang's 82, 3 of Unsloth's 3, 3 of mamba's 12 and 1 of the 9 tutorials. A call is of its file's first public function
that reaches a launch, or else of the launcher, and has the backward pass if that function has one.

Five files were skipped because they cannot run on an H100: 3 need Triton's CPU backend, 1 an AMD GPU, and 1 AMD or
Blackwell. None was skipped for want of a reference. `vllm_chunk_o` and `sgl_solve_tril` need a Triton before 3.9.
"""

import torch
import torch.nn.functional as F
from calls import Call
from packaging.version import Version
from sources import Library

_STANDINS = {
    "unsloth.device_type": {"DEVICE_TYPE": "cuda", "DEVICE_COUNT": 1, "is_hip": lambda: False},
    "unsloth_zoo.utils": {"Version": Version},
}
_take = Library("unsloth", _STANDINS).take
_fp8 = _take("unsloth.kernels.fp8", "weight_dequant_block")
_layer_norm = _take("unsloth.kernels.layernorm", "Fast_Layernorm")
_geglu = _take("unsloth.kernels.geglu", "geglu_exact_forward_kernel")
_dependent = Library("triton/python/tutorials").take("11-programmatic-dependent-launch", "add")


def dequantize(x, scales):
    return _fp8.weight_dequant_block(x, scales)


def dequantize_reference(x, scales):
    scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: x.shape[0], : x.shape[1]]
    return (x.float() * scales).to(torch.bfloat16)


def layer_norm(x, w, b):
    return _layer_norm.Fast_Layernorm.apply(x, w, b, 1e-5)


def layer_norm_reference(x, w, b):
    """The weight and the bias are frozen."""
    return F.layer_norm(x, w.shape, w.detach(), b.detach(), 1e-5)


def geglu(gate, up):
    return _geglu.geglu_exact_forward_kernel(gate, up)


def geglu_reference(gate, up):
    return F.gelu(gate) * up


def add(x, y):
    return _dependent.add(x, y)


def add_reference(x, y):
    return x + y


_SMALL = {"B": 2, "S": 5, "D": 300, "M": 200, "N": 1500}
_DEQUANTIZE = dequantize, dequantize_reference, "x=f8e4m3[M,N]; scales=f32[cdiv(M,128),cdiv(N,128)] in 0..1"
_NORM = layer_norm, layer_norm_reference, "x=bf16[B,S,D]; w=bf16[D]; b=bf16[D]", "B <= 16; S <= 8192; D <= 8192"
_GEGLU = geglu, geglu_reference, "gate=bf16[B,S,D]; up=bf16[B,S,D]", "B <= 64; S <= 32768; D <= 32768"

CALLS = (
    Call("uns_dequant", *_DEQUANTIZE, "M <= 32768; N <= 32768", _SMALL, set="further"),
    Call("uns_layer_norm", *_NORM, _SMALL, "grad_output", backward=True, set="further"),
    Call("uns_geglu", *_GEGLU, _SMALL, set="further"),
    Call("tut_dependent_add", add, add_reference, "x=f32[N]; y=f32[N]", "N <= 2**30", _SMALL, set="further"),
)
