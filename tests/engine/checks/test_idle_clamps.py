"""A quantiser may leave out a clamp that its scale makes idle, and no other."""

import pytest
from verifying import pointwise, verified

QUANTISER = """
@triton.jit
def kernel(X, Q, N):
    row, i = tl.program_id(0), tl.arange(0, 64)
    x = tl.load(X + row * N + i, mask=i < N, other=0.0)
    y = (x / ({scale}).to(x.dtype)).to(x.dtype).to(tl.float32)
    tl.store(Q + row * N + i, tl.extra.cuda.libdevice.rint(y).to(tl.int8), mask=i < N)

def run(x):
    q = torch.empty_like(x, dtype=torch.int8)
    kernel[(len(x),)](x, q, x.shape[1])
    return q
"""
TOP, PEAK = "tl.max(tl.abs(x))", "x.abs().amax(1, keepdim=True)"
AFTER, BEFORE = "round().clamp(-128, 127)", "clamp(-127, 127).round()"
CASES = {
    "a floor under the maximum": (
        f"tl.maximum({TOP}, 1e-8) / 127",
        f"{PEAK}.clamp(min=1e-8) / 127",
        AFTER,
        "f32",
        True,
    ),
    "a floor under the scale": (
        f"tl.maximum({TOP} / 127, 1e-8)",
        f"({PEAK} / 127).clamp(min=1e-8)",
        BEFORE,
        "f32",
        True,
    ),
    "an epsilon": (f"{TOP} / 127 + 1e-8", f"{PEAK} / 127 + 1e-8", AFTER, "f32", True),
    "128 steps": (f"{TOP} / 128 + 1e-8", f"{PEAK} / 128 + 1e-8", AFTER, "f32", False),
    "within a rounding of 127.5": (f"{TOP} / 127.49999 + 1e-8", f"{PEAK} / 127.49999 + 1e-8", AFTER, "f32", False),
    "no absolute value": (
        "tl.maximum(tl.max(x), 1.0) / 127",
        "x.amax(1, True).clamp(min=1) / 127",
        AFTER,
        "f32",
        False,
    ),
    "part of the row": (
        "tl.max(tl.where(i < 32, tl.abs(x), 0)) / 127 + 1e-8",
        "x[:, :32].abs().amax(1, True) / 127 + 1e-8",
        AFTER,
        "f32",
        False,
    ),
    "in bfloat16": (f"tl.maximum({TOP}, 1.0) / 127", f"{PEAK}.clamp(min=1) / 127", AFTER, "bf16", False),
}


@pytest.mark.parametrize("name", CASES)
def test_only_an_idle_clamp_may_go(name):
    scale, theirs, rounding, dtype, passes = CASES[name]
    reference = f"(x / ({theirs})).{rounding}.to(torch.int8)"
    result = verified(QUANTISER.format(scale=scale), reference, [f"x={dtype}[M,N]"], ["M <= 8", "33 <= N <= 64"])
    assert (result.result == "PASSED") == passes


BYTE, HALF = "x.to(tl.float8e5).to(tl.float32)", "x.to(tl.float16).to(tl.float32)"
ROUNDED_PAST = {
    "109 becomes 112": (BYTE, "x.to(torch.float8_e5m2).float().clamp(max=110)", "1..109"),
    "and the kernel clamps it": (f"tl.minimum({BYTE}, 110.0)", "x.to(torch.float8_e5m2).float()", "1..109"),
    "an overflow": (HALF, "x.half().float().clamp(max=1e5)", "1..90000"),
    "terms that cancel": ("tl.floor((x + y) - y)", "((x + y) - y).floor().clamp(max=3)", "0..3.9"),
}


@pytest.mark.parametrize("name", ROUNDED_PAST)
def test_a_clamp_is_not_idle_if_a_rounding_passes_it(name):
    kernel, reference, declared = ROUNDED_PAST[name]
    assert pointwise(kernel, reference, f"f32[N] in {declared}", "f32[N] in 0..1e8").result != "PASSED"
