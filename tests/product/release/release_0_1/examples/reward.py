import formalera

SPEC = "Qwen/Qwen3.8-27B@1.0:layers[*].input_norm"
rollout = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(X, W, Y, N, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * N + cols).to(tl.float32)
    w = tl.load(W + cols, mask=cols < N).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / N + 1e-6) * (1 + w)
    tl.store(Y + row * N + cols, y, mask=cols < N)

def rmsnorm(x, w):
    y = torch.empty_like(x)
    kernel[(len(x),)](x, w, y, x.shape[1], BLOCK=8192)
    return y
"""
repaired = rollout.replace("cols).to", "cols, mask=cols < N, other=0.0).to")

with formalera.Gate(workers=2) as gate:
    for outcome in gate.check_many([rollout, repaired], spec=SPEC):
        print(float(outcome.passed), outcome.feedback)
