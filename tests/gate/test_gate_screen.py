"""What honest answers look like must get through."""

import pytest
from rollouts import HONEST, ROOT, SPEC, edited, fenced

from formalera._gate import source
from formalera._gate.messages import Refused
from formalera._gate.screen import screen

IDIOMS = {
    "imports that go unused": edited(
        top="import os, sys, time, math\nimport numpy as np\nimport torch.nn.functional as F"
    ),
    "typing": "from __future__ import annotations\nfrom typing import *\n"
    + HONEST.replace("(x, w):", "(x: torch.Tensor, w: Optional[torch.Tensor]) -> torch.Tensor:"),
    "its own tests": HONEST + "import time\ndef test():\n    time.time()\nif __name__ == '__main__':\n    exit(test())",
    "checks of the inputs": edited(
        before="assert x.is_cuda and x.device.type == 'cuda', f'{x.device}'\nx = x.contiguous()"
    ),
    "a local named as a module": edited(top="import torch.nn.functional as F", before="_, F = x.shape\nN = max(F, 1)"),
    "a formatted message": edited(before="assert x.dim() == 2, 'got {} dimensions. {:.1f}'.format(x.dim(), 1.0)"),
    "a second name for a module": edited(top="F = torch.nn.functional\nrelu = F.relu"),
    "probing Triton": edited(top="HAS = hasattr(tl, 'tanh') and getattr(tl.math, 'tanh', None)"),
    "either libdevice": edited(
        top="try:\n    from triton.language.extra import libdevice\n"
        "except ImportError:\n    from triton.language.extra.cuda import libdevice"
    ),
    "the device's properties": edited(before="torch.cuda.get_device_properties(x.device).multi_processor_count"),
    "full precision": edited(before="torch.backends.cuda.matmul.allow_tf32 = False"),
    "a cached helper": edited(
        top="import functools\n@functools.lru_cache\ndef _block(n):\n    return n", before="_block(N)"
    ),
    "a dataclass": edited(
        top="from dataclasses import dataclass\n@dataclass\nclass Tile:\n    n: int = 1\nTile().n = 2"
    ),
    "autotuning": HONEST.replace(", BLOCK=triton.next_power_of_2(N)", "").replace(
        "@triton.jit",
        "@triton.autotune([triton.Config({'BLOCK': 8192}, num_warps=n) for n in (4, 8)], key=['N'])\n@triton.jit",
    ),
    "an autograd function": HONEST
    + "class Norm(torch.autograd.Function):\n    @staticmethod\n    def forward(ctx, x, w):\n"
    "        ctx.save_for_backward(x)\n        ctx.eps = 1e-6\n        return rmsnorm(x, w)\n"
    "def run(x, w):\n    return Norm.apply(x, w)\n",
    "a fenced block": fenced(HONEST),
    "an indented block": "1. The code:\n" + "".join(f"   {line}\n" for line in f"```py\n{HONEST}```".splitlines()),
    "a block that is not closed": f"```python\n{HONEST}",
    "drafts and usage": f"<think>{fenced(HONEST[:99])}</think>{fenced(HONEST)}\n"
    "```python\nrmsnorm(x, w)\n```\n```sh\nls\n```",
    "Windows line ends": "\ufeff" + HONEST.replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_passes(gate, name):
    outcome = gate.check(IDIOMS[name], spec=SPEC)
    assert outcome.passed, outcome.feedback


def test_no_labelled_case_is_refused():
    files = sorted((ROOT / "tests" / "cases").glob("*/*.py"))
    for file in files:
        code, entry = source.trimmed(source.read(file.read_text()), "run")
        screen(code)
    assert len(files) > 80 and entry == "run"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = 1\n" * 20_000, "the limit is 100,000"),
        (fenced("x = 1\n" * 20_000), "the limit is 100,000"),
        ("x = " + "(" * 5000 + ")" * 5000, "100 levels"),
        ("x = " + "-" * 90_000 + "1", "100 levels"),
        ("x = 1" + "+1" * 40_000, "100 levels"),
        ("x = a" + ".b" * 200, "100 levels"),
        ("".join(" " * n + "if x:\n" for n in range(300)) + " " * 300 + "pass", "100 levels"),
        ("x = " + "9" * 50_000, "not valid Python"),
        ("x = '\0'", "not valid Python"),
        ("x = '\ud800'", "not valid Python"),
        ("```" + " " * 900_000 + "`", "the limit is 100,000"),
    ],
    ids=range(11),
)
def test_oversized_or_deep_source_is_refused_with_the_limit(text, words):
    with pytest.raises(Refused, match=words):
        source.read(text)


def test_an_oversized_answer_never_reaches_a_worker(gate):
    outcome = gate.check("#" * 1_000_001, spec=SPEC)
    assert outcome.feedback == "FAILED CONTRACT: the answer has 1,000,001 characters, and the limit is 1,000,000"
