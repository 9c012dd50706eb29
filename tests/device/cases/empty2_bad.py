import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, M, N, BLOCK: tl.constexpr):
    cols = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < N
    total = tl.zeros((BLOCK,), tl.float32)
    for row in range(M):
        total += tl.load(X + row * N + cols, mask=mask, other=0.0)
    tl.store(OUT + cols, total, mask=mask)


def run(x):
    M, N = x.shape
    out = torch.ones(N, dtype=x.dtype, device=x.device)
    if x.numel():
        kernel[(triton.cdiv(N, 128),)](x, out, M, N, BLOCK=128)
    return out


def reference(x):
    return x.sum(0)


def witness(device):
    return (torch.randn(0, 100, device=device),)
