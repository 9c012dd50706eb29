import torch
import triton
import triton.language as tl


@triton.jit
def scatter(X, IDS, O, P, T, BP: tl.constexpr, D: tl.constexpr):
    p, d = tl.program_id(0) * BP + tl.arange(0, BP), tl.arange(0, D)[None, :]
    token = tl.load(IDS + p, mask=p < P, other=T)[:, None]
    real = token < T
    tl.store(O + token * D + d, tl.load(X + p[:, None] * D + d, mask=real), mask=real)


def run(x, ids, like):
    o = torch.zeros_like(like)
    scatter[(triton.cdiv(len(ids), 16),)](x, ids, o, len(ids), len(o), BP=16, D=8)
    return o


def reference(x, ids, like):
    o, real = torch.zeros_like(like), ids < len(like)
    o[ids[real]] = x[real]
    return o
