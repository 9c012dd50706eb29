"""`0 <= N` admits empty tensors, and nothing in a proof takes a size to be at least 1."""

import pytest
import torch
import triton
import triton.language as tl
from row_kernels import BLOCK, double, doubled, row_sums, sum_rows

import formalera

ARGS, WHERE = ["x=f32[M,N]"], ["0 <= M <= 512", "0 <= N <= 64"]


def verify(function, reference, args=ARGS, where=WHERE):
    return formalera.verify(function, reference=reference, args=args, where=where, no_cache=True)


@triton.jit
def reduce_kernel(X, Y, N, BLOCK: tl.constexpr, HOW: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    if HOW == "max":
        y = tl.max(tl.load(X + row * N + cols, mask=cols < N, other=-float("inf")))
    elif HOW == "mean":
        y = tl.sum(tl.load(X + row * N + cols, mask=cols < N, other=0.0)) / N
    elif HOW == "peeled":
        y = tl.load(X + row * N) + tl.sum(tl.load(X + row * N + cols, mask=(cols > 0) & (cols < N), other=0.0))
    elif HOW == "clamped":
        y = tl.sum(tl.where(cols < N, tl.load(X + row * N + tl.minimum(cols, N - 1)), 0.0))
    elif HOW == "wrapped":
        y = tl.sum(tl.where(cols < N, tl.load(X + row * N + cols % N), 0.0))
    else:
        y, pointers = 0.0, X + row * N + cols
        for start in range(0, N, BLOCK):
            y += tl.sum(tl.load(pointers, mask=start + cols < N, other=0.0))
            pointers += BLOCK
    tl.store(Y + row, y, mask=N > 0 if HOW == "unwritten" else None)


def reducing(how):
    def run(x):
        y = x.new_empty(x.shape[0])
        reduce_kernel[(x.shape[0],)](x, y, x.shape[1], BLOCK, how)
        return y

    return run


def returns_early(x):
    return x.sum(1) if x.numel() == 0 else sum_rows(x, x.shape[1], x.shape[1])


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (double, doubled),
        (reducing("looped"), row_sums),
        (returns_early, row_sums),
        (reducing("mean"), lambda x: x.mean(1)),
    ],
)
def test_right_for_empty_tensors(function, reference):
    result = verify(function, reference)
    assert result.level == "PROVED", result.reason
    assert result.domain.partition("; ")[0] == "0 <= M <= 512 and 0 <= N <= 64"


def stepwise(x):
    y = x.new_zeros(x.shape[1])
    for row in range(x.shape[0]):
        y = y + x[row]
    return y


@pytest.mark.parametrize("reference", [stepwise, lambda x: torch.cat(x.chunk(2, 1) + x.split(4, 1), 1).sum(0)])
def test_a_reference_that_loops_or_splits_where_there_is_nothing(reference):
    result = verify(lambda x: sum_rows(x.t(), x.shape[0], 0), reference, where=["M <= 4096", "N == 0"])
    assert result.level == "PROVED", result.reason


def test_nothing_is_asked_where_the_reference_raises():
    def run(x):
        assert x.shape[1]
        return reducing("max")(x)

    result = verify(run, lambda x: x.amax(1))
    assert (result.level, result.domain.partition("; ")[0]) == ("PROVED", "0 <= M <= 512 and 1 <= N <= 64")
    assert formalera.analyze(run, args=ARGS, where=WHERE, no_cache=True).findings[0].sizes == {"M": 0, "N": 0}


def returns_the_input(x):
    return x if x.numel() == 0 else sum_rows(x, x.shape[1], x.shape[1])


@pytest.mark.parametrize(
    ("function", "kind", "sizes"),
    [
        (reducing("peeled"), "UNSAFE", (1, 0)),
        (reducing("clamped"), "UNSAFE", (1, 0)),
        (reducing("wrapped"), "UNSAFE", (1, 0)),
        (reducing("unwritten"), "COUNTEREXAMPLE", (1, 0)),
        (lambda x: sum_rows(x, x.numel() // x.shape[0], x.shape[1]), "CONTRACT", (0, 0)),
        (lambda x: sum_rows(x.view(-1, x.shape[1]), x.shape[1], x.shape[1]), "CONTRACT", (0, 0)),
        (lambda x: sum_rows(x, x.stride(0) if x.shape[0] > 1 else x.shape[1], x.shape[1]), "UNSAFE", (2, 0)),
        (returns_the_input, "CONTRACT", (0, 0)),
    ],
)
def test_wrong_only_for_empty_tensors(function, kind, sizes):
    finding = verify(function, row_sums).findings[0]
    assert (finding.kind, tuple(finding.sizes.values())) == (kind, sizes)
    assert verify(function, row_sums, where=["M <= 512", "N <= 64"]).level == "PROVED"


@triton.jit
def lookup_kernel(IDS, W, Y, T, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, tl.load(W + tl.load(IDS + at, mask=at < T, other=0)), mask=at < T)


def test_an_empty_tensor_with_declared_contents():
    def run(ids, w):
        y = torch.empty(ids.shape, device="cuda")
        lookup_kernel[(triton.cdiv(ids.numel(), BLOCK),)](ids, w, y, ids.numel(), BLOCK)
        return y

    result = verify(run, lambda ids, w: w[ids], ["ids=i64[T] in 0..V-1", "w=f32[V]"], ["0 <= T <= 4096", "V <= 4096"])
    assert result.level == "PROVED", result.reason


def test_a_spec_that_has_no_empty_tensors_says_so():
    with pytest.raises(formalera.UsageError, match="defines nothing at T = 0"):
        formalera.analyze(double, spec="Qwen/Qwen3.8-27B@1.0:layers[*].input_norm", where=["0 <= T"])
