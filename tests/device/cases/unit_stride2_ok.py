import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, N, x_row, out_row, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    x = tl.load(X + row * x_row + cols, mask=cols < N)
    tl.store(OUT + row * out_row + cols, tl.maximum(x, 0.0), mask=cols < N)


def run(x):
    if x.stride(-1) != 1:
        x = x.contiguous()
    out = torch.empty_like(x)
    kernel[(x.shape[0],)](x, out, x.shape[1], x.stride(0), out.stride(0), BLOCK=1024)
    return out


def reference(x):
    return torch.relu(x)
