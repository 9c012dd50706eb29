import torch
import triton
import triton.language as tl


@triton.jit
def scale(X, CU, GAIN, O, B):
    t = tl.program_id(0)
    left, right = 0, B
    while left < right:
        mid = (left + right) // 2
        if tl.load(CU + mid) <= t:
            left = mid + 1
        else:
            right = mid
    tl.store(O + t, tl.load(X + t) * tl.load(GAIN + left - 1))


def run(x, cu, gain):
    o = torch.empty_like(x)
    scale[(x.shape[0],)](x, cu, gain, o, gain.shape[0])
    return o


def reference(x, cu, gain):
    return x * gain.repeat_interleave(cu.diff())
