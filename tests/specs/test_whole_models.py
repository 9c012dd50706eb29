"""The nodes of each architecture, composed along the graph, are the model of transformers."""

import numpy as np
import pytest
import torch
from beside_transformers import InFloat64, forward, specified, with_random_weights
from model_configs import GEMMA, LLAMA, MOE, QWEN, SMALL

VARIANTS = {
    **SMALL,
    "plain rope": {**SMALL[LLAMA], "rope_parameters": {"rope_theta": 100}, "num_key_value_heads": None},
    "no global layer": {**SMALL[GEMMA], "sliding_window_pattern": 6, "num_hidden_layers": 1, "rope_scaling": None},
    "shares as they are": {**SMALL[MOE], "norm_topk_prob": False, "num_hidden_layers": 1},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_prompt_and_two_more_tokens_give_the_same_logits(name):
    """The prompt is longer than Gemma's window. Qwen's three rows of positions differ."""
    model, real = specified(VARIANTS[name]), with_random_weights(VARIANTS[name])
    ours, theirs, start = {}, None, 0
    for length in (9, 1, 1):
        ids = torch.randint(37, (length,))
        positions = torch.randint(500, (3, length)) if name == QWEN else torch.arange(start, start + length) + 400
        with InFloat64():
            output = real(ids[None], position_ids=positions.unsqueeze(-2), cache=theirs, use_cache=True)
        logits = forward(model, real, ours, ids=ids, positions=positions)
        np.testing.assert_allclose(logits, output.logits[0], rtol=0, atol=1e-10)
        theirs, start = output.cache, start + length
