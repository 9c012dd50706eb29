import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, W, TMP, OUT, T):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    w = tl.load(W + at)
    for t in range(T):
        tl.store(TMP + t * 4096 + at, -tl.load(X + t * 4096 + at))
        tl.store(OUT + t * 4096 + at, tl.dot(tl.load(TMP + t * 4096 + at), w))


def run(x, w):
    tmp, out = torch.zeros_like(x), torch.empty_like(x)
    kernel[(1,)](x, w, tmp, out, x.shape[0])
    return out


def reference(x, w):
    return -x @ w


def witness(device):
    torch.manual_seed(0)
    return torch.randn(8, 64, 64, device=device).half(), torch.randn(64, 64, device=device).half()
