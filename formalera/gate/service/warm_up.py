"""What the warm parent does once, so that no worker or sandbox has to."""

from __future__ import annotations

import gc
import pickle
import sys
from collections.abc import Collection
from importlib import import_module

from formalera import frontends, specs
from formalera.frontends.backend.builds import ptxas
from formalera.frontends.backend.stages import ptx_version
from formalera.gate.messages import GateRequest, GateSettings, RolloutTask
from formalera.gate.sandbox import jobs, prefault
from formalera.gate.sandbox.confinement import Confinement
from formalera.gate.sandbox.processes import SandboxSetup
from formalera.gate.service import worker

_SAMPLE = """
import torch
import triton
import triton.language as tl

@triton.jit
def sample(x, y, n, pitch, BLOCK: tl.constexpr):
    at = tl.program_id(0) * pitch + tl.arange(0, BLOCK)
    row = tl.load(x + at, mask=tl.arange(0, BLOCK) < n, other=0.0).to(tl.float32)
    tl.store(y + tl.program_id(0), tl.rsqrt(tl.sum(row * row, axis=0) / n + 1.0))

def run(x):
    y = torch.empty(x.shape[0], dtype=x.dtype, device=x.device)
    sample[(x.shape[0],)](x.contiguous(), y, x.shape[1], x.stride(0), BLOCK=triton.next_power_of_2(x.shape[1]))
    return y
"""
_REFERENCE = "def reference(x): return (x.float().square().mean(1) + 1).rsqrt().to(x.dtype)"
_PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = torch.nn.Conv1d(2, 2, 1), torch.nn.Linear(2, 2)

    def forward(self, x):
        return torch.softmax(self.linear(self.convolution(x)).relu() * x.mean(), -1)

class ModelNew(Model):
    pass

def get_inputs():
    return [torch.randn(2, 2, 2)]

def get_init_inputs():
    return []
"""
_LAZY = (
    "torch._dynamo",  # Many shape rules import it, and it cannot load where it cannot write.
    "formalera.domains.normal.equality.residue",  # With Z3.
    "formalera.domains.univariate.gaps",  # With FLINT.
    "numpy.ma",
)
_SAMPLES = (
    (_PROBLEM, RolloutTask(reference=_PROBLEM), "FAILED"),
    (_SAMPLE, RolloutTask(reference=_REFERENCE, args=("x=bf16[M,24]",), where=("M <= 64",)), "PASSED"),
)


def _warm_up() -> bytes:
    """Our own samples go the whole way, so that no fork meets a lazy import or an empty table. Returns the last."""
    for name in _LAZY:
        import_module(name)
    frontends.warm_up()
    specs.spec_ids()
    for gpu in frontends.DEVICES.values():
        ptx_version(gpu.target.capability)
    requests = []

    def unconfined(request: object, seconds: float) -> bytes:
        requests.append(pickle.dumps(request))
        return jobs.run(pickle.loads(requests[-1])).encode()

    for source, task, expected in _SAMPLES:
        verdict = worker.check(GateRequest(source, task, GateSettings(600.0, "h100")), unconfined).verdict
        if verdict.result != expected:
            print(f"formalera gate: a sample of its own is not {expected}: {verdict}", file=sys.stderr)
    return requests[-1]


def prepared(imported: Collection[str]) -> SandboxSetup:
    """`imported` names this process's modules, and grows as more are imported."""
    job = _warm_up()
    confinement = Confinement(imported)
    assembler = Confinement(imported, [str(ptxas(gpu.target.capability)) for gpu in frontends.DEVICES.values()])
    gc.freeze()  # The collector would otherwise write to every page that the forks share.
    # Under another name, the kernel is compiled again.
    spans = prefault.touched_by(lambda: jobs.run(pickle.loads(job.replace(b"sample", b"SAMPLE"))))
    return SandboxSetup(confinement, jobs.run, spans, assembler)
