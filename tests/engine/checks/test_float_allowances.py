"""What the reference's bound grants must not stretch. Each kernel here is right over the reals, and wrong in floats."""

import pytest
from verifying import pointwise, verified

from formalera.engine.refute.refuter import Refuter

HALF = {"x": "f16[N]", "y": "f16[N]"}
RATIO = "r = tl.exp(x) * y; c = tl.minimum(tl.maximum(tl.exp(x), 0.8), 1.2) * y; "
CLIPPED = "r = x.exp(); torch.minimum(r * y, r.clamp(0.8, 1.2) * y)"
WAVES = "tl.sin(h) + 1e-6 * tl.cos(h)"

POINTWISE = {
    "a floor that is exact in some lanes": (
        "tl.floor(tl.where(i < 64, tl.div_rn(x, y), x * (1 / y)))",
        "(x / y).floor()",
        {},
    ),
    "a sum that overflows before it is halved": ("(x + y) * 0.5", "((x.float() + y) * 0.5).half()", HALF),
    "an overflow that a later term undoes": ("x * y + y", "(x.float() * y + y).half()", HALF),
    "slack times an exponential": (
        "tl.log(1 + tl.exp(x)) * tl.exp(-x)",
        "x.exp().log1p() * (-x).exp()",
        {"x": "f32[N] in -30..0"},
    ),
    "slack over another tensor": (
        "tl.log(1 + tl.exp(x)) / y",
        "F.softplus(x) / y",
        {"x": "f32[N] in -30..10", "y": "f32[N] in 1e-9..1"},
    ),
    "slack times a sum with a pole": (
        "(tl.exp(x) - 1) * (1 / x + y)",
        "x.expm1() * (1 / x + y)",
        {"x": "f32[N] in -1..1"},
    ),
    "a radicand at the end of its range": ("tl.sqrt(0.9 - x * 0.1)", "((9 - x) * 0.1).sqrt()", {"x": "f32[N] in 0..9"}),
    "repeated squares": ("e = tl.exp(x * 2.0**-12); " + "e = e * e; " * 12 + "e", "x.exp()", {"x": "f32[N] in -10..0"}),
    "the error of a saturated function": (
        "libdevice.tanh(y * 1e6) + libdevice.tanh((x + y * 1e6) - y * 1e6)",
        "(y * 1e6).tanh() + x.tanh()",
        {},
    ),
    "a test of more tensors": ("tl.where(x + y * y * 1e9 > y * y * 1e9, y, 0.0)", "torch.where(x > 0, y, 0.0)", {}),
    "the coarser of two stages": (
        f"h = (x * 3 + y).to(tl.bfloat16).to(tl.float32); {WAVES}",
        "h = x * 3 + y; h.sin() + 1e-6 * h.bfloat16().float().cos()",
        {},
    ),
    "the worse of two ways to one value": (
        f"h = (x * 3 + y) - y; {WAVES}",
        "h = x * 3; h.sin() + 1e-6 * ((h + y) - y).cos()",
        {},
    ),
    "terms that cancel beside a constant": ("1 + ((y + 1e5) - 1e5)", "1 + y", {"y": "f32[N] in 0..1"}),
    "an overflow in an arm": ("tl.exp(x - y) * y * (x < y)", "torch.where(x < y, (x - y).exp() * y, 0.0)", {}),
    "an overflow that a minimum drops": (RATIO + "(r < c) * r + (r >= c) * c", CLIPPED, {}),
}

DOT = """
@triton.jit
def kernel(A, B, OUT):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a, b = tl.load(A + at), tl.load(B + at)
    tl.store(OUT + at, {})

def run(a, b):
    out = torch.empty_like(a, dtype=torch.float32)
    kernel[(1,)](a, b, out)
    return out
"""
PRODUCT = "a.float() @ b.float()"
DOTS = {
    "both narrowed": ("tl.dot(a.to(tl.float16), b.to(tl.float16))", PRODUCT, "f32[32,32]", "f32[32,32]"),
    "scaled and narrowed": ("tl.dot((a * 2).to(tl.bfloat16), b) * 0.5", PRODUCT, "f32[32,32]", "bf16[32,32]"),
    "scaled out of range": ("tl.dot((a * 0.00390625).to(tl.float16), b) * 256", PRODUCT, "f16[32,32]", "f16[32,32]"),
    "declared past f16": ("tl.dot(a * a, b)", "a.float().square() @ b.float()", "f16[32,32] in 0..1000", "f16[32,32]"),
    "an exponential": (
        "tl.dot(tl.exp(a.to(tl.float32)).to(tl.float16), b)",
        "a.float().exp() @ b.float()",
        "f16[32,32]",
        "f16[32,32]",
    ),
}


@pytest.fixture(autouse=True)
def without_witnesses(monkeypatch):
    monkeypatch.setattr(Refuter, "_refute_loss", lambda *_, **__: False)


@pytest.mark.parametrize("name", POINTWISE)
def test_the_proof_in_floats_stops(name):
    kernel, reference, options = POINTWISE[name]
    result = pointwise(kernel, reference, no_cache=True, **options)
    assert result.result == "UNKNOWN" and "not proved in floats" in result.reason


@pytest.mark.parametrize("name", DOTS)
def test_a_dot_does_not_excuse_every_operand(name):
    value, reference, a, b = DOTS[name]
    result = verified(DOT.format(value), reference, [f"a={a}", f"b={b}"], [], no_cache=True)
    assert result.result == "UNKNOWN" and "not proved in floats" in result.reason


@pytest.mark.parametrize("choice", ["tl.minimum(r, c)", "tl.where(r < c, r, c)"])
def test_a_kernel_may_drop_the_overflow_that_the_reference_drops(choice):
    assert pointwise(RATIO + choice, CLIPPED).level == "PROVED"
