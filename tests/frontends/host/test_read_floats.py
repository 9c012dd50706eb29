"""A float that the host reads may have any value, and a test of a count may go only one way."""

import pytest

import formalera

KERNELS = """
import contextlib, math, torch, triton, triton.language as tl

@triton.jit
def scale_kernel(X, Y, by):
    id = tl.arange(0, 8)
    tl.store(Y + id, tl.load(X + id) * by)

@triton.jit
def fixed_kernel(X, Y, BY: tl.constexpr):
    i = tl.arange(0, 8)
    tl.store(Y + i, tl.load(X + i) * BY)

def scaled(x, by, kernel=scale_kernel):
    kernel[(1,)](x, y := torch.empty_like(x), by)
    return y

def stale(x, s):
    own = s.clone()
    before = own.item()
    own.zero_()
    return scaled(x, before)

def inverse(s):
    return 1 / s.item()

def or_zero(s):
    try:
        return inverse(s)
    except ZeroDivisionError:
        return 0.0

def or_three(s):
    with contextlib.suppress(ValueError):
        math.sqrt(-1 - abs(s.item()))
        return 2.0
    return 3.0

@contextlib.contextmanager
def quietly():
    try:
        yield
    except ValueError:
        pass

@quietly()
def or_none(s):
    math.sqrt(-1 - abs(s.item()))
    return 2.0

@triton.jit
def count_kernel(X, OUT, n, KIND: tl.constexpr):
    i = tl.arange(0, 8)
    count = tl.sum(tl.where(tl.load(X + i) > 0 if KIND == "data" else i < n, 1.0, 0.0))
    tl.store(OUT, (count + 1e9) - 1e9 if KIND == "lost" else count)

@triton.jit
def squares_kernel(X, OUT):
    x = tl.load(X + tl.arange(0, 8))
    tl.store(OUT, tl.sum(x * x))

def squares(x):
    squares_kernel[(1,)](x, out := x.new_empty(()))
    return out

def count(x, n, kind=""):
    count_kernel[(1,)](x, out := x.new_empty(()), n, kind)
    return out
"""


def check(gate, reference, answer, s="f32[1]", **task):
    reference = f"def reference(x, s):\n    return {reference}\n"
    source = f"{KERNELS}\ndef run(x, s):\n    return {answer}\n"
    return gate.check(source, reference=reference, args=["x=f32[8]", f"s={s}"], entry="run", **task)


@pytest.mark.parametrize(
    ("reference", "answer", "result"),
    [
        ("x * s", "scaled(x, s.item())", "PASSED"),
        ("x * s", "scaled(x, float(s))", "PASSED"),
        ("x * s", "scaled(x, float(s[0].detach().item()))", "PASSED"),
        ("x * s", "stale(x, s)", "PASSED"),
        ("x * (1 - 2 * s)", "scaled(x, 1 - s.item() * 2)", "PASSED"),
        ("x / s", "scaled(x, 1 / s.item())", "PASSED"),
        ("x * s.abs().sqrt()", "scaled(x, math.sqrt(abs(s.item())))", "PASSED"),
        ("x * s", "scaled(x, s.item() if isinstance(s.item(), float) else 0.0)", "PASSED"),
        ("x * s", "scaled(x, torch.tensor(s.item(), device=x.device).item())", "PASSED"),
        ("x * s", "scaled(x, -s.item())", "FAILED"),
        ("x * s", "scaled(x, abs(s.item()))", "FAILED"),
        ("x * s", "scaled(x, x[0].item())", "FAILED"),
        ("x * s", "scaled(x, s.bfloat16().item())", "FAILED"),
        ("x * s", "scaled(x, torch.empty_like(s).item())", "FAILED"),
        ("x * s", "scaled(x, s.item() / 0)", "FAILED"),
        ("x * s", "scaled(x, 1.0 if s.item() == 0 else s.item())", "UNKNOWN"),
        ("x * s", "scaled(x, max(s.item(), 0.0))", "UNKNOWN"),
        ("x * s", "scaled(x, int(s.item()))", "UNKNOWN"),
        ("x * s", "scaled(x, s.item() % 1e9)", "UNKNOWN"),
        ("x * s", "scaled(x, math.tanh(s.item()))", "UNKNOWN"),
        ("x * s", "scaled(x, float(str(s.item())))", "UNKNOWN"),
        ("x * s", "scaled(x, s.item(), fixed_kernel)", "UNKNOWN"),
        ("x * (1 / s).masked_fill(s == 0, 0)", "scaled(x, or_zero(s))", "UNKNOWN"),
        ("x * 2", "scaled(x, or_three(s))", "UNKNOWN"),
        ("x * 2", "scaled(x, or_none(s) or 3.0)", "UNKNOWN"),
    ],
)
def test_a_float_that_the_host_reads(gate, reference, answer, result):
    outcome = check(gate, reference, answer)
    assert outcome.result == result, outcome.feedback


def test_it_may_go_on_to_torch(gate):
    assert check(gate, "2 * x + s", "scaled(x, 2.0) + s.item()", allow_torch="add").passed
    assert check(gate, "2 * x + s", "s.item() + scaled(x, 2.0)", allow_torch="add").passed
    assert check(gate, "2 * x + s", "s.item() - scaled(x, 2.0)", allow_torch="*").result == "FAILED"
    assert "not allowed" in check(gate, "2 * x + s", "scaled(x, 2.0) + s.item()").feedback


def test_a_pole_that_the_reference_has_too_is_listed(gate):
    assert any("ZeroDivisionError" in text for text in check(gate, "x / s", "scaled(x, 1 / s.item())").assumptions)


@pytest.mark.parametrize("reals", [False, True])
@pytest.mark.parametrize(
    ("reference", "by", "s", "result"),
    [
        ("x * s", "(math.log(0 * s.item()), s.item())[1]", "", "FAILED"),
        ("x * s", "(1 / s.item(), s.item())[1]", "", "FAILED"),
        ("x * s", "(1 / s.item(), s.item())[1]", "in 1..2", "PASSED"),
        ("x * s", "(math.sqrt(s.item()), s.item())[1]", "", "FAILED"),
        ("x * s", "(math.sqrt(s.item()), s.item())[1]", "in 0..2", "PASSED"),
        ("x * s", "(math.log2(s.item()), s.item())[1]", "in 0..2", "FAILED"),
        ("x * s", "(math.exp(s.item()), s.item())[1]", "", "FAILED"),
        ("x * s", "(s.item() ** 400, s.item())[1]", "", "UNKNOWN"),
        ("x * s", "(s.item() ** -1, s.item())[1]", "", "UNKNOWN"),
        ("x * s", "(1 / (s.half() * s.half()).item(), s.item())[1]", "in 1e-5..1", "UNKNOWN"),
        ("x * s * s", "s.item() ** 2", "", "PASSED"),
        ("x / (s * s + 1e-12)", "1 / (s.item() ** 2 + 1e-12)", "", "PASSED"),
        ("x * s.sqrt()", "math.sqrt(s.item())", "", "PASSED"),
        ("x * s.rsqrt()", "1 / math.sqrt(s.item())", "", "PASSED"),
        ("x * s.log()", "math.log(s.item())", "", "PASSED"),
        ("x * s.log2()", "math.log2(s.item())", "", "PASSED"),
        ("x * s.exp()", "math.exp(s.item())", "", "PASSED"),
        ("x / x.norm()", "1 / math.sqrt(squares(x).item())", "", "PASSED"),
        ("x * s.sigmoid()", "1 / (1 + math.exp(-s.item()))", "", "FAILED"),
        ("x * s.sigmoid()", "1 / (1 + math.exp(-s.item()))", "in -9..9", "PASSED"),
        ("x / s", "(1 / (s.item() - 1), 1 / s.item())[1]", "", "FAILED"),
        ("x / s", "(math.sqrt(s.item()), 1 / s.item())[1]", "", "FAILED"),
    ],
)
def test_python_may_raise_only_where_the_reference_has_no_value(gate, reference, by, s, result, reals):
    outcome = check(gate, reference, f"scaled(x, {by})", f"f32[1] {s}", reals=reals)
    assert outcome.result == result, outcome.feedback
    assert outcome.passed or "on a float from `.item()`" in outcome.feedback


def test_a_choice_in_the_reference_excuses_nothing(gate):
    reference, answer = "x * s.sqrt().where(s >= 0, 0)", "scaled(x, (math.sqrt(s.item()), s.relu().sqrt().item())[1])"
    assert "raises ValueError" in check(gate, reference, answer, allow_torch="*").feedback


@pytest.mark.parametrize("divisor", ["(s.item() + 1e30) - 1e30", "s.item() * 1e-200 * 1e-200 * 1e200 * 1e200"])
def test_to_be_the_references_divisor_over_the_reals_is_not_enough(gate, divisor):
    assert not check(gate, "x / s", f"scaled(x, (1 / ({divisor}), 1 / s.item())[1])").passed


@pytest.mark.parametrize(("by", "result"), [("1 / s.item()", "PASSED"), ("math.log(0 * s.item())", "FAILED")])
def test_without_a_spec_it_is_safe_unless_it_always_raises(tmp_path, by, result):
    (path := tmp_path / "host.py").write_text(f"{KERNELS}\ndef run(x, s):\n    return scaled(x, {by})\n")
    (found,) = formalera.analyze(f"{path}::run", args=["x=f32[8]", "s=f32[1]"]).results
    assert found.result == result
    assert result == "FAILED" or any("some values make it raise" in text for text in found.assumptions)


@pytest.mark.parametrize(
    ("test", "result"),
    [
        ("count(x, 3) > 0", "PASSED"),
        ("count(x, 3).item() != 0", "PASSED"),
        ("count(x, 3)", "PASSED"),
        ("not count(x, 0) > 0", "PASSED"),
        ("count(x, 0) > 0", "FAILED"),
        ("count(x, 3) <= 0", "FAILED"),
        ("count(x, 3, 'data') > 0", "UNKNOWN"),
        ("count(x, 3, 'lost') > 0", "UNKNOWN"),
        ("count(x, 3) > 0 and s > 0", "UNKNOWN"),
    ],
)
def test_a_test_that_goes_one_way_leaves_one_path(gate, test, result):
    outcome = check(gate, "2 * x", f"scaled(x, 2.0 if {test} else 3.0)")
    assert outcome.result == result, outcome.feedback
