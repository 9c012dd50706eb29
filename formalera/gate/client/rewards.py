"""From a data set's row and an outcome to a number, the same way for every trainer."""

from __future__ import annotations

import inspect
import json
import os
import threading
import warnings
from collections.abc import Mapping
from typing import Any

from formalera.gate.client.gate import Gate
from formalera.gate.client.outcome import Outcome
from formalera.gate.messages import STAGES, TASK_KEYS, is_blank, picked
from formalera.runtime.errors import UsageError, suggestion

BASELINE = "baseline_seconds"
COLUMNS = (*TASK_KEYS, BASELINE)
GATE_OPTIONS = tuple(name for name in inspect.signature(Gate).parameters if name != "token")

_MOST_CREDIT = 0.4  # For a FAILED rollout of a graded task, where UNKNOWN is masked.
_SHARED: dict[tuple[int, str], Gate] = {}  # By process, since trainers fork, and by options.
_LOCK = threading.Lock()


def checked_options(unconfined: bool, options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(unconfined, bool):  # A data set's column, say.
        raise UsageError(f"`unconfined` must be True or False, not {unconfined!r}")
    if not isinstance(options, Mapping | None):
        raise UsageError(f"`gate` must be a Gate or a mapping of its options, not {type(options).__name__}")
    given: dict[str, Any] = {"unconfined": unconfined}
    given |= {name: value for name, value in (options or {}).items() if value is not None}
    if "token" in given:
        raise UsageError("a trainer logs its config, so give `token_file`, or set FORMALERA_TOKEN, in place of `token`")
    for name in (name for name in given if name not in GATE_OPTIONS):
        raise UsageError(f"a gate has no option {name!r}{suggestion(str(name), GATE_OPTIONS)}")
    return given


def shared_gate(unconfined: bool = False, options: Mapping[str, Any] | None = None) -> Gate:
    given = checked_options(unconfined, options)
    with _LOCK:
        if (key := (os.getpid(), repr(sorted(given.items())))) not in _SHARED:
            _SHARED[key] = Gate(**given)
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


def unknown_score(unknown: object, row: Mapping[str, Any], *, can_mask: bool) -> float | None:
    """What UNKNOWN scores. None masks it."""
    if unknown is None and not row.get("graded"):
        return 0.0
    if unknown is None or (isinstance(unknown, str) and unknown == "mask"):
        if can_mask:
            return None
        raise UsageError(
            "verl cannot mask a rollout, so `unknown` must be a number, such as 0.1. A graded task needs one, since "
            "no wrong kernel may score more than a right one that is UNKNOWN"
        )
    if isinstance(unknown, bool) or not (isinstance(unknown, int | float) and 0 <= unknown < 1):
        raise UsageError(f'`unknown` must be "mask", or a score from 0 to under 1, not {unknown!r}')
    return float(unknown)


def reward(outcome: Outcome, row: Mapping[str, Any], unknown: float | None = 0.0) -> float | None:
    """FAILED <= UNKNOWN < 1 <= a pass, whose speed term is a half at the baseline's speed. None is masked."""
    if outcome.passed:
        baseline, seconds = row.get(BASELINE), outcome.gpu_seconds
        return 1.0 + (baseline / (baseline + seconds) if baseline and seconds is not None else 0.0)
    if outcome.result == "FAILED":
        share = STAGES.index(outcome.stage or "none") / STAGES.index("equal")
        return (_MOST_CREDIT if unknown is None else unknown) * share
    if outcome.result == "ERROR":
        warnings.warn(f"formalera gate: a rollout is unjudged: {outcome.reason}", RuntimeWarning, stacklevel=2)
    return unknown


def masking_errors(outcome: Outcome, row: Mapping[str, Any], unknown: float | None) -> float | None:
    """For a trainer that can mask. An ERROR says nothing of the rollout."""
    return reward(outcome, row, None if outcome.result == "ERROR" else unknown)


def measures(outcome: Outcome) -> dict[str, float]:
    """For a trainer's log, where the mean of each result is its share."""
    results = {name.lower(): float(outcome.result == name) for name in ("PASSED", "FAILED", "UNKNOWN", "ERROR")}
    return results | ({"stage": float(STAGES.index(outcome.stage))} if outcome.stage else {})
