"""The caller's side of the speed term: one process on this machine's GPU, which times one Plan at a time."""

from __future__ import annotations

import json
import os
import threading
from dataclasses import replace

from formalera.gate.messages import GateReply, GateSettings
from formalera.gate.service.local import STARTING, Helper
from formalera.runtime import wire
from formalera.runtime.errors import UsageError


class Stopwatch:
    def __init__(self) -> None:
        self._timer: Helper | None = None
        self._lock = threading.Lock()

    def time(self, ruling: GateReply, settings: GateSettings) -> tuple[float | None, GateReply]:
        """A Plan that does not run on the real device loses its pass."""
        assert ruling.timed is not None
        with self._lock:
            timer = self._timer or self._start()
            try:
                wire.send(timer.channel, ruling.timed.encode())
                reply = json.loads(wire.receive(timer.channel, settings.timeout))
            except TimeoutError:
                reply = f"it took more than {settings.timeout:g} s"
            except (EOFError, OSError):
                reply = "the process that ran it died"
            if isinstance(reply, float):
                return reply, ruling
            self.close()  # A CUDA error spoils the process.
        reason = f"proved, but it could not be run on the GPU: {reply}"
        return None, replace(ruling, verdict=replace(ruling.verdict, result="UNKNOWN", level=None, reason=reason))

    def _start(self) -> Helper:
        timer = self._timer = Helper("formalera.timing.measure", os.environ)
        try:
            if json.loads(wire.receive(timer.channel, STARTING)):
                return timer
        except (EOFError, OSError):
            pass
        self.close()
        raise UsageError("`time_at` needs a CUDA GPU on the machine that opened the gate")

    def close(self) -> None:
        timer, self._timer = self._timer, None
        if timer:
            timer.stop()
