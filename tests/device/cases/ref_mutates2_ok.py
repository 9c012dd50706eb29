import torch
import triton
import triton.language as tl


@triton.jit
def kernel(K, CACHE, OUT, T, D, BLOCK: tl.constexpr):
    b = tl.program_id(0)
    d = tl.arange(0, BLOCK)
    k = 0.5 * tl.load(K + b * D + d, mask=d < D)
    tl.store(CACHE + (b * T + T - 1) * D + d, k, mask=d < D)
    tl.store(OUT + b * D + d, k * k, mask=d < D)


def run(k, cache):
    B, T, D = cache.shape
    out = torch.empty_like(k)
    kernel[(B,)](k, cache, out, T, D, BLOCK=128)
    return out


def reference(k, cache):
    k = 0.5 * k
    cache.transpose(0, 1)[-1].copy_(k)
    return k * k
