import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + i)
    tl.store(OUT + i, x)
    tl.store(OUT + i, tl.zeros([BLOCK], tl.float32), mask=i % 2 == 0)


def run(x):
    out = torch.empty_like(x)
    kernel[(x.numel() // 4096,)](x, out, BLOCK=4096, num_warps=8)
    return out


def reference(x):
    return torch.where(torch.arange(x.numel(), device=x.device) % 2 == 0, 0.0, x)
