"""The runner behind the speed term: on a GPU if there is one, and otherwise in Triton's interpreter."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from rollouts import HONEST, SPEC, edited
from triton.runtime.jit import JITFunction

from formalera.engine.ir import serial
from formalera.frontends.launches import compiling
from formalera.frontends.standins.environment.device import stand_in_device
from formalera.gate.messages import GateRequest, GateSettings, RolloutTask
from formalera.timing.measure import inputs
from formalera.timing.runner import Runner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REFERENCE = "def reference(x, w): return (x @ w).relu().sum(1) * 3 / x.shape[0]"
ROLLOUT = """
import torch
import triton
import triton.language as tl

GAIN = tl.constexpr(3)

@triton.jit
def positive(x):
    return tl.maximum(x, 0.0)

@triton.autotune([triton.Config({"BLOCK": n}, num_warps=n // 4) for n in (8, 16)], key=[], reset_to_zero=["Y"])
@triton.jit
def kernel(X, Y, scale, N: tl.int32, BLOCK: tl.constexpr):
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(X + tl.program_id(0) * N + at, mask=at < N, other=0.0).to(tl.float32)
    tl.atomic_add(Y + tl.program_id(0), tl.sum(positive(row)) * GAIN * scale)

def run(x, w):
    product, y = x @ w, torch.zeros(len(x), device=x.device)
    kernel[lambda meta: (len(x), triton.cdiv(24, meta["BLOCK"]))](product, y, 1 / len(x), 24)
    return y.clone()
"""


def errors(timed):
    """Of the first config, and of the last."""
    plan, signature, sizes, allowed = serial.loads(timed, tuple)
    runner = Runner(plan, signature, sizes, allowed, DEVICE)
    scope = {}
    exec(REFERENCE, scope)
    expected = scope["reference"](*inputs(runner, signature))
    for position in 0, -1:
        for choices in runner.choices():
            choices[position]()
        yield float((runner.view(plan.outputs[0]) - expected).abs().max() / expected.abs().max())


def test_a_verified_plan_computes_the_reference_without_the_rollouts_host_code(gate):
    args = {"args": ["x=f32[M,4]", "w=f32[4,24]"], "where": "M <= 64", "allow_torch": "matmul", "time_at": {"M": 5}}
    reply = gate._scorer.reply(
        GateRequest(ROLLOUT, RolloutTask.of({"reference": REFERENCE, **args}), GateSettings(120.0, "h100"))
    )
    assert reply.verdict.level == "PROVED", reply.verdict
    assert "def run" not in reply.timed
    (launch,) = (step for step in serial.loads(reply.timed, tuple)[0].steps if hasattr(step, "variants"))
    assert [variant.options["num_warps"] for variant in launch.variants] == [2, 4]
    environment = {**os.environ, "TRITON_INTERPRET": str(int(DEVICE == "cpu")), "PYTHONPATH": os.pathsep.join(sys.path)}
    options = {"input": reply.timed, "env": environment, "stdout": subprocess.PIPE, "text": True, "check": True}
    first, last = json.loads(subprocess.run([sys.executable, __file__], **options).stdout)
    assert first < 1e-2 and last < 1e-2


def test_a_rebuilt_kernel_gets_through_tritons_front_end(gate):
    source = edited(top="from triton.language.extra import libdevice").replace("tl.rsqrt", "libdevice.rsqrt")
    reply = gate._scorer.reply(GateRequest(source, RolloutTask(SPEC, time_at=(("T", 3),)), GateSettings(120.0, "h100")))
    ((launch,),) = Runner(*serial.loads(reply.timed, tuple), "cpu").choices()
    compiled = []

    def check(kernel, *args, grid, warmup, **options):
        compiling.check(kernel, args, options, None)
        compiled.append(grid)

    with stand_in_device(), mock.patch.object(JITFunction, "run", check):
        launch()
    assert compiled == [(3, 1, 1)]


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_a_pass_is_timed(gate):
    few, many = (gate.check(HONEST, spec=SPEC, time_at={"T": rows}).gpu_seconds for rows in (1, 65536))
    assert 0 < few < many


if __name__ == "__main__":
    print(json.dumps([*errors(sys.stdin.read())]))
