"""Configs and sizes that give the same primitives share an analysis. Configs still count one by one."""

import torch
import triton
import triton.language as tl

from formalera import frontends
from formalera.domains.core.dtypes import F32
from formalera.domains.terms import equal, var
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.judge import judge
from formalera.engine.prove.driver import analyses

N = var("N")
SIGNATURE = Signature((Buffer("x", F32, (N,)),), (N,), (N >= 32) & (N <= 4096) & equal(N % 32, 0))


@triton.autotune([triton.Config({"BLOCK": b}, num_warps=w) for b in (32, 64) for w in (1, 2, 4)], key=["n"])
@triton.jit
def unmasked_copy(source, target, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + i, tl.load(source + i), mask=i < n)


def copy(x):
    y = torch.empty_like(x)
    unmasked_copy[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
    return y


def test_one_analysis_stands_for_every_number_of_warps():
    trace = frontends.trace(copy, SIGNATURE)
    assert [len(analysis.labels) for analysis in analyses(trace.plans[0], SIGNATURE)] == [3, 3]
    verdict = judge(trace, SIGNATURE, None)
    assert (verdict.result, verdict.configs_passed, verdict.configs_total) == ("FAILED", 3, 6)
    assert [label.rpartition(",")[0] for label in verdict.faults[0].configs] == [
        f"BLOCK=64, num_warps={warps}" for warps in (1, 2, 4)
    ]


@triton.jit
def unrolled_copy(source, target, n: tl.constexpr):
    for start in tl.static_range(0, n, 1024):
        i = start + tl.arange(0, 1024)
        tl.store(target + i, tl.load(source + i, mask=i < n), mask=i < n)


def test_sizes_that_unroll_to_the_same_trips_share_an_analysis():
    def host(x):
        y = torch.empty_like(x)
        unrolled_copy[(1,)](x, y, len(x))
        return y

    trace = frontends.trace(host, SIGNATURE)
    assert len(list(analyses(trace.plans[0], SIGNATURE))) == 4
    assert judge(trace, SIGNATURE, None).level == "PROVED"
