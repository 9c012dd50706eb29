"""What is proved of a node, from its spec, about a sequence that comes in parts."""

import pytest

from formalera.engine.ir.errors import Unsupported
from formalera.specs import layers
from formalera.specs.catalogue import splitting
from formalera.specs.catalogue.chains import ModelPart
from formalera.specs.language import F32, Definition, Index, Model, Node, Size, State, Tensor, total, where
from formalera.specs.models import MODELS

T, S = Size("T", at_most=64), Size("S", at_most=64)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.id)
def test_every_node_of_the_library_splits(model):
    assert ModelPart(model, None, None).splits() == {node.path: True for node in model.nodes}


def node(value, left=None):
    def define():
        x, y, state, final = Tensor("x", F32, T), Tensor("y", F32, T), Tensor("state", F32, 1), Tensor("final", F32, 1)
        t = Index("t", T)
        y[t] = value(x, state, t)
        final[Index("i", 1)] = left(x, state) if left else 0
        return Definition([x, state], [y, final])

    return Node("node", define, "x -> y")


def scan(step, start=lambda state: state[0], short=0):
    def states(x, state, t, name="h"):
        h = State(name, over=t)
        h[0] = start(state)
        h[t + 1] = step(h[t], x[t], t)
        return h

    return node(
        lambda x, state, t: states(x, state, t)[t + 1], lambda x, state: states(x, state, Index("t", T), "g")[T - short]
    )


def delayed(x, state, t):
    return where(t < 1, state[0], x[t - 1])


@pytest.mark.parametrize(
    ("made", "is_causal", "resumes"),
    [
        (node(lambda x, state, t: 2 * x[t]), True, True),
        (node(lambda x, state, t: t * x[t]), True, False),
        (node(lambda x, state, t: x[t] / T), False, False),
        (node(lambda x, state, t: x[T - 1 - t]), False, False),
        (node(lambda x, state, t: total(s := Index("s", T), x[s], only=s <= t)), True, False),
        (node(delayed, lambda x, state: x[T - 1]), True, True),
        (node(delayed, lambda x, state: x[0]), True, False),
        (scan(lambda h, x, t: h * h + x), True, True),
        (scan(lambda h, x, t: h * t + x), True, False),
        (scan(lambda h, x, t: h * h + x, start=lambda state: 2 * state[0]), True, False),
        (scan(lambda h, x, t: h * h + x, short=1), True, False),
    ],
)
def test_a_node_splits_only_if_its_formula_does(made, is_causal, resumes):
    assert (splitting.is_causal(made), splitting.resumes(made)) == (is_causal, resumes)


@pytest.mark.parametrize(
    ("window", "scalar", "ends"), [(4, None, True), (5, None, False), (None, None, False), (4, 9, False)]
)
def test_a_decode_node_must_be_the_last_token_of_the_prefill(window, scalar, ends):
    prefill = Node("prefill", layers.prefill(T, 2, 1, 4, window=4), "q, k, v -> o")
    decode = Node("decode", layers.decode(S, 2, 1, 4, window=window, scalar=scalar), "q, ks, vs -> o", optional=True)
    assert splitting.history_of(prefill, decode) == [1, 2] and splitting.ends(prefill, decode) == ends


def test_a_model_that_looks_ahead_has_no_decoding_step():
    part = ModelPart(Model("ahead", "1", [node(lambda x, state, t: x[T - 1])]), None, None)
    with pytest.raises(Unsupported, match="node is not proved"):
        part.claim([], caches=True, decodes=True, grows=False, last=False)
