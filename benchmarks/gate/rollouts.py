"""Distinct rollouts for the RMSNorm spec node, made from templates, as a policy's samples vary."""

import itertools
import random

SPEC = "Qwen/Qwen3.8-27B@1.0:layers[*].input_norm"

_HEADER = "import torch\nimport triton\nimport triton.language as tl\n\n\n@triton.jit\n"
_ONE_BLOCK = """\
def norm_{tag}(X, W, Y, stride, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0){widen}
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X + row * stride + cols{mask}).to(tl.float32)
    w = tl.load(W + cols, mask=mask, other=0.0).to(tl.float32)
    mean = tl.sum(x * x, axis=0) / {count}
    tl.store(Y + row * stride + cols, x * {scale} * {gain}, mask=mask)
"""
_LOOPED = """\
def norm_{tag}(X, W, Y, stride, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0){widen}
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < N
        x = tl.load(X + row * stride + cols{mask}).to(tl.float32)
        squares += x * x
    mean = tl.sum(squares, axis=0) / {count}
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < N
        x = tl.load(X + row * stride + cols, mask=mask, other=0.0).to(tl.float32)
        w = tl.load(W + cols, mask=mask, other=0.0).to(tl.float32)
        tl.store(Y + row * stride + cols, x * {scale} * {gain}, mask=mask)
"""
_HOST = """

def rmsnorm(x, w):
    T, N = x.shape
    y = torch.empty_like(x)
    norm_{tag}[(T,)](x, w, y, x.stride(0), N, 1e-6, BLOCK={block}, num_warps={warps})
    return y
"""
_RIGHT = {"mask": ", mask=mask, other=0.0", "count": "N", "gain": "(1.0 + w)"}
_SLIPS = [{"mask": ""}, {"count": "BLOCK"}, {"gain": "w"}]
_SCALES = ["tl.rsqrt(mean + eps)", "(1.0 / tl.sqrt(mean + eps))", "tl.math.rsqrt(eps + mean)"]


def rollouts(seed=0, wrong_every=4):
    """An endless series of (source, whether it is right). No two kernels share a name, so no cache knows one."""
    generator = random.Random(seed)
    for number in itertools.count(1):
        kernel, block = generator.choice([(_ONE_BLOCK, 8192), (_ONE_BLOCK, 16384), (_LOOPED, 2048), (_LOOPED, 4096)])
        right = not wrong_every or number % wrong_every != 0
        parts = {
            **_RIGHT,
            **({} if right else generator.choice(_SLIPS)),
            "tag": f"{seed}_{number}",
            "widen": generator.choice(["", ".to(tl.int64)"]),
            "scale": generator.choice(_SCALES),
            "block": block,
            "warps": generator.choice([4, 8, 16]),
        }
        yield (_HEADER + kernel + _HOST).format(**parts), right
