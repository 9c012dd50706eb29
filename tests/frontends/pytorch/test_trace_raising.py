"""Torch calls that pass on meta tensors, and raise on a GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from formalera import frontends
from formalera.domains.core.dtypes import F8E4M3, F8E5M2
from formalera.domains.terms import reals
from formalera.engine.ir.errors import Unsupported
from formalera.engine.refute.replay.arithmetic import held_in, rounding
from formalera.targets.shapes import parse_signature

SIGNATURE = parse_signature(["h=f16[4,4]", "f=f32[4,4]", "i=i32[4,4]"], [])
RAISING = [
    "h @ f",
    "F.linear(h, f)",
    "F.linear(h, h, f[0])",
    "torch.addmm(f, h, h)",
    "F.conv1d(h[None], f[:, :, None])",
    "F.conv_transpose1d(h[None], f[:, :, None])",
    "F.layer_norm(f, (4,), h[0], h[0])",
    "F.layer_norm(h, (4,), f[0], f[0])",
    "F.group_norm(h, 2, f[0], f[0])",
    "torch.softmax(i, 1)",
    "i.mean()",
    "f & f",
    "i @ i",
    "F.max_pool2d(i[None], 2)",
    "i.clone().add_(f)",
    "h.clone().index_add_(0, i[0].long(), f)",
    "torch.full((3,), -1e30, dtype=torch.float16, device='cuda')",
    "torch.full_like(h, -1e9)",
    "h.masked_fill(f > 0, -1e9)",
    "torch.where(f > 0, h, -1e9)",
    "h.new_full((1,), 1e5)",
    "F.batch_norm(f, h[0], h[1], h[2], h[3])",
    "F.pad(h, (1, 1), value=1e5)",
    "i.new_full((2,), 300, dtype=torch.int8)",
    "i.clone().fill_(float('inf'))",
    "f.new_zeros(1).expand(4).add_(f[0])",
    "(y := f.clone())[1:].copy_(y[:-1])",
    "(y := f.clone()).add_(y.t())",
    "(y := f.clone()).mul_(y[0])",
]
LEGAL = [
    "h @ h",
    "h + f",
    "h * 1e9",
    "torch.where(f > 0, h, -float('inf'))",
    "F.batch_norm(h, f[0].clone(), f[1].clone(), h[2], h[3], True)",
    "torch.full_like(h, -float('inf'))",
    "torch.full_like(f.bfloat16(), -1e30)",
    "torch.full_like(i, -1, dtype=torch.uint8)",
    "torch.softmax(h, 1, dtype=torch.float32)",
    "torch.softmax(i, 1, dtype=torch.float32)",
    "F.batch_norm(h, f[0], f[1], f[2], f[3])",
    "F.avg_pool3d(h[None, None], (1, 2, 2))",
    "F.embedding(i, f)",
    "i.cumsum(0)",
    "(y := f.clone())[:2].copy_(y[2:])",
    "(y := f.clone()).add_(y)",
    "(y := f.clone())[:, 0].add_(y[:, 1])",
]


def function(expression, names="h, f, i"):
    return eval(f"lambda {names}: ({expression})", {"torch": torch, "F": F})


@pytest.mark.parametrize("expression", RAISING)
def test_a_call_that_raises(expression):
    (plan,) = frontends.trace(function(expression), SIGNATURE).plans
    assert plan.halt.kind == "contract" and plan.halt.message.startswith("raises ")
    with pytest.raises(Unsupported):
        frontends.lower(function(expression), SIGNATURE, "reference")


@pytest.mark.parametrize("expression", LEGAL)
def test_a_call_that_a_gpu_accepts(expression):
    assert [plan.halt for plan in frontends.trace(function(expression), SIGNATURE).plans] == [None]
    assert len(frontends.lower(function(expression), SIGNATURE, "reference").spec.outputs) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("expression", RAISING + LEGAL)
def test_a_gpu_agrees(expression):
    arguments = [torch.ones(4, 4, dtype=dtype, device="cuda") for dtype in (torch.float16, torch.float32, torch.int32)]
    try:
        function(expression)(*arguments)
    except RuntimeError:
        assert expression in RAISING
    else:
        assert expression in LEGAL


def test_a_fill_with_a_size_raises_where_it_does_not_fit():
    trace = frontends.trace(function("torch.full_like(h, len(h))", "h"), parse_signature(["h=f16[N]"], ["N <= 99999"]))
    raising = [plan.example["N"] for plan in trace.plans if plan.halt and plan.halt.kind == "contract"]
    assert min(raising) == 65505


def test_torch_overflows_e5m2_where_triton_saturates():
    def in_torch(dtype):
        return rounding(reals.rounded(reals.read("x", ()), dtype), np.float32(70000))

    assert in_torch(F8E5M2) == torch.tensor(70000.0).to(torch.float8_e5m2).item() == np.inf
    assert (held_in(F8E5M2, np.float32(70000)), in_torch(F8E4M3)) == (57344, 448)
