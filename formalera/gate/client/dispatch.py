"""Keeps a number of workers alive, and sees that each order gets one ruling whatever happens to them."""

from __future__ import annotations

import queue
import threading
import warnings
from typing import Protocol

from formalera.gate.messages import GateReply, GateRequest, WorkerLost, undecided
from formalera.runtime.errors import describe

_MOST_LOSSES = 6  # Of workers, while they hold one order. Past that the order may be what kills them.
_MOST_FALSE_STARTS = 3


class Worker(Protocol):
    gaps: list[str]  # In its machine's confinement.
    spent: bool

    def ask(self, order: GateRequest) -> GateReply: ...  # Raises WorkerLost or CannotConfine.
    def dismiss(self) -> None: ...


class Backend(Protocol):
    def hire(self) -> Worker: ...  # Waits until there is one. Raises WorkerLost.
    def close(self) -> None: ...


class Crew:
    """For as many threads as it has workers. Hiring goes on in the background, so it holds up no order."""

    def __init__(self, backend: Backend, size: int) -> None:
        self._backend, self._size = backend, size
        self._idle = queue.Queue[Worker | WorkerLost]()
        self._lock, self._closed = threading.Lock(), False
        self._hired = 0  # Those that are idle, busy or on their way, and failures that are yet to be reported.
        self._announced: set[str] = set()

    def rule(self, order: GateRequest) -> GateReply:
        losses = 0
        while not self._closed:
            self._fill()
            worker = self._idle.get()
            if isinstance(worker, WorkerLost):
                self._drop()
                return undecided(str(worker), blame="gate")
            try:
                if order.settings.unconfined:
                    self._announce(worker.gaps)
                return worker.ask(order)
            except WorkerLost as lost:
                if (losses := losses + 1) == _MOST_LOSSES:
                    return undecided(f"{lost}, on each of {losses} tries", blame="gate")
            finally:
                self._release(worker)
        return undecided("the gate was closed", blame="gate")

    def _announce(self, gaps: list[str]) -> None:
        for gap in (gap for gap in gaps if gap not in self._announced):
            warnings.warn(f"formalera gate: {gap}", RuntimeWarning, stacklevel=1)
            self._announced.add(gap)  # Not if warnings are errors: then no rollout ever runs.

    def _release(self, worker: Worker) -> None:
        if worker.spent or self._closed:
            worker.dismiss()
            self._drop()
            self._fill()
        else:
            self._idle.put(worker)

    def _drop(self) -> None:
        with self._lock:
            self._hired -= 1

    def _fill(self) -> None:
        with self._lock:
            while self._hired < self._size and not self._closed:
                self._hired += 1
                threading.Thread(target=self._hire, daemon=True).start()

    def _hire(self) -> None:
        cause = "the gate was closed"
        for _ in range(_MOST_FALSE_STARTS):
            try:
                if not self._closed:
                    return self._idle.put(self._backend.hire())
            except Exception as error:
                cause = str(error) if isinstance(error, WorkerLost) else describe(error)
        self._idle.put(WorkerLost(f"no worker could be started: {cause}"))

    def close(self) -> None:
        self._closed = True
        self._backend.close()
        while not self._idle.empty():
            if not isinstance(worker := self._idle.get(), WorkerLost):
                worker.dismiss()
        for _ in range(self._size):
            self._idle.put(WorkerLost("the gate was closed"))
