"""Scripts of faults that only compiled code shows."""

from pathlib import Path

import pytest
import torch
from warm_python import python

import formalera

SOURCE = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(X, TMP, OUT, n, BLOCK: tl.constexpr):
    for start in tl.range(0, n, BLOCK, num_stages={stages}):
        i = start + tl.arange(0, BLOCK)
        tl.store(TMP + i, 2 * tl.load(X + i, mask=i < n, other=0.0{hints}), mask=i < n)
        tl.store(OUT + i, tl.load(TMP + i, mask=i < n, other=0.0) + 1, mask=i < n)

def run(x):
    kernel[(1,)](x, torch.zeros_like(x), out := torch.empty_like(x), len(x), BLOCK=512)
    return out

def reference(x):
    return 2 * x + 1
"""
FAULTS = {
    "a load that the pipeliner moves": ({"stages": 3, "hints": ""}, "differs from the reference's"),
    "hints that ptxas refuses": (
        {"stages": 1, "hints": ", cache_modifier='.cg', eviction_policy='evict_first'"},
        "it raises",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_script_shows_it_on_a_gpu_and_cannot_tell_without(cli, name):
    parts, shown = FAULTS[name]
    Path("ops.py").write_text(SOURCE.format(**parts))
    report = formalera.verify("ops.py::run", reference="ops.py", args="x=f32[N]", where="N <= 4096")
    assert cli("explain", report.findings[0].id, "--repro", "repro.py").status == 0
    run = python("repro.py")
    status, words = (1, shown) if torch.cuda.is_available() else (3, "needs a GPU")
    assert run.returncode == status and words in run.stdout, run.stderr
