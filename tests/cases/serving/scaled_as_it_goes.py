import torch
import triton
import triton.language as tl


@triton.jit
def attend(S, V, O, N, BN: tl.constexpr):
    i = tl.program_id(0)
    top, den, acc = float("-inf"), 0.0, 0.0
    for j0 in range(0, N, BN):
        j = j0 + tl.arange(0, BN)
        s = tl.load(S + i * N + j, mask=j < N, other=float("-inf"))
        own = tl.max(s, 0)
        w = tl.exp(s - own)
        new = tl.maximum(top, own)
        alpha, beta = tl.exp(top - new), tl.exp(own - new)
        total = alpha * den + beta * tl.sum(w, 0)
        acc = acc * (den / total * alpha) + tl.sum(w * (beta / total) * tl.load(V + j, mask=j < N, other=0.0), 0)
        top, den = new, total
    tl.store(O + i, acc)


def run(s, v):
    o = s.new_empty(len(s))
    attend[(len(s),)](s, v, o, len(v), BN=16)
    return o


def reference(s, v):
    return s.softmax(-1) @ v
