import torch
import triton
import triton.language as tl


@triton.jit
def kernel(A, B, C):
    rows, ks, cols = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 256)
    c = tl.dot(tl.load(A + rows[:, None] * 64 + ks[None, :]), tl.load(B + ks[:, None] * 256 + cols[None, :]))
    tl.store(C + rows[:, None] * 256 + cols[None, :], c)


def run(a, b):
    c = torch.empty((a.shape[0], 256), dtype=a.dtype, device=a.device)
    kernel[(a.shape[0] // 128,)](a, b, c, num_warps=8, maxnreg=224)
    return c


def reference(a, b):
    return a @ b
