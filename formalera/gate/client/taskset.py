"""The gate as an environment of the `verifiers` package, which is optional."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import verifiers.v1 as vf

from formalera.gate.client import lines, rewards


class GateData(vf.TaskData):  # type: ignore[misc]
    gate: dict[str, Any]  # The task.
    unconfined: bool = False


class GateTask(vf.Task[GateData]):  # type: ignore[misc]
    @vf.reward  # type: ignore[untyped-decorator]
    async def proved(self, trace: vf.Trace) -> float:
        row = self.data.gate
        gate = rewards.shared_gate(self.data.unconfined)
        outcome = await gate.check_async(trace.last_reply, **rewards.task_of(row))
        trace.info["feedback"] = outcome.feedback
        trace.record_metrics({name.lower(): float(outcome.result == name) for name in ("FAILED", "UNKNOWN", "ERROR")})
        return rewards.reward(outcome, row)


class GateConfig(vf.TasksetConfig):  # type: ignore[misc]
    file: Path = Path("tasks.jsonl")
    """JSON Lines: a `prompt` and a task on each."""
    unconfined: bool = False
    """Go on where seccomp or Landlock is missing."""


class GateTaskset(vf.Taskset[GateTask, GateConfig]):  # type: ignore[misc]
    """Rewards the last reply to each prompt."""

    def load(self) -> Iterator[GateTask]:
        for prompt, task in lines.prompted_tasks(self.config.file):
            data = GateData(prompt=prompt, gate=task, unconfined=self.config.unconfined)
            yield GateTask(data, self.config.task)
