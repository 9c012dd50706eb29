"""`formalera.Gate`."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from formalera._errors import UsageError
from formalera._gate.cache import Cache
from formalera._gate.crew import Backend, Crew
from formalera._gate.local import Local
from formalera._gate.messages import (
    LONGEST_ANSWER,
    TASK_KEYS,
    Order,
    Refused,
    Ruling,
    Settings,
    Task,
    is_blank,
    undecided,
)
from formalera._gate.outcome import Outcome, earns, outcome_of
from formalera._gate.stopwatch import Stopwatch

_MOST_WORKERS = 8  # By default.
_AHEAD = 64  # Rollouts for each worker that are read before the first is answered, so that a slow one idles nobody.


class _Task(TypedDict, total=False):
    spec: str | None
    reference: str | None
    entry: str | None
    args: str | Sequence[str] | None
    where: str | Sequence[str] | None
    mutates: str | Sequence[str] | None
    allow_torch: str | Sequence[str] | None
    eval: bool | None
    copy_weights: bool | None
    time_at: Mapping[str, int] | None


def _backend(name: str) -> Backend:
    if name == "local":
        return Local()
    if name != "ray":
        raise UsageError(f"there is no backend {name!r}; the backends are local and ray")
    from formalera._gate.cluster import Cluster

    return Cluster()


def _end(owner: int, resources: ExitStack) -> None:
    if os.getpid() == owner:  # A fork of the caller has no say.
        resources.close()


class Gate:
    """Scores untrusted rollouts on warm workers. Any number of threads may share one.

    `timeout` is for each rollout. With `bounded`, a proof at some sizes only is rewarded too. Verdicts are remembered
    while the gate is open or, with `cache`, in that folder for good.
    """

    __module__ = "formalera"

    def __init__(
        self,
        workers: int | None = None,
        *,
        timeout: float = 60.0,
        bounded: bool = False,
        cache: str | os.PathLike[str] | None = None,
        device: str = "h100",
        backend: str = "local",
    ) -> None:
        if workers is not None and not (type(workers) is int and workers > 0):
            raise UsageError(f"the number of workers must be a positive integer, not {workers!r}")
        if not isinstance(cache, str | os.PathLike | None):
            raise UsageError(f"`cache` must be the path of a folder, not {cache!r}")
        self._size = workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        self._settings, self._bounded, self._owner = Settings(timeout, device), bool(bounded), os.getpid()
        resources = ExitStack()
        self._close = weakref.finalize(self, _end, self._owner, resources)
        self._cache = Cache(None if cache is None else Path(cache))
        resources.callback(self._cache.close)
        self._crew, self._stopwatch = Crew(_backend(backend), self._size), Stopwatch()
        self._threads = ThreadPoolExecutor(self._size, "formalera-gate")
        resources.callback(self._crew.close)
        resources.callback(self._stopwatch.close)
        resources.callback(self._threads.shutdown, wait=False, cancel_futures=True)

    def check(self, source: str, **task: Unpack[_Task]) -> Outcome:
        """`source` is code, or a model's whole answer. Raises UsageError for a bad task, never for a bad rollout."""
        return self._submit(source, task, raising=True).result()

    async def check_async(self, source: str, **task: Unpack[_Task]) -> Outcome:
        """`check`, without blocking the event loop."""
        return await asyncio.wrap_future(self._submit(source, task, raising=True))

    def check_many(self, rollouts: Iterable[str | Mapping[str, Any]], **task: Unpack[_Task]) -> list[Outcome]:
        """An outcome for each, in order. A rollout is its source, or a mapping with `source` and its own task.

        A mapping's keys override the task that is given here. A bad task gets the result ERROR.
        """
        if isinstance(rollouts, str | Mapping):
            raise UsageError("check_many takes a list of rollouts; for one, use check")
        return list(stream(self, ({**task, **_as_line(rollout)} for rollout in rollouts)))

    def close(self) -> None:
        """Ends the workers."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(self, source: object, task: Mapping[str, Any] | UsageError, *, raising: bool) -> Future[Outcome]:
        if not self._close.alive or os.getpid() != self._owner:
            raise UsageError("this gate is closed, or belongs to another process")
        return self._threads.submit(self._outcome, source, task, raising)

    def _outcome(self, source: object, given: Mapping[str, Any] | UsageError, raising: bool) -> Outcome:
        try:
            if isinstance(given, UsageError):
                raise given
            if not isinstance(source, str):
                raise UsageError(f"`source` must be a string, not {type(source).__name__}")
            order = Order(source, Task.of(given), self._settings)
            ruling = self._ruling(order)
            if ruling.blame == "task":
                raise UsageError(ruling.verdict.reason)
            gpu_seconds = None
            if ruling.timed and earns(ruling, self._bounded):
                gpu_seconds, ruling = self._stopwatch.time(ruling, self._settings)
            return outcome_of(ruling, order.task.spec, self._bounded, gpu_seconds)
        except UsageError as error:
            if raising:
                raise
            return outcome_of(undecided(str(error), blame="task"), None, False)

    def _ruling(self, order: Order) -> Ruling:
        if (length := len(order.answer)) > LONGEST_ANSWER:
            return Ruling(Refused(f"the answer has {length:,} characters, and the limit is {LONGEST_ANSWER:,}").verdict)
        if not (ruling := self._cache.get(order)):
            self._cache.put(order, ruling := self._crew.rule(order))
        return ruling


def _as_line(rollout: object) -> dict[str, Any]:
    if not isinstance(rollout, Mapping):
        return {"source": rollout}
    return {
        key: value for key, value in rollout.items() if key == "source" or (key in TASK_KEYS and not is_blank(value))
    }


def stream(gate: Gate, lines: Iterable[Mapping[str, Any] | UsageError]) -> Iterator[Outcome]:
    """In order, holding a bounded number at a time. An error in place of a line becomes its outcome."""
    pending = deque[Future[Outcome]]()
    try:
        for line in lines:
            if isinstance(line, UsageError):
                pending.append(gate._submit(None, line, raising=False))
            else:
                task = {key: value for key, value in line.items() if key != "source"}
                pending.append(gate._submit(line.get("source"), task, raising=False))
            while pending and (pending[0].done() or len(pending) > _AHEAD * gate._size):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
