import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from formalera.cli.commands import main
from formalera.engine.system.processes import forked

KERNELS = """\
import os, signal, sys, time

import torch
import triton
import triton.language as tl

import formalera


@triton.jit
def double_kernel(X, Y, n, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if MASKED:
        x = tl.load(X + i, mask=i < n)
    else:
        x = tl.load(X + i)
    tl.store(Y + i, x * 2, mask=i < n)


def double(x, masked=True, block=64):
    y = torch.empty_like(x)
    double_kernel[(triton.cdiv(x.numel(), block),)](x, y, x.numel(), masked, block)
    return y


vector = formalera.shapes("x=f32[N]", where="N <= 4096")
"""

BODIES = {
    "safe": "return double(x)",
    "unsafe": "return double(x, masked=False)",
    "hangs": "time.sleep(3600)",
    "crashes": "signal.raise_signal(signal.SIGKILL)",
    "quits": "os._exit(0)",
    "exits": "sys.exit(0)",
    "prints": "print('from python'); os.write(1, b'from c'); return double(x)",
}


@pytest.fixture
def write_kernels():
    """Writes a file with a marked function for each name. What follows `_` only tells two of a kind apart."""

    def write(*names, file="ops.py", top=""):
        functions = [f"\n\n@vector\ndef {name}(x):\n    {BODIES[name.partition('_')[0]]}\n" for name in names]
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text(top + KERNELS + "".join(functions))
        return Path(file)

    return write


@pytest.fixture
def faults():
    """A copy of faulty_kernels.py. It gives the TARGET for each function named."""
    Path("faults.py").write_text((Path(__file__).parents[1] / "support" / "faulty_kernels.py").read_text())
    return lambda *names: [f"faults.py::{name}" for name in names]


@pytest.fixture
def backward_in_workers():
    import torch

    if os.waitpid(forked(lambda: torch.ones(1, requires_grad=True).backward()), 0)[1]:
        pytest.skip("an earlier test has started autograd's threads for a GPU, which a fork cannot use")


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs the command line in this process, which has torch imported already."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["formalera", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capfd.readouterr()
        results = json.loads(out)["results"] if "--json" in words and stop.value.code != 2 else None
        return SimpleNamespace(status=stop.value.code, out=out, err=err, results=results)

    return run
