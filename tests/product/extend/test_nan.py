import json
import math
import tomllib
from pathlib import Path

import nan_kernels as kernels
import numpy as np
import pytest
import torch
from warm_python import python

import formalera
from formalera import frontends
from formalera.extend.nan import NAN
from formalera.testing import check_domain

VECTOR = {"args": "x=f32[N]", "where": "N <= 4096"}
MATRIX = {"args": "x=f32[M,N]", "where": ["M <= 8", "N <= 8"]}


def relu(x):
    return torch.relu(x)


@pytest.mark.parametrize("how", ["propagating", "where negative", "where at most", "tested", "halved"])
def test_a_relu_that_keeps_nan_passes(how):
    assert formalera.verify(kernels.relu(how), reference=relu, nan=True, **VECTOR).level == "PROVED"


@pytest.mark.parametrize(
    ("how", "size", "suspect"),
    [
        ("plain", 1, "y = tl.maximum(x, 0.0)"),
        ("where positive", 1, "x > 0"),
        ("where at least", 1, "x >= 0"),
        ("floored first", 1, "-inf"),
        ("plain in one lane", 71, "i == 70"),
    ],
)
def test_a_relu_that_drops_nan_fails_with_a_witness(how, size, suspect):
    assert formalera.verify(kernels.relu(how), reference=relu, **VECTOR).level == "PROVED"
    (finding,) = formalera.verify(kernels.relu(how), reference=relu, nan=True, **VECTOR).findings
    witness = finding._fault.witnesses[0]
    assert (finding.kind, finding.sizes, finding.inputs) == ("COUNTEREXAMPLE", {"N": size}, "extreme")
    assert witness.shows == f"output[{size - 1}]: kernel 0, spec nan" and f"x[{size - 1}] = nan" in witness.inputs
    assert suspect in finding._fault.location.text


@pytest.mark.parametrize(
    ("how", "reference", "result"),
    [
        ("softmax", lambda x: x.softmax(1), "PASSED"),  # The maximum drops it, and the sum brings it back.
        ("max", lambda x: x.amax(1), "FAILED"),
        ("reduce", lambda x: x.amax(1), "PASSED"),
        ("atomic", lambda x: x.amax(1), "UNKNOWN"),
        ("triangle", lambda x: x.tril() * 2, "PASSED"),
        ("triangle", lambda x: x * torch.full_like(x, 2).tril(), "FAILED"),  # 0 * NaN is NaN.
    ],
)
def test_each_element_gets_the_nans_that_it_does_in_the_reference(how, reference, result):
    report = formalera.verify(kernels.rows(how), reference=reference, nan=True, **MATRIX)
    assert report.result == result and "nan: " in (report.reason or "nan: "), report.reason
    for witness in (finding._fault.witnesses[0] for finding in report.findings):
        x, ((_, index),) = torch.ones(*witness.sizes.values()), witness.draw.overrides
        x[index] = math.nan
        assert reference(x)[tuple(json.loads(witness.shows.partition(":")[0].removeprefix("output")))].isnan()


@pytest.mark.parametrize(
    "reference", [lambda x: torch.where(x >= 0, x, 0.0), lambda x: torch.where(x <= 0, 0.0, x)], ids=["drops", "keeps"]
)
def test_a_reference_that_branches_on_the_nan_is_not_guessed_at(reference):
    """The two have one formula over the reals."""
    assert formalera.verify(kernels.relu("plain"), reference=reference, nan=True, **VECTOR).result == "UNKNOWN"
    assert formalera.verify(kernels.relu("propagating"), reference=reference, nan=True, **VECTOR).result == "PASSED"


def test_an_online_softmax_is_proved():
    folder = Path(__file__).parents[2] / "cases" / "reported"
    case, module = (
        tomllib.loads((folder / "cases.toml").read_text())["softmax_pool_a"],
        frontends.load_module(folder / "softmax_pool_a.py"),
    )
    assert formalera.verify(module.run, reference=module.reference, args=case["args"], where=case["where"], nan=True)


def test_the_option_the_key_and_the_repro_script(formalera_command):
    Path("k.py").write_text(Path(kernels.__file__).read_text() + "run = relu('plain')\n")
    Path("ref.py").write_text("def reference(x):\n    return x.relu()\n")
    table = '[relu]\ntarget = "k.py::run"\nreference = "ref.py"\nargs = ["x=f32[8]"]\n'
    Path("formalera.toml").write_text(table)
    assert [formalera_command(*words).status for words in (["verify", "--nan"], ["analyze", "--nan"])] == [1, 2]
    assert "x[0] = nan" in formalera_command("explain", "F-0001", "--repro", "repro.py").out
    shown = python("repro.py")
    assert shown.returncode == 1 and "reproduced: output[0] is 0; it should be nan" in shown.stdout, shown
    Path("formalera.toml").write_text(table + "nan = true")
    assert [formalera_command(command).status for command in ("verify", "analyze")] == [1, 0]


def contains(flow, tile, registers):
    def on_nan(causes, outcome):
        return all(np.all(outcome | ~np.isnan(registers[cause])) for cause in causes if cause in registers)

    truth = tile.astype(bool)
    return bool(flow) and on_nan(flow.nan, np.isnan(tile)) and on_nan(flow.true, truth) and on_nan(flow.false, ~truth)


def test_the_domain_is_a_sound_lattice():
    checked = check_domain(NAN, contains, programs=120)
    assert all(checked[primitive] for primitive in NAN.transfers if primitive.name not in ("AND", "OR", "NOT"))
