"""Whole wrappers: contracts, state, the stand-in device, libraries, and leaving no patch behind."""

import os
import subprocess
import sys

import pytest
import torch
import triton
from hosting import T, argument, copy, halt_of, only_plan, signature
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from formalera.domains.core.dtypes import BF16
from formalera.domains.terms import const
from formalera.engine.ir.plan import KernelLaunch
from formalera.engine.ir.signature import Buffer
from formalera.frontends import import_module, load_module, trace
from formalera.frontends.standins.base.profiles import current_gpu
from formalera.frontends.standins.environment import device


def copied(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    copy[(triton.cdiv(x.numel(), 16),)](x, y, x.numel())
    return y


def test_an_assertion_breaks_the_contract_only_in_its_region():
    def host(x):
        if len(x) > 100:
            raise ValueError("too long")
        return copied(x)

    fine, broken = trace(host, signature()).plans
    assert fine.halt is None and broken.example == {"T": 101}
    assert (broken.halt.kind, broken.halt.message) == ("contract", "raises ValueError: too long")
    assert broken.halt.location.text == 'raise ValueError("too long")'


def test_outputs_are_the_tensors_returned():
    assert only_plan(lambda x: 3).outputs == ()
    assert [view.buffer for view in only_plan(lambda x: (copied(x), None, {"a": [x]})).outputs] == ["y", "x"]


@pytest.mark.parametrize("key", [lambda x: x.data_ptr(), id])
def test_a_cached_output_is_state(key):
    cache = {}

    def host(x):
        if key(x) not in cache:
            cache[key(x)] = copied(x)
        return cache[key(x)]

    halt = halt_of(host)
    assert halt.kind == "contract" and "second call" in halt.message


def test_addresses_show_their_alignment():
    def host(x):
        assert x.data_ptr() == x.view(-1).data_ptr() != x.clone().data_ptr()
        copy[(1,)](x, x, x[1:].data_ptr() % 16)

    plan = only_plan(host, signature(8))
    assert argument(plan) == 4 and "aligned" in plan.assumptions[0]


def test_tensors_are_on_the_gpu_without_an_assumption():
    def host(x):
        assert x.is_cuda and x.device == torch.device("cuda", torch.cuda.current_device()) and not x.is_meta
        assert torch.cuda.is_available() and torch.accelerator.is_available() and torch.version.cuda
        with torch.cuda.device(x.device), torch.cuda.device_of(x), torch.cuda.nvtx.range("copy"):
            assert x.cuda() is x and x.to("cuda") is x and torch.empty(2, device="cuda").is_cuda
            torch.cuda.current_stream().synchronize()
            return copied(x)

    assert only_plan(host).assumptions == ()


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        (lambda: torch.cuda.get_device_properties(0).multi_processor_count, 132),
        (lambda: torch.cuda.get_device_capability()[0], 9),
        (lambda: "H100" in torch.cuda.get_device_name(), True),
        (lambda: triton.runtime.driver.active.get_current_target().arch, 90),
        (lambda: triton.runtime.driver.active.utils.get_device_properties(0)["multiprocessor_count"], 132),
    ],
)
def test_device_queries_answer_as_an_h100_and_say_so(query, answer):
    plan = only_plan(lambda x: copy[(1,)](x, x, query()))
    assert (argument(plan), plan.assumptions) == (answer, (current_gpu().assumption,))


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return copied(x)


custom = torch.library.custom_op("tracing_tests::custom", copied, mutates_args=(), device_types="cuda")
custom.register_fake(torch.empty_like)


@torch.library.triton_op("tracing_tests::wrapped", mutates_args=())
def wrapped(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    torch.library.wrap_triton(copy)[(triton.cdiv(x.numel(), 16),)](x, y, x.numel())
    return y


@pytest.mark.parametrize(
    "make",
    [
        lambda: Copy.apply,
        lambda: custom,
        lambda: wrapped,
        lambda: torch.ops.tracing_tests.custom,
        lambda: torch.compile(copied),
    ],
)
def test_the_real_body_is_traced(make):
    plan = only_plan(make())
    assert [type(step) for step in plan.steps] == [KernelLaunch]
    assert (argument(plan), plan.outputs[0].buffer) == (T, "y")


def test_liger_rms_norm_takes_one_trace():
    pytest.importorskip("liger_kernel")
    rms_norm = import_module("liger_kernel.transformers.functional").liger_rms_norm
    called_with = signature(T, 5120, most=262_144, dtype=BF16, extra=(Buffer("w", BF16, (const(5120),)),))
    plan = only_plan(lambda x, w: rms_norm(x, w, 1e-6, offset=1.0, casting_mode="gemma"), called_with)
    (launch,) = plan.steps
    assert launch.variants[0].grid[0] is T and launch.variants[0].arguments[-1] == 8192


@pytest.mark.parametrize("ending", [copied, lambda x: 1 / 0, lambda x: x.item()])
def test_every_patch_is_undone(ending):
    patched = [owner for owner, _, _ in (*device.DEVICE_PATCHES, *device.CALL_PATCHES)]
    owners = [*patched, JITFunction, Autotuner, torch.SymInt, torch.SymFloat, torch.SymBool, sys.modules[__name__]]
    owners += [triton.next_power_of_2, triton.knobs.runtime]

    def state():
        return [{name: id(value) for name, value in vars(owner).items()} for owner in owners], sys.gettrace()

    def host(x):
        return ending(x[: min(len(x), 8)])

    trace(host, signature())  # Lets torch and Triton finish their own lazy set-up.
    before = state()
    trace(host, signature())
    assert state() == before
    assert not {"int", "len", "min", "type"} & globals().keys()
    assert torch.cuda.is_available() == (torch.cuda.device_count() > 0) and torch.ones(1).item() == 1


def test_a_file_is_run_afresh_with_its_neighbours(tmp_path):
    source = (
        "import triton, triton.language as tl\nfrom near import A\nfrom .close import B\n"
        "@triton.jit\ndef kernel(x):\n    tl.store(x, {})\n"
    )
    for n in (1, 2):
        (tmp_path / "near.py").write_text(f"A = {n}")
        (tmp_path / "close.py").write_text(f"B = {n}")
        (tmp_path / "main.py").write_text(source.format(n))
        module = load_module(tmp_path / "main.py")
        assert (n, n) == (module.A, module.B) and f"tl.store(x, {n})" in module.kernel.src


def test_a_file_in_a_package_imports_from_above(tmp_path):
    (tmp_path / "outer" / "inner").mkdir(parents=True)
    (tmp_path / "outer" / "__init__.py").write_text("A = 5")
    (tmp_path / "outer" / "inner" / "__init__.py").write_text("")
    (tmp_path / "outer" / "inner" / "main.py").write_text("from .. import A\nfrom outer import A as B")
    module = load_module(tmp_path / "outer" / "inner" / "main.py")
    assert module.A == module.B == 5


def test_import_errors_propagate(tmp_path):
    (tmp_path / "main.py").write_text("import no_such_package")
    with pytest.raises(ModuleNotFoundError, match="no_such_package"):
        load_module(tmp_path / "main.py")


def test_a_query_at_import_is_answered_and_listed(tmp_path):
    source = "import torch\nSMS = torch.cuda.get_device_properties(0).multi_processor_count\nrun = lambda x: x[:SMS]"
    (tmp_path / "main.py").write_text(source)
    plan = only_plan(load_module(tmp_path / "main.py").run, signature(500))
    assert (plan.outputs[0].sizes, plan.assumptions) == ((const(132),), (current_gpu().assumption,))


INTERPRETED = """
import triton, triton.language as tl
from hosting import *

@triton.jit
def kernel(x):
    copy(x, x, 8)
    tl.store(x, tl.sum(tl.load(x + tl.arange(0, 8))) + tl.load(x + tl.arange(0, 8)).max())

plan = only_plan(lambda x: kernel[(1,)](x))
print(plan.kernels["kernel"].globals["tl.sum"], plan.kernels["kernel"].globals["copy"], type(kernel).__name__)
"""


def test_tracing_works_with_the_interpreter_switched_on(tmp_path):
    (tmp_path / "main.py").write_text(INTERPRETED)
    path = os.pathsep.join(sys.path)
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": path}
    done = subprocess.run([sys.executable, tmp_path / "main.py"], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "Builtin(name='tl.sum') Function(key='copy') InterpretedFunction", done.stderr
