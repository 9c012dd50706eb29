import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, N, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    start = row * N
    tl.store(OUT + row * 2 * BLOCK + cols, tl.load(X + start + cols))
    tl.store(OUT + row * 2 * BLOCK + BLOCK + cols, tl.zeros([BLOCK], tl.float32))
    if N % 16 != 0:
        return
    tl.debug_barrier()
    tl.store(OUT + row * 2 * BLOCK + BLOCK + cols, 0 * tl.load(X + tl.multiple_of(row * N, 16) + cols))


def run(x):
    M, N = x.shape
    out = torch.empty((M, 1024), dtype=x.dtype, device=x.device)
    kernel[(M,)](x, out, N, BLOCK=512)
    return out


def reference(x):
    return torch.nn.functional.pad(x[:, :512], (0, 512))
