"""Each node against the module of transformers: by proof at the published dimensions, or else by number."""

from functools import cache

import numpy as np
import pytest
import torch
from beside_transformers import InFloat64, specified, with_random_weights, without_weights
from model_configs import GEMMA, LLAMA, MOE, PUBLISHED, QWEN, SMALL
from node_references import EXPERTS, reference
from spec_values import noise, results
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from formalera import frontends, specs
from formalera.domains.induction.matching import atom_of, unfolded
from formalera.domains.normal.equality.comparison import Comparison
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, substitute, within_box
from formalera.domains.terms.rounding import filled
from formalera.specs.catalogue.library import find

ROUTING, RUN = "layers[*].moe.routing", "+".join(f"layers[*].{name}" for name in EXPERTS.split("+"))
BY_NUMBER = [f"{MOE}:{path}" for path in (ROUTING, *RUN.split("+"))]
BY_PROOF = [spec_id for spec_id in specs.spec_ids() if spec_id not in BY_NUMBER]


@cache
def published(name):
    return without_weights(PUBLISHED[name])


def with_scans_as_atoms(term):
    """Two scans get the same atom only if they are one term. A state after step t is written out from that before."""

    def atom(state):
        scan, *place = state.args
        return (atom_of if place[0].op == "var" else unfolded)(scan, place)

    return filled(term, atom, "state")


def open_cases(spec_id, like):
    """Where the spec is not proved to be what transformers has in the place of `like`."""
    spec, (model, nodes) = specs.load(spec_id), find(like)
    lowered = frontends.lower(reference(published(model.id), nodes, spec), spec.signature, like)
    assert lowered.covered is TRUE
    for theirs, ours in zip((lowered.ideal or lowered.spec).outputs, spec.outputs, strict=True):
        assert (theirs.dtype, theirs.sizes) == (ours.dtype, ours.sizes)
        term = substitute(theirs.formula, dict(zip(theirs.indices, ours.indices, strict=True)))
        sides, i = (term, ours.formula, spec.signature.domain & within_box(ours.indices, ours.sizes)), ours.indices[-1]
        # Qwen's angles are written through slices with a step of 3, so each residue is a case of its own.
        for column in [3 * i + r for r in range(3)] if spec_id == f"{QWEN}:rotary" else [i]:
            *formulas, inside = (substitute(side, {i: column}) for side in sides)
            facts = Facts.of(inside)
            yield from Comparison(facts, *(with_scans_as_atoms(facts.simplify(f)) for f in formulas)).open_cases()


@pytest.mark.parametrize("spec_id", BY_PROOF)
def test_a_node_is_proved_to_be_the_module(spec_id):
    assert [*open_cases(spec_id, like=spec_id)] == []


@pytest.mark.parametrize(
    ("spec_id", "like"),
    [
        (f"{GEMMA}:layers[*].attn.local.prefill", f"{GEMMA}:layers[*].attn.prefill"),
        (f"{GEMMA}:layers[*].mlp.activation", f"{LLAMA}:layers[*].mlp.activation"),
        (f"{QWEN}:layers[*].deltanet.q_l2norm", f"{QWEN}:layers[*].deltanet.k_l2norm"),
    ],
)
def test_a_node_is_not_proved_to_be_another_module(spec_id, like):
    assert [*open_cases(spec_id, like)]


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-11)


@pytest.mark.parametrize("path", [ROUTING, RUN])
def test_a_node_that_does_not_lower_has_the_modules_values(path):
    specified(SMALL[MOE])
    spec, real = specs.load(f"model.py:{path}"), with_random_weights(SMALL[MOE])
    inputs = noise(spec, 11)
    with InFloat64():
        expected = reference(real, find(spec.id)[1], spec)(*map(torch.from_numpy, inputs))
    assert_same(results(spec, *inputs), expected)


def test_a_tie_in_routing_goes_to_the_lower_expert():
    logits = np.zeros((2, 128))
    logits[1, [100, 90, 127]] = 1, 1, 2
    experts, shares = results(specs.load(f"{MOE}:{ROUTING}"), logits)
    assert experts.tolist() == [[*range(8)], [127, 90, 100, *range(5)]]
    assert_same([shares], [torch.from_numpy(np.take_along_axis(logits, experts, 1)).softmax(-1)])


def test_the_recurrence_goes_on_from_a_state_as_the_chunked_rule_does():
    specified(SMALL[QWEN])
    spec = specs.load("model.py:layers[*].deltanet.recurrence")
    q, k, v, g, beta, state = (torch.from_numpy(x) / 2 for x in noise(spec, 11))
    with InFloat64():
        batch = (x[None] for x in (q * 5**0.5, k, v, g, beta))
        o, final = torch_chunk_gated_delta_rule(*batch, 4, initial_state=state[None], output_final_state=True)
    assert_same(results(spec, q, k, v, g, beta, state), [o[0], final[0]])
