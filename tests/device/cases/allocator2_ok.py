import torch
import triton
import triton.language as tl


@triton.jit
def rows_of(X, M, BLOCK: tl.constexpr):
    return tl.make_tensor_descriptor(X, [M, 128], [128, 1], [BLOCK, 128]).load([tl.program_id(0) * BLOCK, 0])


@triton.jit
def kernel(X, OUT, M, BLOCK: tl.constexpr, TMA: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if TMA:
        x = rows_of(X, M, BLOCK)
    else:
        x = tl.load(X + rows[:, None] * 128 + tl.arange(0, 128)[None, :], mask=rows[:, None] < M, other=0.0)
    tl.store(OUT + rows, tl.sum(x.to(tl.float32), 1), mask=rows < M)


def run(x):
    M = x.shape[0]
    out = torch.empty(M, dtype=torch.float32, device=x.device)
    kernel[(triton.cdiv(M, 16),)](x, out, M, BLOCK=16, TMA=False)
    return out


def reference(x):
    return x.float().sum(1)
