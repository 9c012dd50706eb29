"""The gate as the reward function of verl, TRL and verifiers.

A rollout scores 0 unless it passes, or its task is `graded`. `unknown` is the score of an UNKNOWN, or "mask". A bad
task raises UsageError, and a lost server GateUnavailable. `gate` is a Gate, or the options of one that each process
opens and keeps; on a host without seccomp or Landlock that raises UsageError, unless `unconfined`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from formalera.gate import messages as _messages
from formalera.gate.client import gate as _gates
from formalera.gate.client import rewards as _rewards
from formalera.runtime.errors import UsageError

if TYPE_CHECKING:
    from formalera.gate.client.gate import Gate

__all__ = ["compute_score", "trl_reward", "verl_batch_reward", "verl_reward"]  # And GateTaskset, of verifiers.


def verl_batch_reward(
    data_sources: Any,
    solution_strs: Iterable[str | None],
    ground_truths: Iterable[Any],
    extra_infos: Any = None,
    *,
    gate: Gate | Mapping[str, Any] | None = None,
    unconfined: bool = False,
    unknown: float | None = None,
    graded: bool | None = None,
    **unused: Any,
) -> list[dict[str, float]]:
    """`verl_reward` for verl's `batch` manager."""
    _refuse_options(unused)
    rows = [_rewards.row_of(truth) | ({} if graded is None else {"graded": graded}) for truth in ground_truths]
    floors = [_rewards.unknown_score(unknown, row, can_mask=False) for row in rows]
    rollouts = [(text or "", _rewards.task_of(row)) for text, row in zip(solution_strs, rows, strict=True)]
    results = []
    for outcome, row, floor in zip(_gates.check_all(_opened(gate, unconfined), rollouts), rows, floors, strict=True):
        measures = _rewards.measures(outcome)
        stage = measures.pop("stage", 0.0)  # verl needs the same keys in every row.
        result = {"score": _rewards.reward(outcome, row, floor) or 0.0, "acc": measures.pop("passed"), **measures}
        results.append(result | ({"stage": stage} if graded else {}))
    return results


def verl_reward(
    data_source: Any, solution_str: str | None, ground_truth: Any, extra_info: Any = None, **options: Any
) -> dict[str, float]:
    """For verl: `score`, and what it should log. The options are `gate`, `unconfined`, `unknown` and `graded`.

    `ground_truth` is the task: a spec id, a reference's source, or a mapping or its JSON.
    """
    return verl_batch_reward([data_source], [solution_str], [ground_truth], **options)[0]


def compute_score(
    data_source: Any, solution_str: str | None, ground_truth: Any, extra_info: Any = None, **options: Any
) -> float:
    """The `score` of `verl_reward` alone."""
    return verl_reward(data_source, solution_str, ground_truth, **options)["score"]


def trl_reward(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    *,
    gate: Gate | Mapping[str, Any] | None = None,
    unconfined: bool = False,
    unknown: float | Literal["mask"] | None = None,
    log_metric: Callable[[str, float], object] | None = None,
    **columns: Any,
) -> list[float | None]:
    """For TRL, where None masks a rollout. Each task is in the data set's columns `spec`, `reference` and so on.

    A string in place of a column holds for every row, as in `functools.partial(trl_reward, spec=ID)`.
    """
    _refuse_options(name for name, cells in columns.items() if not _is_column(cells))
    count = len(completions)
    given = {key: columns[key] for key in _rewards.COLUMNS if key in columns}
    table = {key: cells if _is_column(cells) else [cells] * count for key, cells in given.items()}
    for key, cells in table.items():
        if len(cells) != count:
            raise UsageError(f"the column `{key}` has {len(cells)} rows, for {count} completions")
    rows = [_rewards.row_of({key: cells[number] for key, cells in table.items()}) for number in range(count)]
    floors = [_rewards.unknown_score(unknown, row, can_mask=True) for row in rows]
    rollouts = [(_text(completion), _rewards.task_of(row)) for completion, row in zip(completions, rows, strict=True)]
    outcomes = _gates.check_all(_opened(gate, unconfined), rollouts)
    if log_metric:
        measures = [*map(_rewards.measures, outcomes)]
        for name in sorted(set[str]().union(*measures)):
            log_metric(f"formalera/{name}", fmean(each[name] for each in measures if name in each))
    return [*map(_rewards.masking_errors, outcomes, rows, floors)]


def _opened(gate: Gate | Mapping[str, Any] | None, unconfined: bool) -> Gate:
    return gate if isinstance(gate, _gates.Gate) else _rewards.shared_gate(unconfined, gate)


def _refuse_options(names: Iterable[str]) -> None:
    """A gate's options have a key of their own, since a data set may well have a column `url` or `device`."""
    for name in (name for name in names if name in (*_rewards.GATE_OPTIONS, "token")):
        raise UsageError(f"`{name}` is an option of the gate: give it inside `gate`, as in gate={{'{name}': ...}}")


def _is_column(cells: Any) -> bool:
    return isinstance(cells, Sized) and not isinstance(cells, str | Mapping)


def _text(completion: str | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None) -> str:
    return _messages.answer_of([completion] if isinstance(completion, Mapping) else completion or "")


if not TYPE_CHECKING:

    def __getattr__(name):
        if name != "GateTaskset":
            raise AttributeError(f"module 'formalera.adapters' has no attribute {name!r}")
        from formalera.gate.client.taskset import GateTaskset

        return GateTaskset
