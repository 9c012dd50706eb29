import torch
import triton
import triton.language as tl


@triton.jit
def attend(S, V, O, N, W, BN: tl.constexpr):
    i = tl.program_id(0)
    top, den, acc = float("-inf"), 0.0, 0.0
    for j0 in range(0, i + 1, BN):
        j = j0 + tl.arange(0, BN)
        seen = (j <= i) & (j > i - W)
        s = tl.load(S + i * N + j, mask=seen, other=float("-inf"))
        new = tl.maximum(top, tl.max(s, 0))
        new = tl.where(new > float("-inf"), new, 0.0)
        w, old = tl.exp(s - new), tl.exp(top - new)
        acc = acc * old + tl.sum(w * tl.load(V + j, mask=seen, other=0.0), 0)
        den = den * old + tl.sum(w, 0)
        top = new
    tl.store(O + i, acc / den)


def run(s, v):
    o = torch.empty_like(v)
    attend[(len(v),)](s, v, o, len(v), len(v), BN=16)
    return o


def reference(s, v):
    i = torch.arange(len(v), device=v.device)
    return s.masked_fill(i[None, :] > i[:, None], float("-inf")).softmax(-1) @ v
