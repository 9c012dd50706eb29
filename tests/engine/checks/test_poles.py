"""Where a division by 0 makes the reference infinite, the kernel must give that infinity."""

import pytest
from verifying import pointwise, verified

SAME = {
    "a reciprocal": ("x * (1 / y)", "x / y"),
    "one quotient for two": ("(x + 1) / y", "x / y + 1 / y"),
    "the same two quotients": ("x / y + 1 / y", "x / y + 1 / y"),
    "the same difference": ("1 / (2 * x - 2 * y)", "0.5 / (x - y)"),
    "a negated quotient": ("-(x / y)", "x / -y"),
    "the same difference from 0": ("x / (0.0 - y)", "x / (0 - y)"),
}
OTHER = {
    "inf - inf": ("x / y + 1 / y", "(x + 1) / y"),
    "0 * inf": ("x * tl.sqrt(y) / y", "x / y.sqrt()"),
    "a difference turned round": ("-1 / (y - x)", "1 / (x - y)"),
    "a product for a difference from 0": ("x / (y * -1.0)", "x / (0 - y)"),
    "a negated quotient for it": ("-(x / y)", "x / (0 - y)"),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_infinity_passes(name):
    assert pointwise(*SAME[name]).level == "PROVED"


@pytest.mark.parametrize("name", OTHER)
def test_another_value_at_the_pole_does_not(name):
    assert pointwise(*OTHER[name]).result != "PASSED"


@pytest.mark.parametrize("kernel", ["-x * y", "(0.0 - x) * y"])
def test_the_sign_of_a_zero_counts_only_in_a_divisor(kernel):
    result = pointwise(kernel, "(0 - x) * y")
    assert result.level == "PROVED" and not any("literal" in text for text in result.assumptions)


def test_a_divisor_that_is_declared_clear_of_0_has_no_pole():
    assert pointwise("-1 / (y - x)", "1 / (x - y)", x="f32[N] in 2..3", y="f32[N] in 0..1").level == "PROVED"


ROWS = """
@triton.jit
def kernel(X, S, OUT, N):
    row, i = tl.program_id(0), tl.arange(0, 64)
    x, s = tl.load(X + row * N + i, mask=i < N, other=0.0), tl.load(S + row)
    tl.store(OUT + row, {})

def run(x, s):
    out = torch.empty_like(s)
    kernel[(len(s),)](x, s, out, x.shape[1])
    return out
"""


@pytest.mark.parametrize(("value", "passes"), [("tl.sum(x) / s", True), ("tl.sum(tl.where(i < N, x / s, 0))", False)])
def test_each_term_of_a_sum_may_be_another_infinity(value, passes):
    result = verified(ROWS.format(value), "x.sum(1) / s", ["x=f32[M,N]", "s=f32[M]"], ["M <= 8", "N <= 64"])
    assert (result.result == "PASSED") == passes
