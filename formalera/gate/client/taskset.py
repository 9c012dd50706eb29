"""The gate as an environment of the `verifiers` package, which is optional."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import verifiers.v1 as vf

from formalera.gate.client import lines, rewards


class GateData(vf.TaskData):  # type: ignore[misc]
    gate: dict[str, Any]  # The task.
    unconfined: bool = False
    options: dict[str, Any] | None = None  # The gate's.
    unknown: float | None = 0.0  # None masks it.


class GateTask(vf.Task[GateData]):  # type: ignore[misc]
    @vf.reward  # type: ignore[untyped-decorator]
    async def proved(self, trace: vf.Trace) -> float:
        row = self.data.gate
        gate = rewards.shared_gate(self.data.unconfined, self.data.options)
        outcome = await gate.check_async(trace.last_reply, **rewards.task_of(row))
        trace.info["feedback"] = outcome.feedback
        trace.record_metrics(rewards.measures(outcome))
        if (score := rewards.masking_errors(outcome, row, self.data.unknown)) is None:
            trace.agent.trainable = False
        return score or 0.0


class GateConfig(vf.TasksetConfig):  # type: ignore[misc]
    file: Path = Path("tasks.jsonl")
    """JSON Lines: a `prompt` and a task on each."""
    unconfined: bool = False
    """Go on where seccomp or Landlock is missing."""
    gate: dict[str, Any] | None = None
    """Options of `formalera.Gate`, such as `workers`, `timeout`, `cache` or `url`."""
    unknown: float | Literal["mask"] | None = None
    """The score of an UNKNOWN. By default 0, or masked if the task is graded."""
    graded: bool | None = None
    """Give a FAILED rollout credit for its stage, in every task."""


class GateTaskset(vf.Taskset[GateTask, GateConfig]):  # type: ignore[misc]
    """Rewards the last reply to each prompt."""

    def load(self) -> Iterator[GateTask]:
        config = self.config
        rewards.checked_options(config.unconfined, config.gate)  # Each trace would record a token.
        for prompt, task in lines.prompted_tasks(config.file):
            task |= {} if config.graded is None else {"graded": config.graded}
            unknown = rewards.unknown_score(config.unknown, task, can_mask=True)
            data = GateData(
                prompt=prompt, gate=task, unconfined=config.unconfined, options=config.gate, unknown=unknown
            )
            yield GateTask(data, config.task)
