"""Kernels at the edge of a rule, through the whole verifier."""

from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import formalera

DELTANET = Path(__file__).resolve().parents[3] / "kernels/qwen3_8/deltanet.py"


@triton.jit
def copy_rows(X, Y, M, SPECIALISED: tl.constexpr, COUNTS: tl.constexpr):
    for row in tl.range(0, M, 16, warp_specialize=SPECIALISED):
        tile = X.load([row, 0])
        Y.store([row, 0], tile + tl.arange(0, 16)[:, None] if COUNTS else tile)


def verdict(specialised, counts):
    def run(x):
        y = torch.empty_like(x)
        copy_rows[(1,)](*(TensorDescriptor.from_tensor(t, [16, 64]) for t in (x, y)), len(x), specialised, counts)
        return y

    return formalera.analyze(run, args=["x=f32[M,64]"], where=["M <= 4096"], no_cache=True).results[0]


def test_what_the_compiler_is_known_to_get_wrong_is_not_passed():
    assert "can miscompile `warp_specialize=True`" in verdict(True, True).reason
    assert verdict(True, False).result == verdict(False, True).result == "PASSED"


def test_a_recurrence_of_exactly_one_token_is_proved():
    (result,) = formalera.verify(f"{DELTANET}::recurrence", where=["T == 1"], no_cache=True).results
    assert result.level == "PROVED", result.reason


def test_turns_that_would_magnify_a_rounded_pi_are_not_dropped():
    @triton.jit
    def turned(X, Y):
        i = tl.program_id(0)
        tl.store(Y + i, tl.sin(tl.load(X + i) + 6.28319 * i))

    def run(x):
        turned[(len(x),)](x, y := torch.empty_like(x))
        return y

    assert (
        formalera.verify(run, reference=lambda x: x.sin(), args=["x=f32[N]"], where=["N <= 2**20"]).result != "PASSED"
    )
