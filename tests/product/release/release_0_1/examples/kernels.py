import torch
import triton
import triton.language as tl


@triton.jit
def smooth_kernel(X, KEEP, Y, T, WIDTH: tl.constexpr):
    h = tl.zeros([WIDTH], tl.float32)
    for t in range(T):
        at = t * WIDTH + tl.arange(0, WIDTH)
        x, keep = tl.load(X + at).to(tl.float32), tl.load(KEEP + at).to(tl.float32)
        h = x + keep * (h - x)
        tl.store(Y + at, h)


def smooth(x, keep):
    y = torch.empty_like(x)
    smooth_kernel[(1,)](x, keep, y, *x.shape)
    return y
