"""A scan over chunks equals the scan over tokens."""

import pytest
from verifying import pointwise, verified

CHUNKED = """
@triton.jit
def chunked(Q, K, V, G, S, O, T):
    c, d = tl.arange(0, 16), tl.arange(0, 16)
    state = tl.load(S + d[:, None] * 16 + d[None, :])
    for lo in range(0, T, 16):
        ok, at = lo + c < T, (lo + c[:, None]) * 16 + d[None, :]
        q, k = tl.load(Q + at, ok[:, None], 0.0), tl.load(K + at, ok[:, None], 0.0)
        v, g = tl.load(V + at, ok[:, None], 0.0), tl.load(G + lo + c, ok, 0.0)
        so_far, whole = tl.cumsum(g, 0), tl.sum(g, 0)
        fade = tl.exp(so_far[:, None] - so_far[None, :])
        a = tl.where(c[:, None] >= c[None, :], tl.dot(q, tl.trans(k)) * fade, 0.0)
        tl.store(O + at, tl.dot(a, v) + tl.dot(q, state) * tl.exp(so_far)[:, None], ok[:, None])
        state = state * tl.exp(whole) + tl.dot(tl.trans(k * tl.exp(whole - so_far)[:, None]), v)

def run(q, k, v, g, s):
    o = torch.empty_like(v)
    chunked[(1,)](q, k, v, g, s, o, len(q))
    return o

def by_tokens(q, k, v, g, s):
    o = torch.empty_like(v)
    for t in range(len(q)):
        s = s * g[t].exp() + k[t, :, None] * v[t, None, :]
        o[t] = (q[t, :, None] * s).sum(0)
    return o
"""
CLAMPED = "tl.exp(so_far[:, None] - so_far[None, :])", "tl.exp(tl.minimum(so_far[:, None] - so_far[None, :], 0.0))"
WRONG = {
    "no diagonal": (">= c[None", "> c[None"),
    "a state that does not fade": ("state * tl.exp(whole)", "state"),
    "keys that fade a step too long": ("whole - so_far)", "whole - so_far + g)"),
    "no initial state": ("state = tl.load(", "state = 0 * tl.load("),
}


def checked(source, decays="-1..0"):
    args = ["q=f32[T,16]", "k=f32[T,16]", "v=f32[T,16]", f"g=f32[T] in {decays}", "s=f32[16,16]"]
    return verified(source, "by_tokens(q, k, v, g, s)", args, ["T <= 4096"], allow_tf32=True)


@pytest.mark.parametrize("source", [CHUNKED, CHUNKED.replace(*CLAMPED)], ids=["plain", "clamped"])
def test_chunks_are_proved_for_every_length(source):
    assert checked(source).level == "PROVED"


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_chunk_step_fails(name):
    assert checked(CHUNKED.replace(*WRONG[name])).result == "FAILED"


def test_a_clamp_counts_where_a_state_may_grow():
    assert checked(CHUNKED.replace(*CLAMPED), "-1..0.1").result == "FAILED"


def test_decays_that_are_factored_overflow():
    factored = CHUNKED.replace(CLAMPED[0], "tl.exp(so_far)[:, None] * tl.exp(-so_far)[None, :]")
    assert checked(factored, "-16..0").result != "PASSED"


def test_a_running_sum_may_not_carry_more_than_its_decays():
    shifted = CHUNKED.replace(
        "so_far[:, None] - so_far[None, :]", "(so_far + 3000)[:, None] - (so_far + 3000)[None, :]"
    )
    assert checked(shifted).result != "PASSED"


@pytest.mark.parametrize(("declared", "passes"), [("0..1", True), ("-1e-3..1", False), ("0..1.001", False)])
def test_a_declared_range_makes_a_clamp_idle(declared, passes):
    result = pointwise("tl.minimum(tl.maximum(x, 0.0), 1.0) * y", "x * y", x=f"f32[N] in {declared}")
    assert (result.result == "PASSED") == passes


DIAGONAL = """
@triton.jit
def blocks(X, A):
    block, i = tl.program_id(0), tl.arange(0, 16)
    for j in range(16):
        tl.store(A + (16 * block + i) * 64 + 16 * block + j, tl.load(X + 16 * block + i) * tl.load(X + 16 * block + j))

def run(x):
    a = x.new_zeros(64, 64)
    blocks[(4,)](x, a)
    return a
"""


@pytest.mark.parametrize(("width", "result"), [(16, "PASSED"), (8, "FAILED")])
def test_blocks_on_a_diagonal_are_read_back(width, result):
    same = f"(i := torch.arange(64, device=x.device) // {width})[:, None] == i"
    assert verified(DIAGONAL, f"torch.where({same}, x[:, None] * x, 0)", ["x=f32[64]"], []).result == result
