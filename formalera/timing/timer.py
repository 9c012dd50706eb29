"""The caller's side of timing: one process on this machine's GPU, which times one Plan at a time."""

from __future__ import annotations

import operator
import os
from typing import Any

from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Pool, Task, Worker
from formalera.runtime.workers import greeting, spawn
from formalera.timing.device import DeviceLimits

PROCESS = "formalera.timing.process"


class Timer(Pool):
    limits: DeviceLimits  # Known once it has started.

    def __init__(self, without_gpu: str) -> None:
        """`without_gpu` is the UsageError to raise if there is none."""
        super().__init__(self._spawn, 1)
        self._without_gpu = without_gpu

    def _spawn(self) -> Worker:
        worker = spawn(PROCESS, os.environ)
        if limits := greeting(worker, UsageError("the process that times kernels on the GPU did not start")):
            self.limits = limits
            return worker
        worker.stop()
        raise UsageError(self._without_gpu)

    def measure(self, message: str, seconds: float, *, compare: bool = False, safe: bool = True) -> Any:
        """Runs `process.answer`. Lost if the process dies or runs out of time."""
        return self.run(Task(operator.call, (message, compare, safe), seconds, grace=0))
