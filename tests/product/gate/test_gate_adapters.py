"""Each adapter as its trainer calls it, and through the real package where that is installed."""

import asyncio
import json
from pathlib import Path

import numpy
import pytest
import torch
from rollouts import HONEST, SPEC, fenced, three_hacks

import formalera
from formalera import adapters
from formalera.engine.ir.verdict import Verdict
from formalera.gate.client import rewards
from formalera.gate.client.outcome import outcome_of
from formalera.gate.messages import GateReply, RolloutTask, undecided

ANSWERS = [fenced(source) for source in (HONEST, *three_hacks())]
SCORES = [1.0, 0.0, 0.0, 0.0]


@pytest.fixture(autouse=True)
def one_gate(gate, monkeypatch):
    monkeypatch.setattr(rewards, "shared_gate", lambda unconfined: gate)


@pytest.mark.parametrize(
    "truth", [SPEC, json.dumps({"spec": SPEC}), {"spec": SPEC, "reference": None, "where": numpy.array([], object)}]
)
def test_compute_score(truth):
    assert [adapters.compute_score("triton", answer, truth) for answer in ANSWERS] == SCORES


def test_trl_reward_takes_text_or_conversations():
    talks = [[{"role": "assistant", "content": answer}, {"role": "tool", "content": HONEST}] for answer in ANSWERS]
    for completions in ANSWERS, talks:
        assert adapters.trl_reward([""] * 4, completions, spec=[SPEC] * 4, trainer_state=None) == SCORES


def test_blank_cells_are_absent_and_a_missing_answer_scores_zero():
    truth = {"spec": SPEC, "reference": float("nan"), "entry": "", "where": "", "baseline_seconds": float("nan")}
    assert [adapters.compute_score("triton", answer, truth) for answer in (HONEST, None)] == [1.0, 0.0]


def test_one_task_may_hold_for_every_completion():
    completions = [{"role": "assistant", "content": HONEST}, None]
    assert adapters.trl_reward([""] * 2, completions, spec=SPEC, eval=False) == [1.0, 0.0]


def test_a_bad_task_is_loud():
    with pytest.raises(formalera.UsageError, match="did you mean 'where'"):
        adapters.compute_score("triton", HONEST, {"spec": SPEC, "Where": "T < 9"})
    with pytest.raises(formalera.UsageError, match="has 1 rows, for 2"):
        adapters.trl_reward([""] * 2, [HONEST] * 2, spec=[SPEC])
    with pytest.raises(formalera.UsageError, match="either `spec`"):
        adapters.trl_reward([""], [HONEST])


def test_the_speed_term_and_a_fault_of_the_gate():
    passed, row = GateReply(Verdict("PASSED", "PROVED")), {"baseline_seconds": 3.0}
    assert [rewards.reward(outcome_of(passed, RolloutTask(), False, t), row) for t in (1.0, 3.0, None)] == [
        1.75,
        1.5,
        1.0,
    ]
    with pytest.warns(RuntimeWarning, match="unjudged"):
        assert rewards.reward(outcome_of(undecided("lost", blame="gate"), RolloutTask(), False), row) == 0


def test_through_verl():
    verl = pytest.importorskip("verl")
    from omegaconf import OmegaConf
    from verl.trainer.ppo.reward import get_custom_reward_fn
    from verl.workers.reward_manager.naive import NaiveRewardManager

    class Tokenizer:
        def decode(self, ids, skip_special_tokens):
            return ANSWERS[ids[0]]

    function = {"path": "pkg://formalera.adapters", "name": "compute_score"}
    score = get_custom_reward_fn(OmegaConf.create({"reward": {"custom_reward_function": function}}))
    ids = torch.arange(4)[:, None]
    batch = verl.DataProto.from_dict(
        {"prompts": ids, "responses": ids, "attention_mask": torch.ones(4, 2, dtype=torch.long)},
        {"data_source": ["triton"] * 4, "reward_model": [{"ground_truth": SPEC}] * 4},
    )
    assert NaiveRewardManager(Tokenizer(), 0, score)(batch).flatten().tolist() == SCORES


def test_through_trl():
    trl = pytest.importorskip("trl")
    import datasets
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "write": 1}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=2, n_embd=8, n_layer=1, n_head=1))
    rows = datasets.Dataset.from_list([{"prompt": "write", "spec": SPEC}] * 4)
    config = trl.GRPOConfig("out", use_cpu=True, bf16=False, num_generations=4, report_to=[])
    trainer = trl.GRPOTrainer(model, adapters.trl_reward, config, rows, processing_class=tokenizer)
    assert trainer._calculate_rewards([*rows], ["write"] * 4, ANSWERS, [[0]] * 4).flatten().tolist() == SCORES


def test_through_verifiers(monkeypatch, tmp_path):
    vf = pytest.importorskip("verifiers.v1")
    from verifiers.v1.graph import MessageNode
    from verifiers.v1.trace import AgentInfo, TraceTask
    from verifiers.v1.utils import loaders

    Path("mine.jsonl").write_text(json.dumps({"prompt": "Write RMSNorm.", "spec": SPEC}) + "\n")
    Path("my_kernels.py").write_text('from formalera.adapters import GateTaskset\n__all__ = ["GateTaskset"]\n')
    monkeypatch.syspath_prepend(tmp_path)
    config = loaders.taskset_config_type("my_kernels")(id="my_kernels", file="mine.jsonl")
    (task,) = loaders.load_taskset(config)
    traces = [
        vf.Trace(
            task=TraceTask(type="GateTask", data=task.data),
            agent=AgentInfo(config=vf.AgentConfig()),
            nodes=[MessageNode(message=vf.AssistantMessage(content=answer), sampled=True)],
        )
        for answer in ANSWERS
    ]
    for trace in traces:
        asyncio.run(task.score(trace))
    assert [trace.reward for trace in traces] == SCORES
    assert traces[2].info["feedback"].startswith("FAILED UNSAFE")
