import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, N, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + i, mask=i < N)
    tl.store(OUT + i, 2 * x, mask=i < N)


def run(x):
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
    out[1:] = out[:-1]
    return out


def reference(x):
    return torch.cat([2 * x[:1], 2 * x[:-1]])


def witness(device):
    torch.manual_seed(0)
    return (torch.randn(1000, device=device),)
