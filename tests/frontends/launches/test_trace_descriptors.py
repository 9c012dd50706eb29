"""Tensor descriptors that are made on the host."""

import torch
import triton
import triton.language as tl
from hosting import T, signature
from triton.tools.tensor_descriptor import TensorDescriptor

from formalera.domains.core.dtypes import F32
from formalera.domains.terms import const, reals, var
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.engine.judge import judge
from formalera.frontends import BUILDS, trace

MATRIX = signature(T, 32)


@triton.jit
def negate(source, target, ROWS: tl.constexpr):
    corner = [tl.program_id(0) * ROWS, 0]
    target.store(corner, -source.load(corner))


def negated(x, extra=0, kernel=negate, **options):
    y = torch.empty_like(x)
    source = TensorDescriptor(x, [len(x) + extra, x.shape[1]], x.stride(), [8, 32])
    grid = lambda meta: (triton.cdiv(len(x), meta["ROWS"]),)  # noqa: E731
    kernel[grid](source, TensorDescriptor.from_tensor(y, [8, 32]), **options)
    return y


def verdict_of(host):
    at = var("i"), var("j")
    spec = Spec("negate", MATRIX, (SpecOutput("y", F32, (T, const(32)), at, reals.negative(reals.read("x", at))),))
    return judge(trace(host, MATRIX), MATRIX, spec, BUILDS)


def test_a_descriptor_clips_to_its_own_shape():
    assert verdict_of(lambda x: negated(x, ROWS=8)).level == "PROVED"
    assert [fault.kind for fault in verdict_of(lambda x: negated(x, 1, ROWS=8)).faults] == ["UNSAFE"]
    assert verdict_of(lambda x: negated(x, ROWS=16)).result == "FAILED"


def test_a_hook_sets_the_block_shape_for_each_config():
    def resize(arguments):
        arguments["source"].block_shape = arguments["target"].block_shape = [arguments["ROWS"], 32]

    tuned = triton.autotune([triton.Config({"ROWS": rows}, pre_hook=resize) for rows in (4, 16)], key=[])(negate)
    verdict = verdict_of(lambda x: negated(x, kernel=tuned))
    assert (verdict.level, verdict.configs_total) == ("PROVED", 2)


def test_rows_that_are_not_aligned_raise():
    ragged = signature(T, 33)
    halt = trace(lambda x: negated(x, ROWS=8), ragged).plans[0].halt
    assert (halt.kind, "16-byte aligned" in halt.message) == ("contract", True)
