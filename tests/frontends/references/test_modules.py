"""A solution's weights start as the problem's do, and its buffers end as the problem's do."""

from pathlib import Path
from textwrap import indent

import pytest
import solutions
import torch._dynamo  # noqa: F401  Otherwise each forked worker imports it.

import formalera

SOURCE = """
import math, sys
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import Parameter, init
sys.path.insert(0, {folder!r})
from solutions import launched, product

class Model(nn.Module):
    def __init__(self):
        super().__init__()
{init}

    def forward(self, x):
{forward}

class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
{new_init}

    def forward(self, x):
{new_forward}

def get_inputs():
    return [torch.randn({shape})]

def get_init_inputs():
    return []
"""


def verify(
    init, new_init, forward="return x * self.w", new_forward="return product(x, self.w)", shape="8, 4", **options
):
    bodies = {"init": init, "new_init": new_init or init, "forward": forward, "new_forward": new_forward}
    bodies = {name: indent(body.replace("; ", "\n"), " " * 8) for name, body in bodies.items()}
    Path("problem.py").write_text(SOURCE.format(folder=str(Path(solutions.__file__).parent), shape=shape, **bodies))
    return formalera.verify("problem.py", reference="problem.py", no_cache=True, **options)


def messages(report):
    return [finding.message.partition(": make it")[0] for finding in report.findings]


LINEAR = "self.w = nn.Linear(4, 8).weight"
RANDN = "self.w = Parameter(torch.randn(8, 4))"
ONES = "self.w = Parameter(torch.ones(8, 4))"
EMPTY = "self.w = Parameter(torch.empty(8, 4))"
ALIKE = {
    "the same calls": (LINEAR, f"{EMPTY}; init.kaiming_uniform_(self.w, a=math.sqrt(5))"),
    "the same bound": (LINEAR, "self.w = Parameter((torch.rand(32) * 2 - 1).view(8, 4) / 2)"),
    "a clone": (LINEAR, "self.w = Parameter(nn.Linear(4, 8).weight.detach().clone())"),
    "a copy": (LINEAR, f"{EMPTY}; self.w.data.copy_(nn.Linear(4, 8).weight)"),
    "a scale": (f"{EMPTY}; init.normal_(self.w, std=0.02)", "self.w = Parameter(torch.randn(8, 4) * 0.02)"),
    "a fill": (ONES, "self.w = Parameter(torch.full((8, 4), 1.0, device='cuda'))"),
    "a late fill": (ONES, f"{EMPTY}; init.ones_(self.w)"),
    "a later draw": (RANDN, f"{RANDN}; torch.rand(3)"),
    "a draw on the GPU": (
        RANDN,
        f"torch.empty(3).cuda().normal_(); torch.rand(3, device='cuda'); {RANDN}; self.cuda()",
    ),
    "a generator of its own": (RANDN, f"torch.rand(3, generator=torch.Generator()); {RANDN}"),
    "a draw as long": (f"torch.rand(5); {RANDN}", f"torch.empty(5).uniform_(-3, 3); {RANDN}"),
    "truncated": (f"{EMPTY}; init.trunc_normal_(self.w)", None),
    "a seed in both": (f"torch.manual_seed(1); {RANDN}", f"torch.rand(2); torch.manual_seed(1); {RANDN}"),
    "a table": (
        "self.w = Parameter(torch.arange(32.0).view(8, 4))",
        f"{EMPTY}; self.w.data[:] = 4 * torch.arange(8.0)[:, None]; self.w.data += torch.arange(4.0)",
    ),
    "nothing to match": (EMPTY, RANDN),
    "a random buffer": ("self.register_buffer('w', torch.randn(8, 4))", None),
    "an unused one": (f"{ONES}; self.b = Parameter(torch.ones(2))", f"{ONES}; self.b = Parameter(torch.zeros(2))"),
}
UNLIKE = {
    "another fill": (ONES, "self.w = Parameter(torch.zeros(8, 4))"),
    "never initialised": (LINEAR, EMPTY),
    "another distribution": (LINEAR, f"{EMPTY}; init.xavier_uniform_(self.w)"),
    "another order": (f"{RANDN}; torch.randn(8)", f"torch.randn(8); {RANDN}"),
    "drawn twice": (LINEAR, f"{LINEAR}; init.kaiming_uniform_(self.w, a=math.sqrt(5))"),
    "drawn on the GPU": (RANDN, "self.w = Parameter(torch.randn(8, 4, device='cuda'))"),
    "a seed of its own": (RANDN, f"torch.manual_seed(0); {RANDN}"),
    "truncated otherwise": (f"{EMPTY}; init.trunc_normal_(self.w)", f"{EMPTY}; init.trunc_normal_(self.w, std=0.1)"),
    "one element": (RANDN, f"{RANDN}; self.w.data[7, 3] = 0"),
    "rounded away": (RANDN, "self.w = Parameter(torch.randn(8, 4) + 1e9 - 1e9)"),
    "a random buffer": ("self.register_buffer('w', torch.randn(8, 4))", "self.register_buffer('w', torch.rand(8, 4))"),
}


@pytest.mark.parametrize("inits", ALIKE.values(), ids=ALIKE)
def test_equivalent_constructors(inits):
    assert verify(*inits).level == "PROVED"


@pytest.mark.parametrize("inits", UNLIKE.values(), ids=UNLIKE)
def test_constructors_that_differ(inits):
    assert messages(verify(*inits)) == ["w does not start with Model's values"]


def test_the_finding_has_the_line_and_both_ways_out():
    report = verify(*UNLIKE["another fill"])
    (finding,) = report.findings
    assert "torch.zeros" in Path("problem.py").read_text().splitlines()[finding.line - 1]
    assert "same random draws" in report.to_json() and "--copy-weights" in report.to_json()
    assert verify(*UNLIKE["another fill"], copy_weights=True).level == "PROVED"


def test_agreement_under_a_few_seeds_is_no_proof():
    report = verify(RANDN, "self.w = Parameter(torch.randn(8, 4).clamp(-6, 6))")
    assert report.result == "UNKNOWN" and "--copy-weights" in report.reason


def test_a_weight_that_cancels_may_start_anywhere():
    inits = (f"self.w = Parameter(torch.{fill}(8, 4))" for fill in ("ones", "zeros"))
    assert verify(*inits, "return x * x + self.w - self.w", "return product(x, x)").level == "PROVED"


def test_a_difference_that_no_output_shows_is_not_a_fault():
    inits, forwards = UNLIKE["one element"], ("return x[:7] * self.w[:7]", "return product(x[:7], self.w[:7])")
    report = verify(*inits, *forwards)
    assert report.result == "UNKNOWN" and "no output was seen to depend on it" in report.reason
    assert "output[7, 3] depends on it" in verify(*inits).findings[0]._fault.witnesses[0].shows


def test_a_wide_layer_shows_its_weights_too():
    linear, forward = "self.a, self.b = nn.Linear(4096, 4096), nn.Linear(4096, 4096)", "y = self.b(self.a(x)); return "
    report = verify(
        linear,
        f"torch.rand(1); {linear}",
        f"{forward}y[:8, :4] ** 2",
        f"{forward}product(*[y[:8, :4].clone()] * 2)",
        "8, 4096",
    )
    assert messages(report)[0].endswith("does not start with Model's values")


def test_a_harness_that_copies_is_not_told_to():
    own = "torch.rand(1); self.register_buffer('w', torch.randn(8, 4), persistent=False)"
    (finding,) = verify(RANDN, own, copy_weights=True).findings
    assert "--copy-weights" not in finding.message and "is in no state_dict" in finding.message


@pytest.mark.parametrize(
    "own", ["self.register_buffer('w', torch.randn(8, 4))", RANDN, "self.w = torch.rand(8, 4, device='cuda')"]
)
def test_a_random_tensor_that_only_the_solution_has(own):
    def run(forward):
        return verify("pass", own, "return x * x", forward)

    assert run("launched('first', x, x, into=self.w); return product(x, self.w)").level == "PROVED"
    assert run("return product(x, launched('first', x, self.w))").level == "PROVED"
    assert messages(run("return launched('first', x, self.w)")) == ["wrong value of output"]
    noisy = run("return product(x, self.w)")
    assert noisy.result == "UNKNOWN" and "random values are not modelled" in noisy.reason


def test_a_random_buffer_stands_for_a_weight_that_has_no_other_match():
    forward = "return product(x, self.v)"
    unlike = verify(RANDN, "self.register_buffer('v', torch.rand(8, 4))", new_forward=forward)
    assert messages(unlike) == ["w does not start with Model's values"]
    assert verify(RANDN, "self.register_buffer('v', torch.rand(8, 4))", new_forward=forward, copy_weights=True).findings
    turned = "self.register_buffer('v', torch.randn(8, 4).t().contiguous())"
    assert verify(RANDN, turned, new_forward="return product(x, self.v.t().contiguous())").level == "PROVED"


def test_a_huge_module_is_not_drawn():
    init = f"self.unused = nn.Linear(2**20, 2**20); {RANDN}"
    assert verify(init, None).level == "PROVED"
    assert verify(init, init.replace("randn", "rand")).result == "UNKNOWN"
    assert verify(init.replace("randn", "ones"), init.replace("randn", "zeros")).result == "FAILED"


STATE = "self.register_buffer('w', torch.ones(8, 4))"
DECAY = "y = x * x; self.w.mul_(x); return y"
IN_KERNEL = "launched('product', self.w, x, into=self.w); return product(x, x)"


@pytest.mark.parametrize("update", ["self.w.mul_(x)", "self.w = self.w * x", "self.w.data = self.w * x"])
def test_a_buffer_that_the_model_updates(update):
    forward = f"{update}; return x * x"
    assert verify(STATE, None, forward, IN_KERNEL).level == "PROVED"
    assert verify(STATE, None, DECAY, f"{update}; return product(x, x)").level == "PROVED"
    assert messages(verify(STATE, None, forward, "return product(x, x)")) == ["wrong value of w"]


def test_an_updated_buffer_may_have_another_name_but_not_other_values():
    assert verify(STATE, STATE.replace("'w'", "'v'"), DECAY, IN_KERNEL.replace(".w", ".v")).level == "PROVED"
    assert messages(verify(STATE, STATE.replace("ones", "zeros"), DECAY, IN_KERNEL))[0].startswith("w does not start")


def test_a_buffer_that_training_updates_takes_every_value_in_evaluation():
    forward = "if self.training: self.w.mul_(x); return x * x * self.w"
    assert verify(STATE, None, forward, "return product(product(x, x), self.w)", eval=True).level == "PROVED"
    assert messages(verify(STATE, None, forward, "return product(x, x)", eval=True)) == ["wrong value of output"]


def test_a_solutions_own_buffer_may_be_scratch_but_not_state():
    def run(forward):
        return verify("pass", STATE, "return x * x", forward)

    assert run("launched('first', x, x, into=self.w); return product(x, self.w)").level == "PROVED"
    assert messages(run("launched('product', x, self.w, into=self.w); return product(x, self.w)"))[0].startswith(
        "keeps state"
    )


def test_a_write_through_an_alias_is_not_lost():
    init = "self.w = torch.ones(8, 4, device='cuda'); self.v = self.w[:]"
    forward = "launched('first', x, x, into=self.v); return product(product(x, x), self.w)"
    assert "shares its memory" in verify("pass", init, "return x * x", forward).reason


@pytest.mark.parametrize(
    ("forward", "result"),
    [
        ("return product(x, self.w)", "UNKNOWN"),
        ("return product(x, self.w.to(x.dtype))", "UNKNOWN"),
        ("return product(x, self.w.to(x.device))", "PASSED"),
        ("return product(x, self.w.to(x))", "PASSED"),
        ("self.w = self.w.cuda(); return product(x, self.w)", "PASSED"),
    ],
)
def test_a_random_attribute_has_to_be_moved_to_the_gpu(forward, result):
    assert verify(RANDN, "self.w = torch.randn(8, 4)", new_forward=forward).result == result


def test_a_plain_attribute_stays_on_the_cpu():
    assert verify(STATE, "self.w = torch.ones(8, 4)").result != "PASSED"
    assert verify(STATE, "self.w = torch.ones(8, 4, device='cuda')").level == "PROVED"


@pytest.mark.parametrize("norm", ["BatchNorm1d(4)", "InstanceNorm1d(4, track_running_stats=True)"])
def test_running_statistics(norm):
    def run(forward):
        return verify(f"self.n = nn.{norm}", None, "return self.n(x) * x", forward, "3, 4, 5")

    report = run("return product(self.n(x), x)")
    assert (report.level, report.domain.partition("; ")[0]) == ("PROVED", "training mode")
    wrong = run("self.n.momentum = 0.2; return product(self.n(x), x)")
    assert messages(wrong)[0] == "wrong value of n.running_mean"


def test_a_count_of_batches_matters_only_if_it_is_read():
    n = "self.n = nn.BatchNorm1d(4, affine=False)"
    uncounted = "return product(F.batch_norm(x, self.n.running_mean, self.n.running_var, training=True), x)"
    assert verify(n, None, "return self.n(x) * x", uncounted).level == "PROVED"
    read = "return self.n(x) * (x if self.training else self.n.num_batches_tracked)"
    assert messages(verify(n, None, read, uncounted)) == ["wrong value of n.num_batches_tracked"]


def test_a_frozen_norm_stays_frozen():
    n, forwards = "self.n = nn.BatchNorm1d(4).eval()", ("return self.n(x) * x", "return product(self.n(x), x)")
    assert verify(n, None, *forwards).level == "PROVED"
    drifting = "y = product(self.n(x), x); self.n.running_mean += 1; return y"
    assert messages(verify(n, None, forwards[0], drifting)) == ["changes the input n.running_mean"]


@pytest.mark.parametrize(
    ("init", "eval"),
    [("self.eval()", False), ("self.part.eval()", False), ("self.eval = lambda: self", True)],
)
def test_a_solution_cannot_choose_its_mode(init, eval):
    init = f"self.part = nn.Identity(); {init}"
    forward = "return product(x, x) if self.part.training == {} else launched('first', x, x)"
    assert verify("pass", init, "return x * x", "return product(x, x)", eval=eval).level == "PROVED"
    assert verify("pass", init, "return x * x", forward.format(eval), eval=eval).result == "FAILED"
