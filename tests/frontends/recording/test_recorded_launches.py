"""Scripts and test suites with no annotations: their launches are recorded and judged."""

import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from triton.runtime.jit import JITFunction
from warm_python import python

from formalera import UsageError
from formalera.engine.judge import judge
from formalera.frontends import BUILDS
from formalera.targets.scripts import recorded_script

KERNELS = """
import sys
import torch, triton, triton.language as tl

@triton.jit
def double(x, y, n, BLOCK: tl.constexpr, MASKED: tl.constexpr = True):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, mask=(i < n) | (not MASKED)), mask=i < n)

@triton.jit
def gather(table, ids, y):
    i = tl.program_id(0)
    at = tl.load(ids + i)
    tl.store(y + i, tl.load(table + at, mask=at != -100, other=0))

def doubled(x, masked=True):
    assert x.is_cuda and x.device.type == "cuda"
    y, n = torch.empty_like(x), x.numel()
    double[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n, BLOCK=64, MASKED=masked)
    return y

def gathered(ids, rows=50):
    y = torch.empty(len(ids), device=ids.device)
    gather[(len(ids),)](torch.randn(rows, device="cuda"), ids, y)
    return y

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return doubled(x)

    @staticmethod
    def backward(ctx, dy):
        return doubled(dy.contiguous(), masked=False)
"""


def verdicts(body, *argv):
    script = Path("script.py")
    script.write_text(KERNELS + dedent(body))
    return [judge(entry.trace, entry.signature, None, BUILDS) for entry in recorded_script(script, argv)]


def results(body, *argv):
    return [verdict.result for verdict in verdicts(body, *argv)]


def test_a_planted_fault_is_found_at_the_sizes_that_show_it():
    even, odd = verdicts("for n in sys.argv[1:]: doubled(torch.randn(int(n), device='cuda'), False)", "128", "100")
    (fault,) = odd.faults
    assert (even.level, fault.kind, fault.message) == ("PROVED", "UNSAFE", "out-of-bounds read of x")
    assert "tl.load(x + i" in fault.location.text


def test_a_repeated_launch_is_kept_once_and_a_changed_grid_is_not():
    assert results("for _ in range(5): doubled(torch.ones(100).cuda())") == ["PASSED"]
    body = "x = torch.ones(64).to('cuda')\nfor g in 1, 2: double[lambda meta: (g,)](x, x, 64, 64, False)"
    assert results(body) == ["PASSED", "FAILED"]


@pytest.mark.parametrize("call", ["y.sum().backward()", "torch.autograd.grad(y, x, torch.ones_like(y))"])
def test_the_backward_pass_is_recorded(call):
    body = f"x = torch.randn(100, device='cuda', requires_grad=True)\ny = Double.apply(x)\n{call}"
    assert results(body) == ["PASSED", "FAILED"]


@pytest.mark.parametrize(
    ("ids", "result"),
    [
        ("torch.arange(50)", "PASSED"),
        ("torch.arange(51)", "FAILED"),
        ("torch.arange(50).roll(7)", "PASSED"),
        ("torch.arange(51).roll(7)", "FAILED"),
        ("torch.tensor([3, -100, 49])", "PASSED"),
        ("torch.tensor([3, -99, 49])", "FAILED"),
        ("torch.tensor([3, -100, 49] * 20)", "PASSED"),
        ("torch.tensor([3, -1, 49] * 20)", "FAILED"),
        ("torch.tensor([*range(30), -100, -100])", "PASSED"),
        ("doubled(torch.arange(20).cuda())", "UNKNOWN"),
        ("doubled(torch.arange(20).cuda()) + 1", "UNKNOWN"),
        ("doubled(torch.arange(20).cuda()).zero_()", "PASSED"),
        ("torch.empty(20, dtype=torch.int64, device='cuda')", "UNKNOWN"),
    ],
)
def test_indices_are_judged_by_their_real_values(ids, result):
    assert results(f"gathered({ids}.cuda())")[-1] == result


def test_a_tensor_that_a_kernel_only_reads_keeps_its_values():
    assert results("ids = torch.arange(40).cuda()\ngathered(ids)\ngathered(ids, ids.max().item())") == [
        "PASSED",
        "FAILED",
    ]


def test_views_of_one_storage_are_one_buffer():
    body = "x = torch.ones(256, device='cuda')\nfor gap in 128, 1: double[(2,)](x, x[gap:], 128, 64)"
    apart, overlapping = verdicts(body)
    assert (apart.result, overlapping.faults[0].kind) == ("PASSED", "RACE")


@pytest.mark.parametrize("read", ["y.sum().item()", "y.cpu().tolist()", "bool((y > 0).all())", "x[y > 0]"])
def test_a_script_that_needs_a_kernels_values_keeps_what_came_before(read):
    first, rest = verdicts(f"x = torch.ones(8).cuda()\ny = doubled(x)\n{read}\ndoubled(x, False)")
    assert (first.result, rest.result, rest.location.text) == ("PASSED", "UNKNOWN", read)
    assert "needs a GPU" in rest.reason


def test_printing_comparing_and_timing_do_not_stop_a_script(capsys):
    body = """
    x = torch.ones(8).cuda()
    y = doubled(x)
    print(y, f"{y.max():.3f}")
    torch.testing.assert_close(y, 2 * x)
    assert torch.allclose(2 * x, y)
    triton.testing.do_bench(lambda: doubled(x, False))
    """
    assert results(body) == ["PASSED", "FAILED"]
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("needs a GPU")) == ("", 2)


@pytest.mark.parametrize(
    "made",
    [
        "torch.nn.Linear(8, 8).cuda()(torch.ones(8, device=0))",
        "torch.nn.Linear(8, 8).to('cuda', torch.float16).bias",
        "torch.compile(torch.relu)(torch.randn(8, device='cuda', generator=torch.Generator('cuda').manual_seed(1)))",
        "torch.set_default_device('cuda') or torch.ones(8)",
        "torch.ones(8).pin_memory().to(device=triton.runtime.driver.active.get_active_torch_device())",
    ],
)
def test_ways_to_put_a_tensor_on_the_device(made):
    run = JITFunction.run
    assert results(f"torch.manual_seed(0)\ndoubled({made})\nassert not torch.ones(1).cuda().cpu().is_cuda") == [
        "PASSED"
    ]
    assert (torch.ones(1).device.type, JITFunction.run) == ("cpu", run)


def test_every_autotune_config_is_judged():
    body = """
    tuned = triton.autotune([triton.Config({"BLOCK": b}) for b in (32, 64)], key=["n"])(double)
    x = torch.ones(96).cuda()
    tuned[lambda meta: (triton.cdiv(96, meta["BLOCK"]),)](x, torch.empty_like(x), 96, MASKED=False)
    """
    (verdict,) = verdicts(body)
    assert (verdict.result, verdict.configs_passed, verdict.configs_total) == ("FAILED", 1, 2)


def test_a_library_operator_runs_its_gpu_body():
    body = """
    @torch.library.custom_op("recorded_test::double", mutates_args=(), device_types="cuda")
    def operator(x: torch.Tensor) -> torch.Tensor:
        return doubled(x)

    operator.register_autograd(lambda ctx, dy: doubled(dy.contiguous(), False))
    operator(torch.ones(100, device="cuda", requires_grad=True)).sum().backward()
    """
    assert results(body) == ["PASSED", "FAILED"]


def test_inference_mode_and_empty_tensors():
    body = "with torch.inference_mode():\n    for n in 0, 100: doubled(torch.ones(n, device='cuda').reshape(n), False)"
    assert results(body) == ["PASSED", "FAILED"]


def test_kernels_made_for_the_interpreter_are_recorded_too(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert results("doubled(torch.ones(100).cuda(), False)") == ["FAILED"]


def test_a_descriptor_made_on_the_host():
    body = """
    from triton.tools.tensor_descriptor import TensorDescriptor

    @triton.jit
    def clear(rows):
        rows.store([tl.program_id(0) * 16], tl.zeros([16], tl.float32))

    for length in 64, 80:
        clear[(5,)](TensorDescriptor(torch.ones(64, device="cuda"), [length], [1], [16]))
    """
    assert results(body) == ["PASSED", "FAILED"]


def test_scripts_that_give_nothing_to_judge_say_why():
    assert "launched no kernel" in verdicts("sys.exit(0)")[0].reason
    assert "raised ZeroDivisionError" in verdicts("1 / 0")[0].reason
    with pytest.raises(UsageError, match="no script"):
        recorded_script(Path("absent.py"), [])


def run_pytest(body, *flags):
    Path("test_theirs.py").write_text(dedent(body))
    words = ["-m", "pytest", "--disable-plugin-autoload", "-p", "formalera.cli.pytest_plugin", *flags]
    return python(*words) if flags else subprocess.run([sys.executable, *words], capture_output=True, text=True)


SUITE = """
import pytest
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

def test_launches():
    doubled(torch.ones(128, device="cuda"), False)

def test_compares():
    x = torch.ones(100, device="cuda")
    torch.testing.assert_close(doubled(x, False), 2 * x)

def test_reads():
    assert doubled(torch.ones(8, device="cuda")).sum().item() == 16
"""


def test_the_plugin_fails_the_run_on_a_planted_fault():
    run = run_pytest(KERNELS + SUITE, "--formalera")
    assert run.returncode == 1, run.stdout + run.stderr
    for text in ("out-of-bounds read of x", "2 passed · 1 failed", "1 failed, 1 passed, 1 skipped", "test_reads, at"):
        assert text in run.stdout


def test_the_plugin_passes_a_run_with_no_fault():
    run = run_pytest(KERNELS + SUITE, "--formalera", "-k", "launches")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "1 passed · 0 failed" in run.stdout


def test_without_the_flag_the_plugin_imports_nothing():
    run = run_pytest("import sys\ndef test(): assert not {'torch', 'formalera.engine'} & sys.modules.keys()")
    assert run.returncode == 0, run.stdout


def test_what_a_launch_leaves_in_its_tensors_is_checked():
    (verdict,) = verdicts("""
        tuned = triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["n"])(double)
        x = torch.randn(100, device="cuda")
        tuned[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, x, 100)
    """)
    assert "trial runs" in verdict.faults[0].message


@pytest.mark.parametrize(
    ("copies", "test", "result"), [(1, "ids >= 0", "PASSED"), (1, "ids < 7", "FAILED"), (8, "ids >= 0", "UNKNOWN")]
)
def test_a_mask_in_memory_keeps_its_values(copies, test, result):
    assert results(f"""
        @triton.jit
        def masked(table, ids, valid, y):
            i = tl.program_id(0)
            tl.store(y + i, tl.load(table + tl.load(ids + i), mask=tl.load(valid + i), other=0))
        ids, table = torch.tensor([3, -1, 0, 7] * {copies}, device="cuda"), torch.randn(8, device="cuda")
        masked[(len(ids),)](table, ids, {test}, torch.empty(len(ids), device="cuda"))
    """) == [result]


def test_a_heuristic_that_reads_a_setting_is_asked_again():
    assert results("""
        guessed = triton.heuristics({"MASKED": lambda arguments: careful})(double)
        x = torch.randn(100, device="cuda")
        for careful in True, False:
            guessed[(2,)](x, torch.empty_like(x), 100, 64)
    """) == ["PASSED", "FAILED"]


def test_a_script_cannot_hide_that_it_needs_a_gpu():
    assert results("""
        try:
            doubled(torch.randn(8, device="cuda")).sum().item()
        except:
            pass
    """) == ["PASSED", "UNKNOWN"]


def test_a_cpu_tensor_does_not_pass():
    (verdict,) = verdicts("double[(1,)](torch.randn(64), torch.empty(64, device='cuda'), 64, 64)")
    assert (verdict.result, "x is a CPU tensor" in verdict.reason) == ("UNKNOWN", True)


def test_a_launch_is_judged_at_its_own_offset_alone():
    body = "x = torch.ones(200, device='cuda'); doubled(x[8:]); doubled(x[9:], False); doubled(x[:1])"
    assert results(body) == ["PASSED", "FAILED", "PASSED"]
