"""Worker processes under a deadline. One that hangs or dies costs its own task and no other, and is replaced.

A pool is given a way to start a worker: see `workers` and `cluster`. Tasks and answers travel by pickle, so a worker
must be trusted. The gate's sandboxes are not, and are not workers.
"""

from __future__ import annotations

import math
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import wait
from typing import Any, Generic, Self, TypeVar

from formalera.runtime import wire
from formalera.runtime.errors import describe

State = TypeVar("State")
Answer = TypeVar("Answer")
Progress = Callable[[str, int, int], None]  # Told what is going on, and how many tasks of how many are done.

_TICK = 0.5  # The longest that a progress bar stands still.
_PATIENCE = 60.0  # Seconds for the rest of an answer that has begun to arrive, unless its task has more.
_MOST_FAILED_STARTS = 3


class WorkerLost(Exception):
    """A process has died, or cannot be started or reached. Another may do its work."""


@dataclass(frozen=True, slots=True)
class Task(Generic[State, Answer]):
    """`function(state, *args)`, where the state is the worker's own."""

    function: Callable[..., Answer]
    args: tuple[Any, ...]
    seconds: float | None
    group: Hashable = None  # Only tasks of one group share a worker.
    grace: float = 1.0  # Seconds for it to notice its own deadline, and to say what it has found.

    @property
    def limit(self) -> float:
        return math.inf if self.seconds is None else self.seconds + self.grace


@dataclass(frozen=True, slots=True)
class Lost:
    """A task that gave no answer."""

    seconds: float
    death: str | None  # How the worker ended; None if it ran out of time.


@dataclass(frozen=True, slots=True)
class Last:
    """A task returns its answer in this to have its worker replaced."""

    answer: object


@dataclass(eq=False, slots=True)
class Worker:
    channel: socket.socket
    end: Callable[[bool], int | None]  # Told whether it is in the middle of a task. Gives the exit code, if known.
    slack: float = 0.0  # Seconds that its answers may take to travel.
    group: Hashable = None

    def stop(self, busy: bool = False) -> int | None:
        with self.channel:
            return self.end(busy)


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def serve(channel: socket.socket, state: object) -> None:
    """The worker's side. It returns when the pool has no more tasks for it."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    while True:
        try:
            task = wire.load(channel)
        except EOFError:
            return
        if task.limit < wire.LONGEST_WAIT:
            signal.setitimer(signal.ITIMER_REAL, task.limit + 1)  # In case the pool's process is stopped.
        answer = task.function(state, *task.args)
        signal.setitimer(signal.ITIMER_REAL, 0)
        flush_output()
        with suppress(ConnectionError):
            wire.dump(channel, answer)


class Pool:
    """Each worker serves many tasks, so that a slow import is paid once by each.

    A worker is started when a task needs one, by that task's thread. An `eager` pool has no groups. From its first task
    on, it starts all its workers in the background, and a task goes to whichever is ready first.
    """

    def __init__(
        self, start: Callable[[], Worker], size: int, progress: Progress | None = None, *, eager: bool = False
    ) -> None:
        self._start, self._size, self._progress, self._eager = start, size, progress, eager
        self._changed, self.closed = threading.Condition(), False
        self._idle, self._busy = list[Worker](), set[Worker]()
        self._starting, self._failures = 0, list[WorkerLost]()  # A failure holds its place until a task raises it.

    @property
    def started(self) -> int:
        """How many workers there are, idle or at work."""
        with self._changed:
            return len(self._idle) + len(self._busy)

    def run(self, task: Task[State, Answer]) -> Answer | Lost:
        """For any number of threads at once. Raises WorkerLost if it gets no worker."""
        return self.map([task])[0]

    def map(self, tasks: Sequence[Task[State, Answer]], activity: str = "") -> list[Answer | Lost]:
        """The answers, in the order of the tasks."""
        answers: dict[int, Answer | Lost] = {}
        progress = self._progress or (lambda *_: None)
        for number, answer in self.stream(tasks, lambda: progress(activity, len(answers), len(tasks))):
            answers[number] = answer
        return [answers[number] for number in range(len(tasks))]

    def stream(
        self, tasks: Iterable[Task[State, Answer]], tick: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[int, Answer | Lost]]:
        """Each task's number and answer, as soon as it is ready. A task is drawn only when there is room for it."""
        waiting = enumerate(tasks)
        running: dict[Worker, tuple[int, float, float]] = {}  # The task's number, its start and its deadline.
        try:
            while True:
                for number, task in islice(waiting, self._size - len(running)):
                    worker, now = self._take(task.group), time.monotonic()
                    running[worker] = number, now, now + task.limit + worker.slack
                    with suppress(OSError):  # Reading its answer reports the death.
                        wire.dump(worker.channel, task)
                if not running:
                    return
                tick()
                pause = min(deadline for _, _, deadline in running.values()) - time.monotonic()
                wait([worker.channel for worker in running], min(max(pause, 0), _TICK))
                for worker, (number, start, deadline) in list(running.items()):
                    if (ready := _is_readable(worker)) or time.monotonic() >= deadline:
                        answer = self._collect(worker, start, max(_PATIENCE, deadline - start) if ready else 0)
                        del running[worker]
                        yield number, answer
        finally:
            for worker in self._busy.intersection(running):
                self._retire(worker, busy=True)

    def start(self) -> None:
        """Waits until there is a worker."""
        self._release(self._take(None))

    def close(self) -> None:
        with self._changed:
            self.closed = True
            while self._idle:
                self._retire(self._idle.pop())
            for worker in self._busy:  # The thread that waits for it wakes, and ends it.
                with suppress(OSError):
                    worker.channel.shutdown(socket.SHUT_RDWR)
            self._changed.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _collect(self, worker: Worker, start: float, patience: float) -> Any:
        try:
            answer = wire.load(worker.channel, patience)
        except TimeoutError:
            self._retire(worker, busy=True)
            return Lost(time.monotonic() - start, None)
        except (EOFError, OSError):
            return Lost(time.monotonic() - start, _death(self._retire(worker)))
        if isinstance(answer, Last):
            self._retire(worker)
            return answer.answer
        self._release(worker)
        return answer

    def _take(self, group: Hashable) -> Worker:
        with self._changed:
            while not self.closed:
                self._fill()
                if worker := next((worker for worker in self._idle if worker.group == group), None):
                    self._idle.remove(worker)
                    if not _is_readable(worker):
                        self._busy.add(worker)
                        return worker
                    self._retire(worker)  # It died while idle.
                elif self._failures:
                    raise self._failures.pop()
                elif self._has_room():
                    self._busy.add(worker := self._start())
                    worker.group = group
                    return worker
                elif self._idle:
                    self._retire(self._idle.pop(0))
                else:
                    self._changed.wait()
        raise WorkerLost("the pool is closed")

    def _release(self, worker: Worker) -> None:
        with self._changed:
            self._busy.discard(worker)
            if self.closed:
                worker.stop()
            else:
                self._idle.append(worker)
                self._changed.notify_all()

    def _retire(self, worker: Worker, busy: bool = False) -> int | None:
        with self._changed:
            self._busy.discard(worker)
            code = worker.stop(busy)
            self._fill()
            self._changed.notify_all()
        return code

    def _has_room(self) -> bool:
        return len(self._idle) + len(self._busy) + len(self._failures) + self._starting < self._size

    def _fill(self) -> None:
        while self._eager and self._has_room() and not self.closed:
            self._starting += 1
            threading.Thread(target=self._start_in_background, daemon=True).start()

    def _start_in_background(self) -> None:
        worker, cause = None, ""
        for _ in range(_MOST_FAILED_STARTS):
            try:
                worker = worker or (None if self.closed else self._start())
            except Exception as error:
                cause = str(error) if isinstance(error, WorkerLost) else describe(error)
        with self._changed:
            self._starting -= 1
            if worker:
                self._release(worker)
            else:
                self._failures.append(WorkerLost(f"no worker could be started: {cause}"))
                self._changed.notify_all()


def _is_readable(worker: Worker) -> bool:
    return bool(wait([worker.channel], 0))


def _death(code: int | None) -> str | None:
    if code == -signal.SIGALRM:
        return None
    if code is None:
        return "died"
    return f"exited with status {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"
