import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, N, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + i, mask=i < N)
    tl.store(OUT + i, scale * x + 1, mask=i < N)


class Blocks:
    def __init__(self):
        known = {}

        def block(is_long):
            return known.setdefault(is_long, 1024 if is_long else 256)

        self.block = block


BLOCKS = Blocks()


def run(x):
    out, n = torch.empty_like(x), x.numel()
    block = BLOCKS.block(n > 4096)
    kernel[(triton.cdiv(n, block),)](x, out, n, 2.0, BLOCK=block)
    return out


def reference(x):
    return 2 * x + 1
