import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, M, BLOCK: tl.constexpr):
    rest = tl.make_tensor_descriptor(X + BLOCK * 64, [M - BLOCK, 64], [64, 1], [BLOCK, 64])
    first = tl.program_id(0) * BLOCK
    at = (first + tl.arange(0, BLOCK))[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(OUT + at, rest.load([first, 0]))


def run(x):
    triton.set_allocator(lambda size, align, stream: torch.empty(size, dtype=torch.int8, device=x.device))
    out = torch.empty_like(x)
    kernel[(x.shape[0] // 32,)](x, out, x.shape[0], BLOCK=32)
    return out


def reference(x):
    return torch.nn.functional.pad(x[32:], (0, 0, 0, 32))


def witness(device):
    torch.manual_seed(0)
    return (torch.randn(64, 64, device=device)[:32],)
