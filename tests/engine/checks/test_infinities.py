"""An input may be infinite if its range says so, and where a reference gives an infinity, so must the kernel."""

import numpy as np
import pytest
from verifying import pointwise, rows, shown, verified

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, reals, var
from formalera.domains.terms.logic import exists
from formalera.engine.refute.replay import Inputs, Pattern
from formalera.engine.refute.replay.patterns import MASKED_PATTERNS, PATTERNS
from formalera.runtime.errors import UsageError
from formalera.targets.shapes import parse_signature

MASK = "f32[N] in -inf..0"
GUARD = 'tl.where(new == float("-inf"), 0.0, new)'
ONLINE = """
m, l = float("-inf"), 0.0
for s in range(0, N, 64):
    v = tl.load(X + s + i, mask=s + i < N, other=0.0) + tl.load(Y + s + i, mask=s + i < N, other=float("-inf"))
    new = tl.maximum(m, tl.max(v))
    shift = {}
    m, l = new, l * tl.exp(m - shift) + tl.sum(tl.exp(v - shift))
for s in range(0, N, 64):
    v = tl.load(X + s + i, mask=s + i < N) + tl.load(Y + s + i, mask=s + i < N)
    tl.store(OUT + s + i, tl.exp(v - m) / l, mask=s + i < N)
"""
ATTENTION = """
@triton.jit
def kernel(Q, K, V, B, OUT, M, N):
    r, d = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, 16)
    q = tl.load(Q + r * 16 + d[None, :], mask=r < M, other=0.0)
    m, l, acc = tl.full([16], float("-inf"), tl.float32), tl.zeros([16], tl.float32), tl.zeros([16, 16], tl.float32)
    for s in range(0, N, 32):
        c = s + tl.arange(0, 32)
        k = tl.load(K + c[None, :] * 16 + d[:, None], mask=c[None, :] < N, other=0.0)
        v = tl.load(V + c[:, None] * 16 + d[None, :], mask=c[:, None] < N, other=0.0)
        b = tl.load(B + r * N + c[None, :], mask=(r < M) & (c[None, :] < N), other=float("-inf"))
        z = tl.dot(q, k, input_precision="ieee") * 0.25 + b
        new = tl.maximum(m, tl.max(z, 1))
        shift = {}
        p, a = tl.exp(z - shift[:, None]), tl.exp(m - shift)
        m, l, acc = new, l * a + tl.sum(p, 1), acc * a[:, None] + tl.dot(p, v, input_precision="ieee")
    tl.store(OUT + r * 16 + d[None, :], acc / tl.where(l == 0, 1.0, l)[:, None], mask=r < M)

def run(q, k, v, b):
    out = torch.empty_like(q)
    kernel[(triton.cdiv(q.shape[0], 16),)](q, k, v, b, out, q.shape[0], k.shape[0])
    return out
"""


def in_row(kernel, reference, **options):
    *steps, value = kernel.split("; ")
    loads = "x, y = tl.load(X + i, mask=i < N, other=0), tl.load(Y + i, mask=i < N, other=0)"
    return rows("\n".join([loads, *steps, f"tl.store(OUT + i, {value}, mask=i < N)"]), reference, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f32[N] in inf..inf", "not the other way round"),
        ("f32[N] in 0..-inf", "not the other way round"),
        ("f32[N] in 0..1e999", "written inf or -inf"),
        ("i32[N] in 0..inf", "has no infinities"),
        ("f8e4m3[N] in -inf..0", "has no infinities"),
    ],
)
def test_a_range_that_cannot_be(text, message):
    with pytest.raises(UsageError, match=message):
        parse_signature([f"x={text}"])


def test_drawn_inputs_keep_their_range_and_agree_with_their_flags():
    signature = parse_signature(["x=f16[M,N] in -inf..-2", "y=f32[M,N] in -inf..inf", "z=f32[M,N]"])
    sizes, at = {var("M"): 4, var("N"): 32}, np.indices((4, 32))
    assert signature.sizes == tuple(sizes)
    for pattern in (*MASKED_PATTERNS, *PATTERNS):
        inputs = Inputs(signature, sizes, pattern)
        x, y, z = (inputs.read(name, at) for name in "xyz")
        assert inputs.legal and np.all(x <= -2) and not np.any(np.isnan(y)) and np.all(np.isfinite(z))
        assert np.array_equal(inputs.read("isneginf(x)", at), np.isneginf(x))
        assert np.array_equal(inputs.read("isposinf(y)", at), np.isposinf(y))
        assert pattern not in MASKED_PATTERNS or 0 < np.mean(np.isinf(x)) < 1
    assert all(np.all(Inputs(signature, sizes, Pattern("", "least")).read(name, at) == -np.inf) for name in "xy")


def test_what_holds_at_no_element_fails_at_each():
    i, j, k, n = map(var, "ijkN")

    def live(index):
        return reals.read("mask", [index], Sort.INT) >= 1

    none = Facts.of(~exists([j, k], (j >= 0) & (j < 64) & (k >= 0) & (64 * k + j < n) & live(64 * k + j)))
    assert none.proves(~exists([i], (i >= 0) & (i < n) & live(i)))
    assert not none.proves(~exists([i], (i >= 0) & (i <= n) & live(i)))


@pytest.mark.parametrize(("shift", "result"), [(GUARD, "PASSED"), ("new", "FAILED")], ids=["guarded", "unguarded"])
def test_an_online_softmax_must_guard_an_empty_block(shift, result):
    assert rows(ONLINE.format(shift), "(x + y).softmax(1)", y="f32[M,N] in -inf..0", most=1024).result == result


@pytest.mark.sweep(keep=lambda result: result == "PASSED")
@pytest.mark.parametrize(("shift", "result"), [(GUARD, "PASSED"), ("new", "FAILED")], ids=["guarded", "unguarded"])
def test_so_must_attention(shift, result):
    args = ["q=f32[M,16]", "k=f32[N,16]", "v=f32[N,16]", "b=f32[M,N] in -inf..0"]
    reference = "(q @ k.t() * 0.25 + b).softmax(1) @ v"
    assert verified(ATTENTION.format(shift), reference, args, ["M <= 256", "N <= 1024"]).result == result


@pytest.mark.parametrize(
    ("kernel", "reference", "y", "shows"),
    [
        ("x + 0 * y", "x + 0", "f32[N] in 0..inf", "kernel nan"),
        ("tl.where(y == float('-inf'), 0.0, x + y)", "x + y", MASK, "kernel 0, spec -inf"),
        ("tl.where(y == 0, 0.0, x / y)", "x / y", "f32[N]", "inf"),
        ("x / tl.where(y == 0, 1.0, y)", "x / y", "f32[N]", "inf"),
        ("tl.where(y == 0, float('nan'), x / y)", "x / y", "f32[N]", "kernel nan"),
        ("r = x / y; tl.where(tl.abs(r) == float('inf'), 0.0, r)", "x / y", "f32[N]", "kernel 0"),
        ("tl.where(x == 0, 0.0, tl.rsqrt(x))", "x.rsqrt()", "f32[N]", "kernel 0, spec inf"),
        ("tl.where(x == 0, 0.0, tl.log(x))", "x.log()", "f32[N]", "kernel 0, spec -inf"),
    ],
)
def test_an_infinity_that_is_lost(kernel, reference, y, shows):
    result = pointwise(kernel, reference, y=y)
    assert result.result == "FAILED" and shows in shown(result)


def test_over_the_reals_a_division_by_zero_asks_nothing():
    assert pointwise("tl.where(y == 0, 0.0, x / y)", "x / y", reals=True).result == "PASSED"


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        ("x * (1 / y)", "x / y"),
        ("tl.where(x == 0, 0.0, x / y)", "x / y"),
        ("tl.where(x == 0, 0.0, x / tl.abs(x))", "x / x.abs()"),
        ("r = x * (1 / y); tl.where(x > 0, r, 0.5 * r)", "torch.where(x > 0, x / y, 0.5 * (x / y))"),
    ],
)
def test_an_infinity_that_is_kept(kernel, reference):
    assert pointwise(kernel, reference).result == "PASSED"


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize(
    ("kernel", "reference", "y"),
    [
        ("n = tl.sqrt(tl.sum(x * x)); x / tl.where(n == 0, 1.0, n)", "x / x.norm(dim=1, keepdim=True)", "f32[M,N]"),
        ("n = tl.max(tl.abs(x)); x / tl.where(n == 0, 1.0, n)", "x / x.abs().amax(1, keepdim=True)", "f32[M,N]"),
        (
            "s = tl.sum(x * x) / N; tl.where(s > 0, x * tl.rsqrt(s), 0.0) * y",
            "x * x.pow(2).mean(1, keepdim=True).rsqrt() * y",
            "f32[M,N]",
        ),
        (
            "s = tl.sum((y != 0).to(tl.float32)); x - tl.sum(tl.where(y != 0, x, 0.0)) / tl.where(s == 0, 1.0, s)",
            "x - (x * y).sum(1, keepdim=True) / y.sum(1, keepdim=True)",
            "bool[M,N]",
        ),
        (
            "v = tl.where(i < N, x + y, float('-inf')); new = tl.max(v); "
            f"e = tl.exp(v - {GUARD}); s = tl.sum(e); e / tl.where(s == 0, 1.0, s)",
            "(x + y).softmax(1)",
            "f32[M,N] in -inf..0",
        ),
    ],
    ids=["norm", "amax", "rms", "masked mean", "softmax"],
)
def test_a_guard_where_the_reference_is_zero_over_zero(kernel, reference, y):
    assert in_row(kernel, reference, y=y).result == "PASSED"


def test_the_same_guard_on_another_tensor():
    result = in_row("n = tl.sqrt(tl.sum(y * y)); x / tl.where(n == 0, 1.0, n)", "x / y.norm(dim=1, keepdim=True)")
    assert result.result == "FAILED" and "inf" in shown(result)
