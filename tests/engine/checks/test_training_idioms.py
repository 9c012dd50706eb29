"""Idioms of the kernels that train models, each beside a wrong twin."""

import pytest
from verifying import rows, verified

from formalera.domains.normal.equality.gaps import prove_zero
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, ZERO, all_of, reals, var
from formalera.domains.terms.logic import exists

# A log-sum-exp in two chunks, which torch puts together, and the softmax that a second kernel makes of it.
CHUNKS = """
@triton.jit
def chunk(X, LSE):
    i = tl.program_id(1) * 64 + tl.arange(0, 64)
    x = tl.load(X + tl.program_id(0) * 100 + i, mask=i < 100, other=float("-inf"))
    top = tl.max(x)
    tl.store(LSE + tl.program_id(0) * 2 + tl.program_id(1), top + tl.log(tl.sum(tl.exp(x - top))))

@triton.jit
def weights(X, LSE, OUT):
    row, i = tl.program_id(0), tl.arange(0, 128)
    x = tl.load(X + row * 100 + i, mask=i < 100, other=0.0)
    tl.store(OUT + row * 100 + i, tl.exp(x - tl.load(LSE + row)), mask=i < 100)

def run(x):
    parts, out = x.new_empty(x.shape[0], 2), torch.empty_like(x)
    chunk[(x.shape[0], 2)](x, parts)
    lse = torch.logsumexp(parts, 1)
    weights[(x.shape[0],)](x, lse, out)
    return lse - x[:, 0], out
"""


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [
        ("", "", "PASSED"),
        ("top = tl.max(x)", "top = 0.0", "FAILED"),
        ("tl.exp(x - tl.load(LSE + row))", "tl.exp(x) * tl.exp(-tl.load(LSE + row))", "FAILED"),
    ],
)
def test_a_log_sum_exp_in_chunks(old, new, result):
    reference = "-x.log_softmax(1)[:, 0], x.softmax(1)"
    assert verified(CHUNKS.replace(old, new), reference, ["x=f32[M,100]"], ["M <= 64"]).result == result


# Each state is stored before its step, and the last goes to a tensor of its own.
STATES = """
@triton.jit
def kernel(A, X, OUT, LAST, T):
    state = 0.0
    tl.store(OUT, state)
    for t in range(T):
        state = tl.exp(tl.load(A + t)) * state + tl.load(X + t)
        if t < T - 1:
            tl.store(OUT + t + 1, state)
        else:
            tl.store(LAST, state)

def run(a, x):
    out, last = torch.empty_like(x), x.new_empty(())
    kernel[(1,)](a, x, out, last, x.shape[0])
    return out, last

def scan(a, x):
    out, state = torch.empty_like(x), torch.zeros_like(x[0])
    for t in range(x.shape[0]):
        out[t] = state
        state = a[t].exp() * state + x[t]
    return out, state
"""


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [("", "", "PASSED"), ("OUT, state)", "OUT, 1.0)", "FAILED"), ("LAST, state", "LAST, tl.load(X + t)", "FAILED")],
)
def test_states_that_are_stored_before_their_step(old, new, result):
    assert verified(STATES.replace(old, new), "scan(a, x)", ["a=f32[T]", "x=f32[T]"], ["T <= 64"]).result == result


COLUMN_SUMS = """
@triton.jit
def kernel(X, OUT, M):
    total = tl.zeros([16], tl.float32)
    for row in range(M):
        x = tl.load(X + row * 16 + tl.arange(0, 16))
        x -= tl.sum(x) / 16
        total += x * (1 / tl.sqrt(tl.sum(x * x) / 16 + 1e-5))
    tl.store(OUT + tl.arange(0, 16), total)

def run(x):
    out = x.new_empty(16)
    kernel[(1,)](x, out, x.shape[0])
    return out
"""


def test_a_divisor_in_each_term_is_the_spec_s():
    assert verified(COLUMN_SUMS, "F.layer_norm(x, [16]).sum(0)", ["x=f32[M,16]"], ["M <= 64"], reals=True)


def test_two_points_that_exist_need_not_be_one():
    def somewhere(*tests):
        return exists([k], (k >= 0) & (k < 8) & all_of(reals.compare("<", ZERO, test) for test in tests))

    k, facts = var("k"), Facts.of(TRUE)
    x, y, normal = reals.read("x", [k]), reals.read("y", [k]), Normaliser(ZERO, facts)
    assert prove_zero(normal, facts, ZERO, somewhere(x, y) & ~somewhere(x), TRUE)[0]
    assert not prove_zero(normal, facts, ZERO, somewhere(x) & somewhere(y) & ~somewhere(x, y), TRUE)[0]


def test_a_part_of_a_sum_that_overflows_in_float16():
    body = """
        parts = tl.load(X + i, mask=i < N, other=0.0) * tl.load(Y + i, mask=i < N, other=0.0)
        tl.store(OUT + i, tl.sum(parts.to(tl.float32)), mask=i < N)
    """
    reference = "(x.float() * y.float()).sum(1, keepdim=True).expand_as(x).half()"
    assert [finding.code for finding in rows(body, reference, "f16[M,N]", "f16[M,N]").findings] == ["unstable"]


def test_padding_that_a_soft_cap_makes_finite_is_found_in_a_wide_row():
    source = """
@triton.jit
def kernel(X, OUT):
    i = tl.arange(0, 32768)
    x = 30 * libdevice.tanh(tl.load(X + i, mask=i < 20000, other=float("-inf")) / 30)
    tl.store(OUT, tl.max(x) + tl.log(tl.sum(tl.exp(x - tl.max(x)))))

def run(x):
    out = x.new_empty(())
    kernel[(1,)](x, out, num_warps=32)
    return out
"""
    (finding,) = verified(source, "(30 * (x / 30).tanh()).logsumexp(0)", ["x=f32[20000]"], []).findings
    assert (finding.code, finding._fault.witnesses[0].inputs) == ("wrong-value", "all -10000.0")
