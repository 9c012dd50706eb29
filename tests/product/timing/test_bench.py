"""`bench`, with a stand-in for the GPU; the work that it counts; and its torch baselines."""

import json
import sys
import xml.etree.ElementTree as ET
from functools import partial
from pathlib import Path

import pytest
import torch

from formalera import specs
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.cost import cost
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES
from formalera.runtime.files import check_report
from formalera.timing import accuracy, baselines, process, timer

QWEN, T = "Qwen/Qwen3.8-27B@1.0:", 16384
GPU = torch.cuda.is_available()
OPTIONS = "--reference", "twice.py", "--no-cache"


@pytest.fixture
def bench(cli, write_kernels, monkeypatch):
    def run(*words, bandwidth=1e9):
        write_kernels("safe", "unsafe")
        Path("twice.py").write_text("def reference(x): return x + x\ndef thrice(x): return 3 * x\n")
        monkeypatch.syspath_prepend(Path(__file__).parent)
        monkeypatch.setenv("BANDWIDTH", str(bandwidth))
        monkeypatch.setattr(timer, "PROCESS", "bench_stand_in")
        return cli("bench", "ops.py::safe", *words)

    return run


@pytest.mark.skipif(GPU, reason="there is a GPU")
def test_with_no_gpu_it_says_so(cli, write_kernels):
    run = cli("bench", write_kernels("safe"), "--reference", "ops.py::safe")
    assert run.status == 2 and "needs a CUDA GPU" in run.err


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_shipped_kernel_is_timed_on_the_gpu(cli):
    target = f"{Path(__file__).parents[3]}/kernels/qwen3_8/norms.py::gated_norm"
    run = cli("bench", target, "--size", "T=4096", "--json")
    (timing,) = run.results[0]["timings"]
    assert run.status == 0 and timing["error"] < 1e-2
    assert min(timing[key] for key in ("seconds", "eager_seconds", "compiled_seconds", "roofline_seconds")) > 0


def test_each_size_gets_a_row_and_a_bar(bench):
    run = bench(*OPTIONS, "--size", "N=200", "--size", "N=1,M=3", "--plot", "chart.svg")
    rows = [" ".join(line.split()) for line in run.out.splitlines()]
    assert rows[1] == "safe twice.py N=200 PASSED 2.0 us 1 GB/s 80% 2.50x 2.50x 0e+00"
    assert rows[2].startswith("safe twice.py N=1 PASSED") and run.status == 0
    texts = [part.text for part in ET.parse("chart.svg").iter()]
    assert {"Share of the roofline, a <stand-in>", "safe N=200 PASSED", "80%", "32%"} <= set(texts)
    check_report(Path("chart.svg"), "--plot")  # The next run may replace it.


def test_a_time_below_the_floor_and_a_size_outside_the_domain_are_flagged(bench):
    run = bench(*OPTIONS, "--size", "N=300", "--size", "N=4097", "--json")
    fast, outside = run.results[0]["timings"]
    assert (fast["bytes"], fast["below_floor"], run.status) == (2400, True, 3)
    assert (outside["seconds"], outside["notes"]) == (None, ["no Plan was verified at these sizes"])
    assert json.loads(run.out)["device"]["bandwidth"] == 1e9


def test_a_wrong_kernel_is_timed_too_and_its_error_shows(bench):
    run = bench("--reference", "twice.py::thrice", "--size", "N=100", "--json")
    (timing,) = run.results[0]["timings"]
    assert (run.status, timing["inaccurate"]) == (1, True) and timing["error"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("size", ["N", "N=-1", "N=1;M=2", ""])
def test_a_malformed_size_is_a_usage_error(bench, size):
    run = bench(*OPTIONS, "--size", size)
    assert run.status == 2 and "cannot read --size" in run.err


@pytest.mark.parametrize(
    ("spec_id", "moved", "operations"),
    [
        (QWEN + "embedding", 8 * T + 2 * 2 * T * 5120, 0),
        (QWEN + "layers[*].input_norm", 2 * (2 * T + 1) * 5120, 0),
        (QWEN + "layers[*].mlp.up_proj", 2 * (T * 5120 + 17408 * (5120 + T)), 2 * T * 5120 * 17408),
        (QWEN + "layers[*].attn.prefill", 2 * T * 256 * (2 * 24 + 2 * 4), 4 * 24 * 256 * T * (T + 1) // 2),
        (QWEN + "layers[*].deltanet.recurrence", 682098688, 4 * T * 48 * 128 * 128),
        ("google/gemma-3-1b-pt@1.0:layers[*].attn.local.decode", 2 * 256 * (2 * 4 + 2 * 512), 4 * 4 * 256 * 512),
    ],
)
def test_the_work_of_a_spec(spec_id, moved, operations):
    spec = specs.load(spec_id)
    found = cost(spec, dict.fromkeys(spec.signature.sizes, T))
    assert (found.bytes, found.operations) == (moved, pytest.approx(operations, rel=5e-3))


SMALL = """
from formalera.specs.models.qwen3_8_27b import qwen3_5

MODEL = qwen3_5(
    "small", "1", vocabulary=11, context=64, depth=2, attention_layers=[1], hidden=12, intermediate=10, eps=1e-2,
    heads=4, kv_heads=2, head_dim=16, rotary_dim=8, theta=100,
    key_heads=2, key_dim=4, value_heads=6, value_dim=5, taps=4,
)
"""
FUSED = ["mlp_residual+input_norm", "deltanet.conv+deltanet.split", "mlp.gate_proj+mlp.up_proj+mlp.activation"]


def test_each_baseline_computes_its_spec():
    Path("small.py").write_text(SMALL)
    fused = ["small.py:" + "+".join(f"layers[*].{name}" for name in run.split("+")) for run in FUSED]
    torch.manual_seed(0)
    errors = {}
    for spec_id in (*specs.spec_ids("small.py"), *fused):
        spec = specs.load(spec_id)
        point = dict.fromkeys(spec.signature.sizes, 7)
        inputs = {
            t.name: (torch.randn if t.dtype.is_float else lambda shape: torch.randint(11, shape))(
                [evaluate(n, point) for n in t.sizes]
            ).to(TORCH_DTYPES[t.dtype])
            for t in spec.signature.tensors
        }
        if function := baselines.of_spec(spec_id):
            outputs = outputs if isinstance(outputs := function(*inputs.values()), tuple) else (outputs,)
            assert [y.dtype for y in outputs] == [TORCH_DTYPES[y.dtype] for y in spec.outputs], spec_id
        errors[spec_id] = function and accuracy.largest_error(spec, point, inputs, outputs)
    assert [name for name, error in errors.items() if error is None or error > 2e-2] == [
        "small.py:layers[*].deltanet.recurrence"
    ]


def test_a_fused_baseline_compiles_as_one_graph():
    function = baselines.of_spec(QWEN + "layers[*].mlp_residual+layers[*].input_norm")
    x = torch.ones(2, 5120)
    total, _ = torch.compile(function, backend="eager", fullgraph=True)(x, x, x[0])
    assert torch.equal(total, 2 * x)


def test_a_long_scan_is_compared_where_time_allows(monkeypatch):
    monkeypatch.setattr(accuracy, "_SECONDS", 1.0)
    spec = specs.load(QWEN + "layers[*].deltanet.recurrence")
    point = dict.fromkeys(spec.signature.sizes, 300)
    inputs = {t.name: torch.zeros([evaluate(n, point) for n in t.sizes]) for t in spec.signature.tensors}
    assert accuracy.largest_error(spec, point, inputs, [inputs["v"] + 1, inputs["state"]]) == 1


REFERENCES = {
    "function": "def reference(x, update): return torch.add(x, update) * FACTOR",
    "problem": """
class Model(torch.nn.Module):
    def forward(self, x): return torch.add(x, x) * FACTOR
def get_init_inputs(): return []
def get_inputs(): return [torch.ones(2)]
""",
}


@pytest.mark.parametrize("kind", REFERENCES)
def test_a_reference_file_is_compiled_with_the_modules_beside_it(kind, monkeypatch):
    Path("folder").mkdir()
    Path(f"folder/beside_{kind}.py").write_text("FACTOR = 3\n")
    Path("folder/reference.py").write_text(f"import torch\nfrom beside_{kind} import FACTOR\n{REFERENCES[kind]}")
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    place = {"file": "folder/reference.py", "attribute": None, "eval": False}
    signature = specs.load(QWEN + "layers[*].mlp_residual").signature
    call = baselines.of_reference(place, signature, [torch.ones(2)] * 2, "cpu")
    assert process._compiled(call)().tolist() == [6, 6]
