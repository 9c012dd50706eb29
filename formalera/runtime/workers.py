"""Ways to start a worker on this machine. None outlives this process, even if it is stuck in C code."""

from __future__ import annotations

import fcntl
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from formalera.engine.system.processes import forked
from formalera.runtime import wire
from formalera.runtime.pool import Worker, WorkerLost, flush_output, serve

STARTING = 300.0  # Seconds. Importing torch from a network disk is slow.
_YOUNG_OBJECTS = 100_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """For a proof in the caller's own process, as in a worker."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@dataclass(frozen=True, slots=True)
class Fork:
    """A fork of this process, which inherits the state. It dies with the thread that starts it."""

    state: object = None

    def __call__(self) -> Worker:
        ours, theirs = wire.pair()
        flush_output()
        with theirs:
            pid = forked(partial(self._serve, ours, theirs))

        def end(busy: bool) -> int:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            try:
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            except ChildProcessError:  # The host program ignores SIGCHLD.
                return 0

        return Worker(ours, end)

    def _serve(self, parents_end: socket.socket, channel: socket.socket) -> None:
        parents_end.close()
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)
        # Standard output belongs to the report, whether user code prints from Python or from C.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        gc.freeze()  # Collections would copy the parent's memory,
        gc.set_threshold(_YOUNG_OBJECTS)  # and at the default rate they take a seventh of a proof.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # The parent's thread pool does not survive the fork.
        serve(channel, self.state)


def spawn(module: str, environment: Mapping[str, str]) -> Worker:
    """A fresh interpreter that runs the module's `main(channel)`. That first sends a `greeting`, when it is ready."""
    ours, theirs = wire.pair()
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    # If the caller ignores SIGCHLD, that is inherited, and no child could be waited for.
    program = (
        f"import signal, socket, sys; signal.signal(signal.SIGCHLD, signal.SIG_DFL); sys.path[:] = {path!r}; "
        f"from {module} import main; main(socket.socket(fileno={theirs.fileno()}))"
    )
    reading, writing = os.pipe()
    held = open(writing, "wb")  # noqa: SIM115
    with theirs, open(reading, "rb") as other_end:
        process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), reading],
            env=environment,
            start_new_session=True,  # Ctrl-C is for the caller.
        )
        # Once our end closes, the kernel kills its whole group. A parent-death signal would not do: it comes as soon
        # as the thread that started the process ends.
        fcntl.fcntl(other_end, fcntl.F_SETOWN, -process.pid)
        fcntl.fcntl(other_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(other_end, fcntl.F_SETFL, os.O_ASYNC)

    def end(busy: bool) -> int:
        with held:
            process.kill()
            return process.wait()

    return Worker(ours, end)


def greeting(worker: Worker, failure: Exception) -> Any:
    """Its first message. If none comes, it is stopped and `failure` is raised."""
    try:
        return wire.load(worker.channel, STARTING)
    except (EOFError, OSError):
        worker.stop()
        raise failure from None


class WarmParent:
    """A fork of a spawned process that has paid for the imports once. Its `main` ends in `fork_workers`."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        self._spawn = partial(spawn, module, environment)
        self._parent: Worker | None = None
        self._lock, self._closed = threading.Lock(), False

    def __call__(self) -> Worker:
        def end(busy: bool) -> None:
            """One that is idle ends by itself, and waits for its children. One that is busy still has its id."""
            if busy:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

        worker = Worker(self._channel(), end)
        pid = greeting(worker, WorkerLost("a worker died as it started"))
        return worker

    def _channel(self) -> socket.socket:
        with self._lock:
            try:
                if not (parent := self._parent):
                    parent = self._parent = self._spawn()
                    if self._closed:
                        raise EOFError
                    wire.load(parent.channel, STARTING)
                return wire.offer(parent.channel)
            except (EOFError, OSError):
                self._stop()
                raise WorkerLost("the workers' parent died; if it gave a reason, that is on standard error") from None

    def _stop(self) -> None:
        parent, self._parent = self._parent, None
        if parent:
            parent.stop()

    def close(self) -> None:
        """Every process below the parent dies with it."""
        self._closed = True
        self._stop()


def fork_workers(control: socket.socket, state: Callable[[socket.socket], AbstractContextManager[object]]) -> NoReturn:
    """The warm parent's side: a worker for each channel that it is offered. Each makes its state from its channel."""

    def work(channel: socket.socket) -> None:
        control.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        gc.set_threshold(_YOUNG_OBJECTS)
        with state(channel) as own:
            wire.dump(channel, os.getpid())
            serve(channel, own)

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Workers are reaped as they end.
    with suppress(EOFError, ConnectionError):
        wire.dump(control, "ready")
        while True:
            with wire.accept(control) as channel:
                forked(partial(work, channel))
    os._exit(0)
