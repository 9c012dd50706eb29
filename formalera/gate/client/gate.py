"""`formalera.Gate`."""

from __future__ import annotations

import asyncio
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack

from formalera.gate import messages
from formalera.gate.client.local import LocalScorer
from formalera.gate.client.outcome import Outcome, unjudged
from formalera.gate.client.tasks import TaskReport
from formalera.gate.client.tokens import read_token
from formalera.gate.messages import TASK_KEYS, GateUnavailable, RolloutTask, UnusableGate
from formalera.runtime.errors import UsageError

if TYPE_CHECKING:
    from formalera.gate.client.remote import RemoteScorer

T = TypeVar("T")

_AHEAD = 64  # Rollouts for each worker that are read before the first is answered, so that a slow one idles nobody.
_Answer = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]  # Text, chat messages, or a benchmark suite's solution.


class _Task(TypedDict, total=False):
    spec: str | None
    reference: str | Mapping[str, Any] | None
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
    min_kernel_share: float | None
    graded: bool | None


def _end(owner: int, resources: ExitStack) -> None:
    if os.getpid() == owner:  # A fork of the caller must not close the caller's workers.
        resources.close()


class Gate:
    """Scores untrusted rollouts on warm workers. Any number of threads may share one.

    `timeout` is for each rollout. With `bounded`, a proof at some sizes only is rewarded too. The newest verdicts are
    kept while the gate is open or, with `cache`, in that folder. On a host without seccomp or Landlock it raises
    UsageError, unless `unconfined`.

    With `url`, a `formalera serve` does the work, under its own options, and `workers` is the number of requests at a
    time. If it scores nothing for `patience` seconds, a check raises GateUnavailable. Its token is `token`, or in
    `token_file` or the variable FORMALERA_TOKEN.
    """

    __module__ = "formalera"

    def __init__(
        self,
        workers: int | None = None,
        *,
        timeout: float | None = None,
        bounded: bool | None = None,
        cache: str | os.PathLike[str] | None = None,
        device: str | None = None,
        backend: str | None = None,
        unconfined: bool = False,
        url: str | None = None,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        patience: float | None = None,
    ) -> None:
        own = _given(timeout=timeout, bounded=bounded, cache=cache, device=device, backend=backend)
        own |= {} if unconfined is False else {"unconfined": unconfined}
        self._scorer: LocalScorer | RemoteScorer
        if url is None:
            for name in _given(token=token, token_file=token_file, patience=patience):
                raise UsageError(f"`{name}` is for a gate with a `url`")
            self._scorer = LocalScorer(workers, **own)
        else:
            from formalera.gate.client import remote

            for name in own:
                raise UsageError(f"a client cannot set `{name}`: that is for `formalera serve` to decide")
            self._scorer = remote.RemoteScorer(url, read_token(token, token_file), workers, **_given(patience=patience))
        self._size, self._owner, resources = self._scorer.size, os.getpid(), ExitStack()
        self._close = weakref.finalize(self, _end, self._owner, resources)
        self._threads = ThreadPoolExecutor(self._size, "formalera-gate")
        resources.callback(self._scorer.close)
        resources.callback(self._threads.shutdown, wait=False, cancel_futures=True)

    def check(self, source: _Answer, **task: Unpack[_Task]) -> Outcome:
        """`source` is code, or a model's whole answer. Raises UsageError for a bad task, never for a bad rollout."""
        return self._submit(source, task, raising=True).result()

    async def check_async(self, source: _Answer, **task: Unpack[_Task]) -> Outcome:
        """`check`, without blocking the event loop."""
        return await asyncio.wrap_future(self._submit(source, task, raising=True))

    def check_many(self, rollouts: Iterable[_Answer | Mapping[str, Any]], **task: Unpack[_Task]) -> list[Outcome]:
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
        """Ends the workers, or the connections to the server."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(self, source: object, task: Mapping[str, Any] | UsageError, *, raising: bool) -> Future[Outcome]:
        return self._start(partial(self._outcome, source, task, raising))

    def _start(self, work: Callable[[], T]) -> Future[T]:
        if not self._close.alive or os.getpid() != self._owner:
            raise UsageError("this gate is closed, or belongs to another process")
        return self._threads.submit(work)

    def _report(self, task: Mapping[str, Any] | UsageError) -> TaskReport:
        try:
            if isinstance(task, UsageError):
                raise task
            return self._scorer.examine(RolloutTask.of(task))
        except UnusableGate:
            raise
        except UsageError as error:
            return TaskReport(False, str(error))

    def _outcome(self, source: object, given: Mapping[str, Any] | UsageError, raising: bool) -> Outcome:
        try:
            if isinstance(given, UsageError):
                raise given
            return self._scorer.outcome(messages.answer_of(source), RolloutTask.of(given))
        except UsageError as error:
            if raising or isinstance(error, UnusableGate):
                raise
            return unjudged(str(error))
        except GateUnavailable as error:
            if not isinstance(self._scorer, LocalScorer):
                raise
            return unjudged(str(error))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _as_line(rollout: object) -> dict[str, Any]:
    if not isinstance(rollout, Mapping) or ("sources" in rollout and "source" not in rollout):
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


def check_all(gate: Gate, rollouts: Iterable[tuple[str, Mapping[str, Any]]]) -> list[Outcome]:
    """Each is a source and its task. Unlike `check_many`, it raises for a bad task."""
    return [*_in_order(gate, (gate._submit(source, task, raising=True) for source, task in rollouts))]


def stream(gate: Gate, lines: Iterable[Mapping[str, Any] | UsageError]) -> Iterator[Outcome]:
    return _in_order(gate, (_submitted(gate, line) for line in lines))


def reports(gate: Gate, tasks: Iterable[Mapping[str, Any] | UsageError]) -> Iterator[TaskReport]:
    return _in_order(gate, (gate._start(partial(gate._report, task)) for task in tasks))


def _in_order(gate: Gate, futures: Iterable[Future[T]]) -> Iterator[T]:
    """Each as soon as it is ready, holding a bounded number at a time.

    Another thread draws them, since whoever writes the lines may wait for an outcome before writing the next.
    """
    pending = queue.Queue[Future[T] | BaseException | None](_AHEAD * gate._size)
    stopped = threading.Event()

    def read() -> None:
        try:
            for future in futures:
                pending.put(future)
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
