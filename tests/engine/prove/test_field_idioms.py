"""Ways in which model-written kernels index and reduce, each beside slips that must not pass."""

import tomllib
from pathlib import Path

import pytest
from idioms import assert_proved, each, verify, with_slip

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

TRANSPOSED = """
@triton.jit
def kernel(X, Wt, Y, N, M, taps, stride, B: tl.constexpr):
    o, acc = tl.program_id(0) * B + tl.arange(0, B), tl.zeros((B,), tl.float32)
    for k in range(taps):
        shifted = o + 1 - k
        i = shifted // stride
        acc += tl.load(X + i, mask=(shifted % stride == 0) & (i >= 0) & (i < N), other=0.0) * tl.load(Wt + k)
    tl.store(Y + o, acc, mask=o < M)

def run(x, w):
    y = x.new_empty(1, 2 * x.shape[1] + 1)
    kernel[(triton.cdiv(y.numel(), 16),)](x, w, y, x.shape[1], y.numel(), 5, 2, 16)
    return y

def reference(x, w):
    return F.conv_transpose1d(x, w, stride=2, padding=1)
"""

DILATED = """
@triton.jit
def kernel(X, Y, H, W):
    y, x, top = tl.program_id(0), tl.program_id(1), -3e38
    for i in tl.static_range(3):
        for j in tl.static_range(3):
            h, w = 2 * y - 1 + 3 * i, 2 * x - 1 + 3 * j
            top = tl.maximum(top, tl.load(X + h * W + w, mask=(h >= 0) & (h < H) & (w >= 0) & (w < W), other=-3e38))
    tl.store(Y + y * tl.num_programs(1) + x, top)

def run(x):
    kernel[(6, 7)](x, y := x.new_empty(1, 6, 7), 15, 17)
    return y

def reference(x):
    return F.max_pool2d(x, 3, 2, 1, 3)
"""

GROUPS = """
@triton.jit
def gather(X, Mean, Total, SQUARES: tl.constexpr):
    row = tl.program_id(0)
    group, v = row // 12 * 3 + row % 12 // 4, tl.load(X + row * 16 + tl.arange(0, 16))
    if SQUARES:
        v -= tl.load(Mean + group)
        v *= v
    tl.atomic_add(Total + group, tl.sum(v) / 64)

@triton.jit
def scale(X, Mean, Variance, Y):
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(Y + i, (tl.load(X + i) - tl.load(Mean + i // 64)) * tl.rsqrt(tl.load(Variance + i // 64) + 1e-5))

def run(x):
    mean, variance, y = x.new_zeros(6), x.new_zeros(6), torch.empty_like(x)
    gather[(24,)](x, mean, mean, False)
    gather[(24,)](x, mean, variance, True)
    scale[(12,)](x, mean, variance, y)
    return y

def reference(x):
    return F.group_norm(x, 3)
"""

FIRST = """
@triton.jit
def kernel(X, Y, N):
    row = X + tl.program_id(0) * N
    top, total = tl.load(row), 0.0
    for j in range(1, N):
        top = tl.maximum(top, tl.load(row + j))
    for j in range(N):
        total += tl.exp(tl.load(row + j) - top)
    tl.store(Y + tl.program_id(0), top + tl.log(total))

def run(x):
    kernel[(len(x),)](x, y := x.new_empty(len(x)), x.shape[1])
    return y

def reference(x):
    return x.logsumexp(1)
"""

VARIANCE = """
@triton.jit
def kernel(X, V, Y):
    j = tl.arange(0, 16)
    v = tl.load(X + j) / tl.sqrt(tl.load(V + j) + 1e-5)
    e = tl.exp(v - tl.max(v))
    tl.store(Y + j, e / tl.sum(e))

def run(x, v):
    kernel[(1,)](x, v, y := torch.empty_like(x))
    return y

def reference(x, v):
    return (x * torch.rsqrt(v + 1e-5)).softmax(0)
"""

COUNTED = """
@triton.jit
def kernel(X, Y, N):
    total = 0.0
    for start in range(0, N + 32, 32):
        j = start + tl.arange(0, 32)
        if tl.sum(j < N) > 0:
            total += tl.sum(tl.load(X + tl.program_id(0) * N + j, mask=j < N, other=0.0))
    tl.store(Y + tl.program_id(0), total)

def run(x):
    kernel[(len(x),)](x, y := x.new_empty(len(x)), x.shape[1])
    return y

def reference(x):
    return x.sum(1)
"""

ROWS = {"args": ["x=f32[M,N]"], "where": ["M <= 64", "2 <= N <= 4096"]}
IDIOMS = {
    "sentinel": (SENTINEL, ROWS),
    "guarded": (GUARDED, ROWS),
    "transposed": (TRANSPOSED, {"args": ["x=f32[1,20]", "w=f32[1,1,5]"]}),
    "dilated": (DILATED, {"args": ["x=f32[1,15,17]"]}),
    "groups": (GROUPS, {"args": ["x=f32[2,12,16]"]}),
    "first": (FIRST, ROWS),
    "variance": (VARIANCE, {"args": ["x=f32[16]", "v=f32[16] in 0..100"]}),
    "counted": (COUNTED, ROWS),
    "grouped": (GROUPED, {"args": ["x=f32[M,8]"], "where": ["2 <= M <= 64"]}),
    "grouped, any width": (GROUPED, ROWS),
    "least channel": (LEAST_CHANNEL, {"args": ["x=f32[5,7,9]", "w=f32[4,5,3,3]"]}),
    "digits": (DIGITS, {"args": ["x=f32[3,6,5,8]"]}),
    "digits of a block": (DIGITS, {"args": ["x=f32[3,16,5,7]"]}),
}
RECOMPUTED = TRANSPOSED.replace("(shifted % stride == 0)", "(i * stride == shifted)")
IDIOMS["recomputed"] = RECOMPUTED, IDIOMS["transposed"][1]
SLIPS = {
    "recomputed": [("(i >= 0)", "(i >= -1)"), ("stride == shifted", "stride >= shifted")],
    "sentinel": [("1e9", "1e6"), ("1e30", "2e5"), ("3.0, 1e9", "3.0, -1e9"), ("j < N, v", "j < N - 1, v")],
    "guarded": [("(j >= 0) & (v", "(j >= -1) & (v"), ("v > top", "v < top"), ("& (j < N), v", "& (j < N - 1), v")],
    "digits": [("C % W", "C % H"), ("p // C * C", "p // W * W"), ("+ w * C", "+ h * C")],
    "grouped": [("pid % height", "pid % GROUP")],
    "least channel": [("k % 9 // 3", "k % 6 // 3")],
    "transposed": [("(i >= 0)", "(i >= -1)"), ("(shifted % stride == 0)", "(shifted % stride <= 0)")],
    "dilated": [("(h < H)", "(h < H - 2)"), ("3 * j", "2 * j")],
    "groups": [("% 12 // 4", "% 12 // 6"), ("Mean + i // 64", "Mean + i // 65")],
    "first": [("range(1, N)", "range(2, N)")],
    "variance": [("j) + 1e-5)", "j) - 1e-5)")],
    "counted": [("> 0:", "> 1:")],
    "digits of a block": [("rest // C", "rest // W")],
}


FOLDER = Path(__file__).parents[2] / "cases" / "idioms"
CASES = tomllib.loads((FOLDER / "labels.toml").read_text())


@pytest.mark.parametrize("name", IDIOMS)
def test_it_is_proved(name):
    assert_proved(*IDIOMS[name])


@pytest.mark.parametrize(("name", "old", "new"), each(SLIPS))
def test_a_slip_does_not_pass(name, old, new):
    assert with_slip(IDIOMS[name], old, new) != "PASSED"


def test_over_the_reals_a_sentinel_is_not_below_every_input():
    assert verify(SENTINEL, ROWS | {"reals": True}).result != "PASSED"


@pytest.mark.parametrize("name", CASES)
def test_a_labelled_case_is_proved(name):
    options = {key: value for key, value in CASES[name].items() if key not in ("expect", "why")}
    report = verify((FOLDER / f"{name}.py").read_text(), options)
    assert report.level == "PROVED", report.reason


@pytest.mark.parametrize(("old", "new"), [("first + share,", "first + share - 1,"), ("% (C * L)", "% (B * L)")])
def test_a_share_of_four_sizes_fails_with_a_slip(old, new):
    source = (FOLDER / "even_share.py").read_text()
    options = {key: CASES["even_share"][key] for key in ("args", "where")}
    assert old in source
    assert verify(source.replace(old, new), options).result == "FAILED"
