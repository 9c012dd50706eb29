"""`formalera.Gate`."""

from __future__ import annotations

import asyncio
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from formalera.gate import messages
from formalera.gate.client.cache import ReplyCache
from formalera.gate.client.dispatch import CannotConfine, Dispatcher
from formalera.gate.client.outcome import Outcome, earns, outcome_of
from formalera.gate.messages import LONGEST_ANSWER, TASK_KEYS, GateReply, GateRequest, GateSettings, RolloutTask
from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Lost, WorkerLost
from formalera.timing.timer import Timer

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
    reals: bool | None
    tolerance: float | None
    allow_tf32: bool | None
    time_at: Mapping[str, int] | None


def _end(owner: int, resources: ExitStack) -> None:
    if os.getpid() == owner:  # A fork of the caller must not close the caller's workers.
        resources.close()


class Gate:
    """Scores untrusted rollouts on warm workers. Any number of threads may share one.

    `timeout` is for each rollout. With `bounded`, a proof at some sizes only is rewarded too. The newest verdicts are
    kept while the gate is open or, with `cache`, in that folder. On a host without seccomp or Landlock it raises
    UsageError, unless `unconfined`.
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
        unconfined: bool = False,
    ) -> None:
        if workers is not None and not (type(workers) is int and workers > 0):
            raise UsageError(f"the number of workers must be a positive integer, not {workers!r}")
        if not isinstance(cache, str | os.PathLike | None):
            raise UsageError(f"`cache` must be the path of a folder, not {cache!r}")
        self._size = workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        self._settings = GateSettings(timeout, device, unconfined=unconfined)
        self._bounded, self._owner = bool(bounded), os.getpid()
        resources = ExitStack()
        self._close = weakref.finalize(self, _end, self._owner, resources)
        self._cache = ReplyCache(None if cache is None else Path(cache))
        resources.callback(self._cache.close)
        self._dispatcher = Dispatcher(backend, self._size, unconfined)
        self._timer = Timer("`time_at` needs a CUDA GPU on the machine that opened the gate")
        self._threads = ThreadPoolExecutor(self._size, "formalera-gate")
        resources.callback(self._dispatcher.close)
        resources.callback(self._timer.close)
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
        outcomes, pending = list[Outcome](), deque[Future[Outcome]]()
        try:
            for rollout in rollouts:
                pending.append(_submitted(self, {**task, **_as_line(rollout)}))
                if len(pending) > _AHEAD * self._size:
                    outcomes.append(pending.popleft().result())
            return [*outcomes, *(future.result() for future in pending)]
        finally:
            for future in pending:
                future.cancel()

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
            request = GateRequest(source, RolloutTask.of(given), self._settings)
            reply = self._reply(request)
            if reply.blame == "task":
                raise UsageError(reply.verdict.reason)
            gpu_seconds = None
            if reply.timed and earns(reply, self._bounded):
                gpu_seconds, reply = self._timed(reply)
            return outcome_of(reply, request.task, self._bounded, gpu_seconds)
        except UsageError as error:
            if raising or isinstance(error, CannotConfine):
                raise
            return outcome_of(messages.undecided(str(error), blame="task"), RolloutTask(), False)

    def _reply(self, request: GateRequest) -> GateReply:
        if (length := len(request.answer)) > LONGEST_ANSWER:
            refusal = messages.Refused(f"the answer has {length:,} characters, and the limit is {LONGEST_ANSWER:,}")
            return GateReply(refusal.verdict)
        if not (reply := self._cache.get(request)):
            self._cache.put(request, reply := self._dispatcher.check(request))
        return reply

    def _timed(self, reply: GateReply) -> tuple[float | None, GateReply]:
        """A Plan that does not run on the real device loses its pass."""
        try:
            found = self._timer.measure(reply.timed or "", self._settings.timeout)
        except WorkerLost:
            return None, messages.undecided("the gate was closed", blame="gate")
        if isinstance(found, float):
            return found, reply
        if isinstance(found, Lost):
            found = "the process that ran it died" if found.death else f"it took more than {self._settings.timeout:g} s"
        reason = f"proved, but it could not be run on the GPU: {found}"
        return None, replace(reply, verdict=replace(reply.verdict, result="UNKNOWN", level=None, reason=reason))


def _as_line(rollout: object) -> dict[str, Any]:
    if not isinstance(rollout, Mapping):
        return {"source": rollout}
    return {
        k: value for k, value in rollout.items() if k == "source" or (k in TASK_KEYS and not messages.is_blank(value))
    }


def _submitted(gate: Gate, line: Mapping[str, Any] | UsageError) -> Future[Outcome]:
    """An error in place of a line becomes its outcome."""
    if isinstance(line, UsageError):
        return gate._submit(None, line, raising=False)
    task = {key: value for key, value in line.items() if key != "source"}
    return gate._submit(line.get("source"), task, raising=False)


def stream(gate: Gate, lines: Iterable[Mapping[str, Any] | UsageError]) -> Iterator[Outcome]:
    """In order, each as soon as it is ready, holding a bounded number at a time.

    Another thread reads `lines`, since whoever writes them may wait for an outcome before writing the next.
    """
    pending = queue.Queue[Future[Outcome] | BaseException | None](_AHEAD * gate._size)
    stopped = threading.Event()

    def read() -> None:
        try:
            for line in lines:
                pending.put(_submitted(gate, line))
                if stopped.is_set():
                    return
            pending.put(None)
        except BaseException as error:
            pending.put(error)

    threading.Thread(target=read, name="formalera-gate-reader", daemon=True).start()  # It may never see an end.
    try:
        while (item := pending.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item.result()
    finally:
        stopped.set()
        with suppress(queue.Empty):
            while True:
                if isinstance(item := pending.get_nowait(), Future):
                    item.cancel()
