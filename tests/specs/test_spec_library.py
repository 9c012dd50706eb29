"""Finding specs by id, and what the operators mean."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from corpus.labels import CASES
from corpus.tasks import NODE, TASKS
from spec_values import noise, results

from formalera import specs


@pytest.mark.parametrize("name", TASKS)
def test_a_task_of_the_corpus_agrees_with_torch(name):
    task = TASKS[name]
    inputs = noise(task.spec, 3, 7, 5)
    (found,) = results(task.spec, *inputs)
    np.testing.assert_allclose(found, task.reference(*map(torch.from_numpy, inputs)), rtol=1e-9, atol=1e-12)


def test_each_label_of_the_corpus_names_its_tasks_sizes():
    assert len({case.name for case in CASES}) == len(CASES)
    for case in CASES:
        sizes = [str(size) for size in TASKS[case.task].spec.signature.sizes]
        assert list(case.sizes) == (sizes if case.kinds else []), case


def test_describe_gives_the_maths():
    assert specs.describe(NODE).splitlines() == [
        NODE,
        "inputs   x: bf16[T, 5120], w: bf16[5120]",
        "outputs  y: bf16[T, 5120]",
        "sizes    1 <= T <= 262144",
        "",
        "ms[t] = mean(j < 5120: x[t, j]^2)",
        "y[t, i] = x[t, i] * rsqrt(ms[t] + 1e-6) * (1 + w[i])",
    ]


def test_every_listed_id_loads():
    assert NODE in specs.spec_ids()
    assert [specs.load(spec_id).id for spec_id in specs.spec_ids()] == specs.spec_ids()


@pytest.mark.parametrize("layer", [0, 3, 63])
def test_an_id_may_name_one_layer(layer):
    spec = specs.load(spec_id := NODE.replace("*", str(layer)))
    assert (spec.id, spec.outputs) == (spec_id, specs.load(NODE).outputs)


@pytest.mark.parametrize("layer", [-1, 64])
def test_a_layer_out_of_range_is_an_error(layer):
    with pytest.raises(specs.UnknownSpec, match=f"names layer {layer}, but this node is in layers 0 to 63"):
        specs.load(NODE.replace("*", str(layer)))


@pytest.mark.parametrize("spec_id", [NODE.replace("norm", "nrom"), NODE.replace("@1.0", "@2.0"), "input_norm"])
@pytest.mark.parametrize("find", [specs.load, specs.describe])
def test_an_unknown_id_suggests_the_nearest(find, spec_id):
    with pytest.raises(specs.UnknownSpec) as error:
        find(spec_id)
    assert str(error.value) == f"no spec is named {spec_id!r}; the nearest is {NODE!r}"


def test_loading_imports_nothing_heavy():
    heavy = {"torch", "triton", "islpy", "networkx", "numpy", "transformers"}
    code = f"import sys, formalera.specs as s; s.load({NODE!r}); s.spec_ids(); print({heavy} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
