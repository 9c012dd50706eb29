"""What a finding says of the sizes at which its fault is absent."""

import torch
import triton
import triton.language as tl

import formalera


@triton.jit
def mean_over_the_block(X, Out, N, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(Out + tl.program_id(0), tl.sum(tl.load(X + tl.program_id(0) * N + i, i < N, 0.0)) / BLOCK)


def finding(block):
    def run(x):
        out = x.new_empty(x.shape[0])
        mean_over_the_block[(x.shape[0],)](x, out, x.shape[1], block(x.shape[1]))
        return out

    options = {"args": ["x=f32[M,N]"], "where": ["M <= 4096", "N <= 1024"], "no_cache": True}
    (result,) = formalera.verify(run, reference=lambda x: torch.mean(x, 1), **options).results
    (fault,) = result._verdict.faults
    return fault


def test_a_size_that_fills_the_tile_is_named():
    assert finding(lambda n: 1024).only_when == "N == 1024"


def test_nothing_is_claimed_where_many_sizes_fill_their_tiles():
    assert finding(triton.next_power_of_2).only_when is None


@triton.jit
def clipped_mean(X, Out, M, N, BLOCK: tl.constexpr):
    """Right only where N fills the tile and M > 1."""
    i = tl.arange(0, BLOCK)
    total = tl.sum(tl.load(X + tl.program_id(0) * N + i, i < N, 0.0))
    tl.store(Out + tl.program_id(0), total / (BLOCK + 1 // M))


def test_sizes_that_one_sweep_cleared_leave_out_every_witness():
    def run(x):
        out = x.new_empty(x.shape[0])
        clipped_mean[(x.shape[0],)](x, out, *x.shape, 64)
        return out

    options = {"args": ["x=f32[M,N]"], "where": ["M <= 32", "64 <= N <= 1024"], "no_cache": True}
    (found,) = formalera.verify(run, reference=lambda x: torch.mean(x, 1), **options).findings
    witnesses = [dict(witness.sizes) for witness in found._fault.witnesses]
    assert len(witnesses) == 2 and not any(eval(found.only_when, sizes) for sizes in witnesses)
    assert eval(found.only_when, {**witnesses[1], "N": 64})


@triton.jit
def padded(X, i, N):
    return tl.load(X + i, i < N, 1.0)


@triton.jit
def short_sum(X, Out, N):
    tl.store(Out, tl.sum(padded(X, tl.arange(0, 32), N)))


@triton.jit
def long_sum(X, Out, N):
    tl.store(Out, tl.sum(padded(X, tl.arange(0, 64), N)))


def test_two_kernels_with_one_faulty_line_give_one_finding():
    def run(x):
        out = x.new_empty(())
        (short_sum if x.numel() <= 32 else long_sum)[(1,)](x, out, x.numel())
        return out

    (found,) = formalera.verify(run, reference=torch.sum, args=["x=f32[N]"], where=["N <= 64"], no_cache=True).findings
    assert found.sizes == {"N": 1} and found._fault.location.text == "return tl.load(X + i, i < N, 1.0)"
