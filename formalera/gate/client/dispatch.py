"""Sees that each request gets one reply, whatever happens to the workers."""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from formalera.gate.messages import (
    GateReply,
    GateRequest,
    GateUnavailable,
    NoSandbox,
    UnusableGate,
    out_of_time,
    undecided,
)
from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Lost, Pool, Task, WorkerLost
from formalera.runtime.workers import WarmParent, greeting, spawn

_GRACE = 5.0  # Seconds for a check to notice its own deadline.
_MOST_LOSSES = 6  # Of workers, while they hold one request. Past that the request may be what kills them.

# A sandbox can read its own environment, so the trainer's tokens stay out of it.
_OF_PYTHON = ("PYTHONHOME", "PYTHONDONTWRITE", "PYTHONPYCACHE")
_INHERITED = ("PATH", "HOME", "LANG", "LC_", "LD_", "TMPDIR", "OPENBLAS_", *_OF_PYTHON)
_FIXED = {
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONHASHSEED": "0",
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
}


def _environment() -> dict[str, str]:
    return {**{name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}, **_FIXED}


def _warm_parent() -> WarmParent:
    return WarmParent("formalera.gate.service.parent", _environment())


def host_gaps() -> list[str]:
    """What this machine lacks to confine a sandbox."""
    probe = spawn("formalera.gate.sandbox.confinement", _environment())
    try:
        return list(greeting(probe, EOFError()))
    except EOFError:
        return ["The process that tries seccomp and Landlock died; if it gave a reason, that is on standard error."]
    finally:
        probe.stop()


class Dispatcher:
    def __init__(self, backend: str, size: int, unconfined: bool) -> None:
        self._unconfined = unconfined
        self._accepted: set[str] = set()  # Gaps in confinement. A worker that has any other runs nothing.
        if backend == "local":
            self._accept([] if unconfined else host_gaps())
            self._start: Any = _warm_parent()
        elif backend == "ray":
            from formalera.runtime.cluster import RayCluster  # Ray is optional.

            self._start = RayCluster(_warm_parent)
        else:
            raise UsageError(f"there is no backend {backend!r}; the backends are local and ray")
        self._pool = Pool(self._start, size, eager=True)
        self.on_loss: Callable[[], None] = lambda: None

    @property
    def ready(self) -> int:
        return self._pool.started

    def check(self, request: GateRequest) -> GateReply:
        """Raises GateUnavailable if there is no worker to be had."""
        losses, false_starts, seconds = 0, 0, request.settings.timeout
        while losses < _MOST_LOSSES:
            # The worker's state is the function that checks. This process cannot name it without importing torch.
            task: Task[Any, object] = Task(operator.call, (request, {*self._accepted}), seconds, grace=_GRACE)
            try:
                answer = self._pool.run(task)
            except WorkerLost as error:
                raise GateUnavailable("the gate was closed" if self._pool.closed else str(error)) from None
            match answer:
                case GateReply():
                    return answer
                case Lost(death=None):
                    return replace(out_of_time(request.settings), seconds=seconds)
                case list(gaps):
                    self._accept(gaps)
                case NoSandbox():
                    self.on_loss()
                    if (false_starts := false_starts + 1) == _MOST_LOSSES:
                        raise GateUnavailable(f"{answer}, on each of {false_starts} tries")
                case _:
                    losses += 1
                    self.on_loss()
        cause = answer if isinstance(answer, WorkerLost) else "a worker died"
        return undecided(f"{cause}, on each of {losses} tries", blame="gate")

    def _accept(self, gaps: list[str]) -> None:
        if gaps and not self._unconfined:
            raise UnusableGate(
                f"the gate will not run untrusted code unconfined. {' '.join(gaps)} "
                "To take that risk instead, pass --unconfined (in Python, unconfined=True)."
            )
        for gap in (gap for gap in gaps if gap not in self._accepted):
            warnings.warn(f"formalera gate: {gap}", RuntimeWarning, stacklevel=1)
            self._accepted.add(gap)  # Not if warnings are errors: then no rollout ever runs.

    def close(self) -> None:
        self._pool.close()
        self._start.close()
