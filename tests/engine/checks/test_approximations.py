"""Kernels that are not their reference over the reals: within its rounding, within a tolerance, or neither."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice

import formalera
from formalera.engine.checks.approximations import WITHIN_ROUNDING

pytestmark = pytest.mark.usefixtures("elsewhere")


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@triton.jit
def activation(x, y, HOW: tl.constexpr, C: tl.constexpr):
    if HOW == "tanh":
        e = tl.exp(2 * tl.minimum(tl.maximum(x, -C), C))
        return (e - 1) / (e + 1)
    elif HOW == "sigmoid":
        return (x * y) / (1 + tl.exp(-tl.minimum(x, C)))
    elif HOW == "softplus":
        return tl.where(x > C, x * y, tl.log(1 + tl.exp(x)) * y)
    elif HOW == "dead zone":
        return tl.where(tl.abs(x) < C, 0.0, libdevice.tanh(x)) / y
    elif HOW == "gelu":
        return 0.5 * x * (1 + libdevice.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))
    elif HOW == "geglu":
        return (0.5 * y * x) * (1 + libdevice.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))
    elif HOW == "then a sigmoid":
        return tl.sigmoid(activation(x, y, "gelu", C) + y)
    elif HOW == "twice":
        return activation(activation(x, y, "tanh", C) + y, y, "tanh", C)
    elif HOW == "then an exponential":
        return tl.exp(8 * activation(x, y, "gelu", C) + y)
    elif HOW == "quick gelu":
        return x * tl.sigmoid(1.702 * x)
    elif HOW == "spike":
        return tl.where(tl.abs(x - C) < 1e-3, 0.0, libdevice.tanh(x))
    elif HOW == "entropy":
        return x * tl.log(tl.maximum(x, C))
    else:
        return C * x + (1 - tl.full([1], C, tl.float32)) * y


@triton.jit
def rows(X, Y, OUT, N, HOW: tl.constexpr, C: tl.constexpr, THEN: tl.constexpr):
    row, total = tl.program_id(0), tl.zeros([32], tl.float32)
    for start in range(0, N, 32):
        i = start + tl.arange(0, 32)
        x, y = tl.load(X + row * N + i, mask=i < N, other=0.0), tl.load(Y + row * N + i, mask=i < N, other=1.0)
        if THEN == "after a dot":
            total += x * y
        else:
            z = activation(x.to(tl.float32), y.to(tl.float32), HOW, C)
            if THEN == "store":
                tl.store(OUT + row * N + i, z, mask=i < N)
            total += tl.where(i < N - (THEN == "short mean"), z, 0.0)
    if THEN == "after a dot":
        tl.store(OUT + row, activation(tl.sum(total) + 1, 1.0, HOW, C))
    elif THEN != "store":
        tl.store(OUT + row, tl.sum(total) / (1 if THEN == "sum" else N))


def verdict(how, c, reference, then="store", *, x="f32[M,N]", y="f32[M,N]", longest=4096, **options):
    def run(x, y):
        out = torch.empty_like(x) if then == "store" else x.new_empty(x.shape[0])
        rows[(x.shape[0],)](x, y, out, x.shape[1], how, c, then)
        return out

    args, where = [f"x={x}", f"y={y}"], ["2 <= M <= 64", f"2 <= N <= {longest}"]
    options = options or {"reals": True}
    return formalera.verify(
        run, reference=reference, args=args, where=where, no_cache=True, **(options or {"reals": True})
    )


def tanh(x, y):
    return x.tanh()


def gelu(x, y):
    return F.gelu(x)


def geglu(x, y):
    return F.gelu(x) * y


def mean_gelu(x, y):
    return F.gelu(x).mean(1)


def named(*cases):
    ids = [" ".join(str(part) for part in case if isinstance(part, str | float | dict) and part) for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


@pytest.mark.sweep(one_in=4)
@named(
    ("tanh", 9.0, tanh, "store", {}),
    ("tanh", 15.0, lambda x, y: x.tanh().sum(1), "sum", {}),
    ("tanh", 10.0, lambda x, y: ((x * y).sum(1) + 1).tanh(), "after a dot", {}),
    ("tanh", 4.0, tanh, "store", {"x": "bf16[M,N]"}),
    ("tanh", 3.0, tanh, "store", {"x": "f32[M,N] in -3..3.0000001"}),
    ("twice", 10.0, lambda x, y: (x.tanh() + y).tanh(), "store", {}),
    ("sigmoid", 20.0, lambda x, y: F.silu(x) * y, "store", {}),
    ("softplus", 18.0, lambda x, y: F.softplus(x) * y, "store", {}),
    ("blend", 0.999, lambda x, y: 0.999 * x + (1 - 0.999) * y, "store", {}),
)
def test_a_gap_within_rounding_passes(case):
    report = verdict(*case[:4], **case[4])
    assert report.level == "PROVED" and WITHIN_ROUNDING in report.assumptions


@pytest.mark.sweep(one_in=4)
@named(
    ("gelu", 0.0, gelu, "store", {}),
    ("gelu", 0.0, lambda x, y: F.gelu((x * y).sum(1) + 1), "after a dot", {}),
    ("gelu", 0.0, mean_gelu, "mean", {}),
    ("gelu", 0.0, lambda x, y: F.gelu(x).sum(1), "sum", {"longest": 2}),
    ("geglu", 0.0, geglu, "store", {"y": "f32[M,N] in -2..2"}),
    ("then a sigmoid", 0.0, lambda x, y: (F.gelu(x) + y).sigmoid(), "store", {}),
    ("entropy", 1e-5, lambda x, y: torch.xlogy(x, x), "store", {"x": "f32[M,N] in 0..1"}),
)
def test_a_gap_within_the_tolerance_passes(case):
    report = verdict(*case[:4], **case[4], tolerance=1e-3)
    assert report.level == "PROVED" and report.results[0].claim == "tolerance"


@pytest.mark.sweep(one_in=6)
@named(
    ("tanh", 5.0, tanh, "store", {}),
    ("tanh", 10.0, tanh, "store", {"x": "f64[M,N]"}),
    ("spike", 3.3, tanh, "store", {}),
    ("dead zone", 1e-8, lambda x, y: x.tanh() / y, "store", {}),
    ("blend", 0.9999999, lambda x, y: 0.9999999 * x + (1 - 0.9999999) * y, "store", {}),
    ("gelu", 0.0, gelu, "store", {}),
    ("gelu", 0.0, gelu, "store", {"x": "bf16[M,N]"}),
    ("gelu", 0.0, gelu, "store", {"tolerance": 1e-4}),
    ("then an exponential", 0.0, lambda x, y: (8 * F.gelu(x) + y).exp(), "store", {"tolerance": 1e-3}),
    ("quick gelu", 0.0, gelu, "store", {"tolerance": 1e-3}),
    ("geglu", 0.0, geglu, "store", {"tolerance": 1e-3}),
    ("gelu", 0.0, lambda x, y: F.gelu(x).sum(1), "sum", {"tolerance": 1e-3}),
    ("gelu", 0.0, mean_gelu, "short mean", {"tolerance": 1e-3}),
)
def test_a_wider_gap_does_not(case):
    report = verdict(*case[:4], **case[4])
    assert report.result == "FAILED" or "neither proved equal" in report.reason


def test_the_search_looks_where_the_proof_failed():
    assert verdict("spike", 3.3, tanh).result == "FAILED"
