"""A launch passes only if it builds and fits on the device."""

import random
import sys
from pathlib import Path

import pytest
import torch
from launching import analyzed, function

import formalera
from formalera import frontends
from formalera.frontends.backend.builds import Builds, in_a_child

sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks"))
from soundness import builds as benchmark

MATMUL = """
    r, k = tl.arange(0, 128), tl.arange(0, BK)
    acc = tl.zeros([128, 128], tl.float32)
    for start in range(0, N // 128 - BK, BK):
        a = tl.load(X + (start + k[None, :]) * 128 + r[:, None])
        acc = tl.dot(a, tl.load(X + (start + k[:, None]) * 128 + r[None, :]), acc)
    tl.store(Y + r[:, None] * 128 + r[None, :] + SLIP, acc)
"""
HALVES = {"x": "f16[N]", "parameters": "BK: tl.constexpr, SLIP: tl.constexpr"}
COPY = "i = tl.arange(0, 256)\ntl.store(Y + i, {})"
DESCRIBED = "tl.store(Y + tl.arange(0, 64), tl.make_tensor_descriptor(X, [N], [1], [64]).load([0]))"


def tuned(*configs, key='["N"]'):
    listed = ", ".join(f"triton.Config(dict(BK={k}, SLIP={slip}), num_stages={n})" for k, n, slip in configs)
    return f"@triton.autotune([{listed}], key={key})"


@pytest.fixture
def requests(monkeypatch):
    """Those that reach the compiler."""
    seen = []
    monkeypatch.delenv("FORMALERA_COMPILE_ALL", raising=False)
    monkeypatch.setattr(frontends, "BUILDS", Builds(stages=lambda request: seen.append(request) or in_a_child(request)))
    return seen


def test_a_product_of_bytes_is_not_compiled(requests):
    body = MATMUL.replace("tl.float32", "tl.int32").replace(", acc)", ", acc, out_dtype=tl.int32)", 1)
    assert analyzed(body, **{**HALVES, "x": "i8[N]"}, options="BK=64, SLIP=0").startswith("PROVED")
    assert not requests


@pytest.mark.parametrize(("side", "compiles", "expected"), [(64, False, "PROVED"), (256, True, "of shared memory")])
def test_a_descriptor_from_the_host_is_compiled_only_if_its_block_is_large(side, compiles, expected, requests):
    parts = {
        "top": "from triton.tools.tensor_descriptor import TensorDescriptor",
        "parameters": "D",
        "options": f"TensorDescriptor(y, [256, 256], [256, 1], [{side}, {side}])",
    }
    assert expected in analyzed("D.store([0, 0], tl.full(D.block_shape, 1.0, tl.float32))", **parts)
    assert bool(requests) == compiles


def _with_assembly(text):
    return COPY.format(f'tl.inline_asm_elementwise("{text}", "=f,f", [tl.load(X + i)], tl.float32, True, 1)')


def test_inline_assembly_is_assembled_once_for_all_configs(requests):
    body, decorator = _with_assembly("{ .reg .f32 t; abs.f32 t, $1; neg.f32 $0, t; }"), tuned((32, 2, 0), (64, 3, 0))
    assert analyzed(body, parameters=HALVES["parameters"], decorator=decorator).startswith("PROVED")
    assert len(requests) == 1


@pytest.mark.parametrize(("warps", "expected"), [(8, "PROVED"), (4, "ptxas refuses")])
def test_inline_assembly_that_a_thread_can_have_only_once(warps, expected):
    body = _with_assembly(".reg .f32 t; abs.f32 t, $1; neg.f32 $0, t;")
    assert expected in analyzed(body, options=f"num_warps={warps}")


def test_what_compiles_alike_is_compiled_once(requests):
    """Here, each number of stages without a loop, and each value of an argument that is not specialised."""
    body = "tl.store(Y + tl.arange(0, 64), tl.sort(tl.load(X + tl.arange(0, 64))) + N)"
    parts = {"parameters": HALVES["parameters"], "decorator": tuned((32, 2, 0), (32, 3, 0))}
    assert analyzed(body, jit="(do_not_specialize=['N'])", **parts).startswith("PROVED")
    assert len(requests) == 1


def test_an_ordinary_kernel_is_not_compiled(requests):
    assert analyzed(MATMUL, **HALVES, options="BK=64, SLIP=0").startswith("PROVED")
    assert not requests


UNROLLED = """
    r, acc = tl.arange(0, 128), tl.zeros([128, 128], tl.float32)
    tile = r[:, None] * 128 + r[None, :]
    for trip in tl.static_range(8):
        a = tl.load(X + trip % {period} * 16384 + tile)
        acc = tl.dot(a, tl.load(X + (8 + trip % {period}) * 16384 + tile), acc)
    tl.store(Y + tile, acc)
"""


def test_the_products_of_an_unrolled_loop_share_their_memory(monkeypatch):
    monkeypatch.delenv("FORMALERA_COMPILE_ALL", raising=False)
    monkeypatch.setattr(frontends, "BUILDS", Builds(stages=pytest.fail))
    assert analyzed(UNROLLED.format(period=8), x="f16[N]", where="N == 2**18").startswith("PROVED")


def test_equal_loads_are_merged_and_keep_their_memory():
    assert "bytes of shared memory" in analyzed(UNROLLED.format(period=4), x="f16[N]", where="N == 2**18")


def test_shared_memory_is_the_devices():
    options = "BK=64, SLIP=0, num_stages=5"
    assert analyzed(MATMUL, **HALVES, options=options).startswith("PROVED")
    assert "a program can have 101376" in analyzed(MATMUL, **HALVES, options=options, device="l40s")


def test_a_constexpr_size_that_leaves_a_loop_only_when_it_is_large():
    body = """
        i = tl.arange(0, 16384)
        for s in tl.range(0, C, 16384, num_stages=6):
            tl.store(Y + s + i, tl.load(X + s + i, mask=s + i < C), mask=s + i < C)
    """
    parts = {"parameters": "C: tl.constexpr", "options": "x.numel(), num_warps=16"}
    assert "bytes of shared memory" in analyzed(body, where="N <= 2**20", **parts)
    assert analyzed(body, where=["N <= 16384", "N % 16 == 0"], **parts).startswith("PROVED")


def test_a_wrong_config_that_the_tuner_skips_is_no_fault():
    assert analyzed(MATMUL, **HALVES, decorator=tuned((32, 3, 0), (128, 5, -1))).startswith("PROVED")
    assert "out-of-bounds" in analyzed(MATMUL, **HALVES, decorator=tuned((32, 3, 0), (64, 3, -1)))


def test_a_key_that_lets_a_config_reach_sizes_at_which_it_does_not_fit():
    body = MATMUL.replace("* 128 + r", "* (N // 4096) + r", 2).replace("N // 128 - BK", "2048")
    parts = {**HALVES, "parameters": "W, " + HALVES["parameters"], "options": "x.numel() // 4096"}
    body, where = body.replace("(N // 4096)", "W"), "2**19 <= N <= 2**20"
    assert "add the sizes to the key" in analyzed(
        body, **parts, where=where, decorator=tuned((32, 3, 0), (128, 5, 0), key=[])
    )
    assert analyzed(body, **parts, where=where, decorator=tuned((32, 3, 0), (128, 5, 0))).startswith("PROVED")


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ('tl.load(X + i, cache_modifier=".ca", eviction_policy="evict_last")', "ptxas refuses"),
        ('tl.inline_asm_elementwise("add.f33 $0, $1, $1;", "=f,f", [tl.load(X + i)], tl.float32, True, 1)', "ptxas"),
        ('tl.load(X + i).to(tl.float8e4nv, fp_downcast_rounding="rtz").to(tl.float32)', "UNSAFE|crashed"),
    ],
)
def test_what_the_back_end_refuses(value, complaint):
    result = analyzed(COPY.format(value))
    assert not result.startswith("PROVED") and any(word in result for word in complaint.split("|")), result


def test_a_name_that_ptx_reserves(tmp_path):
    kernel = "@triton.jit\ndef _(X):\n    tl.load(X)\n"
    run = "def run(x):\n    _[(1,)](x)\n    return x\n"
    (file := tmp_path / "named.py").write_text("import triton\nimport triton.language as tl\n" + kernel + run)
    report = formalera.analyze(f"{file}::run", args="x=f32[1]", jobs=1)
    assert [finding.message for finding in report.findings] == ["`_` cannot be launched on the H100"]


def test_more_registers_than_a_program_has():
    body = "i = tl.arange(0, 1 << 17)\nx = tl.load(X + i)\ntl.store(Y + i, x / tl.sum(x))"
    assert "registers, and a program can have" in analyzed(
        body, where="N == 2**17", options="num_warps=32, maxnreg=200"
    )


@pytest.mark.parametrize(
    ("allocator", "device", "expected"),
    [
        (None, "h200", "triton.set_allocator"),
        (None, "a100", "PROVED"),
        ("torch.empty(size, dtype=torch.int8, device='cuda')", "b200", "PROVED"),
        ("torch.empty(size, dtype=torch.int8)", "h100", "the allocator does not return"),
        ("torch.empty(1024, dtype=torch.int8, device='cuda')", "h100", "the allocator does not return"),
        ("None", "h100", "the allocator does not return"),
    ],
)
def test_a_descriptor_needs_an_allocator(allocator, device, expected):
    before = f"triton.set_allocator(lambda size, alignment, stream: {allocator})" if allocator else ""
    assert expected in analyzed(DESCRIBED, before=before, device=device)


def test_one_files_allocator_is_not_anothers(tmp_path):
    text = (Path(__file__).parents[2] / "device" / "cases" / "allocator_bad.py").read_text()
    setting = "triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device='cuda'))\n"
    (tmp_path / "a.py").write_text(text + setting)
    (tmp_path / "b.py").write_text(text)
    report = formalera.analyze("a.py::run", "b.py::run", args="x=f32[32,64]", jobs=1)
    assert [result.result for result in report.results] == ["PASSED", "FAILED"]


def test_a_grid_past_the_limit_is_the_only_finding():
    body = "i = tl.program_id(1) * 256 + tl.arange(0, 256)\ntl.store(Y + i, tl.load(X + i, mask=i < N), mask=i < N)"
    report = formalera.analyze(function(body, grid="(1, triton.cdiv(x.numel(), 256))"), args="x=f32[N]")
    assert [finding.message for finding in report.findings] == ["a grid past the device's limit"]


@pytest.mark.parametrize(
    ("options", "default", "narrowed"),
    [
        ('input_precision="TF32"', None, "tf32"),
        ('input_precision="bf16x3"', None, "bf16x3"),
        ("allow_tf32=False", "tf32", "tf32"),
        ("allow_tf32=0", None, None),
        ("", "ieee", None),
    ],
)
def test_a_narrow_product_is_listed(options, default, narrowed, monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", default) if default else monkeypatch.delenv("TRITON_F32_DEFAULT", False)
    tile = "i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]\nx = tl.load(X + i)\n"
    result = analyzed(tile + f"tl.store(Y + i, tl.dot(x, x, {options}))")
    assert result.startswith("PROVED") and (
        f"operands to {narrowed}" in result if narrowed else "operands" not in result
    )


@pytest.mark.parametrize(("rounding", "expected"), [("rtne", "PASSED"), ("rtz", "UNKNOWN")])
def test_rounding_toward_zero_is_not_torchs_cast(rounding, expected):
    run = function(COPY.format(f"tl.load(X + i).to(tl.bfloat16, fp_downcast_rounding={rounding!r})"))
    report = formalera.verify(run, args="x=f32[256]", reference=lambda x: (x.bfloat16().float(), torch.zeros_like(x)))
    assert report.result == expected


def test_a_descriptors_atomic_maximum_of_halves():
    body = "tl.make_tensor_descriptor(Y, [64], [1], [64]).atomic_max([0], tl.load(X + tl.arange(0, 64)))"
    before = "triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device='cuda'))"
    assert analyzed(body, x="f16[N]", before=before).startswith("PROVED")


@pytest.mark.sweep(keep=lambda device: device == "h100")
@pytest.mark.parametrize("device", ["h100", "a100", "b200"])
def test_the_quick_check_clears_nothing_that_the_compiler_refuses(device):
    draw = random.Random(device)
    probes = [*draw.sample([*benchmark.operations()], 6), *(benchmark.shaped(draw) for _ in range(3))]
    outcomes = [benchmark.audit(probe, device) for probe in probes]
    assert ("cleared", None) in outcomes and not any(problem for _, problem in outcomes)


def test_a_kernel_that_crashes_ptxas_for_one_capability_is_left_to_the_compiler():
    body = """
i = tl.arange(0, 4096)
x = tl.load(X + i, mask=i < N, other=0.0)
tl.store(Z + i * N, x / tl.sum(x) + tl.load(Y + i), mask=i < N)
"""
    probe = benchmark.Probe("vector", body, "f16", "f32", warps=2)
    assert [benchmark.audit(probe, device)[0] for device in ("l40s", "h100")] == ["compiled", "cleared"]
