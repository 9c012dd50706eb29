import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, start, N, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(OUT + i, 3 * tl.load(X + start + i, mask=i < N), mask=i < N)


def run(x):
    last = x[1]
    n = last.numel()
    out = torch.empty(n, dtype=x.dtype, device=x.device)
    kernel[(triton.cdiv(n, 1024),)](x, out, last.storage_offset(), n, BLOCK=1024)
    return out


def reference(x):
    return 3 * x[1]


def witness(device):
    torch.manual_seed(0)
    return (torch.randn(8, 1000, device=device)[2:4],)
