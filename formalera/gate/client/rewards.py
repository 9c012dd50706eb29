"""From a data set's row and an outcome to a number, the same way for every trainer."""

from __future__ import annotations

import json
import os
import threading
import warnings
from collections.abc import Mapping
from typing import Any

from formalera.gate.client.gate import Gate
from formalera.gate.client.outcome import Outcome
from formalera.gate.messages import TASK_KEYS, is_blank, picked
from formalera.runtime.errors import UsageError

BASELINE = "baseline_seconds"
COLUMNS = (*TASK_KEYS, BASELINE)

_SHARED: dict[tuple[int, bool], Gate] = {}  # By process, since trainers fork.
_LOCK = threading.Lock()


def shared_gate(unconfined: bool = False) -> Gate:
    if not isinstance(unconfined, bool):  # A data set's column, say.
        raise UsageError(f"`unconfined` must be True or False, not {unconfined!r}")
    with _LOCK:
        if (key := (os.getpid(), unconfined)) not in _SHARED:
            _SHARED[key] = Gate(unconfined=unconfined)
        return _SHARED[key]


def _plain(value: Any) -> Any:
    """Parquet gives back arrays for lists."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def row_of(truth: Any) -> dict[str, Any]:
    """Of a mapping, its JSON, a spec's id, or a reference's source."""
    if isinstance(truth, str):
        if not truth.lstrip().startswith("{"):
            return {"reference" if "def " in truth else "spec": truth}
        try:
            truth = json.loads(truth)
        except ValueError as error:
            raise UsageError(f"the task is not JSON: {error}") from None
    if not isinstance(truth, Mapping):
        raise UsageError(f"a task is a mapping, a spec id or a reference's source, not {type(truth).__name__}")
    return {key: _plain(value) for key, value in picked(truth, COLUMNS).items() if not is_blank(value)}


def task_of(row: Mapping[str, Any]) -> dict[str, Any]:
    baseline = row.get(BASELINE)
    if baseline is not None and not (isinstance(baseline, int | float) and baseline > 0 and "time_at" in row):
        raise UsageError(f"`{BASELINE}` must be a positive number, and needs `time_at`")
    return {key: value for key, value in row.items() if key != BASELINE}


def reward(outcome: Outcome, row: Mapping[str, Any]) -> float:
    """0 or 1, plus a speed term below 1 that is a half at the baseline's speed."""
    if outcome.result == "ERROR":
        warnings.warn(f"formalera gate: a rollout scores 0 unjudged: {outcome.reason}", RuntimeWarning, stacklevel=2)
    baseline = row.get(BASELINE)
    speed = baseline / (baseline + outcome.gpu_seconds) if baseline and outcome.gpu_seconds is not None else 0.0
    return 1.0 + speed if outcome.passed else 0.0
