"""Ways in which model-written kernels index and reduce, each beside slips that must not pass."""

from pathlib import Path

import pytest

import formalera

HEADER = "import torch\nimport torch.nn.functional as F\nimport triton\nimport triton.language as tl\n"

SENTINEL = """
@triton.jit
def kernel(X, Y, N, B: tl.constexpr):
    least = tl.full((B,), 1e30, tl.float32)
    for start in range(0, N, B):
        j = start + tl.arange(0, B)
        v = tl.load(X + tl.program_id(0) * N + j, mask=j < N, other=0.0)
        least = tl.minimum(least, tl.where(j < N, v * 3.0, 1e9))
    tl.store(Y + tl.program_id(0), tl.min(least))

def run(x):
    kernel[(len(x),)](x, y := x.new_empty(len(x)), x.shape[1], 32)
    return y

def reference(x):
    return (x * 3).amin(1)
"""

GUARDED = """
@triton.jit
def kernel(X, Y, N, taps, B: tl.constexpr):
    row, at = X + tl.program_id(0) * N, tl.program_id(1) * B + tl.arange(0, B)
    top = tl.full((B,), -float("inf"), tl.float32)
    for t in range(taps):
        j = at + t - 2
        v = tl.load(row + j, mask=(j >= 0) & (j < N), other=0.0)
        top = tl.where((j >= 0) & (v > top) & (j < N), v, top)
    tl.store(Y + tl.program_id(0) * N + at, top, mask=at < N)

def run(x):
    kernel[(len(x), triton.cdiv(x.shape[1], 32))](x, y := torch.empty_like(x), x.shape[1], 5, 32)
    return y

def reference(x):
    return F.max_pool1d(x[:, None], 5, 1, 2)[:, 0]
"""

DIGITS = """
@triton.jit
def kernel(X, Y, total, C, H, W, B: tl.constexpr):
    p = tl.program_id(0) * B + tl.arange(0, B)
    n = p // (H * W * C)
    rest = p - n * (H * W * C)
    h = rest // (W * C)
    w = rest // C % W
    c = p - p // C * C
    v = tl.load(X + ((n * C + c) * H + h) * W + w, mask=p < total)
    tl.store(Y + n * H * W * C + h * W * C + w * C + c, v + 1, mask=p < total)

def run(x):
    N, C, H, W = x.shape
    kernel[(triton.cdiv(x.numel(), 32),)](x, y := x.new_empty(N, H, W, C), x.numel(), C, H, W, 32)
    return y

def reference(x):
    return x.permute(0, 2, 3, 1) + 1
"""

GROUPED = """
@triton.jit
def kernel(X, Y, M, N, B: tl.constexpr, GROUP: tl.constexpr):
    pid, rows, columns = tl.program_id(0), tl.cdiv(M, B), tl.cdiv(N, B)
    top = pid // (GROUP * columns) * GROUP
    height = min(rows - top, GROUP)
    i = (top + pid % height) * B + tl.arange(0, B)[:, None]
    j = pid % (GROUP * columns) // height * B + tl.arange(0, B)[None, :]
    tl.store(Y + i * N + j, tl.load(X + i * N + j, mask=(i < M) & (j < N)) + 1, mask=(i < M) & (j < N))

def run(x):
    M, N = x.shape
    kernel[(triton.cdiv(M, 4) * triton.cdiv(N, 4),)](x, y := torch.empty_like(x), M, N, 4, 4)
    return y

def reference(x):
    return x + 1
"""

LEAST_CHANNEL = """
@triton.jit
def kernel(X, Wt, Y, C, H, W, O: tl.constexpr):
    y, x, o, acc = tl.program_id(0), tl.program_id(1), tl.arange(0, O)[:, None], tl.zeros((O,), tl.float32)
    for base in range(0, C * 9, 8):
        k = base + tl.arange(0, 8)[None, :]
        v = tl.load(X + (k // 9 * H + y + k % 9 // 3) * W + x + k % 3, mask=k < C * 9, other=0.0)
        acc += tl.sum(v * tl.load(Wt + o * C * 9 + k, mask=k < C * 9, other=0.0), 1)
    tl.store(Y + y * (W - 2) + x, tl.min(acc))

def run(x, w):
    C, H, W = x.shape
    kernel[(H - 2, W - 2)](x, w, y := x.new_empty(H - 2, W - 2), C, H, W, len(w))
    return y

def reference(x, w):
    return F.conv2d(x, w).amin(0)
"""

ROWS = {"args": ["x=f32[M,N]"], "where": ["M <= 64", "2 <= N <= 4096"]}
IDIOMS = {
    "sentinel": (SENTINEL, ROWS),
    "guarded": (GUARDED, ROWS),
    "grouped": (GROUPED, {"args": ["x=f32[M,8]"], "where": ["2 <= M <= 64"]}),
    "grouped, any width": (GROUPED, ROWS),
    "least channel": (LEAST_CHANNEL, {"args": ["x=f32[5,7,9]", "w=f32[4,5,3,3]"]}),
    "digits": (DIGITS, {"args": ["x=f32[3,6,5,8]"]}),
    "digits of a block": (DIGITS, {"args": ["x=f32[3,16,5,7]"]}),
}
SLIPS = {
    "sentinel": [("1e9", "1e6"), ("1e30", "2e5"), ("3.0, 1e9", "3.0, -1e9"), ("j < N, v", "j < N - 1, v")],
    "guarded": [("(j >= 0) & (v", "(j >= -1) & (v"), ("v > top", "v < top"), ("& (j < N), v", "& (j < N - 1), v")],
    "digits": [("C % W", "C % H"), ("p // C * C", "p // W * W"), ("+ w * C", "+ h * C")],
    "grouped": [("pid % height", "pid % GROUP")],
    "least channel": [("k % 9 // 3", "k % 6 // 3")],
    "digits of a block": [("rest // C", "rest // W")],
}


def verify(source, options):
    Path("case.py").write_text(HEADER + source)
    return formalera.verify("case.py::run", reference="case.py", **options)


@pytest.mark.parametrize("name", IDIOMS)
def test_it_is_proved(name):
    report = verify(*IDIOMS[name])
    assert report.level == "PROVED", report.reason or report.findings


@pytest.mark.parametrize(("name", "old", "new"), [(name, *slip) for name, slips in SLIPS.items() for slip in slips])
def test_a_slip_does_not_pass(name, old, new):
    source, options = IDIOMS[name]
    assert old in source
    assert verify(source.replace(old, new), options).result != "PASSED"


def test_over_the_reals_a_sentinel_is_not_below_every_input():
    assert verify(SENTINEL, ROWS | {"reals": True}).result != "PASSED"
