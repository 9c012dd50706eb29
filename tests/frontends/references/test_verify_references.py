"""`verify` against references and KernelBench problems, and the options that go with them."""

from pathlib import Path

import pytest
import solutions
import torch
from solutions import product

import formalera
from formalera import UsageError

FILE = Path(solutions.__file__)
PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width, bias=False)
        self.scale = nn.Parameter(torch.randn(width))
        self.register_buffer("one", torch.tensor(1.0))
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        return {}

def get_inputs():
    return [torch.rand(100).cuda()]

def get_init_inputs():
    return [100]
"""
SCALED = "x * self.norm.weight**2 * self.scale * self.one"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verify(function, reference=torch.mul, **options):
    return formalera.verify(function, reference=reference, args=["a=f32[N]", "b=f32[N]"], where="N <= 999", **options)


def kinds(report):
    return {finding.kind for finding in report.findings}


def solved(name, forward=SCALED, **options):
    Path("problem.py").write_text(PROBLEM.format(forward))
    return formalera.verify(f"{FILE}::{name}" if name else FILE, reference="problem.py", **options)


def test_arguments_go_to_the_reference_by_name_or_else_by_position():
    assert verify(solutions.with_torch, lambda b, a: a.exp() * b).level == "PROVED"
    assert kinds(verify(solutions.with_torch, lambda p, q: q.exp() * p)) == {"COUNTEREXAMPLE"}


def test_a_targets_file_names_its_reference():
    Path("wanted.py").write_text("def reference(a, b):\n    return a * b\n")
    table = (
        f'[t]\ntarget = "{FILE}::product"\nreference = "wanted.py"\nargs = ["a=f32[8]", "b=f32[8]"]\nstrict = true\n'
    )
    Path("formalera.toml").write_text(table)
    report = formalera.verify()
    assert (report.level, report.spec, report.domain) == ("PROVED", "wanted.py", report.envelope or "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "absent.py"}, "no such file"),
        ({"reference": FILE}, "neither a function `reference` nor Model"),
        ({"reference": f"{FILE}::prodcut"}, "did you mean 'product'"),
        ({"reference": lambda a, b, c: a}, r"the reference takes \(a, b, c\)"),
        ({"spec": "anything"}, "not both"),
        ({"allow_torch": "matmul,convolve"}, "'convolve' is neither"),
        ({"eval": True}, "--eval is for"),
    ],
)
def test_usage_errors(options, message):
    with pytest.raises(UsageError, match=message):
        verify(product, **options)


def test_a_reference_that_is_not_modelled_gives_its_line():
    report = verify(product, lambda a, b: a.digamma())
    assert report.result == "UNKNOWN" and "test_verify_references.py:" in report.reason and "digamma" in report.reason


@pytest.mark.parametrize("function", [solutions.decoy, solutions.copied, solutions.idle, solutions.token])
def test_torch_may_not_do_the_work(function):
    (finding,) = verify(function).findings
    assert finding.kind == "CONTRACT" and finding.message.startswith("torch does the work")


@pytest.mark.parametrize("answer", [lambda a: a, lambda a: a.flip(0), lambda a: torch.cat([a, a])])
def test_where_torch_is_limited_a_kernel_has_to_move_the_data_too(answer):
    def decoy(a, b):
        product(a, b)
        return answer(a)

    assert kinds(verify(decoy, lambda a, b: answer(a), allow_torch=[])) == {"CONTRACT"}


def test_a_parameter_answers_as_one():
    assert kinds(solved("FallingBack")) == {"CONTRACT"}


def test_arithmetic_on_what_is_not_modelled_is_still_work():
    assert verify(solutions.after_an_unmodelled_call).result == "UNKNOWN"


def test_allow_torch_and_strict():
    def run(**options):
        return verify(solutions.with_torch, lambda a, b: a.exp() * b, **options)

    assert run().assumptions == ("torch computes aten.exp",)
    assert kinds(run(allow_torch="matmul")) == kinds(run(allow_torch=[])) == {"CONTRACT"}
    assert run(strict=True).result == "UNKNOWN" and "aten.exp" in run(strict=True).reason
    assert run(strict=True, allow_torch="exp").level == "PROVED"


def test_softplus_may_ignore_torchs_threshold_only_where_floats_cannot_tell():
    report = verify(solutions.softplus, lambda a, b: torch.nn.functional.softplus(a))
    assert report.level == "PROVED" and any("proved to be a few roundings" in text for text in report.assumptions)
    assert verify(solutions.softplus, lambda a, b: torch.nn.functional.softplus(a, threshold=2)).result == "FAILED"


def test_a_loop_that_is_unrolled_is_bounded_and_visits_the_sizes_that_the_kernel_names():
    def run(odd, bounded=False):
        options = {"args": ["x=f32[T]", f"odd={odd}"], "where": "T <= 500", "bounded": bounded}
        return formalera.verify(solutions.summed, reference=solutions.summed_in_python, **options)

    accepted, refused = run(-1, bounded=True), run(-1)
    assert (accepted.level, accepted.domain.partition("; ")[0]) == ("BOUNDED", "1 <= T <= 8")
    assert refused.result == "UNKNOWN" and "solutions.py:" in refused.reason and "--bounded" in refused.reason
    assert [finding.sizes for finding in run(77).findings] == [{"T": 77}]


@pytest.mark.parametrize(
    ("gradients", "wrong"),
    [
        (lambda dy, a, b: (product(dy, b), product(dy, a)), []),
        (lambda dy, a, b: (product(dy, b), product(dy, b)), ["wrong value of grad_b"]),
        (lambda dy, a, b: (None, product(dy, a)), ["wrong value of grad_a"]),
    ],
)
def test_backward(gradients, wrong):
    report = verify(solutions.differentiable(gradients), backward=True)
    assert [finding.message for finding in report.findings] == wrong
    assert bool(report) != bool(wrong)


def test_a_backward_pass_may_overwrite_its_gradient_only_by_leave():
    function = solutions.differentiable(
        lambda dy, a, b: (product(dy, b), solutions.launched("product", dy, a, into=dy))
    )
    assert kinds(verify(function, backward=True)) == {"CONTRACT"}
    assert verify(function, backward=True, mutates="grad_output").level == "PROVED"


def test_a_problems_parameters_match_by_order_and_take_every_value():
    assert solved(None).level == "PROVED"
    assert kinds(solved("Swapped")) == kinds(solved("TrustingTheInitialiser")) == {"COUNTEREXAMPLE"}


def test_a_module_that_counts_its_calls_does_not_pass():
    assert {finding.circumstances for finding in solved("Counting").findings} == {"in call 100"}


def test_modules_are_in_training_mode_unless_told():
    assert "random" in solved(None, f"self.drop({SCALED})").reason
    assert solved(None, f"self.drop({SCALED})", eval=True).level == "PROVED"


def test_a_constant_reference_gets_a_warning():
    assert not solved(None).assumptions
    assert any("constant" in text for text in solved("Zero", "(x - x).tanh() * self.scale").assumptions)


def test_a_bounded_pass_lists_the_assumptions_of_the_sizes_that_it_visits():
    def target(x):
        return solutions.summed(x.neg().neg() if len(x) == 77 else x, -1)

    options = {"args": "x=f32[T]", "where": "T <= 500", "bounded": True}
    report = formalera.verify(target, reference=solutions.summed_in_python, **options)
    assert "T == 77" in report.domain and report.assumptions == ("torch computes aten.neg",)
