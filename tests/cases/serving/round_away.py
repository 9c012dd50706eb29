import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def nearest(X, O):
    i = tl.program_id(0)
    tl.store(O + i, libdevice.round(tl.load(X + i)))


def run(x):
    o = torch.empty_like(x)
    nearest[(len(x),)](x, o)
    return o


def reference(x):
    return torch.where(x < 0, (x - 0.5).ceil(), (x + 0.5).floor())
