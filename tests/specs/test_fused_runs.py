"""Ids with `+`: which nodes make a run, what it takes and returns, and its values."""

import re
from pathlib import Path

import numpy as np
import pytest
from beside_transformers import specified
from model_configs import GEMMA, MOE, QWEN, SMALL
from spec_values import noise, results

from formalera import specs
from formalera.specs.catalogue import graph
from formalera.specs.catalogue.library import find


def run_of(model, names):
    """A name that starts with a dot is in every layer."""
    return f"{model}:" + "+".join(f"layers[*]{name}" if name[0] == "." else name for name in names.split("+"))


@pytest.mark.parametrize(
    ("model", "names", "inputs", "outputs"),
    [
        (QWEN, "embedding+.input_norm", "ids embedding_table input_norm_w", "x h"),
        (QWEN, ".mixer_residual+.post_attention_norm", "x update post_attention_norm_w", "new_x h"),
        (QWEN, ".mlp_residual+.input_norm", "x update input_norm_w", "new_x h"),
        (QWEN, ".mlp_residual+final_norm", "x update final_norm_w", "h"),
        (QWEN, ".mlp.gate_proj+.mlp.up_proj+.mlp.activation", "h gate_proj_w up_proj_w", "inner"),
        (QWEN, ".attn.q_gate_split+.attn.q_norm+.attn.q_rope", "q_and_gate q_norm_w cos sin", "gate q"),
        (QWEN, ".attn.prefill+.attn.output_gate", "q k v gate", "o"),
        (QWEN, ".deltanet.conv+.deltanet.split", "qkv conv_w conv_past", "conv_kept q k v"),
        (
            QWEN,
            ".deltanet.k_l2norm+.deltanet.decay+.deltanet.recurrence+.deltanet.gated_norm",
            "k a decay_a_log decay_dt_bias q v beta recurrence_state z gated_norm_w",
            "recurrence_final o",
        ),
        (GEMMA, ".attn.k_norm+.attn.local.k_rope", "k k_norm_w local_cos local_sin", "new_k"),
        (MOE, ".moe.router+.moe.routing+.moe.gate_up_proj", "h router_w gate_up_proj_w", "experts shares gate up"),
    ],
)
def test_a_run_is_its_nodes_one_after_another(model, names, inputs, outputs):
    specified(SMALL[model])
    spec = specs.load(run_of("model.py", names))
    assert [[t.name for t in side] for side in (spec.signature.tensors, spec.outputs)] == [
        inputs.split(),
        outputs.split(),
    ]
    given = noise(spec, 6)
    values = dict(zip(inputs.split(), given, strict=True))
    for node in find(spec.id)[1]:
        alone, own = node.definition.spec(node.path), node.path.rpartition(".")[2]
        reads = [*node.reads, *(f"{own}_{t.name}" for t in alone.signature.tensors[len(node.reads) :])]
        writes = [*node.writes, *(f"{own}_{t.name}" for t in alone.outputs[len(node.writes) :])]
        values.update(zip(writes, results(alone, *map(values.get, reads)), strict=True))
    for name, found in zip(outputs.split(), results(spec, *given), strict=True):
        np.testing.assert_allclose(found, values[name.removeprefix("new_")], rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    "names",
    [
        "embedding+lm_head",
        ".input_norm+.post_attention_norm",
        ".input_norm+.input_norm",
        ".mlp.activation+.mlp.gate_proj",
        ".attn.k_rope+.attn.q_rope",  # They share cos and sin, but the next q is a later layer's.
        ".attn.q_proj+.deltanet.z_proj",
        ".attn.q_gate_split+.attn.output_gate",  # The gate is direct, but q leaves and comes back as o.
        ".mixer_residual+.mlp_residual",
    ],
)
def test_nodes_that_are_not_adjacent_are_no_run(names):
    with pytest.raises(specs.UnknownSpec, match=f"are not adjacent, in that order, in {QWEN}"):
        specs.load(run_of(QWEN, names))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (".attn.decode+.attn.output_gate", "layers[*].attn.decode is optional"),
        (".attn.q_norm+.attn.q_rpoe", f"the nearest is '{QWEN}:layers[*].attn.q_rope'"),
        ("layers[2].input_norm+layers[2].attn.q_proj", "names layer 2, but this node is in layers 3, 7, 11"),
        ("layers[2].input_norm+.attn.q_proj", "one run is layers[3].input_norm+layers[3].attn.q_proj"),
        ("layers[3].attn.q_norm+layers[7].attn.q_rope", "do not run together in the layers named"),
        ("layers[3].mlp_residual+layers[3].input_norm", "one run is layers[0].mlp_residual+layers[1].input_norm"),
        ("layers[3].mlp_residual+final_norm", "one run is layers[63].mlp_residual+final_norm"),
    ],
)
def test_a_wrong_run_is_explained(names, message):
    with pytest.raises(specs.UnknownSpec, match=re.escape(message)):
        specs.load(run_of(QWEN, names))


@pytest.mark.parametrize(
    "names", ["layers[3].mlp_residual+layers[4].input_norm", ".mlp_residual+ layers[63].input_norm"]
)
def test_a_run_may_name_its_layers(names):
    general = specs.load(run_of(QWEN, ".mlp_residual+.input_norm"))
    spec = specs.load(run_of(QWEN, names))
    assert (spec.signature, spec.outputs) == (general.signature, general.outputs)


def test_a_run_is_only_in_the_layers_that_have_all_of_it():
    def layers(model, names):
        return [tuple(step.layer for step in steps) for steps in graph.runs(*find(run_of(model, names)))[1]]

    assert layers(QWEN, ".mlp_residual+.input_norm") == [(n, n + 1) for n in range(63)]
    assert layers(GEMMA, ".attn.q_norm+.attn.q_rope") == [(n, n) for n in (5, 11, 17, 23)]


def test_describe_gives_the_call_and_then_each_node():
    lines = specs.describe(run_of(QWEN, ".mlp_residual+final_norm")).splitlines()
    assert lines[1:5] == [
        "inputs   x: bf16[T, 5120], update: bf16[T, 5120], final_norm_w: bf16[5120]",
        "outputs  h: bf16[T, 5120]",
        "",
        "layers[*].mlp_residual: x, update -> x",
    ]
    assert "final_norm: x -> h" in lines


TWO_NODES = """
from formalera.specs.language import *

N = Size("N", at_most=50)
i = Index("i", N)

def first():
    ids, y = Tensor("ids", I32, N, within=(0, 9)), Tensor("y", {dtype}, N)
    y[i] = {value}
    return Definition([ids], [y])

def second():
    at, y = Tensor("at", I32, N, within=(0, {top})), Tensor("y", F32, N)
    table = Tensor("table", F32, {top} + 1, {width})
    y[i] = table[at[i], 0]
    return Definition([at, table], [y])

MODEL = Model("two", "1", [Node("first", first, "ids -> at"), Node("second", second, "{reads} -> y")])
"""


def two_nodes(dtype="I32", value="ids[i] // 2", top=4, reads="at"):
    Path("two.py").write_text(TWO_NODES.format(dtype=dtype, value=value, top=top, reads=reads, width=1))
    return specs.load("two.py:first+second")


def test_a_computed_integer_may_be_an_index():
    (y,) = results(two_nodes(), [9, 0, 3], np.arange(5.0)[:, None] * 10)
    assert y.tolist() == [40, 0, 10]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "I64"}, "second reads at as at, which has another dtype or shape"),
        ({"top": 3}, "not proved an integer in that range"),
        ({"value": "ids[i] / 3"}, "not proved an integer in that range"),
        ({"reads": "ids"}, "not proved an integer in that range"),
    ],
)
def test_a_value_must_fit_the_node_that_reads_it(change, message):
    with pytest.raises(specs.UnknownSpec, match=message):
        two_nodes(**change)


def test_a_size_of_one_node_is_not_taken_for_an_index_of_another():
    text = TWO_NODES.format(dtype="I32", value="0", top=4, reads="at", width="Size('i')")
    Path("two.py").write_text(text.replace("y[i] = table[at[i], 0]", "t = Index('t', N); y[t] = table[at[t], 0]"))
    with pytest.raises(specs.UnknownSpec, match="i is a size in one of these nodes and an index in another"):
        specs.load("two.py:first+second")
