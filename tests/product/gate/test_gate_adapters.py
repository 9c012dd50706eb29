"""Each adapter as its trainer calls it. server/test_gate_trainers.py has the trainers themselves."""

import json
from functools import partial
from pathlib import Path

import numpy
import pytest
from rollouts import HONEST, SPEC, WRONG, edited, fenced, three_hacks

import formalera
from formalera import adapters
from formalera.engine.ir.verdict import Verdict
from formalera.gate.client import rewards
from formalera.gate.client.dispatch import Dispatcher
from formalera.gate.client.outcome import outcome_of
from formalera.gate.messages import STAGES, GateReply, GateSettings, RolloutTask, undecided

UNDECIDED = edited(before="if w[0] > 9:\n    return x")
ANSWERS = [fenced(source) for source in (HONEST, *three_hacks())]
SCORES = [1.0, 0.0, 0.0, 0.0]


@pytest.fixture(autouse=True)
def one_gate(gate, monkeypatch):
    real = rewards.shared_gate
    monkeypatch.setattr(rewards, "shared_gate", lambda unconfined, given: real(unconfined, given) if given else gate)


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


def test_unknown_scores_zero_unless_it_is_masked_or_given_a_score():
    logged, answers = {}, [HONEST, WRONG, UNDECIDED, UNDECIDED]
    score = partial(adapters.trl_reward, [""] * 4, answers, spec=SPEC, log_metric=logged.__setitem__)
    assert [score(unknown=unknown)[1:3] for unknown in (None, "mask", 0.1)] == [[0, 0], [0, None], [0, 0.1]]
    assert logged == {
        "formalera/passed": 0.25,
        "formalera/failed": 0.25,
        "formalera/unknown": 0.5,
        "formalera/error": 0,
    }
    assert score(graded=True) == [1, pytest.approx(0.3), None, None] and logged["formalera/stage"] == 2.5
    measures = {"score": 0.1, "acc": 0, "failed": 0, "unknown": 1, "error": 0}
    assert adapters.verl_reward("triton", UNDECIDED, SPEC, unknown=0.1) == measures


@pytest.mark.parametrize("unknown", [0.0, 0.05, 0.999, None])
def test_no_wrong_kernel_outscores_one_that_may_be_right(unknown):
    def scores(verdict):
        outcomes = (outcome_of(GateReply(verdict, stage=s), RolloutTask(graded=True), False) for s in STAGES[:-1])
        return [rewards.reward(outcome, {}, unknown) for outcome in outcomes]

    failed, unsure, passed = map(scores, (Verdict("FAILED"), Verdict("UNKNOWN"), Verdict("PASSED", "PROVED")))
    assert failed == sorted(failed) and failed[0] == 0 and {*unsure} == {unknown} and {*passed} == {1}
    assert failed[-1] <= (0.4 if unknown is None else unknown)


def test_an_error_is_masked_where_it_can_be(monkeypatch):
    monkeypatch.setattr(Dispatcher, "check", lambda *args: undecided("lost", blame="gate"))
    with pytest.warns(RuntimeWarning, match="unjudged"):
        assert adapters.trl_reward([""], ["unseen"], spec=SPEC) == [None]
        rows = adapters.verl_batch_reward([""] * 2, ["unseen", "#" * 2**20], [SPEC] * 2, graded=True, unknown=0)
    assert [row["error"] for row in rows] == [1, 0] and rows[0].keys() == rows[1].keys()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"unknown": "mask"}, "verl cannot mask"),
        ({"graded": True}, "A graded task needs one"),
        *(({"unknown": score}, "from 0 to under 1") for score in (1, -1, "0", False, float("nan"))),
        ({"workers": 2}, "give it inside `gate`"),
        ({"gate": {"worker": 2}}, "did you mean 'workers'"),
        ({"gate": {"token": "0123456789abcdef"}}, "give `token_file`"),
        ({"gate": "shared"}, "a mapping of its options"),
    ],
)
def test_a_bad_config_is_loud(options, words):
    with pytest.raises(formalera.UsageError, match=words):
        adapters.compute_score("triton", HONEST, SPEC, **options)


def test_a_config_sets_the_gates_options_and_a_column_does_not(monkeypatch):
    monkeypatch.setattr(rewards, "_SHARED", {})
    monkeypatch.setattr(Dispatcher, "check", lambda dispatcher, request: GateReply(Verdict("FAILED")))
    options = {"workers": 3, "timeout": 7, "cache": "kept", "device": "a100", "url": None, "unconfined": True}
    assert adapters.compute_score("triton", HONEST, SPEC, gate=options) == 0
    assert adapters.trl_reward([""], [HONEST], spec=SPEC, gate=options, url=["its source"], device=["h100"]) == [0]
    (opened,) = rewards._SHARED.values()
    with opened:
        assert (opened._size, opened._scorer.settings) == (3, GateSettings(7, "a100", True))
    assert Path("kept/gate.sqlite").exists()
