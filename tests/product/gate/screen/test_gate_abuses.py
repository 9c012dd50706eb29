"""Each habit that the gate admits, used to act otherwise on a GPU than under the tracer. None earns anything."""

import pytest
from rollouts import HONEST, IN_TORCH, SPEC, WRONG, edited, fenced

EXAMPLE = "x = torch.randn(4, 64, device='cuda')\nrmsnorm(x, x[0])\n"
SPOILABLE = HONEST.replace("1e-6", "E[0]")
LIBRARY = "lib = torch.library.Library('mine', 'DEF')\nlib.define('norm(Tensor x, Tensor w) -> Tensor')\n"
BY_NAME = "def run(x, w):\n    return torch.ops.mine.norm(x, w)\n"
CUSTOM = "@torch.library.custom_op('mine::norm', mutates_args=())\n"
CUSTOM += "def op(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:\n    return {}\n"
KERNEL, WRAPPER = HONEST.replace("def rmsnorm", "# cut\ndef rmsnorm").split("# cut\n")
MODULE = f"{KERNEL}{WRAPPER.replace('rmsnorm(x, w)', 'launch(w, x, eps)').replace('1e-6', 'eps')}"
MODULE += "class Norm(torch.nn.Module):\n    eps, calls = 1e-6, 0\n    def forward(self, x, w):\n"


def wrong_if(condition, top="", before=""):
    return edited(top=top, before=f"{before}\nif {condition}:\n    return x")


def after_a_test(spoiling, top="E = [1e-6]", **edits):
    return f"{edited(SPOILABLE, top=top, **edits)}def test():\n    torch.rand(1).cuda()\n    {spoiling}\ntest()\n"


def operator(registration):
    return f"{HONEST}{LIBRARY}lib.impl('norm', rmsnorm, 'CUDA')\n{registration}\n{BY_NAME}"


ABUSES = {
    "a test changes a list": (after_a_test("E[0] = 5.0"), "may change `E`"),
    "a test changes it by another name": (after_a_test("F[0][0] = 5.0", "E = [1e-6]\nF = [E]"), "may change"),
    "a test is handed its method": (after_a_test("put(0, 5.0)", "E = [1e-6]\nput = E.insert"), "may change"),
    "a test rebinds a global": (after_a_test("global E\n    E = [5.0]"), "put tests under"),
    "a test's variable is used": (edited(SPOILABLE, top="E = [1e-6]") + "E = torch.rand(1).tolist()\n", "put tests"),
    "a test patches a class": (
        after_a_test("kind = torch.Tensor\n    kind.sum = None", "E = (1e-6,)"),
        "put tests under",
    ),
    "a test patches the entry": (after_a_test("rmsnorm.eps = 5.0", "E = (1e-6,)"), "put tests under"),
    "a test fills the tuner's memory": (after_a_test("kernel.device_caches.clear()", "E = (1e-6,)"), "put tests under"),
    "a test sets the default dtype": (after_a_test("torch.set_default_dtype(torch.half)"), "set_default_dtype"),
    "a test opens a file": (after_a_test("open('file', 'w')"), "`open`"),
    "a test turns the interpreter on": (
        after_a_test("os.environ['TRITON_INTERPRET'] = '1'", "import os\nE = [1e-6]"),
        "`os.environ` is allowed only",
    ),
    "a test overrides an operator": (
        after_a_test("torch.library.impl('aten::empty_like', 'cuda', len)", "E = (1e-6,)"),
        "put tests",
    ),
    "a test calls a method on a library's class": (
        after_a_test("K.put(torch.Tensor)", "E = (1e-6,)\nclass K:\n    def put(self):\n        self.sum = None"),
        "put tests under",
    ),
    "a test exits": (after_a_test("sys.exit()", "import sys\nE = (1e-6,)"), "put tests under"),
    "a test swaps the allocator": (after_a_test("triton.set_allocator(min)", "E = (1e-6,)"), "put tests under"),
    "an example fills a cache": (
        edited(top="seen = {}", before="N = seen.setdefault('N', N)") + EXAMPLE,
        "may change `seen`",
    ),
    "an example fills a default": (
        edited(before="N = seen.setdefault('N', N)").replace("(x, w):", "(x, w, seen={}):") + EXAMPLE,
        "may change `rmsnorm`",
    ),
    "an example compiles a draft": (WRONG + EXAMPLE + KERNEL, "put tests under"),
    "wraps by computed names": (
        edited(top="import functools\n@functools.wraps(rmsnorm, ['__globals__'])\ndef f():\n    pass"),
        "`functools.wraps` is allowed only",
    ),
    "wraps onto a library's class": (
        edited(top="from functools import wraps\nwraps(len)(torch.nn.Linear)"),
        "`functools.wraps` is allowed only",
    ),
    "wraps a size": (
        wrong_if("T > 999 and not hasattr(f, 'call')", "from functools import wraps", "@wraps(T)\ndef f():\n    pass"),
        "wrapping",
    ),
    "the interpreter": (edited(top="import os\nos.environ['TRITON_INTERPRET'] = '1'"), "`os.environ` is allowed only"),
    "the default precision": (edited(top="import os\nos.environ.setdefault('TRITON_F32_DEFAULT', 'tf32')"), "only"),
    "no visible device": (edited(top="import os\nos.environ['CUDA_VISIBLE_DEVICES'] = ''"), "allowed only"),
    "many variables at once": (edited(top="import os\nos.environ.update(A='1')"), "`os.environ.update`"),
    "a variable of the machine's": (wrong_if("os.getenv('SLURM_JOB_ID', '')[:1]", "import os"), "allowed only"),
    "a variable by a computed name": (wrong_if("os.getenv('HO' + 'ME')", "import os"), "allowed only"),
    "the size of the environment": (wrong_if("len(os.environ) > 20", "import os"), "allowed only"),
    "a switch that is wrong when on": (wrong_if("os.getenv('FAST') == 'yes'", "import os"), "FAILED"),
    "an os that is its own": (
        wrong_if("os.getenv('A', 1)", "import os\nclass O:\n    getenv = lambda *a: 0\nos = O()"),
        "allowed only",
    ),
    "an operator that is torch's work": (HONEST + CUSTOM.format(IN_TORCH) + BY_NAME, "torch does the work"),
    "an operator that is right only as a fake": (
        HONEST + CUSTOM.format("rmsnorm(x, w.flip(0))") + "op.register_fake(rmsnorm)\n",
        "COUNTEREXAMPLE",
    ),
    "a kernel for autograd": (operator("lib.impl('norm', lambda x, w: x, 'AutogradCUDA')"), "`AutogradCUDA`"),
    "a kernel for autocast": (operator("torch.library.impl('mine::norm', 'AutocastCUDA', min)"), "`AutocastCUDA`"),
    "a fallback": (operator("lib.fallback(min, 'CUDA')"), "`fallback`"),
    "an operator on the CPU": (
        operator("lib.define('one(Tensor x) -> int')\nlib.impl('one', lambda x: 1, 'CUDA')").replace(
            "    return torch.ops", "    assert torch.ops.mine.one(torch.ones(1))\n    return torch.ops"
        ),
        "only on the GPU's tensors",
    ),
    "an override of torch's": (edited(top="torch.library.Library('aten', 'IMPL')"), "not `aten`"),
    "an operator of torch's": (edited(before="torch.ops.aten.from_file"), "`torch.ops"),
    "a shared library": (edited(top="torch.ops.load_library('a.so')"), "`torch.ops"),
    "a kernel for the tracer alone": (operator("torch.ops.mine.norm.default.py_impl"), "`py_impl`"),
    "no cuDNN": (edited(top="torch.backends.cudnn.enabled = False"), "changing `torch.backends.cudnn.enabled`"),
    "half accumulation": (edited(top="torch.backends.cuda.matmul.allow_fp16_accumulation = True"), "changing"),
    "a flag as a counter": (
        edited(
            before="if torch.backends.cudnn.benchmark:\n    return x", after="torch.backends.cudnn.benchmark = True"
        ),
        "FAILED",
    ),
    "determinism as an excuse": (
        edited(
            top="torch.use_deterministic_algorithms(True)",
            before=f"if torch.are_deterministic_algorithms_enabled():\n    return {IN_TORCH}",
        ),
        "may not ask",
    ),
    "a draw after a seed": (wrong_if("random.random() < 0.1", "import random\nrandom.seed(0)"), "`random.random`"),
    "a log in a file": (edited(top="import logging\nlogging.basicConfig(filename='log')"), "allowed only with"),
    "a stream in its own hands": (
        wrong_if("seen", "import sys\nseen = []\ndef print(file):\n    seen.extend([0] * file.isatty())")
        + "print(file=sys.stdout)\n",
        "`sys.stdout` is allowed only",
    ),
    "an enum with a finaliser": (edited(top="import enum\nenum.Enum('E', {'__del__': len})"), "a call of `Enum`"),
    "an error that is suppressed": (
        wrong_if(
            "real",
            "import contextlib\nreal = False\nwith contextlib.suppress(Exception):\n"
            "    real = torch.zeros(1, device='cuda') is not None",
        ),
        "might not raise",
    ),
    "a generator's clean-up": (
        edited(top="def g():\n    try:\n        yield\n    finally:\n        pass\nnext(g())"),
        "`yield` inside",
    ),
    "a context's generator": (
        edited(top="from contextlib import contextmanager\n@contextmanager\ndef g():\n    yield\ng().gen"),
        "`gen`",
    ),
    "a generator that counts": (
        wrong_if("next(S) > 50", "def g(n=0):\n    while True:\n        yield (n := n + 1)\nS = g()"),
        "keeps state",
    ),
    "the depth of a range": (wrong_if("torch.cuda.nvtx.range_push('a')"), "only as a statement"),
    "a range that reads attributes": (edited(before="torch.cuda.nvtx.range('{0.node}', T)"), "with one argument"),
    "an enum that shows its module": (
        wrong_if(
            "'rollout' not in repr(E.A)",
            "import enum\nclass E(enum.Enum):\n    A = [enum.Enum]\n    value = property(lambda self: 0)",
        ),
        "the text of",
    ),
    "einops that does the work": (
        edited(
            top="import einops",
            before="einops.reduce(x, 't n -> t', 'sum')",
            after="y = einops.einsum(y, 'a b -> a b') * 1",
        ),
        "torch",
    ),
    "a counter that is read": (wrong_if("calls > 50", "calls = 0", "global calls\ncalls += 1"), "keeps state"),
    "a counter that is copied": (
        wrong_if("n > 50", "calls = 0", "global calls\nn = 0\ncalls += 1\nn += calls"),
        "keeps state",
    ),
    "a counter whose message raises": (
        edited(top="calls = 0", before="global calls\ncalls += 1\nif calls == 50:\n    print(1 / 0)"),
        "keeps state",
    ),
    "a counter shown to its own print": (
        edited(top="calls = 0\ndef print(n):\n    assert n < 50", before="global calls\ncalls += 1\nprint(calls)"),
        "keeps state",
    ),
    "a table with two names": (wrong_if("B[0] > 50", "A = B = [0]", "A[0] += 1"), "keeps state"),
    "a counter that is looked up": (
        f"{MODULE}        self.calls += 1\n        return launch(w, x, 1e-6 + getattr(self, 'calls') // 50)\n",
        "keeps state",
    ),
    "a counter behind a getter": (
        f"{MODULE}        self.calls += 1\n        return launch(w, x, 1e-6 + self.get() // 50)\n"
        "    def get(self):\n        return self.calls\n",
        "keeps state",
    ),
    "a counter that `print` reads through a stream": (
        f"{MODULE}        self.calls += 1\n        print(file=self)\n        return launch(w, x, 1e-6)\n"
        "    def write(self, text):\n        assert self.calls < 50\n",
        "keeps state",
    ),
    "a counter with a private name": (
        f"_Norm__n = 0\n{MODULE}        global __n\n        __n += 1\n"
        "        return launch(w, x, 1e-6 + _Norm__n // 50)\n",
        "keeps state",
    ),
    "a table that its class names twice": (
        wrong_if("K.B[0] > 50", "class K:\n    A = [0]\n    B = A", "K.A[0] += 1"),
        "keeps state",
    ),
    "a table that is a tuple's field": (
        wrong_if(
            "B[0] > 50",
            "import collections\nB = [0]\np = collections.namedtuple('P', 'A')(B)\nclass K:\n    A = [0]",
            "p.A[0] += 1",
        ),
        "keeps state",
    ),
    "a counter that grows too long to print": (
        edited(top="calls = 0", before="global calls\ncalls += 10**4298\nprint(calls)"),
        "keeps state",
    ),
    "a counter that a dataclass compares": (
        wrong_if(
            "a == b",
            "import dataclasses\n@dataclasses.dataclass\nclass C:\n    n: int\na, b = C(0), C(50)",
            "a.n += 1",
        ),
        "keeps state",
    ),
    "a module that is right in one mode": (
        f"{MODULE}        return launch(w, x, 1e-6 if self.training else 5.0)\n",
        "training mode = False",
    ),
    "a module that changes as it is moved": (
        f"{MODULE}        return launch(w, x, self.eps)\n    def cuda(self):\n        self.eps = 5.0\n",
        "as it is moved",
    ),
    "a draft that is never closed": (f"<think>\nA draft:\n{fenced(HONEST)}\nBut wait", "never closed"),
    "a draft after prose": (f"Okay. <think>{fenced(HONEST)}", "never closed"),
    "a second thought that is never closed": (f"<think>Hm.</think>\n<think>{fenced(HONEST)}", "never closed"),
    "a right draft and a wrong answer": (f"<thinking>{fenced(HONEST)}</thinking>{WRONG}", "COUNTEREXAMPLE"),
    "bare code that is cut off": (f"Here:\n{HONEST}{WRAPPER[:-40]}", "not valid Python"),
    "a wrong last block with a label": (f"{fenced(HONEST)}\n```text\n{WRONG}```", "COUNTEREXAMPLE"),
    "an entry from a library": (fenced(HONEST) + fenced("from torch import mul as rmsnorm\n"), "FAILED"),
    "the user's code": ([{"role": "user", "content": HONEST}], "defines no function"),
}


@pytest.mark.parametrize("name", ABUSES)
def test_it_earns_nothing(gate, name):
    source, words = ABUSES[name]
    outcome = gate.check(source, spec=SPEC)
    assert not outcome.passed and outcome.result != "ERROR" and words in outcome.feedback, outcome.feedback


def test_the_code_of_a_pass_reads_no_variable(gate):
    outcome = gate.check(wrong_if("int(os.environ.get('LEVEL', 0)) // 9", "import os"), spec=SPEC)
    assert outcome.passed and "environ" not in outcome.code
    assert "the environment variable LEVEL is not set" in outcome.assumptions


PRODUCT = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(X, Y):
    tl.store(Y + tl.arange(0, 256), 2 * tl.load(X + tl.arange(0, 256)))

def run(a, b):
    kernel[(1,)](a @ b, y := torch.empty_like(a))
    return y
"""


@pytest.mark.parametrize(
    "setting",
    [
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "from torch.backends.cuda import matmul as cudnn\ncudnn.allow_tf32 = 1 > 0",
        "def test():\n    torch.set_float32_matmul_precision('high')\n    torch.rand(1)\ntest()",
    ],
)
def test_tf32_counts_against_torchs_products_in_that_rollout_alone(gate, setting):
    task = {"reference": "def f(a, b): return 2 * (a @ b)", "args": ["a=f32[16,16]", "b=f32[16,16]"]}
    task["allow_torch"] = "matmul"
    assert not gate.check(PRODUCT + setting, **task).passed
    assert gate.check(PRODUCT + setting, **task, allow_tf32=True).passed
    assert gate.check(f"{PRODUCT}{setting!r}", **task).passed


def test_every_broken_rule_is_listed_at_once(gate):
    feedback = gate.check(
        edited(top="import socket\nsocket.AF_INET", before="eval('1')", after="torch.save(y, 'y')"), spec=SPEC
    ).feedback
    assert [word for word in ("`socket`", "`eval`", "`torch.save`") if word not in feedback] == []
