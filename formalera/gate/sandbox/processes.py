"""A throwaway, confined process for each rollout, and for each reference.

They come from a fork server, which never sees a task or a rollout: so no sandbox inherits another's code, and
each fork happens ahead of its use. Two wait, since one takes longer to make than a quick proof.
"""

from __future__ import annotations

import os
import signal
import socket
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from formalera.engine.system.processes import forked
from formalera.gate.messages import NoSandbox
from formalera.gate.sandbox import prefault
from formalera.gate.sandbox.confinement import Confinement
from formalera.runtime import wire
from formalera.runtime.pool import WorkerLost

LONGEST_PLAN = 32 << 20  # Bytes.
_WAITING = 2
_PATIENCE = 60.0  # Seconds, for what only our own code does.


class SandboxEnded(Exception):
    """The sandbox gave no proper answer, through its own doing."""


@dataclass(frozen=True, slots=True)
class SandboxSetup:
    confinement: Confinement
    job: Callable[[Any], str]
    spans: Sequence[prefault.Span] = ()
    assembler: Confinement | None = None  # For ptxas, which a worker starts.


def _run_job(channel: socket.socket, setup: SandboxSetup) -> None:
    setup.confinement.apply(channel.fileno())
    prefault.populate(setup.spans)
    wire.send(channel, b"confined")
    wire.send(channel, setup.job(wire.load(channel)).encode())


def _fork_sandboxes(control: socket.socket, setup: SandboxSetup) -> None:
    """Each request starts a sandbox. After the first few it also ends the oldest, and the reply says how that ended."""
    living = deque[int]()
    try:
        while True:
            with wire.accept(control) as channel:
                if len(living) == _WAITING:
                    os.kill(living[0], signal.SIGKILL)
                living.append(forked(partial(_run_job, channel, setup)))
            if len(living) > _WAITING:
                wire.send(control, b"%d" % os.waitstatus_to_exitcode(os.waitpid(living.popleft(), 0)[1]))
    finally:
        for pid in living:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


class Sandboxes:
    def __init__(self, setup: SandboxSetup, foreign: socket.socket | None = None) -> None:
        """`foreign` is a socket of the worker's that the fork server must close."""
        self._control, theirs = wire.pair()

        def server() -> None:
            for channel in filter(None, (self._control, foreign)):
                channel.close()
            _fork_sandboxes(theirs, setup)

        with theirs:
            self._server = forked(server)
        self._waiting, self._unread = deque(wire.offer(self._control) for _ in range(_WAITING)), 0

    def run(self, request: object, seconds: float) -> bytes:
        """The job's bytes, which are hostile. Raises SandboxEnded, TimeoutError, or WorkerLost if it is blameless."""
        channel = self._waiting[0]
        try:
            wire.receive(channel, max(_PATIENCE, seconds))
            wire.dump(channel, request)
        except (EOFError, OSError):
            self._renew()
            raise NoSandbox("a sandbox did not start") from None
        try:
            return wire.receive(channel, seconds, LONGEST_PLAN)
        except OverflowError:
            raise SandboxEnded(f"its trace is longer than {LONGEST_PLAN >> 20} MiB") from None
        except EOFError:
            pass
        finally:
            self._renew()
        code = self._last_exit()
        if code == -signal.SIGKILL:  # Which it cannot send itself.
            raise WorkerLost("a sandbox was killed")
        how = f"exited with status {code}" if code >= 0 else f"died of signal {-code}"
        raise SandboxEnded(f"its process {how}")

    def _renew(self) -> None:
        self._last_exit()
        with self._waiting.popleft():  # Closed after the offer, so that the fork server need not wait for it to notice.
            try:
                self._waiting.append(wire.offer(self._control))
                self._unread = 1
            except OSError:
                raise SystemExit("the fork server has died") from None

    def _last_exit(self) -> int:
        unread, self._unread = self._unread, 0
        try:
            return int(wire.receive(self._control, _PATIENCE)) if unread else 0
        except (EOFError, OSError):
            raise SystemExit("the fork server has died") from None

    def close(self) -> None:
        for channel in self._control, *self._waiting:
            channel.close()
        with suppress(ChildProcessError):
            os.waitpid(self._server, 0)
