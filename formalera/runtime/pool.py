"""Forked workers under a deadline. One that hangs or dies costs its own task and no other."""

from __future__ import annotations

import ctypes
import gc
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, NoReturn, Self, TypeVar

State = TypeVar("State")
Answer = TypeVar("Answer")
Progress = Callable[[str, int, int], None]  # Told what is going on, and how many tasks of how many are done.

_GRACE = 1.0  # Seconds for a task to notice its own deadline, and to say what it has found.
_LONGEST_WAIT = 3600.0  # Timers overflow on a limit such as 1e300.
_YOUNG_OBJECTS = 100_000
_TICK = 0.5  # The longest that a progress bar stands still.
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True, slots=True)
class Lost:
    """A task that gave no answer."""

    seconds: float
    death: str | None  # How the worker ended; None if it ran out of time.


@dataclass(frozen=True, slots=True)
class Task(Generic[State, Answer]):
    """`function(state, *args)`. It travels by pickle, as does its answer; the state is inherited."""

    function: Callable[..., Answer]
    args: tuple[Any, ...]
    seconds: float | None
    group: Hashable = None  # Only tasks of one group share a worker.


@dataclass(frozen=True, slots=True)
class _Worker:
    pid: int
    connection: Connection
    group: Hashable

    def stop(self) -> int:
        """Its exit code, or minus the signal that ended it."""
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        self.connection.close()
        try:
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:  # The host program ignores SIGCHLD.
            return 0


class Pool(Generic[State]):
    """Workers start on demand and serve many tasks, so that a slow import is paid once by each."""

    def __init__(self, state: State, size: int, progress: Progress | None = None) -> None:
        self._state, self._size, self._progress = state, size, progress
        self._workers: list[_Worker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._workers:
            self._workers.pop().stop()

    def map(self, tasks: Sequence[Task[State, Answer]], activity: str = "") -> list[Answer | Lost]:
        """The answers, in the order of the tasks."""
        answers: dict[int, Answer | Lost] = {}
        waiting = deque(enumerate(tasks))
        busy: dict[_Worker, tuple[int, float, float]] = {}  # The task's number, its start and its deadline.
        while waiting or busy:
            while waiting and len(busy) < self._size:
                number, task = waiting.popleft()
                worker = self._assign(task, [worker for worker in self._workers if worker not in busy])
                now = time.monotonic()
                busy[worker] = number, now, float("inf") if task.seconds is None else now + task.seconds + _GRACE
            pause = min(deadline for _, _, deadline in busy.values()) - time.monotonic()
            if self._progress:
                self._progress(activity, len(answers), len(tasks))
                pause = min(pause, _TICK)
            wait([worker.connection for worker in busy], min(max(pause, 0), _LONGEST_WAIT))
            for worker, (number, start, deadline) in list(busy.items()):
                if worker.connection.poll():
                    try:
                        answers[number] = worker.connection.recv()
                    except (EOFError, OSError):
                        answers[number] = Lost(time.monotonic() - start, _death(self._retire(worker)))
                elif time.monotonic() >= deadline:
                    self._retire(worker)
                    answers[number] = Lost(time.monotonic() - start, None)
                else:
                    continue
                del busy[worker]
        return [answers[number] for number in range(len(tasks))]

    def _assign(self, task: Task[State, Answer], idle: list[_Worker]) -> _Worker:
        for worker in idle:
            if worker.group == task.group:
                with suppress(OSError):  # It may have died while idle.
                    worker.connection.send(task)
                    return worker
        if len(self._workers) >= self._size:
            self._retire(idle[0])
        worker = self._start(task.group)
        with suppress(OSError):  # Reading its answer reports the death.
            worker.connection.send(task)
        return worker

    def _retire(self, worker: _Worker) -> int:
        self._workers.remove(worker)
        return worker.stop()

    def _start(self, group: Hashable) -> _Worker:
        ours, theirs = Pipe()
        _flush()
        parent, pid = os.getpid(), os.fork()
        if pid == 0:
            _serve(parent, self._state, theirs, [ours, *(worker.connection for worker in self._workers)])
        theirs.close()
        self._workers.append(_Worker(pid, ours, group))
        return self._workers[-1]


def _death(code: int) -> str | None:
    if code == -signal.SIGALRM:
        return None
    return f"exited with status {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _die_with(parent: int) -> None:
    """The kernel sees to it, so it holds in C code too, and however the parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:  # It died first.
        os._exit(1)


def _serve(parent: int, state: object, connection: Connection, foreign: list[Connection]) -> NoReturn:
    try:
        _die_with(parent)
        for other in foreign:  # Held open here, they would hide the parent's death.
            other.close()
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGALRM:
            signal.signal(number, signal.SIG_DFL)
        # Standard output belongs to the report, whether user code prints from Python or from C.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        gc.freeze()  # Collections would copy the parent's pages,
        gc.set_threshold(_YOUNG_OBJECTS)  # and at the default rate they take a seventh of a proof.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # The parent's thread pool does not survive the fork.
        while True:
            task = connection.recv()
            if task.seconds is not None and task.seconds < _LONGEST_WAIT:
                signal.setitimer(signal.ITIMER_REAL, task.seconds + 2 * _GRACE)  # In case the parent is stopped.
            answer = task.function(state, *task.args)
            signal.setitimer(signal.ITIMER_REAL, 0)
            _flush()
            connection.send(answer)
    finally:
        os._exit(1)  # Never return into the parent's stack, nor run its exit handlers.
