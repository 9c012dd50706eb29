"""What host code asks that can differ in use is traced with each answer, and each Plan says which it had."""

import textwrap

import pytest
import torch
from hosting import argument, copy, signature

from formalera.domains.core.limits import LIMITS
from formalera.frontends import load_module, trace

HEAD = """
import os, torch
from torch import is_grad_enabled
from hosting import copy

class Needs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen):
        seen.append(ctx.needs_input_grad[0])
        return x.clone()

def needs(x):
    Needs.apply(x, seen := [])
    return seen[0]
"""
GRAD = "x.requires_grad = True"
# Each is false in the usual circumstances, and true in these.
QUESTIONS = {
    "x.requires_grad": GRAD,
    "x[1:].requires_grad": f"grad mode = enable_grad, {GRAD}",
    "needs(x)": GRAD,
    "x.grad_fn is not None": f"{GRAD}, x.is_leaf = False",
    "not x.is_leaf": f"{GRAD}, x.is_leaf = False",
    "x.grad is not None": "x.grad = a tensor",
    "x._base is not None": "x._base = a tensor",
    "(base := x[1:]._base) is not x and base is not None": "x._base = a tensor",
    "x[1:]._base is None": "x.is_inference() = True",
    "(x[None] @ x[:, None]).t().dtype != x.dtype": "torch.is_autocast_enabled() = True",
    "x.output_nr": "x.output_nr = 1",
    "isinstance(x, torch.nn.Parameter)": "the inputs are nn.Parameters = True",
    "x.device.index": "the GPU's index = 1",
    "torch.empty_like(x).get_device()": "the GPU's index = 1",
    "torch.cuda.current_device()": "the GPU's index = 1",
    "torch.cuda.current_stream().cuda_stream": f"torch.cuda.current_stream().cuda_stream = {1 << 46}",
    "x._version > 5": "x._version = 6",
    "x.is_inference()": "x.is_inference() = True",
    "torch.empty_like(x).is_inference()": "grad mode = inference_mode",
    "not torch.is_grad_enabled()": "grad mode = no_grad",
    "not is_grad_enabled()": "grad mode = no_grad",
    "not torch.autocast('cpu')(torch.is_grad_enabled)()": "grad mode = no_grad",
    "torch.is_inference_mode_enabled()": "grad mode = inference_mode",
    "torch.is_autocast_enabled()": "torch.is_autocast_enabled() = True",
    "torch.get_autocast_dtype('cuda') == torch.bfloat16": "torch.get_autocast_dtype('cuda') = bfloat16",
    "torch.compiler.is_compiling()": "torch.compiler.is_compiling() = True",
    "torch.are_deterministic_algorithms_enabled()": "torch.are_deterministic_algorithms_enabled() = True",
    "torch.backends.cuda.matmul.allow_tf32": "torch.get_float32_matmul_precision() = high",
    "torch.backends.cudnn.benchmark": "torch.backends.cudnn.benchmark = True",
    "torch.version.cuda == '12.9'": "torch.version.cuda = 12.9",
    "torch.__version__.endswith('cu129')": "torch.version.cuda = 12.9",
    "torch.cuda.device_count() > 1": "torch.cuda.device_count() = 2",
    "torch.cuda.mem_get_info()[0] / 2**30 < 2": f"torch.cuda.mem_get_info()[0] = {2**31 - 1}",
    "2**30 < torch.cuda.memory_allocated() < 2**30 + 2": f"torch.cuda.memory_allocated() = {2**30 + 1}",
    "os.environ.get('FORMALERA_SWITCH', '').lower() == 'fast'": "os.environ['FORMALERA_SWITCH'] = fast",
}
SETTLED = [
    "torch.cuda.is_available() and torch.cuda.is_initialized()",
    "torch.backends.cuda.is_built() and torch.backends.cudnn.is_available()",
    "torch.version.cuda is not None and torch.version.hip is None and 'cpu' not in torch.__version__",
    "torch.cuda.memory_allocated() > 0 and torch.cuda.device_count() > 0",
    "not x.detach().requires_grad",
    "x.device.index == torch.cuda.current_device() == torch.empty(1, device=x.device).get_device()",
    "not torch.no_grad()(lambda: torch.is_grad_enabled())()",
    "print(f'{torch.cuda.max_memory_allocated() / 2**20:.1f} MiB') is None",
]


def traced(tmp_path, asked, top="", reloads=False):
    body = textwrap.indent(f"copy[(1,)](x, x, 1 if {asked} else 0)", "    ")
    (file := tmp_path / "host.py").write_text(f"{HEAD}{top}\ndef run(x):\n{body}\n")
    reload = (lambda: load_module(file).run) if reloads else None
    return trace(load_module(file).run, signature(8), reload=reload).plans


def outcomes(plans):
    """The first Plan has the usual answers."""
    return [(plan.halt or argument(plan), str(plan.circumstances) if n else "") for n, plan in enumerate(plans)]


@pytest.mark.parametrize("asked", QUESTIONS)
def test_each_answer_is_traced(asked, tmp_path):
    assert outcomes(traced(tmp_path, asked))[:2] == [(0, ""), (1, f"with {QUESTIONS[asked]}")]
    assert torch.is_grad_enabled() and not torch.backends.cudnn.benchmark and not torch.is_autocast_enabled()


@pytest.mark.parametrize("asked", SETTLED)
def test_an_answer_that_no_user_gets_is_not(asked, tmp_path):
    assert outcomes(traced(tmp_path, asked)) == [(1, "")]


def test_code_that_asks_nothing_is_called_three_times(capsys):
    trace(lambda x: (print("called"), copy[(1,)](x, x, 8)), signature(8))
    assert capsys.readouterr().out.count("called") == 3


def test_an_answer_that_is_cached_is_asked_again(tmp_path):
    plans = traced(tmp_path, "S.setdefault(0, x.requires_grad)", "S = {}")
    later = f"with the first call's answers = ({GRAD}); in call 2"
    assert outcomes(plans) == [(0, ""), (1, f"with {GRAD}"), (1, later)]


@pytest.mark.parametrize("asked", ["x.requires_grad", "torch.is_grad_enabled()", "torch.is_autocast_enabled()"])
def test_a_cache_is_read_under_other_answers_than_it_was_filled_under(asked, tmp_path):
    plans = traced(tmp_path, f"S.setdefault(0, {asked}) != {asked}", "S = {}")
    stale = [circumstances for value, circumstances in outcomes(plans) if value]
    assert stale and all("the first call's answers" in circumstances for circumstances in stale)
    assert outcomes(traced(tmp_path, f"S.setdefault({asked}, {asked}) != {asked}", "S = {}")) == [(0, "")]


def test_a_question_at_import_is_answered_by_loading_again(tmp_path):
    top = "NEW = torch.version.cuda == '12.9' and torch.backends.cuda.is_built()"
    assert outcomes(traced(tmp_path, "NEW", top, reloads=True)) == [(0, ""), (1, "with torch.version.cuda = 12.9")]
    _, other = traced(tmp_path, "NEW", top)
    assert other.halt.kind == "unsupported" and other.halt.location.text == top


@pytest.mark.parametrize(
    "asked",
    [
        "torch.cuda.mem_get_info()[0] % 2",
        "torch.cuda.memory_allocated() - torch.cuda.memory_allocated() > 0",
        "len(str(torch.cuda.memory_reserved())) > 9",
        "copy[(1,)](x, x, torch.cuda.memory_allocated())",
        "torch.cuda.memory_stats()",
        "torch.cuda.memory_allocated().value",
    ],
)
def test_an_amount_may_only_be_compared(asked, tmp_path):
    assert traced(tmp_path, asked)[0].halt.kind == "unsupported"


def test_raising_for_want_of_memory_is_no_fault():
    def host(x):
        if (free := torch.cuda.mem_get_info()[0]) < 4 * x.numel():
            raise MemoryError(f"{free} bytes")
        copy[(1,)](x, x, 8)

    assert {plan.halt for plan in trace(host, signature()).plans} == {None}


def test_raising_with_memory_to_spare_is_a_fault():
    def host(x):
        if torch.cuda.mem_get_info()[0] < 2**34 + x.numel():
            raise MemoryError

    assert [plan.halt.kind for plan in trace(host, signature()).plans if plan.halt] == ["contract"]


def test_too_many_sets_of_answers_are_not_passed(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(LIMITS), "answer_sets", 3)
    *_, last = traced(tmp_path, "torch.cuda.device_count() > 99")
    assert last.halt.kind == "unsupported" and "device_count" in last.halt.message
