"""Each trainer's real reward step, set up by its own config, against a real server. It needs the trainer's package."""

import asyncio
import json
import runpy
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch
from rollouts import HONEST, ROOT, SPEC, UNCONFINED, WRONG, edited, fenced

from formalera import adapters

ANSWERS = [*map(fenced, (HONEST, WRONG, edited(before="if w[0] > 9:\n    return x"))), "I cannot."]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    start = runpy.run_path(str(ROOT / "benchmarks" / "gate" / "served.py"))["Server"]
    with closing(start("--jobs", "1", "--timeout", "300", "--no-cache", *["--unconfined"] * UNCONFINED)) as server:
        (file := tmp_path_factory.mktemp("server") / "token").write_text(server.token)
        yield server, {"url": server.url, "token_file": str(file)}


@pytest.fixture
def options(request, monkeypatch):
    """The gate's, once the trainer is known to be there. The server must then get every answer."""
    for name in "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY":
        monkeypatch.setenv(name, "1")
    pytest.importorskip(request.param)
    server, options = request.getfixturevalue("started")
    before = server.metrics()["formalera_check_seconds_count"]
    yield options
    assert server.metrics()["formalera_check_seconds_count"] == before + len(ANSWERS)


@pytest.mark.parametrize("options", ["verl"], indirect=True)
@pytest.mark.parametrize("manager", ["loop", "naive", "batch"])
def test_verl(options, manager):
    import verl
    from omegaconf import OmegaConf
    from verl.experimental.reward_loop.reward_manager import naive
    from verl.trainer.ppo.reward import get_custom_reward_fn
    from verl.workers.reward_manager import get_reward_manager_cls

    class Tokenizer:
        def decode(self, ids, skip_special_tokens):
            return ANSWERS[ids[0]]

    name = "verl_batch_reward" if manager == "batch" else "verl_reward"
    kwargs = {"gate": options, "graded": True, "unknown": 0.2}
    function = {"path": "pkg://formalera.adapters", "name": name, "reward_kwargs": kwargs}
    config, ids = OmegaConf.create({"reward": {"custom_reward_function": function}}), torch.arange(4)[:, None]
    batch = verl.DataProto.from_dict(
        {"prompts": ids, "responses": ids, "attention_mask": torch.ones(4, 2, dtype=torch.long)},
        {"data_source": ["triton"] * 4, "reward_model": [{"ground_truth": SPEC}] * 4},
    )

    async def in_the_loop():
        scorer = naive.NaiveRewardManager(config, Tokenizer(), get_custom_reward_fn(config))
        return await asyncio.gather(*(scorer.run_single(batch[n : n + 1]) for n in range(4)))

    if manager == "loop":
        rows = asyncio.run(in_the_loop())
        scores = [row["reward_score"] for row in rows]
        logged = {key: [row["reward_extra_info"][key] for row in rows] for key in rows[0]["reward_extra_info"]}
    else:
        found = get_reward_manager_cls(manager)(Tokenizer(), 0, get_custom_reward_fn(config))(batch, return_dict=True)
        scores, logged = found["reward_tensor"].flatten().tolist(), found["reward_extra_info"]
    assert scores == pytest.approx([1, 0.15, 0.2, 0])
    assert (logged["acc"], logged["unknown"], logged["stage"]) == ([1, 0, 0, 0], [0, 0, 1, 0], [5, 3, 1, 0])


@pytest.mark.parametrize("options", ["trl"], indirect=True)
def test_trl_gives_an_unknown_no_advantage(options, monkeypatch):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "write": 1}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=2, n_embd=8, n_layer=1, n_head=1))
    rows = datasets.Dataset.from_list([{"prompt": "write", "spec": SPEC, "url": "a column of the data set's own"}])
    sizes = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 2, "max_steps": 1}
    config = trl.GRPOConfig("out", use_cpu=True, bf16=False, report_to=[], logging_steps=1, save_strategy="no", **sizes)
    reward = partial(adapters.trl_reward, gate=options, unknown="mask")
    trainer = trl.GRPOTrainer(model, reward, config, rows, processing_class=tokenizer)
    step = trainer._calculate_rewards  # The model's own words give way to the answers.
    monkeypatch.setattr(trainer, "_calculate_rewards", lambda rows, prompts, _, ids: step(rows, prompts, ANSWERS, ids))
    trainer.train()
    assert torch.tensor([*trainer._logs["advantages"]]).sign().tolist() == [1, -1, 0, -1]
    assert trainer.state.log_history[0]["formalera/unknown"] == 0.25


@pytest.mark.parametrize("options", ["verifiers.v1"], indirect=True)
def test_verifiers(options, monkeypatch, tmp_path):
    import verifiers.v1 as vf
    from verifiers.v1.graph import MessageNode
    from verifiers.v1.trace import AgentInfo, TraceTask
    from verifiers.v1.utils import loaders

    Path("mine.jsonl").write_text(json.dumps({"prompt": "Write RMSNorm.", "spec": SPEC}) + "\n")
    Path("my_kernels.py").write_text('from formalera.adapters import GateTaskset\n__all__ = ["GateTaskset"]\n')
    monkeypatch.syspath_prepend(tmp_path)
    config = loaders.taskset_config_type("my_kernels")(id="my_kernels", file="mine.jsonl", gate=options, graded=True)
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
    assert [trace.reward for trace in traces] == pytest.approx([1, 0.3, 0, 0])
    assert [trace.agent.trainable for trace in traces] == [True, True, False, True]
    assert traces[2].metrics["unknown"] == 1 and traces[1].info["feedback"].startswith("FAILED COUNTEREXAMPLE")
