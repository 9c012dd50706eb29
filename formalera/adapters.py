"""The gate as the reward function of verl, TRL and verifiers.

A rollout scores 0 unless it passes. A bad task raises UsageError. With no `gate`, each process opens one and keeps it;
on a host without seccomp or Landlock that raises UsageError, unless `unconfined`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from formalera.gate.client import rewards as _rewards
from formalera.runtime.errors import UsageError

if TYPE_CHECKING:
    from formalera.gate.client.gate import Gate

__all__ = ["compute_score", "trl_reward"]  # And GateTaskset, which imports verifiers.

_MOST_THREADS = 256


def compute_score(
    data_source: Any,
    solution_str: str | None,
    ground_truth: Any,
    extra_info: Any = None,
    *,
    gate: Gate | None = None,
    unconfined: bool = False,
    **unused: Any,
) -> float:
    """For verl. `ground_truth` is the task: a spec id, a reference's source, or a mapping or its JSON."""
    row = _rewards.row_of(ground_truth)
    gate = gate or _rewards.shared_gate(unconfined)
    return _rewards.reward(gate.check(solution_str or "", **_rewards.task_of(row)), row)


def trl_reward(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    *,
    gate: Gate | None = None,
    unconfined: bool = False,
    **columns: Any,
) -> list[float]:
    """For TRL. Each task is in the data set's columns `spec`, `reference`, `args` and so on.

    A string in place of a column holds for every row, as in `functools.partial(trl_reward, spec=ID)`.
    """
    count = len(completions)
    given = {key: columns[key] for key in _rewards.COLUMNS if key in columns}
    table = {key: cells if _is_column(cells) else [cells] * count for key, cells in given.items()}
    for key, cells in table.items():
        if len(cells) != count:
            raise UsageError(f"the column `{key}` has {len(cells)} rows, for {count} completions")

    gate = gate or _rewards.shared_gate(unconfined)

    def score(number: int) -> float:
        task = {key: cells[number] for key, cells in table.items()}
        return compute_score(None, _text(completions[number]), task, gate=gate)

    with ThreadPoolExecutor(_MOST_THREADS) as threads:
        return list(threads.map(score, range(count)))


def _is_column(cells: Any) -> bool:
    return isinstance(cells, Sized) and not isinstance(cells, str | Mapping)


def _text(completion: str | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None) -> str:
    """Of a conversation, the assistant's last message."""
    if isinstance(completion, str | None):
        return completion or ""
    messages = [completion] if isinstance(completion, Mapping) else completion
    said = [message.get("content") or "" for message in messages if message.get("role", "assistant") == "assistant"]
    content = said[-1] if said else ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


if not TYPE_CHECKING:

    def __getattr__(name):
        if name != "GateTaskset":
            raise AttributeError(f"module 'formalera.adapters' has no attribute {name!r}")
        from formalera.gate.client.taskset import GateTaskset

        return GateTaskset
