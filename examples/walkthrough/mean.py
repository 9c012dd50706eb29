import torch
import triton
import triton.language as tl

import formalera


@triton.jit
def mean_kernel(X, OUT, N, BLOCK: tl.constexpr):
    row, total = tl.program_id(0), tl.zeros([BLOCK], tl.float32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        total += tl.load(X + row * N + cols, mask=cols < N, other=0.0)
    tl.store(OUT + row, tl.sum(total) / N)


@formalera.shapes("x=f32[M,N]", where=["2 <= M <= 1024", "2 <= N <= 4096"])
def mean(x):
    out = torch.empty(x.shape[0], device=x.device)
    mean_kernel[(x.shape[0],)](x, out, x.shape[1], BLOCK=64)
    return out


def reference(x):
    return x.mean(1)
