import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, ROWS, OUT, W: tl.constexpr):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    first = tl.multiple_of(tl.load(ROWS + at), 16)
    tl.store(OUT + at, tl.sum(tl.load(X + first[:, None] + tl.arange(0, W)[None, :]), 1))


@triton.jit
def count(ROWS):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(ROWS + at, at)


def run(x):
    R = x.numel() // 2
    rows = torch.empty(R, dtype=torch.int32, device=x.device)
    out = torch.empty(R, dtype=x.dtype, device=x.device)
    count[(R // 16,)](rows)
    kernel[(R // 16,)](x, rows, out, W=32)
    return out


def reference(x):
    return x.unfold(0, 32, 1)[: x.numel() // 2].sum(1)


def witness(device):
    torch.manual_seed(0)
    return (torch.randn(1024, device=device),)
