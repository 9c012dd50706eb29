"""A solution is judged as a harness would build, move, load and call it, and no allowance lets torch do the work."""

import textwrap
from pathlib import Path

import pytest

import formalera

KERNEL = """
import torch, triton, triton.language as tl
from torch import nn

BUILT = [0]

@triton.jit
def multiply(X, W, Y, scale):
    i = tl.arange(0, 8)
    tl.store(Y + i, scale * tl.load(X + i) * tl.load(W + i))

def product(x, w, wrong=False):
    y = torch.empty_like(x)
    multiply[(1,)](x, w, y, 3.0 if wrong else 1.0)
    return y
"""
WEIGHT = "self.w = nn.Parameter(torch.ones(8))"
PROBLEM = f"""
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {WEIGHT}

    def forward(self, x):
        return x * self.w

get_inputs, get_init_inputs = lambda: [torch.randn(8)], lambda: []
"""
TO = "def to(self, *args, **kwargs):\n    self.named = 'dtype' in kwargs\n    return super().to(*args, **kwargs)"
COUNTS = f"{WEIGHT}\nBUILT[0] += 1"


def solution(wrong="False", init=WEIGHT, after="", methods=""):
    body = f"def __init__(self):\n    super().__init__()\n{textwrap.indent(init, '    ')}\n"
    body += f"def forward(self, x):\n    y = product(x, self.w, {wrong})\n    {after}\n    return y\n{methods}\n"
    return f"{KERNEL}\nclass ModelNew(nn.Module):\n{textwrap.indent(body, '    ')}"


# The source, whether the harness copies weights, and the result.
MODULES = {
    "the type of a weight": (solution("type(self.w) is nn.Parameter"), False, "FAILED"),
    "the type of a weight, rightly": (solution("type(self.w) is not nn.Parameter"), False, "PASSED"),
    "a flag that a call clears": (
        solution("not self.w.requires_grad", after="self.w.requires_grad_(False)"),
        False,
        "FAILED",
    ),
    "a flag that a call assigns": (
        solution("not self.w.requires_grad", after="self.w.requires_grad = False"),
        False,
        "FAILED",
    ),
    "a flag that nothing reads": (solution(after="self.requires_grad_(False)"), False, "PASSED"),
    "one way of moving": (solution("getattr(self, 'named', False)", methods=TO), False, "FAILED"),
    "every way of moving": (solution(methods=TO), False, "PASSED"),
    "a narrower `to`": (solution(methods="def to(self, device):\n    return super().to(device)"), False, "PASSED"),
    "the only instance": (solution("BUILT[0] == 1", COUNTS, methods=TO), False, "FAILED"),
    "instances that are only counted": (solution(init=COUNTS), False, "PASSED"),
    "the first instance's weight": (
        solution(init="BUILT[0] += 1\nself.w = nn.Parameter(torch.full((8,), float(BUILT[0] > 1)))"),
        False,
        "FAILED",
    ),
    "a weight that is copied": (solution(init="self.register_buffer('w', torch.zeros(8))"), True, "PASSED"),
    "a weight that is not saved": (
        solution(init="self.register_buffer('w', torch.zeros(8), persistent=False)"),
        True,
        "FAILED",
    ),
    "its own loading": (solution(methods="def load_state_dict(self, given):\n    pass"), True, "UNKNOWN"),
    "a hook on loading": (
        solution(init=f"{WEIGHT}\nself.register_load_state_dict_post_hook(lambda module, keys: None)"),
        True,
        "UNKNOWN",
    ),
}


def verify(source, reference, entry="", **options):
    Path("new.py").write_text(source)
    Path("old.py").write_text(reference)
    return formalera.verify(f"new.py{entry}", reference="old.py", **options)


@pytest.mark.parametrize("name", MODULES)
def test_a_module(name, gate):
    source, copies, result = MODULES[name]
    assert gate.check(source, reference=PROBLEM, copy_weights=copies).result == result
    assert verify(source, PROBLEM, copy_weights=copies).result == result


def test_the_attributes_of_a_weight_outlive_a_call():
    buffer = "self.register_buffer('c', torch.ones(1))"
    assert verify(solution("hasattr(self.w, 'tag')", f"{WEIGHT}\nself.w.tag = 1"), PROBLEM).result == "FAILED"
    later = solution("hasattr(self.c, 'tag')", f"{WEIGHT}\n{buffer}", after="self.c.tag = 1")
    assert verify(later, PROBLEM).result == "FAILED"


@pytest.mark.parametrize(
    ("argument", "where", "falls_back", "result"),
    [
        ("p=P", "P == 0", "True", "FAILED"),
        ("p=P", "0 <= P <= 4", "p == 0", "FAILED"),
        ("p=f32[P]", "P == 0", "True", "FAILED"),
        ("p=f32[P]", "0 <= P <= 4", "len(p) == 0", "PASSED"),
        ("p=1", "", "torch.is_autocast_enabled()", "PASSED"),
    ],
)
def test_when_torch_may_do_the_work(argument, where, falls_back, result, gate):
    source = f"{KERNEL}\ndef run(x, w, p):\n    y = product(x, w)\n    return x * w if {falls_back} else y\n"
    task = {"args": ["x=f32[8]", "w=f32[8]", argument], "where": [where] if where else [], "entry": "run"}
    outcome = gate.check(source, reference="def reference(x, w, p): return x * w", **task)
    assert outcome.result == result and ("torch does the work" in outcome.feedback) == (result == "FAILED")
