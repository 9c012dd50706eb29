"""A reference's updates, a module's weights and mode, and torch's errors, as they cross the sandbox."""

import pytest

from formalera import UsageError

KERNEL = """
import torch
import triton
import triton.language as tl
from torch import nn

@triton.jit
def multiply(A, B, Y, n):
    i = tl.arange(0, 64)
    tl.store(Y + i, tl.load(A + i, mask=i < n) * tl.load(B + i, mask=i < n), mask=i < n)

def product(a, b, into=None, beyond=0):
    y = torch.empty_like(a) if into is None else into
    multiply[(1,)](a, b, y, a.numel() + beyond)
    return y
"""
MODULE = """
class {name}(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.w = nn.Parameter(torch.{draw}(8, 4))

    def forward(self, x):
        return {times}(self.norm(x), self.w)
"""
PROBLEM = "import torch\nfrom torch import nn\n" + MODULE.format(name="Model", draw="randn", times="torch.mul")
PROBLEM += "def get_inputs(): return [torch.randn(8, 4)]\ndef get_init_inputs(): return []\n"
FUNCTION = {"args": ["a=f16[N]", "b=f16[N]"], "where": ["N <= 32"], "entry": "run"}


def rollout(body):
    return f"{KERNEL}\ndef run(a, b):\n    {body}\n"


def solution(draw):
    return KERNEL + MODULE.format(name="ModelNew", draw=draw, times="product")


def test_an_update_needs_no_leave_and_may_not_be_skipped(gate):
    task = {"reference": "def reference(a, b): return b.mul_(a)", **FUNCTION}
    assert gate.check(rollout("return product(b, a, into=b)"), **task)
    assert "wrong value of b" in gate.check(rollout("return product(b, a)"), **task).feedback


def test_weights_start_alike_unless_they_are_copied(gate):
    task = {"reference": PROBLEM, "allow_torch": "norm"}
    honest, other = (gate.check(solution(draw), **task) for draw in ("randn", "rand"))
    assert (honest.passed, honest.domain.partition("; ")[0]) == (True, "training mode")
    assert other.result == "FAILED" and "w does not start" in other.feedback and "torch.rand(8, 4)" in other.feedback
    copied = gate.check(solution("rand"), **task, copy_weights=True, eval=True)
    assert (copied.passed, copied.domain.partition("; ")[0]) == (True, "evaluation mode")


def test_copy_weights_is_for_problems(gate):
    with pytest.raises(UsageError, match="`copy_weights` is for"):
        gate.check(rollout("return a"), reference="def f(a, b): return a * b", copy_weights=True, **FUNCTION)


def test_a_reference_that_is_not_modelled_hides_no_fault(gate):
    task = {"reference": "def reference(a, b): return a.digamma()", **FUNCTION}
    assert gate.check(rollout("return product(a, b, beyond=1)"), **task).findings[0].kind == "UNSAFE"
    safe = gate.check(rollout("return product(a, b)"), **task)
    assert safe.result == "UNKNOWN" and "digamma is not modelled" in safe.feedback


def test_a_fill_that_overflows_is_not_rewarded(gate):
    task = {"reference": "def reference(a, b): return a * b", **FUNCTION}
    outcome = gate.check(rollout("return product(a, b, torch.full_like(a, -1e9))"), **task)
    assert outcome.result == "FAILED" and "without overflow" in outcome.feedback
