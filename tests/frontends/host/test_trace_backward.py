"""The backward pass, device profiles, and launch options that change ordering."""

import pytest
import torch
import triton
import triton.language as tl
from hosting import N, T, argument, copy, halt_of, only_plan, signature
from triton.language.extra.cuda import gdc_wait

from formalera.domains.core.dtypes import I32
from formalera.domains.terms import const
from formalera.engine.ir.plan import KernelLaunch
from formalera.engine.ir.signature import Buffer
from formalera.engine.judge import judge
from formalera.frontends import DEVICES, load_module, trace


def copied(x, extra=0):
    assert x.is_cuda
    y = torch.empty_like(x)
    copy[(triton.cdiv(x.numel(), 16),)](x, y, x.numel() + extra)
    return y


def layer(extra):
    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return copied(x)

        @staticmethod
        def backward(ctx, dy):
            return copied(dy, extra)

    return Copy.apply


def verdict_of(function, called_with):
    return judge(trace(function, called_with, backward=True), called_with, None)


def test_the_gradient_is_a_further_output():
    (plan,) = trace(layer(0), signature(T, N), backward=True).plans
    assert [view.sizes for view in plan.outputs] == [(T, N), (T, N)]
    assert plan.steps[-1].variants[0].arguments[0].buffer == "grad_output"
    assert verdict_of(layer(0), signature()).level == "PROVED"


def test_a_fault_in_the_backward_pass_alone():
    assert judge(trace(layer(1), signature()), signature(), None).result == "PASSED"
    assert {fault.kind for fault in verdict_of(layer(1), signature()).faults} == {"UNSAFE"}


def test_torch_operations_around_the_kernel_have_their_gradients():
    ids = Buffer("ids", I32, (T,))
    called_with = signature(T, N, extra=(ids,))
    result = trace(lambda x, ids: layer(0)((x * 2).view(-1)).sum(), called_with, backward=True)
    assert all(plan.halt is None and len(plan.outputs) == 2 for plan in result.plans)


def test_an_input_may_be_changed_in_place_and_the_caller_may_have_gradients_off():
    with torch.no_grad():
        (plan,) = trace(lambda x: layer(0)(x.mul_(2)), signature(), backward=True).plans
    assert plan.halt is None


def test_a_library_operator_runs_its_registered_backward():
    @torch.library.custom_op("backward_test::copy", mutates_args=(), device_types="cuda")
    def operator(x: torch.Tensor) -> torch.Tensor:
        return copied(x)

    operator.register_autograd(lambda ctx, dy: operator(dy))
    (plan,) = trace(lambda x: operator(x), signature(), backward=True).plans
    assert sum(isinstance(step, KernelLaunch) for step in plan.steps) == 2


def test_a_function_with_no_backward_pass_is_unknown():
    assert "no output requires a gradient" in verdict_of(copied, signature()).reason


@pytest.mark.parametrize("name", DEVICES)
def test_queries_answer_as_the_chosen_device(name):
    def host(x):
        copy[(1,)](x, x, torch.cuda.get_device_properties(x.device).multi_processor_count)

    (plan,) = trace(host, signature(), device=name).plans
    assert (argument(plan), plan.assumptions) == (DEVICES[name].multiprocessors, (DEVICES[name].assumption,))


def test_an_unknown_device_is_named():
    with pytest.raises(ValueError, match=r"'h1000'.*h100, h200"):
        trace(copied, signature(), device="h1000")


def test_an_answer_kept_from_another_device_is_refused(tmp_path):
    path = tmp_path / "asks.py"
    path.write_text("import torch\nMAJOR, _ = torch.cuda.get_device_capability()\ndef f(x): return x.new_zeros(MAJOR)")
    host = load_module(path, "a100").f
    assert trace(host, signature(), device="a100").plans[0].outputs[0].sizes == (const(8),)
    assert "another device" in halt_of(host).message


@triton.jit
def waiting(x, EARLY: tl.constexpr):
    i = tl.program_id(0).to(tl.int64)
    if EARLY:
        gdc_wait()
    value = tl.load(x + i)
    gdc_wait()
    tl.debug_barrier()
    tl.store(x + i, value)


@pytest.mark.parametrize(
    ("harmless", "harmful", "named"),
    [
        (
            lambda x: waiting[(1,)](x, True, launch_pdl=True),
            lambda x: waiting[(1,)](x, False, launch_pdl=True),
            "launch_pdl",
        ),
        (
            lambda x: copy[(1,)](x, x, 1, launch_pdl=False),
            lambda x: copy[(1,)](x, x, 1, launch_pdl=True),
            "launch_pdl",
        ),
        (lambda x: copy[(1,)](x, x, 1, num_ctas=2), lambda x: waiting[(1,)](x, True, num_ctas=2), "num_ctas"),
        (
            lambda x: copy[(132,)](x, x, 1, launch_cooperative_grid=True),
            lambda x: copy[(133,)](x, x, 1, launch_cooperative_grid=True),
            "cooperative",
        ),
        (lambda x: copy[(1,)](x, x, 1, num_ctas=1), lambda x: copy[(1,)](x, x, 1, num_ctas=3), "num_ctas=3"),
        (lambda x: copy[(1,)](x, x, 1, debug=False), lambda x: copy[(1,)](x, x, 1, debug=True), "debug=True"),
        (lambda x: copy[(1,)](x, x, 1, maxnreg=None), lambda x: copy[(1,)](x, x, 1, ptx_options="-x"), "ptx_options"),
    ],
)
def test_options_that_change_how_a_launch_runs(harmless, harmful, named):
    only_plan(harmless)
    halt = halt_of(harmful)
    assert halt.kind == "unsupported"
    assert named in halt.message
