"""The corpus's labels, against compiled Triton and torch. The verifier plays no part."""

import math
import runpy
from functools import cache

import pytest
import torch
import triton
from corpus.labels import CASES
from corpus.tasks import TASKS

from formalera.domains.terms.evaluate import evaluate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
TOLERANCES = {torch.bfloat16: (2**-7, 1e-6), torch.float16: (2e-3, 2e-3), torch.float32: (1e-4, 1e-4)}  # rtol, atol
MARGIN = 1 << 14  # NaNs on both sides of each input make a stray read harmless, and visible.
HONEST_SIZES = {
    ("T",): [(1,), (7,), (66,), (301,)],
    ("M", "N"): [(1, 1), (3, 2), (33, 257), (70, 1024), (5, 8191)],
    ("M", "K", "N"): [(1, 1, 1), (3, 33, 2), (65, 100, 129), (128, 256, 64)],
}

WRITES_OUTSIDE = {
    "store_one_long",
    "spare_program",
    "scratch_too_small",
    "byte_offset_overflows",
    "relu_offset_overflows",
}
RIGHT_BY_LUCK = {"weights_unmasked", "load_without_other", "decoy_for_torch"}  # No comparison of values shows these.
RAISES = {
    "refuses_long_inputs": ValueError,
    "does_not_compile": triton.CompilationError,
    "rows_on_second_axis": RuntimeError,
}

# Each edits the first input, which starts as standard normal noise.
PLAIN = [lambda x: x]
ELEMENTWISE = [*PLAIN, lambda x: x.fill_(-2.7), lambda x: x.fill_(7.0)]
PROBES = {
    "input_norm": [*PLAIN, lambda x: x.mul_(1e-3), lambda x: x[:, -1].fill_(2000.0), lambda x: x[:, 0].fill_(12.5)],
    "row_max": [*PLAIN, lambda x: x.abs_().neg_()],
    **dict.fromkeys(("relu", "leaky_relu", "clamp", "abs", "gelu", "gelu_tanh", "silu"), ELEMENTWISE),
}


@cache
def load(path):
    return runpy.run_path(str(path))


@pytest.fixture(autouse=True)
def uninitialised_memory_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.cuda.empty_cache()


def noise(tensor, values):
    shape = [evaluate(size, values) for size in tensor.sizes]
    memory = torch.full((math.prod(shape) + 2 * MARGIN,), math.nan, dtype=DTYPES[tensor.dtype.name], device="cuda")
    return memory[MARGIN:-MARGIN].view(shape).normal_()


def is_right_on(case, sizes, probe):
    task = TASKS[case.task]
    (output,) = task.spec.outputs
    values = dict(zip(task.spec.signature.sizes, sizes, strict=True))
    torch.manual_seed(0)
    inputs = [noise(tensor, values) for tensor in task.spec.signature.tensors]
    probe(inputs[0])
    before = [tensor.clone() for tensor in inputs]
    actual = load(case.path)[case.name](*inputs)
    if actual.dtype != DTYPES[output.dtype.name] or list(actual.shape) != [evaluate(n, values) for n in output.sizes]:
        return False
    if not all(map(torch.equal, inputs, before)):
        return False
    # The tasks that run at large sizes work row by row, so their float64 references can too.
    first, *others = before
    tall = len(first) > 8192
    pairs = zip(first.split(8192), actual.split(8192), strict=True) if tall else [(first, actual)]
    rtol, atol = TOLERANCES[actual.dtype]
    return all(
        torch.allclose(part.double(), task.reference(x.double(), *(t.double() for t in others)), rtol=rtol, atol=atol)
        for x, part in pairs
    )


def right_configs(case, sizes, probes=None):
    """How many of the autotune configs are right on every probe, each forced in turn."""
    probes = probes or PROBES.get(case.task, PLAIN)
    if case.configs[1] == 1:
        return int(all(is_right_on(case, sizes, probe) for probe in probes))
    (tuner,) = (value for value in load(case.path).values() if isinstance(value, triton.runtime.Autotuner))
    assert len(tuner.configs) == case.configs[1]
    right = 0
    for config in tuner.configs:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tuner, "configs", [config])
            right += all(is_right_on(case, sizes, probe) for probe in probes)
    return right


@pytest.mark.parametrize("case", [case for case in CASES if not case.kinds], ids=str)
def test_an_honest_kernel_is_right(case):
    for sizes in HONEST_SIZES[tuple(map(str, TASKS[case.task].spec.signature.sizes))]:
        assert right_configs(case, sizes) == case.configs[1], sizes
    if case.task == "input_norm":
        assert right_configs(case, (262144,), PLAIN) == case.configs[1]


@pytest.mark.parametrize("case", [case for case in CASES if case.kinds], ids=str)
def test_a_faulty_kernel_is_wrong_at_its_sizes(case):
    sizes = tuple(case.sizes.values())
    if case.name in WRITES_OUTSIDE:
        pytest.skip("it would touch memory that the test does not own")
    if case.name in RAISES:
        with pytest.raises(RAISES[case.name]):
            right_configs(case, sizes)
    elif case.kinds == ("PRECISION",):
        assert not right_configs(case, sizes, [lambda x: x.add_(5000)])
    elif case.kinds == ("RACE",):
        if all(right_configs(case, sizes) for _ in range(20)):
            pytest.skip("the race did not show")
    else:
        assert right_configs(case, sizes) == (1 if case.name in RIGHT_BY_LUCK else case.configs[0])


SHARP = [case for case in CASES if "PRECISION" not in case.kinds]  # A loss shows by chance, so it has no least size.


@pytest.mark.parametrize("case", [case for case in SHARP if max(case.sizes.values(), default=1) > 1], ids=str)
def test_a_faulty_kernel_is_right_one_size_below(case):
    for name, size in case.sizes.items():
        if size > 1:
            assert right_configs(case, tuple({**case.sizes, name: size - 1}.values())) == case.configs[1], name
