import torch
import triton
import triton.language as tl


@triton.jit
def sample(P, NOISE, O, V, BV: tl.constexpr):
    row, v = tl.program_id(0), tl.arange(0, BV)
    p = tl.maximum(tl.load(P + row * V + v, mask=v < V, other=0.0), 0.0)
    noise = tl.load(NOISE + row * V + v, mask=v < V, other=float("-inf"))
    tl.store(O + row, tl.argmax(p / noise, 0))


def run(p, noise):
    o = torch.empty(len(p), dtype=torch.int64, device=p.device)
    sample[(len(p),)](p, noise, o, p.shape[1], BV=8)
    return o


def reference(p, noise):
    return (p.clamp(min=0) / noise).argmax(-1)
