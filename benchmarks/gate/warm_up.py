"""What each side checks first, untimed. It is none of the cases."""

import torch
import triton
import triton.language as tl


@triton.jit
def triple(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 3 * tl.load(x + at, mask=at < n), mask=at < n)


def run(x):
    y = torch.empty_like(x)
    triple[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), BLOCK=256)
    return y


def reference(x):
    return 3 * x
