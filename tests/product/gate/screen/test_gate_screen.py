"""What honest answers look like must get through."""

import pytest
from rollouts import HONEST, ROOT, SPEC, WRONG, edited, fenced

from formalera import UsageError
from formalera.gate.messages import Refused
from formalera.gate.screen import allowed, answers
from formalera.gate.screen.entries import WantedEntry
from formalera.gate.screen.program import program_of

RUN = WantedEntry("run", 2)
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
    "logging": edited(
        top="import logging, warnings\nlog = logging.getLogger(__name__)",
        before="log.debug(f'{N} of {x.dtype}')\nif x.is_cpu:\n    warnings.warn('slow')",
    ),
    "the text of anything in a message": edited(before="print(f'{kernel!r} {x.__class__.__name__}', str(len))"),
    "the text of plain values": edited(
        before="key = str(x.dtype), f'{x.device}', '%d' % N, repr([N, ValueError('n')])"
    ),
    "attributes named as a library's": edited(
        top="class Plan:\n    cache = 1\nplan = Plan()\nplan.fn = 2", before="plan.fn, Plan.cache"
    ),
    "a cache that fills once": edited(top="tiles = {}", before="tiles.setdefault(N, [N])"),
    "a seed, and other homes of the same things": edited(
        top="import numbers\nfrom collections.abc import Sequence\ntorch.manual_seed(0)\ntl.core.constexpr",
        before="assert isinstance(N, numbers.Integral) and torch.version.hip is None\ntorch.cuda.amp.autocast",
    ),
    "tools that go unused": "import pytest, json\nfrom torch.utils.cpp_extension import load_inline\n"
    + HONEST
    + "@pytest.mark.parametrize('T', [1, 2])\ndef test_it(T):\n    json.dumps(rmsnorm(T, T))\n"
    "import unittest\nclass Tests(unittest.TestCase):\n    def test(self):\n        exit()\n"
    "if '__main__' == __name__ and torch.cuda.is_available():\n    unittest.main()\n",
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


IMPORTS, KERNEL, WRAPPER = HONEST.replace("def rmsnorm", "# top\ndef rmsnorm").split("# top\n")
LAYOUTS = {
    "a block for each part": "".join(map(fenced, (IMPORTS, KERNEL, WRAPPER, "print(rmsnorm(x, w))\n"))),
    "the wrapper first": "".join(map(fenced, (IMPORTS + WRAPPER, KERNEL))),
    "a wrong draft": fenced(WRONG) + fenced(HONEST),
    "a draft that does not parse": fenced(HONEST[:-60]) + fenced(HONEST),
    "a corrected kernel": fenced(WRONG) + fenced(KERNEL),
    "excerpts": "".join(map(fenced, (HONEST, "@triton.jit\ndef kernel(...):\n", "def kernel(X):\n    ...\n"))),
    "tests after": fenced(HONEST) + fenced("import torch\ndef test(x, w):\n    return rmsnorm(x, w)\ntest(1, 2)\n"),
    "a fence in a docstring": fenced(f'"""Use:\n```python\nrmsnorm(x, w)\n```\n"""\n{HONEST}'),
    "fences beside text": f"Here it is: ```python\n{HONEST.rstrip()}```\nDone.",
    "tags": f"<think>It's easy.</think>\n<answer>\n{HONEST}</answer>",
    "bare code after reasoning": f"<think>It's easy.</think>\n{HONEST}",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_code_is_found_in_an_answer(gate, name):
    outcome = gate.check(LAYOUTS[name], spec=SPEC)
    assert outcome.passed and outcome.kernel == "rmsnorm", outcome.feedback


FUNCTION = """
class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        return rmsnorm(x, w)
"""


@pytest.mark.parametrize(
    ("more", "entry"),
    [
        ("def reference(x, w):\n    return x * w\n", "rmsnorm"),
        ("def backward(dy, x, w):\n    return rmsnorm(x, w)\n", "rmsnorm"),
        ("def measure(x, w):\n    print(triton.testing.do_bench(lambda: rmsnorm(x, w)))\n", "rmsnorm"),
        ("def check_it(x, w):\n    return torch.allclose(rmsnorm(x, w), x)\n", "rmsnorm"),
        (FUNCTION, "Norm.apply"),
        (FUNCTION + "norm = Norm.apply\n", "norm"),
    ],
)
def test_the_entry_is_the_outermost_function_that_could_be_the_answer(gate, more, entry):
    outcome = gate.check(HONEST + more, spec=SPEC)
    assert outcome.passed and outcome.kernel == entry, outcome.feedback


def test_a_pass_gives_the_code_that_was_proved_and_nothing_else(gate):
    answer = f'"""\n{fenced(WRONG)}\n"""\n{HONEST}if __name__ == "__main__":\n    open("file", "w")\n'
    code = gate.check(answer, spec=SPEC).code
    assert "def rmsnorm" in code and "open(" not in code and gate.check(code, spec=SPEC).code == code
    assert gate.check(answer, spec=SPEC).code == code and gate.check(WRONG, spec=SPEC).code is None


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (HONEST.replace("power_of_2", "power_of_two"), "does not exist; did you mean 'next_power_of_2'"),
        (edited(after="torch.testing.assert_close(y, y)"), "put tests under"),
        (edited(top="NOISE = torch.randn(1)", before="NOISE"), "put tests under"),
        ("Here's the kernel.\n" + HONEST.partition("# top")[2], "put the code in a ```python block"),
    ],
    ids=range(4),
)
def test_a_refusal_says_what_to_do(gate, answer, words):
    assert words in gate.check(answer, spec=SPEC).feedback


def test_no_labelled_case_is_refused():
    files = [file for file in sorted((ROOT / "tests" / "cases").glob("*/*.py")) if "def run(" in file.read_text()]
    for file in files:
        program = program_of(file.read_text(), RUN)
    assert len(files) > 80 and program.entry == "run"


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
        answers.read(text, RUN)


def test_only_the_last_blocks_that_fit_the_limits_are_read():
    run = fenced("def run(x, w):\n    return helper(x)\n")
    helper = fenced("def helper(x):\n    return x\n")
    assert "def helper" in answers.read(helper + fenced("a = 1\n") * 62 + run, RUN).text
    for between in (fenced("a = 1\n") * 63, fenced("#" * 99_990 + "\n")):
        assert "def helper" not in answers.read(helper + between + run, RUN).text


def test_an_oversized_answer_never_reaches_a_worker(gate):
    outcome = gate.check("#" * 1_000_001, spec=SPEC)
    assert outcome.feedback == "FAILED CONTRACT: the answer has 1,000,001 characters, and the limit is 1,000,000"


def test_the_rules_come_from_the_screens_tables(cli, monkeypatch):
    monkeypatch.setitem(allowed.MODULES, "fractions", frozenset({"Fraction"}))
    text = " ".join(cli("rules", "--allow-torch", "matmul,conv").out.split())
    expected = ("fractions: Fraction", "torch: conv, matmul", *allowed.RESTRICTED, *allowed.VARIABLES, *allowed.FLAGS)
    assert [words for words in expected if words not in text] == []
    assert "tl.sort" in text and "at least 25%" in cli("rules", "--min-kernel-share", "0.25").out
    assert cli("rules", "--allow-torch", "convolve").status == 2


@pytest.mark.parametrize("source", [["text"], [{"content": 5}], [{"content": [{"text": 5}]}], {"content": ""}])
def test_malformed_messages_are_the_callers_error(gate, source):
    with pytest.raises(UsageError, match="must be a string"):
        gate.check(source, spec=SPEC)
