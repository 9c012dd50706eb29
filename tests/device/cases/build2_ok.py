import torch
import triton
import triton.language as tl

HAS_CUDA = torch.version.cuda is not None


@triton.jit
def kernel(X, OUT, N, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + i, mask=i < N)
    tl.store(OUT + i, scale * x + 1, mask=i < N)


def run(x):
    out, n = torch.empty_like(x), x.numel()
    assert HAS_CUDA and torch.backends.cuda.is_built()
    block = 1024 if torch.cuda.mem_get_info()[0] > 2**30 else 256
    kernel[(triton.cdiv(n, block),)](x, out, n, 2.0, BLOCK=block)
    return out


def reference(x):
    return 2 * x + 1
