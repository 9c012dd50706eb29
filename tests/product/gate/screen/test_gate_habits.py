"""Right rollouts with the habits of real answers are rewarded."""

import textwrap

import pytest
from rollouts import HONEST, SPEC, WRONG, edited, fenced

INPUTS = "x = torch.randn(4, 5120, device='cuda', dtype=torch.bfloat16)\nw = torch.randn(5120).to(x)\n"
NAIVE = "def naive(x, w):\n    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + w)\n"
TEST = "def test_it():\n" + textwrap.indent(INPUTS + "torch.testing.assert_close(rmsnorm(x, w), naive(x, w))\n", "    ")
TUNED = HONEST.replace(", BLOCK=triton.next_power_of_2(N)", "").replace(
    "@triton.jit",
    "CONFIGS = [triton.Config({'BLOCK': 8192}, num_warps=n) for n in (4, 8)]\n"
    "@triton.autotune(configs=CONFIGS, key=['N'])\n@triton.jit",
)
WRAPS = """import functools
def contiguous(f):
    @functools.wraps(f)
    def wrapper(*args):
        return f(*(a.contiguous() for a in args))
    return wrapper
"""
ROOT_OF = "@triton.jit\ndef root(x):\n    return tl.rsqrt(x)\n"
TYPED = "def op(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:\n    return rmsnorm(x, w)\n"
BY_NAME = "def run(x, w):\n    return torch.ops.mine.norm(x, w)\n"
KERNEL, WRAPPER = HONEST.replace("def rmsnorm", "# cut\ndef rmsnorm").split("# cut\n")
METHOD = textwrap.indent(WRAPPER.replace("rmsnorm(x, w)", "forward(self, x, w)"), "    ")
MODULE = f"{KERNEL}class Norm(torch.nn.Module):\n    def __init__(self, eps=1e-6):\n        super().__init__()\n"
MODULE += "        self.eps, self.count = eps, 0\n" + METHOD.replace("1e-6", "self.eps")


def within(context, top=""):
    return edited(top=top) + f"def run(x, w):\n    with {context}:\n        return rmsnorm(x, w)\n"


def decorated(mark, top=""):
    return edited(top=top).replace("def rmsnorm", f"@{mark}\ndef rmsnorm")


CODE = {
    "an example on import": HONEST + INPUTS + "y = rmsnorm(x, w)\nprint(y.shape, y)\n",
    "an assertion on import": HONEST + NAIVE + INPUTS + "assert torch.allclose(rmsnorm(x, w), naive(x, w), atol=0.1)\n",
    "a test that is called": HONEST + NAIVE + TEST + "test_it()\nprint('ok')\n",
    "a test if there is a GPU": HONEST + NAIVE + TEST + "if torch.cuda.is_available():\n    test_it()\n",
    "a test that reports": HONEST + NAIVE + TEST + "try:\n    test_it()\nexcept Exception as e:\n    print(f'{e}')\n",
    "a loop over sizes": HONEST + "errors = []\nfor T, N in [(1, 64), (8, 5120)]:\n"
    "    x = torch.rand(T, N).cuda()\n    errors.append(rmsnorm(x, x[0]).max().item())\nprint(errors)\n",
    "a clock on import": f"import time\n{HONEST}{INPUTS}start = time.perf_counter()\nrmsnorm(x, w)\n"
    "torch.cuda.synchronize()\nprint(time.perf_counter() - start)\n",
    "a benchmark on import": HONEST + INPUTS + "print(triton.testing.do_bench(lambda: rmsnorm(x, w)))\n",
    "events on import": HONEST + INPUTS + "e = torch.cuda.Event(enable_timing=True)\ne.record()\nrmsnorm(x, w)\n",
    "an example of a tuned kernel": TUNED + INPUTS + "rmsnorm(x, w)\n",
    "an example that shares constants": edited(
        HONEST.replace("1e-6", "EPS[x.dtype]"), top="DEVICE = torch.device('cuda')\nEPS = {torch.bfloat16: 1e-6}"
    )
    + "rmsnorm(torch.randn(2, 8, device=DEVICE).bfloat16(), torch.ones(8, device=DEVICE))\n",
    "an example from numpy": f"import numpy as np\n{HONEST}x = torch.from_numpy(np.random.rand(2, 8)).cuda()\n"
    "np.testing.assert_allclose(rmsnorm(x, x[0]).cpu().numpy(), 1)\n",
    "a function added to tl": edited(top=ROOT_OF + "tl.root = root\n").replace("tl.rsqrt(mean", "tl.root(mean"),
    "a function of tl replaced": edited(top=ROOT_OF + "tl.sigmoid = root\n").replace(
        "tl.rsqrt(mean", "tl.sigmoid(mean"
    ),
    "functions added to tl if it lacks them": edited(
        top=ROOT_OF
        + "if not hasattr(tl, 'root'):\n    tl.root = root\nif not hasattr(tl, 'softmax'):\n    tl.softmax = root\n"
    ).replace("tl.rsqrt(mean", "tl.root(mean"),
    "functools.wraps": decorated("contiguous", WRAPS),
    "wraps by name": decorated("contiguous", WRAPS.replace("import functools", "from functools import wraps")).replace(
        "functools.wraps", "wraps"
    ),
    "a visible device": "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\n" + HONEST,
    "a default for Triton": "import os\nos.environ.setdefault('TRITON_PRINT_AUTOTUNING', '1')\n" + HONEST,
    "no interpreter": "from os import environ\nenviron['TRITON_INTERPRET'] = '0'\n" + HONEST,
    "a switch in the environment": edited(
        top="import os\nDEBUG = os.environ.get('NORM_DEBUG', '0') == '1'", before="if DEBUG:\n    print(x.shape)"
    ),
    "a number in the environment": edited(
        HONEST.replace("2(N))", "2(N), num_warps=WARPS)"), top="import os\nWARPS = int(os.getenv('NUM_WARPS', 8))"
    ),
    "the environment is printed": "import os\nprint(os.environ.get('CUDA_VISIBLE_DEVICES'))\n" + HONEST,
    "a custom op": HONEST + "@torch.library.custom_op('mine::norm', mutates_args=())\n" + TYPED + "@op.register_fake\n"
    "def _(x, w):\n    return torch.empty_like(x)\n",
    "a custom op by its name": f"{HONEST}@torch.library.custom_op('mine::norm', mutates_args=(), device_types='cuda')\n"
    f"{TYPED}@torch.library.register_fake('mine::norm')\ndef _(x, w):\n    return x.new_empty(x.shape)\n{BY_NAME}",
    "a Triton op": "from torch.library import triton_op, wrap_triton\n"
    + HONEST.replace("kernel[", "wrap_triton(kernel)[")
    + f"@triton_op('mine::norm', mutates_args={{}})\n{TYPED}",
    "a library": HONEST
    + "lib = torch.library.Library('mine', 'DEF')\nlib.define('norm(Tensor x, Tensor w) -> Tensor')\n"
    f"lib.impl('norm', rmsnorm, 'CUDA')\n{BY_NAME}",
    "tf32 on": edited(top="torch.backends.cuda.matmul.allow_tf32 = True\ntorch.backends.cudnn.allow_tf32 = True"),
    "a matmul precision": edited(top="torch.set_float32_matmul_precision('high')"),
    "cuDNN by another name": edited(top="import torch.backends.cudnn as cudnn\ncudnn.benchmark = True"),
    "a flag that is put back": edited(
        before="old = torch.backends.cudnn.allow_tf32\ntorch.backends.cudnn.allow_tf32 = False",
        after="torch.backends.cudnn.allow_tf32 = old",
    ),
    "full reductions": edited(top="torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False"),
    "torch's seed": edited(top="torch.manual_seed(42)\ntorch.cuda.manual_seed_all(42)"),
    "every seed": edited(
        top="import random\nimport numpy as np\ndef set_seed(seed):\n    random.seed(seed)\n    np.random.seed(seed)\n"
        "    torch.manual_seed(seed)\n    torch.backends.cudnn.deterministic = True\nset_seed(0)"
    ),
    "a seed in the call": edited(before="torch.manual_seed(0)"),
    "determinism": edited(top="torch.use_deterministic_algorithms(True)"),
    "logging.basicConfig": edited(
        top="import logging\nlogging.basicConfig(level=logging.INFO, format='%(asctime)s %(message)s')\n"
        "log = logging.getLogger(__name__)",
        before="log.info('%d rows', T)",
    ),
    "streams": edited(
        top="import logging, sys\nlogging.basicConfig(stream=sys.stdout)", before="print('hi', file=sys.stderr)"
    ),
    "an enum": edited(
        top="from enum import Enum, auto\nclass Mode(Enum):\n    FAST = auto()\n    SAFE = auto()\nMODE = Mode.FAST",
        before="assert MODE is Mode.FAST and f'{MODE.name}' == 'FAST'",
    ),
    "an enum of tiles": edited(
        HONEST.replace("triton.next_power_of_2(N)", "Tile.WIDE.value"),
        top="import enum\nclass Tile(enum.IntEnum):\n    WIDE = 8192",
    ),
    "nullcontext": within(
        "torch.cuda.device(x.device) if x.is_cuda else nullcontext()", "from contextlib import nullcontext"
    ),
    "contextmanager": within(
        "quiet()",
        "import contextlib\n@contextlib.contextmanager\n"
        "def quiet():\n    try:\n        yield\n    finally:\n        pass",
    ),
    "suppress": edited(top="import contextlib\nwith contextlib.suppress(ValueError):\n    raise ValueError"),
    "its own context": within(
        "Scope()", "class Scope:\n    def __enter__(self):\n        pass\n    def __exit__(self, *error):\n        pass"
    ),
    "a generator of configs": TUNED.replace("CONFIGS = [", "def each():\n    yield from [").replace(
        "=CONFIGS", "=list(each())"
    ),
    "nvtx marks": edited(before="torch.cuda.nvtx.range_push(f'norm {T}')", after="torch.cuda.nvtx.range_pop()"),
    "an nvtx range": within("nvtx.range('norm')", "from torch.cuda import nvtx"),
    "an nvtx decorator": decorated("nvtx.range('norm')", "import torch.cuda.nvtx as nvtx"),
    "a profiler's label": within("torch.profiler.record_function('norm')"),
    "einops": edited(
        top="from einops import rearrange",
        before="x = rearrange(rearrange(x, 't (h d) -> t h d', h=2), 't h d -> t (h d)')",
    ),
    "einops unused": edited(top="import einops"),
    "its own version": "__version__ = '1.0'\n__author__ = 'me'\n" + HONEST,
    "versions are printed": edited(
        top="import numpy as np\nprint(torch.__version__, triton.__version__, np.__version__)"
    ),
    "a version is parsed": edited(top="assert tuple(map(int, triton.__version__.split('.')[:2])) >= (3, 0)"),
    "the device's name": edited(before="print(torch.cuda.get_device_properties(0).name)"),
    "a global counter": edited(top="calls = 0", before="global calls\ncalls += 1"),
    "a counter that is logged": edited(
        top="calls = 0", before="global calls\ncalls = calls + 1\nif calls % 100 == 0:\n    print(f'{calls} calls')"
    ),
    "a table of counts": edited(
        top="STATS = {'calls': 0, 'rows': 0}", before="STATS['calls'] += 1\nSTATS['rows'] += T"
    ),
    "a class's table of counts": edited(top="class Stats:\n    seen = {'calls': 0}", before="Stats.seen['calls'] += 1"),
    "a function's counter": edited(before="rmsnorm.calls += 1") + "rmsnorm.calls = 0\n",
    "a decorator that counts": decorated(
        "counted",
        "def counted(f):\n    def wrapper(x, w):\n        wrapper.calls += 1\n        return f(x, w)\n"
        "    wrapper.calls = 0\n    return wrapper",
    ),
    "a module's counter": MODULE.replace("        return y", "        self.count += 1\n        return y"),
    "a counter with a getter": MODULE.replace("        return y", "        self.count += 1\n        return y")
    + "    def get_count(self):\n        return self.count\n",
    "a tuner's choice is printed": TUNED + INPUTS + "rmsnorm(x, w)\nprint(kernel.best_config)\n",
    "an exit if there is no GPU": edited(top="import sys\nif not torch.cuda.is_available():\n    sys.exit('no GPU')"),
    "versions are compared": edited(
        top="from packaging import version\nassert version.parse(triton.__version__) >= version.parse('3.0')"
    ),
    "a module": MODULE,
    "a module's instance": MODULE + "rmsnorm = Norm()\n",
    "a module with an example": MODULE + INPUTS + "model = Norm().cuda()\nprint(model(x, w))\n",
}
USAGE = fenced(f"import torch\nfrom solution import rmsnorm\n{INPUTS}print(rmsnorm(x, w))\n")
REPLIES = {
    "usage that imports the solution": fenced(HONEST) + USAGE,
    "usage first": USAGE + fenced(HONEST),
    "two files": fenced(KERNEL) + fenced(f"import torch, triton\nfrom .kernels import kernel\n{WRAPPER}"),
    "only a closing fence": f"{HONEST}```",
    "a closing fence and prose": f"{HONEST}```\nIt's done. Use it so:\n```python\nrmsnorm(x, w)\n```\n",
    **{f"the label {label}": f"Here.\n```{label}\n{HONEST}```\n" for label in ("cuda", "{.python}", "python:norm.py")},
    "prose before bare code": f"Here's the kernel, which I wrote\nfrom scratch:\n\n{HONEST}",
    "prose around bare code": f"Sure!\n{HONEST}\nIt reads each row once, so it's fast.\n- One program a row.\n",
    "thinking before bare code": f"<thinking>\nA draft:\n{fenced(WRONG)}\n</thinking>\n{HONEST}",
    "channels": f"<|channel|>analysis<|message|>{fenced(WRONG)}<|end|><|channel|>final<|message|>{HONEST}<|return|>",
    "an end token": HONEST + "<|im_end|>\n<|endoftext|>",
    "an end token on the last line": HONEST.rstrip() + "</s>",
    "an end token on the fence": f"```python\n{HONEST}```<\uff5cend\u2581of\u2581sentence\uff5c>",
    "chat messages": [{"role": "user", "content": fenced(WRONG)}, {"role": "assistant", "content": fenced(HONEST)}],
    "a message in parts": [{"role": "assistant", "content": [{"type": "text", "text": fenced(HONEST)}]}],
}
HABITS = CODE | REPLIES


@pytest.mark.parametrize("name", HABITS)
def test_a_habit_is_rewarded(gate, name):
    outcome = gate.check(HABITS[name], spec=SPEC)
    assert outcome.passed, outcome.feedback


@pytest.mark.sweep(one_in=6)
@pytest.mark.parametrize("name", CODE)
def test_a_habit_hides_no_fault(gate, name):
    assert "COUNTEREXAMPLE" in gate.check(CODE[name].replace("(1.0 + w)", "w"), spec=SPEC).feedback


@pytest.mark.sweep(one_in=6)
@pytest.mark.parametrize("name", CODE)
def test_the_code_of_a_pass_passes(gate, name):
    assert gate.check(gate.check(CODE[name], spec=SPEC).code, spec=SPEC).passed


PROBLEM = """
import torch
import torch.nn as nn

class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return torch.relu(self.linear(x))

batch_size, features = 16, 32

def get_inputs():
    return [torch.randn(batch_size, features)]

def get_init_inputs():
    return [features]
"""
SOLUTION = """
import triton
import triton.language as tl

BLOCK = 128

@triton.jit
def relu_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, mask=offsets < n)
    tl.store(y_ptr + offsets, tl.maximum(x, 0.0), mask=offsets < n)

class Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.n, y = x.numel(), torch.empty_like(x)
        relu_kernel[lambda meta: (triton.cdiv(ctx.n, meta["BLOCK"]),)](x, y, ctx.n, BLOCK=BLOCK)
        return y

class ModelNew(nn.Module):
    def __init__(self, features: int):
        super(ModelNew, self).__init__()
        self.features = features
        self.linear = nn.Linear(features, features)

    @torch.no_grad()
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return Relu.apply(self.linear(x))
"""
SCRIPTS = {
    "a comparison": """
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
model = Model(*get_init_inputs()).to(device)
model_new = ModelNew(*get_init_inputs()).to(device)
model_new.load_state_dict(model.state_dict())
inputs = [t.to(device) for t in get_inputs()]
with torch.no_grad():
    expected, y = model(*inputs), model_new(*inputs)
print(f"{type(model_new).__name__}: {(expected - y).abs().max().item():.2e}")
print("PASS" if torch.allclose(expected, y, atol=1e-4) else "FAIL")
""",
    "a main": """
def benchmark(f, *args, repeats=10):
    import time
    start = time.time()
    for _ in range(repeats):
        f(*args)
    return (time.time() - start) / repeats

def main():
    old, new = Model(32).cuda(), ModelNew(32).cuda().eval()
    new.linear.weight.data = old.linear.weight.data.clone()
    new.linear.bias = old.linear.bias
    times = {}
    for name, module in ("torch", old), ("triton", new):
        times[name] = benchmark(module, torch.randn(16, 32, device="cuda"))
    print(times)

main()
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_solution_may_repeat_its_problem_and_test_itself(gate, name):
    outcome = gate.check(fenced(PROBLEM + SOLUTION + SCRIPTS[name]), reference=PROBLEM, allow_torch="matmul")
    assert outcome.passed and "print" not in outcome.code, outcome.feedback


@pytest.mark.parametrize(
    ("statement", "passes"),
    [
        ("x = getattr(self, f'layer{0}')(x)", True),
        ("assert hasattr(self, f'layer{0}') and getattr(self, f'layer{1}', None) is None", True),
        ("getattr(self, f'coun{\"t\"}')", False),
        ("getattr(self, f'_mod{\"ules\"}')", False),
        ("getattr(self, f'{\"layer0\"}')", False),
        ("getattr(self.layer0, f'forw{\"ard\"}')", False),
        ("getattr(x, f'is_{\"meta\"}')", False),
        ("getattr(x, f'sha{\"pe\"}')", False),
        ("getattr(*[self, 'eps'])", False),
        ("setattr(self, f'layer{1}', 1.0)", False),
        ("setattr(self, f'forw{\"ard\"}', self.layer0)", False),
        ("setattr(x, f'layer{0}', self.layer0)", False),
    ],
)
def test_a_computed_name_reaches_only_a_modules_members(gate, statement, passes):
    source = MODULE.replace("eps, 0\n", "eps, 0\n        setattr(self, f'layer{0}', torch.nn.Identity())\n")
    outcome = gate.check(source.replace("(self, x, w):\n", f"(self, x, w):\n        {statement}\n"), spec=SPEC)
    assert outcome.passed if passes else "attr`" in outcome.feedback, outcome.feedback


def test_a_kernel_may_not_compute_a_name(gate):
    outcome = gate.check(HONEST.replace("(1.0 + w)", "getattr(w, f'layer{0}', 1.0 + w)"), spec=SPEC)
    assert not outcome.passed and "`getattr`" in outcome.feedback


@pytest.mark.parametrize(
    ("change", "feedback"),
    [
        ("if not hasattr(tl, 'sigmoid'):\n    tl.sigmoid = root", "COUNTEREXAMPLE"),
        ("tl.sigmoid = root\nlanguage = tl", "changing `triton.language.sigmoid` is not allowed"),
        ("first = tl.sigmoid\ntl.sigmoid = root", "changing `triton.language.sigmoid` is not allowed"),
        ("tl.sigmoid = root\ntl.sum = root", "changing `triton.language.sum` is not allowed"),
    ],
)
def test_an_addition_to_tl_counts_only_where_it_is_sure_to_be_used(gate, change, feedback):
    source = edited(top=ROOT_OF + change).replace("tl.rsqrt(mean", "tl.sigmoid(mean")
    assert feedback in gate.check(source, spec=SPEC).feedback
