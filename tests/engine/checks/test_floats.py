"""The proof in floats: each kernel here equals its reference over the reals."""

import math

import pytest
from verifying import pointwise, rows

HALF, BRAIN = {"x": "f16[N]", "y": "f16[N]"}, {"x": "bf16[N]", "y": "bf16[N]"}
WIDE = "x = x.to(tl.float32); y = y.to(tl.float32); "
SOFTPLUS = "F.softplus(x)"
GELU = "F.gelu(x, approximate='tanh')"

# The kernel, the reference, and the options.
STABLE = {
    "distributed": ("x * y + x * x", "x * (y + x)", {}),
    "factored": ("x * (y + x)", "x * y + x * x", {}),
    "reciprocal": ("x * (1 / y)", "x / y", {}),
    "root by rsqrt": ("x * tl.rsqrt(y * y + 1e-6)", "x / (y * y + 1e-6).sqrt()", {}),
    "exp by exp2": ("tl.exp2(x * 1.4426950408889634) * y", "x.exp() * y", {}),
    "exponents added": ("tl.exp(x + y)", "x.exp() * y.exp()", {"x": "f32[N] in -20..20", "y": "f32[N] in -20..20"}),
    "silu as a quotient": ("x * y / (1 + tl.exp(-x))", "F.silu(x) * y", {}),
    "tanh by sigmoid": ("y * (2 * tl.sigmoid(2 * x * y) - 1)", "y * (x * y).tanh()", {}),
    "sigmoid by tanh": ("libdevice.tanh(x)", "2 * (2 * x).sigmoid() - 1", {}),
    "gelu by sigmoid": ("x * tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))", GELU, {}),
    "elu": ("tl.where(x > 0, x, tl.exp(x) - 1)", "F.elu(x)", {}),
    "softplus in two parts": ("tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))", SOFTPLUS, {}),
    "mish": ("x * libdevice.tanh(tl.log(1 + tl.exp(x)))", "F.mish(x)", {}),
    "relu by a product": ("t = x + y; t * (t > 0)", "(x + y).relu()", {}),
    "leaky by a maximum": ("t = x * y + y; tl.maximum(t, 0.01 * t)", "F.leaky_relu(x * y + y)", {}),
    "clamp the other way": ("tl.maximum(tl.minimum(x + y, 1.0), -1.0)", "(x + y).clamp(-1, 1)", {}),
    "hardswish": ("t = x + y; t * tl.clamp(t / 6 + 0.5, 0.0, 1.0)", "F.hardswish(x + y)", {}),
    "silu's slope": ("s = tl.sigmoid(x); y * (s + x * s * (1 - s))", "s = x.sigmoid(); y * s * (1 + x * (1 - s))", {}),
    "lerp": ("x * 0.75 + y * 0.25", "torch.lerp(x, y, 0.25)", {}),
    "logaddexp": ("tl.maximum(x, y) + tl.log(1 + tl.exp(-tl.abs(x - y)))", "torch.logaddexp(x, y)", {}),
    "huber": ("d = tl.abs(x - y); tl.where(d < 1, 0.5 * d * d, d - 0.5)", "F.huber_loss(x, y, 'none')", {}),
    "rounded by a reciprocal": ("libdevice.rint(x * (1 / y))", "(x / y).round()", {}),
    "half a step and floor": ("tl.floor(x * (1 / y) + 0.5)", "(x / y + 0.5).floor()", {}),
    "fewer roundings": (WIDE + "x * y + x", "x * y + x", BRAIN),
    "one more rounding": (
        WIDE + "(x * tl.sigmoid(x)).to(tl.bfloat16) * y",
        "x = x.float(); (x * x.sigmoid() * y).bfloat16()",
        BRAIN,
    ),
    "half arithmetic": ("x * y + x", "x * y + x", HALF),
}
UNSTABLE = {
    "a square expanded": ("x * x - 2 * x * y + y * y", "(x - y) ** 2", {}),
    "a term that comes and goes": ("(libdevice.tanh(x) + x) - x", "x.tanh()", {}),
    "a clamp passed straight through": ("x + (tl.clamp(x, -1.0, 1.0) - x)", "x.clamp(-1, 1)", {}),
    "a choice by arithmetic": ("(y - 1e9) * (x > 0) + 1e9", "torch.where(x > 0, y, 1e9)", {}),
    "an error of second order": ("d = ((x + 1e5) - 1e5) - x; x + d * d * 1e6", "x + 0", {}),
    "a multiple that cancels": ("1001 * x - 1000 * x", "x + 0", {}),
    "exponentials apart": ("tl.exp(x) * tl.exp(-y)", "(x - y).exp()", {}),
    "sigmoid upside down": ("e = tl.exp(-x); 1 - e / (1 + e)", "x.sigmoid()", {}),
    "naive softplus": ("tl.log(1 + tl.exp(x))", SOFTPLUS, {}),
    "log1p magnified": ("tl.log(1 + x * x) / (x * x)", "(x * x).log1p() / (x * x)", {}),
    "expm1 of what is always small": ("(tl.exp(x * 1e-8) - 1) * 1e8", "(x * 1e-8).expm1() * 1e8", {}),
    "scaled out of range": ("x * 1e-30 * 1e-20 * 1e20", "x * 1e-30", {}),
    "scaled past the top": ("x * 1e35 * 1e-35", "x + 0", {}),
    "a test behind a large term": ("tl.where(x + 1e6 > y + 1e6, x, -x)", "torch.where(x > y, x, -x)", {}),
    "through bf16": ("(x * y).to(tl.bfloat16).to(tl.float32)", "x * y", {}),
    "a bf16 exponent": (
        WIDE + "tl.exp((x * y).to(tl.bfloat16).to(tl.float32))",
        "(x.float() * y).exp().bfloat16()",
        BRAIN,
    ),
    "a square in f16": ("x * tl.rsqrt((y * y).to(tl.float32) + 1)", "(x * (y.float() ** 2 + 1).rsqrt()).half()", HALF),
}

LOAD = "m = i < N\nx = tl.load(X + i, m, 0.0).to(tl.float32)\ny = tl.load(Y + i, m, 0.0).to(tl.float32)\n"
SCORES = "s = tl.where(m, x, -float('inf'))\n"
CENTRED = "mean = tl.sum(x) / N\nd = tl.where(m, x - mean, 0.0)\nr = tl.rsqrt(tl.sum(d * d) / N + 1e-5)\n"
NORM = "F.layer_norm(x, x.shape[1:])"
NORM_SLOPE = "d = x - x.mean(1, True); r = (d.square().mean(1, True) + 1e-5).rsqrt(); "
NORM_SLOPE += "r * y - r * y.mean(1, True) - d * r**3 * (y * d).mean(1, True)"
STABLE_ROWS = {
    "softmax through its logarithm": (
        SCORES + "t = tl.max(s)\nv = tl.exp(s - (t + tl.log(tl.sum(tl.exp(s - t)))))",
        "x.softmax(1)",
    ),
    "log-softmax": (SCORES + "t = tl.max(s)\nv = x - (t + tl.log(tl.sum(tl.exp(s - t))))", "x.log_softmax(1)"),
    "softmax scaled after its maximum": (
        SCORES + "e = tl.exp((s - tl.max(s)) * 0.3)\nv = e / tl.sum(e)",
        "(x * 0.3).softmax(1)",
    ),
    "softmax of what is bounded": (
        "e = tl.where(m, tl.exp(libdevice.tanh(x)), 0.0)\nv = e / tl.sum(e)",
        "x.tanh().softmax(1)",
    ),
    "a floor far below": ("s = tl.where(m, x, -1e30)\ne = tl.exp(s - tl.max(s))\nv = e / tl.sum(e)", "x.softmax(1)"),
    "softmax's slope": ("v = x * y - x * tl.sum(x * y)", "x * (y - (x * y).sum(1, True))"),
    "a norm as scale and shift": (CENTRED + "v = x * r - mean * r", NORM),
    "a norm's slope": (CENTRED + "h = d * r\nv = (y - (h * (tl.sum(h * y) / N) + tl.sum(y) / N)) * r", NORM_SLOPE),
    "unit length": ("v = x * (1 / tl.maximum(tl.sqrt(tl.sum(x * x)), 1e-12))", "F.normalize(x)"),
    "a product of clamped norms": (
        "a, b = tl.sqrt(tl.sum(x * x)), tl.sqrt(tl.sum(y * y))\n"
        "v = x * y / (tl.maximum(a, 1e-8) * tl.maximum(b, 1e-8))",
        "F.normalize(x, eps=1e-8) * F.normalize(y, eps=1e-8)",
    ),
    "scaled by the greatest": (
        "v = x * (127 / tl.maximum(tl.max(tl.abs(x)), 1e-8))",
        "x / (x.abs().amax(1, True).clamp(1e-8) / 127)",
    ),
}
UNSTABLE_ROWS = {
    "a shift padded with 0": (SCORES + "e = tl.exp(s - tl.max(x))\nv = e / tl.sum(e)", "x.softmax(1)"),
    "a shift by the other tensor": (SCORES + "e = tl.exp(s - tl.max(y))\nv = e / tl.sum(e)", "x.softmax(1)"),
    "a shift by the mean": (SCORES + "e = tl.exp(s - tl.sum(x) / N)\nv = e / tl.sum(e)", "x.softmax(1)"),
    "a shift too far": (SCORES + "e = tl.exp(s - tl.max(s) - 100)\nv = e / tl.sum(e)", "x.softmax(1)"),
    "a shift before the scale": (SCORES + "e = tl.exp(s * 2 - tl.max(s))\nv = e / tl.sum(e)", "(x * 2).softmax(1)"),
    "the logarithm of a softmax": (SCORES + "e = tl.exp(s - tl.max(s))\nv = tl.log(e / tl.sum(e))", "x.log_softmax(1)"),
    "a covariance in one pass": (
        "v = tl.sum(x * y) / N - tl.sum(x) * tl.sum(y) / N / N + x * 0",
        "((x - x.mean(1, True)) * (y - y.mean(1, True))).mean(1, True) + x * 0",
    ),
    "all but one by subtraction": ("v = tl.sum(x) - tl.cumsum(x) + x", "x.flip(1).cumsum(1).flip(1)"),
}


def in_rows(body, reference, **options):
    return rows(f"{LOAD}{body}\ntl.store(OUT + i, v, m)", reference, **options)


def is_unproved_in_floats(result):
    kinds = {finding.kind for finding in result.findings}
    return kinds == {"PRECISION"} if kinds else result.result == "UNKNOWN" and "in floats" in result.reason


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize("name", STABLE)
def test_a_stable_form_is_proved(name):
    kernel, reference, options = STABLE[name]
    result = pointwise(kernel, reference, **options)
    assert result.level == "PROVED", result.reason or result.findings
    assert all(1 <= bound.factor < math.inf for bound in result.bounds) and result.bounds


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize("name", UNSTABLE)
def test_an_unstable_form_does_not_pass(name):
    kernel, reference, options = UNSTABLE[name]
    assert pointwise(kernel, reference, **options).result != "PASSED"


@pytest.mark.parametrize("name", STABLE_ROWS)
def test_a_stable_reduction_is_proved(name):
    result = in_rows(*STABLE_ROWS[name])
    assert result.level == "PROVED", result.reason or result.findings


def test_a_16_bit_output_grants_a_logarithm_no_absolute_error():
    body = SCORES + "t = tl.max(s)\nv = (t + tl.log(tl.sum(tl.exp(s - t))) + 4096) + (y - 4096)"
    reference = "(x.float().logsumexp(1, True) + y).half()"
    assert is_unproved_in_floats(in_rows(body, reference, x="f16[M,N]", y="f16[M,N]"))


@pytest.mark.parametrize("name", UNSTABLE_ROWS)
def test_an_unstable_reduction_does_not_pass(name):
    result = in_rows(*UNSTABLE_ROWS[name])
    assert is_unproved_in_floats(result), result.reason or result.findings
