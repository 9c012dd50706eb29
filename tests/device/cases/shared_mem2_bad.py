import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BK": 128}, num_warps=8, num_stages=stages) for stages in (4, 3)], key=["K"])
@triton.jit
def kernel(A, B, C, K, BK: tl.constexpr):
    rows, cols = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 256)
    acc = tl.zeros([128, 256], tl.float32)
    for start in range(0, K, BK):
        ks = start + tl.arange(0, BK)
        acc = tl.dot(tl.load(A + rows[:, None] * K + ks[None, :]), tl.load(B + ks[:, None] * 256 + cols[None, :]), acc)
    tl.store(C + rows[:, None] * 256 + cols[None, :], acc)


def run(a, b):
    c = torch.empty((a.shape[0], 256), dtype=a.dtype, device=a.device)
    kernel[(a.shape[0] // 128,)](a, b, c, a.shape[1])
    return c


def reference(a, b):
    return a @ b


def witness(device):
    torch.manual_seed(0)
    return torch.randn(128, 512, device=device).half(), torch.randn(512, 256, device=device).half()
