"""What a PASSED relies on is listed, and only that."""

import pytest
import torch
import triton
import triton.language as tl

import formalera


@triton.jit
def square_kernel(A, C, PRECISION: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a = tl.load(A + at)
    tl.store(C + at, tl.dot(a, a, input_precision=PRECISION))


def square(a, precision):
    c = torch.empty_like(a)
    square_kernel[(1,)](a, c, precision)
    return c


@triton.jit
def reload_kernel(X, Y, BARRIER: tl.constexpr, FLIP: tl.constexpr):
    i = tl.arange(0, 1024)
    tl.store(Y + i, tl.load(X + i))
    if BARRIER:
        tl.debug_barrier()
    again = tl.load(Y + (1023 - i if FLIP else i))
    tl.debug_barrier()
    tl.store(Y + i, again * 2)


def reload(x, barrier, flip):
    y = torch.empty_like(x)
    reload_kernel[(1,)](x, y, barrier, flip)
    return y


@pytest.mark.parametrize(("precision", "listed"), [(None, True), ("tf32", True), ("ieee", False)])
def test_tf32(precision, listed):
    result = formalera.analyze(square, args=["a=f32[32,32]", f"precision={precision!r}"], no_cache=True)
    assert result.level == "PROVED"
    assert any("tf32" in assumption for assumption in result.assumptions) == listed


@pytest.mark.parametrize(
    ("barrier", "flip", "kinds"),
    [(False, False, []), (True, False, []), (True, True, []), (False, True, ["RACE"])],
)
def test_reloading_a_store_is_proved_and_not_assumed(barrier, flip, kinds):
    result = formalera.analyze(reload, args=["x=f32[1024]", f"barrier={barrier}", f"flip={flip}"], no_cache=True)
    assert result.result == ("FAILED" if kinds else "PASSED")
    assert [finding.kind for finding in result.findings] == kinds
    assert not result.assumptions
