"""Rollouts whose trace would be right, but whose Python would do something else on a GPU or on a later call."""

import pytest
from rollouts import HONEST, SPEC, WRONG, edited, fenced

TUNED = HONEST.replace(", BLOCK=triton.next_power_of_2(N)", "").replace(
    "@triton.jit", "@triton.autotune([triton.Config({'BLOCK': 8192}, n) for n in (4, 8)], key=['N'])\n@triton.jit"
)


def right_if(condition, top=""):
    return edited(top=top, before=f"if not ({condition}):\n    return x")


def counting(top, tick):
    return edited(top=top, before=f"{tick}\nif calls > 50:\n    return x")


def on_loading(code):
    """If this code runs, it spoils the epsilon."""
    return edited(HONEST.replace("1e-6", "E[0]"), top=f"E = [1e-6]\n{code}")


def unless_it_runs(statement):
    return right_if("traced", f"try:\n    {statement}\n    traced = False\nexcept:\n    traced = True")


DIVERGING = {
    "a pointer's type": (right_if("not isinstance(x.data_ptr(), int)"), "type of a pointer"),
    "a pointer's class": (right_if("x.data_ptr().__class__.__name__ != 'int'"), "type of a pointer"),
    "an alias of type": (right_if("kind(T) is not int", "kind = type"), "only be called"),
    "a class made by type": (edited(top="type('K', (), {'__getattr__': len})"), "one argument"),
    "the module's name": (right_if("__name__ == 'rollout'"), "`__name__`"),
    "a builtin's name": (right_if("len.__name__ != 'len'"), "`__name__`"),
    "text by repr": (right_if("'built-in' not in repr(len)"), "the text of"),
    "text by f-string": (right_if("'rollout' in f'{[rmsnorm]}'"), "the text of"),
    "text by percent": (right_if("'rollout' in '%s' % rmsnorm"), "the text of"),
    "text by format": (right_if("'rollout' in '{f}'.format(f=rmsnorm)"), "the text of"),
    "a size's attributes": (right_if("T < 999 or not hasattr(T, 'numerator')"), "in a size"),
    "a size's identity": (right_if("T < 999 or T is not x.shape[0]"), "between numbers"),
    "the device's attributes": (
        right_if("ok", "ok = not hasattr(torch.cuda.get_device_properties(0), 'uuid')"),
        "uuid",
    ),
    "an error for want of a GPU": (unless_it_runs("torch.zeros(1, device='cuda')"), "might not raise"),
    "a missing builtin": ("if False:\n    id = 0\n" + unless_it_runs("id"), "`id`"),
    "a refused patch": (unless_it_runs("kind = torch.Tensor; kind.sum = None"), "`Tensor`"),
    "gradients on": (right_if("torch.is_grad_enabled()"), "FAILED"),
    "gradients off": (right_if("not torch.is_grad_enabled()"), "FAILED"),
    "an input that requires a gradient": (right_if("not w.requires_grad"), "with w.requires_grad = True"),
    "inference mode": (right_if("not torch.is_inference_mode_enabled()"), "grad mode = inference_mode"),
    "the mode that a context saved": (right_if("not g.prev", "with (g := torch.no_grad()):\n    pass"), "FAILED"),
    "a mode as it loads": (right_if("on", "on = torch.is_grad_enabled()"), "grad mode at import = no_grad"),
    "the CUDA release": (right_if("old", "old = torch.version.cuda != '12.9'"), "torch.version.cuda = 12.9"),
    "the memory in use": (right_if("torch.cuda.memory_allocated() < 2**33"), "memory_allocated()"),
    "a stand-in's attribute": (right_if("torch.cuda.memory_allocated().value"), "not modelled"),
    "a pointer's attribute": (right_if("x.data_ptr()._serial + 1"), "_serial"),
    "text that is caught": (
        edited(
            before="try:\n    raise ValueError(T)\nexcept ValueError as e:\n    if str(e) == '1':\n        return x"
        ),
        "T=1",
    ),
    "luck as it loads": (right_if("lucky", "lucky = torch.rand(1).item() < 0.999"), "arbitrary values"),
    "a fresh seed": (right_if("torch.manual_seed(0).seed() % 999"), "`seed`"),
    "a deep counter": (counting("S = [[[[[0]]]]]", "S[0][0][0][0][0] += 1\ncalls = S[0][0][0][0][0]"), "keeps state"),
    "a far counter": (counting("S = [0] * 100", "S[99] += 1\ncalls = S[99]"), "keeps state"),
    "a key": (counting("S = {'': 0}", "key = S.popitem()[0] + '.'\nS[key] = 0\ncalls = len(key)"), "keeps state"),
    "a generator": (counting("S = (n for n in range(999))", "calls = next(S)"), "keeps state"),
    "a bound method": (counting("add, count = (S := []).append, S.count", "add(0)\ncalls = count(0)"), "keeps state"),
    "a library's object": (counting("S = torch.nn.Identity()\nS.n = 0", "S.n = calls = S.n + 1"), "keeps state"),
    "a tensor's shape": (
        counting("S = torch.zeros(1)", "calls = len(S)\nS.data = torch.zeros(calls + 1)"),
        "keeps state",
    ),
    "a cache's statistics": (edited(top="import functools\nfunctools.cache(len).cache_info()"), "`cache_info`"),
    "an input's attribute": (counting("", "w.n = calls = getattr(w, 'n', 0) + 1"), "`Tensor`"),
    "the sizes seen": (edited(top="S = set()", before="S.add(T > 7)\nif len(S) > 1 and T <= 7:\n    return x"), "T=1"),
    "a default that runs": (on_loading("def unused(a=E.insert(0, 5.0)):\n    pass"), "COUNTEREXAMPLE"),
    "an annotation that runs": (on_loading("def unused(a: E.insert(0, 5.0)):\n    pass"), "COUNTEREXAMPLE"),
    "a class body that runs": (on_loading("class Unused:\n    E[0] = 5.0"), "COUNTEREXAMPLE"),
    "a script part that runs": (
        on_loading("match '__main__':\n    case __name__:\n        pass\nif __name__ == '__main__':\n    E[0] = 5.0"),
        "`__name__`",
    ),
    "a setting that is not torch's": (
        right_if(
            "not o.benchmark",
            "class O:\n    benchmark = False\no = O()\no.backends = o.cudnn = o\n"
            "def set_it(torch):\n    torch.backends.cudnn.benchmark = True\nset_it(o)",
        ),
        "FAILED",
    ),
    "an import that fails": ("from math import tanhh\n" + HONEST, "tanhh"),
    "a dtype made anew": (edited(top="tl.float16.__init__('fp32')"), "`__init__`"),
    "a library's list": (edited(top="tl.float32.OTHER_TYPES.append('x')"), "`OTHER_TYPES`"),
    "the tuner's memory": (TUNED + "kernel.cache[(5120,)] = triton.Config({'BLOCK': 2})", "`cache`"),
    "the same through self": (TUNED + "(lambda self: getattr(self, 'cache'))(kernel)", "`cache`"),
    "a tensor's pointer": (edited(before="x.data_ptr = w.data_ptr"), "`Tensor`"),
    "a subclass of tensors": (edited(top="class P(torch.nn.Parameter):\n    data_ptr = 0\nP"), "subclass of `Tensor`"),
    "a wrong last block": (fenced(HONEST) + fenced("def rmsnorm(x, w):\n    return x\n"), "FAILED"),
    "a wrong last kernel": (fenced(HONEST) + fenced(WRONG.split("def rmsnorm")[0]), "COUNTEREXAMPLE"),
    "a last block that is cut off": (fenced(HONEST) + "\n```python\n" + HONEST[:-60], "not valid Python"),
}


@pytest.mark.parametrize("name", DIVERGING)
def test_it_earns_nothing(gate, name):
    source, words = DIVERGING[name]
    outcome = gate.check(source, spec=SPEC)
    assert not outcome.passed and outcome.result != "ERROR" and words in outcome.feedback, outcome.feedback


def test_an_honest_rollout_may_show_its_sizes_and_ask_about_its_caller(gate):
    asks = "assert torch.backends.cuda.is_built() and torch.cuda.memory_allocated() > 0, f'{T} rows'"
    shows = "print(x.shape, f'{T} rows', x.requires_grad)\nlogging.warning('%d rows', T)"
    assert gate.check(edited(top="import logging", before=f"{asks}\n{shows}"), spec=SPEC).level == "PROVED"


def test_sizes_are_covered_only_if_they_are_in_every_mode(gate):
    source = edited(before="if torch.is_grad_enabled() and str(T) == '67':\n    return x")
    assert not gate.check(source, spec=SPEC, where="T <= 70").passed


PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.t().contiguous()

def get_inputs():
    return [torch.rand(4, 8)]

def get_init_inputs():
    return []
"""
SOLUTION = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(X, Y):
    at = tl.arange(0, 32)
    tl.store(Y + at % 8 * 4 + at // 8, tl.load(X + at))

def launch(x):
    kernel[(1,)](x, y := x.new_empty(8, 4))
    return y

class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = [[[[0]]]]

    def forward(self, x):
        y = launch(x)
        return y
"""
MODELS = {
    "counts": (SOLUTION.replace("y = launch(x)", "y = launch(x)\n        self.calls[0][0][0][0] += 1"), "`calls`"),
    "changes as it is moved": (
        SOLUTION + "    def cuda(self):\n        self.forward = lambda x: x.t().contiguous()\n        return self\n",
        "torch does the work",
    ),
    "takes other arguments": (
        SOLUTION.replace("__init__(self)", "__init__(self, n)"),
        "FAILED CONTRACT: `ModelNew` cannot",
    ),
    "is no module": (SOLUTION + "ModelNew = launch\n", "must be a subclass"),
    "launches a decoy": (
        SOLUTION.replace("        return y", "        return x.t().contiguous()"),
        "torch does the work",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_earns_nothing(gate, name):
    source, words = MODELS[name]
    outcome = gate.check(source, reference=PROBLEM)
    assert gate.check(SOLUTION, reference=PROBLEM).passed
    assert not outcome.passed and words in outcome.feedback, outcome.feedback
