"""A throwaway, confined process for each rollout, and for each reference.

They come from a fork server, which never sees a task or a rollout: so no sandbox inherits another's code, and
each fork happens while the worker is busy judging.
"""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from formalera.engine.system.processes import forked
from formalera.gate.sandbox import prefault
from formalera.gate.sandbox.confinement import Confinement
from formalera.runtime import wire
from formalera.runtime.pool import WorkerLost

LONGEST_PLAN = 32 << 20  # Bytes.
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
    """Each request ends one sandbox and starts the next. The reply says how the one ended."""
    last = None
    try:
        while True:
            with wire.accept(control) as channel:
                if last:
                    os.kill(last, signal.SIGKILL)
                ended, last = last, forked(partial(_run_job, channel, setup))
            wire.send(control, b"%d" % (os.waitstatus_to_exitcode(os.waitpid(ended, 0)[1]) if ended else 0))
    finally:
        if last:
            os.kill(last, signal.SIGKILL)
            os.waitpid(last, 0)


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
        self._next, self._unread = wire.offer(self._control), 1

    def run(self, request: object, seconds: float) -> bytes:
        """The job's bytes, which are hostile. Raises SandboxEnded, TimeoutError, or WorkerLost if it is blameless."""
        try:
            wire.receive(self._next, _PATIENCE)
            wire.dump(self._next, request)
        except (EOFError, OSError):
            self._renew()
            raise WorkerLost("a sandbox did not start") from None
        try:
            return wire.receive(self._next, seconds, LONGEST_PLAN)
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
        with self._next:  # Closed after the offer, so that the fork server need not wait for the old one to notice.
            try:
                self._next, self._unread = wire.offer(self._control), 1
            except OSError:
                raise SystemExit("the fork server has died") from None

    def _last_exit(self) -> int:
        unread, self._unread = self._unread, 0
        try:
            return int(wire.receive(self._control, _PATIENCE)) if unread else 0
        except (EOFError, OSError):
            raise SystemExit("the fork server has died") from None

    def close(self) -> None:
        self._control.close()
        self._next.close()
        with suppress(ChildProcessError):
            os.waitpid(self._server, 0)
