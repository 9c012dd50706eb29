import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, N, step, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + i * step, mask=i < N)
    tl.store(OUT + i, tl.maximum(x, 0.0), mask=i < N)


def run(x):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    n = x.numel()
    kernel[(triton.cdiv(n, 1024),)](x, out, n, x.stride(-1), BLOCK=1024)
    return out


def reference(x):
    return torch.relu(x)


def witness(device):
    torch.manual_seed(0)
    return (torch.randn(4000, device=device).as_strided((1000, 1), (1, 3)),)
