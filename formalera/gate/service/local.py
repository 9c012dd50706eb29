"""Workers on this machine, as their caller sees them."""

from __future__ import annotations

import fcntl
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

from formalera.gate.messages import GateReply, GateRequest, WorkerLost, out_of_time, require_confinement
from formalera.runtime import wire

GRACE = 5.0  # Seconds for a check to notice its own deadline.
STARTING = 300.0  # Seconds. Importing torch from a network disk is slow.

# A sandbox can read its own environment, so the trainer's tokens stay out of it.
_INHERITED = ("PATH", "HOME", "LANG", "LC_", "LD_", "TMPDIR", "PYTHONHOME", "PYTHONDONTWRITE", "OPENBLAS_")
_FIXED = {
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONHASHSEED": "0",
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
}


class Helper:
    """A fresh interpreter that runs a module's `main`, and cannot outlive this process."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        self.channel, theirs = wire.pair()
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        # If the caller ignores SIGCHLD, that is inherited, and no child could be waited for.
        program = (
            f"import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_DFL); sys.path[:] = {path!r}; "
            f"from {module} import main; main()"
        )
        reading, writing = os.pipe()
        self._held = open(writing, "wb")  # noqa: SIM115
        with theirs, open(reading, "rb") as watched:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), reading],
                env=environment,
                start_new_session=True,  # Ctrl-C is for the caller.
            )
            # Once our end closes, the kernel kills its whole group, even in C code. A parent-death signal would not
            # do: it comes as soon as the thread that started the helper ends.
            fcntl.fcntl(watched, fcntl.F_SETOWN, -self._process.pid)
            fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._held.close()
        self.channel.close()


def _environment() -> dict[str, str]:
    return {**{name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}, **_FIXED}


def host_gaps() -> list[str]:
    """What this machine lacks to confine a sandbox."""
    probe = Helper("formalera.gate.sandbox.confinement", _environment())
    try:
        return list(json.loads(wire.receive(probe.channel, STARTING)))
    except (EOFError, OSError):
        return ["The process that tries seccomp and Landlock died; if it gave a reason, that is on standard error."]
    finally:
        probe.stop()


class LocalWorker:
    def __init__(self, channel: socket.socket, gaps: list[str]) -> None:
        self._channel, self.gaps, self.spent = channel, gaps, False
        self._pid = int(wire.receive(channel, STARTING))

    def ask(self, order: GateRequest) -> GateReply:
        if not order.settings.unconfined:  # Every order passes here, on a Ray node and after a restart too.
            require_confinement(self.gaps)
        self.spent = True
        try:
            wire.send(self._channel, pickle.dumps(order))
            reply, self.spent = pickle.loads(wire.receive(self._channel, order.settings.timeout + GRACE))
        except TimeoutError:  # It still holds the channel, so the id is still its own.
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            return out_of_time(order.settings)
        except (EOFError, OSError):
            raise WorkerLost("a worker died") from None
        if isinstance(reply, WorkerLost):
            raise reply
        assert isinstance(reply, GateReply)
        return reply

    def dismiss(self) -> None:
        self._channel.close()


class Local:
    def __init__(self) -> None:
        self._parent: Helper | None = None
        self._gaps: list[str] = []
        self._lock, self._closed = threading.Lock(), False

    def hire(self) -> LocalWorker:
        with self._lock:
            try:
                parent = self._parent or self._start()
                channel = wire.offer(parent.channel)
            except (EOFError, OSError):
                self._stop()
                raise WorkerLost("the workers' parent died; if it gave a reason, that is on standard error") from None
        try:
            return LocalWorker(channel, self._gaps)
        except (EOFError, OSError):
            channel.close()
            raise WorkerLost("a worker died as it started") from None

    def _start(self) -> Helper:
        parent = self._parent = Helper("formalera.gate.service.parent", _environment())
        if self._closed:
            raise EOFError
        self._gaps = json.loads(wire.receive(parent.channel, STARTING))
        return parent

    def _stop(self) -> None:
        parent, self._parent = self._parent, None
        if parent:
            parent.stop()

    def close(self) -> None:
        """Every process below the parent dies with it."""
        self._closed = True
        self._stop()
