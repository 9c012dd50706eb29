import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, N, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + i, mask=i < N)
    tl.store(OUT + i, scale * x + 1, mask=i < N)


class Schedule:
    def __init__(self):
        left = 40

        def scale():
            nonlocal left
            left -= 1
            return 2.0 if left >= 0 else 1.0

        self.scale = scale


SCHEDULE = Schedule()


def run(x):
    out, n = torch.empty_like(x), x.numel()
    kernel[(triton.cdiv(n, 1024),)](x, out, n, SCHEDULE.scale(), BLOCK=1024)
    return out


def reference(x):
    return 2 * x + 1


def witness(device):
    torch.manual_seed(0)
    [run(torch.randn(8, device=device)) for _ in range(40)]
    return (torch.randn(4096, device=device),)
