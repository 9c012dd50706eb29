"""`conformance`, on the shipped kernels and on a small model of a user's own."""

import json
import re
import shutil
from pathlib import Path

import pytest

import formalera
from formalera import specs
from formalera.specs.catalogue import graph, library

QWEN = "Qwen/Qwen3.8-27B@1.0"
SHIPPED = Path(__file__).parents[3] / "kernels" / "qwen3_8"

FADE, UPDATE = (
    "        state *= fade\n",
    "        state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]\n",
)
# Each trap is a shipped kernel with one slip in it: (target, node, {right: wrong}).
TRAPS = {
    "w for 1 + w": ("norms.py::head_norm", "attn.q_norm", {"(1 + w))": "w)"}),
    "1 + w in the gated norm": (
        "norms.py::gated_norm",
        "deltanet.gated_norm",
        {"* weight *": "* (1 + weight) *"},
    ),
    "q and gate as two halves": (
        "pointwise.py::split_query_and_gate",
        "attn.q_gate_split",
        {"X + 2 * head * DIM": "X + (head + head // 24 * 24) * DIM", "(2 * head + 1)": "(head + head // 24 * 24 + 24)"},
    ),
    "interleaved pairs": (
        "rope.py::rope",
        "attn.q_rope",
        {"i % PAIRS, i < PAIRS, i + PAIRS - i // PAIRS * 2 * PAIRS": "i // 2, i % 2 == 0, i + 1 - i % 2 * 2"},
    ),
    "rope over the whole head": (
        "rope.py::rope",
        "attn.k_rope",
        {"dim, cos.shape[1], 4": "dim, dim // 2, 4", "HEADS * PAIRS + pair": "HEADS * 32 + pair % 32"},
    ),
    "attention heads by %": ("attention.py::prefill", "attn.prefill", {"n // GROUP": "n % KV_HEADS"}),
    "value heads by %": (
        "deltanet.py::recurrence",
        "deltanet.recurrence",
        {"n // (VALUE_HEADS // KEY_HEADS)": "n % KEY_HEADS"},
    ),
    "a mean in the l2 norm": (
        "norms.py::key_l2_norm",
        "deltanet.k_l2norm",
        {"length = tl.sum(x * x, 1)": "length = tl.sum(x * x, 1) / DIM"},
    ),
    "decay after the update": ("deltanet.py::recurrence", "deltanet.recurrence", {FADE + UPDATE: UPDATE + FADE}),
    "a SiLU output gate": ("pointwise.py::output_gate", "attn.output_gate", {"SILU=False": "SILU=True"}),
}


def edited(target, node, slips):
    file = target.partition("::")[0]
    source = (SHIPPED / file).read_text()
    for right, wrong in slips.items():
        assert right in source
        source = source.replace(right, wrong)
    Path(file).write_text(source)
    return formalera.verify(target, spec=f"{QWEN}:layers[*].{node}")


@pytest.mark.sweep(keep=lambda whole: not whole)
@pytest.mark.parametrize("whole", [False, True])
def test_every_node_of_qwen_has_a_proved_kernel_and_its_chains_are_proved(cli, whole):
    decoder = Path(shutil.copytree(SHIPPED, "shipped"), "decoder.py")
    if not whole:  # Tracing 64 layers takes longer than all the rest.
        decoder.write_text(re.sub(r"@formalera.chains\(MODEL, numbered.*\n", "", decoder.read_text()))
    run = cli("conformance", QWEN, "shipped", "--json", "--jobs", 1)
    nodes, chains, continuations = map(json.loads(run.out).get, ("nodes", "chains", "continuations"))
    assert [chain["level"] for chain in chains] == ["PROVED"] * (4 + 2 * whole)
    assert [pair["result"] for pair in continuations] == ["PASSED"] * (2 + whole)
    assert [(f"{QWEN}:{n['node']}", n["level"]) for n in nodes] == [(name, "PROVED") for name in specs.spec_ids(QWEN)]
    assert {result["domain"].partition("; ")[0] for result in run.results} == {"1 <= T <= 262144", "1 <= S <= 262144"}
    assert run.status == 0


@pytest.mark.sweep(keep=lambda trap: trap not in ("value heads by %", "decay after the update"))
@pytest.mark.parametrize("trap", TRAPS)
def test_a_kernel_that_falls_into_a_trap_fails(trap):
    assert {finding.kind for finding in edited(*TRAPS[trap]).findings} == {"COUNTEREXAMPLE"}


def test_32_bit_offsets_fail_where_the_mlp_passes_two_to_the_31():
    (finding, *_) = edited("pointwise.py::swiglu", "mlp.activation", {".to(tl.int64)": ""}).findings
    assert (finding.kind, finding.sizes) == ("UNSAFE", {"T": 2**31 // 17408 + 1})


def test_a_softmax_without_its_maximum_fails():
    slips = {"tl.maximum(top, tl.max(scores, 1) * SCALE)": "top", '-float("inf"), tl.float32)': "0.0, tl.float32)"}
    assert {finding.kind for finding in edited("attention.py::prefill", "attn.prefill", slips).findings} == {
        "PRECISION"
    }


def test_a_running_maximum_that_starts_at_zero_fails():
    slips = {'-float("inf"), tl.float32)': "0.0, tl.float32)"}
    assert [finding.kind for finding in edited("attention.py::prefill", "attn.prefill", slips).findings] == [
        "PRECISION"
    ]


TOY = """
from formalera.specs.language import F32, Definition, Index, Model, Node, Size, Tensor

N = Size("N", at_most=4096)

def scaled(factor):
    x, y, i = Tensor("x", F32, N), Tensor("y", F32, N), Index("i", N)
    y[i] = factor * x[i]
    return Definition([x], [y])

MODEL = Model("toy", "1", [
    Node("layers[*].first", lambda: scaled(2), "x -> h", range(3)),
    Node("layers[*].second", lambda: scaled(1), "h -> x", range(3)),
])
"""
BODIES = {"right": "double(x)", "wrong": "double(double(x))", "opaque": "double(x).digamma()"}


@pytest.fixture
def toy(write_kernels, cli):
    def run(claims, *options):
        Path("toy.py").write_text(TOY)
        file = write_kernels(file="kernels/ops.py")
        for number, (spec, body, *where) in enumerate(claims):
            spec = spec if "@" in spec else f"../toy.py:{spec}"
            marks = f"@formalera.implements({spec!r})" + "".join(f"\n@formalera.shapes(where={w!r})" for w in where)
            function = f"\n{marks}\ndef {body}{number}(x):\n    return {BODIES[body]}\n"
            file.write_text(file.read_text() + function)
        return cli("conformance", "toy.py", "kernels", *options)

    return run


FIRST, BOTH, ACROSS = "layers[*].first", "layers[*].first+layers[*].second", "layers[*].second+layers[*].first"


@pytest.mark.parametrize(
    ("claims", "standings", "status"),
    [
        ([(BOTH, "right")], ["PASSED", "PASSED"], 0),
        ([(FIRST, "right")], ["PASSED", "UNCOVERED"], 3),
        ([(BOTH, "right", "N <= 8")], ["UNCOVERED", "UNCOVERED"], 3),
        ([(BOTH, "right", "N <= 8"), (FIRST, "right", "N > 8")], ["PASSED", "UNCOVERED"], 3),
        ([(BOTH, "right", "N <= 8", "N > 8")], ["PASSED", "PASSED"], 0),
        ([(BOTH, "right"), (FIRST, "wrong")], ["FAILED", "PASSED"], 1),
        ([(BOTH, "right"), (FIRST, "opaque")], ["UNKNOWN", "PASSED"], 3),
        ([(f"{QWEN}:layers[*].deltanet.beta", "wrong")], ["UNCOVERED", "UNCOVERED"], 3),
    ],
)
def test_the_status_follows_the_worst_node(toy, claims, standings, status):
    run = toy(claims, "--json")
    assert ([node["result"] for node in json.loads(run.out)["nodes"]], run.status) == (standings, status)


def test_a_kernel_fused_across_layers_leaves_the_ends_uncovered(toy):
    run = toy([(ACROSS, "right")])
    rows = [" ".join(line.split()) for line in run.out.splitlines()]
    assert rows[1:5] == [
        "layers[*].first right0 (fused) PASSED PROVED",
        "layers[*].first none in layer 0 UNCOVERED",
        "layers[*].second right0 (fused) PASSED PROVED",
        "layers[*].second none in layer 2 UNCOVERED",
    ]
    assert run.status == 3


def test_the_sizes_that_no_kernel_is_proved_for_are_named(toy):
    assert "none for N >= 9" in toy([(BOTH, "right", "N <= 8")]).out


def test_a_kernel_that_needs_what_another_hides_covers_nothing():
    model = library.model_named(QWEN)

    def first(path):
        return graph.runs(model, library.find(f"{QWEN}:{path}")[1])[1][0]

    hiding, needing = (
        first("layers[*].mlp.up_proj+layers[*].mlp.activation"),
        first("layers[*].mlp.activation+layers[*].mlp.down_proj"),
    )
    assert graph.chainable(model, [hiding, needing]) == {hiding}
    assert graph.chainable(model, [hiding, needing, hiding[:1]]) == {hiding, needing, hiding[:1]}


def test_a_file_that_does_not_import_keeps_a_covered_model_from_passing(toy):
    Path("kernels").mkdir()
    Path("kernels/broken.py").write_text("from formalera import implements\nimport no_such_module\n")
    run = toy([(BOTH, "right")])
    assert run.status == 3 and "no_such_module" in run.out


def test_a_misspelt_model_is_a_usage_error(cli):
    run = cli("conformance", "Qwen/Qwen3.8-27B", SHIPPED)
    assert run.status == 2 and repr(QWEN) in run.err


def test_a_softplus_that_overflows_fails_though_the_spec_does_too_where_every_input_is_large():
    slips = {"tl.maximum(u, 0.0) + tl.log(1 + tl.exp(-tl.abs(u)))": "tl.log(1 + tl.exp(u))"}
    assert {finding.kind for finding in edited("pointwise.py::decay", "deltanet.decay", slips).findings} == {
        "PRECISION"
    }
